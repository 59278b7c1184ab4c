//! Runs the eight perftest commands, from `ib_write_bw` to `ib_atomic_lat`.

mod bandwidth;
mod figures;
mod flags;
mod gpu;
mod latency;
mod negotiation;
mod options;
mod port_counters;
mod session;
mod table;
mod wire;

pub(super) use options::mtu;

use super::failure::{Failure, FailureContext, Result};
use super::getopt::{self, Args};
use crate::model::{Mode, Op, Role};
use crate::report::print;
use std::ffi::OsString;

pub(super) struct Command {
    pub(super) name: &'static str,
    mode: Mode,
    /// The operation, unless a flag changes it.
    op: Op,
}

pub(super) const COMMANDS: &[Command] = &[
    Command { name: "ib_write_bw", mode: Mode::Bandwidth, op: Op::Write },
    Command { name: "ib_read_bw", mode: Mode::Bandwidth, op: Op::Read },
    Command { name: "ib_send_bw", mode: Mode::Bandwidth, op: Op::Send },
    Command { name: "ib_atomic_bw", mode: Mode::Bandwidth, op: Op::FetchAdd },
    Command { name: "ib_write_lat", mode: Mode::Latency, op: Op::Write },
    Command { name: "ib_read_lat", mode: Mode::Latency, op: Op::Read },
    Command { name: "ib_send_lat", mode: Mode::Latency, op: Op::Send },
    Command { name: "ib_atomic_lat", mode: Mode::Latency, op: Op::FetchAdd },
];

#[cfg(test)]
pub(super) fn parse(command: &Command, arguments: &[OsString]) -> Result<()> {
    options::Options::read(command, &Args::parse(arguments, flags::TAKEN, flags::REFUSED)?).map(drop)
}

pub(super) fn run(command: &Command, arguments: &[OsString], context: &mut FailureContext) -> Result<()> {
    let args = Args::parse(arguments, flags::TAKEN, flags::REFUSED)?;
    if args.has("help") {
        print(&getopt::help(command.name, flags::TAKEN));
        return Err(Failure::Shown);
    } else if args.has("version") {
        print(&format!("Version: {}\n", wire::Version::OURS));
        super::print_note(concat!("this is rdmakit ", env!("CARGO_PKG_VERSION")));
        return Err(Failure::Shown);
    }
    let options = options::Options::read(command, &args)?;
    let json_file = options.style.json.as_deref().map(|path| ("--out_json_file", path));
    crate::host::output::check(json_file.as_slice(), &[]).map_err(Failure::Usage)?;
    let mut session = session::PerftestSession::open(&options, context)?;
    let table = table::Table::start(&options, &session)?;
    let (op, sweep) = (options.test.op, options.test.size == options::Size::All);
    if op == Op::Send || op.fetches() && command.mode == Mode::Latency || op == Op::Read && sweep {
        context.status = Some(17);
    }
    let outcome = match command.mode {
        Mode::Bandwidth => bandwidth::run(&mut session, &table),
        Mode::Latency => latency::run(&mut session, &table),
    };
    if outcome.is_ok() && command.mode == Mode::Latency {
        context.mention_slow_clock();
    }
    outcome.map_err(|failure| match failure {
        Failure::Fault(_) | Failure::Peer(_) => session.runner.port_fault().map_or(failure, Failure::Fault),
        other => other,
    })?;
    // As in perftest, a server that only repeats its client's figure leaves the verdict to the client.
    let measures = op.is_two_sided() || session.plans[0].initiates(options.role());
    if measures || options.role() == Role::Client { table.check_limits() } else { Ok(()) }
}
