//! Runs one benchmark command on the modelled adapter, on soft or in the lab, and returns its output.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::child::{Child, Ended, free_port};
use super::connectx::Reads;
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
    /// The test adapter's launcher.
    pub test_adapter: Option<PathBuf>,
    pub connectx: Option<super::connectx::Connectx>,
    pub large_host: Option<super::large_host::LargeHost>,
    pub udp_limit: Option<PathBuf>,
    pub lab: Option<Lab>,
    pub log: Option<super::logs::Log>,
    /// The bare UDP run's output, cached for the round since two rows take their figures from it.
    pub udp_output: RefCell<Option<String>>,
}

/// Runs a client against a fresh server on loopback. `server` and `client` are their arguments, and `command`
/// is given the number of their host, 1 and 2.
fn pair(command: impl Fn(u8) -> Result<Command>, server: &str, client: &str) -> Result<(Child, Ended)> {
    let port = free_port()?;
    let with = |host, words: &str| {
        let mut command = command(host)?;
        command.args(words.split_whitespace()).args(["-p", &port.to_string()]);
        anyhow::Ok(command)
    };
    let server = Child::serve(&mut with(1, server)?, port)?;
    Ok((server, Child::start(with(2, client)?.arg("127.0.0.1"))?.wait()?))
}

impl Runner {
    pub fn log(&self) -> Result<&super::logs::Log> {
        self.log.as_ref().context("no log was written")
    }

    fn with_server(
        &self,
        command: impl Fn(u8) -> Result<Command>,
        device: &str,
        words: &str,
    ) -> Result<Ended> {
        let keyed = |host| {
            let mut command = command(host)?;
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
        self.with_server(|_| self.on_model(link, &self.rdmakit), "model0", words)
    }

    fn on_connectx(&self, host: u8, reads: Reads, program: impl AsRef<OsStr>) -> Result<Command> {
        Ok(self.connectx.as_ref().context("no simulated ConnectX")?.command(host, reads, program))
    }

    pub fn mlx5(&self, reads: Reads, words: &str) -> Result<String> {
        Ok(self.with_server(|host| self.on_connectx(host, reads, &self.rdmakit), "mlx5_0", words)?.stdout)
    }

    pub fn mlx5_perftest(&self, reads: Reads, program: &str, words: &str) -> Result<String> {
        let words = format!("-x 3 -F {words}");
        let (server, ended) = pair(|host| self.on_connectx(host, reads, program), &words, &words)?;
        server.wait().map(|_| ended.stdout)
    }

    /// `program` on a host of the test adapter with so many rails. Their links move real data, and are slow
    /// enough for two cores to fill eight.
    fn on_test_adapter(&self, host: u8, rails: usize, program: impl AsRef<OsStr>) -> Result<Command> {
        let settings = format!("rails={rails} reports=833 host={host} fabric=bench-{}", std::process::id());
        let mut command = Command::new(self.test_adapter.as_ref().context("no test adapter")?);
        command.arg("connectx-roce").args(settings.split(' ')).arg("--").arg(program);
        command.env("RDMAKIT_KEY", &self.key);
        Ok(command)
    }

    pub fn on_rails(&self, rails: usize, words: &str) -> Result<Ended> {
        let command = |host| self.on_test_adapter(host, rails, &self.rdmakit);
        Ok(pair(command, "serve --bind 127.0.0.1", &format!("{words} --json"))?.1)
    }

    /// Runs a stock `program` on both hosts of [`Runner::on_rails`], and gives the client's time in seconds.
    pub fn stock_on_rails(&self, rails: usize, program: &str, words: &str) -> Result<f64> {
        let (server, ended) = pair(|host| self.on_test_adapter(host, rails, program), words, words)?;
        server.wait().map(|_| ended.elapsed.as_secs_f64())
    }

    pub fn large_host(&self) -> Result<&super::large_host::LargeHost> {
        self.large_host.as_ref().context("no tree was built")
    }

    pub fn model_perftest(&self, link: Link, words: &str) -> Result<Ended> {
        let words = format!("-d model0 -F {words}");
        let (server, ended) = pair(|_| self.on_model(link, "ib_write_bw"), &words, &words)?;
        server.wait().map(|_| ended)
    }

    pub fn soft(&self, words: &str) -> Result<String> {
        Ok(self.with_server(|_| Ok(Command::new(&self.rdmakit)), "soft", &format!("{words} -m 4096"))?.stdout)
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
        let command = |_| {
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
