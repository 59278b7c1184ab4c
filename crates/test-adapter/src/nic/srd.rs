//! EFA's SRD on the test adapter: address handles, the rules for its requests, and shuffled delivery.
//!
//! The reliable-connection engine carries the packets, so a queue pair has one peer: the first that it sends
//! to or hears from.

use super::qp::{Qp, Route};
use super::{Handle, Nic, Owned, Payload, Request};
use crate::abi::*;
use crate::port::Port;
use crate::profile::Fabric;
use crate::rule::{Rule, Verb};
use crate::settings::EfaOperations;
use crate::wire::{self, Envelope};
use nix::errno::Errno;
use rdmakit_verbs::Psn;
use std::time::{Duration, Instant};

/// How long a request waits for later ones to be shuffled with.
const HOLD: Duration = Duration::from_micros(300);
const MAX_RDMA_SIZE: u32 = 1 << 30;

pub(super) struct AddressHandle {
    _raw: Owned<ibv_ah>,
    pub(super) domain: Handle,
    envelope: Envelope,
}

/// Where an SRD request goes.
#[derive(Clone, Copy)]
pub(crate) struct Destination {
    pub(crate) ah: Handle,
    pub(crate) qp: u32,
    pub(crate) qkey: u32,
}

/// Requests that have been posted and have not left yet.
#[derive(Default)]
pub(super) struct HeldRequests {
    pub(super) requests: Vec<Request>,
    pub(super) due: Option<Instant>,
}

impl EfaOperations {
    /// The `send_ops_flags` that a queue pair may have.
    pub(super) fn send_ops_flags(self) -> u64 {
        let reads = u64::from(self >= Self::Reads) << IBV_WR_RDMA_READ;
        let writes =
            u64::from(self >= Self::Writes) * (1 << IBV_WR_RDMA_WRITE | 1 << IBV_WR_RDMA_WRITE_WITH_IMM);
        1 << IBV_WR_SEND | 1 << IBV_WR_SEND_WITH_IMM | reads | writes
    }
}

/// The attributes that a transition of an SRD queue pair needs, and those that it allows besides.
pub(super) fn attributes_of(from: u32, to: u32) -> Option<(i32, i32)> {
    const PORT: i32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
    Some(match (from, to) {
        (IBV_QPS_RESET, IBV_QPS_INIT) => (PORT, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, PORT),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY | IBV_QP_RNR_RETRY),
        (IBV_QPS_RTS, IBV_QPS_RTS) => (0, IBV_QP_CUR_STATE | IBV_QP_QKEY),
        (_, IBV_QPS_RESET) | (IBV_QPS_INIT.., IBV_QPS_ERR) => (0, 0),
        _ => return None,
    })
}

impl Qp {
    /// Connects the engine to the queue pair numbered `peer`, to which packets carry `envelope`.
    fn adopt_peer(&mut self, port: &mut Port, envelope: Envelope, peer: u32) -> Verb {
        let attr = &mut self.queues.attr;
        let (mtu, qkey) = (port.settings.mtu, attr.qkey);
        let envelope = Envelope { source_qp: self.number, mtu, pkey: 0xffff, qkey, ..envelope };
        (attr.dest_qp_num, attr.qp_access_flags) = (peer, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ);
        // The device has time-outs of its own, and no limit on outstanding reads.
        (attr.timeout, attr.retry_cnt, attr.rnr_retry, attr.min_rnr_timer) = (14, 7, 7, 12);
        (attr.sq_psn, attr.max_rd_atomic, attr.max_dest_rd_atomic) = (0, 16, 16);
        let peer = wire::address(port.settings, envelope.target_host(), peer)?;
        self.socket.pair_with(&peer);
        self.queues.route = Some(Route { is_dead: false, peer, envelope, flow: port.link.flow(0) });
        self.endpoint.start_responder(Psn::new(0));
        self.endpoint.start_requester(Psn::new(0));
        self.configure()
    }

    /// Takes the sender of the first packet for the peer, and checks each packet's Q_Key. A read or a write
    /// is refused unless an address handle names the sender, which `known` says.
    pub(super) fn admit_srd(&mut self, port: &mut Port, arrived: &Envelope, known: bool) -> Verb {
        arrived.reaches(port)?;
        let is_ready = matches!(self.queues.attr.qp_state, IBV_QPS_RTR | IBV_QPS_RTS);
        if is_ready && self.queues.route.is_none() {
            let back = Envelope { source: arrived.target, target: arrived.source, one_sided: 0, ..*arrived };
            self.adopt_peer(port, back, arrived.source_qp)?;
        }
        Rule::Srd.require(
            known || arrived.one_sided == 0,
            "the target of a read or a write needs an address handle",
        )?;
        Rule::Srd.require(!is_ready || arrived.qkey == self.queues.attr.qkey, "the two ends' Q_Keys differ")
    }
}

