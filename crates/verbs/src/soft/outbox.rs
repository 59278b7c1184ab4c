//! The soft device's outgoing packets, with their ICRCs, in batches for UDP segmentation offload.

use super::source_ports::with_port;
use super::wire::icrc::{self, Flow};
use super::wire::{MAX_OVERHEAD, Packet};
use std::collections::VecDeque;
use std::net::SocketAddr;

/// The most segments that every kernel with UDP segmentation takes in one send. It also bounds the
/// IPv4 identifications that soft uses.
pub(crate) const MAX_SEGMENTS: u16 = 64;
/// What fits in one UDP datagram of either family, before segmentation.
const MAX_BATCH_BYTES: usize = 65_507;
/// The outbox counts as full at this many bytes, which is small enough to stay in the processor's cache.
const HIGH_WATER: usize = 256 << 10;

/// Where a queue pair's packets go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Destination {
    pub(crate) address: SocketAddr,
    pub(crate) traffic_class: u8,
    pub(crate) hop_limit: u8,
    /// The UDP port to send from, unless that is the device's listening port.
    pub(crate) source_port: Option<u16>,
}

impl Destination {
    fn flow(&self, local: SocketAddr) -> Flow {
        Flow { from: with_port(local, self.source_port), to: self.address }
    }
}

/// Consecutive packets that one send can carry: all of one length, except that the last may be shorter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Batch {
    pub(crate) to: Destination,
    pub(crate) segment_len: usize,
    pub(crate) segments: u16,
    start: usize,
    len: usize,
}

impl Batch {
    fn takes(&self, to: &Destination, len: usize) -> bool {
        self.len == self.segment_len * usize::from(self.segments)
            && len <= self.segment_len
            && self.segments < MAX_SEGMENTS
            && self.len + len <= MAX_BATCH_BYTES
            && self.to == *to
    }
}

pub(crate) struct Outbox {
    local: SocketAddr,
    batching: bool,
    bytes: Vec<u8>,
    batches: VecDeque<Batch>,
}

impl Outbox {
    pub(crate) fn new(local: SocketAddr, batching: bool) -> Self {
        let bytes = Vec::with_capacity(HIGH_WATER + MAX_BATCH_BYTES + 64 * MAX_OVERHEAD);
        Self { local, batching, bytes, batches: VecDeque::new() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes.len() >= HIGH_WATER
    }

    pub(crate) fn push(&mut self, to: &Destination, packet: &Packet<'_>) {
        let start = self.bytes.len();
        packet.emit(&mut self.bytes);
        let len = self.bytes.len() - start + icrc::LEN;
        // Linux gives a batch's segments the IPv4 identifications 0, 1, 2...
        let id = match self.batches.back_mut() {
            Some(batch) if self.batching && batch.takes(to, len) => {
                batch.len += len;
                batch.segments += 1;
                batch.segments - 1
            }
            _ => {
                self.batches.push_back(Batch { to: *to, segment_len: len, segments: 1, start, len });
                0
            }
        };
        let icrc = icrc::compute(&to.flow(self.local), id, &self.bytes[start..]);
        self.bytes.extend_from_slice(&icrc);
    }

    pub(crate) fn oldest(&self) -> Option<&Batch> {
        self.batches.front()
    }

    /// The waiting batches, oldest first, each with its bytes.
    pub(crate) fn batches(&self) -> impl Iterator<Item = (&Batch, &[u8])> {
        self.batches.iter().map(|batch| (batch, &self.bytes[batch.start..][..batch.len]))
    }

    /// Forgets the oldest `count` batches.
    pub(crate) fn discard(&mut self, count: usize) {
        self.batches.drain(..count);
        if self.batches.is_empty() {
            self.bytes.clear();
        }
    }

    /// Makes each packet a send of its own, including those that are waiting.
    pub(crate) fn stop_batching(&mut self) {
        self.batching = false;
        for batch in std::mem::take(&mut self.batches) {
            let flow = batch.to.flow(self.local);
            for start in (batch.start..batch.start + batch.len).step_by(batch.segment_len) {
                let len = batch.segment_len.min(batch.start + batch.len - start);
                let (covered, trailer) = self.bytes[start..][..len].split_at_mut(len - icrc::LEN);
                trailer.copy_from_slice(&icrc::compute(&flow, 0, covered));
                self.batches.push_back(Batch { segment_len: len, segments: 1, start, len, ..batch });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::soft::wire::{Body, Position};
    use crate::{Psn, QpNumber};

    /// For each batch, the IPv4 identifications with which its packets verify.
    fn identifications(outbox: &Outbox) -> Vec<Vec<u16>> {
        let of = |(batch, bytes): (&Batch, &[u8])| {
            let flow = Flow { from: "127.0.0.1:50000".parse().unwrap(), to: batch.to.address };
            bytes
                .chunks(batch.segment_len)
                .map(|datagram| icrc::verify(&flow, 0, datagram).unwrap())
                .collect()
        };
        outbox.batches().map(of).collect()
    }

    #[test]
    fn a_longer_or_shorter_packet_ends_a_batch_and_unbatching_recomputes_icrcs() {
        let address = "127.0.0.1:4791".parse().unwrap();
        let mut outbox = Outbox::new(address, true);
        for len in [256, 256, 8, 8, 256] {
            let packet = Packet {
                dest_qp: QpNumber::new(1),
                psn: Psn::new(0),
                solicited: false,
                ack_request: false,
                body: Body::Send { position: Position { first: true, last: true }, immediate: None },
                payload: &[7; 256][..len],
            };
            let to = Destination { address, traffic_class: 0, hop_limit: 64, source_port: Some(50_000) };
            outbox.push(&to, &packet);
        }
        assert_eq!(identifications(&outbox), [vec![0, 1, 2], vec![0], vec![0]]);
        outbox.stop_batching();
        assert_eq!(identifications(&outbox), [[0]; 5]);
    }
}
