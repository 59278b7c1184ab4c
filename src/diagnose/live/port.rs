//! Follows one port from sample to sample: its rates, and the rules for its state and its link's rate.

use super::counters::{Rules, Tallies};
use crate::diagnose::audit::list;
use crate::diagnose::kinds::{ADAPTER_FAULT, BOND_DEGRADED, LINK_RATE_LOW};
use crate::diagnose::wording::{self, CHECK_CABLING, RESET_ADAPTER};
use crate::host::counters::Meaning::{self, *};
use crate::host::counters::{Growth, History, Total};
use crate::host::live::{PortFacts, PortSample};
use crate::model::{Finding, Host, Severity, Subject};
use crate::name::Name;
use rdmakit_verbs::{LinkLayer, PortState};
use std::sync::Arc;
use std::time::Duration;

/// How long a subnet manager may take to configure a link that has just come up.
const BRING_UP: Duration = Duration::from_secs(30);
/// Traffic between a card's own functions can exceed its link's rate, but not by this factor.
const IMPOSSIBLE: f64 = 4.0;
/// More than any link carries.
const FASTEST_GBPS: f64 = 3200.0;

/// Where a port's received and sent data may be counted, the best first.
const DATA: [[Meaning; 2]; 3] = [
    [DataReceived, DataSent],
    [DriverDataReceived, DriverDataSent],
    [InterfaceDataReceived, InterfaceDataSent],
];

/// A port during one interval. A figure is `None` if the port does not count it, or its counter did not tell.
#[derive(Clone)]
pub struct PortStatus {
    pub facts: Arc<PortFacts>,
    pub state: PortState,
    pub rx_gbps: Option<f64>,
    pub tx_gbps: Option<f64>,
    pub rx_bytes: Option<u64>,
    pub tx_bytes: Option<u64>,
    /// Gaps in the packet sequence or time-outs, whichever were more.
    pub losses_per_second: Option<f64>,
    /// The share of the time in which the port was paused or paused its link, in the worst priority.
    pub paused: Option<f64>,
    pub pauses_per_second: Option<f64>,
    pub cnps_per_second: Option<f64>,
    pub totals: Vec<Total>,
}

impl PortStatus {
    fn unknown(facts: &Arc<PortFacts>) -> Self {
        Self {
            facts: Arc::clone(facts),
            state: PortState::Unknown,
            rx_gbps: None,
            tx_gbps: None,
            rx_bytes: None,
            tx_bytes: None,
            losses_per_second: None,
            paused: None,
            pauses_per_second: None,
            cnps_per_second: None,
            totals: Vec::new(),
        }
    }

    /// The names of the counters that can hold no more, and so would hide what they count.
    pub fn saturated(&self) -> Vec<String> {
        self.totals.iter().filter(|total| total.saturated).map(|total| total.count.name()).collect()
    }
}

pub(super) struct FollowedPort {
    pub(super) status: PortStatus,
    history: History,
    tallies: Tallies,
    /// The last state that could be read.
    state: Option<PortState>,
    was_active: bool,
    /// How long ago the port left the state Down, while it is not active yet.
    coming_up: Option<Duration>,
    /// The link's rate as it was last read while the port was active, and the highest such.
    rates_gbps: Option<(f64, f64)>,
    lost_bond_members: Vec<Name>,
    samples_missed: u32,
}

impl FollowedPort {
    pub(super) fn new(sample: &PortSample) -> Self {
        Self {
            status: PortStatus::unknown(&sample.facts),
            history: History::default(),
            tallies: Tallies::default(),
            state: None,
            was_active: false,
            coming_up: None,
            rates_gbps: None,
            lost_bond_members: Vec::new(),
            samples_missed: 0,
        }
    }

    pub(super) fn state(&self) -> Option<PortState> {
        self.state
    }

    /// The port of a driver that has not answered in time. Its counters go on from the last answer.
    pub(super) fn unanswered(self) -> Self {
        Self { status: PortStatus::unknown(&self.status.facts), ..self }
    }

    /// Takes the next sample, and returns what its counters show.
    pub(super) fn advance(
        &mut self,
        host: &Name,
        PortSample { facts, state, counters, lost_bond_members }: PortSample,
    ) -> Vec<Finding> {
        self.lost_bond_members = lost_bond_members;
        // The counters of another interface are other counters.
        if facts.netdev != self.status.facts.netdev {
            self.history = History::default();
        }
        let growth = self.history.advance(counters);
        let (before, now) = (self.state, state.or(self.state));
        let is_active = now == Some(PortState::Active);
        let rules = Rules { host, facts: &facts, growth: &growth };
        let mut findings = Vec::new();
        // A link that is down, or comes up for the first time, moves its error counters too.
        if is_active && self.was_active {
            findings.extend(rules.flap());
            findings.extend(rules.link_errors(&mut self.tallies).into_iter().filter(|_| before == now));
        }
        findings.extend(rules.host_errors(&mut self.tallies));

        self.coming_up = match now {
            Some(PortState::Down) => Some(Duration::ZERO),
            _ => self.coming_up.filter(|_| !is_active).map(|time| time + growth.elapsed),
        };
        if let Some(rate) = facts.rate_gbps.filter(|_| state == Some(PortState::Active)) {
            self.rates_gbps = Some((rate, self.rates_gbps.map_or(rate, |(_, best)| best.max(rate))));
        }
        self.status = self.measure(
            &rules,
            PortStatus { state: state.unwrap_or(PortState::Unknown), ..PortStatus::unknown(&facts) },
        );
        (self.state, self.was_active, self.samples_missed) = (now, self.was_active || is_active, 0);
        findings.into_iter().map(|finding| finding.about(self.subject(host))).collect()
    }

