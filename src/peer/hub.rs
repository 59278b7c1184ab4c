//! All the connections of `mesh`'s coordinator, under one poll loop.
//!
//! The loop runs inside the owner's waits. One more thread runs it while the owner computes or is blocked
//! on its output, so that no agent gives up on a coordinator that is only busy.

use super::control::SILENCE;
use super::link::{Link, LinkEvent};
use crate::model::{ControlError, HandshakeError};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use parking_lot::Mutex;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(100);
/// A link that has carried nothing for this long gets a heartbeat. Rounds are shorter, so they need none.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A shorter stall of this process cannot make an agent give up.
const STALL: Duration = Duration::from_millis(2500);

/// Links are numbered from 0, in the order in which they were added.
pub type LinkId = usize;

struct Slot {
    link: Link,
    heard: Instant,
    spoke: Instant,
    awaits_room: bool,
}

struct Links {
    epoll: Epoll,
    slots: Vec<Option<Box<Slot>>>,
    ready: Vec<EpollEvent>,
    events: Vec<(LinkId, LinkEvent)>,
    scratch: Vec<u8>,
    served: Instant,
    swept: Instant,
    stall: Option<(Instant, Duration)>,
}

pub struct Hub(Arc<Mutex<Links>>);

impl Hub {
    pub fn start() -> io::Result<Self> {
        let links = Arc::new(Mutex::new(Links {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            slots: Vec::new(),
            ready: vec![EpollEvent::empty()],
            events: Vec::new(),
            scratch: vec![0; 1 << 16],
            served: Instant::now(),
            swept: Instant::now(),
            stall: None,
        }));
        let theirs = Arc::downgrade(&links);
        std::thread::Builder::new().name("heartbeat".into()).spawn(move || {
            while let Some(links) = theirs.upgrade() {
                if let Some(mut links) = links.try_lock().filter(|links| links.served.elapsed() > TICK) {
                    links.serve(Duration::ZERO);
                }
                drop(links);
                std::thread::sleep(TICK);
            }
        })?;
        Ok(Self(links))
    }

    pub fn add(&self, link: Link) -> io::Result<LinkId> {
        let (mut links, now) = (self.0.lock(), Instant::now());
        let id = links.slots.len();
        links.epoll.add(&link, EpollEvent::new(EpollFlags::EPOLLIN, id as u64))?;
        links.slots.push(Some(Slot { link, heard: now, spoke: now, awaits_room: false }.into()));
        links.flush(id);
        Ok(id)
    }

    /// A failure shows as the end of the link.
    pub fn send(&self, id: LinkId, message: &[u8]) {
        self.0.lock().send(id, message);
    }

    pub fn send_to_all(&self, message: &[u8]) {
        let mut links = self.0.lock();
        (0..links.slots.len()).for_each(|id| links.send(id, message));
    }

    pub fn close(&self, id: LinkId) {
        self.0.lock().remove(id);
    }

    /// The events that have come, or that come within `time`.
    pub fn wait(&self, time: Duration) -> Vec<(LinkId, LinkEvent)> {
        let mut links = self.0.lock();
        let time = if links.events.is_empty() { time.min(TICK) } else { Duration::ZERO };
        links.serve(time);
        std::mem::take(&mut links.events)
    }

    /// Keeps events for the next wait.
    pub fn put_back(&self, events: Vec<(LinkId, LinkEvent)>) {
        self.0.lock().events.splice(..0, events);
    }

    /// The links on which nothing, not even a heartbeat, has arrived for `time`.
    pub fn quiet_links(&self, time: Duration) -> Vec<LinkId> {
        let links = self.0.lock();
        let is_quiet = |slot: &Slot| links.served.saturating_duration_since(slot.heard) > time;
        (0..links.slots.len()).filter(|&id| links.slots[id].as_deref().is_some_and(is_quiet)).collect()
    }

    /// How many bytes of the program that `--copy` sends the link has yet to take.
    pub fn uncopied(&self, id: LinkId) -> usize {
        self.0.lock().slots[id].as_ref().map_or(0, |slot| slot.link.uncopied())
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().slots.iter().all(Option::is_none)
    }

    /// When this process last resumed after not running, as after SIGSTOP or heavy swapping, and how long
    /// it had not run.
    pub fn last_stall(&self) -> Option<(Instant, Duration)> {
        let mut links = self.0.lock();
        links.note_time();
        links.stall
    }
}

