//! `rdmakit watch`: samples the ports until stopped, prints findings as they start and end, and serves
//! metrics.

use super::device_list::{self, DeviceList};
use super::listening::fail;
use super::options::Credentials;
use super::output_options::IgnoreOption;
use super::{Usage, doctor};
use crate::diagnose::kinds::CONTROL_CHANNEL_BLOCKED;
use crate::job::{JobSpec, RailOptions};
use crate::model::{IpAndPort, Pair, Side, Target, hostlist};
use crate::monitor::{Monitor, Peers, http};
use crate::name::Name;
use crate::path::PortFilter;
use crate::peer::listener;
use crate::report::live::{Metrics, Stream};
use crate::report::{self, Report, Style, print_error};
use crate::{host, units};
use clap::{Args, value_parser};
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

/// Each peer costs a connection, a few threads, and queue pairs on every rail.
const MOST_PEERS: usize = 64;

/// Sample the ports until stopped, and report findings when they start and end; it needs no root
#[derive(Args)]
#[command(
    args_override_self = true,
    after_help = "\
Examples:
  rdmakit watch                            a line each second, and findings as they happen
  rdmakit watch --json --count 60          a minute as JSON lines; exits with 1 after any error
  rdmakit watch --quiet --listen :18522    only findings, and /metrics for Prometheus
  rdmakit watch node2 node3 --key-file k   also probe their `rdmakit serve` on every rail"
)]
pub struct Watch {
    /// Also probe these hosts' `rdmakit serve` on every rail, as NAME, NAME:PORT or node[1-4]
    #[arg(value_name = "HOST", conflicts_with = "sysroot")]
    hosts: Vec<String>,
    #[command(flatten)]
    sampling: Sampling,
    /// Stop after this many intervals, with a status that tells whether there was an error
    #[arg(short, long, short_alias = 'n', value_name = "N", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Serve /metrics for Prometheus, to anybody who can reach it; :PORT is every address
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = listen_address)]
    listen: Option<(Option<IpAddr>, u16)>,
    /// Print one JSON document a line for each interval
    #[arg(long, help_heading = "Report")]
    json: bool,
    /// Print only when a finding starts or ends
    #[arg(short, long, help_heading = "Report")]
    quiet: bool,
    /// With --count, fail on warnings
    #[arg(long, requires = "count", help_heading = "Report")]
    strict: bool,
    #[command(flatten)]
    ignore: IgnoreOption,
    /// The TCP port of `rdmakit serve` [default: 18520]
    #[arg(short, long, requires = "hosts", help_heading = "Control connection")]
    port: Option<u16>,
    #[command(flatten)]
    credentials: Credentials,
}

/// The options that `top` shares.
#[derive(Args)]
pub struct Sampling {
    /// Only these devices or interfaces, as A,B or 'mlx5_[0-7]'
    #[arg(short, long, value_parser = device_list::several)]
    device: Option<DeviceList>,
    /// The time between two samples
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = units::parse_duration)]
    interval: Duration,
    /// Read a tree (DIR/sys, DIR/proc), and nothing of this machine
    #[arg(long, value_name = "DIR")]
    pub sysroot: Option<PathBuf>,
}

impl Sampling {
    fn devices(&self) -> Vec<Name> {
        self.device.clone().map(|list| list.names).unwrap_or_default()
    }

    fn port(&self) -> Option<u8> {
        self.device.as_ref()?.port
    }

    pub(super) fn monitor(&self) -> Result<Monitor, Usage> {
        // Every device is read at once, each through a few descriptors.
        host::process::raise_descriptor_limit();
        Ok(Monitor::new(doctor::tree(self.sysroot.as_deref())?, self.devices(), self.port(), self.interval))
    }
}

fn listen_address(text: &str) -> Result<(Option<IpAddr>, u16), &'static str> {
    let parsed = match text.trim().rsplit_once(':') {
        Some(("", port)) => port.parse().ok().map(|port| (None, port)),
        Some(("localhost", port)) => port.parse().ok().map(|port| (Some(Ipv4Addr::LOCALHOST.into()), port)),
        _ => text.parse().ok().and_then(|IpAndPort { ip, port }| Some((Some(ip), port?))),
    };
    parsed
        .ok_or("expected an IP address and a port, such as 127.0.0.1:18522 or [::1]:18522, or :18522 for all")
}

