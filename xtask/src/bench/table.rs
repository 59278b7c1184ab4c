//! Turns a row's samples into medians, a ratio and a verdict, as cells of a Markdown table.

use std::fmt::{self, Display};

pub const HEADING: &str = "\
| Row | Work | rdmakit | Peer | Peer's figure | Ratio | Target | Result |
|---|---|---|---|---|---|---|---|";

/// One run's figure.
pub struct Sample {
    pub value: f64,
    /// Why the run misses its target whatever the ratio.
    pub inaccuracy: Option<String>,
}

impl From<f64> for Sample {
    fn from(value: f64) -> Self {
        Self { value, inaccuracy: None }
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    Below,
    /// rdmakit's time less the peer's is at most so many seconds.
    AddsAtMost(f64),
    /// The peer's time divided by rdmakit's is at least this.
    Sooner(f64),
    /// Our median is no lower than the peer's lowest run.
    LevelOrMore,
    /// Our median is no higher than the peer's highest run.
    LevelOrLess,
}

impl Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(ratio) => write!(f, "at least {ratio:.2}"),
            Self::AtMost(ratio) => write!(f, "at most {ratio:.2}"),
            Self::AddsAtMost(seconds) => write!(f, "at most {seconds} s more"),
            Self::Below => write!(f, "below 1"),
            Self::Sooner(ratio) => write!(f, "{ratio} times sooner"),
            Self::LevelOrMore | Self::LevelOrLess => write!(f, "level, within the spread"),
        }
    }
}

struct Spread {
    least: f64,
    median: f64,
    most: f64,
}

impl Spread {
    fn of(samples: &[Sample]) -> Self {
        let mut values: Vec<_> = samples.iter().map(|sample| sample.value).collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Self { least: values[0], median, most: values[last] }
    }

    fn show(&self, unit: &str) -> String {
        // Three significant digits.
        let digits = (2.0 - self.median.log10().floor()).max(0.0) as usize;
        format!("{:.digits$} {unit} ({:.digits$}-{:.digits$})", self.median, self.least, self.most)
    }
}

/// A row's cells from the "rdmakit" column on. `ours` and `theirs` must not be empty.
pub fn cells(unit: &str, ours: &[Sample], peer: &str, theirs: &[Sample], target: Target) -> String {
    let (our, their) = (Spread::of(ours), Spread::of(theirs));
    let ratio = match target {
        Target::Sooner(_) => their.median / our.median,
        _ => our.median / their.median,
    };
    let met = match target {
        Target::AtLeast(least) | Target::Sooner(least) => ratio >= least,
        Target::AtMost(most) => ratio <= most,
        Target::Below => ratio < 1.0,
        Target::AddsAtMost(seconds) => our.median - their.median <= seconds,
        Target::LevelOrMore => our.median >= their.least,
        Target::LevelOrLess => our.median <= their.most,
    };
    let inaccuracies: Vec<_> = ours.iter().filter_map(|sample| sample.inaccuracy.as_ref()).collect();
    let result = match inaccuracies.first() {
        Some(inaccuracy) => format!("MISSED: {} of {} runs {inaccuracy}", inaccuracies.len(), ours.len()),
        None => if met { "met" } else { "MISSED" }.into(),
    };
    format!("{} | {peer} | {} | {ratio:.3} | {target} | {result}", our.show(unit), their.show(unit))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(ours: &[f64], theirs: &[f64], target: Target) -> String {
        let samples = |values: &[f64]| values.iter().map(|&value| value.into()).collect::<Vec<Sample>>();
        cells("s", &samples(ours), "peer", &samples(theirs), target)
    }

    #[test]
    fn medians_are_compared() {
        assert_eq!(
            line(&[9.0, 1.0, 2.0], &[12.0, 8.0], Target::Sooner(5.0)),
            "2.00 s (1.00-9.00) | peer | 10.0 s (8.0-12.0) | 5.000 | 5 times sooner | met"
        );
    }

    #[test]
    fn each_target_can_be_met_and_missed() {
        for (target, good, bad) in [
            (Target::AtLeast(2.0), 20.0, 19.0),
            (Target::AtMost(1.5), 15.0, 16.0),
            (Target::Below, 9.9, 10.0),
            (Target::AddsAtMost(0.5), 10.5, 10.6),
            (Target::Sooner(4.0), 2.5, 2.6),
            (Target::LevelOrMore, 8.0, 7.9),
            (Target::LevelOrLess, 12.0, 12.1),
        ] {
            assert!(line(&[good], &[8.0, 10.0, 12.0], target).ends_with("| met"), "{target}");
            assert!(line(&[bad], &[8.0, 10.0, 12.0], target).ends_with("| MISSED"), "{target}");
        }
    }

    #[test]
    fn a_wrong_figure_misses_however_soon_it_came() {
        let ours = [Sample { value: 1.0, inaccuracy: Some("off".into()) }];
        let line = cells("s", &ours, "peer", &[100.0.into()], Target::Sooner(5.0));
        assert!(line.ends_with("MISSED: 1 of 1 runs off"), "{line}");
    }
}
