//! The result of a probe, in which each end of a path writes a few bytes to the other.

use super::{Fault, Pair};

/// What became of one end's write in a probe.
#[derive(Clone, Debug)]
pub struct ProbeOutcome {
    pub fault: Option<Fault>,
    /// Whether the other end saw it, acknowledged or not.
    pub arrived: bool,
}

/// The outcome of each host's write.
pub type ProbeResult = Pair<ProbeOutcome>;
