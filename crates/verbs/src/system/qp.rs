//! Creating queue pairs and moving them between states.

use super::abi::{self, *};
use super::{Cq, Pd, Raw, check};
use crate::error::require;
use crate::provider::OTHER_CONTEXT;
use crate::{Connection, Error, QpCapacity, QpConfig, QpNumber, Result};
use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;
use zerocopy::transmute;

/// No query gives a device's inline limit, so a refused size is followed by these, which adapters are known to have.
const INLINE_STEPS: [u32; 12] = [912, 828, 512, 256, 236, 220, 128, 96, 64, 48, 32, 0];

pub(crate) struct Qp {
    pub(super) raw: Raw<ibv_qp>,
    /// Set where requests go through the `ibv_wr_*` calls.
    pub(super) extended: Option<Raw<ibv_qp_ex>>,
    pub(super) post_send: abi::PostSend,
    pub(super) post_recv: abi::PostRecv,
    pub(super) atomics: bool,
    capacity: QpCapacity,
    port: u8,
    _cqs: [Arc<Cq>; 2],
    pd: Arc<Pd>,
}

impl Qp {
    pub(crate) fn new(
        pd: &Arc<Pd>,
        send_cq: &Arc<Cq>,
        recv_cq: &Arc<Cq>,
        config: &QpConfig<'_>,
    ) -> Result<Self> {
        let context = &pd.context;
        if !Arc::ptr_eq(context, &send_cq.context) || !Arc::ptr_eq(context, &recv_cq.context) {
            return Err(OTHER_CONTEXT);
        }
        let wanted = config.capacity;
        let deepest = wanted.send_depth.max(wanted.recv_depth);
        require(deepest <= context.attr().max_queue_depth, "a deeper work queue than the device allows")?;
        // SAFETY: the context is open, and its operations never change.
        let (Some(post_send), Some(post_recv)) =
            (unsafe { ((*context.raw()).post_send, (*context.raw()).post_recv) })
        else {
            return Err(Error::errno("ibv_create_qp", libc::EOPNOTSUPP));
        };
        let attempt = |max_inline_data| {
            let cap = ibv_qp_cap {
                max_send_wr: wanted.send_depth,
                max_recv_wr: wanted.recv_depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
            };
            let attr = || ibv_qp_init_attr_ex {
                send_cq: send_cq.raw(),
                recv_cq: recv_cq.raw(),
                cap,
                qp_type: IBV_QPT_RC,
                ..Default::default()
            };
            let extended = if config.classic_post { None } else { create_extended(pd, attr()) };
            extended.map_or_else(|| create_classic(pd, attr()), Ok)
        };
        let mut created = attempt(wanted.max_inline);
        for step in INLINE_STEPS.into_iter().filter(|&step| step < wanted.max_inline) {
            created = created.or_else(|_| attempt(step));
        }
        let Created { raw, extended, cap } = created?;
        let mut qp = Self {
            raw,
            extended,
            post_send,
            post_recv,
            atomics: context.attr().atomics,
            capacity: QpCapacity {
                send_depth: cap.max_send_wr,
                recv_depth: cap.max_recv_wr,
                max_inline: cap.max_inline_data,
            },
            port: config.port,
            _cqs: [Arc::clone(send_cq), Arc::clone(recv_cq)],
            pd: Arc::clone(pd),
        };
        if let Err(error) = qp.init(config) {
            // SAFETY: the handle is dropped unused.
            unsafe { qp.destroy() };
            return Err(error);
        }
        Ok(qp)
    }

    pub(crate) fn number(&self) -> QpNumber {
        // SAFETY: the queue pair is alive, and its number never changes.
        QpNumber::new(unsafe { (*self.raw.get()).qp_num })
    }

    pub(crate) fn capacity(&self) -> QpCapacity {
        self.capacity
    }

    // Each transition below passes exactly the attributes that RC requires: one more or less is EINVAL.

