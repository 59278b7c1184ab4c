//! Findings about the choice of a path: why none exists, and what is worth saying about the one chosen.

use super::kinds::*;
use super::wording::{self, describe};
use crate::host::inventory::{Inventory, UsablePort};
use crate::host::net::{is_link_local, same_subnet};
use crate::host::{DeviceKind, GidSlot};
use crate::model::{Finding, Host, Pair, Severity, Side, Subject};
use crate::name::Name;
use crate::path::{Ceiling, End, HostView, NoPath, Path, Routes};
use crate::units::figure;
use rdmakit_verbs::ranking::pkeys_match;
use rdmakit_verbs::{GidType, LinkLayer, PortState, Transport};

fn gid_flag(host: Host) -> &'static str {
    if host == Host::Local { "-x" } else { "--remote-gid-index" }
}

/// The command-line options that select exactly this path.
pub(super) fn flags_for(path: &Path) -> String {
    let Pair { local, remote } = &path.ends;
    let theirs =
        if remote.port.number == 1 { remote.port.device.to_string() } else { remote.port.to_string() };
    let devices = format!("-d {} -i {} --remote-device {theirs}", local.port.device, local.port.number);
    match local.port.link_layer {
        LinkLayer::Infiniband => devices,
        _ => format!("{devices} -x {} --remote-gid-index {}", local.gid.index, remote.gid.index),
    }
}

/// The test needs an address of the soft device that an open server does not offer.
pub(super) fn addresses_withheld(server: &Inventory) -> Finding {
    let summary =
        format!("the open server on {} offers soft only on the address that you named", server.host);
    SERVER_LIMIT
        .error(Host::Remote, summary)
        .fix("name the server by its address on the network under test, or start it with -x or with a key")
}

/// Points out the `working` path when the device that the user named on `host` is down.
pub fn another_device_works(host: Host, working: &Path) -> Finding {
    let (end, flags) = (&working.ends[host], flags_for(working));
    WRONG_DEVICE_CHOSEN
        .warning(host, format!("{} on {} is up and reaches the peer", end.port, end.host))
        .fix(format!("if the other port is meant to be down, leave the choice to the route, or use {flags}"))
        .about(end.subject())
}

/// Explains why no path exists. `unforced` is the path that would be chosen with no GID index given, and
/// whether a probe passed on it.
pub fn no_path(why: &NoPath, views: &Pair<HostView>, unforced: Option<(&Path, bool)>) -> Finding {
    let finding = explain_no_path(why, views, unforced);
    let name = |host: Host| &views[host].inventory.host;
    let subject = match (why, finding.side) {
        (_, Side::Both | Side::Path) => return finding,
        (
            NoPath::Transport(host, port)
            | NoPath::Inactive(host, port)
            | NoPath::NoGid(host, port)
            | NoPath::GidIndexEmpty(host, port, _),
            _,
        ) => port.subject(name(*host)),
        (_, Side::Local) => Subject { host: Some(name(Host::Local).clone()), ..Subject::default() },
        (_, Side::Remote) => Subject { host: Some(name(Host::Remote).clone()), ..Subject::default() },
    };
    finding.about(subject)
}

