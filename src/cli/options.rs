//! The options that several commands share: the peer, the key and the path. [`TestOptions::run`] turns them
//! into a running job.

use super::Usage;
use super::device_list::{self, DeviceList};
use super::output_options::OutputOptions;
use crate::host::output::FileArgument;
use crate::job::{Findings, Hosts, Job, JobSpec, RailOptions};
use crate::model::gpu::GpuChoice;
use crate::model::{MAX_SIZE, Pair, Target};
use crate::name::Name;
use crate::path::PortFilter;
use crate::peer::key::Key;
use crate::peer::{Auth, DEFAULT_PORT, PeerSpec};
use crate::report::Report;
use crate::units;
use clap::{ArgMatches, Args, value_parser};
use rdmakit_verbs::Mtu;
use std::path::PathBuf;
use std::process::ExitCode;

pub fn message_size(text: &str) -> Result<u32, String> {
    let size = u32::try_from(units::parse_bytes(text)?).ok().filter(|size| (1..=MAX_SIZE).contains(size));
    size.ok_or_else(|| format!("a message is from 1 byte to {}", units::bytes(MAX_SIZE.into())))
}

pub fn positive(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|value: &f64| value.is_finite() && *value > 0.0)
        .ok_or_else(|| "expected a number above 0".into())
}

pub fn mtu(text: &str) -> Result<Mtu, String> {
    Mtu::try_from(u32::try_from(units::parse_bytes(text)?).unwrap_or(0)).map_err(|error| error.to_string())
}

#[derive(Args)]
#[command(next_help_heading = "Path (chosen from the route to the peer unless given)")]
pub struct LocalPort {
    /// This host's RDMA device or its interface, or `soft` for the built-in one
    #[arg(short, long, alias = "ib-dev", value_parser = device_list::one)]
    device: Option<DeviceList>,
    /// The device's port
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u8).range(1..))]
    ib_port: Option<u8>,
    /// The port's GID index
    #[arg(short = 'x', long, value_name = "N")]
    gid_index: Option<u8>,
}

/// Refuses a port in `-d` that is not the one of `-i`, in any command that has both.
pub(super) fn refuse_two_ports(matches: &ArgMatches) -> Result<(), Usage> {
    let named = matches.try_get_one::<DeviceList>("device").ok().flatten().and_then(|list| list.port);
    match named.zip(matches.try_get_one::<u8>("ib_port").ok().flatten()) {
        Some((named, &flag)) if named != flag => Err(Usage(format!("-d names port {named}, and -i {flag}"))),
        _ => Ok(()),
    }
}

impl LocalPort {
    /// The filter has no device if `-d` names [`several`](Self::several).
    pub fn filter(&self) -> PortFilter {
        let list = self.device.as_ref();
        let device = list.filter(|list| list.names.len() == 1).map(|list| list.names[0].clone());
        PortFilter { device, port: self.ib_port.or_else(|| list?.port), gid_index: self.gid_index }
    }

    /// The devices, if `-d` names more than one. It can only where [`device_list::take_several`] allows.
    pub fn several(&self) -> Vec<Name> {
        self.device.clone().map(|list| list.names).filter(|names| names.len() > 1).unwrap_or_default()
    }
}

#[derive(Args)]
pub struct TrafficClass {
    /// The traffic class: four times the DSCP, plus the ECN bits [default: one that both hosts keep
    /// lossless, or else 0]
    #[arg(long, value_name = "N")]
    tclass: Option<u8>,
    /// The traffic class as a DSCP, 0 to 63; 26 gives class 106, which is ECN-capable
    #[arg(long, value_name = "N", conflicts_with = "tclass", value_parser = value_parser!(u8).range(..64))]
    dscp: Option<u8>,
}

