//! Loads libibverbs, librdmacm and libefa, and finds their functions.

use super::abi::*;
use crate::{Error, Result};
use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

macro_rules! functions {
    (
        $name:ident from $file:literal, failing as $error:path;
        required { $(fn $required:ident($($r_argument:ty),*) $(-> $r_result:ty)?;)* }
        optional { $(fn $optional:ident($($o_argument:ty),*) -> $o_result:ty;)* }
    ) => {
        pub(super) struct $name {
            $(pub(super) $required: unsafe extern "C" fn($($r_argument),*) $(-> $r_result)?,)*
            $(pub(super) $optional: Option<unsafe extern "C" fn($($o_argument),*) -> $o_result>,)*
        }

        impl $name {
            /// Loads the library on first use. A failure is not kept, so a later install is picked up.
            pub(super) fn get() -> Result<&'static Self> {
                static LOADED: OnceLock<$name> = OnceLock::new();
                if let Some(library) = LOADED.get() {
                    return Ok(library);
                }
                let failed = |error| $error(loader_text(error));
                // SAFETY: the library's initialisers have no preconditions.
                let library = unsafe { libloading::Library::new($file) }.map_err(failed)?;
                // Never unloaded: providers hold pointers into it and register exit handlers.
                let functions = Self::resolve(Box::leak(Box::new(library))).map_err(failed)?;
                Ok(LOADED.get_or_init(|| functions))
            }

            fn resolve(
                library: &'static libloading::Library,
            ) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of each symbol's default version, which is what
                // `dlsym` finds, and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        $($required: *library.get(stringify!($required))?,)*
                        $($optional: library.get(stringify!($optional)).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }
    };
}

functions! {
    Library from "libibverbs.so.1", failing as Error::Load;
    required {
        fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        fn ibv_free_device_list(*mut *mut ibv_device);
        fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        fn ibv_close_device(*mut ibv_context) -> c_int;
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut [u64; 2]) -> c_int;
        fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        fn ibv_ack_async_event(*mut ibv_async_event);
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
        fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
        fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
    }
    optional {
        fn ibv_query_port_speed(*mut ibv_context, u32, *mut u64) -> c_int;
        fn ibv_qp_to_qp_ex(*mut ibv_qp) -> *mut ibv_qp_ex;
        fn ibv_create_ah_from_wc(*mut ibv_pd, *mut ibv_wc, *mut [u64; 5], u8) -> *mut ibv_ah;
        fn ibv_query_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
        fn ibv_set_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
        fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        fn _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    }
}

functions! {
    Mlx5Library from "libmlx5.so.1", failing as Error::Load;
    required {}
    optional {
        fn mlx5dv_get_data_direct_sysfs_path(*mut ibv_context, *mut std::ffi::c_char, usize) -> c_int;
        fn mlx5dv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int, c_int) -> *mut ibv_mr;
    }
}

functions! {
    CmLibrary from "librdmacm.so.1", failing as Error::LoadCm;
    required {
        fn rdma_create_event_channel() -> *mut rdma_event_channel;
        fn rdma_destroy_event_channel(*mut rdma_event_channel);
        fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, c_int) -> c_int;
        fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
        fn rdma_bind_addr(*mut rdma_cm_id, *const libc::sockaddr) -> c_int;
        fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_resolve_addr(*mut rdma_cm_id, *const libc::sockaddr, *const libc::sockaddr, c_int) -> c_int;
        fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
        fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    }
    optional {
        fn rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
        fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
        fn rdma_establish(*mut rdma_cm_id) -> c_int;
        fn rdma_set_local_ece(*mut rdma_cm_id, *mut ibv_ece) -> c_int;
        fn rdma_get_remote_ece(*mut rdma_cm_id, *mut ibv_ece) -> c_int;
    }
}

functions! {
    EfaLibrary from "libefa.so.1", failing as Error::LoadEfa;
    required {
        fn efadv_query_device(*mut ibv_context, *mut efadv_device_attr, u32) -> c_int;
        fn efadv_create_qp_ex(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut efadv_qp_init_attr, u32)
            -> *mut ibv_qp;
    }
    optional {}
}

/// The loader's own text tells a missing library from a broken one and from a missing symbol.
fn loader_text(error: libloading::Error) -> String {
    std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
}
