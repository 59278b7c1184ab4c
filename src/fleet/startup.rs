//! Brings a fleet's agents together: it starts them over ssh, or has a launcher's ranks call rank 0.

use super::launcher::RankInfo;
use super::members::JoinAttempt;
use super::message::{Join, Message};
use super::{agent, needs};
use crate::diagnose::connect::{limit_reached, lost, over_limit, unreached};
use crate::diagnose::kinds::{CONTROL_CHANNEL_BLOCKED, HOST_MISSING};
use crate::model::{
    ConnectError, ControlError, Finding, HandshakeError, ProcessLimit, Resources, Side, Target,
};
use crate::name::Name;
use crate::peer::key::Key;
use crate::peer::{AgentConnection, Auth, listener};
use crate::{host, interrupt};
use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::net::{IpAddr, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// The TCP port of rank 0, next to that of `serve`.
pub const DEFAULT_PORT: u16 = 18_521;
const LOGINS_AT_ONCE: usize = 64;
const GREETINGS_AT_ONCE: usize = 256;
const JOIN_WAIT: Duration = Duration::from_secs(10);

/// The address, key and time limit with which ranks call rank 0.
pub struct Rendezvous {
    pub host: String,
    pub port: u16,
    pub bind: Option<IpAddr>,
    pub auth: Auth,
    pub timeout: Duration,
}

/// Makes sure that the coordinator's limits leave what it needs for `hosts`.
fn check_limits(needed: Resources, hosts: usize) -> Result<(), Finding> {
    host::process::raise_descriptor_limit();
    host::resources::check(needed).map_err(|shortage| {
        let what = format!("the coordinator on {} cannot hold {hosts} hosts: {shortage}", host::name());
        over_limit(Side::Local, &what)
    })
}

fn await_join(connection: AgentConnection) -> Result<(AgentConnection, Join), ControlError> {
    match connection.poll(JOIN_WAIT)? {
        Some(Message::Join(join)) => Ok((connection, join)),
        Some(_) => Err(ControlError::Protocol("no greeting".into())),
        None => Err(ControlError::Silent),
    }
}

pub(super) fn over_ssh(
    targets: &[Target],
    copy: bool,
    timeout: Duration,
) -> Result<Vec<JoinAttempt>, Finding> {
    // Under tight limits, one login at a time may still fit.
    let fits =
        |logins: usize| check_limits(needs::over_ssh(targets.len(), logins), targets.len()).map(|()| logins);
    let logins = fits(LOGINS_AT_ONCE.min(targets.len())).or_else(|_| fits(1))?;
    let (next, (done, results)) = (AtomicUsize::new(0), mpsc::channel());
    let work = || {
        let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < targets.len());
        for index in std::iter::from_fn(take) {
            let connection = match interrupt::requested() {
                true => Err(ConnectError::Control(ControlError::Interrupted)),
                false => AgentConnection::over_ssh(&targets[index], copy, timeout),
            };
            let joined = connection
                .map_err(|error| unreached(&error))
                .and_then(|connection| await_join(connection).map_err(|error| lost(&error)));
            let _ = done.send((index, JoinAttempt { name: Name::new(&targets[index].host), joined }));
        }
    };
    std::thread::scope(|scope| {
        // If a thread cannot start, the logins only take longer.
        (1..logins).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, work)));
        work();
    });
    Ok(results.try_iter().collect::<BTreeMap<_, _>>().into_values().collect())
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
                if Instant::now() > deadline {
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
    match agent::serve(&connection, Some(rank_info)) {
        // Rank 0 reports an interrupted rank. A failure status here would have mpirun kill it before it can.
        Ok(()) | Err(ControlError::Interrupted) => Ok(()),
        Err(error) => Err(lost(&error)
            .evidence("that was rank 0, which also hangs up on a rank that is late or of another job")),
    }
}

