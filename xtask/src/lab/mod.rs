//! `cargo xtask lab`: runs test scenarios on two virtual machines with kernel Soft-RoCE. See docs/lab.md.

mod agent;
mod config;
mod daemon;
pub mod debian;
mod image;
mod instance;
mod job;
mod network;
mod node;
mod scenarios;
mod ssh;
mod wire;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Subcommand, ValueEnum};

pub use self::config::{Config, Role};
pub use self::instance::Instance;
use self::node::Node;
pub use self::node::{Lab, nft_rule, quote};
use crate::cargo;

#[derive(clap::Args)]
pub struct Args {
    /// The lab and its network namespace; labs with different names run side by side
    #[arg(long, global = true, default_value = "rdmakit-lab")]
    name: String,
    #[command(flatten)]
    software: Software,
    /// Also run the scenarios that are too slow for every change
    #[arg(long)]
    full: bool,
    /// Run only the scenarios whose names contain one of these
    filter: Vec<String>,
    #[command(subcommand)]
    action: Option<Action>,
}

/// What the guests run.
#[derive(clap::Args)]
struct Software {
    /// Boot the guests into Debian 13, with its kernel and its stock tools, rather than this machine's
    /// system
    #[arg(long, global = true)]
    debian_13: bool,
    /// Use this rdmakit rather than building one
    #[arg(long, global = true, value_name = "FILE")]
    program: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Action {
    /// Boot the lab unless it is up, give it a fresh rdmakit, and leave it running
    Up,
    /// Stop the guests and remove their network
    Down,
    /// Run a shell command in a lab that is up, and exit with its status
    Exec {
        /// Kill the command after this long
        #[arg(long, value_name = "SECONDS", default_value_t = 600)]
        timeout: u64,
        node: Role,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Install the Debian packages that the lab needs
    Install,
    #[command(hide = true)]
    Agent { address: SocketAddr },
}

pub fn main(args: Args) -> Result<ExitCode> {
    let Some(action) = args.action else { return run_scenarios(&args) };
    ensure!(args.filter.is_empty(), "a filter does not go with a subcommand");
    match action {
        Action::Up => args.software.start(&args.name)?.0.keep(),
        Action::Down => Instance::claim(Config::new(&args.name)?)?.down()?,
        Action::Exec { timeout, node, command } => {
            let config = Config::new(&args.name)?;
            ensure!(instance::is_up(&config), "lab {} is not up; run `cargo xtask lab up`", config.name);
            let node = Node::new(&config, node).within(Duration::from_secs(timeout));
            return Ok(node.spawn(command.join(" "))?.relay()?.into());
        }
        Action::Install => debian::install(config::Arch::native()?)?,
        Action::Agent { address } => agent::serve(address)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn run_scenarios(args: &Args) -> Result<ExitCode> {
    let selected = scenarios::select(&args.filter, args.full)?;
    let (_instance, lab) = args.software.start(&args.name)?;
    Ok(if scenarios::run(&lab, &selected) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Software {
    fn start(&self, name: &str) -> Result<(Instance, Lab)> {
        start(Config::new(name)?, self.debian_13, || {
            self.program.clone().map_or_else(cargo::build_rdmakit, Ok)
        })
    }
}

/// Boots the lab unless it is up, and installs the program that `rdmakit` gives.
pub fn start(
    config: Config,
    debian_13: bool,
    rdmakit: impl FnOnce() -> Result<PathBuf>,
) -> Result<(Instance, Lab)> {
    let config = if debian_13 { config.on(debian::TRIXIE) } else { config };
    let name = &config.name;
    let lab = Lab::new(&config);
    let mut instance = Instance::claim(config.clone())?;
    let rdmakit = rdmakit()?;
    if instance::is_up(&config) {
        let is_trixie = lab.a.run(format!("grep -q {} /etc/os-release", debian::TRIXIE))?.status == 0;
        ensure!(is_trixie || !debian_13, "lab {name} is up with another system; take it down first");
        eprintln!("lab {name} is already up, and will stay up");
    } else {
        debian::install(config.arch)?;
        if debian_13 {
            debian::bootstrap(debian::TRIXIE, &config.root)?;
        }
        debian::fetch_kernel(config.arch, &config.root, &config.kernel)?;
        let began = Instant::now();
        instance.boot()?;
        eprintln!("lab {name} booted in {:.1} s", began.elapsed().as_secs_f64());
    }
    for role in Role::value_variants() {
        Node::new(&config, *role).install(&rdmakit, "rdmakit")?;
    }
    Ok((instance, lab))
}
