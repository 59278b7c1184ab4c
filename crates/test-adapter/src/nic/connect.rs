//! The test adapter's `ibv_modify_qp` and `ibv_query_qp`: checks each state transition and its attributes.

#![allow(unsafe_code)]

use super::device::mtu_code;
use super::qp::{Qp, Route};
use super::{Handle, Nic};
use crate::abi::*;
use crate::port::Port;
use crate::profile::GidType;
use crate::rule::{Rule, Verb};
use crate::wire::{self, Envelope};
use nix::errno::Errno;
use rdmakit_verbs::{Connection, Lid, Mtu, Path, Psn, QpNumber, udp_source_port};
use std::ffi::c_int;
use std::time::Instant;

/// Adapters raise a short ACK time-out to a minimum of their own. This minimum, 67 ms, also keeps a peer that
/// is waiting for a processor from looking dead.
const MIN_TIMEOUT: u8 = 14;

/// The attributes that a transition needs, and those that it allows besides, for reliable connections.
fn attributes_of(from: u32, to: u32) -> Option<(c_int, c_int)> {
    const PORT: c_int = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    const PEER: c_int = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
    const RESPONDER: c_int = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    const RETRIES: c_int = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
    const LIVE: c_int = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;
    Some(match (from, to) {
        (IBV_QPS_RESET, IBV_QPS_INIT) => (PORT, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, PORT),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (PEER | RESPONDER, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (IBV_QP_SQ_PSN | RETRIES | IBV_QP_MAX_QP_RD_ATOMIC, LIVE),
        (IBV_QPS_RTS, IBV_QPS_RTS) => (0, LIVE),
        (_, IBV_QPS_RESET) | (IBV_QPS_INIT.., IBV_QPS_ERR) => (0, 0),
        _ => return None,
    })
}

fn state_name(state: u32) -> &'static str {
    ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"].get(state as usize).unwrap_or(&"an unknown state")
}

/// `old` with the members of `given` that `mask` names.
fn merge(mut old: ibv_qp_attr, given: &ibv_qp_attr, mask: c_int) -> ibv_qp_attr {
    macro_rules! take {
        ($($bit:ident => $member:ident,)*) => { $(if mask & $bit != 0 { old.$member = given.$member; })* };
    }
    take! {
        IBV_QP_STATE => qp_state,
        IBV_QP_ACCESS_FLAGS => qp_access_flags,
        IBV_QP_PKEY_INDEX => pkey_index,
        IBV_QP_PORT => port_num,
        IBV_QP_QKEY => qkey,
        IBV_QP_AV => ah_attr,
        IBV_QP_PATH_MTU => path_mtu,
        IBV_QP_TIMEOUT => timeout,
        IBV_QP_RETRY_CNT => retry_cnt,
        IBV_QP_RNR_RETRY => rnr_retry,
        IBV_QP_RQ_PSN => rq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC => max_rd_atomic,
        IBV_QP_MIN_RNR_TIMER => min_rnr_timer,
        IBV_QP_SQ_PSN => sq_psn,
        IBV_QP_MAX_DEST_RD_ATOMIC => max_dest_rd_atomic,
        IBV_QP_DEST_QPN => dest_qp_num,
    }
    old
}

fn check_transition(is_srd: bool, from: u32, to: u32, mask: c_int) -> Verb {
    let attributes_of = if is_srd { super::srd::attributes_of } else { attributes_of };
    let names = format_args!("{} to {}", state_name(from), state_name(to));
    let (needed, allowed) = attributes_of(from, to).ok_or_else(|| {
        Rule::Transition.refuse(Errno::EINVAL, format_args!("there is no move from {names}"))
    })?;
    let (missing, extra) = (needed & !mask, mask & !(needed | allowed | IBV_QP_STATE));
    Rule::Attributes.require(
        missing | extra == 0,
        format_args!("{names}: mask bits {missing:#x} are missing, {extra:#x} extra"),
    )
}

fn check_values(attr: &ibv_qp_attr, port: &Port) -> Verb {
    const ACCESS: u32 = (IBV_ACCESS_REMOTE_ATOMIC << 1) - 1;
    let profile = port.settings.profile;
    for (fits, member) in [
        (attr.port_num == 1, "port_num"),
        (attr.qp_access_flags & !ACCESS == 0, "qp_access_flags"),
        (attr.dest_qp_num < 1 << 24, "dest_qp_num"),
        (attr.timeout < 32 && attr.min_rnr_timer < 32, "timeout or min_rnr_timer"),
        (attr.retry_cnt < 8 && attr.rnr_retry < 8, "retry_cnt or rnr_retry"),
    ] {
        Rule::AttributeRange.require(fits, format_args!("{member} is out of range"))?;
    }
    let in_table = port.pkey(attr.pkey_index).is_some();
    Rule::PkeyIndex.require(in_table, format_args!("the table has no slot {}", attr.pkey_index))?;
    let (limits, asked) = (
        (profile.initiator_depth, profile.responder_resources),
        (attr.max_rd_atomic, attr.max_dest_rd_atomic),
    );
    Rule::ReadDepth.require(
        asked.0 <= limits.0 && asked.1 <= limits.1,
        format_args!(
            "max_rd_atomic and max_dest_rd_atomic are {asked:?}, and the device's limits {limits:?}"
        ),
    )
}

