//! Collects the evidence for a diagnosis: counters over the test, each host's audit, and probes after a
//! failure.

use super::path_choice::{SMALL_PROBE, candidates, without_picks};
use super::{Findings, Job};
use crate::diagnose;
use crate::diagnose::dead_path::{DeadPathEvidence, ProbedPath};
use crate::diagnose::kinds::MTU_SMALL;
use crate::diagnose::speed::JudgedMeasurement;
use crate::diagnose::traffic::Traffic;
use crate::host::DeviceKind;
use crate::host::counters::{Growth, Sample};
use crate::model::{Fault, Finding, Host, Pair, Severity};
use crate::path::{End, HostView, Path};
use crate::peer::RunError;
use rdmakit_verbs::{GidType, LinkLayer, Mtu};
use std::time::Duration;

/// How long to wait before reading counters, since drivers answer from a cache that is up to 10 ms old.
const COUNTER_AGE: Duration = Duration::from_millis(12);
const QUEUE_DRAIN: Duration = Duration::from_millis(150);
const SAMPLING_PAUSE: Duration = Duration::from_millis(100);
/// Every `check` waits this long to see whether its ports are in use.
const IDLE_LOOK: Duration = Duration::from_millis(30);
const OTHER_FLOWS: u32 = 7;
const MOST_OTHER_PATHS: usize = 12;
/// Best effort, and the DSCPs that fabrics most often keep for RoCE: 26, 24 and 40.
const USUAL_CLASSES: [u8; 4] = [0, 104, 96, 160];

impl Job {
    /// How the counters have grown since the path was chosen.
    pub(super) fn growth(&mut self) -> Result<Pair<Growth>, RunError> {
        if !self.baseline.any(|counters| !counters.is_empty()) {
            return Ok(Pair::default());
        }
        let (mut growth, mut pause) = (Pair::default(), COUNTER_AGE);
        // Packets that still wait in a slow link's queue would be taken for lost.
        for _ in 0..10 {
            std::thread::sleep(pause);
            let now = self.session.counters(&self.path)?;
            let before = self.in_transit(&growth);
            growth = since(&now, &self.baseline);
            if [0, before].contains(&self.in_transit(&growth)) || self.shared {
                break;
            }
            pause = QUEUE_DRAIN;
        }
        Ok(growth)
    }

    fn in_transit(&self, growth: &Pair<Growth>) -> u64 {
        let traffic = self.traffic(growth.clone());
        [Host::Local, Host::Remote]
            .into_iter()
            .filter_map(|from| traffic.packet_counts(from))
            .map(|(sent, received)| sent.saturating_sub(received))
            .fold(0, u64::saturating_add)
    }

