//! The audit rule for an InfiniBand port's P_Key table.

use super::{Audit, DevicePort, list};
use crate::diagnose::kinds::*;
use crate::model::Finding;
use rdmakit_verbs::ranking::FULL_MEMBER;

/// Programs use index 0 unless told otherwise, and two limited members cannot talk. Only a note, since
/// fabrics that keep tenants apart do this on purpose. A test compares both ports' tables instead.
pub(super) fn limited_at_index_0(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let (host, pkeys) = (audit.host, &target.port.pkeys);
    let full = pkeys.iter().find(|(_, pkey)| pkey & FULL_MEMBER != 0);
    if audit.for_test || pkeys.is_empty() || matches!(full, Some((0, _))) {
        return None;
    }
    let summary = format!(
        "{target} on {host} is no full member of the partition at P_Key index 0, so programs that assume \
         that index reach only full members"
    );
    let fix = match full {
        Some((index, pkey)) => format!(
            "if they time out, give them index {index} (NCCL_IB_PKEY={index}) or the P_Key itself \
             (UCX_IB_PKEY={pkey:#06x})"
        ),
        None => "if they time out, make it a `full` member in the subnet manager's partitions.conf".into(),
    };
    let table = list(pkeys.iter().map(|(index, pkey)| format!("{pkey:#06x} at index {index}")));
    Some(PKEY_MISMATCH.note(audit.side, summary).evidence(format!("its P_Keys are {table}")).fix(fix))
}
