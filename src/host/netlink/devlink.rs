//! Reads an adapter's RDMA switches and its firmware's health from devlink, a family of generic netlink.
//! Asking needs no privilege. The types here are saved in snapshots.

use super::{ask, attribute};
use crate::host::bounded::at_most;
use crate::name::Name;
use netlink_packet_core::{DefaultMessage, DefaultNla, Nla};
use netlink_sys::protocols::NETLINK_GENERIC;
use serde::{Deserialize, Serialize};

// From linux/devlink.h.
const CMD_PARAM_GET: u8 = 38;
const CMD_HEALTH_REPORTER_GET: u8 = 52;
const ATTR_BUS_NAME: u16 = 1;
const ATTR_DEV_NAME: u16 = 2;
const ATTR_PARAM: u16 = 80;
const ATTR_PARAM_NAME: u16 = 81;
const ATTR_PARAM_VALUES_LIST: u16 = 84;
const ATTR_PARAM_VALUE: u16 = 85;
const ATTR_PARAM_VALUE_DATA: u16 = 86;
const ATTR_PARAM_VALUE_CMODE: u16 = 87;
const ATTR_HEALTH_REPORTER: u16 = 114;
const ATTR_HEALTH_REPORTER_NAME: u16 = 115;
const ATTR_HEALTH_REPORTER_STATE: u16 = 116;
const ATTR_HEALTH_REPORTER_ERR_COUNT: u16 = 117;
/// The length of the `genlmsghdr` that precedes the attributes: a command, a version and padding.
const HEADER_LEN: usize = 4;

const SWITCHES: [&str; 3] = ["enable_rdma", "enable_roce", "enable_iwarp"];
/// The reporters about the firmware. The others watch the Ethernet driver's queues, which RDMA does not use.
const REPORTERS: [&str; 2] = ["fw", "fw_fatal"];

/// What devlink says about one PCI function. A driver has only some of the switches and reporters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Devlink {
    #[serde(deserialize_with = "at_most::<8, _, _>")]
    pub switches: Vec<Switch>,
    #[serde(deserialize_with = "at_most::<8, _, _>")]
    pub reporters: Vec<HealthReporter>,
}

/// A parameter that is on or off. Unless its mode is `runtime`, the value may not have taken effect yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Switch {
    pub name: Name,
    pub on: bool,
    pub mode: ConfigMode,
}

/// When a parameter's new value takes effect: at once, when the driver is reloaded, or at the next boot.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ConfigMode {
    Runtime,
    Driverinit,
    Permanent,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HealthReporter {
    pub name: Name,
    /// The reporter is in the error state: the adapter has not recovered.
    pub failed: bool,
    /// The errors since the driver was loaded.
    pub errors: u64,
}

impl Devlink {
    pub fn switch(&self, name: &str) -> Option<&Switch> {
        self.switches.iter().find(|switch| switch.name.as_str() == name)
    }
}

/// `None` if the kernel or the driver tells nothing about the function at this PCI address. The call blocks
/// while the driver reloads or recovers.
pub(in crate::host) fn read(address: &Name) -> Option<Devlink> {
    let family = family_id("devlink")?;
    let get = |command, kind, name| {
        let attributes = [(ATTR_BUS_NAME, "pci"), (ATTR_DEV_NAME, address.as_str()), (kind, name)];
        ask(NETLINK_GENERIC, DefaultMessage::new(family, request(command, &attributes)?))
    };
    let switches = SWITCHES.map(|name| switch(name, &get(CMD_PARAM_GET, ATTR_PARAM_NAME, name)?));
    let reporters =
        REPORTERS.map(|name| reporter(name, &get(CMD_HEALTH_REPORTER_GET, ATTR_HEALTH_REPORTER_NAME, name)?));
    let devlink = Devlink {
        switches: switches.into_iter().flatten().collect(),
        reporters: reporters.into_iter().flatten().collect(),
    };
    (devlink != Devlink::default()).then_some(devlink)
}

/// The message type that the kernel has given to a family of generic netlink.
fn family_id(name: &str) -> Option<u16> {
    let payload = request(libc::CTRL_CMD_GETFAMILY as u8, &[(libc::CTRL_ATTR_FAMILY_NAME as u16, name)])?;
    let reply = ask(NETLINK_GENERIC, DefaultMessage::new(libc::GENL_ID_CTRL as u16, payload))?;
    let id = attribute(reply.get(HEADER_LEN..)?, libc::CTRL_ATTR_FAMILY_ID as u16)?;
    Some(u16::from_ne_bytes(id.try_into().ok()?))
}

