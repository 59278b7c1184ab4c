//! Reads an RDMA port's `hw_counters` and the owners of its queue pairs over RDMA netlink. That works without
//! privilege, and also in a network namespace that shares the host's device, where sysfs shows no counters.

use super::{ask, attribute, attributes, exchange};
use netlink_packet_core::{DefaultMessage, DefaultNla, Emitable, NLM_F_DUMP};

// From linux/netlink.h and rdma/rdma_netlink.h. A message's type is its client's number and a command.
const NETLINK_RDMA: isize = 20;
const NLDEV: u16 = 5 << 10;
const CMD_GET: u16 = NLDEV + 1;
const CMD_RES_QP_GET: u16 = NLDEV + 10;
const CMD_STAT_GET: u16 = NLDEV + 17;
const ATTR_DEV_INDEX: u16 = 1;
const ATTR_DEV_NAME: u16 = 2;
const ATTR_PORT_INDEX: u16 = 3;
const ATTR_RES_QP: u16 = 19;
const ATTR_RES_QP_ENTRY: u16 = 20;
const ATTR_RES_TYPE: u16 = 26;
const ATTR_RES_PID: u16 = 28;
const ATTR_RES_KERN_NAME: u16 = 29;
const ATTR_STAT_HWCOUNTERS: u16 = 80;
const ATTR_STAT_HWCOUNTER_ENTRY: u16 = 81;
const ATTR_STAT_HWCOUNTER_ENTRY_NAME: u16 = 82;
const ATTR_STAT_HWCOUNTER_ENTRY_VALUE: u16 = 83;

/// Each counter's name and value, or `None` if the kernel does not know the port or its driver counts
/// nothing.
pub(in crate::host) fn hw_counters(device: &str, port: u8) -> Option<Vec<(String, u64)>> {
    let devices = exchange(NETLINK_RDMA, DefaultMessage::new(CMD_GET, Vec::new()), NLM_F_DUMP).ok()?;
    counters(&ask(NETLINK_RDMA, DefaultMessage::new(CMD_STAT_GET, request(&devices, device, port)?))?)
}

/// Who made a queue pair.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::host) enum QpOwner {
    Thread(u32),
    Module(String),
    /// A thread that has ended, or that belongs to another PID namespace.
    OutOfSight,
}

/// The owner of each queue pair on the port, but for the two that every port has for management.
pub(in crate::host) fn qp_owners(device: &str, port: u8) -> Option<Vec<QpOwner>> {
    let devices = exchange(NETLINK_RDMA, DefaultMessage::new(CMD_GET, Vec::new()), NLM_F_DUMP).ok()?;
    let request = DefaultMessage::new(CMD_RES_QP_GET, request(&devices, device, port)?);
    Some(exchange(NETLINK_RDMA, request, NLM_F_DUMP).ok()?.iter().flat_map(|reply| owners(reply)).collect())
}

fn owners(reply: &[u8]) -> impl Iterator<Item = QpOwner> {
    const SMI: u8 = 0;
    const GSI: u8 = 1;
    let entries = attributes(reply, ATTR_RES_QP).flat_map(|table| attributes(table, ATTR_RES_QP_ENTRY));
    entries.filter(|entry| !matches!(attribute(entry, ATTR_RES_TYPE), Some([SMI | GSI]))).map(|entry| {
        let id = attribute(entry, ATTR_RES_PID).and_then(|id| id.try_into().ok()).map(u32::from_ne_bytes);
        match (id, text(entry, ATTR_RES_KERN_NAME)) {
            (Some(id @ 1..), _) => QpOwner::Thread(id),
            (_, Some(module)) => QpOwner::Module(module.into()),
            _ => QpOwner::OutOfSight,
        }
    })
}

/// The request names a device by its index, which only the list of `devices` tells.
fn request(devices: &[Vec<u8>], device: &str, port: u8) -> Option<Vec<u8>> {
    let listed = devices.iter().find(|listed| text(listed, ATTR_DEV_NAME) == Some(device))?;
    let index = DefaultNla::new(ATTR_DEV_INDEX, attribute(listed, ATTR_DEV_INDEX)?.to_vec());
    let mut payload = Vec::new();
    [index, DefaultNla::new(ATTR_PORT_INDEX, u32::from(port).to_ne_bytes().to_vec())]
        .emit(&mut payload)
        .ok()?;
    Some(payload)
}

fn counters(reply: &[u8]) -> Option<Vec<(String, u64)>> {
    let counter = |entry| {
        let value = attribute(entry, ATTR_STAT_HWCOUNTER_ENTRY_VALUE)?.try_into().ok()?;
        Some((text(entry, ATTR_STAT_HWCOUNTER_ENTRY_NAME)?.to_owned(), u64::from_ne_bytes(value)))
    };
    let entries = attributes(attribute(reply, ATTR_STAT_HWCOUNTERS)?, ATTR_STAT_HWCOUNTER_ENTRY);
    Some(entries.filter_map(counter).collect())
}

fn text(list: &[u8], kind: u16) -> Option<&str> {
    std::ffi::CStr::from_bytes_until_nul(attribute(list, kind)?).ok()?.to_str().ok()
}

#[cfg(test)]
mod tests {
    use super::super::tests::wrap;
    use super::*;

    #[test]
    fn a_request_names_the_listed_device_by_its_index() {
        let listed = |index: u32, name| [wrap(1, &index.to_ne_bytes()), wrap(2, name)].concat();
        let devices = [listed(4, b"mlx5_10\0"), listed(9, b"mlx5_1\0")];
        let expected = [wrap(1, &9u32.to_ne_bytes()), wrap(3, &2u32.to_ne_bytes())].concat();
        assert_eq!(request(&devices, "mlx5_1", 2), Some(expected));
        assert_eq!(request(&devices, "mlx5", 1), None);
    }

    #[test]
    fn management_queue_pairs_have_no_owner_worth_naming() {
        let entry = |kind: u8, owner: Vec<u8>| wrap(20, &[wrap(26, &[kind]), owner].concat());
        let entries = [
            entry(1, wrap(29, b"ib_core\0")),
            entry(2, wrap(28, &7u32.to_ne_bytes())),
            entry(2, wrap(29, b"nvme_rdma\0")),
            entry(4, Vec::new()),
        ];
        let expected = [QpOwner::Thread(7), QpOwner::Module("nvme_rdma".into()), QpOwner::OutOfSight];
        assert_eq!(owners(&wrap(19, &entries.concat())).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn counters_are_found_in_a_whole_reply_only() {
        let entry = |name, value: &[u8]| wrap(81, &[wrap(82, name), wrap(0, &[]), wrap(83, value)].concat());
        let entries = [entry(b"sent_pkts\0", &(1u64 << 40).to_ne_bytes()), entry(b"too_short\0", &[1; 4])];
        let reply = [wrap(2, b"rxe0\0"), wrap(80, &entries.concat())].concat();
        assert_eq!(counters(&reply), Some(vec![("sent_pkts".into(), 1 << 40)]));
        assert!((0..reply.len()).all(|len| counters(&reply[..len]).is_none()));
    }
}
