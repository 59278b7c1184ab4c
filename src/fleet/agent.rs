//! The agent that `mesh` runs on each host. It carries out the coordinator's messages until the run ends.

use super::launcher::RankInfo;
use super::message::{Join, Message, from_hex, to_hex};
use super::pair_test;
use crate::host::inventory::Inventory;
use crate::host::{self, tree::Node};
use crate::interrupt;
use crate::job::selection;
use crate::model::library::JobEnvironment;
use crate::model::{ControlError, Pair, ProcessLimit};
use crate::name::Name;
use crate::peer::{self, AgentConnection, Capabilities, ControlSender};
use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(100);
/// How long a sender of an incast waits for `Go`. The coordinator sends it sooner, even if some are not
/// ready.
const AWAIT_OTHERS: Duration = Duration::from_secs(90);

/// Joins the fleet and serves the coordinator. An agent that ssh started has no `rank_info`.
pub fn serve(connection: &AgentConnection, rank_info: Option<&RankInfo>) -> Result<(), ControlError> {
    host::process::raise_descriptor_limit();
    let _gpus = crate::bench::KeepGpusOpen::start();
    let mut agent = Agent {
        sender: connection.sender(),
        tunnels: HashMap::new(),
        go: None,
        job: None,
        threads: Vec::new(),
    };
    agent.sender.send(&Message::Join(Join {
        rank: rank_info.map_or(0, |rank_info| rank_info.rank),
        size: rank_info.map_or(0, |rank_info| rank_info.size),
        job: rank_info.map(|rank_info| rank_info.job.clone()).unwrap_or_default(),
        name: rank_info.and_then(|rank_info| rank_info.node.as_deref()).map_or_else(host::name, Name::new),
        machine: machine(),
        address: connection.address(),
        capabilities: Capabilities::of_this_program(),
    }))?;
    // The connection's heartbeat ends this wait if the coordinator is gone.
    while !interrupt::requested() {
        match connection.poll(TICK)? {
            Some(Message::Finish) => return Ok(()),
            Some(message) => {
                if let Err(error) = agent.handle(message) {
                    let limit = ProcessLimit::behind(&error).ok_or(error)?;
                    agent.sender.send(&Message::OverLimit { what: limit.reached() })?;
                }
            }
            None => {}
        }
    }
    agent.sender.send(&Message::Leaving).and(Err(ControlError::Interrupted))
}

/// An id that is equal for processes that see the same RDMA ports: same kernel, same network namespace.
pub(super) fn machine() -> String {
    let boot = Node::this_machine().at("proc/sys/kernel/random/boot_id").text().unwrap_or_default();
    let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{} {boot} {}", host::name(), network.display())
}

struct Agent {
    sender: ControlSender,
    tunnels: HashMap<u64, UnixStream>,
    go: Option<mpsc::Sender<()>>,
    job: Option<JobEnvironment>,
    threads: Vec<JoinHandle<()>>,
}

impl Agent {
    fn remember(&mut self, job: Option<&JobEnvironment>) -> &mut Self {
        self.job = job.cloned().or(self.job.take());
        self
    }
    /// Carries out one message. Work that touches a device runs on a thread, so that relaying goes on
    /// meanwhile. Those threads ignore a failed send, since the main loop sees the same failure.
    fn handle(&mut self, message: Message) -> io::Result<()> {
        let sender = self.sender.clone();
        match message {
            Message::ListPorts { soft, needs, job } => self.remember(job.as_ref()).spawn(move || {
                let _ = sender.send(&match host::resources::check(needs) {
                    Ok(()) if soft => Message::HostPorts(Inventory::soft()),
                    Ok(()) => Message::HostPorts(selection::ports_here(job.as_ref())),
                    Err(shortage) => {
                        Message::OverLimit { what: format!("rdmakit cannot take part: {shortage}") }
                    }
                });
            }),
            Message::Test { tunnel, peer, task } => {
                let (stream, (go, started)) = (self.open(tunnel, peer)?, mpsc::channel());
                self.go = Some(go);
                let job = self.job.clone();
                self.spawn(move || {
                    let outcome = pair_test::run(stream, &task, job, || {
                        let _ = sender.send(&Message::Ready { tunnel });
                        let _ = started.recv_timeout(AWAIT_OTHERS);
                    });
                    // A figure that was cut short is not one to judge a host by.
                    if !interrupt::requested() {
                        let _ = sender.send(&Message::Done { tunnel, outcome });
                    }
                })
            }
            Message::Answer { tunnel, peer, addresses: [local, remote] } => {
                let stream = self.open(tunnel, peer)?;
                // The pair's client sees and reports whatever ends this session.
                self.spawn(move || drop(peer::serve_relayed(stream, Pair { local, remote })))
            }
            Message::Relay { tunnel, hex, .. } => {
                let bytes = from_hex(&hex).filter(|bytes| !bytes.is_empty());
                let passed = self
                    .tunnels
                    .get(&tunnel)
                    .zip(bytes)
                    .is_some_and(|(mut to, bytes)| to.write_all(&bytes).is_ok());
                if !passed {
                    let _ = self.tunnels.remove(&tunnel).map(|stream| stream.shutdown(Shutdown::Both));
                }
                Ok(())
            }
            Message::Go => {
                let _ = self.go.take().map(|go| go.send(()));
                Ok(())
            }
            Message::Unknown => Err(io::Error::other(
                "the coordinator runs another version of rdmakit; install one version on all hosts",
            )),
            _ => Err(io::Error::other("the coordinator sent a message that only agents send")),
        }
    }

    fn spawn(&mut self, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
        self.threads.retain(|thread| !thread.is_finished());
        self.threads.push(std::thread::Builder::new().name("agent".into()).spawn(work)?);
        Ok(())
    }

    /// Opens a tunnel: a local socket whose bytes the coordinator relays to and from the member `peer`.
    fn open(&mut self, tunnel: u64, peer: u32) -> io::Result<UnixStream> {
        let (near, far) = UnixStream::pair()?;
        near.set_write_timeout(Some(Duration::from_secs(2)))?;
        let (mut from, sender) = (near.try_clone()?, self.sender.clone());
        self.tunnels.insert(tunnel, near);
        self.spawn(move || {
            let mut chunk = vec![0; 16 << 10];
            loop {
                let count = from.read(&mut chunk).unwrap_or(0);
                if sender.send(&Message::Relay { tunnel, peer, hex: to_hex(&chunk[..count]) }).is_err()
                    || count == 0
                {
                    return;
                }
            }
        })?;
        Ok(far)
    }
}

impl Drop for Agent {
    /// Sessions get a moment to free what they hold, so that exit handlers do not race them.
    fn drop(&mut self) {
        self.go = None;
        self.tunnels.drain().for_each(|(_, stream)| drop(stream.shutdown(Shutdown::Both)));
        let deadline = Instant::now() + Duration::from_millis(500);
        while self.threads.iter().any(|thread| !thread.is_finished()) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_coordinator_of_another_version_is_refused_at_once() {
        let [near, far] = AgentConnection::pair().unwrap();
        near.sender().send(&json!({ "type": "take-census", "soft": true })).unwrap();
        assert!(serve(&far, None).unwrap_err().to_string().contains("another version"));
    }
}
