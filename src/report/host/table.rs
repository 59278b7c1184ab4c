//! The text tables that `doctor` and `devices` print. Every cell is escaped, since a snapshot may come from
//! anywhere.

use crate::diagnose::audit::{Egress, preferred};
use crate::host::snapshot::{Interface, Memlock, Snapshot};
use crate::host::{Device, DriverFamily, Port};
use crate::report::escape;
use crate::report::terminal::BOLD;
use crate::{path, units};
use rdmakit_verbs::ranking::FULL_MEMBER;
use rdmakit_verbs::{GidType, LinkLayer, PortState};
use std::fmt::Display;
use std::net::IpAddr;

pub(in crate::report) fn sections<const N: usize>(parts: [String; N]) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

fn cell(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Lays `rows` out in aligned columns, and leaves out any column that is empty.
pub(in crate::report) fn table<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = rows.map(|row| row.map(|cell| escape(&cell))).collect();
    let widest =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().filter(|&width| width > 0);
    let columns: Vec<_> =
        (0..N).filter_map(|column| Some((column, widest(column)?.max(headings[column].len())))).collect();
    let line = |row: [&str; N]| {
        let cells: Vec<_> =
            columns.iter().map(|&(column, width)| format!("{:width$}", row[column])).collect();
        cells.join("  ").trim_end().to_owned()
    };
    let body: String = rows.iter().map(|row| line(row.each_ref().map(String::as_str)) + "\n").collect();
    if body.is_empty() { body } else { format!("{BOLD}{}{BOLD:#}\n{body}", line(headings)) }
}

pub(in crate::report) fn vendor_stack(snapshot: &Snapshot) -> Option<String> {
    let system = &snapshot.system;
    system.module("mlx_compat")?;
    let version =
        ["mlx5_core", "mlx4_core"].into_iter().find_map(|name| system.module(name)?.version.as_ref());
    Some(format!("NVIDIA OFED {}", cell(version)).trim_end().into())
}

pub(in crate::report) fn driver(snapshot: &Snapshot, device: &Device) -> Option<String> {
    let bound = device.function.as_ref().and_then(|function| function.driver.as_ref());
    let software = || Some(DriverFamily::of(device).filter(|_| !device.is_adapter())?.module);
    let name = bound.map(|name| name.as_str()).or_else(software)?;
    let version = snapshot.system.module(name).and_then(|module| module.version.as_ref());
    Some(format!("{name} {}", cell(version)).trim_end().into())
}

fn rate(port: &Port) -> String {
    let rounded = |gbps: f64| (gbps * 10.0).round() / 10.0;
    let total = port.total_gbps.filter(|&total| Some(total) > port.data_gbps);
    cell(port.rate_gbps.map(rounded)) + &cell(total.map(|total| format!(" ({} in all)", rounded(total))))
}

fn state(device: &Device, port: &Port) -> String {
    let word = match port.state {
        Some(PortState::Active) => "active",
        Some(PortState::Armed) => "armed",
        Some(PortState::Init) => "init",
        Some(PortState::Down) => "down",
        _ if device.timed_out => "no answer",
        _ => "unknown",
    };
    let physical = port.physical_state_name().filter(|_| port.state != Some(PortState::Active));
    let remark = device.management.then_some("management").or(physical);
    format!("{word}{}", cell(remark.map(|remark| format!(" ({remark})"))))
}

