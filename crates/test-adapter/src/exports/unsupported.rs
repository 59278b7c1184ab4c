//! Stubs for the functions that stock programs link against but the test adapter does not model. Each fails
//! in its own error convention, and ignores its arguments, which C's calling conventions allow.

use crate::rule::Rule;
use nix::errno::Errno;
use std::ffi::{c_int, c_void};

macro_rules! refusing {
    ($($type:ty = $result:expr => [$($name:ident)*])*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            Rule::Unsupported.report(format_args!("{} is not modelled", stringify!($name)));
            Errno::EOPNOTSUPP.set();
            $result
        }
    )*)*};
}

refusing! {
    *mut c_void = std::ptr::null_mut() => [
        ibv_create_ah_from_wc ibv_create_srq
        mlx5dv_create_mkey mlx5dv_create_qp mlx5dv_dek_create mlx5dv_open_device mlx5dv_qp_ex_from_ibv_qp_ex
        rdma_create_event_channel rdma_event_str
    ]
    c_int = libc::EOPNOTSUPP => [
        ibv_attach_mcast ibv_destroy_srq ibv_detach_mcast ibv_query_ece ibv_set_ece
        mlx5dv_crypto_login mlx5dv_dek_destroy mlx5dv_destroy_mkey mlx5dv_devx_general_cmd mlx5dv_query_device
    ]
    c_int = -1 => [
        rdma_accept rdma_ack_cm_event rdma_bind_addr rdma_connect rdma_create_id rdma_create_qp
        rdma_create_qp_ex rdma_destroy_id rdma_disconnect rdma_get_cm_event rdma_getaddrinfo rdma_listen
        rdma_reject rdma_resolve_addr rdma_resolve_route rdma_set_option
    ]
    () = {} => [rdma_destroy_event_channel rdma_destroy_qp rdma_freeaddrinfo]
}

/// The adapter has no files in sysfs.
#[unsafe(no_mangle)]
extern "C" fn ibv_read_sysfs_file() -> c_int {
    Errno::ENOENT.set();
    -1
}
