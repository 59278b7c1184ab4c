//! The layouts and constants of libibverbs' ABI, under their C names.
//!
//! The macros also record every size, offset and value, and `abi_check` compares those with the real
//! headers. C enums are integers here, because newer libraries return values that we do not know.
//! Fields whose names start with an underscore only hold a place.

#![allow(non_camel_case_types)]

use libc::{pthread_cond_t, pthread_mutex_t};
use std::ffi::{c_char, c_int, c_void};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub(crate) const $name: $type = $value;)*
        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

/// A field may name the C member that it stands for, where that lies inside a union or a nested struct.
macro_rules! structs {
    ($($(#[$meta:meta])* struct $name:ident { $($field:ident $(as $member:literal)?: $type:ty,)* })*) => {
        $($(#[$meta])* #[repr(C)] pub(crate) struct $name { $(pub(crate) $field: $type,)* })*
        #[cfg(test)]
        pub(super) const STRUCTS: &[super::abi_check::Layout] = &[$(super::abi_check::Layout {
            name: stringify!($name),
            size: size_of::<$name>(),
            fields: &[$(super::abi_check::Field {
                names: &[stringify!($field) $(, $member)?],
                offset: std::mem::offset_of!($name, $field),
                size: size_of::<$type>(),
            }),*],
        }),*];
    };
}

constants! {
    IBV_TRANSPORT_IB: c_int = 0;
    IBV_TRANSPORT_IWARP: c_int = 1;
    IBV_ATOMIC_NONE: u32 = 0;
    IBV_PORT_DOWN: u32 = 1;
    IBV_PORT_INIT: u32 = 2;
    IBV_PORT_ARMED: u32 = 3;
    IBV_PORT_ACTIVE: u32 = 4;
    IBV_PORT_ACTIVE_DEFER: u32 = 5;
    IBV_LINK_LAYER_UNSPECIFIED: u8 = 0;
    IBV_LINK_LAYER_INFINIBAND: u8 = 1;
    IBV_LINK_LAYER_ETHERNET: u8 = 2;
    IBV_QPF_GRH_REQUIRED: u8 = 1;
    IBV_GID_TYPE_IB: u32 = 0;
    IBV_GID_TYPE_ROCE_V1: u32 = 1;
    IBV_GID_TYPE_ROCE_V2: u32 = 2;
    IBV_EVENT_CQ_ERR: u32 = 0;
    IBV_EVENT_QP_FATAL: u32 = 1;
    IBV_EVENT_QP_REQ_ERR: u32 = 2;
    IBV_EVENT_QP_ACCESS_ERR: u32 = 3;
    IBV_EVENT_DEVICE_FATAL: u32 = 8;
    IBV_EVENT_PORT_ACTIVE: u32 = 9;
    IBV_EVENT_PORT_ERR: u32 = 10;
    IBV_EVENT_LID_CHANGE: u32 = 11;
    IBV_EVENT_PKEY_CHANGE: u32 = 12;
    IBV_EVENT_GID_CHANGE: u32 = 18;
    IBV_ACCESS_LOCAL_WRITE: u32 = 1;
    IBV_ACCESS_REMOTE_WRITE: u32 = 1 << 1;
    IBV_ACCESS_REMOTE_READ: u32 = 1 << 2;
    IBV_ACCESS_REMOTE_ATOMIC: u32 = 1 << 3;
    IBV_ACCESS_ZERO_BASED: u32 = 1 << 5;
    IBV_ACCESS_ON_DEMAND: u32 = 1 << 6;
    IBV_ACCESS_RELAXED_ORDERING: u32 = 1 << 20;
    IBV_WC_WITH_IMM: u32 = 1 << 1;
    IBV_WC_EX_WITH_BYTE_LEN: u64 = 1;
    IBV_WC_EX_WITH_IMM: u64 = 1 << 1;
    IBV_WC_EX_WITH_QP_NUM: u64 = 1 << 2;
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP: u64 = 1 << 7;
    IBV_CQ_INIT_ATTR_MASK_FLAGS: u32 = 1;
    IBV_CREATE_CQ_ATTR_SINGLE_THREADED: u32 = 1;
    IBV_WC_RECV: u32 = 1 << 7;
    IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE: u32 = 1;
    IBV_ADVISE_MR_FLAG_FLUSH: u32 = 1;
    IBV_QPT_RC: u32 = 2;
    IBV_QPT_UC: u32 = 3;
    IBV_QPT_UD: u32 = 4;
    IBV_QPT_DRIVER: u32 = 0xff;
    EFADV_QP_DRIVER_TYPE_SRD: u32 = 0;
    EFADV_DEVICE_ATTR_CAPS_RDMA_READ: u32 = 1;
    EFADV_DEVICE_ATTR_CAPS_RNR_RETRY: u32 = 1 << 1;
    EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE: u32 = 1 << 3;
    IBV_QPS_INIT: u32 = 1;
    IBV_QPS_RTR: u32 = 2;
    IBV_QPS_RTS: u32 = 3;
    IBV_QPS_ERR: u32 = 6;
    IBV_QP_STATE: c_int = 1;
    IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    IBV_QP_PORT: c_int = 1 << 5;
    IBV_QP_QKEY: c_int = 1 << 6;
    IBV_QP_AV: c_int = 1 << 7;
    IBV_QP_PATH_MTU: c_int = 1 << 8;
    IBV_QP_TIMEOUT: c_int = 1 << 9;
    IBV_QP_RETRY_CNT: c_int = 1 << 10;
    IBV_QP_RNR_RETRY: c_int = 1 << 11;
    IBV_QP_RQ_PSN: c_int = 1 << 12;
    IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    IBV_QP_SQ_PSN: c_int = 1 << 16;
    IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    IBV_QP_DEST_QPN: c_int = 1 << 20;
    IBV_QP_INIT_ATTR_PD: u32 = 1;
    IBV_QP_INIT_ATTR_SEND_OPS_FLAGS: u32 = 1 << 6;
    IBV_QP_EX_WITH_RDMA_WRITE: u64 = 1;
    IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM: u64 = 1 << 1;
    IBV_QP_EX_WITH_SEND: u64 = 1 << 2;
    IBV_QP_EX_WITH_SEND_WITH_IMM: u64 = 1 << 3;
    IBV_QP_EX_WITH_RDMA_READ: u64 = 1 << 4;
    IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP: u64 = 1 << 5;
    IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD: u64 = 1 << 6;
    IBV_WR_RDMA_WRITE: u32 = 0;
    IBV_WR_RDMA_WRITE_WITH_IMM: u32 = 1;
    IBV_WR_SEND: u32 = 2;
    IBV_WR_SEND_WITH_IMM: u32 = 3;
    IBV_WR_RDMA_READ: u32 = 4;
    IBV_WR_ATOMIC_CMP_AND_SWP: u32 = 5;
    IBV_WR_ATOMIC_FETCH_AND_ADD: u32 = 6;
    IBV_SEND_FENCE: u32 = 1;
    IBV_SEND_SIGNALED: u32 = 1 << 1;
    IBV_SEND_SOLICITED: u32 = 1 << 2;
    IBV_SEND_INLINE: u32 = 1 << 3;
    RDMA_PS_TCP: c_int = 0x106;
    RDMA_PS_UDP: c_int = 0x111;
    RDMA_OPTION_ID: c_int = 0;
    RDMA_OPTION_ID_TOS: c_int = 0;
    RDMA_CM_EVENT_ADDR_RESOLVED: u32 = 0;
    RDMA_CM_EVENT_ROUTE_RESOLVED: u32 = 2;
    RDMA_CM_EVENT_CONNECT_REQUEST: u32 = 4;
    RDMA_CM_EVENT_CONNECT_RESPONSE: u32 = 5;
    RDMA_CM_EVENT_UNREACHABLE: u32 = 7;
    RDMA_CM_EVENT_REJECTED: u32 = 8;
    RDMA_CM_EVENT_ESTABLISHED: u32 = 9;
    RDMA_CM_EVENT_DISCONNECTED: u32 = 10;
    RDMA_CM_EVENT_DEVICE_REMOVAL: u32 = 11;
}

pub(crate) enum ibv_pd {}
pub(crate) enum ibv_ah {}
pub(crate) enum ibv_srq {}
pub(crate) enum ibv_td {}

type Unused = *const c_void;
pub(crate) type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
pub(crate) type ReqNotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
pub(crate) type PostSend =
    unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;
pub(crate) type PostRecv =
    unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;
pub(crate) type QueryPort = unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int;
pub(crate) type CreateQpEx = unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp;
pub(crate) type PostSrqRecv =
    unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;
pub(crate) type CreateCqEx =
    unsafe extern "C" fn(*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex;
pub(crate) type AllocTd = unsafe extern "C" fn(*mut ibv_context, *mut ibv_td_init_attr) -> *mut ibv_td;
pub(crate) type DeallocTd = unsafe extern "C" fn(*mut ibv_td) -> c_int;
pub(crate) type AllocParentDomain =
    unsafe extern "C" fn(*mut ibv_context, *mut ibv_parent_domain_init_attr) -> *mut ibv_pd;
pub(crate) type AllocDm = unsafe extern "C" fn(*mut ibv_context, *mut ibv_alloc_dm_attr) -> *mut ibv_dm;
pub(crate) type FreeDm = unsafe extern "C" fn(*mut ibv_dm) -> c_int;
pub(crate) type RegDmMr = unsafe extern "C" fn(*mut ibv_pd, *mut ibv_dm, u64, usize, u32) -> *mut ibv_mr;
pub(crate) type AdviseMr = unsafe extern "C" fn(*mut ibv_pd, u32, u32, *mut ibv_sge, u32) -> c_int;

/// `abi_compat` holds this when a `verbs_context` lies just before the `ibv_context`.
pub(crate) const EXTENDED: usize = usize::MAX;

/// The members of `verbs_context`, in bytes back from the `ibv_context`, since the struct grows at its front.
pub(crate) mod before_context {
    const POINTER: usize = size_of::<usize>();
    pub(crate) const SZ: usize = POINTER;
    pub(crate) const CREATE_QP_EX: usize = 8 + 6 * POINTER;
    pub(crate) const CREATE_CQ_EX: usize = 8 + 14 * POINTER;
    pub(crate) const ALLOC_TD: usize = 8 + 23 * POINTER;
    pub(crate) const DEALLOC_TD: usize = 8 + 24 * POINTER;
    pub(crate) const ALLOC_PARENT_DOMAIN: usize = 8 + 25 * POINTER;
    pub(crate) const FREE_DM: usize = 8 + 30 * POINTER;
    pub(crate) const ALLOC_DM: usize = 8 + 31 * POINTER;
    pub(crate) const REG_DM_MR: usize = 8 + 32 * POINTER;
    pub(crate) const ADVISE_MR: usize = 8 + 38 * POINTER;
    pub(crate) const QUERY_PORT: usize = 8 + 39 * POINTER;
}

/// The operands of a send request. `wr.rdma` and `wr.atomic` overlap, with the key in different places.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) union ibv_send_target {
    pub(crate) rdma: rdma_operands,
    pub(crate) atomic: atomic_operands,
    pub(crate) ud: ud_operands,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ud_operands {
    pub(crate) ah: *mut ibv_ah,
    pub(crate) remote_qpn: u32,
    pub(crate) remote_qkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct rdma_operands {
    pub(crate) remote_addr: u64,
    pub(crate) rkey: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct atomic_operands {
    pub(crate) remote_addr: u64,
    pub(crate) compare_add: u64,
    pub(crate) swap: u64,
    pub(crate) rkey: u32,
}

structs! {
    struct ibv_device {
        _ops: [Unused; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
        dev_name: [c_char; 64],
        dev_path: [c_char; 256],
        ibdev_path: [c_char; 256],
    }

    struct ibv_context {
        device: *mut ibv_device,
        _before_poll: [Unused; 11],
        poll_cq as "ops.poll_cq": Option<PollCq>,
        req_notify_cq as "ops.req_notify_cq": Option<ReqNotifyCq>,
        _before_srq: [Unused; 7],
        post_srq_recv as "ops.post_srq_recv": Option<PostSrqRecv>,
        _before_post: [Unused; 4],
        post_send as "ops.post_send": Option<PostSend>,
        post_recv as "ops.post_recv": Option<PostRecv>,
        _after_post: [Unused; 5],
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: pthread_mutex_t,
        abi_compat: usize,
    }

    struct ibv_device_attr {
        fw_ver: [c_char; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: c_int,
        max_qp_wr: c_int,
        device_cap_flags: u32,
        max_sge: c_int,
        max_sge_rd: c_int,
        max_cq: c_int,
        max_cqe: c_int,
        max_mr: c_int,
        max_pd: c_int,
        max_qp_rd_atom: c_int,
        max_ee_rd_atom: c_int,
        max_res_rd_atom: c_int,
        max_qp_init_rd_atom: c_int,
        max_ee_init_rd_atom: c_int,
        atomic_cap: u32,
        _other_limits: [c_int; 14],
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }

    #[derive(Default)]
    struct ibv_port_attr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
        active_speed_ex: u32,
    }

    #[derive(Default)]
    struct ibv_gid_entry {
        gid: [u64; 2],
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }

    struct ibv_async_event {
        element: ibv_event_element,
        event_type: u32,
    }

    struct ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
        refcnt: c_int,
    }

    struct ibv_cq {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
    }

    #[derive(Clone, Copy, Default)]
    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }

    #[derive(Clone, Copy, Default)]
    struct ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    /// Starts with the members of `ibv_qp_init_attr`, so it serves `ibv_create_qp` too.
    #[derive(Default)]
    struct ibv_qp_init_attr_ex {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: *mut ibv_pd,
        xrcd: *mut c_void,
        create_flags: u32,
        max_tso_header: u16,
        rwq_ind_tbl: *mut c_void,
        _rx_hash_key: [Unused; 2],
        _rx_hash_fields: u64,
        source_qpn: u32,
        send_ops_flags: u64,
    }

    #[derive(Clone, Copy, Default)]
    struct ibv_global_route {
        dgid: [u64; 2],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }

    #[derive(Clone, Copy, Default)]
    struct ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    #[derive(Clone, Copy, Default)]
    struct ibv_qp_attr {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }

    struct ibv_qp {
        context: *mut ibv_context,
        qp_context: *mut c_void,
        pd: *mut ibv_pd,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut c_void,
        handle: u32,
        qp_num: u32,
        state: u32,
        qp_type: u32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    }

    /// Read only through a pointer, a field at a time: the calls for operations that the queue pair was not
    /// made with are null, and later libraries append more.
    struct ibv_qp_ex {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u64, u64),
        wr_atomic_fetch_add: unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u64),
        _memory_windows: [Unused; 2],
        wr_rdma_read: unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64),
        wr_rdma_write: unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64),
        wr_rdma_write_imm: unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u32),
        wr_send: unsafe extern "C" fn(*mut ibv_qp_ex),
        wr_send_imm: unsafe extern "C" fn(*mut ibv_qp_ex, u32),
        _other_operations: [Unused; 2],
        wr_set_ud_addr: unsafe extern "C" fn(*mut ibv_qp_ex, *mut ibv_ah, u32, u32),
        _xrc: Unused,
        wr_set_inline_data: unsafe extern "C" fn(*mut ibv_qp_ex, *mut c_void, usize),
        _inline_list: Unused,
        wr_set_sge: unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u32),
        wr_set_sge_list: unsafe extern "C" fn(*mut ibv_qp_ex, usize, *const ibv_sge),
        wr_start: unsafe extern "C" fn(*mut ibv_qp_ex),
        wr_complete: unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int,
    }

    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr: ibv_send_target,
        _other_transports: [u64; 7],
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }

    #[derive(Default)]
    struct ibv_srq_init_attr {
        srq_context: *mut c_void,
        max_wr as "attr.max_wr": u32,
        max_sge as "attr.max_sge": u32,
        srq_limit as "attr.srq_limit": u32,
    }

    #[derive(Default)]
    struct ibv_cq_init_attr_ex {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: *mut ibv_pd,
    }

    /// Like `ibv_qp_ex`, only read through a pointer, a field at a time.
    struct ibv_cq_ex {
        _cq: ibv_cq,
        comp_mask: u32,
        status: u32,
        wr_id: u64,
        start_poll: unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int,
        next_poll: unsafe extern "C" fn(*mut ibv_cq_ex) -> c_int,
        end_poll: unsafe extern "C" fn(*mut ibv_cq_ex),
        read_opcode: unsafe extern "C" fn(*mut ibv_cq_ex) -> u32,
        read_vendor_err: unsafe extern "C" fn(*mut ibv_cq_ex) -> u32,
        read_byte_len: unsafe extern "C" fn(*mut ibv_cq_ex) -> u32,
        read_imm_data: unsafe extern "C" fn(*mut ibv_cq_ex) -> u32,
        read_qp_num: unsafe extern "C" fn(*mut ibv_cq_ex) -> u32,
        _read_src_qp: Unused,
        read_wc_flags: unsafe extern "C" fn(*mut ibv_cq_ex) -> u32,
        _read_lids: [Unused; 3],
        read_completion_ts: unsafe extern "C" fn(*mut ibv_cq_ex) -> u64,
    }

    struct ibv_poll_cq_attr {
        comp_mask: u32,
    }

    struct ibv_td_init_attr {
        comp_mask: u32,
    }

    #[derive(Default)]
    struct ibv_parent_domain_init_attr {
        pd: *mut ibv_pd,
        td: *mut ibv_td,
        comp_mask: u32,
        _allocator: [Unused; 3],
    }

    struct ibv_alloc_dm_attr {
        length: usize,
        log_align_req: u32,
        comp_mask: u32,
    }

    struct ibv_dm {
        context: *mut ibv_context,
        memcpy_to_dm: unsafe extern "C" fn(*mut ibv_dm, u64, *const c_void, usize) -> c_int,
        memcpy_from_dm: unsafe extern "C" fn(*mut c_void, *mut ibv_dm, u64, usize) -> c_int,
    }

    #[derive(Clone, Copy, Default)]
    struct ibv_ece {
        vendor_id: u32,
        options: u32,
        comp_mask: u32,
    }

    #[derive(Default)]
    struct efadv_device_attr {
        comp_mask: u64,
        _queue_limits: [u32; 4],
        device_caps: u32,
        max_rdma_size: u32,
    }

    #[derive(Default)]
    struct efadv_qp_init_attr {
        comp_mask: u64,
        driver_qp_type: u32,
        _options: u32,
    }

    struct rdma_event_channel {
        fd: c_int,
    }

    struct rdma_cm_id {
        verbs: *mut ibv_context,
        channel: *mut rdma_event_channel,
        _context_and_qp: [Unused; 2],
        source as "route.addr.src_storage": libc::sockaddr_storage,
        destination as "route.addr.dst_storage": libc::sockaddr_storage,
        sgid as "route.addr.addr.ibaddr.sgid": [u64; 2],
        _dgid_and_pkey: [u64; 3],
        _paths: [Unused; 2],
        ps: c_int,
        port_num: u8,
    }

    #[derive(Default)]
    struct rdma_conn_param {
        private_data: *const c_void,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }

    /// Shares its place in an event with `rdma_conn_param`.
    #[derive(Clone, Copy, Default)]
    struct rdma_ud_param {
        private_data: *const c_void,
        private_data_len: u8,
        ah_attr: ibv_ah_attr,
        qp_num: u32,
        qkey: u32,
    }

    struct rdma_cm_event {
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        event: u32,
        status: c_int,
        conn as "param.conn": rdma_conn_param,
    }
}

#[repr(C)]
pub(crate) union ibv_event_element {
    pub(crate) qp: *mut ibv_qp,
    pub(crate) port_num: c_int,
}
