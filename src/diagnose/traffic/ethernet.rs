//! Uses the Ethernet statistics at both ends to tell a bad cable, a host that cannot take the traffic in, and
//! a sender that the fabric pauses.
//!
//! These statistics include TCP and other programs. So a discard counts only if RDMA lost packets too, and a
//! pause only if it lasted long enough to matter, in the test's own priority.

use super::loss::{COSTLY, HARMLESS, NOT_ONLY_OURS};
use super::{HOSTS, SEVERAL, Traffic};
use crate::diagnose::kinds::*;
use crate::diagnose::speed::JudgedMeasurement;
use crate::host::counters::Count;
use crate::host::counters::Meaning::{self, *};
use crate::model::{Direction, Finding, Host, Severity, Side, Subject};
use crate::name::Name;

/// The longest pause that one frame can ask for, in the time of one bit.
pub(in crate::diagnose) const LONGEST_PAUSE_BITS: f64 = 65_535.0 * 512.0;
/// Pauses explain a slow figure from this share of its shortfall. They are measured over the whole test,
/// which sends in any one direction for only part of the time.
const EXPLAINS: f64 = 0.25;
/// Headers leave about this share of a link's rate for payload, at the least.
const PAYLOAD: f64 = 0.9;

const RECEIVED: [Meaning; 2] = [PauseTimeReceived, PausesReceived];
const SENT: [Meaning; 2] = [PauseTimeSent, PausesSent];

/// Pausing at one interface that is enough to matter.
struct Pausing<'a> {
    interface: &'a Name,
    /// How long the pauses lasted, in words.
    extent: String,
    /// The pauses were timed, and apply to the test's priority.
    is_certain: bool,
}

