//! Compares the traffic class that packets were sent in with the one that they arrived in, to find a path
//! that rewrites the DSCP or clears the ECN bits.

use crate::diagnose::kinds::*;
use crate::host::DeviceKind;
use crate::model::flows::ArrivedHeader;
use crate::model::{Finding, Host, Severity, Side};
use crate::path::Path;
use std::collections::BTreeSet;

const ECN_BITS: u8 = 3;
const ECN_CAPABLE: u8 = 2;

/// The class to probe `path` in: its own, marked as ECN-capable as adapters mark RoCE.
pub fn probe_class(path: &Path) -> u8 {
    path.traffic_class | if path.traffic_class & ECN_BITS == 0 { ECN_CAPABLE } else { 0 }
}

/// The note for a path on which no probe showed its header.
pub fn not_seen() -> Finding {
    FLOWS_NOT_PROBED
        .note(
            Side::Path,
            "a rewritten DSCP or cleared ECN bits could go unseen: no datagram showed its header",
        )
        .fix("allow UDP between the two RDMA addresses in the hosts' firewalls")
}

/// The findings about the `headers` with which the probes that `from` sent arrived.
pub fn judge(path: &Path, from: Host, headers: &[ArrivedHeader]) -> Vec<Finding> {
    let direction = format!("from {} to {}", path.ends[from].host, path.ends[from.other()].host);
    // An adapter sets and clears the ECN bits itself, by its congestion control, so there only UDP tells.
    let has_adapter = path.ends.any(|end| end.port.kind == DeviceKind::Adapter);
    let of_ecn: Vec<_> = headers.iter().filter(|header| !(has_adapter && header.is_roce)).collect();
    let is_cleared = |header: &ArrivedHeader| header.traffic_class & ECN_BITS == 0;
    let bleached = changed(&of_ecn, is_cleared).map(|(_, counts)| {
        let summary = format!(
            "the path {direction} clears the ECN bits, so no switch beyond that place can signal congestion"
        );
        ECN_BLEACHED
            .warning(Side::Path, summary)
            .evidence(format!("sent as ECN-capable, and arrived as not: {counts}"))
            .fix(
                "have each switch, tunnel and filter on the path keep the two ECN bits; a rule that sets \
                 the whole TOS byte clears them",
            )
    });
    let is_rewritten = |header: &ArrivedHeader| header.traffic_class >> 2 != path.dscp();
    let rewritten = changed(&headers.iter().collect::<Vec<_>>(), is_rewritten).map(|(changed, counts)| {
        rewritten(path, from, &direction, &changed).evidence(format!("changed: {counts}"))
    });
    rewritten.into_iter().chain(bleached).collect()
}

/// The headers that have changed, and their counts in words, if the change can concern RoCE. A switch may
/// rewrite all plain UDP and leave RoCE alone. A change on only some flows is one path's, which the few RoCE
/// datagrams can miss.
fn changed<'a>(
    headers: &[&'a ArrivedHeader],
    is_changed: impl Fn(&ArrivedHeader) -> bool,
) -> Option<(Vec<&'a ArrivedHeader>, String)> {
    let count = |is_roce| {
        let of_kind = || headers.iter().filter(move |header| header.is_roce == is_roce);
        (of_kind().filter(|header| is_changed(header)).count(), of_kind().count())
    };
    let (roce, udp) = (count(true), count(false));
    let spares_roce = roce.1 > 0 && roce.0 == 0 && udp.0 == udp.1;
    let counts = [(roce, "RoCE datagrams"), (udp, "UDP probes")].into_iter().filter(|((_, all), _)| *all > 0);
    let counts: Vec<_> = counts.map(|((changed, all), what)| format!("{changed} of {all} {what}")).collect();
    let changed: Vec<_> = headers.iter().copied().filter(|header| is_changed(header)).collect();
    (!changed.is_empty() && !spares_roce).then(|| (changed, counts.join(", ")))
}

