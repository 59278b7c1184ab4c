//! Reads this machine: its RDMA devices, network, counters and limits. Judging them is `diagnose`'s job.
//!
//! `reader` fills in each [`Device`] and [`Port`]. `inventory` is the short form of the result, from which a
//! test chooses its path, and `snapshot` is the full form, which `doctor` audits and saves.

mod bounded;
pub mod cabling;
pub mod clock;
pub mod closed_streams;
pub mod counters;
mod device;
mod disclosure;
mod drivers;
mod ethtool;
mod folder;
pub mod governor;
pub mod gpu;
pub mod heap;
pub mod input;
pub mod inventory;
pub mod live;
pub mod net;
mod netlink;
pub mod numa;
pub mod output;
mod port;
pub mod port_users;
pub mod priorities;
pub mod process;
mod reader;
pub mod resources;
pub mod routing;
pub mod settings;
pub mod snapshot;
pub mod timeout;
pub mod tree;
mod wires;

pub use device::{Device, DeviceKind, Function, NodeAccess, PcieErrors, Quota, Uverbs, VerbsAccess};
pub use disclosure::Disclosure;
pub use drivers::DriverFamily;
pub use netlink::devlink::{ConfigMode, Devlink, HealthReporter, Switch};
pub use port::{GidSlot, Limits, Port};
pub use reader::{any_sign_of_rdma, kind_of};

use crate::name::Name;

/// The name of the host under `root`.
pub fn name_in(root: &tree::Node) -> Name {
    match root.is_this_machine() {
        true => name(),
        false => Name::new(root.at("proc/sys/kernel/hostname").text().as_deref().unwrap_or("recorded-host")),
    }
}

/// This machine's host name.
pub fn name() -> Name {
    Name::new(&nix::unistd::gethostname().unwrap_or_default().to_string_lossy())
}
