//! Runs a validated [`Plan`] on connected queue pairs and gives a [`Tally`]. Nothing here prints, or
//! knows how the two ends found each other.

mod adapter;
mod buffers;
mod channel;
pub mod cm;
mod conduit;
mod endpoint;
mod fault;
mod features;
mod harness;
mod latency;
mod measurement;
mod meter;
mod pacer;
mod pattern;
mod plan;
mod probe;
mod pulse;
mod receiver;
mod rig;
mod sender;
mod settings;
mod station;
mod stream;
mod team;
mod verifier;

pub use adapter::{Adapter, Adapters, Attachment};
pub use conduit::Conduit;
pub use endpoint::{Address, Destination, MAX_READS, Wiring};
pub use fault::Fault;
pub use features::{Features, Memory, Service};
pub use harness::{Harness, harness, memory};
pub use measurement::{Latency, Measurement, Span, Tally};
pub use plan::{Direction, Inline, Limit, MAX_QPS, MAX_SIZE, Mode, Op, Plan, Role};
pub use probe::{Nonce, Probe};
pub use pulse::{Flow, Watch};
pub use rig::Rig;
pub use settings::Settings;
pub use station::{Grid, Station};
