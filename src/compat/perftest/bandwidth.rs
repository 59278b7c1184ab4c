//! The steps of perftest's bandwidth tests, in the order that the peer expects.

use super::figures::Throughput;
use super::options::Size;
use super::session::PerftestSession;
use super::table::Table;
use crate::compat::control::PeerActivity;
use crate::compat::failure::{Failure, Result};
use crate::compat::print_note;
use crate::compat::run_monitor::{Length, RunMonitor};
use crate::model::{Direction, Fault, Limit, Op, Plan, Span};
use std::time::{Duration, Instant};

/// A row of results, and the machine's CPU load while it was measured.
type Measured = (Throughput, Option<f64>);

pub(super) fn run(session: &mut PerftestSession<'_>, table: &Table<'_>) -> Result<()> {
    let test = &session.options.test;
    let (plans, both) = (session.plans.clone(), test.direction == Direction::Both);
    if test.op.is_two_sided() || both {
        return size_by_size(session, table, &plans);
    }
    let (sends, endless) =
        (plans[0].initiates(session.options.role()), matches!(test.length, Length::Endless(_)));
    let mut last = Throughput::default();
    for plan in plans.iter().filter(|_| sends) {
        let cpu;
        (last, cpu) = send(session, table, plan)?;
        if !endless {
            table.throughput(last, cpu)?;
        }
    }
    let theirs = match session.await_peer().and_then(|()| session.report(last)) {
        // An endless run ends normally by stopping either end.
        Err(Failure::Peer(_) | Failure::Interrupted) if endless => return Ok(()),
        outcome => outcome?,
    };
    if !sends {
        if theirs.rate == 0.0 && !endless {
            print_note(
                "the peer reported no rate; one side only must send, so give --reversed to both or to \
                 neither",
            );
        }
        table.throughput(theirs, None)?;
    }
    if sends && test.service.can_lose() {
        print_note("nobody sees a plain write get lost on UC, so this is the rate at which they left");
    }
    session.close()?;
    table.finish();
    Ok(())
}

/// Runs the tests in which both ends take part in each size: sends, writes with an immediate value, and `-b`.
fn size_by_size(session: &mut PerftestSession<'_>, table: &Table<'_>, plans: &[Plan]) -> Result<()> {
    let (test, role) = (&session.options.test, session.options.role());
    let (sweep, both) = (test.size == Size::All, test.direction == Direction::Both);
    let reports = both && (test.count().is_some() || !test.op.is_two_sided());
    let mut shortfall = None;
    for plan in plans {
        let (before, started) = (session.runner.received(), Instant::now());
        session.barrier()?;
        let sent = plan.initiates(role).then(|| send(session, table, plan)).transpose()?;
        let receives = test.op.is_two_sided() && plan.initiates(role.peer());
        let (mut row, cpu) = match sent {
            Some(sent) if !receives || test.count().is_none() => sent,
            _ => {
                let received = receive(session, table, plan, before)?;
                sent.unwrap_or(received)
            }
        };
        if matches!(test.length, Length::Endless(_)) {
            return Ok(());
        }
        let arrived = session.runner.received() - before;
        if let Some(expected) = test
            .count()
            .map(|count| count * u64::from(test.qps))
            .filter(|&expected| receives && arrived < expected)
        {
            if !test.service.can_lose() {
                return Err(Failure::Peer(format!(
                    "only {arrived} of {expected} messages came; both sides need the same -n"
                )));
            }
            print_note(&format!(
                "{} of {expected} messages of {} bytes were lost",
                expected - arrived,
                plan.size
            ));
            let (sent, received) = shortfall.unwrap_or((0, 0));
            shortfall = Some((sent + expected, received + arrived));
        }
        if both && !reports {
            row.rate += Span { messages: arrived, elapsed: started.elapsed() }.per_second();
        }
        if sweep && test.op != Op::Send {
            session.await_peer()?;
        }
        if reports {
            let theirs = session.report(row)?;
            if theirs.size != row.size {
                return Err(Failure::Peer(format!(
                    "the two sides differ in -s (here {}, there {})",
                    row.size, theirs.size
                )));
            }
            table.both_ways(row, theirs, cpu)?;
        } else {
            table.throughput(row, cpu)?;
        }
        if sweep && test.op == Op::Send {
            session.await_peer()?;
        }
    }
    session.close()?;
    table.finish();
    let expected = test.count().map(|count| count * u64::from(test.qps) * plans.len() as u64);
    if expected.is_some_and(|expected| session.runner.received() > expected) {
        print_note(
            "more messages came than -n says, and the row covers only the first; both sides need the same -n",
        );
    } else if test.service.can_lose() && plans[0].initiates(role) {
        print_note("a sender counts what left; only the receiving side can tell what was lost");
    }
    shortfall.map_or(Ok(()), |(sent, received)| Err(Fault::Lost { sent, received }.into()))
}

fn send(session: &mut PerftestSession<'_>, table: &Table<'_>, plan: &Plan) -> Result<Measured> {
    let PerftestSession { options, control, runner, .. } = session;
    if options.queues.warm_up {
        let depth = u64::from(plan.depth);
        let mut monitor = RunMonitor::new(Some(control), Length::Count(depth));
        let outcome = runner.send(&Plan { limit: Limit::count(depth), ..plan.clone() }, &mut monitor);
        monitor.finish(outcome)?;
    }
    let mut each_period = |span| table.period(Throughput::of(plan.size, span));
    let mut monitor = RunMonitor::new(Some(control), options.test.length).with_periods(&mut each_period);
    let outcome = runner.send(plan, &mut monitor);
    let (concluded, peak, cpu) = (monitor.finish(outcome), monitor.peak(), monitor.cpu_percent());
    let row = match concluded {
        // The peer of an endless run was stopped, and destroyed its queue pairs before it closed.
        Err(Failure::Fault(_))
            if matches!(options.test.length, Length::Endless(_))
                && control.activity(Duration::from_secs(1)) == PeerActivity::Closed =>
        {
            Throughput::default()
        }
        span => Throughput::of(plan.size, span?),
    };
    Ok((Throughput { peak: if options.style.peak { peak.max(row.rate) } else { 0.0 }, ..row }, cpu))
}

/// Receives the messages of one size. `before` is the count of receives when this size began.
fn receive(
    session: &mut PerftestSession<'_>,
    table: &Table<'_>,
    plan: &Plan,
    before: u64,
) -> Result<Measured> {
    let PerftestSession { options, control, runner, .. } = session;
    let count = options.test.count();
    let total = count.map_or(u64::MAX, |count| before + count * u64::from(plan.qps));
    let mut each_period = |span| table.period(Throughput::of(plan.size, span));
    let mut monitor = RunMonitor::new(Some(control), options.test.length)
        .receiving_only(runner.received())
        .with_periods(&mut each_period);
    let outcome = runner.receive(plan, total, &mut monitor);
    let row = Throughput::of(plan.size, monitor.finish(outcome)?);
    let messages = count.map_or(row.messages, |_| runner.received().min(total) - before);
    Ok((Throughput { messages, ..row }, monitor.cpu_percent()))
}