impl TrafficClass {
    pub fn given(&self) -> Option<u8> {
        self.tclass.or(self.dscp.map(crate::host::priorities::class_of))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Control connection")]
pub struct Credentials {
    /// A file with the shared key, from `rdmakit key` [default: the key in RDMAKIT_KEY]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Do without a key; both ends must say so
    #[arg(long, conflicts_with = "key_file")]
    open: bool,
}

impl Credentials {
    pub fn auth(&self) -> Result<Auth, Usage> {
        Ok(if self.open {
            Auth::Open
        } else {
            Key::find(self.key_file.as_deref())?.map_or(Auth::Unset, Auth::Key)
        })
    }

    /// The `serve` at `target`. `port` is that of `-p`.
    pub fn server(&self, target: Target, port: Option<u16>) -> Result<PeerSpec, Usage> {
        if target.user.is_some() {
            return Err(Usage(format!("{target} names a user, which only --ssh can use")));
        }
        let port = match (target.port, port) {
            (Some(named), Some(flag)) if named != flag => {
                return Err(Usage(format!("the host names port {named}, and -p names {flag}")));
            }
            (_, Some(0)) => return Err(Usage("a server cannot be at port 0".into())),
            (named, flag) => named.or(flag).unwrap_or(DEFAULT_PORT),
        };
        Ok(PeerSpec::Serve { target, port, auth: self.auth()? })
    }

    /// The key file, as an input that no output may replace.
    pub fn file(&self) -> Option<FileArgument<'_>> {
        Some(("--key-file", self.key_file.as_deref()?))
    }
}

/// The options of every test between two ends.
#[derive(Args)]
pub struct TestOptions {
    /// The other end, as NAME, ADDRESS or NAME:PORT, with USER@ for --ssh [default: both ends run here]
    #[arg(help_heading = None::<&str>)]
    host: Option<Target>,

    /// Start the other end through ssh, so that it needs no server and no open port
    #[arg(long, requires = "host", conflicts_with_all = ["port", "key_file", "open"])]
    #[arg(help_heading = "Control connection")]
    pub ssh: bool,
    /// With --ssh, bring this program along
    #[arg(long, requires = "ssh", help_heading = "Control connection")]
    copy: bool,
    /// The TCP port of `rdmakit serve` [default: 18520]
    #[arg(short, long, help_heading = "Control connection")]
    pub port: Option<u16>,
    #[command(flatten)]
    pub credentials: Credentials,

    #[command(flatten)]
    pub local: LocalPort,
    /// The peer's device, or its interface or address [default: the counterpart of this host's]
    #[arg(long, value_name = "DEVICE", value_parser = device_list::one)]
    remote_device: Option<DeviceList>,
    /// The peer's GID index
    #[arg(long, value_name = "N")]
    remote_gid_index: Option<u8>,
    /// The path MTU: 256, 512, 1024, 2048 or 4096
    #[arg(short, long, value_parser = mtu)]
    mtu: Option<Mtu>,
    #[command(flatten)]
    class: TrafficClass,
    /// The service level
    #[arg(short = 'S', long, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u8).range(..16))]
    sl: u8,
    /// The flow label, by which bonds and switches choose a way [default: random for one queue pair, and 0
    /// for several, which lets the adapter spread them]
    #[arg(long, value_name = "N", alias = "flow_label", value_parser = value_parser!(u32).range(..1 << 20))]
    flow_label: Option<u32>,
    /// Connect through librdmacm, as most applications do; iWARP needs it
    #[arg(short = 'R', long, alias = "rdma_cm")]
    #[arg(conflicts_with_all = ["gid_index", "remote_gid_index", "mtu", "sl", "flow_label"])]
    pub rdma_cm: bool,

    #[command(flatten)]
    pub gpu: super::gpu_options::GpuOptions,
    #[command(flatten)]
    governor: super::governor::Governor,
    #[command(flatten)]
    output: OutputOptions,
}

fn option(flag: &str, value: Option<String>) -> String {
    value.map(|value| format!(" {flag} {value}")).unwrap_or_default()
}

impl TestOptions {
    fn peer(&self) -> Result<PeerSpec, Usage> {
        let Some(target) = self.host.clone() else {
            return self.port.map_or(Ok(PeerSpec::Here), |_| {
                Err(Usage("-p is a server's port, so it needs a HOST".into()))
            });
        };
        if self.ssh {
            return Ok(PeerSpec::Ssh { target, copy: self.copy });
        }
        self.credentials.server(target, self.port)
    }

