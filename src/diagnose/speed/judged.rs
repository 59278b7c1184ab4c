//! Compares one measured figure with its path's ceiling, allowing for other traffic, distance and a busy CPU.

use super::{LINK_FILLING_SIZE, NOTICEABLE, PASS, WARN};
use crate::host::counters::{Growth, Meaning};
use crate::model::{Direction, Host, Measurement, Mode, Op, Pair, Severity};
use crate::path::{Ceiling, Path};
use crate::units::figure;

/// Other traffic below this share of the ceiling explains nothing.
pub const TRICKLE: f64 = 0.05;

fn directions(measurement: &Measurement) -> f64 {
    if measurement.plan.direction == Direction::Both { 2.0 } else { 1.0 }
}

/// A measurement beside the most that its path could carry.
#[derive(Clone, Debug)]
pub struct JudgedMeasurement {
    pub measurement: Measurement,
    /// The ceiling for this many queue pairs, unless the path has none or the figure is above every
    /// candidate.
    pub ceiling_gbps: Option<f64>,
    /// The ceiling for many queue pairs, which is higher on a bond.
    whole_gbps: Option<f64>,
    /// The ceiling for many queue pairs as first derived, if the figure is above it.
    pub(super) disproved_gbps: Option<f64>,
    /// Whose port other programs loaded in this run's direction, and with how many Gb/s.
    pub(super) others: Option<(Host, f64)>,
    /// The shortest round trip, if it is so long that what was in flight could not fill the link.
    pub(super) long_trip_us: Option<f64>,
}

impl JudgedMeasurement {
    pub fn new(path: &Path, measurement: Measurement) -> Self {
        let plan = &measurement.plan;
        let at = |qps, gbps| {
            Ceiling::of_run(path, plan.size, qps, gbps)
                .filter(|_| plan.mode == Mode::Bandwidth && plan.features.rate.is_none())
                .map(|ceiling| directions(&measurement) * ceiling.gbps)
        };
        let reached = measurement.gbps() / directions(&measurement);
        let whole_gbps = at(u32::MAX, reached);
        Self {
            ceiling_gbps: at(plan.qps, reached),
            whole_gbps,
            disproved_gbps: at(u32::MAX, 0.0).filter(|&derived| Some(derived) != whole_gbps),
            others: None,
            long_trip_us: None,
            measurement,
        }
    }

    /// The figure for one direction.
    pub fn one_way_gbps(&self) -> f64 {
        self.measurement.gbps() / directions(&self.measurement)
    }

    /// Whether the run had too few queue pairs to use every member of a bond, and its ceiling allows for
    /// that.
    pub fn is_held_to_member(&self) -> bool {
        self.ceiling_gbps < self.whole_gbps
    }

    /// Holds the figure to what many queue pairs should reach.
    pub fn against_whole_path(self) -> Self {
        Self { ceiling_gbps: self.whole_gbps, ..self }
    }

    /// Whether a busy CPU may have left the link idle for a noticeable part of the run.
    pub(super) fn was_starved(&self) -> bool {
        self.measurement.starved >= NOTICEABLE
    }

    /// Records other programs' traffic, from the `growth` of the ports' counters over a pause in the test.
    pub fn note_others(&mut self, growth: &Pair<Growth>) {
        let load = |(host, growth): (Host, &Growth)| {
            let (sends, receives) = (self.sends_data_from(host), self.sends_data_from(host.other()));
            let bytes = |used, meaning| growth.total(&[meaning]).filter(|_| used).unwrap_or(0) as f64;
            let bytes = bytes(sends, Meaning::DataSent) + bytes(receives, Meaning::DataReceived);
            (host, bytes * 8e-9 / growth.elapsed.as_secs_f64().max(1e-9))
        };
        let heaviest = growth.each().map(load).into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
        self.others =
            heaviest.filter(|&(_, gbps)| self.ceiling_gbps.is_some_and(|ceiling| gbps >= TRICKLE * ceiling));
    }

    /// Whether the run's payload left `host`. That of a read travels against the requests.
    pub fn sends_data_from(&self, host: Host) -> bool {
        let plan = &self.measurement.plan;
        let requester = if plan.op == Op::Read { host.other() } else { host };
        plan.direction != if requester == Host::Local { Direction::Reverse } else { Direction::Forward }
    }

    pub fn others_gbps(&self) -> f64 {
        self.others.map_or(0.0, |(_, gbps)| gbps)
    }

    /// Whether other programs' traffic is all that keeps the figure from passing.
    pub fn is_crowded_out(&self) -> bool {
        self.others.is_some() && self.reaches(PASS)
    }

    /// Whether the figure reaches this share of what other programs left free.
    fn reaches(&self, share: f64) -> bool {
        self.ceiling_gbps
            .is_some_and(|ceiling| self.measurement.gbps() >= share * (ceiling - self.others_gbps()))
    }

    /// Records that the path's shortest round trip limits the figure, if it does.
    pub fn over(self, round_trip_us: f64) -> Self {
        let window_gbps = self.in_flight() as f64 * 8e-3 / round_trip_us;
        // A figure well above the window's rate shows that a passing queue had inflated the round trip.
        let binds =
            self.slowness().is_some() && (PASS..1.1).contains(&(self.measurement.gbps() / window_gbps));
        Self { long_trip_us: binds.then_some(round_trip_us), ..self }
    }

    /// The most bytes that the run had under way.
    pub(super) fn in_flight(&self) -> u64 {
        let plan = &self.measurement.plan;
        u64::from(plan.size) * u64::from(self.measurement.effective_depth()) * u64::from(plan.qps)
    }

    pub fn share(&self) -> Option<f64> {
        self.ceiling_gbps.map(|ceiling| self.measurement.gbps() / ceiling)
    }

    /// Whether the run's settings would fill a healthy link, so that a low figure counts against the link.
    pub fn shows_the_link(&self) -> bool {
        let plan = &self.measurement.plan;
        plan.mode == Mode::Bandwidth
            && plan.size >= LINK_FILLING_SIZE
            && plan.depth > 1
            && plan.verify.is_none()
    }

    /// Whether the figure is above every candidate for its ceiling.
    pub fn disproves_ceiling(&self) -> bool {
        self.disproved_gbps.is_some() && self.ceiling_gbps.is_none()
    }

    /// The severity of a figure that is too slow. A link is not failed for its length, for others' load, or
    /// for time in which the CPU gave it nothing to carry.
    pub fn slowness(&self) -> Option<Severity> {
        self.share().filter(|&share| share < PASS)?;
        let excused = self.long_trip_us.is_some() || self.measurement.other_clients > 0;
        Some(if excused || self.reaches(WARN * (1.0 - self.measurement.starved)) {
            Severity::Warning
        } else {
            Severity::Error
        })
    }

    pub(super) fn against_ceiling(&self) -> String {
        let Measurement { plan, .. } = &self.measurement;
        let (gbps, plural) = (figure(self.measurement.gbps()), if plan.qps == 1 { "" } else { "s" });
        let share = self.share().zip(self.ceiling_gbps);
        let share =
            share.map(|(share, ceiling)| format!(", {:.0}% of {}", (100.0 * share).floor(), figure(ceiling)));
        format!(
            "{} reaches {gbps} Gb/s on {} queue pair{plural}{}",
            plan.op,
            plan.qps,
            share.unwrap_or_default()
        )
    }
}