pub(in crate::report) fn ports(snapshot: &Snapshot) -> String {
    let row = |device: &Device, port: &Port| {
        let function = device.function.as_ref();
        let link = port.link_layer.and_then(|layer| match layer {
            LinkLayer::Infiniband => Some("InfiniBand"),
            LinkLayer::Ethernet => Some(if device.iwarp { "iWARP" } else { "RoCE" }),
            _ => None,
        });
        let gid = preferred(port).filter(|_| port.is_ethernet() && !device.iwarp);
        let lid = port.lid.filter(|lid| (1..0xffff).contains(lid)).map(|lid| format!("lid {lid}"));
        let most =
            port.max_mtu.filter(|&most| Some(most) != port.active_mtu).map(|most| format!(" of {most}"));
        [
            if port.number == 0 {
                device.name.to_string()
            } else {
                format!("{}/{}", device.name, port.number)
            },
            state(device, port),
            cell(link),
            rate(port),
            cell(port.active_mtu.map(|mtu| format!("{mtu}{}", cell(most)))),
            cell(port.netdev.as_ref()),
            cell(gid.map(|slot| format!("gid {} {}", slot.index, slot.gid.ip())).or(lid)),
            cell(device.model.as_ref()),
            cell(driver(snapshot, device)),
            cell(device.firmware.as_ref()),
            cell(function.map(|function| &function.address)),
            cell(device.pcie_link(snapshot.system.virtual_machine)),
            cell(function.and_then(|function| function.numa_node)),
        ]
    };
    let rows = snapshot.devices.iter().flat_map(|device| {
        let portless = device.ports.is_empty().then(|| row(device, &Port::default()));
        device.ports.iter().map(move |port| row(device, port)).chain(portless)
    });
    table(
        [
            "port", "state", "link", "Gb/s", "MTU", "netdev", "address", "model", "driver", "firmware",
            "PCI", "PCIe", "NUMA",
        ],
        rows,
    )
}

fn each_port(snapshot: &Snapshot) -> impl Iterator<Item = (String, &Port)> {
    snapshot.devices.iter().flat_map(named_ports)
}

fn named_ports(device: &Device) -> impl Iterator<Item = (String, &Port)> {
    device.ports.iter().map(move |port| (format!("{}/{}", device.name, port.number), port))
}

pub(in crate::report) fn gids(snapshot: &Snapshot) -> String {
    // An iWARP port's GID only repeats its MAC address, and nothing is chosen by it.
    let rows = snapshot.devices.iter().filter(|device| !device.iwarp).flat_map(named_ports).flat_map(
        |(name, port)| {
            let chosen = preferred(port).map(|slot| slot.index);
            port.gids.iter().map(move |slot| {
                [
                    name.clone(),
                    slot.index.to_string(),
                    slot.gid.ip().to_string(),
                    cell((slot.gid_type != GidType::Unknown).then(|| path::protocol(slot.gid_type))),
                    cell(slot.netdev.as_ref()),
                    cell((chosen == Some(slot.index)).then_some("<- chosen")),
                ]
            })
        },
    );
    table(["port", "index", "GID", "type", "netdev", ""], rows)
}

pub(in crate::report) fn pkeys(snapshot: &Snapshot) -> String {
    let rows = each_port(snapshot).flat_map(|(name, port)| {
        port.pkeys.iter().map(move |&(index, pkey)| {
            let member = if pkey & FULL_MEMBER == 0 { "limited" } else { "full" };
            [name.clone(), index.to_string(), format!("{pkey:#06x}"), member.into()]
        })
    });
    table(["port", "index", "P_Key", "member"], rows)
}

fn next_hop(gateway: Option<IpAddr>) -> String {
    gateway.map_or("no gateway".into(), |gateway| format!("via {gateway}"))
}

pub(in crate::report) fn fact(label: &str, text: &str) -> String {
    format!("{BOLD}{label:<10}{BOLD:#}{}\n", escape(text))
}

