//! The test adapter's queue pairs: making them within the profile's limits, resetting and destroying them.

use super::post::{Batch, Posted};
use super::reorder::UnreadWrites;
use super::srd::HeldRequests;
use super::{Handle, Locked, Nic, Owned};
use crate::abi::*;
use crate::link::Flow;
use crate::no_data::RawQp;
use crate::profile::Fabric;
use crate::rule::{Rule, Verb};
use crate::wire::{self, Envelope, Socket};
use nix::errno::Errno;
use nix::sys::socket::UnixAddr;
use rdmakit_verbs::internal_unstable_engine::{Core, Endpoint};
use std::collections::VecDeque;
use std::sync::Arc;

/// The operations of reliable connections: bit N is `ibv_wr_opcode` N.
const OPERATIONS: u64 = (1 << (IBV_WR_ATOMIC_FETCH_AND_ADD + 1)) - 1;

/// Where packets go, from RTR on.
pub(super) struct Route {
    pub(super) peer: UnixAddr,
    pub(super) envelope: Envelope,
    pub(super) flow: Flow,
    /// The UDP source port hashes to a path that drops everything.
    pub(super) is_dead: bool,
}

/// The part of a queue pair that a move to RESET clears.
#[derive(Default)]
pub(super) struct Queues {
    pub(super) attr: ibv_qp_attr,
    pub(super) route: Option<Route>,
    /// Requests whose completions the program cannot see yet.
    pub(super) sends: VecDeque<Posted>,
    /// How many of `sends` the engine has finished.
    pub(super) finished: usize,
    /// Unsignalled requests that have ended since the last completion.
    pub(super) unsignalled: u32,
    /// Slots that no poll has freed yet.
    pub(super) send_slots: u32,
    pub(super) recv_slots: u32,
    pub(super) batch: Option<Batch>,
    pub(super) unread_writes: UnreadWrites,
    pub(super) held: HeldRequests,
    /// The driver has more to send, as soon as the socket has room.
    pub(super) congested: bool,
}

pub(super) struct Qp {
    pub(super) raw: Owned<RawQp>,
    pub(super) number: u32,
    pub(super) context: Handle,
    pub(super) device: usize,
    pub(super) domain: Handle,
    /// The completion queues for sends and for receives.
    pub(super) cqs: [Handle; 2],
    pub(super) user: Handle,
    pub(super) cap: ibv_qp_cap,
    pub(super) signal_all: bool,
    pub(super) is_srd: bool,
    /// The `send_ops_flags`, if the queue pair was made for the `ibv_wr_*` calls.
    pub(super) operations: Option<u64>,
    pub(super) socket: Arc<Socket>,
    pub(super) endpoint: Endpoint,
    pub(super) queues: Queues,
    pub(super) unacknowledged: u32,
}

fn endpoint(core: &mut Core, domain: Handle, cap: &ibv_qp_cap) -> Verb<Endpoint> {
    Endpoint::new(core, domain.0 as u64, cap.max_send_wr, cap.max_recv_wr, cap.max_inline_data)
        .ok_or(Errno::ENOMEM)
}

impl Nic {
    /// Makes a queue pair, and writes what it granted to `attr`. `raw` holds any extended functions.
    pub(crate) fn create_qp(
        &mut self,
        attr: &mut ibv_qp_init_attr_ex,
        mut raw: ibv_qp_ex,
    ) -> Verb<*mut ibv_qp> {
        let (domain, cqs) = (attr.pd.into(), [attr.send_cq.into(), attr.recv_cq.into()]);
        let context = self.domains.get(domain)?.context;
        let device = self.contexts.get(context)?.device;
        for cq in cqs {
            let ours = self.cqs.get(cq)?.context == context;
            Rule::Handle.require(ours, "the completion queue belongs to another context")?;
        }
        let operations = self.check_features(attr)?;
        let cap = self.grant(&attr.cap)?;
        let (number, socket) = self.take_number()?;
        raw.qp_base = ibv_qp {
            context: context.pointer(),
            qp_context: attr.qp_context,
            pd: attr.pd,
            send_cq: attr.send_cq,
            recv_cq: attr.recv_cq,
            qp_num: number,
            qp_type: attr.qp_type,
            ..Default::default()
        };
        let qp = Qp {
            raw: Owned::new(RawQp::new(raw, self.settings.model, cap.max_send_wr, attr.sq_sig_all != 0)),
            number,
            context,
            device,
            domain,
            cqs,
            user: attr.qp_context.into(),
            cap,
            signal_all: attr.sq_sig_all != 0,
            is_srd: attr.qp_type == IBV_QPT_DRIVER,
            operations,
            socket: Arc::new(socket),
            endpoint: endpoint(&mut self.core, domain, &cap)?,
            queues: Queues::default(),
            unacknowledged: 0,
        };
        attr.cap = cap;
        self.driver.wake();
        Ok(self.qps.insert(qp.raw.get().cast(), qp))
    }