impl Traffic<'_> {
    /// The subject for an interface below the port of `host`.
    fn wire_subject(&self, host: Host, interface: &Name) -> Subject {
        Subject { interface: Some(interface.clone()), ..self.path.ends[host].subject() }
    }

    fn describe_wire(&self, host: Host, interface: &Name) -> String {
        format!("{interface} (under {}) on {}", self.path.ends[host].port, self.name(host))
    }

    /// The interface of `host` at which a statistic with these meanings grew most, if it grew by several.
    fn worst_wire(&self, host: Host, meanings: &[Meaning]) -> Option<&Name> {
        let worst = self.growth[host].counts(meanings).max_by_key(|count| count.at_least())?;
        worst.interface.as_ref().filter(|_| worst.at_least() >= SEVERAL)
    }

    /// About how many frames reached `host` damaged. An error that FEC could not correct may have hit an
    /// idle link, so those count only as far as RDMA missed packets.
    fn damaged_frames(&self, host: Host) -> u64 {
        let uncorrected = self.growth[host].most(&[FecUncorrected]).min(self.gaps(host.other()));
        self.sum(host, &[CrcErrors]).max(uncorrected)
    }

    /// Whether there was enough damage to explain a figure that fails: by itself, or as most of a costly
    /// loss.
    pub(super) fn damage_is_costly(&self) -> bool {
        HOSTS.into_iter().any(|host| {
            let frames = self.damaged_frames(host);
            frames as f64 >= COSTLY * self.packets as f64
                || self.accounts_for_loss(host, frames) && self.loss_is_costly()
        })
    }

    /// Whether this many `drops` at `to` are enough to be most of the loss on the way there.
    fn accounts_for_loss(&self, to: Host, drops: u64) -> bool {
        drops >= SEVERAL.max(self.gaps(to.other()) / 2)
    }

    /// Frames that reached `host` damaged. What FEC corrected is no loss, and is never a finding.
    pub(super) fn bad_cable(&self, host: Host, severity: Severity) -> Option<Finding> {
        let uncorrected = self.worst_wire(host, &[FecUncorrected]);
        let interface = self.worst_wire(host, &[CrcErrors]).or(uncorrected)?;
        let frames = self.damaged_frames(host);
        let severity = match severity {
            Severity::Error if frames < SEVERAL => return None,
            Severity::Error => severity,
            _ if frames < SEVERAL || (frames as f64) < HARMLESS * self.packets as f64 => Severity::Note,
            _ => severity,
        };
        let wire = self.describe_wire(host, interface);
        let mend =
            format!("clean, reseat or replace the cable and modules of {interface} on {}", self.name(host));
        let (summary, fix) = match uncorrected.filter(|&worst| worst == interface) {
            Some(_) => (
                format!("the link of {wire} had bit errors that FEC could not correct"),
                format!("{mend}, which interrupts its traffic"),
            ),
            // A cut-through switch forwards a frame before it can see that the checksum is bad.
            None => (
                format!("{wire} received damaged frames during the test"),
                format!(
                    "if a switch port on the way counts CRC errors too, mend the link where they start; if \
                     none does, {mend}, which interrupts its traffic"
                ),
            ),
        };
        let finding = LINK_FLAP_ERRORS
            .at(severity, host, summary)
            .all_evidence(self.grown(host, &[CrcErrors, FecUncorrected, FecCorrected]));
        Some(finding.fix(fix).about(self.wire_subject(host, interface)))
    }

    /// Replaces a finding of `loss` on the way to `to` with its cause, if that host's port accounts for most
    /// of it. A bad cable has a finding of its own, so then nothing is left to say.
    pub(super) fn locate_loss(&self, to: Host, loss: Finding) -> Option<Finding> {
        let accounts = |drops| self.accounts_for_loss(to, drops);
        // A software device's loss is counted in packets, which gaps do not measure.
        if self.path.is_software() {
            return Some(loss);
        } else if accounts(self.damaged_frames(to)) && self.bad_cable(to, loss.severity).is_some() {
            return None;
        }
        let loss = loss.all_evidence(self.grown(to, &[Discards, AdapterDrops]));
        let discarding = self.worst_wire(to, &[Discards]);
        let Some(interface) = discarding.filter(|_| accounts(self.growth[to].most(&[Discards]))) else {
            return Some(loss);
        };
        let summary = format!(
            "{} discarded packets that had arrived, so they were sent again",
            self.describe_wire(to, interface)
        );
        let fix = format!(
            "{}; if that is fast, check that the switch obeys this port's pauses in traffic class {}",
            self.slow_host_fix(to),
            self.path.traffic_class
        );
        let finding = RECEIVER_DISCARDING.at(loss.severity, to, summary).evidence(loss.summary);
        Some(finding.all_evidence(loss.evidence).fix(fix).about(self.wire_subject(to, interface)))
    }

    fn slow_host_fix(&self, host: Host) -> String {
        format!(
            "on {}: `rdmakit doctor -d {device}` looks at the PCIe link and NUMA node, and `rdmakit check \
             -d {device}` shows what the host takes in without the network",
            self.name(host),
            device = self.path.ends[host].port.device
        )
    }

    /// The pauses that explain the slow ones among `results`, for each direction that was slow.
    pub fn pauses(&self, results: &[JudgedMeasurement]) -> Vec<Finding> {
        let explain = |from: Host| {
            let slow = results.iter().filter(|judged| {
                judged.shows_the_link() && judged.slowness().is_some() && judged.sends_data_from(from)
            });
            let needed = slow.filter_map(|judged| self.pausing_that_explains(from, judged));
            self.paused(from, needed.reduce(f64::min)?)
        };
        HOSTS.into_iter().filter_map(explain).collect()
    }

    /// The pauses that may have stopped a run altogether.
    pub fn pauses_in_failure(&self) -> Vec<Finding> {
        HOSTS.into_iter().filter_map(|from| self.paused(from, 2.0 * EXPLAINS)).collect()
    }

    /// For what share of the time `from` must have been paused, if that is to explain a slow figure.
    fn pausing_that_explains(&self, from: Host, judged: &JudgedMeasurement) -> Option<f64> {
        let directions = if judged.measurement.plan.direction == Direction::Both { 2.0 } else { 1.0 };
        // A healthy lossless fabric pauses a port that is faster than the path's ceiling.
        let port = &self.path.ends[from].port;
        let port_gbps =
            PAYLOAD * if judged.measurement.plan.qps > 1 { port.full_gbps() } else { port.data_gbps }?;
        let unpaused = (judged.ceiling_gbps? / directions / port_gbps).min(1.0);
        Some(1.0 - unpaused + unpaused * (1.0 - judged.share()?) * EXPLAINS)
    }

    /// Who paused the traffic that `from` sent, if that lasted for at least the `needed` share of the test.
    fn paused(&self, from: Host, needed: f64) -> Option<Finding> {
        let to = from.other();
        let (received, sent) = (self.pausing(from, RECEIVED, needed), self.pausing(to, SENT, needed));
        let severity =
            |pausing: &Pausing| if pausing.is_certain { Severity::Warning } else { Severity::Note };
        let finding = if let Some(sent) = sent {
            let summary = format!(
                "{} could not take traffic in as fast as it came, and paused the link {}",
                self.describe_wire(to, sent.interface),
                sent.extent
            );
            let finding = RECEIVER_PAUSING.at(severity(&sent), to, summary).fix(self.slow_host_fix(to));
            finding.about(self.wire_subject(to, sent.interface))
        } else {
            let received = received?;
            let (sender, receiver) = (self.describe_wire(from, received.interface), self.name(to));
            let whose = match self.growth[to].total(&SENT) {
                Some(_) => format!("{receiver} sent too few pauses to be the cause"),
                None => {
                    format!("the pauses that {receiver} sent were not read, so that host may be the cause")
                }
            };
            let fix = format!(
                "follow the pause counters from the switch port of {} on {} to the port where they start: a \
                 busy or slower link, or a stalled host",
                received.interface,
                self.name(from)
            );
            SENDER_PAUSED
                .at(
                    severity(&received),
                    Side::Path,
                    format!("the fabric paused {sender} {}", received.extent),
                )
                .evidence(whose)
                .fix(fix)
                .about(self.wire_subject(from, received.interface))
        };
        let counts = [self.grown(from, &RECEIVED), self.grown(to, &SENT)];
        Some(finding.all_evidence(counts.into_iter().flatten()).evidence(NOT_ONLY_OURS))
    }

    /// The longest pausing at `host` that can have applied to the test, if it reaches the `needed` share.
    fn pausing(&self, host: Host, [time, frames]: [Meaning; 2], needed: f64) -> Option<Pausing<'_>> {
        let (growth, ours) = (&self.growth[host], self.path.priority(host));
        let applies = |count: &&Count| count.priority.zip(ours).is_none_or(|(paused, ours)| paused == ours);
        // Some drivers time no pauses, or only those of PFC. Their frames give only an upper limit.
        let is_timed = growth.most(&[time]) > 0;
        let (meaning, seconds_each) = match is_timed {
            true => (time, 1e-6),
            false => (frames, LONGEST_PAUSE_BITS / (1e9 * self.path.ends[host].port.data_gbps?)),
        };
        let longest = growth.counts(&[meaning]).filter(applies).max_by_key(|count| count.at_least())?;
        let share = longest.at_least() as f64 * seconds_each / growth.elapsed.as_secs_f64();
        let unsure_priority = longest.priority.filter(|_| ours.is_none());
        let extent = format!(
            "for {}{:.0}% of the test{}",
            if is_timed { "" } else { "at most " },
            100.0 * share.min(1.0),
            unsure_priority
                .map_or(String::new(), |n| format!(", in priority {n}, which may not be the test's"))
        );
        let is_certain = is_timed && unsure_priority.is_none();
        let interface = longest.interface.as_ref()?;
        (share >= needed && longest.at_least() >= SEVERAL && !self.path.is_one_port()).then_some(Pausing {
            interface,
            extent,
            is_certain,
        })
    }
}