fn explain_no_path(why: &NoPath, views: &Pair<HostView>, unforced: Option<(&Path, bool)>) -> Finding {
    let name = |host: &Host| &views[*host].inventory.host;
    let ports = |host: &Host| views[*host].inventory.ports.iter();
    let listing = |host: &Host| {
        format!(
            "{} has {}",
            name(host),
            ports(host).map(UsablePort::to_string).collect::<Vec<_>>().join(", ")
        )
    };
    match why {
        NoPath::NoGid(Host::Remote, _) | NoPath::GidIndexEmpty(Host::Remote, ..) | NoPath::GidKinds(_)
            if views.remote.inventory.addresses_withheld =>
        {
            addresses_withheld(&views.remote.inventory)
        }
        NoPath::NoDevice(host) => NO_RDMA_DEVICE
            .error(*host, format!("{} has no RDMA device that it can use", name(host)))
            .all_evidence(views[*host].inventory.obstacles.clone())
            .fix("load the adapter's RDMA driver; to test without an adapter, use -d soft"),
        NoPath::NoSuchDevice(host, device) if ports(&host.other()).any(|port| port.device == *device) => {
            DEVICE_NAMES_DIFFER
                .error(
                    *host,
                    format!("{device} is a device of {}, but not of {}", name(&host.other()), name(host)),
                )
                .evidence(listing(host))
                .fix(
                    "leave the device to be chosen from the route; names follow each host's slots and probe \
                     order",
                )
        }
        NoPath::NoSuchDevice(host, device) => NO_SUCH_DEVICE
            .error(*host, format!("{} has no device {device}", name(host)))
            .evidence(listing(host))
            .all_evidence(views[*host].inventory.obstacles.clone())
            .fix("name one of those, or leave the device to be chosen from the route"),
        NoPath::NoSuchPort(host, number) => NO_SUCH_DEVICE
            .error(*host, format!("{} has no such port {number}", name(host)))
            .evidence(listing(host))
            .fix("name one of those, or leave out -i"),
        NoPath::Transport(host, port)
            if port.transport == Transport::Iwarp
                && ports(&host.other()).all(UsablePort::is_roce)
                && ports(&host.other()).count() > 0 =>
        {
            let summary = format!(
                "{port} on {} is iWARP and {} has only RoCE; the two cannot talk",
                name(host),
                name(&host.other())
            );
            IWARP_VS_ROCE.error(Side::Both, summary).fix(
                "use one protocol on both hosts; on an Intel E810, `devlink dev param set pci/ADDRESS name \
                 enable_iwarp value false cmode runtime`, then the same with enable_roce and true; that \
                 interrupts every program on its RDMA device, and cuts it off from iWARP peers",
            )
        }
        NoPath::Transport(host, port) => {
            let (what, tool) = match port.transport {
                Transport::Iwarp => ("is iWARP, which connects only through librdmacm", "`rdmakit check -R`"),
                _ => (
                    "has no reliable connections (RC)",
                    "a newer rdmakit on that host if it is EFA, and otherwise with its maker's tools",
                ),
            };
            UNSUPPORTED
                .error(*host, format!("unsupported: {port} on {} {what}", name(host)))
                .fix(format!("test it with {tool}"))
        }
        NoPath::Inactive(host, port)
            if (port.state, port.link_layer) == (PortState::Init, LinkLayer::Infiniband) =>
        {
            let others_managed =
                views.any(|view| view.inventory.ports.iter().any(UsablePort::has_subnet_manager));
            wording::no_subnet_manager(*host, name(host), port, Some(port.sm_lid.0), others_managed)
        }
        NoPath::Inactive(host, port) => {
            wording::port_down(*host, name(host), port, port.state, port.netdev())
        }
        NoPath::NoGid(host, port) => {
            let why = "its interface has no address, or is in another network namespace";
            NO_IP_ADDRESS.error(*host, format!("{port} on {} has no GID: {why}", name(host))).fix(
                "give the interface an address; in a container, use the host's network or a macvlan of the \
                 interface",
            )
        }
        NoPath::GidIndexEmpty(host, port, index) => GID_INDEX_EMPTY
            .error(*host, format!("slot {index} of the GID table of {port} on {} is empty", name(host)))
            .all_evidence(port.gids.iter().take(16).map(describe))
            .fix(match unforced {
                Some((path, _)) => {
                    format!("leave out {0}, or use {0} {1}", gid_flag(*host), path.ends[*host].gid.index)
                }
                None => format!("leave out {}", gid_flag(*host)),
            }),
        NoPath::LinkLayers => LINK_LAYER_MISMATCH
            .error(Side::Both, "the hosts' active ports have no kind of link in common")
            .all_evidence([Host::Local, Host::Remote].iter().flat_map(|host| {
                let active = ports(host).filter(|port| port.state == PortState::Active);
                active.map(move |port| match port.is_efa() {
                    true => format!("{} {port} is EFA", name(host)),
                    false => format!("{} {port} is {:?}", name(host), port.link_layer),
                })
            }))
            .fix(
                "name ports of one kind with -d and --remote-device; only if a port is set to the wrong \
                 kind for its switch, `mlxconfig set LINK_TYPE_P1=...` and a reboot, which interrupts all \
                 work on that host",
            ),
        NoPath::Partitions => PKEY_MISMATCH
            .error(Side::Both, "the ports share no partition in which one of them is a full member")
            .all_evidence([Host::Local, Host::Remote].iter().flat_map(|host| {
                let keys = |port: &UsablePort| {
                    port.pkeys.iter().map(|(_, key)| format!("{key:#06x}")).collect::<Vec<_>>().join(", ")
                };
                let members = ports(host).filter(|port| !port.pkeys.is_empty());
                members.map(move |port| format!("{} {port} has P_Keys {}", name(host), keys(port)))
            }))
            .fix(
                "if the hosts are meant to talk, add both ports to one partition, at least one as `full`, \
                 in the subnet manager's partitions.conf",
            ),
        NoPath::GidKinds(slots) => {
            let lacking = unforced.is_none().then(|| port_without_address(slots, views)).flatten();
            lacking.unwrap_or_else(|| gid_kinds(slots, views, unforced))
        }
    }
}

