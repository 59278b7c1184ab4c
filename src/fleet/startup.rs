//! Brings a launcher's ranks together: each calls rank 0.

use super::launcher::RankInfo;
use super::members::JoinAttempt;
use super::wire::{Greeting, Join};
use super::{Progress, agent, needs};
use crate::diagnose::connect::{limit_reached, lost, over_limit, unreached};
use crate::diagnose::kinds::{CONTROL_CHANNEL_BLOCKED, HOST_MISSING};
use crate::model::{ConnectError, ControlError, Finding, HandshakeError, Resources, Side};
use crate::name::Name;
use crate::peer::{AgentConnection, Auth, Hub, Link, LinkEvent, LinkId, listener};
use crate::{host, interrupt};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, TcpListener};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// The TCP port of rank 0, next to that of `serve`.
pub const DEFAULT_PORT: u16 = 18_521;
/// How long a caller has to join, if others are waiting for its place.
const GREETING_TIME: Duration = Duration::from_secs(5);
/// The most calls to take between two looks at the ranks that have joined.
const CALLS_AT_ONCE: usize = 128;
pub(super) const TICK: Duration = Duration::from_millis(10);

/// The address, key and time limit with which ranks call rank 0.
pub struct Rendezvous {
    pub host: String,
    pub port: u16,
    pub bind: Option<IpAddr>,
    pub auth: Auth,
    pub timeout: Duration,
}

/// Makes sure that the coordinator's limits leave what it needs for `hosts`.
pub(super) fn check_limits(needed: Resources, hosts: usize) -> Result<(), Finding> {
    host::process::raise_descriptor_limit();
    host::resources::check(needed).map_err(|shortage| {
        let what = format!("the coordinator on {} cannot hold {hosts} hosts: {shortage}", host::name());
        over_limit(Side::Local, &what)
    })
}

pub(super) fn join_in(frame: &[u8]) -> Result<Join, ControlError> {
    let Greeting::Join(join) =
        serde_json::from_slice(frame).map_err(|_| ControlError::Protocol("no greeting".into()))?;
    Ok(join)
}

pub(super) fn failed(error: io::Error) -> Finding {
    lost(&error.into())
}

/// Calls rank 0 and serves it until the run is over. Every rank but 0 does this.
pub fn follow(rank_info: &RankInfo, rendezvous: &Rendezvous) -> Result<(), Finding> {
    let deadline = Instant::now() + rendezvous.timeout;
    let connection = loop {
        match AgentConnection::dial(&rendezvous.host, rendezvous.port, &rendezvous.auth) {
            Ok(connection) => break connection,
            // Rank 0 may start last, and in Kubernetes its name may not resolve until it has.
            Err(
                error @ (ConnectError::Resolve { .. }
                | ConnectError::Connect { .. }
                | ConnectError::Rejected { rejection: HandshakeError::Control(_), .. }),
            ) => {
                if interrupt::requested() {
                    return Ok(());
                } else if Instant::now() > deadline {
                    let (host, port, why) = (&rendezvous.host, rendezvous.port, unreached(&error));
                    return Err(HOST_MISSING
                        .error(Side::Remote, format!("rank 0 does not answer at {host} port {port}"))
                        .all_evidence(why.evidence)
                        .fix(
                            "see whether rank 0 runs there and its port is open; --coordinator names \
                             another address",
                        ));
                }
                std::thread::sleep(Duration::from_millis(150));
            }
            Err(error) => return Err(unreached(&error)),
        }
    };
    match agent::serve(&connection, Some(rank_info), None) {
        // Rank 0 reports an interrupted rank. A failure status here would have mpirun kill it before it can.
        Ok(()) | Err(ControlError::Interrupted) => Ok(()),
        Err(error) => Err(lost(&error)
            .evidence("that was rank 0, which also hangs up on a rank that is late or of another job")),
    }
}

type Rank = (LinkId, Join);

/// A connection to rank 0 that has yet to join.
struct Caller {
    name: String,
    /// The address at which it called.
    called: Option<IpAddr>,
    since: Instant,
}

struct Lobby<'a> {
    hub: &'a Hub,
    rank_info: &'a RankInfo,
    callers: BTreeMap<LinkId, Caller>,
    ranks: BTreeMap<u32, Rank>,
    /// The address by which rank 0 is known: one at which other hosts have called it.
    address: Option<IpAddr>,
    turned_away: BTreeSet<String>,
}

