//! `rdmakit top`: the ports, live, in the terminal.

use super::Usage;
use super::listening::fail;
use super::watch::Sampling;
use crate::diagnose::live::Interval;
use crate::host::live::PortFacts;
use crate::host::port_users::{self, PortUser};
use crate::monitor::Monitor;
use crate::report::live::{self, Changes};
use crate::report::top::{self, PortUsers, Update};
use crate::report::{self, Ignored};
use clap::Args;
use std::io::IsTerminal;
use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::thread::Builder;
use std::time::{Duration, Instant};

/// The kernel queries every queue pair to list them, so that is done no oftener than this, and for no more
/// than a twentieth of the time.
const USERS_EVERY: Duration = Duration::from_secs(2);
const USERS_REST: u32 = 20;

/// Show the ports live: rates, loss, pauses, who uses them, and findings; it needs no root
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit top                    Tab turns the page, the arrows scroll, and q quits
  rdmakit top --interval 250ms")]
pub struct Top {
    #[command(flatten)]
    sampling: Sampling,
    /// Print one interval as a JSON document, with each port's processes, and exit
    #[arg(long)]
    json: bool,
}

impl Top {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        let (monitor, is_live) = (self.sampling.monitor()?, self.sampling.sysroot.is_none());
        if self.json {
            return once(monitor, is_live);
        }
        if !std::io::stdout().is_terminal() || std::env::var_os("TERM").is_some_and(|kind| kind == "dumb") {
            return Err(Usage(
                "top needs a terminal; `rdmakit watch` prints the same as lines, or with --json as JSON"
                    .into(),
            ));
        }
        match show(monitor, is_live) {
            Ok(()) => Ok(ExitCode::SUCCESS),
            Err(error) => fail(&format!("cannot use the terminal: {error}; `rdmakit watch` needs none")),
        }
    }
}

fn users_of(port: &PortFacts, is_live: bool) -> Option<Vec<PortUser>> {
    is_live.then(|| port_users::of(&port.device, port.number)).flatten()
}

fn once(monitor: Monitor, is_live: bool) -> Result<ExitCode, Usage> {
    let Some(interval) = monitor.take(2).last() else { return fail("stopped before the first sample") };
    let users: Vec<_> = interval.ports.iter().map(|port| users_of(&port.facts, is_live)).collect();
    let started: Vec<_> = interval.active.iter().map(|episode| episode.finding.clone()).collect();
    let (gravest, changes) = (started.first().cloned(), Changes { started, ended: Vec::new() });
    report::print(&live::document(&interval, changes, &Ignored::default(), Some(&users)));
    Ok(live::exit_code(gravest.as_ref(), false))
}

/// Sampling and listing the users each have a thread, so that neither holds up the keys or the other.
fn show(monitor: Monitor, is_live: bool) -> std::io::Result<()> {
    let (sender, updates) = mpsc::channel();
    let (offer_ports, ports) = mpsc::sync_channel::<Vec<Arc<PortFacts>>>(1);
    let (for_samples, for_users) = (sender.clone(), sender.clone());
    Builder::new().name("monitor".into()).spawn(move || {
        monitor.for_each(|interval: Interval| {
            let _ = offer_ports.try_send(interval.ports.iter().map(|port| Arc::clone(&port.facts)).collect());
            let _ = for_samples.send(Update::Sample(interval));
        });
    })?;
    Builder::new().name("users".into()).spawn(move || {
        for ports in ports {
            let began = Instant::now();
            let _ = for_users.send(Update::Users(all_users(&ports, is_live)));
            std::thread::sleep(USERS_EVERY.max(USERS_REST * began.elapsed()));
        }
    })?;
    top::run(sender, updates)
}

fn all_users(ports: &[Arc<PortFacts>], is_live: bool) -> PortUsers {
    if !is_live {
        return Err("unknown: a recorded tree has no queue pairs");
    }
    let known: Vec<_> = ports.iter().filter_map(|port| Some((port, users_of(port, true)?))).collect();
    if known.is_empty() && !ports.is_empty() {
        return Err("unknown: the kernel does not list queue pairs");
    }
    Ok(known
        .into_iter()
        .flat_map(|(port, users)| users.into_iter().map(|user| (port.to_string(), user)))
        .collect())
}
