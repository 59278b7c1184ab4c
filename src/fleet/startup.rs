//! Bringing a fleet together: starting agents over ssh, or meeting the ranks that a launcher started.

use super::launcher::RankInfo;
use super::message::{Join, Message};
use super::{AgentPool, agent};
use crate::diagnose::connect::{lost, unreached};
use crate::diagnose::kinds::{CONTROL_CHANNEL_BLOCKED, HOST_MISSING};
use crate::model::{ConnectError, ControlError, Finding, HandshakeError, Side, Target};
use crate::name::Name;
use crate::peer::key::Key;
use crate::peer::{AgentConnection, Auth, listener};
use crate::{host, interrupt};
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// Beside `serve`'s.
pub const DEFAULT_PORT: u16 = 18_521;
const LOGINS_AT_ONCE: usize = 64;
/// Callers beyond this are hung up on, and a rank then calls again.
const GREETINGS_AT_ONCE: usize = 256;
const FIRST_WORD: Duration = Duration::from_secs(10);

/// Where the ranks meet.
pub struct Rendezvous {
    pub host: String,
    pub port: u16,
    pub bind: Option<IpAddr>,
    pub auth: Auth,
    pub timeout: Duration,
}

pub(super) struct JoinAttempt {
    pub(super) name: Name,
    pub(super) joined: Result<(AgentConnection, Join), Finding>,
}

fn first_word(trunk: AgentConnection) -> Result<(AgentConnection, Join), ControlError> {
    match trunk.poll(FIRST_WORD)? {
        Some(Message::Join(join)) => Ok((trunk, join)),
        Some(_) => Err(ControlError::Protocol("no greeting".into())),
        None => Err(ControlError::Silent),
    }
}

pub fn over_ssh(targets: &[Target], copy: bool, timeout: Duration) -> AgentPool {
    host::process::raise_descriptor_limit();
    let (next, (done, results)) = (AtomicUsize::new(0), mpsc::channel());
    let work = || {
        let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < targets.len());
        for index in std::iter::from_fn(take) {
            let trunk = match interrupt::requested() {
                true => Err(ConnectError::Control(ControlError::Interrupted)),
                false => AgentConnection::over_ssh(&targets[index], copy, timeout),
            };
            let joined = trunk
                .map_err(|error| unreached(&error))
                .and_then(|trunk| first_word(trunk).map_err(|error| lost(&error)));
            let _ = done.send((index, JoinAttempt { name: Name::new(&targets[index].host), joined }));
        }
    };
    std::thread::scope(|scope| {
        // With fewer threads it only takes longer.
        (1..LOGINS_AT_ONCE.min(targets.len()))
            .for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, work)));
        work();
    });
    AgentPool::new(results.try_iter().collect::<BTreeMap<_, _>>().into_values().collect())
}

