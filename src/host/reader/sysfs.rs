//! Reads RDMA devices and their ports from /sys/class/infiniband.

use super::{Depth, kernel_device_kind, nvswitch, pci};
use crate::host::bounded::{MOST_DEVICES, MOST_PORTS};
use crate::host::counters::Counter;
use crate::host::timeout::{DEVICE_TIMEOUT, run_all};
use crate::host::tree::Node;
use crate::host::{Device, DeviceKind, GidSlot, NodeAccess, Port, Uverbs, process};
use crate::name::Name;
use rdmakit_verbs::ranking::FULL_MEMBER;
use rdmakit_verbs::{Gid, GidType, LinkLayer, PortState};
use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::os::unix::fs::MetadataExt;

pub(super) fn devices(root: &Node, depth: Depth) -> Vec<Device> {
    let mut entries = root.at("sys/class/infiniband").directories();
    // The length is in the key so that mlx5_2 comes before mlx5_10.
    entries.sort_by_key(|entry| {
        (entry.name().trim_end_matches(|c: char| c.is_ascii_digit()).to_owned(), entry.name().len())
    });
    entries.truncate(MOST_DEVICES);
    let inputs = entries.iter().map(|entry| (root.clone(), entry.clone()));
    let jobs = inputs.map(|(root, entry)| move || device(&root, &entry, depth)).collect();
    let uverbs = root.at("sys/class/infiniband_verbs").children();
    let uverbs: BTreeMap<_, _> =
        uverbs.iter().filter_map(|entry| Some((entry.at("ibdev").text()?, entry))).collect();
    let complete = |(entry, answer): (&Node, Option<Device>)| {
        let unanswered = Device::named(Name::new(entry.name()), DeviceKind::Adapter);
        let mut device =
            Device { in_sysfs: true, ..answer.unwrap_or(Device { timed_out: true, ..unanswered }) };
        if depth != Depth::Quick {
            let of_function = entry.at("device/infiniband_verbs").children();
            device.uverbs = uverbs.get(entry.name()).copied().or(of_function.first()).map(|entry| Uverbs {
                name: Name::new(entry.name()),
                abi: entry.at("abi_version").number(),
                node: node_access(root, entry.name()),
            });
            device.exhausted = process::exhausted_quota(root, &root.at("proc/self"), &device.name);
        }
        device
    };
    entries.iter().zip(run_all(jobs, DEVICE_TIMEOUT)).map(complete).collect()
}

fn node_access(root: &Node, name: &str) -> Option<NodeAccess> {
    let directory = root.at("dev/infiniband");
    let node = directory.at(name);
    if !root.is_this_machine() {
        return (directory.exists() && !node.exists()).then_some(NodeAccess::Missing);
    }
    // Only opening the node shows what a device cgroup or a security module allows.
    Some(match std::fs::File::options().read(true).write(true).open(node.path()) {
        Ok(_) => NodeAccess::Opens,
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => NodeAccess::Missing,
        Err(error) => {
            let (mode, owner) =
                node.path().metadata().map_or((0, 0), |file| (file.mode() & 0o777, file.uid()));
            NodeAccess::Refused { errno: error.raw_os_error()?, mode, owner }
        }
    })
}

pub(super) fn device(root: &Node, entry: &Node, depth: Depth) -> Device {
    const SWITCH: u8 = 2;
    const RNIC: u8 = 4;
    let (name, kind) = (entry.name(), kernel_device_kind(entry, None));
    let software = kind != DeviceKind::Adapter;
    let node_type = entry.at("node_type").number::<u8>();
    let guid = |file| u64::from_str_radix(&entry.at(file).text()?.replace(':', ""), 16).ok();
    let nodes = entry.at("ports").children();
    let ports: Vec<_> =
        nodes.iter().filter_map(|node| port(entry, node, software, depth)).take(MOST_PORTS).collect();
    Device {
        management: super::is_smi_device(name)
            || node_type == Some(SWITCH)
            || !ports.iter().any(Port::is_ethernet) && nvswitch::is_management_function(root, entry),
        iwarp: node_type == Some(RNIC),
        model: entry.at("hca_type").first_line(),
        board: entry.at("board_id").first_line(),
        firmware: entry.at("fw_ver").first_line().filter(|_| !software),
        node_guid: guid("node_guid"),
        card_guid: guid("sys_image_guid").filter(|&guid| guid != 0),
        function: (!software).then(|| pci::function(&entry.at("device"), depth)).flatten(),
        ports,
        ..Device::named(Name::new(name), kind)
    }
}

