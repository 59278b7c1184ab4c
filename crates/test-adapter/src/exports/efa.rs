//! The C entry points of libefa, and those for address handles, which only the `efa` profile has.

use super::{code, fill, object, work};
use crate::abi::*;
use crate::rule::Rule;
use std::ffi::c_int;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_query_device(
    context: *mut ibv_context,
    out: *mut efadv_device_attr,
    room: u32,
) -> c_int {
    // SAFETY: the caller says how much room there is.
    code(|nic| nic.efa_attr(context.into()).map(|attr| unsafe { fill(out, room as usize, attr) }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_create_qp_ex(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
    own: *mut efadv_qp_init_attr,
    len: u32,
) -> *mut ibv_qp {
    object(|nic| {
        nic.efa_attr(context.into())?;
        Rule::Srd
            .require(len as usize >= size_of::<efadv_qp_init_attr>(), "efadv_qp_init_attr is too short")?;
        // SAFETY: both structs are whole, and `attr` is writable.
        let (attr, own) = unsafe { (&mut *attr, &*own) };
        let is_srd = (attr.qp_type, own.driver_qp_type, own.comp_mask)
            == (IBV_QPT_DRIVER, EFADV_QP_DRIVER_TYPE_SRD, 0);
        Rule::Srd.require(is_srd, "the queue pair's type is not IBV_QPT_DRIVER with SRD")?;
        Rule::Handle.require(attr.comp_mask & IBV_QP_INIT_ATTR_PD != 0, "comp_mask names no domain")?;
        nic.create_qp(attr, work::srd_builders())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: `attr` is readable.
    object(|nic| nic.create_ah(pd.into(), unsafe { &*attr }))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    code(|nic| nic.destroy_ah(ah.into()))
}
