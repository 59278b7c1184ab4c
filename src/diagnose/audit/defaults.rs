//! Audit rules for working ports that mislead other programs, which take every device, or one GID index for
//! all of them. A host does not show what its programs are told, so these are only notes.

use super::gids::preferred;
use super::{Audit, list};
use crate::diagnose::kinds::*;
use crate::model::Finding;

pub(super) fn mixed_link_layers(audit: &Audit) -> Option<Finding> {
    let infiniband: Vec<_> = audit.adapters().filter(|target| target.port.is_infiniband()).collect();
    let roce: Vec<_> = audit.adapters().filter(|target| target.is_roce()).collect();
    let fewer = if roce.len() <= infiniband.len() { &roce } else { &infiniband };
    let odd = fewer.first()?;
    let summary = format!(
        "{} has active InfiniBand and RoCE ports, and a program that takes every device may fail or run at \
         the slowest one's rate",
        audit.host
    );
    let finding = LINK_LAYER_MISMATCH
        .note(audit.side, summary)
        .all_evidence([format!("InfiniBand: {}", list(&infiniband)), format!("RoCE: {}", list(&roce))])
        .fix("give such programs the devices of one kind, as with NCCL_IB_HCA or UCX_NET_DEVICES");
    Some(finding.about(odd.subject()))
}

pub(super) fn no_common_gid_index(audit: &Audit) -> Option<Finding> {
    let roce = audit.adapters().filter(|target| target.is_roce());
    let addressed: Vec<_> = roce
        .filter_map(|target| Some((target, preferred(target.port).filter(|best| !best.is_link_local())?)))
        .collect();
    let (first, usual) = addressed.first()?;
    let serves_all = |index| {
        addressed.iter().all(|(target, best)| {
            target.port.gids.iter().any(|slot| slot.index == index && slot.rank().class == best.rank().class)
        })
    };
    if first.port.gids.iter().any(|slot| serves_all(slot.index)) {
        return None;
    }
    let (odd, _) = addressed.iter().find(|(_, best)| best.index != usual.index)?;
    let summary = format!(
        "no one GID index serves every RoCE port of {}, so a program that is given one fails on some",
        audit.host
    );
    let finding = GID_INDEX_DIFFERS
        .note(audit.side, summary)
        .evidence(list(addressed.iter().map(|(target, best)| format!("{target} needs {}", best.index))))
        .fix(
            "leave the index out, as by unsetting NCCL_IB_GID_INDEX, so that each port's GID is chosen by \
             itself",
        );
    Some(finding.about(odd.subject()))
}
