//! Reads the statistics that `ethtool -S` shows for an interface. Asking needs no privilege.

#![allow(unsafe_code)]

use crate::name::Name;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use std::os::fd::{AsRawFd, OwnedFd};

// From linux/ethtool.h.
const ETHTOOL_GSTRINGS: u32 = 0x1b;
const ETHTOOL_GSTATS: u32 = 0x1d;
const ETH_SS_STATS: u32 = 1;
const ETH_GSTRING_LEN: usize = 32;

/// Room for 65,535 names. An adapter with hundreds of queues has about 15,000.
const CAPACITY: usize = 2 << 20;
/// A multiple of every page size.
const GUARD: usize = 256 << 10;

/// Reads some of an interface's statistics. Finding them among thousands of names costs far more than reading
/// them, so their places are kept.
#[derive(Default)]
pub(super) struct Statistics {
    total: usize,
    places: Vec<(usize, String)>,
}

impl Statistics {
    /// The statistics whose names are `wanted`, or `None` if the driver has none.
    pub(super) fn read(
        &mut self,
        interface: &Name,
        wanted: impl Fn(&str) -> bool,
    ) -> Option<Vec<(String, u64)>> {
        let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None).ok()?;
        let values = ask(&socket, interface, &[ETHTOOL_GSTATS], size_of::<u64>())?;
        let values = values.as_chunks().0;
        if values.len() != self.total {
            let names = ask(&socket, interface, &[ETHTOOL_GSTRINGS, ETH_SS_STATS], ETH_GSTRING_LEN)?;
            let names = names.as_chunks::<ETH_GSTRING_LEN>().0;
            let places = names.iter().enumerate().filter_map(|(place, name)| {
                let name = str::from_utf8(name.split(|&byte| byte == 0).next()?).ok()?;
                wanted(name).then(|| (place, name.to_owned()))
            });
            *self = Self { total: names.len(), places: places.collect() };
        }
        let named =
            self.places.iter().map(|(place, name)| (name.clone(), u64::from_ne_bytes(values[*place])));
        // The lists differ if somebody changed the number of queues between the two calls.
        (self.total == values.len()).then(|| named.collect())
    }
}

/// Makes one request. The kernel keeps the words of `header`, and appends a count and that many entries.
fn ask(socket: &OwnedFd, interface: &Name, header: &[u32], entry_size: usize) -> Option<Vec<u8>> {
    let mut buffer = GuardedBuffer::new()?;
    let header: Vec<_> = header.iter().flat_map(|word| word.to_ne_bytes()).collect();
    buffer.bytes()[..header.len()].copy_from_slice(&header);

    let name = Some(interface.as_str()).filter(|name| name.len() < libc::IFNAMSIZ)?;
    let ifr_name = std::array::from_fn(|at| name.as_bytes().get(at).map_or(0, |&byte| byte as libc::c_char));
    // SAFETY: `ifreq` holds only integers and a raw pointer, for which zeros are valid.
    let mut request = libc::ifreq { ifr_name, ..unsafe { std::mem::zeroed() } };
    request.ifr_ifru.ifru_data = buffer.0.cast();
    // SAFETY: `request` outlives the call. The kernel writes upwards from the buffer's start, to which no
    // reference is alive, and stops with EFAULT if it reaches the guard.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } != 0 {
        return None;
    }
    let (count, entries) = buffer.bytes()[header.len()..].split_first_chunk()?;
    Some(entries.get(..(u32::from_ne_bytes(*count) as usize).checked_mul(entry_size)?)?.to_vec())
}

/// Zeroed memory that ends at pages which nobody may write. These requests take no buffer length, and the
/// number of statistics can grow at any moment, so an ordinary allocation could be overrun.
struct GuardedBuffer(*mut libc::c_void);

impl GuardedBuffer {
    fn new() -> Option<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping at an address of the kernel's choice touches no existing memory.
        let start =
            unsafe { libc::mmap(std::ptr::null_mut(), CAPACITY + GUARD, libc::PROT_NONE, flags, -1, 0) };
        let buffer = (start != libc::MAP_FAILED).then(|| Self(start))?;
        // SAFETY: the range is the first part of the mapping just made.
        (unsafe { libc::mprotect(start, CAPACITY, libc::PROT_READ | libc::PROT_WRITE) } == 0)
            .then_some(buffer)
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the first `CAPACITY` bytes are mapped, writable and initialised, and `self` owns them.
        unsafe { std::slice::from_raw_parts_mut(self.0.cast(), CAPACITY) }
    }
}

impl Drop for GuardedBuffer {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping that `new` made, and no borrow of it outlives `self`.
        unsafe { libc::munmap(self.0, CAPACITY + GUARD) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use std::process::Command;

    /// Runs itself again in a new user and network namespace that has a veth pair.
    #[test]
    fn the_kernel_gives_a_veth_its_statistics() {
        const INSIDE: &str = "RDMAKIT_TEST_IN_NAMESPACE";
        if std::env::var_os(INSIDE).is_some() {
            let read = |name| {
                Statistics::default()
                    .read(&Name::new(name), |name| name.contains("peer") || name.contains("0_dr"))
            };
            let expected = [("peer_ifindex".to_owned(), 4242), ("rx_queue_0_drops".to_owned(), 0)];
            assert_eq!(read("near").unwrap(), expected);
            assert_eq!(["lo", "absent", "a-name-that-is-too-long"].map(read), [None, None, None]);
            return;
        }
        let unshare = |then: &str| {
            let script = format!("ip link add far index 4242 type veth peer name near index 77\n{then}");
            let (tests, thread) = (std::env::current_exe().unwrap(), std::thread::current());
            let mut command = Command::new("unshare");
            command.args(["-rn", "sh", "-ec", &script]).arg(tests).arg(thread.name().unwrap());
            command.env(INSIDE, "1").output()
        };
        if !unshare("").is_ok_and(|output| output.status.success()) {
            let why = "skipped: `unshare -rn` and `ip link add ... type veth` do not work here";
            return writeln!(std::io::stderr(), "{why}").unwrap();
        }
        let output = unshare(r#"exec "$0" --exact "$1""#).unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
    }
}
