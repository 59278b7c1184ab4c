//! The findings about how a run went over time: stalls, dips, and when it failed.

use super::kinds::{BANDWIDTH_DIP, BELOW_MIN_GBPS, HOST_BUSY, TRAFFIC_STALLED};
use crate::model::timeline::{History, Interval, Stall};
use crate::model::{Finding, Side};
use crate::units::{counted, figure, gbps, time_of_day};

/// The shares of a run's average below which a second is a dip. A software device varies with its CPU's load.
const DIP: f64 = 0.5;
const SOFTWARE_DIP: f64 = 0.25;
/// A software device at either end stands still whenever it waits for a CPU, which can take this long.
const SOFTWARE_PAUSE: std::time::Duration = std::time::Duration::from_secs(1);
const MOST_LISTED: usize = 5;
const LOOK_AT_THAT_TIME: &str = "look at the switches' and hosts' logs for that time; `rdmakit watch` on \
                                 both hosts during another run shows flaps, pauses and loss as they happen";

impl History {
    /// When an interval began, as in `2026-03-01 14:02:11 UTC, 40 s into the run`.
    fn when(&self, interval: &Interval) -> String {
        format!(
            "{}, {:.1} s into the run",
            time_of_day(self.started + interval.start),
            interval.start.as_secs_f64()
        )
    }
}

/// The stalls of a run that finished. Those in which the test itself was not running are nobody's fault.
pub fn stalls(history: &History, software: bool) -> Vec<Finding> {
    let is_own = |stall: &Stall| stall.is_own || software && stall.interval.length < SOFTWARE_PAUSE;
    let describe = |own: bool, make: &dyn Fn(String) -> Finding| {
        let mut stalls: Vec<_> = history.stalls.iter().filter(|stall| is_own(stall) == own).collect();
        stalls.sort_by_key(|stall| std::cmp::Reverse(stall.interval.length));
        let line = |stall: &&Stall| {
            format!(
                "for {} s from {}",
                figure(stall.interval.length.as_secs_f64()),
                history.when(&stall.interval)
            )
        };
        let longest = line(stalls.first()?);
        Some(match stalls.len() {
            1 => make(longest),
            all => make(format!("{}, the longest {longest}", counted(all, "time")))
                .all_evidence(stalls[1..].iter().take(MOST_LISTED).map(line)),
        })
    };
    let of_network = |when| {
        TRAFFIC_STALLED.warning(Side::Path, format!("nothing completed {when}")).fix(LOOK_AT_THAT_TIME)
    };
    let own = |when| {
        HOST_BUSY
            .note(Side::Both, format!("the test was stopped or kept off its CPU {when}"))
            .fix("give it an idle core, as with `taskset -c CPU`")
    };
    describe(false, &of_network).into_iter().chain(describe(true, &own)).collect()
}

/// The worst second of messages of `size` bytes, if it is far below the average or below `minimum` Gb/s, and
/// no stall explains it.
pub fn dip(history: &History, size: u32, software: bool, minimum: Option<f64>) -> Option<Finding> {
    let is_stalled = |worst: &Interval| {
        let mut stalls = history.stalls.iter().map(|stall| stall.interval);
        stalls.any(|stall| stall.overlaps(worst) && 2 * stall.length >= worst.length)
    };
    let worst = history.worst_second.filter(|worst| !is_stalled(worst))?;
    let (least, average) = (gbps(worst.per_second, size), gbps(history.whole.per_second(), size));
    let misses_minimum = minimum.is_some_and(|minimum| least < minimum && minimum <= average);
    (misses_minimum || least < average * if software { SOFTWARE_DIP } else { DIP }).then(|| {
        let (least, average, when) = (figure(least), figure(average), history.when(&worst));
        BANDWIDTH_DIP
            .warning(
                Side::Path,
                format!("the worst second carried {least} Gb/s against an average of {average}, at {when}"),
            )
            .fix(format!("{LOOK_AT_THAT_TIME}, and --interval 1 shows how long a dip lasts"))
    })
}

/// The finding for a --min-gbps that the worst interval misses.
pub fn interval_below_minimum(history: &History, size: u32, minimum: f64) -> Option<Finding> {
    let is_below = |interval: &&Interval| gbps(interval.per_second, size) < minimum;
    let worst = history.worst_interval.as_ref().filter(is_below)?;
    let summary = format!(
        "the worst interval carried {} Gb/s, below the {minimum} of --min-gbps, at {}",
        figure(gbps(worst.per_second, size)),
        history.when(worst)
    );
    let share = format!(
        "{} of {} are below it",
        history.intervals.iter().filter(is_below).count(),
        counted(history.intervals.len(), "interval")
    );
    Some(BELOW_MIN_GBPS.error(Side::Path, summary).evidence(share).fix(LOOK_AT_THAT_TIME))
}

/// The evidence of when a run that had been working stopped.
pub fn last_completion(history: &History) -> String {
    let last = Interval { start: history.whole.elapsed, length: Default::default(), per_second: 0.0 };
    format!("the last of {} messages completed at {}", history.whole.messages, history.when(&last))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::timeline::tests::history;

    /// A thousand messages a second are 1 Gb/s.
    const SIZE: u32 = 125_000;

    #[test]
    fn a_dip_is_a_second_far_below_the_average_or_below_the_minimum() {
        let run =
            |low| history(1, 20_000, None, move |now| if (7001..=8000).contains(&now) { low } else { 50 });
        let found = |low, software, minimum| dip(&run(low), SIZE, software, minimum).is_some();
        assert_eq!([5, 20, 45].map(|low| found(low, false, None)), [true, true, false]);
        assert_eq!([5, 20].map(|low| found(low, true, None)), [true, false]);
        assert!(found(45, false, Some(0.95)));
        let summary = dip(&run(5), SIZE, false, None).unwrap().summary;
        assert!(summary.contains("0.100 Gb/s") && summary.contains("00:00:07 UTC, 7.0 s into"), "{summary}");
    }

    #[test]
    fn a_stall_is_the_networks_unless_the_test_was_not_running() {
        let mut run = history(1, 20_000, None, |now| if (7001..9000).contains(&now) { 0 } else { 50 });
        let ids =
            |run: &History| stalls(run, false).iter().map(|finding| finding.kind.id).collect::<Vec<_>>();
        assert_eq!((ids(&run), dip(&run, SIZE, false, None).is_some()), (vec!["traffic-stalled"], false));
        run.stalls[0].is_own = true;
        assert_eq!(ids(&run), ["host-busy"]);
        let short = history(1, 20_000, None, |now| if (7001..7500).contains(&now) { 0 } else { 50 });
        assert_eq!(
            [false, true].map(|software| stalls(&short, software)[0].kind.id),
            ["traffic-stalled", "host-busy"]
        );
    }
}