impl Nic {
    pub(crate) fn efa_attr(&mut self, context: Handle) -> Verb<efadv_device_attr> {
        self.contexts.get(context)?;
        let (profile, operations) = (self.profile(), self.settings.efa_operations);
        Rule::Unsupported.require_or(Errno::EOPNOTSUPP, profile.fabric == Fabric::Efa, "this is not EFA")?;
        let offered = |least, capability| if operations >= least { capability } else { 0 };
        Ok(efadv_device_attr {
            max_sq_wr: profile.max_depth,
            max_rq_wr: profile.max_depth,
            max_sq_sge: 1,
            max_rq_sge: 1,
            inline_buf_size: profile.max_inline as u16,
            device_caps: EFADV_DEVICE_ATTR_CAPS_RNR_RETRY
                | offered(EfaOperations::Reads, EFADV_DEVICE_ATTR_CAPS_RDMA_READ)
                | offered(EfaOperations::Writes, EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE),
            max_rdma_size: offered(EfaOperations::Reads, MAX_RDMA_SIZE),
            ..Default::default()
        })
    }

    pub(crate) fn create_ah(&mut self, domain: Handle, path: &ibv_ah_attr) -> Verb<*mut ibv_ah> {
        let is_efa = self.profile().fabric == Fabric::Efa;
        Rule::Unsupported.require_or(
            Errno::EOPNOTSUPP,
            is_efa,
            "address handles are modelled only on EFA",
        )?;
        let context = self.domains.get(domain)?.context;
        let envelope = self.ports[self.contexts.get(context)?.device].resolve(path)?;
        let raw = Owned::new(ibv_ah { context: context.pointer(), pd: domain.pointer(), handle: 0 });
        Ok(self.address_handles.insert(raw.get(), AddressHandle { _raw: raw, domain, envelope }))
    }

    pub(crate) fn destroy_ah(&mut self, ah: Handle) -> Verb {
        self.address_handles.remove(ah).map(drop)
    }

    /// Whether an address handle of the queue pair's domain names its peer, or anyone if it has none yet.
    pub(super) fn knows_peer(&mut self, qp: Handle) -> Verb<bool> {
        let qp = self.qps.get(qp)?;
        let peer = qp.queues.route.as_ref().map(|route| route.envelope.target);
        let names_it =
            |ah: &AddressHandle| ah.domain == qp.domain && peer.is_none_or(|gid| gid == ah.envelope.target);
        Ok(self.address_handles.find(names_it).is_some())
    }

    /// Checks a batch against EFA's rules, and holds it back to be shuffled with what follows.
    pub(super) fn post_srd(&mut self, handle: Handle, batch: Vec<Request>, now: Instant) -> Verb {
        let most_sent = self.profile().max_message;
        let qp = self.qps.get(handle)?;
        qp.require_send_slots(qp.queues.held.requests.len() + batch.len())?;
        for request in &batch {
            let is_send = matches!(request.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM);
            Rule::Srd.require(
                qp.signal_all || request.flags & IBV_SEND_SIGNALED != 0,
                "a request is unsignalled",
            )?;
            let plain = request.flags & (IBV_SEND_FENCE | IBV_SEND_SOLICITED) == 0;
            Rule::Srd.require(plain, "a request is fenced or solicited")?;
            Rule::Srd.require(
                is_send || !matches!(request.payload, Payload::Inline(_)),
                "only a send can be inline",
            )?;
            request.check(self.settings.profile, if is_send { most_sent } else { MAX_RDMA_SIZE })?;
            let to = request
                .destination
                .ok_or_else(|| Rule::Srd.refuse(Errno::EINVAL, "a request has no address"))?;
            let envelope = self.address_handles.get(to.ah)?.envelope;
            if qp.queues.route.is_none() {
                qp.adopt_peer(&mut self.ports[qp.device], envelope, to.qp)?;
            }
            let route = qp.queues.route.as_mut().ok_or(Errno::EINVAL)?;
            let is_peer = (route.envelope.target, qp.queues.attr.dest_qp_num) == (envelope.target, to.qp);
            Rule::Unsupported.require_or(
                Errno::EOPNOTSUPP,
                is_peer,
                "an SRD queue pair with several peers",
            )?;
            route.envelope.qkey = to.qkey;
            route.envelope.one_sided |= u32::from(!is_send);
        }
        qp.queues.held.requests.extend(batch);
        let due = *qp.queues.held.due.get_or_insert(now + HOLD);
        self.driver.schedule(Some(due), false);
        Ok(())
    }

    /// Gives the engine the held requests, in another order, once they are due.
    pub(super) fn release_held(&mut self, handle: Handle, now: Instant) -> Verb {
        let held = &mut self.qps.get(handle)?.queues.held;
        if held.due.take_if(|due| *due <= now).is_none() {
            return Ok(());
        }
        let mut requests = std::mem::take(&mut held.requests);
        if requests.len() > 1 {
            Rule::Shuffled.report("a request overtook an earlier one");
        }
        // Every other request in reverse, and then the rest: no run of two keeps its order.
        requests.reverse();
        let (first, second): (Vec<_>, Vec<_>) =
            requests.iter().enumerate().partition(|(index, _)| index % 2 == 0);
        first.into_iter().chain(second).try_for_each(|(_, request)| self.enqueue(handle, request, now))
    }
}
