//! An expectation given as a good host's snapshot: each of its active ports needs a counterpart that is no
//! worse. Names, addresses and serial numbers may differ.

use super::{Comparison, DataPort, FIND_ADAPTER, Need};
use crate::model::Subject;

fn same_model(good: DataPort, own: DataPort) -> bool {
    good.device.board == own.device.board && good.port.number == own.port.number
}

/// Ways to find a port's counterpart, the surest first. Devices are numbered as they are found, so after one
/// has vanished the PCI address tells more than the name.
const COUNTERPARTS: [fn(DataPort, DataPort) -> bool; 4] = [
    |good, own| {
        let functions = good.device.function.as_ref().zip(own.device.function.as_ref());
        same_model(good, own) && functions.is_some_and(|(a, b)| a.address == b.address)
    },
    |good, own| same_model(good, own) && good.device.name == own.device.name,
    |good, own| own.is_active() && same_model(good, own),
    |good, own| own.is_active() && good.port.link_layer == own.port.link_layer,
];

pub(super) fn compare(good: &[DataPort], own: &[DataPort]) -> Comparison {
    let mut pairs: Vec<(DataPort, Option<DataPort>)> =
        good.iter().filter(|port| port.is_active()).map(|&port| (port, None)).collect();
    let mut left = own.to_vec();
    for fits in COUNTERPARTS {
        for (good, own) in pairs.iter_mut().filter(|(_, own)| own.is_none()) {
            *own = left.iter().position(|&own| fits(*good, own)).map(|index| left.remove(index));
        }
    }
    let mut all = Comparison::default();
    if pairs.is_empty() {
        all.unknown.push((Subject::default(), "the good host's figures for that device".into()));
    }
    for (good, own) in pairs {
        let good_host = &good.snapshot.host;
        match own {
            None => {
                let at = good.device.function.as_ref().map(|function| format!(" at {}", function.address));
                let text = format!("{good}{} is missing, which the good host had", at.unwrap_or_default());
                all.lacks(Subject { interface: None, ..good.subject() }, text, FIND_ADAPTER);
            }
            Some(own) if !own.is_active() => all.inactive(own),
            Some(own) if own.port.link_layer.zip(good.port.link_layer).is_some_and(|(a, b)| a != b) => {
                let kind = if own.port.is_ethernet() { "Ethernet" } else { "InfiniBand" };
                let fix = "set the port's link type in its firmware and reset the card, which interrupts \
                           its traffic";
                all.lacks(own.subject(), format!("{own} is {kind}, unlike {good} on {good_host}"), fix);
            }
            Some(own) => all.add(Comparison::of_port(own, &needs(good, own))),
        }
    }
    all
}

fn needs(good: DataPort, own: DataPort) -> Vec<Need> {
    let link = good.device.pcie_link(good.snapshot.system.virtual_machine);
    let has_address = good.port.is_ethernet() && good.port.gids.iter().any(|slot| !slot.is_link_local());
    let needs = [
        good.obstacle().is_none().then_some(Need::Usable),
        good.gbps().map(Need::Gbps),
        good.port.active_mtu.map(Need::Mtu),
        good.snapshot.pfc(good.port).filter(|&mask| mask != 0).map(Need::Pfc),
        link.map(|link| Need::Pcie(link.payload_gbps(), link.to_string())),
        has_address.then_some(Need::Address),
        // Each model numbers its firmware in its own way.
        good.device.firmware.clone().filter(|_| good.device.board == own.device.board).map(Need::Firmware),
    ];
    needs.into_iter().flatten().collect()
}
