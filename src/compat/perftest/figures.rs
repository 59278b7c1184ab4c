//! Computes the numbers in perftest's rows of results.

use crate::model::Span;

/// One row of a bandwidth test. Rates are in messages a second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Throughput {
    pub(super) size: u64,
    pub(super) messages: u64,
    /// The best rate, or 0 if it was not measured.
    pub(super) peak: f64,
    pub(super) rate: f64,
}

impl Throughput {
    pub(super) fn of(size: u32, span: Span) -> Self {
        Self { size: size.into(), messages: span.messages, peak: 0.0, rate: span.per_second() }
    }

    /// `rate` in Gb/s or MiB/s.
    pub(super) fn bandwidth(&self, rate: f64, gbits: bool) -> f64 {
        rate * self.size as f64 * if gbits { 8e-9 } else { 1.0 / 1_048_576.0 }
    }

    /// The sum of both directions, with this end's size and count.
    pub(super) fn plus(self, other: Self) -> Self {
        let peak = if self.peak > 0.0 && other.peak > 0.0 { self.peak + other.peak } else { 0.0 };
        Self { peak, rate: self.rate + other.rate, ..self }
    }

    pub(super) fn encode(self, gbits: bool) -> [u64; 5] {
        let [peak, average] = [self.peak, self.rate].map(|rate| self.bandwidth(rate, gbits).to_bits());
        [self.size, self.messages, peak, average, (self.rate / 1e6).to_bits()]
    }

    /// Reads the peer's row. The unit of its bandwidths is not named, so only their ratio is used.
    pub(super) fn decode([size, messages, peak, average, mpps]: [u64; 5]) -> Self {
        let sane = |value: f64| if (0.0..1e15).contains(&value) { value } else { 0.0 };
        let rate = sane(f64::from_bits(mpps) * 1e6);
        Self { size, messages, peak: sane(rate * f64::from_bits(peak) / f64::from_bits(average)), rate }
    }
}

/// One row of a latency test, in microseconds, over every sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Latencies {
    pub(super) min: f64,
    pub(super) max: f64,
    pub(super) median: f64,
    pub(super) mean: f64,
    pub(super) deviation: f64,
    pub(super) p99: f64,
    pub(super) p999: f64,
}

impl Latencies {
    pub(super) fn of(sorted: &[f64]) -> Option<Self> {
        let (&min, &max, count) = (sorted.first()?, sorted.last()?, sorted.len());
        let mean = sorted.iter().sum::<f64>() / count as f64;
        let variance = sorted.iter().map(|sample| (sample - mean).powi(2)).sum::<f64>() / count as f64;
        let per_mille = |share: usize| sorted[(count * share).div_ceil(1000) - 1];
        let median = f64::midpoint(sorted[(count - 1) / 2], sorted[count / 2]);
        Some(Self {
            min,
            max,
            median,
            mean,
            deviation: variance.sqrt(),
            p99: per_mille(990),
            p999: per_mille(999),
        })
    }
}

/// Formats as C's `%g` does between 0.0001 and a million, and without an exponent beyond.
pub(super) fn six_digits(value: f64) -> String {
    let decimals = if value > 0.0 { (5.0 - value.log10().floor()).clamp(0.0, 9.0) } else { 0.0 };
    let text = format!("{value:.*}", decimals as usize);
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_sample_and_small_jitter_both_show() {
        let latencies = Latencies::of(&[1.0, 1.0, 1.5, 1.5]).unwrap();
        assert_eq!((latencies.median, latencies.deviation, latencies.max), (1.25, 0.25, 1.5));
        let latencies = Latencies::of(&(1..=1000).map(f64::from).collect::<Vec<_>>()).unwrap();
        assert_eq!(
            (latencies.p99, latencies.p999, latencies.max, latencies.mean),
            (990.0, 999.0, 1000.0, 500.5)
        );
        assert_eq!([46.819_94, 74.351, 100.0].map(six_digits), ["46.8199", "74.351", "100"]);
    }

    #[test]
    fn a_peers_row_is_right_whatever_its_unit() {
        let row = Throughput { size: 1 << 20, messages: 9, peak: 500_000.0, rate: 250_000.0 };
        assert_eq!(row.bandwidth(row.rate, false), 250_000.0);
        assert_eq!(
            [true, false].map(|gbits| Throughput::decode(row.encode(gbits)).peak.round()),
            [row.peak; 2]
        );
        assert_eq!(Throughput::decode([u64::MAX; 5]).rate, 0.0);
    }
}
