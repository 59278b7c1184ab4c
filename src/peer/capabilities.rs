//! What each end of a control connection can do beyond the first release's protocol.
//!
//! Unknown fields of a message are ignored, so an older `serve` would drop a new part of a plan and measure
//! something else. Each such part gets a capability, and a client sends the plan only to a server that has
//! it.

use crate::model::{Plan, Role};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// The server opens a GPU when asked, and a plan may put its buffers there.
pub(super) const GPU_MEMORY: &str = "gpu-memory";
/// A plan may give the two ends different kinds of memory.
const MEMORY_PER_END: &str = "memory-per-end";
/// A server helps to find swapped cables.
pub(super) const CABLING: &str = "cabling";
/// The server tells what its files and environment say to NCCL or UCX.
pub(super) const LIBRARY_SETTINGS: &str = "library-settings";
/// A client may open further sessions on its connection, to test several rails at once.
pub(super) const SESSIONS: &str = "sessions";
/// The requests that probe flows, show headers and trace.
pub(super) const FLOWS: &str = "flows";
/// A server that initiates can report its progress while it runs.
pub(super) const PROGRESS: &str = "progress";
/// The messages between the ranks of `mesh`. Any change to them takes a new number.
const MESH: &str = "mesh-4";

/// Names that this version does not know are kept, and match nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Capabilities(BTreeSet<String>);

impl Capabilities {
    fn of<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        Self(names.into_iter().map(Into::into).collect())
    }

    pub fn of_this_program() -> Self {
        Self::of([CABLING, FLOWS, GPU_MEMORY, LIBRARY_SETTINGS, MEMORY_PER_END, MESH, PROGRESS, SESSIONS])
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.0.contains(name)
    }

    /// What a server must have to run `plan` as it is meant.
    pub(super) fn for_plan(plan: &Plan) -> Self {
        let gpu = plan.features.memory.of(Role::Server).is_gpu().then_some(GPU_MEMORY);
        Self::of(gpu.into_iter().chain(plan.features.memory_differs().then_some(MEMORY_PER_END)))
    }

    /// What a rank must have to take part in this program's `mesh`.
    pub fn for_mesh() -> Self {
        Self::of([MESH])
    }

    pub fn includes(&self, needed: &Self) -> bool {
        self.first_missing(needed).is_none()
    }

    pub(super) fn first_missing<'a>(&self, needed: &'a Self) -> Option<&'a str> {
        needed.0.iter().find(|name| !self.0.contains(*name)).map(String::as_str)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
