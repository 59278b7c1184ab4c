//! Rules for the growth of one port's counters. Unlike a test, they see one end only, and everybody's
//! traffic.
//!
//! A rule fires in a sample in which its counters grew, if their recent sum is large enough. So the same
//! fault gives the same finding whatever the interval.

use crate::diagnose::kinds::*;
use crate::diagnose::traffic::{CPU_REORDERING, HARMLESS, LONGEST_PAUSE_BITS, MANY, MANY_CORRECTED, SEVERAL};
use crate::host::counters::Meaning::{self, *};
use crate::host::counters::{Change, Count, Growth};
use crate::host::live::PortFacts;
use crate::model::{Finding, Severity, Side};
use crate::name::Name;

/// The seconds over which events are summed. Bit errors matter even when they are rare.
const CABLE_SECONDS: f64 = 60.0;
const LOSS_SECONDS: f64 = 10.0;
const PAUSE_SECONDS: f64 = 1.0;
/// A healthy lossless fabric pauses a busy port for less than this share of the time.
const LONG_PAUSED: f64 = 0.25;
/// No RDMA packet carries more, so this gives the fewest packets that the data can have taken.
const LARGEST_PACKET: u64 = 4096;

/// A sum in which old events count for less and less.
#[derive(Default)]
struct Tally(f64);

impl Tally {
    fn add(&mut self, amount: f64, growth: &Growth, seconds: f64) -> f64 {
        self.0 = self.0 * (-growth.elapsed.as_secs_f64() / seconds).exp() + amount;
        self.0
    }

    /// Adds `count`, and tells whether there were events now and at least `least` lately.
    fn reaches(&mut self, count: u64, least: u64, growth: &Growth, seconds: f64) -> bool {
        self.add(count as f64, growth, seconds).round() >= least as f64 && count > 0
    }
}

#[derive(Default)]
pub(super) struct Tallies {
    bit_errors: Tally,
    packets: Tally,
    gaps: Tally,
    retries: Tally,
    send_discards: Tally,
    pcie: Tally,
    /// The seconds of pauses received and sent, and the seconds that have passed.
    paused: [Tally; 2],
    time: Tally,
}

pub(super) struct Rules<'a> {
    pub(super) host: &'a Name,
    pub(super) facts: &'a PortFacts,
    pub(super) growth: &'a Growth,
}