/// Waits on rank 0 for the other ranks to call. Rank 0's own agent runs on a thread.
pub(super) fn lead(rank_info: RankInfo, rendezvous: &Rendezvous) -> Result<Vec<JoinAttempt>, Finding> {
    check_limits(needs::of_rank_0(rank_info.size as usize), rank_info.size as usize)?;
    let socket = listener::bind(rendezvous.bind, rendezvous.port).map_err(|error| {
        CONTROL_CHANNEL_BLOCKED
            .error(Side::Local, format!("rank 0 cannot listen on TCP port {}: {error}", rendezvous.port))
            .fix("give every rank another port with -p")
    })?;
    let (rank_info, [near, far]) =
        (Arc::new(rank_info), AgentConnection::pair().map_err(|error| unreached(&error))?);
    let ours = Arc::clone(&rank_info);
    let own = std::thread::Builder::new().spawn(move || drop(agent::serve(&far, Some(&ours))));
    own.map_err(|error| lost(&error.into()))?;
    let mut ranks = BTreeMap::from([(0, await_join(near).map_err(|error| lost(&error))?)]);

    let key = Arc::new(if let Auth::Key(key) = &rendezvous.auth { Some(key.clone()) } else { None });
    let (deadline, (greeted, callers)) = (Instant::now() + rendezvous.timeout, mpsc::channel());
    let mut turned_away = BTreeSet::new();
    while ranks.len() < rank_info.size as usize && Instant::now() < deadline && !interrupt::requested() {
        // Each handshake's thread holds `key`, which counts them. Further callers wait in the kernel's
        // backlog.
        while Arc::strong_count(&key) <= GREETINGS_AT_ONCE {
            let stream = match socket.accept() {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => match limit_reached(&error) {
                    Some(finding) => return Err(finding),
                    None => break,
                },
            };
            let (key, greeted) = (Arc::clone(&key), greeted.clone());
            std::thread::Builder::new()
                .spawn(move || drop(greeted.send(greet(stream, Option::as_ref(&key)))))
                .map_err(|error| lost(&error.into()))?;
        }
        for caller in callers.recv_timeout(Duration::from_millis(10)).into_iter().chain(callers.try_iter()) {
            match caller {
                Ok((connection, join))
                    if (join.size, &join.job) == (rank_info.size, &rank_info.job)
                        && join.rank < rank_info.size
                        && !ranks.contains_key(&join.rank) =>
                {
                    ranks.insert(join.rank, (connection, join));
                }
                Err((_, HandshakeError::Control(ControlError::Io(error))))
                    if ProcessLimit::behind(&error).is_some() =>
                {
                    return Err(lost(&ControlError::Io(error)));
                }
                _ if turned_away.len() >= 5 => {}
                Ok((_, join)) => drop(turned_away.insert(format!(
                    "{} was turned away: its rank {} is taken, or of another job",
                    join.name, join.rank
                ))),
                Err((caller, why)) => drop(turned_away.insert(format!("{caller} was turned away: {why}"))),
            }
        }
    }
    adopt_public_address(&mut ranks);
    let missing = missing_hosts(&rank_info, &ranks).into_iter().map(|name| {
        let finding = HOST_MISSING
            .error(Side::Remote, format!("did not join within {} s", rendezvous.timeout.as_secs_f64()))
            .all_evidence(turned_away.iter().cloned())
            .fix(format!(
                "see in the launcher's output whether it started, and whether it reaches TCP port {} of \
                 rank 0; --timeout waits longer",
                rendezvous.port
            ));
        JoinAttempt { name, joined: Err(finding) }
    });
    let missing: Vec<_> = missing.collect();
    let present = ranks
        .into_values()
        .map(|(connection, join)| JoinAttempt { name: join.name.clone(), joined: Ok((connection, join)) });
    Ok(present.chain(missing).collect())
}

/// Takes one caller through the handshake, up to its `Join`. The error comes with the caller's address.
fn greet(stream: TcpStream, key: Option<&Key>) -> Result<(AgentConnection, Join), (String, HandshakeError)> {
    let caller = stream.peer_addr().map_or("a caller".into(), |peer| peer.ip().to_canonical().to_string());
    AgentConnection::accept(stream, key)
        .and_then(|connection| Ok(await_join(connection)?))
        .map_err(|why| (caller, why))
}

/// Rank 0 is known by the address at which other hosts called it.
fn adopt_public_address(ranks: &mut BTreeMap<u32, (AgentConnection, Join)>) {
    let address =
        ranks.values().filter_map(|(connection, _)| connection.address()).min_by_key(IpAddr::is_loopback);
    ranks.entry(0).and_modify(|(_, join)| join.address = address);
}

/// The names of those that did not join: hosts if the launcher lists them, and otherwise `rankN`.
fn missing_hosts(rank_info: &RankInfo, ranks: &BTreeMap<u32, (AgentConnection, Join)>) -> Vec<Name> {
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
