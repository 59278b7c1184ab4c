//! Several threads, each running the usual loop on queue pairs, buffers and a completion queue of its own.

use super::adapter::Adapter;
use super::meter::Meter;
use super::{Address, ConnectionParams, Flow, QpRunner, RunControl, Runner};
use crate::model::{Fault, InitiatorStats, Limit, Plan, Role, Span};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// How often the leader adds up the members' counts, and a member with nothing to do looks for orders.
const TICK: Duration = Duration::from_millis(1);

pub(super) struct ThreadedRunner {
    rigs: Vec<QpRunner>,
    /// How long the total rate must hold, if this end is the one to judge that.
    steady: Option<Duration>,
}

#[derive(Default)]
struct Orders {
    stop: AtomicBool,
    abandon: AtomicBool,
}

/// A cache line to itself, or the members would slow each other down.
#[derive(Default)]
#[repr(align(128))]
struct Count(AtomicU64);

struct Member<'a>(&'a Orders, &'a Count);

impl RunControl for Member<'_> {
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

/// A watcher whose only stop is this condition.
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
    /// One member's plan. Steadiness is judged on the sum, so a member has only the other limits.
    pub(super) fn share(plan: &Plan) -> Plan {
        Plan {
            qps: plan.qps / plan.threads,
            threads: 1,
            limit: Limit { steady: None, ..plan.limit },
            ..plan.clone()
        }
    }

    pub(super) fn new(adapter: &Adapter, plan: &Plan, role: Role) -> Result<Self, Fault> {
        let rigs = (0..plan.threads).map(|_| QpRunner::new(adapter.clone(), &Self::share(plan), role));
        Ok(Self { rigs: rigs.collect::<Result<_, _>>()?, steady: plan.limit_for(role).steady })
    }

    /// Has every member do `work`, until they end or `watch` or `enough` says so. One's failure ends all.
    fn together<T: Send>(
        &mut self,
        watch: &mut dyn RunControl,
        mut enough: impl FnMut(u64) -> bool,
        work: impl Fn(&mut QpRunner, &mut dyn RunControl) -> Result<T, Fault> + Sync,
    ) -> Result<Vec<T>, Fault> {
        let (orders, counts): (_, Vec<Count>) =
            (Orders::default(), self.rigs.iter().map(|_| Count::default()).collect());
        let outcomes: Vec<_> = std::thread::scope(|scope| {
            let start = |(rig, count)| {
                let (orders, work) = (&orders, &work);
                let member = move || {
                    work(rig, &mut Member(orders, count))
                        .inspect_err(|_| orders.abandon.store(true, Ordering::Relaxed))
                };
                let thread = std::thread::Builder::new().name("measure".into()).spawn_scoped(scope, member);
                thread.inspect_err(|_| orders.abandon.store(true, Ordering::Relaxed))
            };
            let threads: Vec<_> = self.rigs.iter_mut().zip(&counts).map(start).collect();
            while !threads.iter().flatten().all(|thread| thread.is_finished()) {
                std::thread::sleep(TICK);
                let total = counts.iter().map(|count| count.0.load(Ordering::Relaxed)).sum();
                match watch.check(total, Duration::ZERO) {
                    Flow::Abandon => orders.abandon.store(true, Ordering::Relaxed),
                    Flow::Continue if !enough(total) => {}
                    _ => orders.stop.store(true, Ordering::Relaxed),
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
        Address { threads: self.rigs[1..].iter().map(QpRunner::address).collect(), ..self.rigs[0].address() }
    }

    fn connect(&mut self, peer: &Address, wiring: &ConnectionParams) -> Result<(), Fault> {
        // Only the first address has been vouched for.
        if 1 + peer.threads.len() != self.rigs.len()
            || peer.threads.iter().any(|other| other.destination() != peer.destination())
        {
            return Err(Fault::Refused { why: "the peer's threads do not match ours".into() });
        }
        self.rigs
            .iter_mut()
            .zip([peer].into_iter().chain(&peer.threads))
            .try_for_each(|(rig, peer)| rig.connect(peer, wiring))
    }

    /// The figure runs from the first thread's start to the last one's end, so it holds even if they did not
    /// overlap.
    fn initiate(&mut self, watch: &mut dyn RunControl) -> Result<Option<InitiatorStats>, Fault> {
        let (started, mut meter, mut steady) =
            (Instant::now(), self.steady.map(|span| Meter::new(span, 1)), false);
        let enough = |messages| {
            steady |= meter
                .as_mut()
                .is_some_and(|meter| meter.sample(Span { messages, elapsed: started.elapsed() }).is_some());
            steady
        };
        let (members, finished) = (self.rigs.len(), AtomicUsize::new(0));
        let ends = self.together(watch, enough, |rig, watch| {
            let end = rig.initiate(watch)?.map(|tally| (tally, started.elapsed()));
            // Its opposite number may still be sending, and ours cannot all finish unless theirs can.
            if finished.fetch_add(1, Ordering::Relaxed) + 1 < members {
                rig.serve(&mut Until(watch, &|| finished.load(Ordering::Relaxed) == members))?;
            }
            Ok(end)
        })?;
        let ends: Vec<_> = ends.into_iter().flatten().collect();
        let Some((first, _)) = ends.first() else { return Ok(None) };
        let begin =
            ends.iter().map(|(tally, end)| end.saturating_sub(tally.whole.elapsed)).min().unwrap_or_default();
        let whole = Span {
            messages: ends.iter().map(|(tally, _)| tally.whole.messages).sum(),
            elapsed: ends.iter().map(|(_, end)| *end).max().unwrap_or_default() - begin,
        };
        let starved = ends.iter().map(|(tally, _)| tally.starved).min().unwrap_or_default();
        let qps = ends.iter().flat_map(|(tally, _)| &tally.qps).copied().collect();
        Ok(Some(InitiatorStats { whole, steady: steady.then_some(whole), starved, qps, ..*first }))
    }

    fn serve(&mut self, watch: &mut dyn RunControl) -> Result<(), Fault> {
        self.together(watch, |_| false, |rig, watch| rig.serve(watch)).map(drop)
    }

    /// The peer gives only its sum, so the members take turns until theirs matches.
    fn verify_count(&mut self, sent: u64, watch: &mut dyn RunControl) -> Result<(), Fault> {
        let deadline = Instant::now() + Duration::from_secs(5);
        loop {
            let Some(received) =
                self.rigs.iter_mut().map(QpRunner::collect_receives).sum::<Result<Option<u64>, Fault>>()?
            else {
                return Ok(());
            };
            if received == sent {
                return Ok(());
            } else if received > sent || Instant::now() > deadline {
                return Err(Fault::WrongCount { sent, received });
            } else if watch.check(received, Duration::ZERO) == Flow::Abandon {
                return Err(Fault::Abandoned);
            }
        }
    }
}
