//! Says from the counters of a many-to-one load whether PFC and ECN work, are broken, or went untested.
//!
//! Each mechanism acts only once a queue has built up, so one that was never called on is untested and not
//! broken. So is one whose counters were not read.

use super::kinds::*;
use super::traffic::Traffic;
use crate::host::counters::Meaning::{self, *};
use crate::host::counters::{Change, Count};
use crate::model::fleet::{Mechanism, MechanismState};
use crate::model::{Finding, Host, Side, hostlist};
use crate::name::Name;
use rdmakit_verbs::{GidType, LinkLayer};
use serde::{Deserialize, Serialize};

/// Fewer events than this can come from other traffic.
const SEVERAL: u64 = 10;

/// How the counters of one sender and of the receiver grew during the load. `None` is a counter that was not
/// read.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Signals {
    marks_at_receiver: Option<u64>,
    cnps_from_receiver: Option<u64>,
    pauses_from_receiver: Option<u64>,
    cnps_handled: Option<u64>,
    cnps_ignored: Option<u64>,
    pauses_received: Option<u64>,
    /// Whether those were counted for one priority. The link's own counter also grows under global pause.
    pauses_are_by_priority: bool,
    /// Gaps and time-outs that the sender's own device counted.
    losses: Option<u64>,
    /// Whether the sender has PFC in the priority of the test, if that is known.
    has_pfc: Option<bool>,
}

impl Signals {
    /// `traffic` is that of a sender, which is the local host. InfiniBand has neither mechanism.
    pub fn of(traffic: &Traffic<'_>) -> Option<Self> {
        let path = traffic.path;
        let nearest = |host: Host, meanings: &[Meaning]| {
            // A pause in another priority says nothing about this one.
            let applies = |count: &&Count| {
                count.priority.zip(path.priority(host)).is_none_or(|(paused, ours)| paused == ours)
            };
            let counts = traffic.growth[host].counts(meanings).filter(|count| count.change != Change::Reset);
            let by_priority =
                counts.filter(applies).map(|count| (count.priority.is_some(), count.at_least()));
            by_priority.max()
        };
        let grown = |host, meanings: &[Meaning]| nearest(host, meanings).map(|(_, by)| by);
        let has_ecn = path.ends.local.gid.gid_type == GidType::RoceV2;
        let of_ecn = |host, meaning| grown(host, &[meaning]).filter(|_| has_ecn);
        let pfc = path.priorities.local.as_ref().zip(path.priority(Host::Local));
        (path.ends.local.port.link_layer == LinkLayer::Ethernet).then(|| Self {
            marks_at_receiver: of_ecn(Host::Remote, EcnMarks),
            cnps_from_receiver: of_ecn(Host::Remote, CnpsSent),
            pauses_from_receiver: grown(Host::Remote, &[PausesSent]),
            cnps_handled: of_ecn(Host::Local, CnpsHandled),
            cnps_ignored: of_ecn(Host::Local, CnpsIgnored),
            pauses_received: grown(Host::Local, &[PausesReceived]),
            pauses_are_by_priority: nearest(Host::Local, &[PausesReceived]).is_some_and(|(is, _)| is),
            losses: grown(Host::Local, &[GapsReported, Retries]),
            has_pfc: pfc.map(|(priorities, priority)| priorities.pfc >> priority & 1 == 1),
        })
    }
}

/// The senders of one load, with what each counted.
pub struct Incast<'a> {
    pub receiver: &'a Name,
    pub senders: Vec<(&'a Name, Signals)>,
}

type Counter = fn(&Signals) -> Option<u64>;
/// A mechanism's state, why, and if it is broken the fix.
type Judgement = (MechanismState, String, String);

fn untested(why: &str) -> Judgement {
    (MechanismState::Untested, why.into(), String::new())
}

