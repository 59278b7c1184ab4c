//! The scenarios' handle on the lab's two guests and its host: running commands and planting faults.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};

use super::config::{Config, Net, Role};
use super::job::{Background, Output};
use super::network;
use crate::cargo;
use crate::wait::Timeout;

const DEFAULT_DEADLINE: Duration = Duration::from_secs(60);

pub struct Lab {
    pub a: Node,
    pub b: Node,
    pub host: Node,
}

impl Lab {
    pub(super) fn new(config: &Config) -> Self {
        let [a, b, host] = [Role::A, Role::B, Role::Host].map(|role| Node::new(config, role));
        Self { a, b, host }
    }

    /// The errors of faults that could not be undone. [`Fault`]'s destructor cannot return them.
    pub(super) fn stuck_faults(&self) -> Vec<String> {
        [&self.a, &self.b, &self.host].map(|node| node.stuck_faults.lock().unwrap().clone()).concat()
    }
}

/// A guest, or the lab's host. Commands are bash, and run as root in the workspace with no input.
#[derive(Clone)]
pub struct Node {
    /// The node's address on the network under test.
    pub address: Ipv4Addr,
    pub(super) role: Role,
    config: Config,
    limit: Timeout,
    stuck_faults: Arc<Mutex<Vec<String>>>,
}

impl Node {
    pub(super) fn new(config: &Config, role: Role) -> Self {
        Self {
            address: role.address(Net::Rdma),
            role,
            config: config.clone(),
            limit: Timeout::new(DEFAULT_DEADLINE),
            stuck_faults: Arc::default(),
        }
    }

    /// The same node with another deadline for each wait.
    pub fn within(&self, deadline: Duration) -> Self {
        Self { limit: Timeout::new(deadline), ..self.clone() }
    }

    /// Runs a command to its end. Any status is `Ok`; missing the deadline kills it and is an error.
    pub fn run(&self, command: impl AsRef<str>) -> Result<Output> {
        self.spawn(command)?.wait()
    }

    pub fn spawn(&self, command: impl AsRef<str>) -> Result<Background> {
        let command = command.as_ref();
        let label = format!("`{command}` on {}", self.role);
        let agent = network::connect(&self.config.name, self.role.agent())
            .with_context(|| format!("reaching the agent for {label}"))?;
        Background::start(agent, label, command, self.limit)
    }

    /// Starts a server and waits until it listens on a TCP port.
    pub fn serve(&self, command: impl AsRef<str>, port: u16) -> Result<Background> {
        let mut server = self.spawn(command)?;
        server.wait_for_probe(&format!("listen on port {port}"), self.spawn(port_probe(port))?)?;
        Ok(server)
    }

    /// Runs `inject` now, and `undo` when the guard is dropped.
    pub fn plant(&self, inject: impl AsRef<str>, undo: impl AsRef<str>) -> Result<Fault> {
        let node = Self { limit: Timeout::uninterruptible(DEFAULT_DEADLINE), ..self.clone() };
        let undo = undo.as_ref().to_owned();
        if let Err(error) = self.run(inject).and_then(Output::ok) {
            // Part of the fault may be in place; if none is, undoing fails harmlessly.
            let _ = node.run(undo);
            return Err(error);
        }
        Ok(Fault { node, undo })
    }

    /// Adds an nftables rule for incoming packets, such as `udp dport 4791 drop`, until the guard is dropped.
    pub fn filter_input(&self, rule: &str) -> Result<Fault> {
        self.plant(nft_rule("input", rule), "nft delete table inet fault")
    }

    /// Builds `cargo test --test TEST` on this machine and runs it on the node.
    pub fn cargo_test(&self, test: &str, env: &[(&str, &str)], args: &[&str]) -> Result<Output> {
        let name = format!("test-{test}");
        self.install(&cargo::build_test(test)?, &name)?;
        let env = env.iter().map(|(key, value)| format!("{key}={}", quote(value)));
        let words: Vec<_> = env.chain([name]).chain(args.iter().map(|arg| quote(arg))).collect();
        self.run(words.join(" "))
    }

    /// Puts a copy of a program of this machine on the node's PATH.
    pub fn install(&self, program: &Path, name: &str) -> Result<()> {
        let program = fs::canonicalize(program).with_context(|| format!("finding {}", program.display()))?;
        let (from, to) = match self.role {
            Role::Host => (program.display().to_string(), self.config.host_bin().join(name)),
            // A guest caches its root filesystem, but not /host.
            _ => (format!("/host{}", program.display()), Path::new("/usr/local/bin").join(name)),
        };
        self.run(format!("install -D {} {}", quote(&from), quote(&to.to_string_lossy())))?.ok().map(drop)
    }
}

/// A command that ends once `port` listens. It does not connect, since perftest accepts only once.
fn port_probe(port: u16) -> String {
    format!("until [[ $(ss -Hltn sport = :{port}) ]]; do sleep 0.1; done")
}

/// A command that adds `rule` at the nftables `hook`, in a table named `fault`.
pub fn nft_rule(hook: &str, rule: &str) -> String {
    let chain = format!("add chain inet fault planted {{ type filter hook {hook} priority 0; }}");
    format!("nft 'add table inet fault; {chain}; add rule inet fault planted {rule}'")
}

/// Makes `text` one word of a shell command.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[must_use = "the fault is undone when this is dropped"]
pub struct Fault {
    node: Node,
    undo: String,
}

impl Drop for Fault {
    fn drop(&mut self) {
        if let Err(error) = self.node.run(&self.undo).and_then(Output::ok) {
            self.node.stuck_faults.lock().unwrap().push(format!("{error:#}"));
        }
    }
}
