//! The control session of one pair of `mesh`, between two hosts that may have no path but the one under test.
//!
//! The coordinator relays the addresses of an RDMA channel, which then carries the session's messages. If the
//! channel cannot be made, fails or falls silent, the coordinator relays the messages too, from the first
//! that did not arrive. So a healthy pair costs it little, and a dead one is still diagnosed.

use super::control::{Relay, TAG_LEN};
use super::handshake;
use crate::bench::{Adapters, Address, ChannelEndpoint, ConnectionParams, PortSelection};
use crate::model::{ControlError, Host};
use crate::path::Path;
use parking_lot::Mutex;
use rdmakit_channel::{Config, Error};
use serde::{Deserialize, Serialize};
use snow::{HandshakeState, StatelessTransportState};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// How long the server may take to answer an offer. It can block for seconds on a neighbour that is silent.
const ACCEPT_TIME: Duration = Duration::from_secs(10);
/// How long the channel's first answer may take.
const FIRST_ANSWER: Duration = Duration::from_secs(1);
/// How long the channel may be silent later on, beyond the time of a measurement.
const LATER_ANSWERS: Duration = Duration::from_secs(3);
/// How long a wait on the channel goes without a look at the relay.
const SLICE: Duration = Duration::from_millis(20);
/// A poll of the channel costs system calls, so a measuring loop gets one only this often.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// What the coordinator relays. Each part comes with a body, which is JSON or empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    /// The client's first part. Its sender defines the body, which may hold an [`Offer`].
    Open,
    /// The server's end of the channel, or `null`.
    Accept,
    /// The session's message with this number. An empty one ends the session.
    Message(usize),
    /// The sender has given up the channel, after receiving this many messages.
    Fallback(usize),
}

/// One end of the channel, and its half of the Noise handshake that keeps other hosts of the fabric out.
#[derive(Serialize, Deserialize)]
struct ChannelEnd {
    address: Address,
    noise: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub struct Offer {
    at: PortSelection,
    params: ConnectionParams,
    client: ChannelEnd,
}

/// The devices that an agent keeps open for its tunnels.
pub struct TunnelDevices(Mutex<Adapters>);

impl Default for TunnelDevices {
    fn default() -> Self {
        Self(Adapters::on_any_udp_port().into())
    }
}

impl TunnelDevices {
    fn endpoint(
        &self,
        at: &PortSelection,
        params: &ConnectionParams,
        peer: Option<&Address>,
    ) -> Option<ChannelEndpoint> {
        let mut adapters = self.0.lock();
        // A device that was reset must be opened anew.
        let adapter = adapters.attach(at).inspect_err(|_| *adapters = Adapters::on_any_udp_port()).ok()?;
        drop(adapters);
        let mut config = Config::default();
        (config.depth, config.buffer_size, config.max_message) = (8, 4096, u16::MAX.into());
        let params = ConnectionParams { mtu: params.mtu.min(adapter.active_mtu()), ..*params };
        ChannelEndpoint::new(adapter, config, &params, peer).ok()
    }
}

/// A tunnel's way through the coordinator. The tunnel ends when the sender of `inbox` is dropped.
pub struct RelayEnds {
    pub send: SendPart,
    pub inbox: Receiver<(Part, Vec<u8>)>,
}

pub type SendPart = Box<dyn Fn(Part, &[u8]) -> Result<(), ControlError> + Send>;

struct Direct {
    endpoint: ChannelEndpoint,
    noise: StatelessTransportState,
}

struct State {
    relay: RelayEnds,
    direct: Option<Direct>,
    sent: Vec<Vec<u8>>,
    received: usize,
    /// On the client, how long the channel may be silent once it has answered.
    patience: Option<Duration>,
    active: Instant,
    polled: Instant,
}

pub struct Tunnel(Mutex<State>);

impl Tunnel {
    fn new(relay: RelayEnds, direct: Option<Direct>, patience: Option<Duration>) -> Self {
        let (active, polled) = (Instant::now(), Instant::now());
        Self(Mutex::new(State { relay, direct, sent: Vec::new(), received: 0, patience, active, polled }))
    }

    /// Opens a tunnel, with a channel on `path` if one is given. `opening` makes the body of [`Part::Open`].
    /// `measuring` is how long one measurement of the session takes.
    pub fn client(
        relay: RelayEnds,
        path: Option<(&Path, &TunnelDevices)>,
        measuring: Duration,
        opening: &dyn Fn(Option<Offer>) -> Vec<u8>,
    ) -> Result<Self, ControlError> {
        let prepare = |(path, devices): (&Path, &TunnelDevices)| {
            let params = ConnectionParams::of(path);
            let endpoint = devices.endpoint(&PortSelection::of(path, Host::Local), &params, None)?;
            let mut noise = start_noise(true)?;
            let client = ChannelEnd::of(&endpoint, &mut noise)?;
            Some((Offer { at: PortSelection::of(path, Host::Remote), params, client }, (endpoint, noise)))
        };
        let (offer, ours) = path.and_then(prepare).unzip();
        (relay.send)(Part::Open, &opening(offer))?;
        let Some((mut endpoint, mut noise)) = ours else { return Ok(Self::new(relay, None, None)) };
        let connect = |(_, body): (Part, Vec<u8>)| {
            serde_json::from_slice::<ChannelEnd>(&body).ok()?.connect(&mut endpoint, &mut noise)?;
            Some(Direct { endpoint, noise: noise.into_stateless_transport_mode().ok()? })
        };
        let direct = relay.inbox.recv_timeout(ACCEPT_TIME).ok().and_then(connect);
        if direct.is_none() {
            (relay.send)(Part::Fallback(0), &[])?;
        }
        Ok(Self::new(relay, direct, Some(measuring + LATER_ANSWERS)))
    }

