//! Rules about a library's settings: those that are wrong for a host, and those that a test did not follow.

mod gids;
mod notice;
mod ports;

pub use notice::{Tested, leads_elsewhere};

use super::kinds::*;
use crate::host::priorities::likely_class;
use crate::model::library::Family;
use crate::model::{Finding, Host, Pair, Severity, Side, Subject};
use crate::name::Name;
use crate::path::selection::{Choice, Mistake, Part, Selection};
use rdmakit_verbs::GidType;

/// The DSCPs that fabrics usually give to RoCE and its congestion notices. As classes they would be DSCP 6,
/// 11 and 12, which none does.
const USUAL_DSCPS: [u8; 4] = [24, 26, 46, 48];

/// What every rule is given.
struct Review<'a> {
    selection: &'a Selection,
    side: Host,
    host: &'a Name,
}

/// All that is wrong with the settings of `host`, root cause first.
pub fn review(selection: &Selection, side: Host, host: &Name) -> Vec<Finding> {
    let review = Review { selection, side, host };
    let rules = [
        ineffective,
        gids::missing,
        ports::partitions,
        ports::fallback,
        ports::unknown_names,
        ports::inactive,
        ports::unwanted,
        ports::mixed_link_layers,
        gids::differing,
        gids::wrong_kind,
        class,
    ];
    let subject = Subject { host: Some(host.clone()), ..Subject::default() };
    rules.iter().flat_map(|rule| rule(&review)).map(|finding| finding.about(subject.clone())).collect()
}

impl Review<'_> {
    /// Lines of evidence that quote the settings behind `part`.
    fn reasons(&self, part: Part) -> Vec<String> {
        let quoted: Vec<_> = self.selection.reasons(part).map(ToString::to_string).collect();
        if quoted.is_empty() {
            vec![format!("that is the default of {}", self.selection.library)]
        } else {
            quoted
        }
    }

    /// One of two words, by the library.
    fn either(&self, nccl: &'static str, ucx: &'static str) -> &'static str {
        match self.selection.library.family {
            Family::Nccl => nccl,
            Family::Ucx => ucx,
        }
    }
}

fn ineffective(review: &Review) -> Vec<Finding> {
    let finding = |mistake: &Mistake| {
        let Mistake::Ineffective(setting, why, instead) = mistake else { return None };
        let (library, host, name) = (review.selection.library, review.host, setting.name.trim());
        let summary = format!("{library} on {host} does not take {name} as it is meant: {why}");
        let severity =
            if *why == crate::path::selection::REFUSED { Severity::Error } else { Severity::Warning };
        Some(
            SETTING_INEFFECTIVE
                .at(severity, review.side, summary)
                .evidence(setting.to_string())
                .fix(*instead),
        )
    };
    review.selection.mistakes.iter().filter_map(finding).collect()
}

fn class(review: &Review) -> Vec<Finding> {
    let Review { selection, host, .. } = review;
    let finding = |choice: &Choice| {
        let (offer, class) = (&choice.offer, choice.traffic_class);
        choice.gid().filter(|slot| slot.gid_type == GidType::RoceV2)?;
        let is_lossless = |dscp: u8| dscp < 64 && offer.lossless >> dscp & 1 == 1;
        let is_dscp =
            class != 0 && (is_lossless(class) || offer.lossless == 0 && USUAL_DSCPS.contains(&class));
        if is_lossless(class >> 2) || selection.settings.forced_class(&offer.device, offer.number).is_some() {
            return None;
        }
        let (better, why) = match is_dscp {
            true => {
                (class << 2, format!("which is DSCP {}; it seems that DSCP {class} was meant", class >> 2))
            }
            false => (likely_class(offer.lossless)?, "which is outside the lossless queue".into()),
        };
        let summary = format!("{} sends in class {class} from {offer} on {host}, {why}", selection.library);
        let setting = review.either("NCCL_IB_TC", "UCX_IB_TRAFFIC_CLASS");
        let finding =
            TRAFFIC_CLASS_MISMATCH.warning(review.side, summary).all_evidence(review.reasons(Part::Class));
        Some(
            finding
                .fix(format!("set {setting}={better}: a class is four times its DSCP"))
                .about(offer.subject(host)),
        )
    };
    selection.choices.iter().find_map(finding).into_iter().collect()
}

/// One connection has one class and service level, so the test takes this host's.
pub fn hosts_differ(choices: Pair<&Choice>, hosts: Pair<&Name>) -> Option<Finding> {
    let classes = choices.map(|choice| (choice.traffic_class, choice.service_level));
    let line =
        |host: Host| format!("{}: class {}, service level {}", hosts[host], classes[host].0, classes[host].1);
    (classes.local != classes.remote).then(|| {
        let summary = format!(
            "the hosts' settings give different classes, and only that of {} was tested",
            hosts.local
        );
        let finding = TRAFFIC_CLASS_MISMATCH
            .warning(Side::Both, summary)
            .all_evidence([Host::Local, Host::Remote].map(line));
        finding.fix("compare `rdmakit devices --as LIBRARY` on both hosts, and make their files agree")
    })
}

/// The error for a host on which the library finds no port, so that there is nothing to test.
pub fn nothing_to_test(selection: &Selection, side: Host, host: &Name) -> Finding {
    let subject = Subject { host: Some(host.clone()), ..Subject::default() };
    Finding { severity: Severity::Error, ..ports::over_tcp(&Review { selection, side, host }) }.about(subject)
}

/// The user has named a device that the library would not use.
pub fn not_selected(selection: &Selection, side: Host, host: &Name, device: &Name) -> Finding {
    let used = super::audit::list(selection.choices.iter().map(|choice| &choice.offer));
    NO_SUCH_DEVICE
        .error(
            side,
            format!("{device} is not among the ports that {} would use on {host}", selection.library),
        )
        .about(Subject { host: Some(host.clone()), device: Some(device.clone()), ..Subject::default() })
        .evidence(format!("it would use {used}"))
        .fix("name one of those, or leave out --as")
}
