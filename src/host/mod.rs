//! Reads this machine. Nothing here judges what it finds.

pub mod clock;
pub mod counters;
mod gather;
pub mod governor;
pub mod heap;
pub mod input;
pub mod inventory;
pub mod net;
pub mod numa;
pub mod pcie;
pub mod process;
pub mod snapshot;
pub mod tree;
pub mod whole_file;

use crate::name::Name;

pub fn name() -> Name {
    Name::new(&nix::unistd::gethostname().unwrap_or_default().to_string_lossy())
}