fn route(attr: &ibv_qp_attr, number: u32, port: &mut Port) -> Verb<Route> {
    let active = port.settings.mtu;
    Rule::PathMtu.require(
        (IBV_MTU_256..=mtu_code(active)).contains(&attr.path_mtu),
        format_args!("MTU code {} does not lie between 256 bytes and the port's {active}", attr.path_mtu),
    )?;
    let pkey = port.pkey(attr.pkey_index).unwrap_or(0);
    Rule::PkeyIndex.require(pkey & 0x7fff != 0, format_args!("slot {} is empty", attr.pkey_index))?;
    let envelope =
        Envelope { source_qp: number, mtu: 128 << attr.path_mtu, pkey, ..port.resolve(&attr.ah_attr)? };
    let peer = wire::address(port.settings, envelope.target_host(), attr.dest_qp_num)?;
    let label = attr.ah_attr.grh.flow_label;
    // Without a label the port comes from the queue pairs' numbers, so each new queue pair draws a path.
    let source_port = udp_source_port(match label {
        1.. if port.settings.honours_flow_labels => label,
        _ => (number ^ attr.dest_qp_num << 12).wrapping_mul(0x9e37_79b9) >> 12,
    });
    let is_dead = envelope.gid_type == GidType::RoceV2 as u8
        && port.settings.dead_path.is_some_and(|(dead, paths)| source_port % paths == dead);
    Ok(Route { peer, envelope, flow: port.link.flow(label), is_dead })
}

impl Qp {
    /// Passes the checked attributes to the engine.
    pub(super) fn configure(&mut self) -> Verb {
        let attr = &self.queues.attr;
        self.endpoint.allow(attr.qp_access_flags);
        let Some(route) = &self.queues.route else { return Ok(()) };
        let mtu = Mtu::try_from(route.envelope.mtu).or(Err(Errno::EINVAL))?;
        let (peer, ours, theirs) =
            (QpNumber::new(attr.dest_qp_num), Psn::new(attr.sq_psn), Psn::new(attr.rq_psn));
        let mut connection = Connection::new(Path::lid(Lid(0)), mtu, peer, ours, theirs);
        connection.initiator_depth = attr.max_rd_atomic;
        connection.responder_resources = attr.max_dest_rd_atomic;
        connection.ack_timeout = if attr.timeout == 0 { 0 } else { attr.timeout.max(MIN_TIMEOUT) };
        (connection.retries, connection.rnr_retries) = (attr.retry_cnt, attr.rnr_retry);
        connection.min_rnr_timer = attr.min_rnr_timer;
        self.endpoint.configure(&connection).or(Err(Errno::EINVAL))
    }

    /// Updates the state in the program's `ibv_qp`. As in libibverbs, only a modify and a query do that.
    fn publish_state(&self) {
        // SAFETY: the struct is ours, and a program does not read the member during those calls.
        unsafe { (*self.raw.get()).verbs.qp_base.state = self.queues.attr.qp_state };
    }
}

impl Nic {
    pub(crate) fn modify_qp(&mut self, handle: Handle, given: &ibv_qp_attr, mask: c_int) -> Verb {
        let qp = self.qps.get(handle)?;
        let port = &mut self.ports[qp.device];
        let (from, attr) = (qp.queues.attr.qp_state, merge(qp.queues.attr, given, mask));
        check_transition(qp.is_srd, from, attr.qp_state, mask)?;
        match attr.qp_state {
            IBV_QPS_RESET => self.reset_qp(handle)?,
            IBV_QPS_ERR => {
                qp.queues.attr = attr;
                qp.endpoint.flush(&mut self.core);
                self.advance(handle, Instant::now())?;
            }
            _ if qp.is_srd => qp.queues.attr = attr,
            to => {
                check_values(&attr, port)?;
                if to == IBV_QPS_RTR {
                    let route = qp.queues.route.insert(route(&attr, qp.number, port)?);
                    qp.socket.pair_with(&route.peer);
                    qp.endpoint.start_responder(Psn::new(attr.rq_psn));
                } else if from == IBV_QPS_RTR {
                    qp.endpoint.start_requester(Psn::new(attr.sq_psn));
                }
                qp.queues.attr = attr;
                qp.configure()?;
            }
        }
        self.qps.get(handle).map(|qp| qp.publish_state())
    }

    pub(crate) fn query_qp(&mut self, handle: Handle) -> Verb<(ibv_qp_attr, ibv_qp_init_attr)> {
        let qp = self.qps.get(handle)?;
        qp.publish_state();
        let init = ibv_qp_init_attr {
            qp_context: qp.user.pointer(),
            send_cq: qp.cqs[0].pointer(),
            recv_cq: qp.cqs[1].pointer(),
            srq: std::ptr::null_mut(),
            cap: qp.cap,
            qp_type: if qp.is_srd { IBV_QPT_DRIVER } else { IBV_QPT_RC },
            sq_sig_all: qp.signal_all.into(),
        };
        Ok((ibv_qp_attr { cur_qp_state: qp.queues.attr.qp_state, cap: qp.cap, ..qp.queues.attr }, init))
    }
}
