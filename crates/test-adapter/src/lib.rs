//! A strict `libibverbs.so.1` for tests. It moves real data through the soft engine, refuses what real
//! adapters refuse, and says on standard error which rule was broken. See `docs/test-adapter.md`.
//!
//! This crate is both that library and the way to put a program on it:
//!
//! ```no_run
//! use rdmakit_test_adapter::{Adapter, Process, Profile, broken_rules};
//!
//! let here = Adapter::new(&Profile::CONNECTX_ROCE).delivers(70);
//! let there = here.clone().host(2);
//! let mut server = Process::start(&mut there.command("ib_write_bw"))?;
//! server.await_listener(18515)?;
//! let client = Process::start(here.command("ib_write_bw").arg(there.address().to_string()))?.wait()?;
//! assert!(client.status.success() && broken_rules(&client.stderr).is_empty());
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! Layers, from the bottom: `profile` and `settings` describe a host; `port`, `wire` and `link` model
//! its ports and the fabric; `nic` holds the verbs objects and their rules; `exports` is the C face.
//! `no_data` replaces post and poll on the profile of that name.

pub mod abi;
pub mod exports;
mod launch;
mod link;
mod nic;
mod no_data;
mod port;
mod process;
mod profile;
mod rails;
mod rule;
mod settings;
mod wire;

pub use launch::{Adapter, free_port};
pub use process::{Ended, Process};
pub use profile::Profile;
pub use rule::{BROKEN_PREFIX, NOTE_PREFIX, Rule, broken_rules, notes};
