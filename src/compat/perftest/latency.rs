//! The steps of perftest's latency tests, in the order that the peer expects.

use super::session::PerftestSession;
use super::table::Table;
use crate::compat::failure::{Failure, Result};
use crate::compat::pingpong::LINGER;
use crate::compat::run_monitor::RunMonitor;
use crate::model::{Op, Plan, Span};

pub(super) fn run(session: &mut PerftestSession<'_>, table: &Table<'_>) -> Result<()> {
    let (op, plans) = (session.options.test.op, session.plans.clone());
    let is_client = plans[0].initiates(session.options.role());
    let writes = matches!(op, Op::Write | Op::WriteImm);
    for plan in plans.iter().filter(|_| is_client || !op.fetches()) {
        if op.is_two_sided() {
            session.barrier()?;
        }
        // In a write test the server goes first.
        measure(session, table, plan, is_client != writes)?;
    }
    if writes {
        std::thread::sleep(LINGER);
    } else {
        session.close()?;
    }
    table.finish();
    Ok(())
}

fn measure(session: &mut PerftestSession<'_>, table: &Table<'_>, plan: &Plan, first: bool) -> Result<()> {
    let PerftestSession { options, control, runner, .. } = session;
    let (count, mut posts) = (options.test.count(), Vec::new());
    posts
        .try_reserve_exact(count.map_or(0, |count| usize::try_from(count).unwrap_or(usize::MAX)))
        .map_err(|_| Failure::Usage("the samples of so many iterations do not fit in memory".into()))?;
    // Touch the pages now, so that no page fault lands in a sample.
    posts.resize(posts.capacity(), std::time::Instant::now());
    posts.clear();
    let mut monitor = RunMonitor::new(Some(control), options.test.length);
    let outcome = runner.ping_pong(plan, first, &mut posts, &mut monitor);
    let window = monitor.finish(outcome.map(|()| Span::default()))?;
    // perftest reports half a round trip, except for reads and atomics.
    let micros = if plan.op.fetches() { 1e6 } else { 0.5e6 };
    match count {
        Some(count) => {
            let samples = posts.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64() * micros);
            table.latencies(plan.size, count, samples.collect())
        }
        None => table.timed_latency(plan.size, window, micros / window.per_second(), monitor.cpu_percent()),
    }
}