    /// Tells the server over the channel that the session is over, so that it frees its device at once. The
    /// coordinator says so too, but only with the next orders.
    pub fn finish(&self) {
        let state = &mut *self.0.lock();
        let number = state.sent.len();
        match &mut state.direct {
            Some(direct) => drop(direct.send(number, &[])),
            None => drop((state.relay.send)(Part::Message(number), &[])),
        }
    }

    pub fn server(
        relay: RelayEnds,
        offer: Option<Offer>,
        devices: &TunnelDevices,
    ) -> Result<Self, ControlError> {
        let Some(Offer { at, params, client }) = offer else { return Ok(Self::new(relay, None, None)) };
        let accept = || {
            let mut endpoint = devices.endpoint(&at, &params, Some(&client.address))?;
            let mut noise = start_noise(false)?;
            client.connect(&mut endpoint, &mut noise)?;
            let ours = ChannelEnd::of(&endpoint, &mut noise)?;
            Some((ours, Direct { endpoint, noise: noise.into_stateless_transport_mode().ok()? }))
        };
        let (ours, direct) = accept().unzip();
        (relay.send)(Part::Accept, &serde_json::to_vec(&ours).unwrap_or_default())?;
        Ok(Self::new(relay, direct, None))
    }
}

/// The handshake needs no key, since the coordinator's connections carry it.
fn start_noise(initiator: bool) -> Option<HandshakeState> {
    handshake::start(None, [handshake::preamble(None); 2], initiator).ok()
}

impl ChannelEnd {
    fn of(endpoint: &ChannelEndpoint, noise: &mut HandshakeState) -> Option<Self> {
        Some(Self { address: endpoint.address(), noise: handshake::next_frame(noise).ok()? })
    }

    fn connect(&self, endpoint: &mut ChannelEndpoint, noise: &mut HandshakeState) -> Option<()> {
        noise.read_message(&self.noise, &mut []).ok()?;
        endpoint.connect(&self.address).ok().map(drop)
    }
}

/// Each call gives `None` if the channel has failed.
impl Direct {
    fn send(&mut self, number: usize, message: &[u8]) -> Option<()> {
        let mut frame = vec![0; message.len() + TAG_LEN];
        self.noise.write_message(number as u64, message, &mut frame).ok()?;
        let channel = self.endpoint.channel().ok()?;
        channel.set_timeout(Some(FIRST_ANSWER));
        channel.send(&frame).ok()
    }

    fn receive(&mut self, number: usize, wait: Duration) -> Option<Option<Vec<u8>>> {
        let channel = self.endpoint.channel().ok()?;
        channel.set_timeout(Some(wait));
        let frame = match channel.recv() {
            Err(Error::TimedOut) => return Some(None),
            received => received.ok()??,
        };
        let mut message = vec![0; frame.len()];
        let len = self.noise.read_message(number as u64, frame, &mut message).ok()?;
        message.truncate(len);
        Some(Some(message))
    }
}

impl State {
    fn fall_back(&mut self) -> Result<(), ControlError> {
        self.direct.take().map_or(Ok(()), |_| (self.relay.send)(Part::Fallback(self.received), &[]))
    }

    fn next_relayed(&mut self, wait: Duration) -> Result<Option<Vec<u8>>, ControlError> {
        match self.relay.inbox.recv_timeout(wait) {
            Ok((Part::Message(number), body)) if number == self.received => return Ok(Some(body)),
            Ok((Part::Fallback(arrived), _)) => {
                self.fall_back()?;
                for (number, message) in self.sent.iter().enumerate().skip(arrived) {
                    (self.relay.send)(Part::Message(number), message)?;
                }
            }
            // A message that overtook a lost one comes again after it.
            Ok(_) | Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Err(ControlError::Closed),
        }
        Ok(None)
    }

    fn next_direct(&mut self, wait: Duration) -> Result<Option<Vec<u8>>, ControlError> {
        let Some(direct) = &mut self.direct else { return Ok(None) };
        let patience = self.patience.map(|later| if self.received == 0 { FIRST_ANSWER } else { later });
        match direct.receive(self.received, wait) {
            Some(None) if patience.is_none_or(|patience| self.active.elapsed() < patience) => Ok(None),
            Some(Some(message)) => Ok(Some(message)),
            _ => self.fall_back().map(|()| None),
        }
    }
}

impl Relay for Tunnel {
    fn send(&self, message: Vec<u8>) -> Result<(), ControlError> {
        let state = &mut *self.0.lock();
        let number = state.sent.len();
        match state.direct.as_mut().map(|direct| direct.send(number, &message)) {
            Some(Some(())) => {}
            Some(None) => state.fall_back()?,
            None => (state.relay.send)(Part::Message(number), &message)?,
        }
        state.sent.push(message);
        state.active = Instant::now();
        Ok(())
    }

    fn receive(&self, wait: Duration) -> Result<Option<Vec<u8>>, ControlError> {
        let (state, start) = (&mut *self.0.lock(), Instant::now());
        if wait.is_zero() && start - state.polled < POLL_INTERVAL {
            return Ok(None);
        }
        state.polled = start;
        loop {
            let left = wait.saturating_sub(start.elapsed());
            let relayed = state.next_relayed(if state.direct.is_some() { Duration::ZERO } else { left })?;
            let message = if relayed.is_some() { relayed } else { state.next_direct(left.min(SLICE))? };
            if message.as_ref().is_some_and(Vec::is_empty) {
                return Err(ControlError::Closed);
            } else if message.is_some() {
                (state.received, state.active) = (state.received + 1, Instant::now());
            }
            if message.is_some() || start.elapsed() >= wait {
                return Ok(message);
            }
        }
    }
}

#[cfg(test)]
mod tests;