fn join(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn priorities(what: &str, mask: u8) -> String {
    match mask {
        0 => format!("no {what}"),
        _ => format!("{what} on priority {}", join((0..8).filter(|priority| mask >> priority & 1 == 1))),
    }
}

fn interface(interface: &Interface) -> Option<String> {
    let bond = interface.bond.as_ref().map(|bond| {
        let policy = bond.hash_policy.as_ref().map(|policy| format!(", hashing {policy}"));
        format!("{} bond of {}{}", cell(bond.mode.as_ref()), join(&bond.members), cell(policy))
            .trim_start()
            .into()
    });
    let facts = [
        bond,
        interface.pfc.map(|mask| priorities("PFC", mask)),
        interface.pfc.filter(|&mask| mask != 0).map(|_| match interface.lossless_class() {
            Some(class) => format!("likely lossless class {class} (DSCP {})", class >> 2),
            None => "no DSCP is known to be lossless".into(),
        }),
        interface.ecn.map(|mask| priorities("ECN", mask)),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    (!facts.is_empty()).then(|| fact("netdev", &format!("{}: {}", interface.name, facts.join("; "))))
}

pub(in crate::report) fn settings(snapshot: &Snapshot) -> String {
    let system = &snapshot.system;
    let about = [
        Some(snapshot.host.to_string()),
        system.kernel.as_ref().map(|kernel| format!("Linux {kernel}")),
        system.virtual_machine.then(|| "a virtual machine".into()),
        vendor_stack(snapshot),
    ];
    let mut lines = vec![fact("host", &join(about.into_iter().flatten()))];
    lines.extend(snapshot.library.iter().filter_map(|library| Some(fact("library", library.path.as_ref()?))));
    lines.extend(system.memlock.map(|limit| match limit {
        Memlock::Unlimited => fact("memlock", "unlimited"),
        Memlock::Bytes(bytes) => fact("memlock", &units::bytes(bytes)),
    }));
    let governors = join(system.governors.iter().map(|(name, count)| format!("{name} on {count} CPUs")));
    lines.extend((!governors.is_empty()).then(|| fact("governor", &governors)));

    let mut under: Vec<_> = each_port(snapshot).filter_map(|(_, port)| snapshot.interface_of(port)).collect();
    let members = under.iter().flat_map(|interface| &interface.bond).flat_map(|bond| &bond.members);
    under.extend(members.filter_map(|name| snapshot.interface(name)).collect::<Vec<_>>());
    lines.extend(under.into_iter().filter_map(interface));
    for interface in &snapshot.interfaces {
        lines.extend(interface.tables.iter().map(|own| {
            let first = own.routes.first().map_or("no route".into(), |route| next_hop(route.gateway));
            fact("route", &format!("{} ({}): {}, {first}", interface.name, own.address, own.table))
        }));
    }
    lines.extend(each_port(snapshot).filter(|(_, port)| !port.pkeys.is_empty()).map(|(name, port)| {
        let pkeys = join(port.pkeys.iter().map(|(index, pkey)| format!("{pkey:#06x} at index {index}")));
        fact("P_Keys", &format!("{name}: {pkeys}"))
    }));
    lines.extend(each_port(snapshot).filter(|(_, port)| !port.errors.is_empty()).map(|(name, port)| {
        let counts = join(port.errors.iter().map(|(name, count)| format!("{name} {count}")));
        fact("counters", &format!("{name}, since their last reset: {counts}"))
    }));
    lines.extend((!snapshot.unread.is_empty()).then(|| fact("not read", &snapshot.unread.join("; "))));
    lines.concat()
}

pub(in crate::report) fn egress(
    address: IpAddr,
    &Egress { device, port, gid, netdev, assumed, ref route, needs_source }: &Egress,
) -> String {
    let through = cell(netdev.map(|netdev| format!("{netdev}, ")));
    let (name, number, index) = (&device.name, port.number, gid.index);
    let egress =
        format!("{through}{name}/{number}, GID {index} ({}, {})", gid.gid.ip(), path::protocol(gid.gid_type));
    let index = cell(port.is_ethernet().then(|| format!(" -x {index}")));
    let caveat = assumed.then(|| fact("assumed", "no route is known, but no other address could serve"));
    [
        fact("to", &address.to_string()),
        fact("from", &egress),
        cell(
            route
                .as_ref()
                .map(|route| fact("route", &format!("{}, {}", route.table, next_hop(route.gateway)))),
        ),
        fact("options", &format!("-d {name} -i {number}{index}")),
        cell(caveat),
        cell(needs_source.then(|| fact("librdmacm", "takes this route only if given the source address"))),
    ]
    .concat()
}