impl Lobby<'_> {
    fn admit(&mut self, link: io::Result<Link>, name: String, called: Option<IpAddr>) -> Result<(), Finding> {
        let link = link.and_then(|link| self.hub.add(link)).map_err(failed)?;
        self.callers.insert(link, Caller { name, called, since: Instant::now() });
        Ok(())
    }

    /// Takes the calls that there are descriptors for. Further ones wait in the kernel's backlog.
    fn take_calls(&mut self, socket: &TcpListener, auth: &Auth) -> Result<(), Finding> {
        let key = if let Auth::Key(key) = auth { Some(key) } else { None };
        let room = self.rank_info.size as usize + needs::SPARE_CALLERS - self.ranks.len();
        if let Some((&oldest, caller)) = self.callers.first_key_value()
            && self.callers.len() >= room
            && caller.since.elapsed() > GREETING_TIME
        {
            self.greeted(oldest, Err(ControlError::Silent.into()));
        }
        for _ in 0..room.saturating_sub(self.callers.len()).min(CALLS_AT_ONCE) {
            let (stream, peer) = match socket.accept() {
                Ok(call) => call,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return limit_reached(&error).map_or(Ok(()), Err),
            };
            // A caller that has hung up already shows as such when it is read.
            let _ = stream.set_nodelay(true);
            let called = stream.local_addr().ok().map(|local| local.ip().to_canonical());
            self.admit(Link::server(stream, key), peer.ip().to_canonical().to_string(), called)?;
        }
        Ok(())
    }

    fn greeted(&mut self, link: LinkId, join: Result<Join, HandshakeError>) {
        let (Some(caller), ours) = (self.callers.remove(&link), self.rank_info) else { return };
        let why = match join {
            Ok(join)
                if (join.size, &join.job) == (ours.size, &ours.job)
                    && join.rank < ours.size
                    && (join.rank == 0) == caller.called.is_none()
                    && !self.ranks.contains_key(&join.rank) =>
            {
                self.ranks.insert(join.rank, (link, join));
                self.address = self.address.into_iter().chain(caller.called).min_by_key(IpAddr::is_loopback);
                return;
            }
            Ok(Join { name, rank, .. }) => {
                format!("{name} was turned away: its rank {rank} is taken, or of another job")
            }
            Err(why) => format!("{} was turned away: {why}", caller.name),
        };
        self.hub.close(link);
        self.turned_away.extend((self.turned_away.len() < 5).then_some(why));
    }
}

/// Waits on rank 0 for the other ranks to call. Rank 0's own agent runs on a thread.
pub(super) fn lead(
    hub: &Hub,
    rank_info: &RankInfo,
    rendezvous: &Rendezvous,
    progress: &dyn Progress,
) -> Result<Vec<JoinAttempt>, Finding> {
    let size = rank_info.size as usize;
    check_limits(needs::of_rank_0(size), size)?;
    let socket = listener::bind(rendezvous.bind, rendezvous.port).map_err(|error| {
        CONTROL_CHANNEL_BLOCKED
            .error(Side::Local, format!("rank 0 cannot listen on TCP port {}: {error}", rendezvous.port))
            .fix("give every rank another port with -p")
    })?;
    let (callers, ranks, turned_away) = Default::default();
    let mut lobby = Lobby { hub, rank_info, callers, ranks, address: None, turned_away };
    let ((near, far), ours) = (UnixStream::pair().map_err(failed)?, rank_info.clone());
    let own_agent = move || AgentConnection::in_process(far).map(|own| agent::serve(&own, Some(&ours), None));
    std::thread::Builder::new().spawn(|| drop(own_agent())).map_err(failed)?;
    lobby.admit(Link::client(near, None), "rank 0".into(), None)?;

    let (deadline, mut later) = (Instant::now() + rendezvous.timeout, Vec::new());
    while lobby.ranks.len() < size && Instant::now() < deadline && !interrupt::requested() {
        progress.step(&format!("{} of {size} ranks have joined", lobby.ranks.len()));
        lobby.take_calls(&socket, &rendezvous.auth)?;
        for (link, event) in hub.wait(TICK) {
            match event {
                event if !lobby.callers.contains_key(&link) => later.push((link, event)),
                LinkEvent::Opened => {}
                LinkEvent::Message(frame) => lobby.greeted(link, join_in(&frame).map_err(Into::into)),
                LinkEvent::Ended(why) => lobby.greeted(link, Err(why)),
            }
        }
    }
    hub.put_back(later);
    let Lobby { callers, mut ranks, address, turned_away, .. } = lobby;
    callers.into_keys().for_each(|link| hub.close(link));
    ranks.entry(0).and_modify(|(_, join)| join.address = address);
    let missing = missing_hosts(rank_info, &ranks).into_iter().map(|name| {
        let finding = HOST_MISSING
            .error(Side::Remote, format!("did not join within {} s", rendezvous.timeout.as_secs_f64()))
            .all_evidence(turned_away.iter().cloned())
            .fix(format!(
                "see in the launcher's output whether it started, and whether it reaches TCP port {} of \
                 rank 0; --timeout waits longer",
                rendezvous.port
            ));
        // A rank that had no time to join is not missing.
        let finding = if interrupt::requested() { lost(&ControlError::Interrupted) } else { finding };
        JoinAttempt { name, joined: Err(finding) }
    });
    let missing: Vec<_> = missing.collect();
    let present = ranks.into_values().map(|rank| JoinAttempt { name: rank.1.name.clone(), joined: Ok(rank) });
    Ok(present.chain(missing).collect())
}

/// The names of those that did not join: hosts if the launcher lists them, and otherwise `rankN`.
fn missing_hosts(rank_info: &RankInfo, ranks: &BTreeMap<u32, Rank>) -> Vec<Name> {
    let present: BTreeSet<_> = ranks.values().map(|(_, join)| &join.name).collect();
    let listed: BTreeSet<_> = rank_info.nodes.iter().map(|name| Name::new(name)).collect();
    if present.iter().all(|name| listed.contains(name))
        && listed.len() > present.len()
        && ranks.len() < rank_info.size as usize
    {
        return listed.into_iter().filter(|name| !present.contains(name)).collect();
    }
    (0..rank_info.size)
        .filter(|rank| !ranks.contains_key(rank))
        .map(|rank| Name::new(&format!("rank{rank}")))
        .collect()
}
