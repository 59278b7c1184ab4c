//! Rules about the ports that a library's device list takes, and those that it misses.

use super::Review;
use crate::diagnose::audit::list;
use crate::diagnose::kinds::*;
use crate::diagnose::wording::CHECK_CABLING;
use crate::model::Finding;
use crate::path::selection::{Choice, Mistake, Offer, Part};

impl Review<'_> {
    /// The setting that names exactly these ports.
    fn naming<'a>(&self, offers: impl Iterator<Item = &'a Offer>) -> String {
        let names: Vec<_> = offers.map(|offer| format!("{}:{}", offer.device, offer.number)).collect();
        format!("{}{}", self.either("NCCL_IB_HCA==", "UCX_NET_DEVICES="), names.join(","))
    }

    fn offers(&self) -> impl Iterator<Item = &Offer> + Clone {
        self.selection.choices.iter().map(|choice| &choice.offer)
    }
}

pub(super) fn fallback(review: &Review) -> Vec<Finding> {
    review.selection.choices.is_empty().then(|| over_tcp(review)).into_iter().collect()
}

pub(super) fn over_tcp(review: &Review) -> Finding {
    let Review { selection, host, side } = *review;
    let summary = format!("{} finds no RDMA port on {host}, so its traffic goes over TCP", selection.library);
    let fix = match selection.reasons(Part::Ports).next() {
        Some(_) => review.either(
            "unset NCCL_IB_DISABLE and NCCL_NET, and let NCCL_IB_HCA name an active port",
            "let UCX_TLS have rc or ib, and UCX_NET_DEVICES name an active port as in mlx5_0:1, and no \
             interface",
        ),
        None => "`rdmakit doctor` shows why no port works",
    };
    let reasons = selection.reasons(Part::Ports).map(ToString::to_string);
    if selection
        .reasons(Part::Ports)
        .any(|set| set.name == "NCCL_NET" && set.value.eq_ignore_ascii_case("ib"))
    {
        let summary = format!("{} finds no RDMA port on {host}, and may not use TCP", selection.library);
        return SOCKET_FALLBACK
            .error(side, summary)
            .all_evidence(reasons)
            .fix("let NCCL_IB_HCA name an active port");
    }
    SOCKET_FALLBACK.warning(side, summary).all_evidence(reasons).fix(fix)
}

pub(super) fn unknown_names(review: &Review) -> Vec<Finding> {
    let names = review.selection.mistakes.iter().filter_map(|mistake| match mistake {
        Mistake::UnknownName(name) => Some(format!("`{name}`")),
        _ => None,
    });
    let names = Some(list(names)).filter(|names| !names.is_empty());
    let finding = |names| {
        let summary = format!(
            "the device list has {names}, which {} finds nowhere on {}",
            review.selection.library, review.host
        );
        NO_SUCH_DEVICE.warning(review.side, summary).all_evidence(review.reasons(Part::Ports)).fix(
            review.either(
                "use the names that `rdmakit devices` shows, with commas and no spaces between them",
                "use the names that `rdmakit devices` shows, each with its port as in mlx5_0:1",
            ),
        )
    };
    names.map(finding).into_iter().collect()
}

pub(super) fn inactive(review: &Review) -> Vec<Finding> {
    let named = || review.selection.inactive.iter().filter(|(_, is_named)| *is_named).map(|(offer, _)| offer);
    let finding = |first: &Offer| {
        let Review { selection, host, side } = *review;
        let summary = format!(
            "{} on {host} is not active, so {} leaves it out in silence",
            list(named()),
            selection.library
        );
        let finding = PORT_DOWN.warning(side, summary).all_evidence(review.reasons(Part::Ports));
        finding.fix(CHECK_CABLING).about(first.subject(host))
    };
    named().next().map(finding).into_iter().collect()
}

pub(super) fn partitions(review: &Review) -> Vec<Finding> {
    let finding = |mistake: &Mistake| {
        let Mistake::NoPkey(offer) = mistake else { return None };
        let summary =
            format!("{offer} on {} is not in the job's partition, so UCX cannot use it", review.host);
        let finding = PKEY_MISMATCH.error(review.side, summary).all_evidence(review.reasons(Part::Pkey));
        Some(
            finding
                .fix("set a P_Key that `rdmakit devices` shows for the port")
                .about(offer.subject(review.host)),
        )
    };
    review.selection.mistakes.iter().find_map(finding).into_iter().collect()
}

/// Ports that nobody named, and that are unlike the rails.
pub(super) fn unwanted(review: &Review) -> Vec<Finding> {
    let Review { selection, host, side } = *review;
    let rails = review.offers().filter(|offer| !offer.is_management && !offer.is_iwarp);
    let fastest = rails.clone().filter_map(|offer| offer.gbps).fold(0.0, f64::max);
    let is_slower = |offer: &Offer| offer.gbps.is_some_and(|gbps| gbps < 0.75 * fastest);
    let why = |Choice { offer, is_named, .. }: &Choice| {
        let prefix = selection.mistakes.iter().find_map(|mistake| match mistake {
            Mistake::AlsoPrefix(entry, taken) if taken.is(&offer.device, offer.number) => Some(entry),
            _ => None,
        });
        Some(match prefix {
            _ if *is_named => return None,
            Some(entry) => format!("{offer} is taken because `{entry}` is a prefix of its name"),
            None if offer.is_management => format!("{offer} only manages a switch"),
            None if offer.is_iwarp => format!("{offer} is iWARP, which it takes for RoCE"),
            None if is_slower(offer) => {
                format!("{offer} is slower than the others, as one for storage or management is")
            }
            None => return None,
        })
    };
    let (odd, wanted): (Vec<_>, Vec<_>) = selection.choices.iter().partition(|choice| why(choice).is_some());
    let Some(first) = odd.first() else { return Vec::new() };
    let names = list(odd.iter().map(|choice| &choice.offer));
    let finding = WRONG_DEVICE_CHOSEN
        .warning(
            side,
            format!(
                "{} on {host} also takes {names}, and may send the job's traffic there",
                selection.library
            ),
        )
        .all_evidence(odd.iter().take(16).filter_map(|choice| why(choice)))
        .all_evidence(review.reasons(Part::Ports))
        .fix(match wanted.is_empty() {
            true => "it needs an InfiniBand or RoCE port that leads to the other hosts".into(),
            false => format!(
                "name the job's ports exactly, as with {}",
                review.naming(wanted.iter().map(|c| &c.offer))
            ),
        });
    vec![finding.about(first.offer.subject(host))]
}

pub(super) fn mixed_link_layers(review: &Review) -> Vec<Finding> {
    let data = review.offers().filter(|offer| !offer.is_management && !offer.is_iwarp);
    let (roce, infiniband): (Vec<_>, Vec<_>) = data.partition(|offer| offer.is_ethernet);
    let (fewer, more) =
        if roce.len() <= infiniband.len() { (&roce, &infiniband) } else { (&infiniband, &roce) };
    let Some(odd) = fewer.first() else { return Vec::new() };
    let summary =
        format!("{} on {} takes both InfiniBand and RoCE ports", review.selection.library, review.host);
    let finding = LINK_LAYER_MISMATCH
        .warning(review.side, summary)
        .all_evidence([format!("InfiniBand: {}", list(&infiniband)), format!("RoCE: {}", list(&roce))])
        .all_evidence(review.reasons(Part::Ports))
        .fix(format!("name the ports of one kind, as with {}", review.naming(more.iter().copied())));
    vec![finding.about(odd.subject(review.host))]
}
