//! A strict `libibverbs.so.1` for tests. It moves real data through the soft engine, refuses what real
//! adapters refuse, and says on standard error which rule was broken. See `docs/test-adapter.md`.
//!
//! This crate is both that library and the way to put a program on it:
//!
//! ```no_run
//! use rdmakit_test_adapter::{Adapter, Profile, broken_rules};
//!
//! let here = Adapter::new(&Profile::CONNECTX_ROCE).delivers(70);
//! let there = here.clone().host(2);
//! let mut server = there.command("ib_write_bw").spawn()?;
//! let client = here.command("ib_write_bw").arg(there.address().to_string()).output()?;
//! assert!(broken_rules(&String::from_utf8_lossy(&client.stderr)).is_empty());
//! server.wait()?;
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! Layers, from the bottom: `profile` and `settings` describe a host; `port`, `wire` and `link` model
//! its ports and the fabric; `nic` holds the verbs objects and their rules; `exports` is the C face.

pub mod abi;
pub mod exports;
mod launch;
mod link;
mod nic;
mod port;
mod profile;
mod rule;
mod settings;
mod wire;

pub use launch::{Adapter, free_port};
pub use profile::Profile;
pub use rule::{BROKEN_PREFIX, NOTE_PREFIX, Rule, broken_rules, notes};