/// A port that has lost its IPv4 address has only IPv6 GIDs left, which a peer without IPv6 cannot match.
fn port_without_address(slots: &Pair<GidSlot>, views: &Pair<HostView>) -> Option<Finding> {
    slots.each().into_iter().filter(|_| slots.local.gid_type == slots.remote.gid_type).find_map(
        |(host, slot)| {
            let Inventory { host: name, ports, .. } = &views[host].inventory;
            let port =
                ports.iter().find(|port| port.gids.contains(slot)).filter(|port| port.lacks_address())?;
            let summary =
                format!("{port} on {name} has no IP address, and the peer has no link-local GID to match");
            let finding =
                NO_IP_ADDRESS.error(host, summary).evidence(describe(slot)).about(port.subject(name));
            Some(finding.fix(add_address(name, slot)))
        },
    )
}

fn add_address(host: &Name, slot: &GidSlot) -> String {
    let netdev = slot.netdev.as_ref().map_or("INTERFACE", Name::as_str);
    format!("on {host}: `ip addr add ADDRESS/PREFIX dev {netdev}`")
}

/// For a path that had to use link-local GIDs. The finding blames the ports that have no other.
pub(super) fn no_routable_address(path: &Path, severity: Severity, consequence: &str) -> Finding {
    let side = Side::of(path.ends.map(|end| end.port.lacks_address())).unwrap_or(Side::Both);
    let lacking = path.ends.each().into_iter().map(|(_, end)| end).filter(|end| end.port.lacks_address());
    let (ports, fixes): (Vec<_>, Vec<_>) = lacking
        .map(|end| (format!("{} on {}", end.port, end.host), add_address(&end.host, &end.gid)))
        .unzip();
    let (cause, fix) = match &ports[..] {
        [] => (
            "the RDMA interfaces have no routable addresses in common".into(),
            "give both interfaces an address of the same family".into(),
        ),
        [port] => (format!("{port} has no routable IP address"), fixes.concat()),
        _ => (format!("{} have no routable IP address", ports.join(" and ")), fixes.join("; ")),
    };
    NO_IP_ADDRESS.at(severity, side, format!("{cause}, so {consequence}")).all_evidence(gids(path)).fix(fix)
}

fn gids(path: &Path) -> [String; 2] {
    path.ends.each().map(|(_, end)| format!("on {}, {}", end.host, describe(&end.gid)))
}

fn gid_kinds(slots: &Pair<GidSlot>, views: &Pair<HostView>, unforced: Option<(&Path, bool)>) -> Finding {
    let what = if slots.local.gid_type == slots.remote.gid_type { "address family" } else { "RoCE version" };
    let forced_badly = |host| {
        views[host].pick.gid_index.is_some()
            && unforced.is_none_or(|(path, _)| path.ends[host].gid != slots[host])
    };
    let side = Side::of(Pair { local: forced_badly(Host::Local), remote: forced_badly(Host::Remote) })
        .unwrap_or(Side::Both);
    let one_index =
        views.local.pick.gid_index.is_some() && views.local.pick.gid_index == views.remote.pick.gid_index;
    let finding = if one_index { &GID_INDEX_DIFFERS } else { &GID_WRONG_KIND }
        .error(side, format!("the two GIDs differ in {what}, so packets between them are dropped or crawl"))
        .all_evidence(
            slots.each().map(|(host, slot)| format!("on {}, {}", views[host].inventory.host, describe(slot))),
        );
    let Some((path, passed)) = unforced else {
        return finding.fix("give both RDMA interfaces an address of the same family");
    };
    let indexes =
        format!("-x {} --remote-gid-index {}", path.ends.local.gid.index, path.ends.remote.gid.index);
    finding
        .evidence(format!(
            "a probe {} on {path}",
            if passed { "passes" } else { "fails too, for another reason," }
        ))
        .fix(format!("leave the indexes out, or use {indexes}"))
}

