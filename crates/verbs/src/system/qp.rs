//! Creating libibverbs' queue pairs and moving them between states.

use super::abi::{self, *};
use super::{Cq, Pd, Raw, check};
use crate::error::require;
use crate::provider::OTHER_CONTEXT;
use crate::qp::Posting;
use crate::{Connection, Error, QpCapacity, QpConfig, QpNumber, QpType, Result, SrdAttr};
use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;
use zerocopy::transmute;

/// Adapters' known inline limits. No query gives a device's, so after a refusal these are tried in turn.
const INLINE_STEPS: [u32; 12] = [912, 828, 512, 256, 236, 220, 128, 96, 64, 48, 32, 0];

/// The makers whose providers post a list correctly through the `ibv_wr_*` calls: mlx5 under both its ids,
/// hns and rxe. Broadcom's offers the calls too, but writes a header for only the last request of a list.
const EXTENDED_POST_VENDORS: [u32; 4] = [0x02c9, 0x15b3, 0x19e5, 0xff_ffff];

pub(crate) struct Qp {
    pub(super) raw: Raw<ibv_qp>,
    /// Set where requests go through the `ibv_wr_*` calls.
    pub(super) extended: Option<Raw<ibv_qp_ex>>,
    pub(super) post_send: abi::PostSend,
    pub(super) post_recv: abi::PostRecv,
    pub(super) atomics: bool,
    pub(super) kind: QpType,
    /// What the device offers, if this is an SRD queue pair.
    pub(crate) srd: Option<SrdAttr>,
    /// Where a UD or SRD queue pair's datagrams go, once it is connected.
    pub(super) destination: Option<(Raw<ibv_ah>, QpNumber)>,
    capacity: QpCapacity,
    port: u8,
    _cqs: [Arc<Cq>; 2],
    pub(super) pd: Arc<Pd>,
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
        let srd = match config.kind {
            QpType::Srd { .. } => Some(context.query_srd()?.ok_or(Error::unsupported("SRD outside EFA"))?),
            _ => None,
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
                srq: config.shared_receives.map_or(std::ptr::null_mut(), |queue| queue.shared.handle.raw()),
                qp_type: match config.kind {
                    QpType::Rc => IBV_QPT_RC,
                    QpType::Uc => IBV_QPT_UC,
                    QpType::Ud { .. } => IBV_QPT_UD,
                    QpType::Srd { .. } => IBV_QPT_DRIVER,
                },
                ..Default::default()
            };
            if let Some(srd) = srd {
                let mut attr = attr();
                let (raw, extended) = super::efa::create_qp(pd, srd, &mut attr)?;
                return Ok(Created { raw, extended: Some(extended), cap: attr.cap });
            }
            let classic = config.kind != QpType::Rc
                || match config.posting {
                    Posting::Classic => true,
                    Posting::ExtendedIfSound => !EXTENDED_POST_VENDORS.contains(&context.attr().vendor_id),
                    #[cfg(feature = "internal-unstable")]
                    Posting::ExtendedIfOffered => false,
                };
            let extended = if classic { None } else { create_extended(pd, send_cq.domain_for(pd), attr()) };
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
            kind: config.kind,
            srd,
            destination: None,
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

    pub(crate) fn is_extended(&self) -> bool {
        self.extended.is_some()
    }

    // Each transition below passes exactly the attributes that its type requires: one more or less is EINVAL.

