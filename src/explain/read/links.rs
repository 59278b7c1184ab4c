//! Tells a link that the kernel reports lost from one that has not come up yet, or that is a spare.

use crate::explain::event::HostName;
use crate::explain::time::Time;
use crate::name::Name;
use std::collections::HashMap;

/// How long after the driver has found an adapter its ports may be down as a matter of course.
const BOOT_SECONDS: f64 = 300.0;
const MOST_FUNCTIONS: usize = 16_384;

/// A host and a PCI address.
pub type Function = (Option<HostName>, Option<Name>);

#[derive(Clone, Copy)]
pub enum State {
    Found(Option<Time>),
    Up,
    Down,
}

#[derive(Default)]
pub struct Links(HashMap<Function, State>);

impl Links {
    pub fn set(&mut self, function: Function, state: State) {
        if self.0.len() < MOST_FUNCTIONS || self.0.contains_key(&function) {
            self.0.insert(function, state);
        }
    }

    /// Whether `Link down` is a loss. The driver also prints it when an interface is first switched on.
    pub fn is_loss(&self, function: &Function, time: Option<Time>, uptime: Option<f64>) -> bool {
        match self.0.get(function) {
            Some(State::Up | State::Down) => true,
            Some(State::Found(found)) => {
                time.zip(*found).and_then(|(now, found)| now.since(found)).is_some_and(|s| s > BOOT_SECONDS)
            }
            None => uptime.is_none_or(|seconds| seconds > BOOT_SECONDS),
        }
    }

    /// Whether a cable that is reported unplugged is known to have carried a link until then.
    pub fn was_cabled(&self, function: &Function, uptime: Option<f64>) -> bool {
        match self.0.get(function) {
            Some(state) => matches!(state, State::Up),
            None => uptime.is_some_and(|seconds| seconds > BOOT_SECONDS),
        }
    }
}