/// What is amiss with a chosen path. `unforced` is the path that would be chosen with no GID index given.
pub fn remarks(path: &Path, unforced: &Path) -> Vec<Finding> {
    let remarks =
        [inferior_gid(path, unforced), mtu_mismatch(path), unequal_rates(path), other_partition(path)];
    remarks.into_iter().flatten().map(|finding| path.set_subject(finding)).collect()
}

/// Warns of a path that should have worked, among those that `failed` a probe before `chosen` passed. Nothing
/// says that InfiniBand ports or different subnets are connected. Another VLAN of the chosen ports is only a
/// note, since RDMA is often kept to one.
pub fn passed_over(failed: &[Path], chosen: &Path, routes: &Routes) -> Option<Finding> {
    let should_pass = |path: &&Path| {
        let Pair { local, remote } = path.ends.map(|end| end.gid.gid.ip());
        let one_subnet = path.ends.local.gid.prefix_len.is_some_and(|len| same_subnet(local, remote, len));
        let routed_rail = path.ends.local.port.device == path.ends.remote.port.device
            && routes.own_table(&path.ends.local.gid).is_some();
        path.ends.local.port.is_roce()
            && !is_link_local(local)
            && (one_subnet || routed_rail)
            && path.rate_gbps() <= chosen.rate_gbps()
    };
    let ports = |path: &Path| path.ends.each().map(|(_, end)| end.port.to_string());
    let interfaces = |path: &Path| path.ends.each().map(|(_, end)| end.gid.netdev.clone());
    let finding = |path: &Path| {
        let (severity, what) = match (ports(path) == ports(chosen), interfaces(path) == interfaces(chosen)) {
            (false, _) => (Severity::Warning, "between two ports that share a subnet or a rail"),
            (true, true) => (Severity::Warning, "between the addresses that programs would take first"),
            (true, false) => (Severity::Note, "on another VLAN of these ports"),
        };
        let summary = format!("a probe failed {what}, so the test took the next pair");
        let finding = OTHER_PATH_FAILED.at(severity, Side::Path, summary).evidence(path.to_string());
        finding.fix(format!("find the cause with {}", flags_for(path)))
    };
    failed.iter().filter(should_pass).map(finding).min_by_key(|found| std::cmp::Reverse(found.severity))
}

/// Points out a faster path than the chosen one. All of `ranked` before index `chosen` failed a probe.
pub fn faster_path(ranked: &[Path], chosen: usize) -> Option<Finding> {
    let rate = ranked[chosen].rate_gbps()?;
    // Ports that have no address are not meant to be used.
    let in_use = |path: &Path| {
        path.ends.local.port.link_layer == LinkLayer::Infiniband
            || !path.ends.any(|end| is_link_local(end.gid.gid.ip()))
    };
    let (index, faster) =
        ranked.iter().enumerate().find(|(_, path)| path.rate_gbps() > Some(rate) && in_use(path))?;
    let ports = format!(
        "both hosts have {} Gb/s ports, and this test ran on {} Gb/s ones",
        figure(faster.rate_gbps()?),
        figure(rate)
    );
    let finding = match index < chosen {
        true => FASTER_PATH.warning(Side::Path, format!("{ports}, because a probe failed on the faster")),
        false => FASTER_PATH.note(Side::Both, format!("{ports}, which the host's name leads to")),
    };
    Some(finding.evidence(faster.to_string()).fix(format!("test those with {}", flags_for(faster))))
}