impl Watch {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        let (monitor, peers) = (self.sampling.monitor()?, self.peers()?);
        let socket = match self.listen.map(|(address, port)| (port, listener::bind(address, port))) {
            Some((port, Err(error))) => {
                return self.cannot_listen(format!("cannot listen on TCP port {port}: {error}"));
            }
            bound => bound.and_then(|(_, socket)| socket.ok()),
        };
        Peers::start(peers, self.sampling.interval)
            .and_then(|peers| self.watch(monitor.with_peers(peers), socket))
            .or_else(|error| fail(&format!("cannot start: {error}")))
    }

    /// Each peer's name in reports, and how to probe it.
    fn peers(&self) -> Result<Vec<(Name, JobSpec)>, Usage> {
        let mut targets = Vec::<Target>::new();
        for word in &self.hosts {
            let named =
                word.parse().map(|one| vec![one]).or_else(|_| hostlist::parse(word)).map_err(Usage)?;
            for target in named.into_iter().take(MOST_PEERS + 1) {
                targets.extend((!targets.contains(&target)).then_some(target));
            }
        }
        if targets.len() > MOST_PEERS {
            return Err(Usage(format!(
                "watch probes at most {MOST_PEERS} hosts; give each host a few others, or test all pairs \
                 with `rdmakit mesh`"
            )));
        }
        let (device, devices) = match &self.sampling.devices()[..] {
            [one] => (Some(one.clone()), Vec::new()),
            several => (None, several.to_vec()),
        };
        let peer = |target: Target| {
            let name = target.host.clone() + &target.port.map(|port| format!(":{port}")).unwrap_or_default();
            let local = PortFilter { device: device.clone(), port: self.sampling.port(), gid_index: None };
            let spec = JobSpec {
                peer: self.credentials.server(target, self.port)?,
                picks: Pair { local, remote: PortFilter::default() },
                rails: RailOptions { devices: devices.clone(), all: true },
                mtu: None,
                traffic_class: None,
                library: None,
                host_arguments: String::new(),
                service_level: 0,
                flow_label: None,
                cm: false,
                gpus: Pair::default(),
            };
            Ok((Name::new(&name), spec))
        };
        targets.into_iter().map(peer).collect()
    }

    fn cannot_listen(&self, why: String) -> Result<ExitCode, Usage> {
        if !self.json {
            return fail(&why);
        }
        let mut report = Report::new("watch", Style { json: true, strict: false });
        report.add([CONTROL_CHANNEL_BLOCKED
            .error(Side::Local, why)
            .fix("give --listen another address or port")]);
        Ok(report.finish())
    }

    fn watch(&self, mut monitor: Monitor, socket: Option<TcpListener>) -> std::io::Result<ExitCode> {
        let style = Style { json: self.json, strict: self.strict };
        let mut stream = Stream::start(style, self.quiet, self.ignore.kinds())?;
        let Some(first) = monitor.next() else { return Ok(report::done()) };
        stream.begin(&first);
        let (metrics, is_listening) =
            (Arc::new(Metrics::new(first, self.sampling.interval, self.ignore.kinds())), socket.is_some());
        if let Some(socket) = socket {
            let (address, metrics) = (socket.local_addr()?, Arc::clone(&metrics));
            http::serve(socket, move || metrics.text())?;
            print_error(&format!("listening on {address}\n"));
        }
        for is_last in (1..).map(|number| Some(number) == self.count) {
            let Some(interval) = (if is_last { monitor.last_interval() } else { monitor.next() }) else {
                break;
            };
            // Metrics must stay fresh even if nobody reads the log.
            if is_listening && stream.is_stalled() && !is_last {
                stream.note(&interval);
            } else {
                stream.print(&interval);
            }
            metrics.update(interval);
            if is_last {
                return Ok(stream.finish(true));
            }
        }
        Ok(stream.finish(false))
    }
}
