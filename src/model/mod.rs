//! The data that the other modules exchange. Nothing here does I/O, or imports another part of the program.

pub mod change;
mod control_error;
mod fault;
mod features;
mod finding;
mod finding_record;
pub mod fleet;
pub mod flows;
pub mod gpu;
pub mod host_record;
pub mod hostlist;
pub mod library;
mod measurement;
mod pair;
mod pcie;
mod plan;
mod probe;
mod resources;
pub mod run;
pub mod secret;
pub mod selection_record;
mod target;
pub mod timeline;
pub mod tuning;

pub use control_error::{ConnectError, ControlError, HandshakeError};
pub use fault::Fault;
pub use features::{Features, Memory, MemoryKinds, Service};
pub use finding::{Finding, Kind, Outcome, Severity, Side, Subject, Verdict, rail_name};
pub use finding_record::FindingRecord;
pub use measurement::{InitiatorStats, Latency, Measurement, QpStats, Span};
pub use pair::{Host, Pair};
pub use pcie::{PcieCause, PcieLink};
pub use plan::{Direction, Inline, Limit, MAX_QPS, MAX_SIZE, Mode, Op, Plan, Role};
pub use probe::{ProbeOutcome, ProbeResult};
pub use resources::{ProcessLimit, Resources, Shortage};
pub use target::{IpAndPort, Target};
