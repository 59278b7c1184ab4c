//! `rdmakit mesh`: the arguments, and whether this process is the coordinator or one host's agent.

use super::Usage;
use super::options::{Credentials, LocalPort, message_size, mtu, positive};
use super::output_options::OutputOptions;
use crate::fleet::launcher::{self, RankInfo};
use crate::fleet::startup::{self, Rendezvous};
use crate::fleet::{self, Launch, Load, MeshPlan, Progress, RailFilter, agent};
use crate::host::input::{self, Input};
use crate::host::inventory::Inventory;
use crate::job::FlowRange;
use crate::job::selection::select_here;
use crate::model::journal::Entry;
use crate::model::{Finding, IpAndPort, Outcome, Target, hostlist};
use crate::name::Name;
use crate::peer::{self, AgentConnection, Auth};
use crate::report::{Report, StatusLine, escape, print_error};
use crate::units;
use clap::{ArgGroup, Args, value_parser};
use rdmakit_verbs::Mtu;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

/// Test every pair of a fleet, under Slurm, MPI or ssh, and name the culprits
#[derive(Args)]
#[command(mut_arg("device", super::device_list::take_several))]
#[command(group(ArgGroup::new("list").conflicts_with_all(["coordinator", "bind"])), after_help = "\
Examples:
  rdmakit mesh --hosts 'node[01-64]' --ssh --copy    nothing to install or start on the hosts
  rdmakit mesh --hostfile rack7 --ssh --quick --html rack7.html
  rdmakit mesh --hosts 'node[01-64]' --key-file key  where each host runs `rdmakit serve`
  rdmakit mesh --key-file rdmakit.key                after `srun -N 64` or `mpirun`")]
pub struct Mesh {
    /// The hosts, such as 'node[01-64],login1'; without --ssh, each runs `rdmakit serve`
    #[arg(long, value_name = "LIST", group = "list", help_heading = "Hosts")]
    hosts: Option<String>,
    /// The same as --hosts
    #[arg(value_name = "LIST", group = "list", help_heading = "Hosts")]
    listed: Vec<String>,
    /// A file of such lists
    #[arg(long, value_name = "FILE", group = "list", help_heading = "Hosts")]
    hostfile: Option<PathBuf>,
    /// Start each host's part through ssh, which needs no key and no open port
    #[arg(long, requires = "list", conflicts_with_all = ["port", "key_file", "open"])]
    #[arg(help_heading = "Hosts")]
    ssh: bool,
    /// With --ssh, bring this program along
    #[arg(long, requires = "ssh", help_heading = "Hosts")]
    copy: bool,

    /// Where rank 0 is [default: as the launcher says]
    #[arg(long, value_name = "ADDRESS[:PORT]", help_heading = "Control connection")]
    coordinator: Option<Target>,
    /// The TCP port of rank 0 [default: MASTER_PORT, or 18521], or of the servers [default: 18520]
    #[arg(short, long, value_parser = value_parser!(u16).range(1..), help_heading = "Control connection")]
    port: Option<u16>,
    /// The address that rank 0 listens on [default: all]
    #[arg(long, value_name = "ADDRESS", help_heading = "Control connection")]
    bind: Option<IpAndPort>,
    /// How long a host has to join
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = units::parse_duration)]
    #[arg(help_heading = "Control connection")]
    timeout: Duration,
    #[command(flatten)]
    credentials: Credentials,

    /// Four rounds, and more only for hosts in doubt; this can miss a single bad pair
    #[arg(long, help_heading = "Test")]
    quick: bool,
    /// After a quick test, have all other hosts send to this one at once
    #[arg(long, value_name = "HOST", help_heading = "Test")]
    many_to_one: Option<String>,
    /// The message size
    #[arg(short, long, value_name = "BYTES", default_value = "64K", value_parser = message_size)]
    #[arg(help_heading = "Test")]
    size: u32,
    /// How long to measure each direction of a pair
    #[arg(short = 'D', long, value_name = "TIME", default_value = "250ms")]
    #[arg(value_parser = units::parse_duration, help_heading = "Test")]
    duration: Duration,
    /// Run at most this many pairs at once [default: a whole round]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..), help_heading = "Test")]
    parallel: Option<u16>,
    /// Test at most this many suspect pairs alone, on each rail
    #[arg(long, value_name = "N", default_value_t = 200, help_heading = "Test")]
    retests: u16,
    /// Also fail a pair below this many Gb/s
    #[arg(long, value_name = "GBPS", value_parser = positive, help_heading = "Test")]
    min_gbps: Option<f64>,

    #[command(flatten)]
    local: LocalPort,
    /// Test the ports with an address in this network, such as 10.1.0.0/16; once for each rail [default:
    /// every rail, by device name]
    #[arg(long, value_name = "SUBNET", value_parser = subnet, conflicts_with = "gid_index")]
    rail: Vec<(IpAddr, u8)>,
    /// The path MTU: 256, 512, 1024, 2048 or 4096
    #[arg(short, long, value_parser = mtu)]
    mtu: Option<Mtu>,
    #[command(flatten)]
    class: super::options::TrafficClass,
    /// The service level
    #[arg(short = 'S', long, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u8).range(..16))]
    sl: u8,
    #[command(flatten)]
    job: super::as_library::AsLibrary,

    #[command(flatten)]
    gpu: super::gpu_options::GpuOptions,
    #[command(flatten)]
    output: OutputOptions,
    /// Be one host of a fleet on standard input and output, as --ssh does
    #[arg(long, hide = true, exclusive = true)]
    stdio: bool,
}

