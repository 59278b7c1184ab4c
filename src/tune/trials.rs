//! The real measurements behind `tune`: each trial of the search is a short bandwidth run with the peer.

use super::Bench;
use crate::bench::Settings;
use crate::diagnose;
use crate::diagnose::kinds::{MEMLOCK_LIMIT, SERVER_LIMIT, UNSUPPORTED};
use crate::diagnose::speed::{JudgedMeasurement, PASS};
use crate::job::{Findings, Job};
use crate::model::tuning::{Bottleneck, Point};
use crate::model::{Limit, Mode, Op};
use crate::path::{Ceiling, Path};
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

const TRIAL_TIME: Duration = Duration::from_millis(20);

pub struct Trials<'a> {
    pub job: &'a mut Job,
    pub op: Op,
    /// When the search began.
    pub started: Instant,
}

fn settings(op: Op, point: &Point, limit: Limit) -> Settings {
    Settings {
        qps: point.qps,
        depth: Some(point.depth),
        post_list: point.post_list,
        signal_every: Some(point.signal_every),
        inline: point.inline.then_some(point.size),
        ..Settings::new(Mode::Bandwidth, op, point.size, limit)
    }
}

impl Trials<'_> {
    pub fn measure(&mut self, point: &Point, limit: Limit) -> Result<JudgedMeasurement, Findings> {
        self.job.path.mtu = point.mtu;
        let judged = self.job.measure(&settings(self.op, point, limit), &AtomicU64::default())?;
        if judged.measurement.partial { Err(vec![diagnose::connect::interrupted()]) } else { Ok(judged) }
    }
}

impl Bench for Trials<'_> {
    type Error = Findings;

    fn trial(&mut self, point: &Point) -> Result<Option<f64>, Findings> {
        match self.measure(point, Limit::time(TRIAL_TIME)) {
            Ok(judged) => Ok(Some(judged.measurement.gbps())),
            Err(findings)
                if findings
                    .iter()
                    .all(|finding| [&UNSUPPORTED, &MEMLOCK_LIMIT, &SERVER_LIMIT].contains(&finding.kind)) =>
            {
                Ok(None)
            }
            Err(findings) => Err(findings),
        }
    }

    fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }
}

/// The bottleneck as far as the best figure alone shows it. A link is full where `check` would pass it.
pub fn apparent_limit(path: &Path, best: &JudgedMeasurement) -> Bottleneck {
    let gbps = best.measurement.gbps();
    match Ceiling::of_run(path, best.measurement.plan.size, u32::MAX, gbps) {
        Some(ceiling) if gbps >= PASS * ceiling.gbps && ceiling.pcie.is_some() => Bottleneck::Pcie,
        _ if best.disproves_ceiling() => Bottleneck::Unknown,
        _ if path.rate_gbps().is_some_and(|rate| gbps >= PASS * rate) => Bottleneck::Link,
        Some(ceiling) if gbps >= PASS * ceiling.gbps && best.shows_the_link() => Bottleneck::Link,
        _ if path.is_software() => Bottleneck::Cpu,
        _ => Bottleneck::Unknown,
    }
}
