//! libibverbs' structs for queues and work requests. `__` in a name stands for the dot of a nested member.

use super::device::*;
use libc::{pthread_cond_t, pthread_mutex_t};
use std::ffi::{c_int, c_void};

structs! {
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
        cqe: u32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
    }

    struct ibv_cq_ex {
        _base: ibv_cq,
        comp_mask: u32,
        status: u32,
        wr_id: u64,
        start_poll: function!((*mut ibv_cq_ex, *mut c_void) -> c_int),
        next_poll: function!((*mut ibv_cq_ex) -> c_int),
        end_poll: function!((*mut ibv_cq_ex)),
        read_opcode: function!((*mut ibv_cq_ex) -> u32),
        read_vendor_err: function!((*mut ibv_cq_ex) -> u32),
        read_byte_len: function!((*mut ibv_cq_ex) -> u32),
        read_imm_data: function!((*mut ibv_cq_ex) -> u32),
        read_qp_num: function!((*mut ibv_cq_ex) -> u32),
        read_src_qp: function!((*mut ibv_cq_ex) -> u32),
        read_wc_flags: function!((*mut ibv_cq_ex) -> u32),
        read_slid: function!((*mut ibv_cq_ex) -> u32),
        read_sl: function!((*mut ibv_cq_ex) -> u8),
        read_dlid_path_bits: function!((*mut ibv_cq_ex) -> u8),
        read_completion_ts: function!((*mut ibv_cq_ex) -> u64),
        _other_readers: [usize; 4],
    }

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

    struct ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    struct ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut c_void,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
    }

    struct ibv_qp_init_attr_ex {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut c_void,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: *mut ibv_pd,
        _other_transports: [u64; 7],
        send_ops_flags: u64,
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

    struct ibv_qp_ex {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: function!((*mut ibv_qp_ex, u32, u64, u64, u64)),
        wr_atomic_fetch_add: function!((*mut ibv_qp_ex, u32, u64, u64)),
        _windows: [usize; 2],
        wr_rdma_read: function!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write: function!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write_imm: function!((*mut ibv_qp_ex, u32, u64, u32)),
        wr_send: function!((*mut ibv_qp_ex)),
        wr_send_imm: function!((*mut ibv_qp_ex, u32)),
        _other_operations: [usize; 2],
        wr_set_ud_addr: function!((*mut ibv_qp_ex, *mut ibv_ah, u32, u32)),
        _xrc: usize,
        wr_set_inline_data: function!((*mut ibv_qp_ex, *mut c_void, usize)),
        wr_set_inline_data_list: function!((*mut ibv_qp_ex, usize, *const ibv_data_buf)),
        wr_set_sge: function!((*mut ibv_qp_ex, u32, u64, u32)),
        wr_set_sge_list: function!((*mut ibv_qp_ex, usize, *const ibv_sge)),
        wr_start: function!((*mut ibv_qp_ex)),
        wr_complete: function!((*mut ibv_qp_ex) -> c_int),
        wr_abort: function!((*mut ibv_qp_ex)),
    }

    struct ibv_global_route {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }

    struct ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    struct ibv_ah {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        handle: u32,
    }

    struct efadv_device_attr {
        comp_mask: u64,
        max_sq_wr: u32,
        max_rq_wr: u32,
        max_sq_sge: u16,
        max_rq_sge: u16,
        inline_buf_size: u16,
        _large_inline_size: u16,
        device_caps: u32,
        max_rdma_size: u32,
    }

    struct efadv_qp_init_attr {
        comp_mask: u64,
        driver_qp_type: u32,
        _options: u32,
    }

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

    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    struct ibv_data_buf {
        addr: *mut c_void,
        length: usize,
    }

    /// Reads and writes keep their key where atomics have the first bytes of `compare_add`.
    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr__atomic__remote_addr: u64,
        wr__atomic__compare_add: u64,
        wr__atomic__swap: u64,
        wr__atomic__rkey: u32,
        _other_transports: [u64; 7],
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }
}