fn port(device: &Node, node: &Node, software: bool, depth: Depth) -> Option<Port> {
    let number = node.name().parse().ok()?;
    let link_layer = node.at("link_layer").first_line().map(|text| match text.as_str() {
        "InfiniBand" => LinkLayer::Infiniband,
        "Ethernet" => LinkLayer::Ethernet,
        _ => LinkLayer::Unknown,
    });
    let infiniband = link_layer == Some(LinkLayer::Infiniband);
    let state = node.at("state").text().and_then(|text| port_state(&text));
    // A port with no link, like a software device, prints a rate that means nothing.
    let rate = node.at("rate").first_line().filter(|_| !software && state != Some(PortState::Down));
    let rate_gbps = rate.as_ref().and_then(|text| text.split_once(' ')?.0.parse().ok());
    let rate_gbps = rate_gbps.filter(|rate| (1.0..1e5).contains(rate));
    let lanes = rate.and_then(|text| Some(text.split_once('(')?.1.trim_end_matches(')').to_owned()));
    let coding = match lanes.as_deref().filter(|_| infiniband).map(|lanes| lanes.split(' ').nth(1)) {
        Some(None | Some("SDR" | "DDR" | "QDR")) => 0.8,
        Some(Some("FDR")) => 14.0625 / 14.0 * 64.0 / 66.0,
        _ => 1.0,
    };
    let error_count = |counter: &Counter| {
        let count = node.at("counters").at(counter.name).number().filter(|&count| count > 0)?;
        Some((Name::new(counter.name), count))
    };
    let parent = device.at("parent").text().map(|name| Name::new(&name));
    Some(Port {
        number,
        state,
        physical_state: node.at("phys_state").number(),
        link_layer,
        rate_gbps,
        data_gbps: rate_gbps.map(|rate| rate * coding),
        lanes: lanes.filter(|_| infiniband),
        lid: node.at("lid").hex().filter(|_| infiniband),
        sm_lid: node.at("sm_lid").hex().filter(|_| infiniband),
        netdev: parent.or_else(|| own_netdev(device, number)),
        no_gid_slots: link_layer == Some(LinkLayer::Ethernet) && has_no_gid_slots(node),
        errors: Counter::of_cable().filter(|_| depth != Depth::Quick).filter_map(error_count).collect(),
        ..Port::default()
    })
}

/// Reads `4: ACTIVE`. Some drivers print a name that does not match the number, and the number is right.
pub(in crate::host) fn port_state(text: &str) -> Option<PortState> {
    Some(match text.split([' ', ':', '\n']).next()?.parse::<u8>().ok()? {
        1 => PortState::Down,
        2 => PortState::Init,
        3 => PortState::Armed,
        4 | 5 => PortState::Active,
        _ => PortState::Unknown,
    })
}

/// The capability mask confirms it, since a recorded tree may have lost the table's files.
fn has_no_gid_slots(port: &Node) -> bool {
    !port.at("gids/0").exists() && port.at("gids").exists() && port.at("cap_mask").hex() == Some(0u32)
}

/// The interface of the same PCI function and port, for a port whose GIDs name none.
fn own_netdev(device: &Node, port: u8) -> Option<Name> {
    let all = device.at("device/net").children();
    let one_port = device.at("ports").children().len() == 1;
    let index = |netdev: &Node| netdev.at("dev_port").number::<u8>().max(netdev.at("dev_id").hex());
    let own = all.iter().filter(|netdev| one_port || index(netdev) == port.checked_sub(1));
    // Partitions and representors have longer names than the interface that they come from.
    own.min_by_key(|netdev| netdev.name().len()).map(|netdev| Name::new(netdev.name()))
}

pub(super) fn add_gids(root: &Node, device: &mut Device) {
    let ports = root.at("sys/class/infiniband").at(device.name.as_str()).at("ports");
    for port in &mut device.ports {
        let (gids, is_whole) = gid_table(&ports.at(port.number.to_string()), port.is_infiniband());
        port.set_gids(gids, is_whole || port.no_gid_slots);
        if port.is_infiniband() {
            port.pkeys = pkey_table(&ports.at(port.number.to_string()));
        }
    }
}

/// The slots in use. The bits that name the partition are 0 in an empty slot.
fn pkey_table(port: &Node) -> Vec<(u16, u16)> {
    let slot = |index: u16| Some((index, port.at(format!("pkeys/{index}")).hex::<u16>()?));
    (0..256).map_while(slot).filter(|(_, pkey)| pkey & !FULL_MEMBER != 0).collect()
}

/// The slots in use, and whether every slot could be read.
fn gid_table(port: &Node, infiniband: bool) -> (Vec<GidSlot>, bool) {
    let files = port.at("gids").children();
    let (mut slots, mut whole) = (Vec::new(), !files.is_empty());
    for file in &files {
        let Ok(index) = file.name().parse::<u8>() else { continue };
        let Some(address) = file.text().and_then(|text| text.parse::<Ipv6Addr>().ok()) else {
            whole = false;
            continue;
        };
        // Older kernels leave the prefix in a slot that is not in use.
        if address.is_unspecified()
            || address.to_bits() as u64 == 0 && (infiniband || address.segments()[0] == 0xfe80)
        {
            continue;
        }
        let attribute = |name| port.at("gid_attrs").at(name).at(file.name()).text();
        let gid_type = match attribute("types").as_deref() {
            _ if infiniband => GidType::Infiniband,
            Some("RoCE v2") => GidType::RoceV2,
            Some("IB/RoCE v1") => GidType::RoceV1,
            _ => GidType::Unknown,
        };
        let netdev = attribute("ndevs").map(|name| Name::new(&name));
        slots.push(GidSlot {
            index,
            gid: Gid::from(address.octets()),
            gid_type,
            netdev,
            prefix_len: None,
            vlan: false,
        });
    }
    slots.sort_by_key(|slot| slot.index);
    (slots, whole)
}
