//! The measuring code: runs a checked plan on queue pairs or on the message channel, and counts what
//! completed.
//!
//! `runner.rs` is the way in. Nothing here prints, or knows how the two ends found each other.

mod adapter;
mod buffers;
mod channel_endpoint;
mod channel_runner;
pub mod cm;
mod compat_runner;
mod endpoint;
mod flow_probe;
mod greeting;
mod header_probe;
mod latency;
mod memory;
mod meter;
mod pacer;
mod pattern;
mod periodic_checks;
mod probe;
mod qp_runner;
mod receiver;
mod reorder;
mod runner;
mod sender;
mod settings;
mod stream;
#[cfg(test)]
mod tests;
mod threaded_runner;
mod trace;
mod udp;
mod verifier;

pub use adapter::{Adapter, Adapters, PortSelection, SharedContexts};
pub use channel_endpoint::ChannelEndpoint;
pub use compat_runner::{Alignment, CompatRunner};
pub use endpoint::{Address, ConnectionParams, Destination};
pub use flow_probe::FlowProbe;
pub use header_probe::{HeaderAddress, HeaderProbe};
pub use memory::{KeepGpusOpen, OpenGpus, install_scatter_switch};
pub use periodic_checks::{Flow, RunControl};
pub use probe::{Nonce, Probe};
pub use qp_runner::QpRunner;
pub use runner::{Runner, memory_needed, new_runner};
pub use settings::Settings;
pub use trace::trace;
