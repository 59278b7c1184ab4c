//! Rules about the GIDs that a library takes: an empty slot, a poor kind, or a different kind on each port.

use super::Review;
use crate::diagnose::audit::list;
use crate::diagnose::kinds::*;
use crate::diagnose::wording::{V1_DRAWBACKS, describe};
use crate::host::GidSlot;
use crate::model::Finding;
use crate::model::library::Family;
use crate::path::selection::{Choice, Mistake, Offer, Part};
use rdmakit_verbs::GidType;

impl Review<'_> {
    fn index_setting(&self) -> &'static str {
        self.either("NCCL_IB_GID_INDEX", "UCX_IB_GID_INDEX")
    }

    fn has_fixed_index(&self) -> bool {
        let index = self.selection.settings.get(self.index_setting());
        index.is_some_and(|setting| setting.value.trim_start().starts_with(|c: char| c.is_ascii_digit()))
    }

    /// How to get the library to the best GID of `offer`.
    fn gid_fix(&self, offer: &Offer) -> String {
        let best = offer.gids.iter().min_by_key(|slot| slot.rank()).filter(|slot| !slot.is_ipv6_link_local());
        let Some(best) = best else {
            return format!(
                "give the interface of {offer} an address, or leave the port out of the device list"
            );
        };
        let (library, setting) = (self.selection.library, self.index_setting());
        let searches = library.family == Family::Ucx || library.is_from(21);
        if searches && self.has_fixed_index() {
            format!("unset {setting}, so that each port's GID is chosen by itself")
        } else if searches && library.family == Family::Nccl && best.gid.ip().is_ipv6() {
            "set NCCL_IB_ADDR_FAMILY=AF_INET6".into()
        } else if searches && self.selection.reasons(Part::Gid).next().is_some() {
            format!("correct or unset those settings, so that they allow GID {}", best.index)
        } else {
            format!("set {setting}={}, if that slot is the same on every port and host", best.index)
        }
    }

    fn roce_gids(&self) -> impl Iterator<Item = (&Choice, &GidSlot)> {
        let roce = self.selection.choices.iter().filter(|choice| choice.offer.is_roce());
        roce.filter_map(|choice| Some((choice, choice.gid()?)))
    }
}

pub(super) fn missing(review: &Review) -> Vec<Finding> {
    let Review { selection, host, side } = *review;
    let lacking = || {
        selection.mistakes.iter().filter_map(|mistake| match mistake {
            Mistake::NoGid(offer, index) => Some((offer, *index)),
            _ => None,
        })
    };
    let Some((first, index)) = lacking().next() else { return Vec::new() };
    let (library, ports) = (selection.library, list(lacking().map(|(offer, _)| offer)));
    let summary = match index {
        Some(index) => format!("{library} takes GID slot {index}, which is empty for {ports} on {host}"),
        None => format!("{library} finds no GID in the allowed subnets for {ports} on {host}"),
    };
    let finding = GID_INDEX_EMPTY.error(side, summary).all_evidence(review.reasons(Part::Gid));
    let finding = finding.all_evidence(first.gids.iter().take(8).map(describe));
    vec![finding.fix(review.gid_fix(first)).about(first.subject(host))]
}

pub(super) fn differing(review: &Review) -> Vec<Finding> {
    let kind = |slot: &GidSlot| (slot.gid_type, slot.gid.ip().is_ipv4(), slot.is_link_local());
    let Some((_, usual)) = review.roce_gids().next().filter(|_| review.has_fixed_index()) else {
        return Vec::new();
    };
    let Some((odd, slot)) = review.roce_gids().find(|(_, slot)| kind(slot) != kind(usual)) else {
        return Vec::new();
    };
    let summary = format!("GID index {} is of different kinds on the ports of {}", slot.index, review.host);
    let finding = GID_INDEX_DIFFERS
        .warning(review.side, summary)
        .all_evidence(review.reasons(Part::Gid))
        .all_evidence(
            review.roce_gids().take(16).map(|(choice, slot)| format!("{}: {}", choice.offer, describe(slot))),
        )
        .fix(review.either(
            "unset NCCL_IB_GID_INDEX, with NCCL 2.21 or later, so that each port's GID is chosen by itself",
            "unset UCX_IB_GID_INDEX, so that each port's GID is chosen by itself",
        ));
    vec![finding.about(odd.offer.subject(review.host))]
}

pub(super) fn wrong_kind(review: &Review) -> Vec<Finding> {
    let Review { selection, host, side } = *review;
    let is_poor = |slot: &GidSlot| slot.is_ipv6_link_local() || slot.gid_type == GidType::RoceV1;
    let poor = || review.roce_gids().filter(|(_, slot)| is_poor(slot));
    let Some((first, slot)) = poor().next() else { return Vec::new() };
    let what = match slot.is_ipv6_link_local() {
        true => "a link-local GID, which works only within one Ethernet segment".into(),
        false => format!("a RoCE v1 GID, which {V1_DRAWBACKS}"),
    };
    let ports = list(poor().map(|(choice, _)| &choice.offer));
    let finding = GID_WRONG_KIND
        .warning(side, format!("for {ports} on {host}, {} takes {what}", selection.library))
        .evidence(describe(slot))
        .all_evidence(review.reasons(Part::Gid))
        .fix(review.gid_fix(&first.offer));
    vec![finding.about(first.offer.subject(host))]
}
