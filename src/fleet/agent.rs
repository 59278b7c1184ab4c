//! A member of a fleet: it does as the coordinator says, and ends when that does.

use super::launcher::RankInfo;
use super::message::{HostPorts, Join, Message, from_hex, to_hex};
use super::pair_test;
use crate::host::inventory::Inventory;
use crate::host::{self, tree::Node};
use crate::interrupt;
use crate::model::{ControlError, Pair};
use crate::name::Name;
use crate::peer::{self, AgentConnection, ControlSender};
use rdmakit_verbs::Device;
use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(100);
/// The coordinator says `Go` sooner than this, whoever is not ready.
const AWAIT_OTHERS: Duration = Duration::from_secs(90);

/// One of the hosts that ssh starts has no `place`.
pub fn serve(trunk: &AgentConnection, place: Option<&RankInfo>) -> Result<(), ControlError> {
    host::process::raise_descriptor_limit();
    let mut agent = Agent { outlet: trunk.outlet(), tunnels: HashMap::new(), go: None, threads: Vec::new() };
    agent.outlet.send(&Message::Join(Join {
        rank: place.map_or(0, |place| place.rank),
        size: place.map_or(0, |place| place.size),
        job: place.map(|place| place.job.clone()).unwrap_or_default(),
        name: place.and_then(|place| place.node.as_deref()).map_or_else(host::name, Name::new),
        machine: machine(),
        address: trunk.address(),
    }))?;
    // The link's heartbeat bounds this wait.
    while !interrupt::requested() {
        match trunk.poll(TICK)? {
            Some(Message::Finish) => return Ok(()),
            Some(message) => agent.obey(message)?,
            None => {}
        }
    }
    agent.outlet.send(&Message::Leaving).and(Err(ControlError::Interrupted))
}

/// Containers of one kernel have ports of their own if they have a network of their own.
fn machine() -> String {
    let boot = Node::this_machine().at("proc/sys/kernel/random/boot_id").text().unwrap_or_default();
    let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{} {boot} {}", host::name(), network.display())
}

fn census(soft: bool) -> HostPorts {
    let devices = if soft { Vec::new() } else { Device::list().unwrap_or_default() };
    let firmware =
        |device: &Device| Some((Name::new(device.name()), device.open().ok()?.attr().firmware.clone()));
    let inventory = if soft { Inventory::soft() } else { Inventory::system() };
    HostPorts { inventory, firmware: devices.iter().filter_map(firmware).collect() }
}

struct Agent {
    outlet: ControlSender,
    tunnels: HashMap<u64, UnixStream>,
    go: Option<mpsc::Sender<()>>,
    threads: Vec<JoinHandle<()>>,
}

impl Agent {
    /// Anything that touches a device runs on a thread, so that the relay goes on meanwhile. A send that
    /// fails there shows on the trunk too.
    fn obey(&mut self, message: Message) -> io::Result<()> {
        let outlet = self.outlet.clone();
        match message {
            Message::TakeCensus { soft } => {
                self.spawn(move || drop(outlet.send(&Message::HostPorts(census(soft)))))
            }
            Message::Test { tunnel, peer, task } => {
                let (stream, (go, started)) = (self.open(tunnel, peer)?, mpsc::channel());
                self.go = Some(go);
                self.spawn(move || {
                    let outcome = pair_test::run(stream, &task, || {
                        let _ = outlet.send(&Message::Ready { tunnel });
                        let _ = started.recv_timeout(AWAIT_OTHERS);
                    });
                    // A figure that was cut short is not one to judge a host by.
                    if !interrupt::requested() {
                        let _ = outlet.send(&Message::Done { tunnel, outcome });
                    }
                })
            }
            Message::Answer { tunnel, peer, addresses: [local, remote] } => {
                let stream = self.open(tunnel, peer)?;
                // Whatever ends it, the client sees and reports.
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
            Message::Unknown => Ok(()),
            _ => Err(io::Error::other("the coordinator sent a message that only agents send")),
        }
    }

    fn spawn(&mut self, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
        self.threads.retain(|thread| !thread.is_finished());
        self.threads.push(std::thread::Builder::new().name("agent".into()).spawn(work)?);
        Ok(())
    }

    /// A socket whose other end is, in effect, on `peer`.
    fn open(&mut self, tunnel: u64, peer: u32) -> io::Result<UnixStream> {
        let (near, far) = UnixStream::pair()?;
        near.set_write_timeout(Some(Duration::from_secs(2)))?;
        let (mut from, outlet) = (near.try_clone()?, self.outlet.clone());
        self.tunnels.insert(tunnel, near);
        self.spawn(move || {
            let mut chunk = vec![0; 16 << 10];
            loop {
                let count = from.read(&mut chunk).unwrap_or(0);
                if outlet.send(&Message::Relay { tunnel, peer, hex: to_hex(&chunk[..count]) }).is_err()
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
    fn a_message_of_a_later_version_is_skipped_and_a_broken_one_is_not() {
        let [near, far] = AgentConnection::pair().unwrap();
        for message in [json!({ "type": "sing", "verses": [1, 2] }), json!(Message::Finish)] {
            near.outlet().send(&message).unwrap();
        }
        serve(&far, None).unwrap();
        assert!(serde_json::from_value::<Message>(json!({ "type": "relay" })).is_err());
    }
}
