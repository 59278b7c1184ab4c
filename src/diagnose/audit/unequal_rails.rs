//! Audit rules for rails of one host that are set up unalike. A job runs on all rails at once, so the odd one
//! sets its pace.

use super::{Audit, DevicePort, list};
use crate::diagnose::kinds::RAILS_DIFFER;
use crate::diagnose::wording;
use crate::model::{Finding, hostlist};

/// One setting that rails should share.
struct Setting {
    name: &'static str,
    /// The setting in words, if it is known.
    value: fn(&Audit, DevicePort) -> Option<String>,
    /// Whether the setting belongs to the network that a port is on, and not to its card.
    of_network: bool,
    fix: &'static str,
}

const SETTINGS: [Setting; 4] = [
    Setting {
        name: "PFC",
        value: |audit, target| audit.snapshot.pfc(target.port).filter(|_| target.is_roce()).map(wording::pfc),
        of_network: true,
        fix: "compare `dcb pfc show dev INTERFACE` for these ports, and set what the switches keep lossless \
              with `dcb pfc set`, which can take the link down and up and so interrupts its traffic",
    },
    Setting {
        name: "lossless class",
        value: |audit, target| {
            let has_pfc = audit.snapshot.pfc(target.port).is_some_and(|mask| mask != 0);
            Some(format!(
                "lossless class {}",
                audit.snapshot.lossless_class(target.port).filter(|_| has_pfc)?
            ))
        },
        of_network: true,
        fix: "compare `dcb app show dev INTERFACE` for these ports, and give all the switches' DSCP map",
    },
    Setting {
        name: "MTU",
        value: |_, target| Some(format!("MTU {}", target.port.active_mtu?)),
        of_network: true,
        fix: "give these ports and their switch ports one MTU: on RoCE with `ip link set INTERFACE mtu \
              BYTES`, and on InfiniBand in the subnet manager; either interrupts their traffic",
    },
    Setting {
        name: "firmware",
        value: |_, target| Some(format!("firmware {}", target.device.firmware.as_ref()?)),
        of_network: false,
        fix: "update the cards to one version and reset them, which interrupts their traffic",
    },
];

pub(super) fn differences(audit: &Audit) -> Vec<Finding> {
    // A virtual function of this host follows its physical one, or is some container's own business.
    let is_own = |target: &DevicePort| target.function().is_none_or(|function| function.parent.is_none());
    let mut findings = Vec::new();
    for setting in &SETTINGS {
        let mut groups: Vec<Vec<(DevicePort, String)>> = Vec::new();
        for target in audit.usable.iter().copied().filter(is_own) {
            let Some(value) = (setting.value)(audit, target) else { continue };
            match groups.iter_mut().find(|group| setting.should_match(group[0].0, target)) {
                Some(group) => group.push((target, value)),
                None => groups.push(vec![(target, value)]),
            }
        }
        findings.extend(groups.iter().filter_map(|group| setting.difference(audit, group)));
    }
    findings
}

impl Setting {
    /// A port of another model, rate or kind most likely serves storage or management, and is no rail.
    fn should_match(&self, a: DevicePort, b: DevicePort) -> bool {
        let network = |target: DevicePort| {
            let has_address = target.port.gids.iter().any(|slot| !slot.is_link_local());
            let port = target.port;
            (port.link_layer, port.rate_gbps, port.bond.is_some(), target.is_roce() && has_address)
        };
        (a.device.kind, &a.device.board, &a.device.model) == (b.device.kind, &b.device.board, &b.device.model)
            && if self.of_network { network(a) == network(b) } else { a.device.board.is_some() }
    }

    fn difference(&self, audit: &Audit, group: &[(DevicePort, String)]) -> Option<Finding> {
        let ports_with = |value: &String| {
            group.iter().filter(|(_, own)| own == value).map(|(target, _)| *target).collect()
        };
        let mut values: Vec<_> = group.iter().map(|(_, value)| value).collect();
        values.sort();
        values.dedup();
        let mut values: Vec<(_, Vec<_>)> =
            values.into_iter().map(|value| (value, ports_with(value))).collect();
        // Of two values that are equally common, the lower or absent one is the likelier fault.
        values.sort_by_cached_key(|(value, ports)| {
            (ports.len(), !value.starts_with("no "), hostlist::natural(value))
        });
        let [(odd_value, odd), .., (usual_value, usual)] = &values[..] else { return None };
        let others = match &usual[..] {
            [only] => format!("{only} has"),
            _ => format!("{} others have", usual.len()),
        };
        let summary = format!(
            "the rails of {} differ in {}: {} has {odd_value}, and {others} {usual_value}",
            audit.host, self.name, odd[0]
        );
        let named = |target: &DevicePort| match &target.port.netdev {
            Some(netdev) => format!("{target} ({netdev})"),
            None => target.to_string(),
        };
        let lines =
            values.iter().take(8).map(|(value, ports)| format!("{value}: {}", list(ports.iter().map(named))));
        let finding = RAILS_DIFFER.warning(audit.side, summary).all_evidence(lines);
        Some(finding.fix(format!("unless they are meant to differ, {}", self.fix)).about(odd[0].subject()))
    }
}
