//! Reaches the hosts of `--hosts`: by starting an agent on each through ssh, or by calling its `serve`.

use super::agent_pool::control_error;
use super::members::{self, JoinAttempt};
use super::startup::{TICK, check_limits, failed, join_in};
use super::wire::Join;
use super::{Progress, needs};
use crate::diagnose::connect::{late_copy, lost, unreached};
use crate::interrupt;
use crate::model::{ConnectError, ControlError, Fault, Finding, HandshakeError, Target};
use crate::name::Name;
use crate::peer::key::Key;
use crate::peer::{self, Hub, Link, LinkEvent, LinkId, Login, Logins};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

const LOGINS_AT_ONCE: usize = 64;
/// The copies of `--copy` may stretch a login to this many times `--timeout`.
const TIMEOUTS_FOR_A_COPY: u32 = 20;
const DIALLERS: usize = 24;
/// How long an ssh whose link has ended may take to exit, and so to show its status.
const SSH_EXIT: Duration = Duration::from_millis(500);

/// The hosts of a list, each with how its attempt to join has ended.
struct Roll<'a> {
    hub: &'a Hub,
    targets: &'a [Target],
    progress: &'a dyn Progress,
    ended: HashMap<usize, Result<(LinkId, Join), Finding>>,
    /// The events of hosts that have joined.
    later: Vec<(LinkId, LinkEvent)>,
}

impl<'a> Roll<'a> {
    fn new(hub: &'a Hub, targets: &'a [Target], progress: &'a dyn Progress) -> Self {
        Self { hub, targets, progress, ended: HashMap::new(), later: Vec::new() }
    }

    fn is_open(&self) -> bool {
        let joined = self.ended.values().flatten().count();
        self.progress.step(&format!("{joined} of {} hosts have joined", self.targets.len()));
        self.ended.len() < self.targets.len() && !interrupt::requested()
    }

    fn end(&mut self, index: usize, link: LinkId, join: Result<Join, Finding>) {
        if join.is_err() {
            self.hub.close(link);
        }
        self.ended.insert(index, join.map(|join| (link, join)));
    }

    fn attempts(mut self) -> Vec<JoinAttempt> {
        self.hub.put_back(self.later);
        let attempt = |(index, target): (usize, &Target)| JoinAttempt {
            name: Name::new(&target.host),
            joined: self.ended.remove(&index).unwrap_or_else(|| Err(lost(&ControlError::Interrupted))),
        };
        self.targets.iter().enumerate().map(attempt).collect()
    }
}

struct PendingLogin {
    index: usize,
    login: Login,
    started: Instant,
    deadline: Instant,
    /// How much of the program it had yet to take at the latest look.
    uncopied: usize,
    /// Why its link has ended, if it has.
    rejection: Option<HandshakeError>,
}

pub(super) fn over_ssh(
    hub: &Hub,
    logins: &mut Logins,
    targets: &[Target],
    timeout: Duration,
    progress: &dyn Progress,
) -> Result<Vec<JoinAttempt>, Finding> {
    // Under tight limits, fewer logins at a time may still fit.
    let fits =
        |logins: usize| check_limits(needs::over_ssh(targets.len(), logins), targets.len()).map(|()| logins);
    let at_once = fits(LOGINS_AT_ONCE.min(targets.len())).or_else(|_| fits(8)).or_else(|_| fits(1))?;
    let (mut roll, mut waiting) = (Roll::new(hub, targets, progress), targets.iter().enumerate());
    let mut pending: HashMap<LinkId, PendingLogin> = HashMap::new();
    while roll.is_open() {
        while pending.len() < at_once
            && let Some((index, target)) = waiting.next()
        {
            let (login, link) = logins.start(target).map_err(failed)?;
            let (link, started) = (hub.add(link).map_err(failed)?, Instant::now());
            let (deadline, uncopied) = (started + timeout, hub.uncopied(link));
            pending.insert(link, PendingLogin { index, login, started, deadline, uncopied, rejection: None });
        }
        // The copies share the coordinator's uplink, so no host is late while any of them makes progress.
        let mut has_progressed = false;
        for (&link, login) in pending.iter_mut().filter(|(_, login)| login.rejection.is_none()) {
            let before = std::mem::replace(&mut login.uncopied, hub.uncopied(link));
            has_progressed |= login.uncopied < before;
        }
        for login in pending.values_mut().filter(|login| has_progressed && login.rejection.is_none()) {
            login.deadline = (Instant::now() + timeout).min(login.started + TIMEOUTS_FOR_A_COPY * timeout);
        }
        for (link, event) in hub.wait(TICK) {
            match (pending.get_mut(&link), event) {
                (None, event) => roll.later.push((link, event)),
                (Some(_), LinkEvent::Opened) => {}
                (Some(login), LinkEvent::Message(frame)) => {
                    roll.end(login.index, link, join_in(&frame).map_err(|error| lost(&error)));
                    pending.remove(&link);
                }
                (Some(login), LinkEvent::Ended(why)) => {
                    (login.rejection, login.deadline) = (Some(why), Instant::now() + SSH_EXIT);
                }
            }
        }
        let has_failed = |_: &LinkId, pending: &mut PendingLogin| {
            pending.login.read_errors();
            Instant::now() > pending.deadline
                || pending.rejection.is_some() && logins.has_exited(&pending.login)
        };
        for (link, pending) in pending.extract_if(has_failed).collect::<Vec<_>>() {
            let target = &targets[pending.index];
            let was_moving = pending.deadline == pending.started + TIMEOUTS_FOR_A_COPY * timeout;
            let is_slow = pending.uncopied == 0 || was_moving;
            let is_late_copy = logins.copies() && is_slow && pending.rejection.is_none();
            let rejection = pending.rejection.unwrap_or(ControlError::Silent.into());
            let error = logins.give_up(pending.login, target, rejection);
            let why = if is_late_copy { late_copy(target) } else { unreached(&error) };
            roll.end(pending.index, link, Err(why));
        }
    }
    pending.into_keys().for_each(|link| hub.close(link));
    Ok(roll.attempts())
}