    fn check_features(&self, attr: &ibv_qp_init_attr_ex) -> Verb<Option<u64>> {
        let profile = self.profile();
        let offered = |has, what: &str| Rule::Unsupported.require_or(Errno::EOPNOTSUPP, has, what);
        let (kind, possible) = match profile.fabric {
            Fabric::Efa => (IBV_QPT_DRIVER, self.settings.efa_operations.send_ops_flags()),
            _ => (IBV_QPT_RC, OPERATIONS),
        };
        let is_modelled = attr.qp_type == kind && attr.srq.is_null();
        offered(is_modelled, "only RC, or SRD on EFA, with its own receive queue is modelled")?;
        let known = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        offered(attr.comp_mask & !known == 0, "an extended attribute of the queue pair")?;
        let operations =
            (attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0).then_some(attr.send_ops_flags);
        offered(operations.is_none_or(|wanted| wanted & !possible == 0), "an operation in send_ops_flags")?;
        Ok(operations)
    }

    fn grant(&self, wanted: &ibv_qp_cap) -> Verb<ibv_qp_cap> {
        let profile = self.profile();
        let (depth, entries) =
            (wanted.max_send_wr.max(wanted.max_recv_wr), wanted.max_send_sge.max(wanted.max_recv_sge));
        Rule::DeviceLimit.require(
            depth <= profile.max_depth && entries <= 1,
            format_args!(
                "depth {depth} with {entries} scatter entries; the limits are {} and 1",
                profile.max_depth
            ),
        )?;
        let room = self.qps.iter().len() < profile.max_qps as usize;
        Rule::DeviceLimit.require_or(Errno::ENOMEM, room, format_args!("max_qp is {}", profile.max_qps))?;
        Rule::InlineLimit.require(
            wanted.max_inline_data <= profile.max_inline,
            format_args!("{} bytes inline are more than {}", wanted.max_inline_data, profile.max_inline),
        )?;
        Ok(ibv_qp_cap {
            max_send_wr: profile.grant(wanted.max_send_wr),
            max_recv_wr: profile.grant(wanted.max_recv_wr),
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: wanted.max_inline_data,
        })
    }

    /// Claims a queue pair number by binding its socket, since other processes of this host have numbers too.
    fn take_number(&mut self) -> Verb<(u32, Socket)> {
        for _ in 0..1 << 16 {
            self.next_qp = self.next_qp.wrapping_add(1);
            let number = 0x100 + self.next_qp % 0xff_0000;
            match Socket::bind(&wire::address(self.settings, self.settings.host, number)?) {
                Err(Errno::EADDRINUSE) => {}
                bound => return Ok((number, bound?)),
            }
        }
        Err(Errno::ENOMEM)
    }

    pub(crate) fn is_extended(&mut self, qp: Handle) -> Verb<bool> {
        Ok(self.qps.get(qp)?.operations.is_some())
    }

    pub(crate) fn destroy_qp(nic: &mut Locked, handle: Handle) -> Verb {
        Self::await_acks(nic, |nic| Ok(nic.qps.get(handle)?.unacknowledged))?;
        nic.remove_qp(handle)
    }

    pub(super) fn remove_qp(&mut self, handle: Handle) -> Verb {
        self.forget_completions(handle)?;
        self.qps.remove(handle)?.endpoint.destroy(&mut self.core);
        self.contexts
            .values_mut()
            .for_each(|context| context.events.forget(|event| event.element == handle.0));
        self.driver.wake();
        Ok(())
    }

    pub(super) fn reset_qp(&mut self, handle: Handle) -> Verb {
        let qp = self.qps.get(handle)?;
        let fresh = endpoint(&mut self.core, qp.domain, &qp.cap)?;
        std::mem::replace(&mut qp.endpoint, fresh).destroy(&mut self.core);
        qp.queues = Queues::default();
        self.forget_completions(handle)
    }

    #[allow(unsafe_code)]
    fn forget_completions(&mut self, qp: Handle) -> Verb {
        if !self.profile().moves_data {
            // SAFETY: the queue pair is in the table, a completion queue in use cannot be destroyed, and on
            // this profile the program keeps both to one thread at a time.
            unsafe { RawQp::clear(self.qps.get(qp)?.raw.get()) };
        }
        self.cqs.values_mut().for_each(|cq| cq.entries.retain(|entry| entry.qp != qp));
        Ok(())
    }
}
