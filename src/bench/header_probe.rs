//! `HeaderProbe`: shows each end the IP headers of the other's packets as they arrive, and so whether the
//! path rewrites the DSCP or clears the ECN bits, and how many routers it has.
//!
//! A reliable connection shows no header. A RoCE datagram (UD) does, where the device has those. Plain UDP
//! works on any device and covers more flows, but a switch may treat it differently from RoCE.

use super::adapter::Adapter;
use super::endpoint::{Endpoint, QueueSpec, WrId};
use super::udp::{HOP_LIMIT, ProbeSocket};
use super::{Address, ConnectionParams};
use crate::model::flows::{ArrivedHeader, FLOWS_PER_ROUND, labels};
use crate::model::{Fault, Features, Service};
use nix::sys::socket::{ControlMessageOwned, MsgFlags};
use rdmakit_verbs::{Access, Completion, MemoryRegion, SendRequest};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

const DATAGRAM_QPS: usize = 8;
/// The room for one datagram: the 40 bytes of its header, and a payload.
const SLOT: usize = 64;
const PAYLOAD: &[u8] = b"rdmakit";
/// The wait for stragglers, once the sender has said that it has finished.
const STRAGGLERS: Duration = Duration::from_millis(50);

/// Where an end receives the probes. `roce` has no queue pairs if its device has no UD.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeaderAddress {
    pub roce: Address,
    udp_port: Option<u16>,
}

pub struct HeaderProbe {
    adapter: Adapter,
    udp: Option<ProbeSocket>,
    datagrams: Option<(Endpoint, MemoryRegion)>,
    peer: Option<HeaderAddress>,
}

impl HeaderProbe {
    /// What cannot be set up is left out, and its headers stay unknown.
    pub fn new(adapter: Adapter) -> Self {
        let (udp, datagrams) = (ProbeSocket::open(&adapter, None, 0).ok(), datagram_queues(&adapter).ok());
        Self { adapter, udp, datagrams, peer: None }
    }

    pub fn address(&self) -> HeaderAddress {
        let roce = self.datagrams.as_ref().map(|(endpoint, _)| endpoint.address(None));
        let udp_port = self.udp.as_ref().and_then(ProbeSocket::port);
        HeaderAddress { roce: roce.unwrap_or_else(|| Address::of(&self.adapter)), udp_port }
    }

    pub fn connect(&mut self, peer: HeaderAddress, params: &ConnectionParams) {
        let labels: Vec<_> = labels(crate::random::flow_label()).take(DATAGRAM_QPS).collect();
        self.datagrams
            .take_if(|(endpoint, _)| endpoint.connect_with_labels(&peer.roce, params, &labels).is_err());
        self.peer = Some(peer);
    }

    /// Sends the probes. One that cannot be sent is like one that is lost.
    pub fn send(&mut self, traffic_class: u8) {
        if let Some((endpoint, region)) = &mut self.datagrams {
            for (index, qp) in endpoint.qps.iter_mut().enumerate() {
                let request =
                    region.slice(DATAGRAM_QPS * SLOT..DATAGRAM_QPS * SLOT + 8).map(SendRequest::send);
                let _ = request.and_then(|request| qp.post_send(&request.signalled(WrId::send(index, 0))));
            }
        }
        let Some(HeaderAddress { roce, udp_port: Some(port) }) = &self.peer else { return };
        for label in labels(crate::random::flow_label()).take(FLOWS_PER_ROUND) {
            let socket = ProbeSocket::open(&self.adapter, Some(label), traffic_class);
            let _ = socket
                .and_then(|socket| socket.send(SocketAddr::new(roce.gid.ip(), *port), HOP_LIMIT, PAYLOAD));
        }
    }