/// Many programs assume P_Key index 0. Only a note, since fabrics that keep tenants apart break that on
/// purpose.
fn other_partition(path: &Path) -> Option<Finding> {
    let first =
        path.ends.map(|end| end.port.pkeys.iter().find(|(index, _)| *index == 0).map(|(_, key)| *key));
    if first.local.zip(first.remote).is_some_and(|(ours, theirs)| pkeys_match(ours, theirs)) {
        return None;
    }
    let side = Side::of(path.ends.map(|end| end.pkey_index != 0))?;
    let indexes = path.ends.each().map(|(_, end)| format!("index {} on {}", end.pkey_index, end.host));
    let summary =
        "the ports cannot talk with P_Key index 0 on both, so programs that assume it will time out";
    let fix = format!("give them the P_Key that this test took: {}", indexes.join(" and "));
    Some(PKEY_MISMATCH.note(side, summary).fix(fix))
}

fn unequal_rates(path: &Path) -> Option<Finding> {
    let rates = Pair { local: path.ends.local.port.data_gbps?, remote: path.ends.remote.port.data_gbps? };
    let (slow, _) = rates.each().into_iter().find(|(host, rate)| **rate < rates[host.other()])?;
    let end = &path.ends[slow];
    let summary = format!(
        "{} on {} runs at {} Gb/s, and its peer at {}",
        end.port,
        end.host,
        figure(rates[slow]),
        figure(rates[slow.other()])
    );
    // Only a note: unequal adapters are common, and a port cannot say what rate it is meant to have.
    let fix = "if the two should be equal, check that port's cable, and its switch port's speed and split";
    Some(LINK_RATE_LOW.note(slow, summary).fix(fix))
}

fn inferior_gid(path: &Path, unforced: &Path) -> Option<Finding> {
    let v1 = |path: &Path| path.ends.local.gid.gid_type == GidType::RoceV1;
    let link_local = |path: &Path| path.ends.any(|end| end.gid.is_link_local());
    let better = format!(
        "leave the indexes out, or use -x {} --remote-gid-index {}",
        unforced.ends.local.gid.index, unforced.ends.remote.gid.index
    );
    if v1(path) && !v1(unforced) {
        let summary = format!("the GID that was asked for is RoCE v1, which {}", wording::V1_DRAWBACKS);
        Some(GID_WRONG_KIND.warning(Side::Both, summary).all_evidence(gids(path)).fix(better))
    } else if link_local(path) && !link_local(unforced) {
        let summary =
            "the GID that was asked for is link-local, so it works only within one Ethernet segment";
        Some(GID_WRONG_KIND.note(Side::Both, summary).all_evidence(gids(path)).fix(better))
    } else if path.ends.any(|end| end.gid.is_ipv6_link_local()) {
        let consequence = "the test uses link-local GIDs, which applications do not";
        Some(no_routable_address(path, Severity::Warning, consequence))
    } else {
        None
    }
}

/// The GID's interface, after the port's own if it is a VLAN on that.
fn interfaces(end: &End) -> Option<Vec<&Name>> {
    let own = end.gid.netdev.as_ref()?;
    Some(end.port.netdev().filter(|&parent| end.gid.vlan && parent != own).into_iter().chain([own]).collect())
}

fn mtu_mismatch(path: &Path) -> Option<Finding> {
    let Pair { local, remote } = &path.ends;
    let (small, large) =
        if local.port.active_mtu < remote.port.active_mtu { (local, remote) } else { (remote, local) };
    // Soft's MTU is that of an ordinary interface, which nobody set with RDMA in mind.
    let severity = if path.ends.any(|end| end.port.kind == DeviceKind::Soft) {
        Severity::Note
    } else {
        Severity::Warning
    };
    let (low, high) = (small.port.active_mtu, large.port.active_mtu);
    (low != high).then(|| {
        let summary = format!(
            "the ports' MTUs differ, so the test uses {}; a program that assumes {high} will fail",
            path.mtu
        );
        let fix = match interfaces(small) {
            Some(interfaces) => format!(
                "if the switches allow it, on {}: {}, which interrupts traffic; otherwise lower the MTU on \
                 {}",
                small.host,
                wording::set_mtu(&interfaces, high),
                large.host
            ),
            None => "give both ports the same MTU in the subnet manager and on their switch ports".into(),
        };
        let mtus = [small, large]
            .map(|end| format!("{} {} has active MTU {}", end.host, end.port, end.port.active_mtu));
        MTU_MISMATCH.at(severity, Side::Both, summary).all_evidence(mtus).fix(fix)
    })
}