impl Rules<'_> {
    fn sum(&self, meanings: &[Meaning]) -> u64 {
        self.growth.total(meanings).unwrap_or(0)
    }

    fn port(&self) -> String {
        format!("{} on {}", self.facts, self.host)
    }

    /// A line of evidence that lists the counters with these meanings that grew, if any did.
    fn grown(&self, meanings: &[Meaning]) -> Option<String> {
        let describe = |count: &Count| {
            let of = count.interface.as_ref().map_or(String::new(), |interface| format!("{interface} "));
            let more = if matches!(count.change, Change::Saturated(_)) { " or more (saturated)" } else { "" };
            format!("{of}{} +{}{more}", count.name(), count.at_least())
        };
        let grown: Vec<_> = self
            .growth
            .counts(meanings)
            .filter(|count| count.at_least() > 0)
            .map(describe)
            .take(16)
            .collect();
        (!grown.is_empty()).then(|| grown.join(", "))
    }

    /// What follows a message that found no receive is dropped on purpose, and counted as a gap.
    pub(super) fn gaps(&self) -> u64 {
        let seen = self.sum(&[GapsSeen]).saturating_sub(self.sum(&[NotReadySeen, NotReadySeenInSoftware]));
        let refused = if self.facts.software { self.sum(&[NotReadyReported]) } else { 0 };
        let reported = self.sum(&[GapsReported]).saturating_sub(refused);
        seen.saturating_add(reported).saturating_add(self.sum(&[GapsInReadAnswers]))
    }

    pub(super) fn retries(&self) -> u64 {
        self.growth.most(&[Retries])
    }

    pub(super) fn flap(&self) -> Option<Finding> {
        let evidence = self.grown(&[LinkFlaps])?;
        let finding = LINK_FLAP_ERRORS
            .warning(Side::Local, format!("the link of {} went down and came back", self.port()))
            .evidence(evidence)
            .fix(
                "see the switch's log for the same moment; then reseat or replace the cable and its \
                 modules, which interrupts its traffic",
            );
        Some(finding)
    }

    /// What is wrong with a link that has stayed up, root cause first.
    pub(super) fn link_errors(&self, tallies: &mut Tallies) -> Vec<Finding> {
        let time = tallies.time.add(self.growth.elapsed.as_secs_f64(), self.growth, PAUSE_SECONDS);
        let [received, sent] = [(0, [PauseTimeReceived, PausesReceived]), (1, [PauseTimeSent, PausesSent])]
            .map(|(way, meanings)| self.pausing(meanings, &mut tallies.paused[way], time));
        [self.bit_errors(tallies), self.loss(tallies), sent, received].into_iter().flatten().collect()
    }

    fn bit_errors(&self, tallies: &mut Tallies) -> Option<Finding> {
        const DAMAGE: &[Meaning] = &[BitErrors, CrcErrors, FecUncorrected];
        // A flap brings a burst of errors, and has a finding of its own.
        let count = if self.sum(&[LinkFlaps]) > 0 { 0 } else { self.growth.most(DAMAGE) };
        tallies.bit_errors.reaches(count, SEVERAL, self.growth, CABLE_SECONDS).then(|| {
            LINK_FLAP_ERRORS
                .warning(Side::Local, format!("{} receives damaged bits", self.port()))
                .all_evidence(self.grown(DAMAGE))
                .fix(
                    "clean, reseat or replace that port's cable and modules, which interrupts its traffic; \
                     if other ports show it too, look further up the fabric",
                )
        })
    }

    fn loss(&self, tallies: &mut Tallies) -> Option<Finding> {
        let (growth, software) = (self.growth, self.facts.software);
        let bytes = self.sum(&[DataSent, DataReceived]).max(self.sum(&[DriverDataSent, DriverDataReceived]));
        let packets = self.sum(&[PacketsSent, PacketsReceived]).max(bytes / LARGEST_PACKET);
        // Healthy traffic of the seconds before must not hide heavy loss that has just begun.
        let is_burst = software && self.gaps() >= MANY.max((2.0 * CPU_REORDERING * packets as f64) as u64);
        let packets = tallies.packets.add(packets as f64, growth, LOSS_SECONDS);
        let harmless = (packets * if software { CPU_REORDERING } else { HARMLESS }) as u64;
        // A software device retries for reordering too. On an adapter, each time-out stalls a queue pair.
        let (most_gaps, most_retries) = if software {
            (MANY.max(harmless), SEVERAL.max(harmless))
        } else {
            (SEVERAL.max(harmless), SEVERAL)
        };
        let gaps = tallies.gaps.reaches(self.gaps(), most_gaps, growth, LOSS_SECONDS) || is_burst;
        let retries = tallies.retries.reaches(self.retries(), most_retries, growth, LOSS_SECONDS);
        let unsent = if self.sum(&[LinkFlaps]) > 0 { 0 } else { self.sum(&[SendDiscards]) };
        let unsent = tallies.send_discards.reaches(unsent, MANY, growth, LOSS_SECONDS);
        let what = match (gaps, retries, unsent) {
            (true, ..) => "are lost or reordered",
            (_, true, _) => "time out and are sent again",
            (.., true) => "are discarded before they are sent",
            _ => return None,
        };
        let evidence = self.grown(&[
            GapsSeen,
            GapsReported,
            GapsInReadAnswers,
            Retries,
            Resent,
            SendDiscards,
            Discards,
            AdapterDrops,
        ]);
        let seen = self.sum(&[GapsSeen, GapsInReadAnswers]);
        let finding = if gaps && seen > 0 && growth.most(&[Discards]) >= SEVERAL.max(seen / 2) {
            let summary =
                format!("{} discards packets that have arrived, so they are sent again", self.port());
            RECEIVER_DISCARDING.warning(Side::Local, summary).fix(self.slow_host_fix())
        } else {
            LOSSY_FABRIC.warning(Side::Path, format!("packets of {} {what}", self.port())).fix(format!(
                "`rdmakit check PEER -d {}` shows the direction and the cause; a peer that has died causes \
                 time-outs too",
                self.facts.device
            ))
        };
        Some(finding.all_evidence(evidence))
    }

    fn slow_host_fix(&self) -> String {
        format!(
            "on {}: `rdmakit doctor -d {}` looks at the PCIe link and the NUMA node",
            self.host, self.facts.device
        )
    }

    /// Pauses in one direction, if they take a large share of the `time` that has lately passed.
    fn pausing(
        &self,
        meanings @ [timed, frames]: [Meaning; 2],
        tally: &mut Tally,
        time: f64,
    ) -> Option<Finding> {
        // Some drivers time no pauses. Their frames give only an upper limit.
        let is_timed = self.growth.counts(&[timed]).next().is_some();
        let (meaning, seconds_each) = match is_timed {
            true => (timed, 1e-6),
            false => (frames, LONGEST_PAUSE_BITS / (1e9 * self.facts.rate_gbps?)),
        };
        let count = if self.growth.is_exact(&[meaning]) { self.growth.most(&[meaning]) } else { 0 };
        let share =
            tally.add(count as f64 * seconds_each, self.growth, PAUSE_SECONDS) / time.max(PAUSE_SECONDS);
        if count == 0 || share < LONG_PAUSED {
            return None;
        }
        let (severity, limit) = if is_timed { (Severity::Warning, "") } else { (Severity::Note, "at most ") };
        let (port, extent) = (self.port(), format!("for {limit}{:.0}% of the time", 100.0 * share.min(1.0)));
        let finding = if timed == PauseTimeSent {
            let summary =
                format!("{port} cannot take traffic in as fast as it comes, and pauses its link {extent}");
            RECEIVER_PAUSING.at(severity, Side::Local, summary).fix(self.slow_host_fix())
        } else {
            SENDER_PAUSED.at(severity, Side::Path, format!("the fabric pauses {port} {extent}")).fix(
                "follow the pause counters from its switch port to the port where they start: a busy or \
                 slower link, or a stalled host",
            )
        };
        Some(finding.all_evidence(self.grown(&meanings)))
    }

    /// What is wrong with the bond or the PCIe links under the port.
    pub(super) fn host_errors(&self, tallies: &mut Tallies) -> Vec<Finding> {
        let bond = self.grown(&[BondFailures]).map(|evidence| {
            let finding = match self.growth.bond_member_changed {
                Some(true) => {
                    BOND_FAILOVER.warning(Side::Local, format!("the bond under {} failed over", self.port()))
                }
                _ => BOND_DEGRADED.warning(
                    Side::Local,
                    format!("a member of the bond under {} lost its link", self.port()),
                ),
            };
            finding.evidence(evidence).fix(
                "find the member by its link failure count in /proc/net/bonding, and check its cable and \
                 switch port",
            )
        });
        let corrected =
            tallies.pcie.reaches(self.sum(&[PcieCorrected]), MANY_CORRECTED, self.growth, CABLE_SECONDS);
        let pcie = (corrected || self.sum(&[PcieUncorrected]) > 0).then(|| {
            ADAPTER_FAULT
                .warning(Side::Local, format!("the PCIe path of {} has errors", self.port()))
                .all_evidence(self.grown(&[PcieUncorrected, PcieCorrected]))
                .fix(
                    "`dmesg | grep AER` names the link; if it recurs, reseat the card and its riser, which \
                     interrupts all work on the host",
                )
        });
        bond.into_iter().chain(pcie).collect()
    }
}
