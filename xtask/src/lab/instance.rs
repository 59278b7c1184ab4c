//! Boots a lab and takes it down.

use std::env;
use std::fs::{self, File};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use super::config::{Config, Role};
use super::daemon::Daemon;
use super::{image, network};
use crate::wait::{self, Timeout};

const BOOT: Timeout = Timeout::new(Duration::from_secs(120));
/// On a busy machine, an emulated processor now and then starts without its timer, and the guest hangs.
const BOOT_ATTEMPTS: u32 = 3;

pub fn is_up(config: &Config) -> bool {
    network::exists(&config.name)
        && Role::value_variants().iter().all(|&role| Daemon::of(config, role).is_running())
}

/// An exclusive lock on a lab. Dropping it takes the lab down, if it was booted through this lock.
pub struct Instance {
    config: Config,
    booted_here: bool,
    _lock: File,
}

impl Instance {
    pub fn claim(config: Config) -> Result<Self> {
        let name = &config.name;
        let lock = File::create(&config.lock)?;
        lock.try_lock().with_context(|| format!("lab {name} is in use; wait, or choose another --name"))?;
        ensure!(
            config.state.exists() || !network::exists(name),
            "network namespace {name} exists, but {} does not, so it is not this lab's; \
             choose another --name",
            config.state.display()
        );
        Ok(Self { config, booted_here: false, _lock: lock })
    }

    pub fn boot(&mut self) -> Result<()> {
        for _ in 1..BOOT_ATTEMPTS {
            match self.boot_once() {
                Err(error) if !wait::interrupted() => {
                    let reason = error.to_string();
                    eprintln!("booting again, since {}", reason.lines().next().unwrap_or_default());
                }
                outcome => return outcome,
            }
        }
        self.boot_once()
    }

    fn boot_once(&mut self) -> Result<()> {
        // A run that was killed outright leaves parts of its lab behind.
        self.down()?;
        self.booted_here = true;
        let config = &self.config;
        fs::create_dir_all(config.host_bin())?;
        image::build_initramfs(config)?;
        network::create(&config.name)?;
        for guest in Role::GUESTS {
            Daemon::of(config, guest).start(image::qemu(config, guest)?)?;
        }
        Daemon::of(config, Role::Host).start(self.host_agent()?)?;
        Role::value_variants().iter().try_for_each(|&role| self.wait_for(role))
    }

    pub fn keep(mut self) {
        self.booted_here = false;
    }

    pub fn down(&self) -> Result<()> {
        let config = &self.config;
        if !config.state.exists() {
            return Ok(());
        }
        let stopped: Vec<_> =
            Role::value_variants().iter().map(|&role| Daemon::of(config, role).stop()).collect();
        network::remove(&config.name)?;
        stopped.into_iter().collect::<Result<()>>()?;
        Ok(fs::remove_dir_all(&config.state)?)
    }

    fn host_agent(&self) -> Result<Command> {
        let mut agent = network::command(&self.config.name, env::current_exe()?);
        agent.args(["lab", "agent", &Role::Host.agent().to_string()]);
        // A variable such as RDMAKIT_KEY in the caller's shell must not change a scenario.
        agent.env_clear().env("LANG", "C.UTF-8").env("HOME", &self.config.state);
        agent.env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", self.config.host_bin().display()));
        Ok(agent)
    }

    /// Waits for a node to boot. A guest starts its agent last, so one that answers is ready.
    fn wait_for(&self, role: Role) -> Result<()> {
        let daemon = Daemon::of(&self.config, role);
        BOOT.poll(|| {
            ensure!(daemon.is_running(), "it stopped");
            Ok(network::connect(&self.config.name, role.agent()).ok().map(drop))
        })
        .map_err(|error| anyhow::anyhow!("{role} did not come up: {error}\n{}", daemon.log_tail()))
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if self.booted_here
            && let Err(error) = self.down()
        {
            eprintln!("error: taking lab {} down: {error:#}", self.config.name);
        }
    }
}