    /// The headers of the peer's probes. Call this once the peer has sent them.
    pub fn collect(&mut self) -> Vec<ArrivedHeader> {
        let Some(from) = self.peer.as_ref().map(|peer| peer.roce.gid.ip()) else { return Vec::new() };
        let expected = self.udp.as_ref().map_or(0, |_| FLOWS_PER_ROUND)
            + self.datagrams.as_ref().map_or(0, |_| DATAGRAM_QPS);
        let (mut headers, deadline) = (Vec::new(), Instant::now() + STRAGGLERS);
        loop {
            let is_last = Instant::now() > deadline;
            let plain = std::iter::from_fn(|| self.udp.as_ref()?.receive(MsgFlags::empty())).take(expected);
            let plain = plain.filter(|datagram| datagram.from == Some(from) && datagram.payload == PAYLOAD);
            headers.extend(plain.filter_map(|datagram| udp_header(&datagram.control)));
            if let Some((endpoint, region)) = &mut self.datagrams {
                let mut room = [Completion::default(); 2 * DATAGRAM_QPS];
                let done = endpoint.poll(&mut room).unwrap_or_default().iter().map(WrId::of);
                headers.extend(done.filter(|id| id.is_receive()).filter_map(|id| {
                    let mut header = [0; 40];
                    region.read_at(id.qp_index() * SLOT, &mut header).ok()?;
                    roce_header(&header, from)
                }));
            }
            if is_last || headers.len() >= expected {
                return headers;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn datagram_queues(adapter: &Adapter) -> Result<(Endpoint, MemoryRegion), Fault> {
    let spec = QueueSpec {
        qps: DATAGRAM_QPS as u32,
        send_depth: 1,
        is_measured: false,
        recv_depth: 1,
        inline: 0,
        remote_access: Access::NONE,
        events: false,
        features: Features { service: Service::Ud, classic_post: true, ..Features::default() },
    };
    let mut endpoint = Endpoint::new(adapter.clone(), &spec)?;
    let region = adapter.pd.register((DATAGRAM_QPS + 1) * SLOT, Access::LOCAL_WRITE)?;
    for (index, qp) in endpoint.qps.iter_mut().enumerate() {
        qp.post_recv(WrId::receive(index, 0), region.slice(index * SLOT..(index + 1) * SLOT)?)?;
    }
    Ok((endpoint, region))
}

fn udp_header(control: &[ControlMessageOwned]) -> Option<ArrivedHeader> {
    let (mut traffic_class, mut hop_limit) = (None, None);
    for message in control {
        match *message {
            ControlMessageOwned::Ipv4Tos(class) => traffic_class = Some(class),
            ControlMessageOwned::Ipv6TClass(class) => traffic_class = Some(class as u8),
            ControlMessageOwned::Ipv4Ttl(left) | ControlMessageOwned::Ipv6HopLimit(left) => {
                hop_limit = Some(left as u8)
            }
            _ => {}
        }
    }
    Some(ArrivedHeader {
        traffic_class: traffic_class?,
        routers: HOP_LIMIT.saturating_sub(hop_limit?),
        is_roce: false,
    })
}

/// Reads the 40 bytes before a datagram: an IPv6 header, or an IPv4 one in the last 20. A device that puts
/// anything else there does not have the sender's address in its place.
fn roce_header(bytes: &[u8; 40], from: IpAddr) -> Option<ArrivedHeader> {
    let (traffic_class, hop_limit) = match from {
        IpAddr::V4(from) if bytes[20] == 0x45 && bytes[32..36] == from.octets() => (bytes[21], bytes[28]),
        IpAddr::V6(from) if bytes[0] >> 4 == 6 && bytes[8..24] == from.octets() => {
            (bytes[0] << 4 | bytes[1] >> 4, bytes[7])
        }
        _ => return None,
    };
    Some(ArrivedHeader { traffic_class, routers: HOP_LIMIT.saturating_sub(hop_limit), is_roce: true })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_datagrams_header_counts_only_with_its_senders_address() {
        let (v4, v6) = (IpAddr::from([10, 0, 0, 1]), IpAddr::from([0xfd; 16]));
        let expected = Some(ArrivedHeader { traffic_class: 106, routers: 3, is_roce: true });
        let mut bytes = [0; 40];
        assert_eq!(roce_header(&bytes, v4), None);
        bytes[20..36].copy_from_slice(&[0x45, 106, 0, 60, 0, 0, 0x40, 0, 61, 17, 0, 0, 10, 0, 0, 1]);
        assert_eq!([roce_header(&bytes, v4), roce_header(&bytes, v6)], [expected, None]);
        bytes[..8].copy_from_slice(&[0x66, 0xa0, 0, 5, 0, 40, 17, 61]);
        bytes[8..24].fill(0xfd);
        assert_eq!(roce_header(&bytes, v6), expected);
    }
}
