//! What a coordinator and its agents tell each other, and how that is framed.
//!
//! A frame holds any number of messages, each as two lines: the message in JSON, and a body that the
//! coordinator passes on unread. All ranks of a run are one version, so this may change, with a new
//! `Capabilities::for_mesh`. Only [`Greeting`] and [`FINISH`] must stay as they are, so that a rank of
//! another version can be refused by name.

use super::message::{PairOutcome, Task};
use crate::host::inventory::Inventory;
use crate::model::library::JobEnvironment;
use crate::model::{ControlError, FindingRecord, Resources};
use crate::name::Name;
use crate::peer::{Capabilities, Part};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

/// The frame that ends an agent's part in a run.
pub(super) const FINISH: &[u8] = br#"{"type":"finish"}"#;

/// The first frame of an agent.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub(super) enum Greeting {
    Join(Join),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Join {
    pub(super) rank: u32,
    pub(super) size: u32,
    pub(super) job: String,
    pub(super) name: Name,
    /// An id that is equal for ranks that see the same ports.
    pub(super) machine: String,
    pub(super) address: Option<IpAddr>,
    #[serde(default)]
    pub(super) capabilities: Capabilities,
}

/// A `tunnel` is the control session of one test.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum ToAgent {
    /// Answered by `HostPorts`, or by `OverLimit` if the agent's limits do not leave what it `needs`.
    /// `job` is that of `--as`, and holds for this list and for all later tests.
    ListPorts {
        soft: bool,
        needs: Resources,
        job: Option<JobEnvironment>,
    },
    /// Makes the agent the client of a test. The body is the server's port, or is empty if the session is to
    /// be relayed throughout. `addresses` are the client's and the server's.
    Test {
        tunnel: u64,
        task: Task,
        addresses: [Option<IpAddr>; 2],
    },
    /// `Part::Open` makes the agent the server of a test.
    Relay(u64, Part),
    Close(u64),
    /// Starts the senders of an incast.
    Go,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum FromAgent {
    /// With `--as`, what is wrong with the host's settings. It comes before `HostPorts`.
    SettingsFindings(Vec<FindingRecord>),
    HostPorts(Inventory, Capacity),
    /// The agent is short of descriptors or threads, or is a `serve` at one of its limits.
    OverLimit(Limit),
    Relay(u64, Part),
    /// A sender of an incast has set up, and waits for `Go`.
    Ready(u64),
    Done(u64, Box<PairOutcome>),
    /// A signal has told the agent to stop.
    Leaving,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Limit {
    Process(String),
    Server(String),
}

/// What an agent has for running several tests at once.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Capacity {
    pub(super) cores: usize,
    pub(super) tests: usize,
}

/// Adds a message to `frame`. The body must have no line break, as compact JSON has none.
pub(super) fn append(frame: &mut Vec<u8>, message: &impl Serialize, body: &[u8]) {
    // Writing to memory fails only for a map whose keys are not strings, and a message has none.
    let _ = serde_json::to_writer(&mut *frame, message);
    frame.push(b'\n');
    frame.extend_from_slice(body);
    frame.push(b'\n');
}

pub(super) fn frame(message: &impl Serialize, body: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    append(&mut frame, message, body);
    frame
}

/// The messages of a frame, each with its body.
pub(super) fn messages<T: DeserializeOwned>(
    mut frame: &[u8],
) -> impl Iterator<Item = Result<(T, &[u8]), ControlError>> {
    std::iter::from_fn(move || {
        let is_over = frame.is_empty();
        let [message, body] = [(); 2].map(|()| {
            let (line, rest) = frame.split_at(memchr::memchr(b'\n', frame).unwrap_or(frame.len()));
            frame = rest.get(1..).unwrap_or_default();
            line
        });
        let malformed = |error: serde_json::Error| ControlError::Protocol(error.to_string());
        (!is_over).then(|| Ok((serde_json::from_slice(message).map_err(malformed)?, body)))
    })
}
