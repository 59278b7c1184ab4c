//! A simulated queue pair for the channel's tests, which trigger each delivery and completion themselves.

use crate::engine::{Engine, Sizes};
use crate::flow::{CONTROL_SLOTS, Flow, Post};
use crate::header::{Header, Kind};
use crate::wire::{Arrival, Half, Wire};
use crate::{Error, Result, Stats};
use rdmakit_verbs::Status;
use std::collections::VecDeque;
use std::hash::{Hash, Hasher};

/// Buffers hold one byte, so a message has as many pieces as bytes.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub(super) struct Byte(pub(super) [u8; 1]);

impl std::ops::Deref for Byte {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl std::ops::DerefMut for Byte {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

pub(super) type End = Engine<Sim>;

/// The counters affect no behaviour, so states that differ only in them are one state to the model checker.
impl Hash for Stats {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl Hash for Error {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        std::mem::discriminant(self).hash(hasher);
    }
}

#[derive(Clone, Debug, Hash)]
pub(super) struct Request {
    pub(super) post: Post,
    pub(super) payload: Option<(Byte, usize)>,
}

#[derive(Clone, Debug, Default, Hash)]
pub(super) struct Sim {
    pub(super) depth: usize,
    /// Every send whose slot has not been freed. The first `acked` are complete, and the first
    /// `delivered` have reached the peer.
    pub(super) sends: VecDeque<Request>,
    pub(super) acked: usize,
    pub(super) delivered: usize,
    pub(super) receives: usize,
    pub(super) arrived: VecDeque<Arrival<Byte>>,
    armed_send: bool,
    armed_recv: bool,
    event: bool,
    wakeups: [bool; 2],
    pub(super) failed: bool,
    pub(super) overflowed: bool,
    pub(super) met_rnr: bool,
    /// The broken design in which one window stands for both: each credit is reported as a retired
    /// send, and the completions of data are ignored. Holds the credits yet to be reported.
    pub(super) merged: Option<u32>,
}

/// Two connected ends.
pub(super) fn pair(depths: [u32; 2]) -> [End; 2] {
    [0, 1].map(|side| {
        let depth = depths[side];
        let sim = Sim { depth: depth as usize, receives: depth as usize, ..Sim::default() };
        let free = vec![Byte::default(); (depth - CONTROL_SLOTS) as usize];
        Engine::new(sim, Flow::new(depth, depths[1 - side], true), free, Sizes { piece: 1, max_message: 100 })
    })
}

impl Sim {
    pub(super) fn readable(&self, half: Half) -> bool {
        self.event || self.wakeups[half as usize]
    }

    /// Moves the oldest send that is on its way into `peer`. Returns whether there was one.
    pub(super) fn deliver(&mut self, peer: &mut Self) -> bool {
        let Some(Request { post, payload }) = self.sends.get_mut(self.delivered) else { return false };
        // Taking the byte leaves nothing stale to tell otherwise equal states apart.
        let payload = payload.as_mut().map(|(byte, len)| (std::mem::take(byte), *len));
        peer.inject(post.header.encode(), payload, post.solicited);
        self.delivered += 1;
        true
    }

    /// A send arrives, from a peer that may be honest or not.
    pub(super) fn inject(&mut self, immediate: Option<u32>, payload: Option<(Byte, usize)>, solicited: bool) {
        if self.receives == 0 {
            self.met_rnr = true;
            return;
        }
        self.receives -= 1;
        let (buffer, len) = payload.unwrap_or_default();
        self.arrived.push_back(Arrival { buffer, len, immediate });
        self.event |= solicited && std::mem::take(&mut self.armed_recv);
    }

    /// Completes the oldest delivered send. Returns whether there was one.
    pub(super) fn acknowledge(&mut self) -> bool {
        if self.acked == self.delivered {
            return false;
        }
        self.event |= self.sends[self.acked].post.signalled && std::mem::take(&mut self.armed_send);
        self.acked += 1;
        true
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.acked == self.sends.len()
    }

    /// The headers that have arrived and have not been polled.
    pub(super) fn unpolled(&self) -> impl Iterator<Item = Header> {
        self.arrived.iter().filter_map(|arrival| Header::decode(arrival.immediate).ok())
    }

    pub(super) fn on_the_way(&self) -> impl Iterator<Item = Header> {
        self.sends.iter().skip(self.delivered).map(|request| request.post.header)
    }

    fn working(&self) -> Result<()> {
        if self.failed { Err(Error::Transport(Status::FLUSHED)) } else { Ok(()) }
    }
}

pub(super) fn forged(kind: Kind, credits: u16) -> Option<u32> {
    Header { kind, credits }.encode()
}

impl Wire for Sim {
    type Buffer = Byte;

    fn post_send(&mut self, post: Post, payload: Option<(Byte, usize)>) -> Result<()> {
        if self.sends.len() == self.depth {
            self.overflowed = true;
            return Err(Error::Invalid("the send queue is full"));
        }
        self.sends.push_back(Request { post, payload });
        Ok(())
    }

    fn post_recv(&mut self, _: Byte) -> Result<()> {
        self.receives += 1;
        Ok(())
    }

    fn poll_send(&mut self, mut retired: impl FnMut(Option<Byte>)) -> Result<()> {
        let last = self.sends.iter().take(self.acked).rposition(|request| request.post.signalled);
        let count = last.map_or(0, |last| last + 1);
        (self.acked, self.delivered) = (self.acked - count, self.delivered - count);
        for Request { payload, .. } in self.sends.drain(..count) {
            if payload.is_none() || self.merged.is_none() {
                retired(payload.map(|(buffer, _)| buffer));
            }
        }
        (0..self.merged.as_mut().map_or(0, std::mem::take)).for_each(|_| retired(Some(Byte::default())));
        self.working()
    }

    fn poll_recv(&mut self, arrivals: &mut VecDeque<Arrival<Byte>>) -> Result<()> {
        let granted: u32 = self.unpolled().map(|header| u32::from(header.credits)).sum();
        self.merged = self.merged.map(|credits| credits + granted);
        arrivals.append(&mut self.arrived);
        self.working()
    }

    fn arm_send(&mut self) -> Result<()> {
        self.armed_send = true;
        Ok(())
    }

    fn arm_recv(&mut self) -> Result<()> {
        self.armed_recv = true;
        Ok(())
    }

    fn take_events(&mut self) -> Result<()> {
        self.event = false;
        Ok(())
    }

    fn set_wakeup(&mut self, half: Half, is_set: bool) {
        self.wakeups[half as usize] = is_set;
    }

    fn abort(&mut self) {
        self.failed = true;
    }
}