/// For every rank but 0. It returns when the run is over.
pub fn follow(place: &RankInfo, meeting: &Rendezvous) -> Result<(), Finding> {
    let deadline = Instant::now() + meeting.timeout;
    let trunk = loop {
        match AgentConnection::dial(&meeting.host, meeting.port, &meeting.auth) {
            Ok(trunk) => break trunk,
            // Rank 0 may start last, and in Kubernetes its name may not resolve until it has.
            Err(
                error @ (ConnectError::Resolve { .. }
                | ConnectError::Connect { .. }
                | ConnectError::Rejected { rejection: HandshakeError::Control(_), .. }),
            ) => {
                if Instant::now() > deadline {
                    let (host, port, why) = (&meeting.host, meeting.port, unreached(&error));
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
    match agent::serve(&trunk, Some(place)) {
        // Rank 0 reports that, and a failure here would have mpirun kill it before it can.
        Ok(()) | Err(ControlError::Interrupted) => Ok(()),
        Err(error) => Err(lost(&error)
            .evidence("that was rank 0, which also hangs up on a rank that is late or of another job")),
    }
}

/// For rank 0, whose own agent runs on a thread.
pub fn lead(place: RankInfo, meeting: &Rendezvous) -> Result<AgentPool, Finding> {
    host::process::raise_descriptor_limit();
    let socket = listener::bind(meeting.bind, meeting.port).map_err(|error| {
        CONTROL_CHANNEL_BLOCKED
            .error(Side::Local, format!("rank 0 cannot listen on TCP port {}: {error}", meeting.port))
            .fix("give every rank another port with -p")
    })?;
    let (place, [near, far]) = (Arc::new(place), AgentConnection::pair().map_err(|error| unreached(&error))?);
    let ours = Arc::clone(&place);
    let own = std::thread::Builder::new().spawn(move || drop(agent::serve(&far, Some(&ours))));
    own.map_err(|error| lost(&error.into()))?;
    let mut ranks = BTreeMap::from([(0, first_word(near).map_err(|error| lost(&error))?)]);

    let key = Arc::new(if let Auth::Key(key) = &meeting.auth { Some(key.clone()) } else { None });
    let (deadline, (greeted, callers)) = (Instant::now() + meeting.timeout, mpsc::channel());
    let mut turned_away = BTreeSet::new();
    while ranks.len() < place.size as usize && Instant::now() < deadline && !interrupt::requested() {
        for (stream, _) in std::iter::from_fn(|| socket.accept().ok()).take(GREETINGS_AT_ONCE) {
            let (key, greeted) = (Arc::clone(&key), greeted.clone());
            // Each greeting in progress holds the key.
            if Arc::strong_count(&key) < GREETINGS_AT_ONCE {
                let _ = std::thread::Builder::new()
                    .spawn(move || drop(greeted.send(greet(stream, Option::as_ref(&key)))));
            }
        }
        for caller in callers.recv_timeout(Duration::from_millis(10)).into_iter().chain(callers.try_iter()) {
            match caller {
                Ok((trunk, join))
                    if (join.size, &join.job) == (place.size, &place.job)
                        && join.rank < place.size
                        && !ranks.contains_key(&join.rank) =>
                {
                    ranks.insert(join.rank, (trunk, join));
                }
                _ if turned_away.len() >= 5 => {}
                Ok((_, join)) => drop(turned_away.insert(format!(
                    "{} was turned away: its rank {} is taken, or of another job",
                    join.name, join.rank
                ))),
                Err(why) => drop(turned_away.insert(why)),
            }
        }
    }
    adopt_public_address(&mut ranks);
    let missing = absentees(&place, &ranks).into_iter().map(|name| {
        let finding = HOST_MISSING
            .error(Side::Remote, format!("did not join within {} s", meeting.timeout.as_secs_f64()))
            .all_evidence(turned_away.iter().cloned())
            .fix(format!(
                "see in the launcher's output whether it started, and whether it reaches TCP port {} of \
                 rank 0; --timeout waits longer",
                meeting.port
            ));
        JoinAttempt { name, joined: Err(finding) }
    });
    let missing: Vec<_> = missing.collect();
    let present = ranks
        .into_values()
        .map(|(trunk, join)| JoinAttempt { name: join.name.clone(), joined: Ok((trunk, join)) });
    Ok(AgentPool::new(present.chain(missing).collect()))
}

fn greet(stream: TcpStream, key: Option<&Key>) -> Result<(AgentConnection, Join), String> {
    let caller = stream.peer_addr().map_or("a caller".into(), |peer| peer.ip().to_canonical().to_string());
    AgentConnection::accept(stream, key)
        .and_then(|trunk| Ok(first_word(trunk)?))
        .map_err(|why| format!("{caller} was turned away: {why}"))
}

/// Rank 0 is known by the address at which other hosts called it.
fn adopt_public_address(ranks: &mut BTreeMap<u32, (AgentConnection, Join)>) {
    let address = ranks.values().filter_map(|(trunk, _)| trunk.address()).min_by_key(IpAddr::is_loopback);
    ranks.entry(0).and_modify(|(_, join)| join.address = address);
}

/// By host where the launcher lists its hosts, and otherwise by rank.
fn absentees(place: &RankInfo, ranks: &BTreeMap<u32, (AgentConnection, Join)>) -> Vec<Name> {
    let present: BTreeSet<_> = ranks.values().map(|(_, join)| &join.name).collect();
    let listed: BTreeSet<_> = place.nodes.iter().map(|name| Name::new(name)).collect();
    if present.iter().all(|name| listed.contains(name))
        && listed.len() > present.len()
        && ranks.len() < place.size as usize
    {
        return listed.into_iter().filter(|name| !present.contains(name)).collect();
    }
    (0..place.size)
        .filter(|rank| !ranks.contains_key(rank))
        .map(|rank| Name::new(&format!("rank{rank}")))
        .collect()
}
