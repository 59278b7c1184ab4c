//! The findings about GPU memory: why it cannot be used, and why it fails or is slow where host memory is
//! not.

mod cause;
mod setup;
#[cfg(test)]
mod tests;

pub use cause::{Comparison, failure, hindrances, slowness};
#[cfg(test)]
pub use setup::codes;
pub use setup::{fault, remarks};

use super::kinds::{GPU_MEMORY_UNIFIED, GPU_MEMORY_UNTESTED, UNSUPPORTED};
use crate::model::{Finding, Pair, Side};
use crate::path::Path;

/// The note for a test in host memory between hosts of which some have GPUs.
pub fn untested(path: &Path, has_gpus: Pair<bool>) -> Option<Finding> {
    let (local, remote) = (&path.ends.local.host, &path.ends.remote.host);
    let side = Side::of(has_gpus)?;
    let hosts = match side {
        Side::Remote => remote.to_string(),
        Side::Both if local != remote => format!("{local} and {remote}"),
        _ => local.to_string(),
    };
    let flags = match side {
        Side::Local => "--gpu nearest --remote-gpu none",
        Side::Remote => "--remote-gpu nearest",
        _ => "--gpu nearest",
    };
    let summary = format!("only host memory was tested, and not the GPUs of {hosts}");
    Some(GPU_MEMORY_UNTESTED.note(side, summary).fix(format!("add {flags}")))
}

/// The note for a test that used host memory because `gpu`, which names its host too, has no other.
pub fn unified(side: Side, gpu: &str) -> Finding {
    GPU_MEMORY_UNIFIED
        .note(side, format!("{gpu} has unified memory and no GPUDirect RDMA, so host memory was tested"))
        .fix("none needed; programs there send from pinned host memory, which the GPU reads in place")
}

/// The note for a latency test that timed writes with an immediate value in place of plain ones.
pub fn write_replaced() -> Finding {
    let summary =
        "the CPU cannot watch GPU memory for a plain write, so writes with an immediate value were timed";
    UNSUPPORTED.note(Side::Both, summary).fix("compare it with `lat --op write-imm` in host memory")
}