    fn init(&mut self, config: &QpConfig<'_>) -> Result<()> {
        let remote = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
        let attr = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            pkey_index: config.pkey_index,
            port_num: config.port,
            qp_access_flags: config.remote_access.0 & remote,
            ..Default::default()
        };
        self.modify("ibv_modify_qp to INIT", attr, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
    }

    pub(crate) fn connect(&mut self, connection: &Connection) -> Result<()> {
        let path = &connection.path;
        let ah_attr = ibv_ah_attr {
            grh: path.global.map_or_else(Default::default, |route| ibv_global_route {
                dgid: transmute!(route.remote_gid.octets()),
                flow_label: route.flow_label,
                sgid_index: route.local_gid_index,
                hop_limit: route.hop_limit,
                traffic_class: route.traffic_class,
            }),
            dlid: path.remote_lid.0,
            sl: path.service_level,
            is_global: path.global.is_some().into(),
            port_num: self.port,
            ..Default::default()
        };
        let receive = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr,
            path_mtu: connection.mtu as u32,
            dest_qp_num: connection.remote_qp.get(),
            rq_psn: connection.remote_psn.get(),
            max_dest_rd_atomic: connection.responder_resources,
            min_rnr_timer: connection.min_rnr_timer,
            ..Default::default()
        };
        let peer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.modify(
            "ibv_modify_qp to RTR",
            receive,
            peer | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        )?;
        let send = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            sq_psn: connection.local_psn.get(),
            timeout: connection.ack_timeout,
            retry_cnt: connection.retries,
            rnr_retry: connection.rnr_retries,
            max_rd_atomic: connection.initiator_depth,
            ..Default::default()
        };
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify("ibv_modify_qp to RTS", send, IBV_QP_SQ_PSN | retries | IBV_QP_MAX_QP_RD_ATOMIC)
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.modify("ibv_modify_qp to ERR", ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, 0)
    }

    fn modify(&mut self, verb: &'static str, mut attr: ibv_qp_attr, mask: c_int) -> Result<()> {
        let modify = self.pd.context.library().ibv_modify_qp;
        // SAFETY: the queue pair is alive, and the attributes hold no pointers.
        check(verb, unsafe { modify(self.raw.get(), &mut attr, IBV_QP_STATE | mask) })
    }

    /// Returns whether the device has let go of its requests.
    ///
    /// # Safety
    /// The handle is not used again.
    pub(crate) unsafe fn destroy(&mut self) -> bool {
        // SAFETY: the queue pair has not been destroyed yet.
        unsafe { (self.pd.context.library().ibv_destroy_qp)(self.raw.get()) == 0 }
    }
}

struct Created {
    raw: Raw<ibv_qp>,
    extended: Option<Raw<ibv_qp_ex>>,
    cap: ibv_qp_cap,
}

fn create_classic(pd: &Pd, mut attr: ibv_qp_init_attr_ex) -> Result<Created> {
    // SAFETY: the attributes name live queues of the same context.
    let raw =
        Raw::new("ibv_create_qp", unsafe { (pd.context.library().ibv_create_qp)(pd.raw(), &mut attr) })?;
    Ok(Created { raw, extended: None, cap: attr.cap })
}

/// A device that lacks any of the operations refuses, and the classic call is used instead.
fn create_extended(pd: &Pd, mut attr: ibv_qp_init_attr_ex) -> Option<Created> {
    let context = &pd.context;
    let to_extended = context.library().ibv_qp_to_qp_ex?;
    attr.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    attr.pd = pd.raw();
    attr.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE
        | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
        | IBV_QP_EX_WITH_SEND
        | IBV_QP_EX_WITH_SEND_WITH_IMM
        | IBV_QP_EX_WITH_RDMA_READ;
    if context.attr().atomics {
        attr.send_ops_flags |= IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    }
    // SAFETY: the type is that member's, and the attributes name live objects of the same context.
    unsafe {
        let create = context.extended::<CreateQpEx>(before_context::CREATE_QP_EX)?;
        let raw = Raw(NonNull::new(create(context.raw(), &mut attr))?);
        let extended = NonNull::new(to_extended(raw.get())).map(Raw);
        Some(Created { raw, extended, cap: attr.cap })
    }
}
