//! What the hosts' ports are, and which differ from the rest.

use super::matrix::Sheet;
use super::rails::{self, Wanted};
use super::{Member, folded};
use crate::diagnose::kinds::{HOSTS_DIFFER, PORT_UNTESTED};
use crate::diagnose::{Finding, Severity, Side};
use crate::host::inventory::DeviceKind;
use std::collections::BTreeMap;

/// The name in the record, the name in a sentence, and how much a difference matters.
const COMPARED: [(&str, &str, Severity); 4] = [
    ("rate", "rate", Severity::Warning),
    ("pcie", "PCIe link", Severity::Warning),
    ("mtu", "MTU", Severity::Warning),
    ("firmware", "firmware", Severity::Note),
];

pub(super) fn facts(members: &[Member], sheet: &Sheet, member: usize) -> Option<BTreeMap<String, String>> {
    let port = sheet.rail.port(members, member)?;
    let firmware =
        members[member].census.as_ref()?.firmware.get(&port.device).filter(|version| !version.is_empty());
    // A port that is down reports a rate and an MTU that it does not have.
    let active = port.state == rdmakit_verbs::PortState::Active;
    let mtu = sheet.mtus[member].or((active && port.kind != DeviceKind::Soft).then_some(port.active_mtu));
    let facts = [
        ("device", Some(port.to_string())),
        (
            "rate",
            port.rate_gbps.filter(|_| active).map(|rate| format!("{} Gb/s", (rate * 10.0).round() / 10.0)),
        ),
        ("pcie", port.pcie.as_ref().map(ToString::to_string)),
        ("mtu", mtu.map(|mtu| mtu.to_string())),
        ("firmware", firmware.cloned()),
    ];
    Some(facts.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect())
}

pub(super) fn differences(members: &[Member], sheet: &Sheet) -> Vec<Finding> {
    let all: Vec<_> = (0..members.len()).map(|member| facts(members, sheet, member)).collect();
    let compare = |(key, what, severity): (&str, &str, Severity)| {
        let mut by_value: BTreeMap<&String, Vec<u32>> = BTreeMap::new();
        for (member, value) in
            (0..).zip(&all).filter_map(|(member, facts)| Some((member, facts.as_ref()?.get(key)?)))
        {
            by_value.entry(value).or_default().push(member);
        }
        let mut kinds: Vec<_> = by_value.into_iter().collect();
        kinds.sort_by_key(|(_, hosts)| std::cmp::Reverse(hosts.len()));
        let ([(_, most), (_, next), ..], rail) = (&kinds[..], &sheet.rail.name) else { return None };
        let summary = if most.len() > next.len() {
            let odd = folded(members, kinds[1..].iter().flat_map(|(_, hosts)| hosts.clone()));
            format!("the {what} of {odd} on rail {rail} differs from the rest")
        } else {
            format!("the hosts differ in their {what} on rail {rail}")
        };
        let lines = kinds.iter().map(|(value, hosts)| format!("{value}: {}", folded(members, hosts.clone())));
        Some(
            HOSTS_DIFFER
                .at(severity, Side::Remote, summary)
                .all_evidence(lines)
                .fix("if that is not intended, compare `rdmakit doctor` on one host of each kind"),
        )
    };
    COMPARED.into_iter().filter_map(compare).collect()
}

/// Unless the user chose the rails.
pub(super) fn untested_ports(members: &[Member], sheets: &[Sheet], wanted: &Wanted) -> Option<Finding> {
    let mut left_out: BTreeMap<String, Vec<u32>> = BTreeMap::new();
    for (index, member) in members.iter().enumerate().filter(|_| wanted.subnets.is_empty()) {
        let tested: Vec<_> = sheets
            .iter()
            .filter_map(|sheet| sheet.rail.port(members, index))
            .map(ToString::to_string)
            .collect();
        for name in rails::in_use(member, wanted)
            .iter()
            .map(ToString::to_string)
            .filter(|name| !tested.contains(name))
        {
            left_out.entry(name).or_default().push(index as u32);
        }
    }
    (!left_out.is_empty()).then(|| {
        PORT_UNTESTED
            .note(Side::Remote, "some active ports are on no rail that most hosts have, and were not tested")
            .all_evidence(
                left_out.into_iter().map(|(name, hosts)| format!("{name}: {}", folded(members, hosts))),
            )
            .fix("test those hosts by themselves")
    })
}