impl Links {
    fn note_time(&mut self) -> Instant {
        let now = Instant::now();
        if now - self.served > STALL {
            self.stall = Some((now, now - self.served));
        }
        self.served = now;
        now
    }

    fn remove(&mut self, id: LinkId) -> Option<Box<Slot>> {
        let slot = self.slots[id].take()?;
        // A child that is being started holds a copy of the descriptor, so closing it would not be enough.
        let _ = self.epoll.delete(&slot.link);
        Some(slot)
    }

    fn end(&mut self, id: LinkId, why: HandshakeError) {
        if let Some(mut slot) = self.remove(id) {
            let _ = slot.link.flush();
            self.events.push((id, LinkEvent::Ended(why)));
        }
    }

    fn send(&mut self, id: LinkId, message: &[u8]) {
        let Some(slot) = &mut self.slots[id] else { return };
        slot.spoke = self.served;
        match slot.link.queue(message) {
            Ok(()) => self.flush(id),
            Err(error) => self.end(id, error.into()),
        }
    }

    fn flush(&mut self, id: LinkId) {
        let Some(slot) = &mut self.slots[id] else { return };
        // A failed write is ignored, since the peer's last messages may still be waiting to be read.
        let awaits_room = slot.link.flush().is_ok() && slot.link.has_unsent();
        if std::mem::replace(&mut slot.awaits_room, awaits_room) != awaits_room {
            let room = if awaits_room { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
            let wanted = &mut EpollEvent::new(EpollFlags::EPOLLIN | room, id as u64);
            if let Err(error) = self.epoll.modify(&slot.link, wanted) {
                self.end(id, ControlError::from(io::Error::from(error)).into());
            }
        }
    }

    fn serve(&mut self, time: Duration) {
        // With room for every link, all that has arrived is read before any link is found silent.
        self.ready.resize(self.slots.len() + 1, EpollEvent::empty());
        let polled = self.note_time();
        let Ok(count) = self.epoll.wait(&mut self.ready, time.as_millis() as u16) else { return };
        let now = self.note_time();
        for index in 0..count {
            let id = self.ready[index].data() as LinkId;
            let Some(slot) = &mut self.slots[id] else { continue };
            match slot.link.receive(&mut self.scratch, &mut |event| self.events.push((id, event))) {
                Ok(true) => slot.heard = now,
                Ok(false) => {}
                Err(why) => self.end(id, why),
            }
            self.flush(id);
        }
        if now - self.swept >= TICK {
            self.swept = now;
            for id in 0..self.slots.len() {
                let Some(slot) = self.slots[id].as_ref().filter(|slot| slot.link.is_open()) else { continue };
                if polled.saturating_duration_since(slot.heard) > SILENCE {
                    self.end(id, ControlError::Silent.into());
                } else if now - slot.spoke >= HEARTBEAT {
                    self.send(id, &[]);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::peer::handshake;
    use crate::peer::key::Key;
    use crate::peer::pipe::{Deadline, Duplex};
    use std::os::unix::net::UnixStream;

    #[test]
    fn a_link_and_an_ordinary_connection_exchange_long_messages() {
        let (key, (near, far)) = (Key::generate().unwrap(), UnixStream::pair().unwrap());
        let (hub, deadline) = (Hub::start().unwrap(), Deadline::of(Duration::from_secs(60)));
        let id = hub.add(Link::server(near, Some(&key)).unwrap()).unwrap();
        // Nobody waits on the hub meanwhile, so its own thread answers.
        let caller = handshake::as_client(Duplex::of_socket(far).unwrap(), Some(&key), 0, deadline).unwrap();
        let long = "x".repeat(300_000);
        hub.send(id, format!("\"{long}\"").as_bytes());
        assert_eq!(caller.receive::<String>(deadline).unwrap(), long);
        caller.send(&"y".repeat(100_000)).unwrap();
        drop(caller);
        let mut events = Vec::new();
        while !hub.is_empty() {
            events.extend(hub.wait(deadline.slice().unwrap()).into_iter().map(|(_, event)| event));
        }
        events.extend(hub.wait(Duration::ZERO).into_iter().map(|(_, event)| event));
        let [LinkEvent::Opened, LinkEvent::Message(message), LinkEvent::Ended(_)] = &events[..] else {
            panic!("{} events", events.len())
        };
        assert_eq!(message.len(), 100_002);
    }
}