struct PendingServer {
    index: usize,
    address: SocketAddr,
    deadline: Instant,
    is_open: bool,
}

/// `port` is for the targets that name none.
pub(super) fn through_servers(
    hub: &Hub,
    targets: &[Target],
    (port, key): (u16, &Key),
    timeout: Duration,
    progress: &dyn Progress,
) -> Result<Vec<JoinAttempt>, Finding> {
    let diallers = DIALLERS.min(targets.len());
    check_limits(needs::for_servers(targets.len(), diallers), targets.len())?;
    let waiting = Arc::new(Mutex::new(Vec::from(targets).into_iter().enumerate()));
    let (dialled, calls) = mpsc::channel();
    for _ in 0..diallers {
        let (waiting, dialled) = (Arc::clone(&waiting), dialled.clone());
        let dial = move || {
            std::iter::from_fn(|| waiting.lock().next()).all(|(index, target)| {
                dialled.send((index, peer::dial_plainly(&target.host, target.port.unwrap_or(port)))).is_ok()
            })
        };
        std::thread::Builder::new().spawn(dial).map_err(failed)?;
    }
    let mut roll = Roll::new(hub, targets, progress);
    let mut pending: HashMap<LinkId, PendingServer> = HashMap::new();
    while roll.is_open() {
        for (index, call) in calls.try_iter() {
            match call {
                Ok((stream, address)) => {
                    let link =
                        Link::client(stream, Some(key)).and_then(|link| hub.add(link)).map_err(failed)?;
                    let deadline = Instant::now() + timeout;
                    pending.insert(link, PendingServer { index, address, deadline, is_open: false });
                }
                Err(error) => drop(roll.ended.insert(index, Err(unreached(&error)))),
            }
        }
        let overdue = pending.iter().filter(|(_, server)| Instant::now() > server.deadline);
        let overdue = overdue.map(|(&link, _)| (link, LinkEvent::Ended(ControlError::Silent.into())));
        for (link, event) in overdue.collect::<Vec<_>>().into_iter().chain(hub.wait(TICK)) {
            let Some(server) = pending.get_mut(&link) else {
                roll.later.push((link, event));
                continue;
            };
            let join = match event {
                LinkEvent::Opened => {
                    server.is_open = true;
                    hub.send(link, &peer::request_for_agent());
                    continue;
                }
                LinkEvent::Message(frame) => match peer::refusal_of_agent(&frame) {
                    Some(Fault::Unsupported { .. }) => Err(members::another_version()),
                    Some(fault) => Err(unreached(&ConnectError::Declined(fault))),
                    None => join_in(&frame).map_err(|error| lost(&error)),
                },
                LinkEvent::Ended(why) if server.is_open => Err(lost(&control_error(why))),
                LinkEvent::Ended(HandshakeError::ServerIsOpen) => Err(members::open_server()),
                LinkEvent::Ended(rejection) => {
                    Err(unreached(&ConnectError::Rejected { address: server.address, rejection }))
                }
            };
            roll.end(server.index, link, join);
            pending.remove(&link);
        }
    }
    pending.into_keys().for_each(|link| hub.close(link));
    Ok(roll.attempts())
}