    pub(super) fn traffic(&self, growth: Pair<Growth>) -> Traffic<'_> {
        Traffic { path: &self.path, growth, packets: self.packets, shared: self.shared }
    }

    /// Why a run failed, root cause first.
    pub(super) fn diagnose_failure(&mut self, error: &RunError) -> Findings {
        let RunError::Fault(
            host,
            fault @ (Fault::Completion { .. }
            | Fault::Stalled { .. }
            | Fault::Connect { .. }
            | Fault::Cm { .. }),
        ) = error
        else {
            return vec![self.describe(error)];
        };
        let mut findings =
            self.probe_around(*host, fault).unwrap_or_else(|error| vec![self.describe(&error)]);
        self.look_for_swap(&mut findings);
        self.add_audits(&mut findings);
        findings
    }

    fn audits(&self) -> &Findings {
        self.audits.get_or_init(|| {
            // A failure to get the snapshots is left for the test itself to report.
            let snapshots = self.group.snapshots.get_or_init(|| self.session.snapshots().ok());
            let Some(snapshots) = snapshots else { return Vec::new() };
            let hosts =
                if self.path.is_one_port() { &[Host::Local][..] } else { &[Host::Local, Host::Remote] };
            let audit = |&host: &Host| {
                let port = &self.path.ends[host].port;
                diagnose::audit::audit(&snapshots[host], host, Some((&port.device, port.number)))
            };
            // `diagnose::choice::limits` reports a small MTU, since the gain depends on both ends. The port
            // has carried traffic, so an audit's error has not stopped it and counts as a warning.
            let found = hosts.iter().flat_map(audit).filter(|finding| *finding.kind != MTU_SMALL);
            found
                .map(|finding| Finding { severity: finding.severity.min(Severity::Warning), ..finding })
                .collect()
        })
    }

    /// Adds each host's audit of the path's port, less what has been reported already at the same severity or
    /// above.
    pub(super) fn add_audits(&self, findings: &mut Findings) {
        let is_new = |new: &&Finding| {
            !findings
                .iter()
                .chain(&self.remarks)
                .any(|said| said.kind == new.kind && said.severity >= new.severity)
        };
        let new: Vec<_> = self.audits().iter().filter(is_new).cloned().collect();
        findings.extend(new);
    }

    /// Looks for other programs' traffic on the ports, if a figure is slow. It takes a pause in the test.
    pub(super) fn sample_other_traffic(&mut self, judged: &mut JudgedMeasurement) {
        if judged.slowness().is_none() || !self.baseline.any(|counters| !counters.is_empty()) {
            return;
        }
        std::thread::sleep(COUNTER_AGE);
        // A failure to read the counters is left for the test itself to report.
        let Ok(before) = self.session.counters(&self.path) else { return };
        std::thread::sleep(SAMPLING_PAUSE);
        let Ok(after) = self.session.counters(&self.path) else { return };
        judged.note_others(&since(&after, &before));
    }

    /// A note for each end whose port carries traffic now, before the test has sent any to speak of. A
    /// failure to ask is left for the test itself to report.
    pub fn busy_ports(&mut self) -> Findings {
        // The soft device's counters are this process's own.
        let is_shared = |end: &End| end.port.kind != DeviceKind::Soft;
        if !self.path.ends.any(is_shared) || !self.baseline.any(|counters| !counters.is_empty()) {
            return Vec::new();
        }
        let Ok(before) = self.session.counters(&self.path) else { return Vec::new() };
        std::thread::sleep(IDLE_LOOK);
        let Ok(after) = self.session.counters(&self.path) else { return Vec::new() };
        let (growth, mut notes) = (since(&after, &before), Vec::new());
        for (host, end) in self.path.ends.each().into_iter().take(if self.path.is_one_port() { 1 } else { 2 })
        {
            let rate = self.path.rate_gbps().filter(|_| !self.path.is_software());
            if let Some(load) = diagnose::busy_port::load(rate, &growth[host]).filter(|_| is_shared(end)) {
                let users = self.session.port_users(&self.path, host);
                notes.push(diagnose::busy_port::note(host, end, &load, users.as_deref()));
            }
        }
        notes
    }

    pub(super) fn describe(&self, error: &RunError) -> Finding {
        super::describe(&self.path, error)
    }

    fn probe_around(&mut self, host: Host, fault: &Fault) -> Result<Findings, RunError> {
        let growth = self.growth()?;
        let traffic = self.traffic(growth.clone());
        let mut others: Findings = traffic.member_flap().into_iter().collect();
        // Before the queue pairs are connected, no RDMA packet has been sent that a counter could explain.
        if matches!(fault, Fault::Completion { .. } | Fault::Stalled { .. }) {
            others.extend(traffic.pauses_in_failure().into_iter().chain(traffic.unread()));
        }
        Ok(self.find_cause(host, fault, growth)?.into_iter().chain(others).collect())
    }

    fn probe_full(&mut self, flows: &[&ProbedPath]) -> Result<Vec<ProbedPath>, RunError> {
        if flows.is_empty() {
            return Ok(Vec::new());
        }
        let wanted: Vec<_> = flows.iter().map(|tried| (&tried.path, tried.path.mtu.bytes())).collect();
        let results = flows.iter().zip(self.session.probe(&wanted)?);
        Ok(results.map(|(tried, result)| ProbedPath { path: tried.path.clone(), result }).collect())
    }

    fn find_cause(&mut self, host: Host, fault: &Fault, growth: Pair<Growth>) -> Result<Findings, RunError> {
        if let Some(link_change) = self.traffic(growth.clone()).link_change(true) {
            return Ok(vec![link_change.evidence(format!("on {}: {fault}", self.path.ends[host].host))]);
        }
        // An error status other than a time-out is an answer from the peer, so the path works. iWARP cannot
        // be probed.
        if !fault.is_silence() || self.path.is_iwarp() {
            return Ok(vec![diagnose::run::fault(&self.path, host, fault)]);
        }
        if let Fault::Cm { .. } = fault {
            let plain = self.session.probe(&[(&self.path, SMALL_PROBE)])?;
            if plain.iter().any(|result| !result.any(|outcome| outcome.fault.is_some())) {
                return Ok(vec![diagnose::cm::failed_alone(&self.path, host, fault)]);
            }
        }
        // All probes share one flow label, or each would take its own route through bonds and switches.
        let label = self.path.flow_label.unwrap_or_else(crate::random::flow_label);
        let flowing = |flow_label, path: &Path| Path { flow_label: Some(flow_label), ..path.clone() };
        let path = &flowing(label, &self.path);
        let hashed = path.ends.local.gid.gid_type == GidType::RoceV2;
        let flows = (1..=OTHER_FLOWS).filter(|_| hashed).map(|step| flowing(label ^ step, path)).collect();
        let sizes: Vec<_> = Mtu::ALL
            .iter()
            .filter(|&&mtu| mtu <= path.mtu)
            .map(|&mtu| (Path { mtu, ..path.clone() }, mtu.bytes()))
            .collect();
        let small = |paths: Vec<Path>| paths.into_iter().map(|path| (path, SMALL_PROBE)).collect::<Vec<_>>();
        let groups = [
            small(vec![path.clone()]),
            small(flows),
            sizes,
            small(other_classes(path)),
            small(other_paths(&self.views, path)),
        ];
        let wanted: Vec<_> = groups.iter().flatten().map(|(path, size)| (path, *size)).collect();
        let mut results = self.session.probe(&wanted)?.into_iter();
        let [mut small, flows, sizes, classes, others] = groups.map(|group| {
            group
                .into_iter()
                .zip(&mut results)
                .map(|((path, _), result)| ProbedPath { path, result })
                .collect::<Vec<_>>()
        });
        let small = small.pop().ok_or_else(|| RunError::Fault(host, fault.clone()))?;
        if let Some(error) = small
            .result
            .each()
            .into_iter()
            .find_map(|(host, outcome)| local_fault(host, outcome.fault.as_ref()?))
        {
            return Err(error);
        }
        let arrives_from = |host| flows.iter().chain([&small]).any(|tried| tried.result[host].arrived);
        if arrives_from(Host::Local) && arrives_from(Host::Remote) && !self.flows.was_swept {
            let found = self.find_bad_flows();
            if !found.is_empty() {
                return Ok(found);
            }
        }
        let mut full_flows = Vec::new();
        if hashed && flows.iter().chain(&sizes).all(ProbedPath::passed) {
            // A probe that fails is sent again, since one failure could be a lost packet.
            let first = self.probe_full(&flows.iter().collect::<Vec<_>>())?;
            full_flows =
                self.probe_full(&first.iter().filter(|tried| !tried.passed()).collect::<Vec<_>>())?;
        }
        let traffic = &self.traffic(growth);
        // Ports and GIDs over which data has passed were no wrong choice.
        let views = &if self.has_worked { without_picks(&self.views) } else { self.views.clone() };
        let evidence = DeadPathEvidence {
            views,
            traffic,
            audits: self.audits(),
            fault: (host, fault),
            small,
            flows,
            full_flows,
            sizes,
            classes,
            others,
        };
        Ok(evidence.explain())
    }
}