    fn measure(&self, rules: &Rules, blank: PortStatus) -> PortStatus {
        let (growth, facts, totals): (&Growth, _, _) = (rules.growth, rules.facts, self.history.totals());
        let per_second =
            |count: u64| Some(count as f64 / growth.elapsed.as_secs_f64()).filter(|rate| rate.is_finite());
        let most =
            |meanings: &[Meaning]| per_second(growth.most(meanings)).filter(|_| growth.is_exact(meanings));
        // An adapter's interface does not count RDMA.
        let sources = &DATA[..if facts.software { 3 } else { 2 }];
        let [received, sent] =
            [0, 1].map(|way| sources.iter().map(|source| source[way]).find(|&it| self.history.has(it)));
        let gbps = |meaning: Option<Meaning>| {
            let bytes = growth.total(&[meaning?]).filter(|_| growth.is_exact(meaning.as_slice()))?;
            let limit = facts.link_gbps.map_or(FASTEST_GBPS, |link| IMPOSSIBLE * link);
            per_second(bytes).map(|rate| rate * 8e-9).filter(|&gbps| gbps <= limit)
        };
        let bytes = |meaning: Option<Meaning>| {
            let own = totals.iter().filter(|total| Some(total.count.meaning()) == meaning);
            own.map(|total| Some(total.value).filter(|_| !total.saturated))
                .reduce(|a, b| a?.checked_add(b?))?
        };
        let counts_loss = growth.is_exact(&[GapsSeen, GapsReported, GapsInReadAnswers, Retries]);
        PortStatus {
            rx_gbps: gbps(received),
            tx_gbps: gbps(sent),
            rx_bytes: bytes(received),
            tx_bytes: bytes(sent),
            losses_per_second: per_second(rules.gaps().max(rules.retries())).filter(|_| counts_loss),
            paused: most(&[PauseTimeReceived, PauseTimeSent]).map(|micros| (micros * 1e-6).min(1.0)),
            pauses_per_second: most(&[PausesReceived, PausesSent]),
            cnps_per_second: most(Meaning::CONGESTION_SIGNALS),
            totals,
            ..blank
        }
    }

    fn subject(&self, host: &Name) -> Subject {
        let facts = &self.status.facts;
        let (device, interface) = (Some(facts.device.clone()), facts.netdev.clone());
        Subject { host: Some(host.clone()), device, port: Some(facts.number), interface, rail: None }
    }

    /// The finding for a bond that works on fewer members than it has.
    pub(super) fn bond_finding(&self, host: &Name) -> Option<Finding> {
        let (facts, lost) = (&self.status.facts, &self.lost_bond_members);
        (self.state == Some(PortState::Active) && !lost.is_empty()).then(|| {
            let summary = format!("the bond under {facts} on {host} has no link on {}", list(lost));
            BOND_DEGRADED.warning(Host::Local, summary).fix(CHECK_CABLING).about(self.subject(host))
        })
    }

    /// What is wrong with the link as it stands. Beside ports that work, one that was never used may be down,
    /// unless the user has asked for it.
    pub(super) fn link_finding(&self, host: &Name, none_works: bool, is_asked_for: bool) -> Option<Finding> {
        let (facts, state) = (&self.status.facts, self.state?);
        let is_needed = self.was_active || facts.has_address || none_works || is_asked_for;
        let infiniband = facts.link_layer == LinkLayer::Infiniband;
        let finding = if state == PortState::Active {
            let (rate, best) = self.rates_gbps.filter(|(rate, best)| rate < best)?;
            LINK_RATE_LOW
                .warning(
                    Host::Local,
                    format!("{facts} on {host} runs at {rate} Gb/s, and ran at {best} before"),
                )
                .fix(
                    "unless it is meant to be slower, check the switch port's speed and split; then reseat \
                     or replace its cable, which interrupts its traffic",
                )
        } else if infiniband && state == PortState::Init && self.coming_up.is_none_or(|time| time >= BRING_UP)
        {
            let finding = wording::no_subnet_manager(Host::Local, host, facts, None, !none_works);
            Finding { severity: if is_needed { Severity::Error } else { Severity::Warning }, ..finding }
        } else if is_needed {
            wording::port_down(Host::Local, host, facts, state, facts.netdev.as_ref().filter(|_| !infiniband))
        } else {
            return None;
        };
        Some(finding.about(self.subject(host)))
    }

    /// Virtual functions and software devices are made and removed with the jobs that use them.
    pub(super) fn would_be_missed(&self) -> bool {
        self.was_active && !self.status.facts.software && !self.status.facts.virtual_function
    }

    /// Whether this is the port that has `gone`, under a new name.
    pub(super) fn replaces(&self, gone: &Self) -> bool {
        let (own, other) = (&self.status.facts, &gone.status.facts);
        own.pci.is_some() && (&own.pci, own.number) == (&other.pci, other.number)
    }

    /// Notes a sample that lacked the port. One such is no finding, since a device that is renamed has one.
    pub(super) fn miss(&mut self, host: &Name, none_works: bool) -> Option<Finding> {
        let severity = if none_works { Severity::Error } else { Severity::Warning };
        (self.history, self.state) = (History::default(), None);
        self.samples_missed = self.samples_missed.saturating_add(1);
        let finding = ADAPTER_FAULT
            .at(
                severity,
                Host::Local,
                format!("{} on {host} was active, and has vanished", self.status.facts),
            )
            .evidence("its adapter has failed, its driver was unloaded, or a container has taken it")
            .fix(RESET_ADAPTER);
        (self.samples_missed > 1).then(|| finding.about(self.subject(host)))
    }
}