fn rewritten(path: &Path, from: Host, direction: &str, changed: &[&ArrivedHeader]) -> Finding {
    let dscps: BTreeSet<_> = changed.iter().map(|header| header.traffic_class >> 2).collect();
    let lossless = path.priorities[from.other()].as_ref().map_or(0, |priorities| priorities.lossless());
    let is_lossless = |dscp: &u8| lossless >> dscp & 1 == 1;
    // Without a RoCE datagram, it may be only other traffic that is kept out of the class.
    let is_certain = changed.iter().any(|header| header.is_roce);
    let (severity, effect) = match (is_lossless(&path.dscp()), dscps.iter().all(is_lossless)) {
        (_, true) => (Severity::Note, ", which is lossless there"),
        (true, false) => {
            (if is_certain { Severity::Error } else { Severity::Warning }, ", outside the lossless class")
        }
        (false, false) => (Severity::Warning, ""),
    };
    let dscps: Vec<_> = dscps.iter().take(8).map(u8::to_string).collect();
    let summary = format!(
        "packets {direction} leave with DSCP {} and arrive with DSCP {}{effect}",
        path.dscp(),
        dscps.join(" or ")
    );
    // A host or a switch that forces RoCE into its class does what it is meant to.
    if !is_lossless(&path.dscp()) && (severity == Severity::Note || path.dscp() == 0) {
        let fix = format!(
            "if that is the fabric's class for RoCE, keep the rule, and test it with --dscp {}",
            dscps[0]
        );
        return DSCP_REWRITTEN.note(Side::Path, summary).fix(fix);
    }
    let sender = &path.ends[from];
    let own_setting = match sender.port.kind {
        DeviceKind::Adapter if is_certain => {
            format!("; on {}, also see that no setting of {} forces a class", sender.host, sender.port.device)
        }
        _ => String::new(),
    };
    DSCP_REWRITTEN.at(severity, Side::Path, summary).fix(format!(
        "have the switch port of {} on {} trust DSCP, and remove any rule on the path that remarks DSCP \
         {}{own_setting}",
        sender.interface(),
        sender.host,
        path.dscp()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Pair;
    use crate::path::fixtures::{best, pfc_on, two_roce_hosts};

    /// The findings where two RoCE datagrams and then two UDP probes of class 106 arrive in these classes.
    fn found(classes: [u8; 4]) -> Vec<(&'static str, Severity)> {
        let priorities = Pair { local: Some(pfc_on(3)), remote: Some(pfc_on(3)) };
        let path = Path { traffic_class: 106, priorities, ..best(&two_roce_hosts()) };
        let header = |(place, traffic_class)| ArrivedHeader { traffic_class, routers: 1, is_roce: place < 2 };
        let headers: Vec<_> = classes.into_iter().enumerate().map(header).collect();
        judge(&path, Host::Local, &headers).iter().map(|found| (found.kind.id, found.severity)).collect()
    }

    #[test]
    fn no_fix_removes_a_rule_that_leads_into_the_lossless_class() {
        for priorities in [Pair { local: Some(pfc_on(3)), remote: Some(pfc_on(3)) }, Pair::default()] {
            let path = Path { traffic_class: 2, priorities, ..best(&two_roce_hosts()) };
            let found =
                judge(&path, Host::Local, &[ArrivedHeader { traffic_class: 106, routers: 1, is_roce: true }]);
            assert!(found[0].severity == Severity::Note && found[0].fix.ends_with("--dscp 26"), "{found:?}");
        }
    }

    #[test]
    fn a_change_counts_as_far_as_it_is_known_to_hit_roce() {
        assert_eq!(found([2, 2, 106, 106]), [("dscp-rewritten", Severity::Error)]);
        assert_eq!(found([106, 106, 2, 106]), [("dscp-rewritten", Severity::Warning)]);
        assert_eq!(found([98; 4]), [("dscp-rewritten", Severity::Note)]);
        assert_eq!(found([104; 4]), [("ecn-bleached", Severity::Warning)]);
    }

    #[test]
    fn a_congestion_mark_an_adapters_own_ecn_bits_and_a_rule_for_other_traffic_are_no_fault() {
        for classes in [[106; 4], [107; 4], [104, 104, 106, 106], [106, 106, 2, 2]] {
            assert_eq!(found(classes), []);
        }
    }
}