    /// The arguments that reach the same peer, each after a space.
    fn host_arguments(&self) -> String {
        let target = self.host.as_ref().map(|target| match (target.port, &target.user) {
            (Some(port), Some(user)) => format!(" '{user}@[{}]:{port}'", target.host),
            (Some(port), None) if target.host.contains(':') => format!(" '[{}]:{port}'", target.host),
            (Some(port), None) => format!(" {target}:{port}"),
            (None, _) => format!(" {target}"),
        });
        let switches = [(self.ssh, " --ssh"), (self.copy, " --copy"), (self.credentials.open, " --open")];
        let key_file = self
            .credentials
            .key_file
            .as_ref()
            .map(|file| format!("'{}'", file.display().to_string().replace('\'', r"'\''")));
        [
            target.unwrap_or_default(),
            switches.iter().filter(|(set, _)| *set).map(|(_, word)| *word).collect(),
            option("-p", self.port.map(|port| port.to_string())),
            option("--key-file", key_file),
        ]
        .concat()
    }

    /// The arguments that reach the same peer by the same path, each after a space. The MTU is left out.
    pub fn peer_arguments(&self) -> String {
        let number = |flag, value: Option<u8>| option(flag, value.map(|value| value.to_string()));
        let remote = self.remote_device.as_ref().map(|list| match list.port {
            Some(port) => format!("{}/{port}", list.names[0]),
            None => list.names[0].to_string(),
        });
        [
            self.host_arguments(),
            if self.rdma_cm { " -R" } else { "" }.into(),
            option("-d", self.local.filter().device.as_ref().map(Name::to_string)),
            number("-i", self.local.filter().port),
            number("-x", self.local.gid_index),
            option("--remote-device", remote),
            number("--remote-gid-index", self.remote_gid_index),
            number("--tclass", self.class.given()),
            number("--sl", Some(self.sl).filter(|&level| level != 0)),
            option("--flow-label", self.flow_label.map(|label| label.to_string())),
            GpuChoice::arguments(self.gpu.choices()),
        ]
        .concat()
    }

    pub fn spec(&self) -> Result<JobSpec, Usage> {
        let devices = self.local.several();
        if !devices.is_empty() && self.remote_device.is_some() {
            return Err(Usage("--remote-device goes with one device in -d, and not with several".into()));
        }
        let remote = PortFilter {
            device: self.remote_device.as_ref().map(|list| list.names[0].clone()),
            port: self.remote_device.as_ref().and_then(|list| list.port),
            gid_index: self.remote_gid_index,
        };
        let picks = Pair { local: self.local.filter(), remote };
        Ok(JobSpec {
            peer: self.peer()?,
            picks,
            rails: RailOptions { devices, all: false },
            mtu: self.mtu,
            traffic_class: self.class.given(),
            host_arguments: self.host_arguments(),
            service_level: self.sl,
            flow_label: self.flow_label,
            library: None,
            cm: self.rdma_cm,
            gpus: self.gpu.choices(),
        })
    }

    /// Reaches the peer and chooses one path, lets `measure` fill the report, and gives the verdict.
    pub fn run(
        &self,
        command: &'static str,
        measure: impl FnOnce(&mut Job, &mut Report),
    ) -> Result<ExitCode, Usage> {
        let spec = self.spec()?;
        self.with_report(command, |report| {
            let mut job = Hosts::connect(&spec).and_then(Hosts::one_path);
            on_path(job.as_mut().map_err(std::mem::take), report, measure);
        })
    }

    /// Starts the report, lets `test` fill it, and gives the verdict.
    pub fn with_report(
        &self,
        command: &'static str,
        test: impl FnOnce(&mut Report),
    ) -> Result<ExitCode, Usage> {
        if self.host.is_none() {
            self.output.files.refuse_host_as_file()?;
        }
        let mut report = self.output.report(command, self.credentials.file().as_slice(), None)?;
        let _boost = self.governor.apply()?;
        report.target(self.host.as_ref());
        test(&mut report);
        Ok(report.finish())
    }
}

/// Reports a job's path and lets `measure` test it, or reports why there is no job.
pub fn on_path(
    job: Result<&mut Job, Findings>,
    report: &mut Report,
    measure: impl FnOnce(&mut Job, &mut Report),
) {
    match job {
        Ok(job) => {
            let opened = job.open_gpus();
            report.path(&job.path);
            report.add(job.remarks.clone());
            match opened {
                Ok(()) => measure(job, report),
                Err(findings) => report.add(findings),
            }
            report.add(job.unread_counters.take().filter(|_| report.says_broken()));
        }
        Err(findings) => report.add(findings),
    }
}