impl Incast<'_> {
    /// The largest growth that any sender saw. Each has its own reading of the receiver's counters.
    fn most(&self, counter: Counter) -> Option<u64> {
        self.senders.iter().filter_map(|(_, signals)| counter(signals)).max()
    }

    fn senders_where(&self, holds: impl Fn(&Signals) -> bool) -> Option<String> {
        let names: Vec<_> = self
            .senders
            .iter()
            .filter(|(_, signals)| holds(signals))
            .map(|(name, _)| name.as_str())
            .collect();
        (!names.is_empty()).then(|| hostlist::fold(names))
    }

    fn pfc(&self) -> Judgement {
        let (receiver, pauses) = (self.receiver, self.most(|s| s.pauses_received));
        let broken = |why: String, fix: String| (MechanismState::Broken, why, fix);
        let loses = |signals: &Signals| signals.losses >= Some(SEVERAL);
        if let Some(hosts) = self.senders_where(|s| loses(s) && s.has_pfc == Some(false)) {
            broken(
                format!("{hosts} lost packets, and PFC is off there for this traffic class"),
                "if the fabric has a lossless class, test in it: `rdmakit doctor` on a sender shows it; if \
                 it is meant to be lossy, this is expected"
                    .into(),
            )
        } else if let Some(hosts) = self.senders_where(|s| loses(s) && s.pauses_received == Some(0)) {
            broken(
                format!("{hosts} lost packets and received no pause, so the class is lossy on the way"),
                format!(
                    "on every switch from {hosts} to {receiver}, map this DSCP to the priority that has \
                     PFC, and turn PFC on for each port"
                ),
            )
        } else if let Some(hosts) = self.senders_where(|s| loses(s) && s.pauses_received > Some(0)) {
            broken(
                format!("{hosts} lost packets in spite of pauses"),
                format!(
                    "find the switch port on the way to {receiver} that counts drops, and check its PFC, \
                     headroom and PFC watchdog"
                ),
            )
        } else if pauses.is_none() || self.senders.iter().any(|(_, s)| s.losses.is_none() || loses(s)) {
            untested("the senders' counters of pauses or of loss were not read")
        } else if pauses < Some(SEVERAL) {
            untested("no queue grew long enough to pause a sender, and nothing was lost")
        } else if let Some(hosts) = self.senders_where(|s| {
            s.pauses_received >= Some(SEVERAL) && (!s.pauses_are_by_priority || s.has_pfc == Some(false))
        }) {
            untested(&format!("nothing was lost, but the pauses of {hosts} may be global ones and not PFC"))
        } else if self.most(|s| s.pauses_from_receiver) >= Some(SEVERAL) {
            let why = format!(
                "senders were paused, and nothing was lost; {receiver} sent pauses too, so its PCIe link or \
                 memory is a limit"
            );
            (MechanismState::Works, why, String::new())
        } else {
            (MechanismState::Works, "senders were paused, and nothing was lost".into(), String::new())
        }
    }

    fn ecn(&self) -> Judgement {
        let receiver = self.receiver;
        let broken = |why: String, fix: String| (MechanismState::Broken, why, fix);
        let (marks, sent) = (self.most(|s| s.marks_at_receiver), self.most(|s| s.cnps_from_receiver));
        let handled = self.most(|s| s.cnps_handled);
        if let Some(hosts) =
            self.senders_where(|s| s.cnps_ignored >= Some(SEVERAL) && s.cnps_ignored > s.cnps_handled)
        {
            broken(
                format!("{hosts} ignored the congestion notifications (CNPs)"),
                format!(
                    "on {hosts}, turn on the adapter's congestion control (its reaction point) for this \
                     priority"
                ),
            )
        } else if marks.is_none() || handled.is_none() {
            // CNPs alone prove no marking: mlx5 also makes them on a slow restart.
            untested("the counters of ECN marks or of CNPs were not read")
        } else if marks < Some(SEVERAL) && self.most(|s| s.pauses_received) >= Some(SEVERAL) {
            broken(
                format!("senders were paused, and no marked packet reached {receiver}"),
                format!(
                    "on the switch port of {receiver}, turn on ECN marking for this queue, from a threshold \
                     below that of PFC"
                ),
            )
        } else if marks < Some(SEVERAL) {
            untested("no packet was marked, and no pause shows that a queue built up")
        } else if handled > Some(0) {
            (
                MechanismState::Works,
                format!("marks reached {receiver}, and the senders acted on its CNPs"),
                String::new(),
            )
        } else if sent == Some(0) {
            broken(
                format!("{receiver} got marked packets and sent no congestion notification (CNP)"),
                format!(
                    "on {receiver}, turn on the adapter's congestion control (its notification point) for \
                     this priority"
                ),
            )
        } else {
            broken(
                format!(
                    "{receiver} got marked packets, and no congestion notification (CNP) reached a sender"
                ),
                format!(
                    "have the switches carry the CNPs' DSCP, often 48, from {receiver} back to the senders"
                ),
            )
        }
    }

    /// The states of PFC and of ECN, and a finding for each that is broken.
    pub fn judge(&self) -> ([Mechanism; 2], Vec<Finding>) {
        let alone = || untested("one sender builds no queue");
        let judged = if self.senders.len() < 2 { [alone(), alone()] } else { [self.pfc(), self.ecn()] };
        let counters: [(&str, Counter); 6] = [
            ("marks at the receiver", |s| s.marks_at_receiver),
            ("CNPs from it", |s| s.cnps_from_receiver),
            ("pauses from it", |s| s.pauses_from_receiver),
            ("most CNPs handled by a sender", |s| s.cnps_handled),
            ("most pauses at a sender", |s| s.pauses_received),
            ("most gaps or time-outs at a sender", |s| s.losses),
        ];
        let counts: Vec<_> = counters
            .iter()
            .filter_map(|&(what, counter)| Some(format!("{what} {}", self.most(counter)?)))
            .collect();
        let kinds = [(&PFC_NOT_WORKING, "PFC"), (&ECN_NOT_WORKING, "ECN")];
        let broken = judged.iter().zip(kinds).filter(|((state, ..), _)| *state == MechanismState::Broken);
        let findings = broken.map(|((_, why, fix), (kind, name))| {
            let summary = format!("{name} does not work towards {}: {why}", self.receiver);
            kind.warning(Side::Path, summary)
                .evidence(counts.join(", "))
                .evidence("the counters include other programs' traffic")
                .fix(fix)
        });
        let findings = findings.collect();
        (judged.map(|(state, reason, _)| Mechanism { state, reason }), findings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Pair;
    use crate::path::Path;
    use crate::path::fixtures::{best, pfc_on, two_roce_hosts};
    use MechanismState::*;

    /// The states where these of mlx5's counters grew by 500 at each of two senders or at the receiver.
    fn states(grown: &[&str]) -> [MechanismState; 2] {
        let growth = |names: &[&'static str]| {
            names.iter().map(|&name| (name, 500 * u64::from(grown.contains(&name)))).collect()
        };
        let growth = Pair {
            local: growth(&[
                "rp_cnp_handled",
                "rp_cnp_ignored",
                "rx_prio3_pause@eth0",
                "rx_prio5_pause@eth0",
                "packet_seq_err",
            ]),
            remote: growth(&["np_ecn_marked_roce_packets", "np_cnp_sent"]),
        };
        let priorities = Pair { local: Some(pfc_on(3)), remote: Some(pfc_on(3)) };
        let path = Path { traffic_class: 106, priorities, ..best(&two_roce_hosts()) };
        judged(Signals::of(&Traffic { path: &path, growth, packets: 0, shared: true }).unwrap(), 2)
    }

    fn judged(signals: Signals, senders: usize) -> [MechanismState; 2] {
        let name = Name::new("n1");
        let (mechanisms, findings) =
            Incast { receiver: &name, senders: vec![(&name, signals); senders] }.judge();
        let states = mechanisms.map(|mechanism| mechanism.state);
        assert_eq!(findings.len(), states.iter().filter(|&&state| state == Broken).count());
        states
    }

    #[test]
    fn each_pattern_of_counters_has_its_verdict() {
        let (marks, sent, handled) = ("np_ecn_marked_roce_packets", "np_cnp_sent", "rp_cnp_handled");
        let (pauses, losses) = ("rx_prio3_pause@eth0", "packet_seq_err");
        for (grown, expected) in [
            (&[][..], [Untested, Untested]),
            (&[marks, sent, handled], [Untested, Works]),
            (&[marks, sent, handled, pauses], [Works, Works]),
            (&[pauses], [Works, Broken]),
            (&["rx_prio5_pause@eth0"], [Untested, Untested]),
            (&[marks, sent], [Untested, Broken]),
            (&[marks], [Untested, Broken]),
            (&[marks, sent, "rp_cnp_ignored"], [Untested, Broken]),
            (&[losses], [Broken, Untested]),
            (&[losses, pauses, marks, sent, handled], [Broken, Works]),
            (&[sent, handled], [Untested, Untested]),
        ] {
            assert_eq!(states(grown), expected, "{grown:?}");
        }
    }

    #[test]
    fn global_pause_does_not_pass_for_pfc() {
        let paused = Signals { pauses_received: Some(500), losses: Some(0), ..Signals::default() };
        let by_priority = Signals { pauses_are_by_priority: true, ..paused };
        let pfc = [paused, Signals { has_pfc: Some(false), ..by_priority }, by_priority];
        assert_eq!(pfc.map(|signals| judged(signals, 2)[0]), [Untested, Untested, Works]);
    }

    #[test]
    fn unread_counters_and_a_lone_sender_prove_nothing() {
        let lossy = Signals { losses: Some(500), ..Signals::default() };
        assert_eq!(judged(lossy, 2), [Untested; 2]);
        assert_eq!(judged(Signals { pauses_received: Some(0), ..lossy }, 1), [Untested; 2]);
    }
}
