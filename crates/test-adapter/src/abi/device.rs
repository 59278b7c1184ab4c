//! libibverbs' structs for devices, ports and memory. `__` in a name stands for the dot of a nested member.

use super::queues::*;
use libc::pthread_mutex_t;
use std::ffi::{c_int, c_void};

structs! {
    struct ibv_device {
        _ops: [usize; 2],
        node_type: u32,
        transport_type: u32,
        name: [u8; 64],
        dev_name: [u8; 64],
        dev_path: [u8; 256],
        ibdev_path: [u8; 256],
    }

    struct ibv_context {
        device: *mut ibv_device,
        _before_poll: [usize; 11],
        ops__poll_cq: function!((*mut ibv_cq, c_int, *mut ibv_wc) -> c_int),
        ops__req_notify_cq: function!((*mut ibv_cq, c_int) -> c_int),
        _before_post: [usize; 12],
        ops__post_send: function!((*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int),
        ops__post_recv: function!((*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int),
        _after_post: [usize; 5],
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: pthread_mutex_t,
        abi_compat: usize,
    }

    struct verbs_context {
        query_port: function!((*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int),
        _before_dm: [usize; 6],
        reg_dm_mr: function!((*mut ibv_pd, *mut ibv_dm, u64, usize, u32) -> *mut ibv_mr),
        alloc_dm: function!((*mut ibv_context, *mut ibv_alloc_dm_attr) -> *mut ibv_dm),
        free_dm: function!((*mut ibv_dm) -> c_int),
        _before_cq: [usize; 15],
        create_cq_ex: function!((*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex),
        _private: usize,
        query_device_ex:
            function!((*mut ibv_context, *const c_void, *mut ibv_device_attr_ex, usize) -> c_int),
        _before_qp: [usize; 5],
        create_qp_ex: function!((*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp),
        _after_qp: [usize; 4],
        _placeholder: u64,
        sz: usize,
        context: ibv_context,
    }

    struct ibv_device_attr {
        fw_ver: [u8; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: u32,
        max_qp_wr: u32,
        device_cap_flags: u32,
        max_sge: u32,
        max_sge_rd: u32,
        max_cq: u32,
        max_cqe: u32,
        max_mr: u32,
        max_pd: u32,
        max_qp_rd_atom: u32,
        max_ee_rd_atom: u32,
        max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32,
        max_ee_init_rd_atom: u32,
        atomic_cap: u32,
        _other_objects: [u32; 14],
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }

    struct ibv_device_attr_ex {
        orig_attr: ibv_device_attr,
        comp_mask: u32,
        odp_caps__general_caps: u64,
        odp_caps__per_transport_caps__rc_odp_caps: u32,
        _other_transports: [u32; 2],
        completion_timestamp_mask: u64,
        hca_core_clock: u64,
        _offloads: [u64; 12],
        max_dm_size: u64,
        _pci_atomics_and_xrc: [u32; 3],
        phys_port_cnt_ex: u32,
    }

    struct ibv_port_attr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: u32,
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
    }

    #[repr(align(8))]
    struct ibv_gid {
        raw: [u8; 16],
    }

    struct ibv_gid_entry {
        gid: ibv_gid,
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }

    /// `element` is a union of pointers and, in its first bytes, a port's number.
    struct ibv_async_event {
        element: usize,
        event_type: u32,
    }

    struct ibv_pd {
        context: *mut ibv_context,
        handle: u32,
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

    struct ibv_alloc_dm_attr {
        length: usize,
        log_align_req: u32,
        comp_mask: u32,
    }

    struct ibv_dm {
        context: *mut ibv_context,
        memcpy_to_dm: function!((*mut ibv_dm, u64, *const c_void, usize) -> c_int),
        memcpy_from_dm: function!((*mut c_void, *mut ibv_dm, u64, usize) -> c_int),
        comp_mask: u32,
        handle: u32,
    }
}
