//! The C entry points that make, change, query and destroy queue pairs.

use super::{code, object, work};
use crate::abi::*;
use crate::nic::Nic;
use crate::rule::Rule;
use nix::errno::Errno;
use std::ffi::c_int;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: `attr` is readable and writable.
    let attr = unsafe { &mut *attr };
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *attr;
    let mut extended = ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        pd,
        ..Default::default()
    };
    let qp = object(|nic| nic.create_qp(&mut extended, ibv_qp_ex::default()));
    attr.cap = extended.cap;
    qp
}

pub(super) unsafe extern "C" fn create_qp_ex(
    _context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: `attr` is readable and writable.
    let attr = unsafe { &mut *attr };
    object(|nic| {
        Rule::Handle.require(attr.comp_mask & IBV_QP_INIT_ATTR_PD != 0, "comp_mask names no domain")?;
        nic.create_qp(attr, work::builders())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex {
    object(|nic| if nic.is_extended(qp.into())? { Ok(qp.cast()) } else { Err(Errno::EOPNOTSUPP) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int {
    // SAFETY: `attr` is readable.
    code(|nic| nic.modify_qp(qp.into(), unsafe { &*attr }, mask))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    _mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the caller passes two writable pointers.
    code(|nic| nic.query_qp(qp.into()).map(|found| unsafe { (*attr, *init) = found }))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    code(|nic| Nic::destroy_qp(nic, qp.into()))
}