    fn init(&mut self, config: &QpConfig<'_>) -> Result<()> {
        let remote = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
        let (qkey, rights) = match self.kind {
            QpType::Ud { qkey } | QpType::Srd { qkey } => (qkey, IBV_QP_QKEY),
            _ => (0, IBV_QP_ACCESS_FLAGS),
        };
        let attr = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            qkey,
            pkey_index: config.pkey_index,
            port_num: config.port,
            qp_access_flags: config.remote_access.0 & remote,
            ..Default::default()
        };
        self.modify("ibv_modify_qp to INIT", attr, IBV_QP_PKEY_INDEX | IBV_QP_PORT | rights)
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
            path_mtu: connection.mtu.code(),
            dest_qp_num: connection.remote_qp.get(),
            rq_psn: connection.remote_psn.get(),
            max_dest_rd_atomic: connection.responder_resources,
            min_rnr_timer: connection.min_rnr_timer,
            ..Default::default()
        };
        let peer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        let (to_receive, to_send) = match self.kind {
            QpType::Rc => {
                (peer | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER, retries | IBV_QP_MAX_QP_RD_ATOMIC)
            }
            QpType::Uc => (peer, 0),
            QpType::Ud { .. } | QpType::Srd { .. } => {
                self.aim(ah_attr, connection.remote_qp)?;
                (0, if self.srd.is_some_and(|srd| srd.rnr_retries) { IBV_QP_RNR_RETRY } else { 0 })
            }
        };
        self.modify("ibv_modify_qp to RTR", receive, to_receive)?;
        let send = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            sq_psn: connection.local_psn.get(),
            timeout: connection.ack_timeout,
            retry_cnt: connection.retries,
            rnr_retry: connection.rnr_retries,
            max_rd_atomic: connection.initiator_depth,
            ..Default::default()
        };
        self.modify("ibv_modify_qp to RTS", send, IBV_QP_SQ_PSN | to_send)
    }

    /// Sets where a datagram queue pair's requests go.
    pub(super) fn aim(&mut self, mut path: ibv_ah_attr, remote_qp: QpNumber) -> Result<()> {
        require(self.destination.is_none(), "the queue pair is connected already")?;
        // SAFETY: the domain is alive, and the attributes hold no pointers.
        let ah = unsafe { (self.pd.context.library().ibv_create_ah)(self.pd.raw(), &mut path) };
        self.destination = Some((Raw::new("ibv_create_ah", ah)?, remote_qp));
        Ok(())
    }

    /// Aims a UD queue pair at the sender of a datagram, given its completion and its routing header.
    pub(crate) fn aim_at_sender(&mut self, mut arrival: ibv_wc, header: [u8; 40]) -> Result<()> {
        require(self.destination.is_none(), "the queue pair is connected already")?;
        let create = self.pd.context.library().ibv_create_ah_from_wc;
        let create = create.ok_or(Error::unsupported("ibv_create_ah_from_wc"))?;
        let mut header: [u64; 5] = transmute!(header);
        // SAFETY: the domain is alive, and the call only reads the completion and the whole header.
        let ah = unsafe { create(self.pd.raw(), &mut arrival, &mut header, self.port) };
        self.destination = Some((Raw::new("ibv_create_ah_from_wc", ah)?, QpNumber::new(arrival.src_qp)));
        Ok(())
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.modify("ibv_modify_qp to ERR", ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, 0)
    }

    pub(super) fn modify(&mut self, verb: &'static str, attr: ibv_qp_attr, mask: c_int) -> Result<()> {
        self.set(verb, attr, IBV_QP_STATE | mask)
    }

    pub(super) fn set(&mut self, verb: &'static str, mut attr: ibv_qp_attr, mask: c_int) -> Result<()> {
        let modify = self.pd.context.library().ibv_modify_qp;
        // SAFETY: the queue pair is alive, and the attributes hold no pointers.
        check(verb, unsafe { modify(self.raw.get(), &mut attr, mask) })
    }

    /// Returns whether the device has let go of its requests.
    ///
    /// # Safety
    /// The handle is not used again.
    pub(crate) unsafe fn destroy(&mut self) -> bool {
        let library = self.pd.context.library();
        // SAFETY: the queue pair has not been destroyed yet, and once it is, no request names the address.
        unsafe {
            let destroyed = (library.ibv_destroy_qp)(self.raw.get()) == 0;
            if let Some((ah, _)) = self.destination.take().filter(|_| destroyed) {
                (library.ibv_destroy_ah)(ah.get());
            }
            destroyed
        }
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

/// Makes a queue pair for the `ibv_wr_*` calls, in `domain`, which is `pd` or a parent domain of it. `None`
/// if the device lacks any of the operations.
fn create_extended(pd: &Pd, domain: *mut ibv_pd, mut attr: ibv_qp_init_attr_ex) -> Option<Created> {
    let context = &pd.context;
    let to_extended = context.library().ibv_qp_to_qp_ex?;
    attr.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    attr.pd = domain;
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