fn since(now: &Pair<Sample>, earlier: &Pair<Sample>) -> Pair<Growth> {
    Pair { local: now.local.since(&earlier.local), remote: now.remote.since(&earlier.remote) }
}

/// A probe that failed for a reason within one host says nothing about the path.
fn local_fault(host: Host, fault: &Fault) -> Option<RunError> {
    let about_the_path = matches!(fault, Fault::Completion { .. } | Fault::Abandoned) || fault.is_silence();
    (!about_the_path).then(|| RunError::Fault(host, fault.clone()))
}

fn other_classes(path: &Path) -> Vec<Path> {
    let ethernet = path.ends.local.port.link_layer == LinkLayer::Ethernet;
    let classes =
        USUAL_CLASSES.into_iter().filter(|&class| ethernet && class >> 2 != path.traffic_class >> 2);
    let level = (path.service_level != 0).then(|| Path { service_level: 0, ..path.clone() });
    classes.map(|traffic_class| Path { traffic_class, ..path.clone() }).chain(level).collect()
}

fn other_paths(views: &Pair<HostView>, path: &Path) -> Vec<Path> {
    // The soft device lists every address of its host, and most have nothing to do with this test.
    if path.ends.any(|end| end.port.kind == DeviceKind::Soft)
        && !views.any(|view| view.pick.gid_index.is_some())
    {
        return Vec::new();
    }
    let same = |other: &Path| {
        [Host::Local, Host::Remote]
            .into_iter()
            .all(|host| other.ends[host].to_string() == path.ends[host].to_string())
    };
    let class = (path.traffic_class, path.service_level);
    let mut found = candidates(&without_picks(views), class).map(|found| found.paths).unwrap_or_default();
    // Only another GID of the same ports can show that the one that was asked for is wrong.
    if views.any(|view| view.pick.gid_index.is_some()) {
        found.sort_by_key(|other| !other.has_ports_of(path));
    }
    found
        .into_iter()
        .filter(|other| !same(other))
        .map(|other| Path { flow_label: path.flow_label, ..other })
        .take(MOST_OTHER_PATHS)
        .collect()
}
