//! Runs one benchmark command on the modelled adapter, on soft or in the lab, and returns its output.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::child::{Child, Ended, free_port};
use crate::lab::Lab;

/// The settings that make UCX fastest over TCP, and keep it on loopback.
const UCX: [(&str, &str); 5] = [
    ("UCX_TLS", "tcp"),
    ("UCX_NET_DEVICES", "lo"),
    ("UCX_TCP_TX_SEG_SIZE", "128k"),
    ("UCX_TCP_RX_SEG_SIZE", "128k"),
    ("UCX_RNDV_THRESH", "inf"),
];
const MODEL_VARIABLES: [&str; 4] = ["MODEL_GBPS", "MODEL_LATENCY_NS", "MODEL_QP_GBPS", "MODEL_DOORBELL_NS"];
pub const LINK_GBPS: f64 = 92.0;
const LINK_LATENCY_NS: u32 = 2000;

/// The program that provides the modelled device `model0` to the command that it runs.
pub enum Nic {
    /// The test adapter's launcher.
    Adapter(PathBuf),
    Wrapper(PathBuf),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Infinite,
    Modelled,
}

/// The programs and the lab that the rows run on. Parts that no selected row needs are `None`.
pub struct Runner {
    pub rdmakit: PathBuf,
    /// A fresh key. `serve --open` waits for data to arrive, and a modelled adapter moves none.
    pub key: String,
    pub nic: Option<Nic>,
    pub udp_limit: Option<PathBuf>,
    pub lab: Option<Lab>,
    pub log: Option<super::logs::Log>,
    /// The bare UDP run's output, cached for the round since two rows take their figures from it.
    pub udp_output: RefCell<Option<String>>,
}

/// Runs a client against a fresh server on loopback. `server` and `client` are their arguments.
fn pair(command: impl Fn() -> Result<Command>, server: &str, client: &str) -> Result<(Child, Ended)> {
    let port = free_port()?;
    let with = |words: &str| {
        let mut command = command()?;
        command.args(words.split_whitespace()).args(["-p", &port.to_string()]);
        anyhow::Ok(command)
    };
    let server = Child::serve(&mut with(server)?, port)?;
    Ok((server, Child::start(with(client)?.arg("127.0.0.1"))?.wait()?))
}

impl Runner {
    pub fn log(&self) -> Result<&super::logs::Log> {
        self.log.as_ref().context("no log was written")
    }

    fn with_server(&self, command: impl Fn() -> Result<Command>, device: &str, words: &str) -> Result<Ended> {
        let keyed = || {
            let mut command = command()?;
            command.env("RDMAKIT_KEY", &self.key);
            Ok(command)
        };
        let server = format!("serve --bind 127.0.0.1 -d {device}");
        Ok(pair(keyed, &server, &format!("{words} --json -d {device}"))?.1)
    }

    pub fn on_model(&self, link: Link, program: impl AsRef<OsStr>) -> Result<Command> {
        let nic = self.nic.as_ref().context("no modelled adapter")?;
        let (Nic::Adapter(path) | Nic::Wrapper(path)) = nic;
        let mut command = Command::new(path);
        for variable in MODEL_VARIABLES {
            command.env_remove(variable);
        }
        match (nic, link) {
            (Nic::Adapter(_), Link::Infinite) => command.args(["no-data", "--"]),
            (Nic::Adapter(_), Link::Modelled) => command.args([
                "no-data",
                &format!("gbps={LINK_GBPS}"),
                &format!("latency-ns={LINK_LATENCY_NS}"),
                "--",
            ]),
            (Nic::Wrapper(_), Link::Infinite) => &mut command,
            (Nic::Wrapper(_), Link::Modelled) => command
                .env("MODEL_GBPS", LINK_GBPS.to_string())
                .env("MODEL_LATENCY_NS", LINK_LATENCY_NS.to_string()),
        }
        .arg(program);
        Ok(command)
    }

    pub fn model(&self, link: Link, words: &str) -> Result<Ended> {
        self.with_server(|| self.on_model(link, &self.rdmakit), "model0", words)
    }

    /// Runs rdmakit between two hosts of the test adapter with so many rails. Their links move real data, and
    /// are slow enough for two cores to fill eight.
    pub fn on_rails(&self, rails: usize, words: &str) -> Result<Ended> {
        let Some(Nic::Adapter(launcher)) = &self.nic else { anyhow::bail!("rails need the test adapter") };
        let hosts = std::cell::Cell::new(0);
        let command = || {
            hosts.set(hosts.get() + 1);
            let settings =
                format!("rails={rails} reports=833 host={} fabric=bench-{}", hosts.get(), std::process::id());
            let mut command = Command::new(launcher);
            command.arg("connectx-roce").args(settings.split(' ')).arg("--").arg(&self.rdmakit);
            command.env("RDMAKIT_KEY", &self.key);
            Ok(command)
        };
        Ok(pair(command, "serve --bind 127.0.0.1", &format!("{words} --json"))?.1)
    }

    pub fn model_perftest(&self, link: Link, words: &str) -> Result<Ended> {
        let words = format!("-d model0 -F {words}");
        let (server, ended) = pair(|| self.on_model(link, "ib_write_bw"), &words, &words)?;
        server.wait().map(|_| ended)
    }

    pub fn soft(&self, words: &str) -> Result<String> {
        Ok(self.with_server(|| Ok(Command::new(&self.rdmakit)), "soft", &format!("{words} -m 4096"))?.stdout)
    }

    /// The peak resident MiB of one rdmakit process that runs both ends. A child's peak starts from its
    /// parent's size, so the parent is `time`, which is small.
    pub fn memory(&self, words: &str) -> Result<f64> {
        let mut command = Command::new("time");
        command.args(["-f", "%M"]).arg(&self.rdmakit).args(words.split_whitespace()).args(["-d", "soft"]);
        let stderr = Child::start(&mut command)?.wait()?.stderr;
        let kib = stderr.lines().last().and_then(|line| line.parse::<f64>().ok());
        Ok(kib.with_context(|| format!("no size in {stderr:?}"))? / 1024.0)
    }

    pub fn ucx(&self, words: &str) -> Result<String> {
        let command = || {
            let mut command = Command::new("ucx_perftest");
            command.envs(UCX);
            Ok(command)
        };
        let (server, ended) = pair(command, "", &format!("{words} -f -v"))?;
        server.wait().map(|_| ended.stdout)
    }

    pub fn udp(&self) -> Result<String> {
        if let Some(output) = self.udp_output.borrow().clone() {
            return Ok(output);
        }
        let mut command = Command::new(self.udp_limit.clone().map_or_else(std::env::current_exe, Ok)?);
        command.args(self.udp_limit.is_none().then_some("udp-limit"));
        let output = Child::start(&mut command)?.wait()?.stdout;
        self.udp_output.replace(Some(output.clone()));
        Ok(output)
    }

    /// Runs rdmakit on guest `a`, against the `serve` that is already running on guest `b`.
    pub fn kernel(&self, words: &str) -> Result<String> {
        let lab = self.lab.as_ref().context("no lab")?;
        Ok(lab.a.run(format!("rdmakit {words} --open --json -d rxe0 {}", lab.b.address))?.ok()?.stdout)
    }

    pub fn kernel_perftest(&self, words: &str) -> Result<String> {
        let (lab, command) = (self.lab.as_ref().context("no lab")?, format!("{words} -d rxe0 -x 1 -F"));
        let server = lab.b.serve(&command, 18515)?;
        let client = lab.a.run(format!("{command} {}", lab.b.address))?.ok()?;
        server.wait()?.ok().map(|_| client.stdout)
    }
}
