//! `ThreadedRunner`: runs one end of a plan in several threads, each with its own queues and buffers.

use super::adapter::Adapter;
use super::meter::Meter;
use super::{Address, ConnectionParams, Flow, QpRunner, RunControl, Runner};
use crate::model::{Fault, InitiatorStats, Limit, Plan, Role, Span};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// How often the calling thread adds up the workers' counts, and an idle worker checks whether to stop.
const TICK: Duration = Duration::from_millis(1);

pub(super) struct ThreadedRunner {
    runners: Vec<QpRunner>,
    /// How long the total rate must hold, if this end is the one to judge that.
    steady: Option<Duration>,
}

#[derive(Default)]
struct StopFlags {
    stop: AtomicBool,
    abandon: AtomicBool,
}

/// One worker's message count. It has a cache line to itself, or the workers would slow each other down.
#[derive(Default)]
#[repr(align(128))]
struct Count(AtomicU64);

struct WorkerControl<'a>(&'a StopFlags, &'a Count);

impl RunControl for WorkerControl<'_> {
    fn check(&mut self, messages: u64, idle: Duration) -> Flow {
        self.1.0.fetch_max(messages, Ordering::Relaxed);
        if !idle.is_zero() {
            std::thread::sleep(TICK);
        }
        match (self.0.abandon.load(Ordering::Relaxed), self.0.stop.load(Ordering::Relaxed)) {
            (true, _) => Flow::Abandon,
            (_, true) => Flow::Stop,
            _ => Flow::Continue,
        }
    }
}

/// A `RunControl` that says stop only when the condition holds, and passes an abandon on.
struct Until<'a>(&'a mut dyn RunControl, &'a dyn Fn() -> bool);

impl RunControl for Until<'_> {
    fn check(&mut self, messages: u64, idle: Duration) -> Flow {
        match self.0.check(messages, idle) {
            Flow::Abandon => Flow::Abandon,
            _ if self.1() => Flow::Stop,
            _ => Flow::Continue,
        }
    }
}

impl ThreadedRunner {
    /// One worker's plan. Steadiness is judged on the sum, so a worker has only the other limits.
    pub(super) fn share(plan: &Plan) -> Plan {
        Plan {
            qps: plan.qps / plan.threads,
            threads: 1,
            limit: Limit { steady: None, ..plan.limit },
            ..plan.clone()
        }
    }

    pub(super) fn new(adapter: &Adapter, plan: &Plan, role: Role) -> Result<Self, Fault> {
        let runners = (0..plan.threads).map(|_| QpRunner::new(adapter.clone(), &Self::share(plan), role));
        Ok(Self { runners: runners.collect::<Result<_, _>>()?, steady: plan.limit_for(role).steady })
    }

