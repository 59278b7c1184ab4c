//! The bandwidth procedure of `check` and `mesh`: verify the payload, size the queue, measure one queue pair,
//! and if that is slow or rides one member of a bond, try more queue pairs and other flow labels.

use super::{Findings, Job};
use crate::bench::Settings;
use crate::diagnose::speed::{self, JudgedMeasurement, SEVERAL_QPS};
use crate::model::{Finding, Latency, Limit, Span};
use std::time::Duration;

/// A run ends only when its queues have drained, so no more is queued than the link carries in this time.
const DRAIN: Duration = Duration::from_millis(500);

/// Runs one measurement. `check` shows progress while it does.
pub type Measure<'a> = &'a dyn Fn(&mut Job, &Settings) -> Result<JudgedMeasurement, Findings>;

pub struct BandwidthTest<'a> {
    /// The operation, size and direction, and how long each measurement may take.
    pub settings: Settings,
    /// How many messages have their payload checked first.
    pub verified_messages: u64,
    /// How many other flow labels to try where only one queue pair is slow. With 0, nothing is said of it.
    pub other_flows: u32,
    /// The path's round trip, if it has been measured.
    pub round_trip: Option<Latency>,
    /// A figure below this is tried on more queue pairs, even if it is close to its ceiling.
    pub min_gbps: Option<f64>,
    pub measure: Measure<'a>,
}

impl BandwidthTest<'_> {
    /// Returns the best figure, and what one queue pair showed beside many, if they differed.
    pub fn run(&self, job: &mut Job) -> Result<(JudgedMeasurement, Option<Finding>), Findings> {
        let size = self.settings.size;
        let in_flight = self.verify_and_size_queue(job)?;
        let mut settings = Settings { in_flight, ..self.settings.clone() };
        // A known label, so that a slow flow can be tried again.
        let label =
            job.path.has_free_flow_label().then(|| job.flows.label.unwrap_or_else(crate::random::flow_label));
        let mut best = self.on_flow(job, label, &settings)?;
        // The few verified messages can meet one hiccup, and the link must not be judged on the short queue
        // that follows from it.
        let drains = (best.measurement.span.per_second() * f64::from(size) * DRAIN.as_secs_f64()) as u32;
        let was_held_back = settings.depth.is_none() && in_flight / size <= best.measurement.plan.depth;
        settings.in_flight = in_flight.max(drains);
        if was_held_back && drains / 4 > in_flight {
            best = self.on_flow(job, label, &settings)?;
        }
        let shortest_trip_us = self.round_trip.map_or(0.0, |trip| trip.min_us);
        let mut explanation = None;
        let has_room = settings.in_flight / SEVERAL_QPS >= size;
        // EFA has no ceiling by which to tell that one queue pair is enough.
        let is_in_doubt = job.path.is_efa() || falls_short(&best, job.path.is_software(), self.min_gbps);
        if is_in_doubt && !best.measurement.partial && has_room {
            let many = (self.measure)(job, &Settings { qps: SEVERAL_QPS, ..settings.clone() })?;
            let mut many = many.over(shortest_trip_us);
            let only_one_is_slow = many.slowness().is_none() && best.slowness().is_some();
            if only_one_is_slow && best.measurement.other_clients == 0 && self.other_flows > 0 {
                // Beside another program's queue pair, many of ours get a larger share than one.
                job.sample_other_traffic(&mut best);
                if !best.is_crowded_out() {
                    explanation = self.try_other_flows(job, &settings, label, (&best, &many))?;
                }
            } else if best.is_held_to_member() && best.slowness().is_none() && !many.measurement.partial {
                job.sample_other_traffic(&mut many);
                explanation = speed::across_members(&job.path, &best, &many);
            }
            best = best.against_whole_path();
            if many.measurement.gbps() > best.measurement.gbps() {
                best = many;
            }
        }
        let mut best = best.over(shortest_trip_us);
        job.sample_other_traffic(&mut best);
        Ok((best, explanation))
    }

    /// Checks the payload of a few messages, and returns how many bytes the link drains in [`DRAIN`].
    fn verify_and_size_queue(&self, job: &mut Job) -> Result<u32, Findings> {
        let limit = Limit { count: Some(self.verified_messages), ..Limit::time(DRAIN) };
        let verified = Settings { verify: true, depth: Some(2), limit, ..self.settings.clone() };
        let Span { messages, elapsed } = (self.measure)(job, &verified)?.measurement.span;
        // The round trip is left out, since a long link needs more in flight and not less. A write and its
        // read-back take one each.
        let trips = if self.settings.op == crate::model::Op::Write { 2.0 } else { 1.0 };
        let round_trip = self.round_trip.map_or(0.0, |trip| trips * trip.p50_us * 1e-6);
        let per_message = (elapsed.as_secs_f64() / messages as f64 - round_trip).max(1e-9);
        Ok((f64::from(self.settings.size) * DRAIN.as_secs_f64() / per_message) as u32)
    }

    /// Measures under one flow label, and so on one route through bonds and switches.
    fn on_flow(
        &self,
        job: &mut Job,
        label: Option<u32>,
        settings: &Settings,
    ) -> Result<JudgedMeasurement, Findings> {
        let usual = job.path.clone();
        job.path.flow_label = label.or(usual.flow_label);
        let outcome = (self.measure)(job, settings);
        job.path.flow_label = usual.flow_label;
        // The label is this run's alone, and must not hide that other runs can use the whole of a bond.
        outcome.map(|judged| JudgedMeasurement::new(&usual, judged.measurement))
    }

    /// Finds out why `many` queue pairs filled the link and `one`, which ran under `label`, did not.
    fn try_other_flows(
        &self,
        job: &mut Job,
        settings: &Settings,
        label: Option<u32>,
        (one, many): (&JudgedMeasurement, &JudgedMeasurement),
    ) -> Result<Option<Finding>, Findings> {
        for (slow_label, step) in label.into_iter().cycle().zip(1..=self.other_flows) {
            let fast = self.on_flow(job, Some(slow_label ^ step), settings)?;
            if fast.slowness().is_none() {
                // One slow run may have been a hiccup.
                let again = self.on_flow(job, label, settings)?;
                return Ok(speed::slow_flow((slow_label, [one, &again]), (slow_label ^ step, &fast)));
            }
        }
        Ok(Some(speed::needs_several_qps(one, many)))
    }
}

/// Whether more queue pairs should be tried before this figure counts for or against the link.
fn falls_short(judged: &JudgedMeasurement, software: bool, min_gbps: Option<f64>) -> bool {
    let is_in_doubt = judged.slowness().is_some() || judged.is_held_to_member() || judged.disproves_ceiling();
    is_in_doubt && judged.shows_the_link()
        || !software && min_gbps.is_some_and(|minimum| judged.measurement.gbps() < minimum)
}

#[cfg(test)]
mod tests {
    use crate::diagnose::speed::tests::judged;

    #[test]
    fn a_figure_below_the_minimum_gets_more_queue_pairs() {
        let minimums = [None, Some(80.0), Some(150.0)];
        assert_eq!(
            minimums.map(|minimum| super::falls_short(&judged(10_800.0), false, minimum)),
            [false, false, true]
        );
    }
}