fn request(command: u8, attributes: &[(u16, &str)]) -> Option<Vec<u8>> {
    let mut payload = vec![command, 1, 0, 0];
    for (kind, text) in attributes {
        DefaultNla::new(*kind, format!("{text}\0").into_bytes()).emit(&mut payload).ok()?;
    }
    Some(payload)
}

/// A boolean's data is a flag: the attribute is there if the value is true, and left out if it is false.
fn switch(name: &str, reply: &[u8]) -> Option<Switch> {
    let values = attribute(attribute(reply.get(HEADER_LEN..)?, ATTR_PARAM)?, ATTR_PARAM_VALUES_LIST)?;
    let value = attribute(values, ATTR_PARAM_VALUE)?;
    let modes = [ConfigMode::Runtime, ConfigMode::Driverinit, ConfigMode::Permanent];
    let mode = *modes.get(usize::from(*attribute(value, ATTR_PARAM_VALUE_CMODE)?.first()?))?;
    Some(Switch { name: Name::new(name), on: attribute(value, ATTR_PARAM_VALUE_DATA).is_some(), mode })
}

fn reporter(name: &str, reply: &[u8]) -> Option<HealthReporter> {
    let fields = attribute(reply.get(HEADER_LEN..)?, ATTR_HEALTH_REPORTER)?;
    Some(HealthReporter {
        name: Name::new(name),
        failed: *attribute(fields, ATTR_HEALTH_REPORTER_STATE)?.first()? != 0,
        errors: u64::from_ne_bytes(attribute(fields, ATTR_HEALTH_REPORTER_ERR_COUNT)?.try_into().ok()?),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wrap(kind: u16, value: &[u8]) -> Vec<u8> {
        let mut bytes = [&(value.len() as u16 + 4).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    }

    fn reply(command: u8, kind: u16, fields: &[Vec<u8>]) -> Vec<u8> {
        let device = request(command, &[(ATTR_BUS_NAME, "pci"), (ATTR_DEV_NAME, "0000:01:00.0")]).unwrap();
        [device, wrap(kind, &fields.concat())].concat()
    }

    #[test]
    fn a_switch_is_off_only_in_a_whole_reply_without_the_flag() {
        for (on, number, mode) in [(true, 0, ConfigMode::Runtime), (false, 1, ConfigMode::Driverinit)] {
            let flag = if on { wrap(ATTR_PARAM_VALUE_DATA, &[]) } else { Vec::new() };
            let value = wrap(ATTR_PARAM_VALUE, &[wrap(ATTR_PARAM_VALUE_CMODE, &[number]), flag].concat());
            let fields = [wrap(ATTR_PARAM_NAME, b"enable_roce\0"), wrap(ATTR_PARAM_VALUES_LIST, &value)];
            let reply = reply(CMD_PARAM_GET, ATTR_PARAM, &fields);
            let name = Name::new("enable_roce");
            assert_eq!(switch("enable_roce", &reply), Some(Switch { name, on, mode }));
            assert!((0..reply.len()).all(|len| switch("enable_roce", &reply[..len]).is_none()));
        }
    }

    #[test]
    fn a_reporter_gives_its_state_and_its_errors() {
        let fields = [
            wrap(ATTR_HEALTH_REPORTER_NAME, b"fw\0"),
            wrap(ATTR_HEALTH_REPORTER_STATE, &[1]),
            wrap(ATTR_HEALTH_REPORTER_ERR_COUNT, &3u64.to_ne_bytes()),
        ];
        let reply = reply(CMD_HEALTH_REPORTER_GET, ATTR_HEALTH_REPORTER, &fields);
        let expected = HealthReporter { name: Name::new("fw"), failed: true, errors: 3 };
        assert_eq!(reporter("fw", &reply), Some(expected));
        assert!((0..reply.len()).all(|len| reporter("fw", &reply[..len]).is_none()));
    }

    #[test]
    fn the_kernel_names_a_family_and_knows_no_made_up_device() {
        assert_eq!(family_id("nlctrl"), Some(libc::GENL_ID_CTRL as u16));
        assert_eq!(read(&Name::new("ffff:ff:1f.7")), None);
    }
}
