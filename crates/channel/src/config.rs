//! A channel's settings, and what they cost in memory.

use crate::flow::CONTROL_SLOTS;
use crate::{Error, Result};
use rdmakit_verbs::Buffer;
use std::ops::RangeInclusive;
use std::time::Duration;

pub(crate) const DEPTHS: RangeInclusive<u32> = CONTROL_SLOTS + 1..=1 << 15;
pub(crate) const BUFFER_SIZES: RangeInclusive<usize> = 64..=1 << 30;

/// The largest page that a host is likely to have.
const PAGE: u64 = 64 << 10;
/// Room for a send, a receive and their two completions in an adapter's own format.
const QUEUE_ENTRY: u64 = 1 << 10;

/// How a call waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// The call sleeps until the device raises an event.
    Event,
    /// The call spins, for the lowest latency. The halves' descriptors do not signal readiness.
    BusyPoll,
}

/// Which device [`Channel::connect`](crate::Channel::connect) and [`Listener`](crate::Listener) use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The device that has the set-up connection's local address, or else an active InfiniBand port. Never
    /// the built-in device.
    Auto,
    /// As `Auto`, among the ports of the device with this name.
    Named(String),
    /// The built-in software device, on the set-up connection's local address.
    Soft,
}

/// The settings of one end. The two ends need not agree on any.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The depth of each work queue, 4 to 32768; 32 by default. All but 3 carry data.
    pub depth: u32,
    /// The size of each buffer, 64 bytes to 1 GiB; 64 KiB by default. Longer messages travel in pieces.
    pub buffer_size: usize,
    /// The longest message that this end accepts; 16 MiB by default.
    pub max_message: usize,
    /// [`Mode::Event`] by default.
    pub mode: Mode,
    /// The limit on each blocking call on the channel. By default there is none, and a call
    /// waits for as long as the peer lives.
    pub timeout: Option<Duration>,
    /// On RoCE v2 the IP traffic class: four times the DSCP.
    pub traffic_class: u8,
    /// The service level, 0 to 15.
    pub service_level: u8,
    /// The device; [`DeviceChoice::Auto`] by default.
    pub device: DeviceChoice,
    /// The limit on connecting and on the handshake; 10 s by default.
    pub setup_timeout: Duration,
    /// How long the peer's host may be silent before it counts as dead;
    /// 20 s by default, and rounded up to a multiple of 4 s.
    pub keepalive: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            depth: 32,
            buffer_size: 64 << 10,
            max_message: 16 << 20,
            mode: Mode::Event,
            timeout: None,
            traffic_class: 0,
            service_level: 0,
            device: DeviceChoice::Auto,
            setup_timeout: Duration::from_secs(10),
            keepalive: Duration::from_secs(20),
        }
    }
}

impl Config {
    /// The most bytes that a channel holds for its reader, whatever the peer does: the receive
    /// buffers, and one message joined from pieces.
    pub fn receive_memory(&self) -> u64 {
        self.buffers(self.depth).saturating_add(self.max_message as u64)
    }

    /// The bytes that a channel locks on an adapter: its send and receive buffers, and an allowance
    /// for the queues, whose real size only the driver knows.
    pub fn locked_memory(&self) -> u64 {
        let buffers = self.buffers(self.depth.saturating_mul(2).saturating_sub(CONTROL_SLOTS));
        buffers.saturating_add(u64::from(self.depth) * QUEUE_ENTRY + 4 * PAGE)
    }

    fn buffers(&self, count: u32) -> u64 {
        let alignment = Buffer::ALIGNMENT as u64;
        (self.buffer_size as u64).div_ceil(alignment).saturating_mul(alignment * u64::from(count))
    }

    pub(crate) fn check(&self) -> Result<()> {
        let rules = [
            (DEPTHS.contains(&self.depth), "a channel's depth is 4 to 32768"),
            (BUFFER_SIZES.contains(&self.buffer_size), "a channel's buffers hold 64 bytes to 1 GiB"),
            (self.max_message > 0, "the longest message cannot be 0 bytes"),
            (self.service_level < 16, "a service level is 0 to 15"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(Error::Invalid(rule)))
    }
}
