//! Judges a host's ports sample after sample, for `top` and `watch`. The rules say what is wrong now, and
//! `episodes.rs` turns that into findings that start and end.

mod counters;
mod episodes;
mod peer;
mod port;

pub use episodes::Episode;
pub use peer::{PeerStatus, RailStatus};
pub use port::PortStatus;

use super::audit::list;
use super::kinds::{ADAPTER_FAULT, NO_RDMA_DEVICE, NO_SUCH_DEVICE};
use super::wording::RESET_ADAPTER;
use crate::host::live::{DeviceSample, PortSample};
use crate::model::{Finding, Side, Subject};
use crate::name::Name;
use episodes::Episodes;
use port::FollowedPort;
use rdmakit_verbs::PortState;
use std::time::{Duration, SystemTime};

/// Errors come in bursts, so a finding from counters lasts until they have stood still for this many samples.
const QUIET_SAMPLES: u32 = 5;
/// The most ports that are remembered after they have vanished.
const MOST_VANISHED: usize = 512;

/// What one sample showed.
pub struct Interval {
    pub time: SystemTime,
    pub host: Name,
    pub ports: Vec<PortStatus>,
    /// The peers that have been probed so far.
    pub peers: Vec<PeerStatus>,
    pub started: Vec<Finding>,
    pub ended: Vec<Episode>,
    /// All that lasts, with what has just started, the gravest first.
    pub active: Vec<Episode>,
}

pub struct Judge {
    host: Name,
    /// The devices or interfaces that the user has named, if any.
    named: Vec<Name>,
    /// The number of the port that the user has named with them.
    number: Option<u8>,
    ports: Vec<FollowedPort>,
    episodes: Episodes,
}

impl Judge {
    pub fn new(host: Name, named: Vec<Name>, number: Option<u8>) -> Self {
        Self { host, named, number, ports: Vec::new(), episodes: Episodes::default() }
    }

    /// `peers` is `None` if none are probed.
    pub fn judge(
        &mut self,
        time: SystemTime,
        mut devices: Vec<DeviceSample>,
        peers: Option<Vec<PeerStatus>>,
    ) -> Interval {
        devices.retain_mut(|device| self.keep_named(device));
        let (mut states, mut events) = (Vec::new(), Vec::new());
        let mut vanished = std::mem::take(&mut self.ports);
        let is_any_unread = devices.iter().any(|device| device.ports.is_none());
        for device in devices {
            states.extend(device.stuck_for.map(|time| self.stuck(&device.name, time)));
            let Some(samples) = device.ports else {
                let own = vanished.extract_if(.., |port| port.status.facts.device == device.name);
                self.ports.extend(own.map(FollowedPort::unanswered));
                continue;
            };
            for sample in samples {
                let is_it = |port: &FollowedPort| {
                    let facts = &port.status.facts;
                    (&facts.device, facts.number) == (&sample.facts.device, sample.facts.number)
                };
                let known = vanished.iter().position(is_it).map(|index| vanished.remove(index));
                let mut port = known.unwrap_or_else(|| FollowedPort::new(&sample));
                events.extend(port.advance(&self.host, sample));
                self.ports.push(port);
            }
        }
        let ports: Vec<_> = self.ports.iter().map(|port| port.status.clone()).collect();
        let none_works = !is_any_unread
            && self.ports.iter().all(|port| port.state().is_some_and(|state| state != PortState::Active));
        for port in &self.ports {
            // A named device needs one port that works, and its other may have no cable.
            let serves = |other: &FollowedPort| {
                other.status.facts.device == port.status.facts.device
                    && other.state() == Some(PortState::Active)
            };
            let is_asked_for = !self.named.is_empty() && !self.ports.iter().any(serves);
            states.extend(port.link_finding(&self.host, none_works, is_asked_for));
            states.extend(port.bond_finding(&self.host));
        }

        vanished.retain(|gone| gone.would_be_missed() && !self.ports.iter().any(|port| port.replaces(gone)));
        vanished.truncate(MOST_VANISHED);
        states.extend(vanished.iter_mut().filter_map(|gone| gone.miss(&self.host, none_works)));
        self.ports.append(&mut vanished);
        // Probes may use a device that sysfs does not show, and say so themselves if there is none.
        let has = |name: &Name| {
            let mut all = self.ports.iter().map(|port| &port.status.facts);
            all.any(|facts| facts.device == *name || facts.netdev.as_ref() == Some(name))
        };
        let missing: Vec<_> = self.named.iter().filter(|name| !has(name)).cloned().collect();
        if (self.ports.is_empty() || !missing.is_empty()) && !is_any_unread && peers.is_none() {
            states.push(self.no_port(&missing).about(self.subject()));
        }
        let peers = peers.unwrap_or_default();
        states.extend(peers.iter().flat_map(|peer| peer.findings(&self.host)));

        let lasting = |samples| move |finding| (finding, samples);
        let seen = states.into_iter().map(lasting(1)).chain(events.into_iter().map(lasting(QUIET_SAMPLES)));
        let (started, ended) = self.episodes.advance(time, seen);
        Interval {
            time,
            host: self.host.clone(),
            ports,
            peers,
            started,
            ended,
            active: self.episodes.active(),
        }
    }

    /// Drops the ports that the user has not named, and returns whether the device is still of interest.
    fn keep_named(&self, device: &mut DeviceSample) -> bool {
        let has_number = |port: &PortSample| self.number.is_none_or(|number| number == port.facts.number);
        device.ports.iter_mut().for_each(|ports| ports.retain(has_number));
        if self.named.is_empty() || self.named.contains(&device.name) {
            return true;
        }
        let is_named =
            |port: &PortSample| port.facts.netdev.as_ref().is_some_and(|name| self.named.contains(name));
        device.ports.iter_mut().for_each(|ports| ports.retain(is_named));
        device.ports.is_some() || self.ports.iter().any(|port| port.status.facts.device == device.name)
    }

    fn no_port(&self, missing: &[Name]) -> Finding {
        let number = self.number.map(|number| format!(" {number}")).unwrap_or_default();
        match missing {
            [] => NO_RDMA_DEVICE
                .error(Side::Local, format!("{} has no RDMA port", self.host))
                .fix("`rdmakit doctor` finds the first thing that is missing"),
            named => NO_SUCH_DEVICE
                .error(Side::Local, format!("{} has no RDMA port{number} of {}", self.host, list(named)))
                .fix("name one that `rdmakit devices` lists, or leave out -d"),
        }
    }

    fn subject(&self) -> Subject {
        Subject { host: Some(self.host.clone()), ..Subject::default() }
    }

    fn stuck(&self, device: &Name, time: Duration) -> Finding {
        let summary =
            format!("the driver of {device} on {} has not answered for {} s", self.host, time.as_secs());
        let subject = Subject { device: Some(device.clone()), ..self.subject() };
        ADAPTER_FAULT.error(Side::Local, summary).fix(RESET_ADAPTER).about(subject)
    }
}

#[cfg(test)]
mod tests;
