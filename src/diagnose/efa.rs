//! The findings that only EFA has: an operation that its devices lack, and silence between two of them.

use super::kinds::{DATA_PATH_FILTERED, UNSUPPORTED};
use crate::model::{Finding, Op, Side};
use crate::path::Path;

pub fn left_out(op: Op) -> Finding {
    let summary = format!("the bandwidth of {op}s is not measured, since not both EFA devices have them");
    UNSUPPORTED.note(Side::Both, summary).fix("none needed; only newer instance types have them")
}

/// No probe passed. EFA has no routes, partitions or classes of its own that could be the cause.
pub(super) fn silent(path: &Path) -> Finding {
    let (local, remote) = (&path.ends.local, &path.ends.remote);
    let summary = format!(
        "no EFA packet passes between {} on {} and {} on {}: a security group drops them, or the instances \
         are in different zones or VPCs",
        local.port, local.host, remote.port, remote.host
    );
    DATA_PATH_FILTERED.error(Side::Path, summary).fix(
        "give the EFA interfaces' security group an inbound and an outbound rule that allow all traffic \
         with that same group; a rule for 0.0.0.0/0 does not cover EFA",
    )
}
