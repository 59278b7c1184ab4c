//! Adds what libibverbs reports to the devices that sysfs showed.

use crate::host::bounded::{MOST_DEVICES, MOST_PORTS};
use crate::host::port::{OpenedDetails, SrdLimits};
use crate::host::timeout::{DEVICE_TIMEOUT, run_all, run_one};
use crate::host::tree::Node;
use crate::host::{Device, DeviceKind, GidSlot, Limits, Port, VerbsAccess, net};
use crate::name::Name;
use rdmakit_verbs::{Context, Error, GidEntry, PortState, Result, Transport};
use std::sync::{Arc, LazyLock};

/// Why libibverbs gave no list of devices.
#[derive(Debug, thiserror::Error)]
pub(in crate::host) enum ListError {
    #[error(transparent)]
    Failed(#[from] Error),
    #[error("libibverbs gave no list of devices within {} s", DEVICE_TIMEOUT.as_secs())]
    TimedOut,
}

/// Opens every device that libibverbs lists, and adds to `devices` any that sysfs did not show.
pub(super) fn add(devices: &mut Vec<Device>) -> std::result::Result<(), ListError> {
    let listed = run_one(rdmakit_verbs::Device::list, DEVICE_TIMEOUT).ok_or(ListError::TimedOut)??;
    devices.iter_mut().for_each(|device| device.verbs = Some(VerbsAccess::Unlisted));
    // The first job reads the addresses, within its time limit, since a stuck driver can block that too.
    let addresses = Arc::new(LazyLock::new(net::addresses));
    let (mut indexes, mut jobs) = (Vec::new(), Vec::new());
    for entry in listed.into_iter().take(MOST_DEVICES) {
        let name = Name::new(entry.name());
        let index = devices.iter().position(|device| device.name == name).unwrap_or_else(|| {
            let management = super::is_smi_device(entry.name());
            devices.push(Device { management, ..Device::named(name, DeviceKind::Adapter) });
            devices.len() - 1
        });
        let (mut device, addresses) = (devices[index].clone(), Arc::clone(&addresses));
        // A device that has timed out in sysfs would do so again.
        if !device.timed_out {
            indexes.push(index);
            jobs.push(move || {
                add_opened(&mut device, entry.open(), &addresses);
                device
            });
        }
    }
    for (index, answer) in indexes.into_iter().zip(run_all(jobs, DEVICE_TIMEOUT)) {
        match answer {
            Some(device) => devices[index] = device,
            None => devices[index].timed_out = true,
        }
    }
    Ok(())
}

/// Records the result of opening `device`. `addresses` are those of all the host's interfaces.
pub(in crate::host) fn add_opened(device: &mut Device, opened: Result<Context>, addresses: &[net::Address]) {
    device.verbs = Some(match opened.and_then(|context| query_device(device, &context, addresses)) {
        Ok(()) => VerbsAccess::Opens,
        Err(error) => VerbsAccess::Fails { error: error.to_string(), errno: error.raw_os_error() },
    });
}

fn query_device(device: &mut Device, context: &Context, addresses: &[net::Address]) -> Result<()> {
    let attr = context.attr();
    device.kind = super::kind_of(context);
    device.iwarp = attr.transport == Transport::Iwarp;
    device.node_guid = Some(attr.node_guid);
    if device.is_adapter() && !attr.firmware.is_empty() {
        device.firmware.get_or_insert_with(|| attr.firmware.clone());
    }
    let ports =
        (1..=attr.ports).take(MOST_PORTS).map(|number| query_port(device, context, number, addresses));
    device.ports = ports.collect::<Result<_>>()?;
    Ok(())
}

fn query_port(device: &Device, context: &Context, number: u8, addresses: &[net::Address]) -> Result<Port> {
    let (device_attr, attr) = (context.attr(), context.query_port(number)?);
    let mut port = device.ports.iter().find(|port| port.number == number).cloned().unwrap_or_default();
    (port.number, port.state, port.link_layer) = (number, Some(attr.state), Some(attr.link_layer));
    (port.active_mtu, port.max_mtu) = (Some(attr.active_mtu), Some(attr.max_mtu));
    let infiniband = port.is_infiniband();
    (port.lid, port.sm_lid) = (infiniband.then_some(attr.lid.0), infiniband.then_some(attr.sm_lid.0));

    let mut gids: Vec<_> =
        context.gid_table(number)?.iter().map(|entry| gid_slot(entry, addresses)).collect();
    let first_gid = gids.first().map(|slot| slot.gid.octets());
    let on_port = |address: &&net::Address| match first_gid {
        // An iWARP port's GID starts with its interface's MAC address.
        Some(gid) if device.iwarp => net::hardware_address(&address.interface) == gid[..6],
        // An IPoIB interface's 20-byte address ends with its port's GUID.
        Some(gid) if infiniband => net::hardware_address(&address.interface).get(12..) == Some(&gid[8..]),
        _ => false,
    };
    let own: Vec<_> = addresses.iter().filter(on_port).collect();
    if let Some(slot) = gids.first_mut().filter(|_| device.iwarp) {
        // Verbs name no interface for an iWARP port. VLANs share its MAC address, and have longer names.
        slot.netdev = own.iter().map(|own| &own.interface).min_by_key(|name| name.as_str().len()).cloned();
    }
    // A GID of another network namespace has that namespace's interface index, which may equal one of ours.
    for slot in gids.iter_mut().filter(|slot| !device.iwarp && slot.is_foreign() && !slot.is_link_local()) {
        (slot.netdev, slot.vlan) = (None, false);
    }
    port.set_gids(gids, true);

    // On InfiniBand, only sysfs has the advertised rate, and an older libibverbs takes XDR for NDR.
    let of_sysfs = port.data_gbps.filter(|_| infiniband);
    let has_rate = device.is_adapter() && attr.state != PortState::Down;
    port.data_gbps = [attr.rate_gbps, of_sysfs].into_iter().flatten().reduce(f64::max).filter(|_| has_rate);
    port.rate_gbps = port.data_gbps.map(|data| port.rate_gbps.filter(|_| infiniband).unwrap_or(data));
    port.total_gbps = attr.total_gbps.filter(|_| has_rate);
    super::rate::correct(&Node::this_machine(), &device.name, &mut port);

    let pkeys = if infiniband { context.pkey_table(number)? } else { Vec::new() };
    port.pkeys = pkeys.iter().map(|entry| (entry.index, entry.pkey)).collect();
    let partitions = own.iter().filter_map(|address| Some((address.ip, net::pkey(&address.interface)?)));
    port.opened = Some(OpenedDetails {
        transport: device_attr.transport,
        global_route_required: attr.global_route_required,
        partitions: partitions.collect(),
        addresses: own.iter().map(|address| address.ip).collect(),
        interfaces: own.iter().map(|address| address.interface.clone()).collect(),
        limits: Limits {
            queue_depth: device_attr.max_queue_depth,
            cq_entries: device_attr.max_cq_entries,
            message_size: attr.max_message_size,
            atomics: device_attr.atomics,
            srd: context.query_srd()?.map(|srd| SrdLimits {
                read_size: srd.reads.then_some(srd.max_rdma_size),
                write_size: srd.writes.then_some(srd.max_rdma_size),
            }),
        },
    });
    Ok(port)
}

fn gid_slot(entry: &GidEntry, addresses: &[net::Address]) -> GidSlot {
    let netdev = entry.ifindex.and_then(net::interface_name);
    GidSlot {
        index: entry.index,
        gid: entry.gid,
        gid_type: entry.gid_type,
        prefix_len: addresses
            .iter()
            .find(|address| address.ip == entry.gid.ip())
            .map(|address| address.prefix_len),
        vlan: netdev.as_ref().is_some_and(net::is_vlan),
        netdev,
    }
}
