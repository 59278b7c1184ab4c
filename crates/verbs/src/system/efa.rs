//! Amazon's EFA, whose SRD queue pairs only its own library, libefa, can describe and make.

use super::abi::*;
use super::library::EfaLibrary;
use super::{Context, Pd, Raw, check};
use crate::{Error, Result, SrdAttr};

const AMAZON: u32 = 0x1d0f;

impl Context {
    pub(crate) fn query_srd(&self) -> Result<Option<SrdAttr>> {
        if self.attr().vendor_id != AMAZON {
            return Ok(None);
        }
        let (query, mut attr) = (EfaLibrary::get()?.efadv_query_device, efadv_device_attr::default());
        // SAFETY: the context is open, and the call writes at most the size that it is given.
        check("efadv_query_device", unsafe { query(self.raw(), &mut attr, size_of_val(&attr) as u32) })?;
        let has = |capability| attr.device_caps & capability != 0;
        Ok(Some(SrdAttr {
            reads: has(EFADV_DEVICE_ATTR_CAPS_RDMA_READ),
            writes: has(EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE),
            max_rdma_size: attr.max_rdma_size,
            rnr_retries: has(EFADV_DEVICE_ATTR_CAPS_RNR_RETRY),
        }))
    }
}

/// Makes an SRD queue pair with every operation that the device has, and leaves what it granted in `attr`.
pub(super) fn create_qp(
    pd: &Pd,
    srd: SrdAttr,
    attr: &mut ibv_qp_init_attr_ex,
) -> Result<(Raw<ibv_qp>, Raw<ibv_qp_ex>)> {
    let library = pd.context.library();
    let to_extended = library.ibv_qp_to_qp_ex.ok_or(Error::unsupported("ibv_qp_to_qp_ex"))?;
    let offered = |has: bool, operations: u64| if has { operations } else { 0 };
    (attr.comp_mask, attr.pd) = (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, pd.raw());
    attr.send_ops_flags = IBV_QP_EX_WITH_SEND
        | IBV_QP_EX_WITH_SEND_WITH_IMM
        | offered(srd.reads, IBV_QP_EX_WITH_RDMA_READ)
        | offered(srd.writes, IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM);
    let mut own = efadv_qp_init_attr { driver_qp_type: EFADV_QP_DRIVER_TYPE_SRD, ..Default::default() };
    let create = EfaLibrary::get()?.efadv_create_qp_ex;
    // SAFETY: the attributes name live objects of the same context. A queue pair that is not returned has
    // no other handle, and is destroyed.
    unsafe {
        let raw = create(pd.context.raw(), attr, &mut own, size_of_val(&own) as u32);
        let raw = Raw::new("efadv_create_qp_ex", raw)?;
        let extended = Raw::new("ibv_qp_to_qp_ex", to_extended(raw.get()))
            .inspect_err(|_| _ = (library.ibv_destroy_qp)(raw.get()))?;
        Ok((raw, extended))
    }
}