    /// Runs `work` on every worker, until all end, one fails, or `control` or `enough` stops them.
    fn run_workers<T: Send>(
        &mut self,
        control: &mut dyn RunControl,
        mut enough: impl FnMut(u64) -> bool,
        work: impl Fn(&mut QpRunner, &mut dyn RunControl) -> Result<T, Fault> + Sync,
    ) -> Result<Vec<T>, Fault> {
        let (flags, counts): (_, Vec<Count>) =
            (StopFlags::default(), self.runners.iter().map(|_| Count::default()).collect());
        let outcomes: Vec<_> = std::thread::scope(|scope| {
            let start = |(runner, count)| {
                let (flags, work) = (&flags, &work);
                let worker = move || {
                    work(runner, &mut WorkerControl(flags, count))
                        .inspect_err(|_| flags.abandon.store(true, Ordering::Relaxed))
                };
                let thread = std::thread::Builder::new().name("measure".into()).spawn_scoped(scope, worker);
                thread.inspect_err(|_| flags.abandon.store(true, Ordering::Relaxed))
            };
            let threads: Vec<_> = self.runners.iter_mut().zip(&counts).map(start).collect();
            while !threads.iter().flatten().all(|thread| thread.is_finished()) {
                std::thread::sleep(TICK);
                let total = counts.iter().map(|count| count.0.load(Ordering::Relaxed)).sum();
                match control.check(total, Duration::ZERO) {
                    Flow::Abandon => flags.abandon.store(true, Ordering::Relaxed),
                    Flow::Continue if !enough(total) => {}
                    _ => flags.stop.store(true, Ordering::Relaxed),
                }
            }
            let failed = |error: std::io::Error| Fault::Verb {
                errno: error.raw_os_error(),
                text: format!("starting a thread failed: {error}"),
            };
            threads
                .into_iter()
                .map(|thread| {
                    thread.map_err(failed)?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
                .collect()
        });
        let cause = outcomes
            .iter()
            .filter_map(|outcome: &Result<T, Fault>| outcome.as_ref().err())
            .min_by_key(|fault| fault.distance())
            .cloned();
        cause.map_or_else(|| outcomes.into_iter().collect(), Err)
    }
}

impl Runner for ThreadedRunner {
    fn address(&self) -> Address {
        Address {
            threads: self.runners[1..].iter().map(QpRunner::address).collect(),
            ..self.runners[0].address()
        }
    }

    fn connect(&mut self, peer: &Address, params: &ConnectionParams) -> Result<(), Fault> {
        // Only the first address is known to be the peer's, so the others must lead to the same place.
        if 1 + peer.threads.len() != self.runners.len()
            || peer.threads.iter().any(|other| other.destination() != peer.destination())
        {
            return Err(Fault::Refused { why: "the peer's threads do not match ours".into() });
        }
        self.runners
            .iter_mut()
            .zip([peer].into_iter().chain(&peer.threads))
            .try_for_each(|(runner, peer)| runner.connect(peer, params))
    }

    /// The span runs from the first thread's start to the last one's end, in case they did not overlap.
    fn initiate(&mut self, control: &mut dyn RunControl) -> Result<Option<InitiatorStats>, Fault> {
        let (started, mut meter, mut steady) =
            (Instant::now(), self.steady.map(|span| Meter::new(span, 1)), false);
        let enough = |messages| {
            steady |= meter
                .as_mut()
                .is_some_and(|meter| meter.sample(Span { messages, elapsed: started.elapsed() }).is_some());
            steady
        };
        let (workers, finished) = (self.runners.len(), AtomicUsize::new(0));
        let ends = self.run_workers(control, enough, |runner, control| {
            let end = runner.initiate(control)?.map(|stats| (stats, started.elapsed()));
            // A finished worker goes on receiving, or the peer's workers might never finish.
            if finished.fetch_add(1, Ordering::Relaxed) + 1 < workers {
                runner.serve(&mut Until(control, &|| finished.load(Ordering::Relaxed) == workers))?;
            }
            Ok(end)
        })?;
        let ends: Vec<_> = ends.into_iter().flatten().collect();
        let Some((first, _)) = ends.first() else { return Ok(None) };
        let begin =
            ends.iter().map(|(stats, end)| end.saturating_sub(stats.whole.elapsed)).min().unwrap_or_default();
        let whole = Span {
            messages: ends.iter().map(|(stats, _)| stats.whole.messages).sum(),
            elapsed: ends.iter().map(|(_, end)| *end).max().unwrap_or_default() - begin,
        };
        let starved = ends.iter().map(|(stats, _)| stats.starved).min().unwrap_or_default();
        let qps = ends.iter().flat_map(|(stats, _)| &stats.qps).copied().collect();
        Ok(Some(InitiatorStats { whole, steady: steady.then_some(whole), starved, qps, ..*first }))
    }

    fn serve(&mut self, control: &mut dyn RunControl) -> Result<(), Fault> {
        self.run_workers(control, |_| false, |runner, control| runner.serve(control)).map(drop)
    }

    /// The peer reports only its sum, so the workers' queues are polled in turn until their sum matches.
    fn verify_count(&mut self, sent: u64, control: &mut dyn RunControl) -> Result<(), Fault> {
        let deadline = Instant::now() + Duration::from_secs(5);
        loop {
            let Some(received) = self
                .runners
                .iter_mut()
                .map(QpRunner::collect_receives)
                .sum::<Result<Option<u64>, Fault>>()?
            else {
                return Ok(());
            };
            if received == sent {
                return Ok(());
            } else if received > sent || Instant::now() > deadline {
                return Err(Fault::WrongCount { sent, received });
            } else if control.check(received, Duration::ZERO) == Flow::Abandon {
                return Err(Fault::Abandoned);
            }
        }
    }
}