fn subnet(text: &str) -> Result<(IpAddr, u8), String> {
    let parsed =
        text.split_once('/').and_then(|(address, len)| address.parse::<IpAddr>().ok().zip(len.parse().ok()));
    parsed
        .filter(|(address, len)| *len <= if address.is_ipv4() { 32 } else { 128 })
        .ok_or_else(|| "expected a network such as 10.1.0.0/16".into())
}

/// Only rank 0 prints a report, so that the launcher's output is one document.
fn member_ends(who: &str, outcome: Result<(), String>) -> ExitCode {
    let Err(why) = outcome else { return ExitCode::SUCCESS };
    print_error(&format!("error: {who}: {}\n", escape(&why)));
    ExitCode::from(Outcome::Untested as u8)
}

impl Mesh {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        if self.stdio {
            let served =
                AgentConnection::stdio().and_then(|connection| Ok(agent::serve(&connection, None, None)?));
            return Ok(member_ends("mesh", served.map_err(|error| error.to_string())));
        }
        let launch = match self.targets()? {
            Some(targets) if self.ssh => Launch::Ssh { targets, copy: self.copy, timeout: self.timeout },
            Some(targets) => self.servers(targets)?,
            None => {
                let (rank_info, rendezvous) = self.rendezvous()?;
                if rank_info.rank > 0 {
                    let told =
                        |why: Finding| [vec![why.summary], why.evidence, vec![why.fix]].concat().join("; ");
                    return Ok(member_ends(
                        &format!("rank {}", rank_info.rank),
                        startup::follow(&rank_info, &rendezvous).map_err(told),
                    ));
                }
                Launch::Ranks(rank_info, rendezvous)
            }
        };
        Ok(self.coordinate(self.report()?, launch))
    }

    fn report(&self) -> Result<Report, Usage> {
        let hostfile = self.hostfile.as_deref().map(|file| ("--hostfile", file));
        self.output.report("mesh", &Vec::from_iter(hostfile.into_iter().chain(self.credentials.file())), None)
    }

    fn targets(&self) -> Result<Option<Vec<Target>>, Usage> {
        let listed = (!self.listed.is_empty()).then(|| self.listed.join(","));
        let targets = match (self.hosts.as_ref().or(listed.as_ref()), &self.hostfile) {
            (Some(list), _) => hostlist::parse(list).map_err(|why| Usage(format!("--hosts: {why}")))?,
            (_, Some(file)) => read_hostfile(file).map_err(Usage)?,
            _ => return Ok(None),
        };
        if let [only] = &targets[..] {
            return Err(Usage(format!(
                "a fleet has two hosts or more; for one, use `rdmakit check {only} --ssh`"
            )));
        }
        Ok(Some(targets))
    }

    fn servers(&self, targets: Vec<Target>) -> Result<Launch, Usage> {
        if let Some(target) = targets.iter().find(|target| target.user.is_some()) {
            return Err(Usage(format!("{target} names a user, which only --ssh can use")));
        }
        let Auth::Key(key) = self.credentials.auth()? else {
            return Err(Usage(
                "add --ssh; or, if each host runs `rdmakit serve` with a key, give that in RDMAKIT_KEY or \
                 with --key-file"
                    .into(),
            ));
        };
        let port = self.port.unwrap_or(peer::DEFAULT_PORT);
        Ok(Launch::Servers { targets, port, key, timeout: self.timeout })
    }

    fn rendezvous(&self) -> Result<(RankInfo, Rendezvous), Usage> {
        let rank_info = launcher::rank_info(|name| std::env::var(name).ok()).map_err(Usage)?;
        let rank_info = rank_info
            .ok_or_else(|| Usage("start it under srun or mpirun, or give --hosts LIST --ssh".into()))?;
        if rank_info.size < 2 {
            return Err(Usage(
                "the launcher started one rank, and a fleet has two or more; try `srun -N COUNT`".into(),
            ));
        }
        let Some(Target { host, port, .. }) = self.coordinator.clone().or(rank_info.coordinator.clone())
        else {
            return Err(Usage(
                "this launcher does not say where rank 0 is; name its host with --coordinator".into(),
            ));
        };
        let auth = self.credentials.auth()?;
        if matches!(auth, Auth::Unset) {
            return Err(Usage(
                "the ranks need a key: `export RDMAKIT_KEY=$(rdmakit key)` before the launcher, with `-x \
                 RDMAKIT_KEY` for mpirun; or give --key-file"
                    .into(),
            ));
        }
        let (bind, given) = IpAndPort::with_port(self.bind, self.port).map_err(Usage)?;
        if given == Some(0) {
            return Err(Usage("the ranks cannot meet at port 0".into()));
        }
        // Ranks that meet on loopback need no port that others can see.
        let bind = bind.or(host.parse().ok().filter(IpAddr::is_loopback));
        let port = given.or(port).unwrap_or(startup::DEFAULT_PORT);
        Ok((rank_info, Rendezvous { host, port, bind, auth, timeout: self.timeout }))
    }

    fn coordinate(&self, mut report: Report, launch: Launch) -> ExitCode {
        let mut job = self.job.environment();
        if let Some(job) = &job {
            report.selection_in_brief(&select_here(job, &Inventory::system()), None);
        }
        // A launcher has given each rank its own environment.
        job.iter_mut().filter(|_| matches!(launch, Launch::Ranks(..))).for_each(|job| job.variables.clear());
        let plan = MeshPlan {
            job,
            rails: RailFilter {
                pick: self.local.filter(),
                devices: self.local.several(),
                subnets: self.rail.clone(),
            },
            load: Load {
                gpus: self.gpu.choices().each().map(|(_, choice)| *choice),
                events: false,
                size: self.size,
                time: self.duration,
                mtu: self.mtu,
                traffic_class: self.class.given(),
                flows: FlowRange::random(FlowRange::USUAL_COUNT),
                service_level: self.sl,
                library: self.job.library,
                min_gbps: self.min_gbps.map(|minimum| minimum as f32),
            },
            quick: self.quick,
            many_to_one: self.many_to_one.as_deref().map(Name::new),
            parallel: self.parallel.map(Into::into),
            retests: self.retests.into(),
        };
        let (fleet, findings) =
            fleet::run(launch, &plan, &Shown { report: &report, line: StatusLine::default() });
        report.fleet(fleet);
        report.add(findings);
        report.finish()
    }
}

/// Puts a run's progress on standard error, and its journal into the report.
struct Shown<'a> {
    report: &'a Report,
    line: StatusLine,
}

impl Progress for Shown<'_> {
    fn announce(&self, text: &str) {
        self.line.announce(text);
    }

    fn step(&self, text: &str) {
        self.line.show(text);
    }

    fn tick(&self) {
        self.line.repeat();
    }

    fn keeps_journal(&self) -> bool {
        self.report.keeps_journal()
    }

    fn record(&self, entries: &mut dyn Iterator<Item = Entry>) {
        self.line.erase();
        self.report.record(entries);
    }
}

/// The error names the file, and the line if one is to blame.
fn read_hostfile(path: &std::path::Path) -> Result<Vec<Target>, String> {
    // Some schedulers list a host once for each of its cores.
    const LONGEST_FILE: u64 = 16 << 20;
    let text = Input::open(path).and_then(|file| input::text(file, LONGEST_FILE));
    let hosts = text.map_err(|error| error.to_string()).and_then(|text| hostlist::parse(&text));
    hosts.map_err(|why| format!("{}: {why}", path.display()))
}