/// What keeps the ceiling of a path of adapters below what its ports could do.
pub fn limits(path: &Path, size: u32) -> Vec<Finding> {
    let Some(ceiling) = Ceiling::of(path, size) else { return Vec::new() };
    let narrow = path.ends.each().into_iter().filter_map(|(host, end)| {
        let link = end.pcie().filter(|(link, _)| link.payload_gbps() < ceiling.link_gbps)?;
        let finding = super::pcie::limited((host, &end.host), &end.port, link, ceiling.link_gbps);
        Some(finding.about(end.subject()))
    });
    narrow.chain(super::gpu::hindrances(path, size)).chain(mtu_small(path, size, ceiling)).collect()
}

fn mtu_small(path: &Path, size: u32, ceiling: Ceiling) -> Option<Finding> {
    let Pair { local, remote } = &path.ends;
    let most = local.port.max_mtu.min(remote.port.max_mtu);
    let raised =
        Ceiling::of(&Path { mtu: most, ..path.clone() }, size).filter(|raised| raised.gbps > ceiling.gbps)?;
    let interfaces = interfaces(local).filter(|_| !path.ends.any(|end| end.port.active_mtu != path.mtu))?;
    let summary = format!(
        "RoCE packets carry {} bytes; {most} would raise the ceiling from {} to {} Gb/s",
        path.mtu,
        figure(ceiling.gbps),
        figure(raised.gbps)
    );
    Some(MTU_SMALL.note(Side::Both, summary).fix(wording::raise_mtu(&interfaces, most, &remote.host)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::path::fixtures::{best, two_roce_hosts};

    fn refusal(views: &Pair<HostView>) -> (&'static str, Side) {
        let finding = no_path(&crate::path::candidates(views).unwrap_err(), views, None);
        (finding.kind.id, finding.side)
    }

    fn ids(findings: &[Finding]) -> Vec<(&'static str, Severity, Side)> {
        findings.iter().map(|finding| (finding.kind.id, finding.severity, finding.side)).collect()
    }

    #[test]
    fn one_hosts_name_for_a_device_is_not_the_others() {
        let mut views = two_roce_hosts();
        views.remote.inventory.ports[0].device = Name::new("rocep1s0");
        views.remote.pick.device = Some(Name::new("mlx5_bond_0"));
        assert_eq!(refusal(&views), ("device-names-differ", Side::Remote));
    }

    #[test]
    fn a_partition_at_another_index_is_pointed_out() {
        use crate::path::fixtures::{infiniband, view};
        let mut views = Pair {
            local: view("a", "192.168.0.1", vec![infiniband("mlx5_0", 1, 7)]),
            remote: view("b", "192.168.0.2", vec![infiniband("mlx5_0", 2, 7)]),
        };
        assert_eq!(ids(&remarks(&best(&views), &best(&views))), []);
        views.local.inventory.ports[0].pkeys = vec![(0, 0x7fff), (1, 0x8001)];
        views.remote.inventory.ports[0].pkeys = vec![(0, 0x7fff), (3, 0x8001)];
        let found = remarks(&best(&views), &best(&views));
        assert_eq!(ids(&found), [("pkey-mismatch", Severity::Note, Side::Both)]);
        assert!(found[0].fix.contains("index 1 on a and index 3 on b"), "{}", found[0].fix);
        views.remote.inventory.ports[0].pkeys = vec![(0, 0x8002), (3, 0x8005)];
        views.local.inventory.ports[0].pkeys = vec![(0, 0x8002), (1, 0x8005)];
        assert_eq!(ids(&remarks(&best(&views), &best(&views))), [], "index 0 works too");
    }

    #[test]
    fn a_lost_address_is_named_against_a_peer_without_ipv6() {
        let mut views = two_roce_hosts();
        views.local.inventory.ports[0].gids.drain(..2);
        views.remote.inventory.ports[0].gids.truncate(2);
        assert_eq!(refusal(&views), ("no-ip-address", Side::Remote));
    }

    #[test]
    fn a_dead_rail_is_not_passed_over_in_silence() {
        let rail = |device, address| {
            let mut views = two_roce_hosts();
            views.remote.inventory.ports[0] = crate::path::fixtures::roce(device, 2, &[address]);
            crate::path::fixtures::best(&views)
        };
        let chosen = rail("mlx5_1", "10.0.0.2");
        let finding = |device, address| passed_over(&[rail(device, address)], &chosen, &Routes::default());
        assert_eq!(finding("mlx5_0", "10.0.0.3").unwrap().kind.id, "other-path-failed");
        assert!(finding("mlx5_0", "10.9.0.3").is_none());
    }

    #[test]
    fn dead_addresses_of_the_chosen_ports_are_not_passed_over_in_silence() {
        let (dead, mut chosen) = (best(&two_roce_hosts()), best(&two_roce_hosts()));
        let severity = |chosen: &Path| {
            passed_over(std::slice::from_ref(&dead), chosen, &Routes::default()).unwrap().severity
        };
        chosen.ends.local.gid.index += 2;
        assert_eq!(severity(&chosen), Severity::Warning);
        chosen.ends.local.gid.netdev = Some(Name::new("eth0.100"));
        assert_eq!(severity(&chosen), Severity::Note);
    }

    #[test]
    fn a_routed_rail_that_has_lost_its_routes_is_tried_first_and_not_passed_over_in_silence() {
        let mut views = crate::path::fixtures::policy_routed_hosts();
        views.local.pick.device = Some(Name::new("mlx5_1"));
        views.remote.routes.by_gid[1].to.values_mut().for_each(|route| *route = None);
        let paths = crate::path::candidates(&views).unwrap().paths;
        let finding = passed_over(&paths[..1], &paths[1], &views.local.routes).unwrap();
        assert!(finding.fix.contains("--remote-device mlx5_1"), "{}", finding.fix);
    }

    #[test]
    fn iwarp_is_broken_only_against_roce() {
        let mut views = two_roce_hosts();
        views.remote.inventory.ports[0].transport = Transport::Iwarp;
        assert_eq!(refusal(&views), ("iwarp-vs-roce", Side::Both));
        views.local.inventory.ports[0].transport = Transport::Iwarp;
        assert_eq!(refusal(&views), ("unsupported", Side::Local));
    }

    #[test]
    fn a_slow_path_never_stands_in_silently_for_a_fast_one() {
        let fast = best(&two_roce_hosts());
        let mut slow = fast.clone();
        slow.ends.local.port.data_gbps = Some(25.0);
        let severity = |ranked: [&Path; 2], chosen| {
            faster_path(&ranked.map(Clone::clone), chosen).map(|finding| finding.severity)
        };
        assert_eq!(severity([&fast, &slow], 1), Some(Severity::Warning));
        assert_eq!(severity([&slow, &fast], 0), Some(Severity::Note));
        assert_eq!(severity([&fast, &slow], 0), None);
    }

    #[test]
    fn the_slower_port_is_pointed_out() {
        let mut path = best(&two_roce_hosts());
        assert_eq!(ids(&remarks(&path, &path)), []);
        path.ends.remote.port.data_gbps = Some(50.0);
        assert_eq!(ids(&remarks(&path, &path)), [("link-rate-low", Severity::Note, Side::Remote)]);
    }

    #[test]
    fn a_narrow_slot_warns_and_a_small_mtu_is_noted_only_where_it_is_the_limit() {
        let mut path = best(&two_roce_hosts());
        let noted = limits(&path, 65_536);
        assert_eq!(ids(&noted), [("mtu-small", Severity::Note, Side::Both)]);
        assert!(
            noted[0].summary.contains("98.0") && noted[0].fix.contains("ip link set bond0 mtu 4200"),
            "{noted:?}"
        );
        path.ends.local.port.pcie =
            Some(crate::model::PcieLink { function: Name::new("0000:01:00.0"), lanes: 8, speed: 8.0 });
        assert_eq!(ids(&limits(&path, 65_536)), [("pcie-link-limited", Severity::Warning, Side::Local)]);
        path.ends.local.port.pcie_cause = crate::model::PcieCause::Design;
        assert_eq!(ids(&limits(&path, 65_536)), [("pcie-link-limited", Severity::Note, Side::Local)]);
    }
}
