//! What libibverbs makes of this machine. Programs see what it sees, so it overrules sysfs.

use super::{Device, FEW, Library, MOST_DEVICES, PATIENCE, Port, Snapshot, Verbs, gather};
use crate::host::inventory::{self, DeviceKind};
use crate::host::net;
use crate::host::tree::Node;
use crate::name::Name;
use rdmakit_verbs::{DeviceAttr, Error, LinkLayer, PortState, Transport};
use std::path::Path;

pub(super) fn add(snapshot: &mut Snapshot) {
    add_listed(snapshot, gather(vec![rdmakit_verbs::Device::list], PATIENCE).pop().flatten());
}

fn add_listed(snapshot: &mut Snapshot, listed: Option<Result<Vec<rdmakit_verbs::Device>, Error>>) {
    let Some(listed) = listed else {
        let list_error = Some(format!("it gave no list of devices within {} s", PATIENCE.as_secs()));
        snapshot.library = Some(Library { list_error, ..Library::default() });
        return;
    };
    let is_listed =
        |device: &Device| listed.iter().flatten().any(|entry| entry.name() == device.name.as_str());
    let mut library = files(&Node::this_machine(), !snapshot.devices.iter().all(is_listed));
    match &listed {
        Err(Error::Load(why)) => library.load_error = Some(why.clone()),
        Err(error) => library.list_error = Some(error.to_string()),
        Ok(_) => {}
    }
    snapshot.library = Some(library);
    let Ok(mut listed) = listed else { return };
    listed.truncate(MOST_DEVICES);
    snapshot.devices.iter_mut().for_each(|device| device.verbs = Some(Verbs::Unlisted));
    // One that has kept us waiting once would do so again.
    listed.retain(|entry| {
        !snapshot.devices.iter().any(|device| device.silent && device.name.as_str() == entry.name())
    });

    let names: Vec<_> = listed.iter().map(|device| Name::new(device.name())).collect();
    let open = |device: rdmakit_verbs::Device| {
        move || {
            device.open().and_then(|context| {
                Ok((context.attr().clone(), inventory::ports(&context, &net::addresses())?))
            })
        }
    };
    for (name, answer) in names.into_iter().zip(gather(listed.into_iter().map(open).collect(), PATIENCE)) {
        let index = snapshot.devices.iter().position(|device| device.name == name).unwrap_or_else(|| {
            snapshot.devices.push(Device::named(name, DeviceKind::Adapter));
            snapshot.devices.len() - 1
        });
        let device = &mut snapshot.devices[index];
        match answer {
            Some(Ok((attr, ports))) => opened(device, &attr, ports),
            Some(Err(error)) => {
                device.verbs = Some(Verbs::Fails { error: error.to_string(), errno: error.raw_os_error() })
            }
            None => device.silent = true,
        }
    }
}

fn opened(device: &mut Device, attr: &DeviceAttr, ports: Vec<inventory::Port>) {
    device.verbs = Some(Verbs::Opens);
    device.iwarp = attr.transport == Transport::Iwarp;
    device.node_guid = Some(attr.node_guid);
    device.kind = ports.first().map_or(device.kind, |port| port.kind);
    if device.is_adapter() && !attr.firmware.is_empty() {
        device.firmware.get_or_insert_with(|| attr.firmware.clone());
    }
    let merge = |port: inventory::Port| {
        let known =
            device.ports.iter().find(|known| known.number == port.number).cloned().unwrap_or_default();
        let infiniband = port.link_layer == LinkLayer::Infiniband;
        let data_gbps = port.rate_gbps.filter(|_| port.state != PortState::Down);
        Port {
            number: port.number,
            state: Some(port.state),
            link_layer: Some(port.link_layer),
            rate_gbps: data_gbps.and(known.rate_gbps.filter(|_| infiniband).or(data_gbps)),
            data_gbps,
            active_mtu: Some(port.active_mtu),
            max_mtu: Some(port.max_mtu),
            lid: infiniband.then_some(port.lid.0),
            sm_lid: infiniband.then_some(port.sm_lid.0),
            netdev: port.gids.iter().find_map(|slot| slot.netdev.clone()).or(known.netdev.clone()),
            gids_read: true,
            gids: port.gids,
            ..known
        }
    };
    device.ports = ports.into_iter().take(8).map(merge).collect();
}

/// Where the loaded library lies, and if one is `wanting`, which providers it could find.
fn files(root: &Node, wanting: bool) -> Library {
    let maps = root.at("proc/self/maps").text().unwrap_or_default();
    let path = maps
        .lines()
        .filter_map(|line| Some(&line[line.find('/')?..]))
        .find(|path| path.contains("/libibverbs.so"));
    if !wanting {
        return Library { path: path.map(str::to_owned), ..Library::default() };
    }
    let beside = path.and_then(|path| Path::new(path).parent()).map(|directory| root.at(directory));
    let libraries = beside
        .iter()
        .flat_map(|directory| [directory.at("libibverbs"), directory.clone()])
        .flat_map(|place| place.children());
    let installed = libraries.filter_map(|file| {
        let (provider, _) = file.name().strip_prefix("lib")?.strip_suffix(".so")?.split_once("-rdmav")?;
        file.exists().then(|| Name::new(provider))
    });
    let settings = ["etc/libibverbs.d", "usr/local/etc/libibverbs.d"]
        .into_iter()
        .flat_map(|place| root.at(place).children());
    let configured = settings.filter_map(|file| Some(Name::new(file.name().strip_suffix(".driver")?)));
    Library {
        path: path.map(str::to_owned),
        configured: configured.take(FEW).collect(),
        installed: installed.take(FEW).collect(),
        ..Library::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_that_hangs_fails_the_audit() {
        let tree = tempfile::tempdir().unwrap();
        let mut snapshot = Snapshot::of_tree(&Node::root(tree.path()));
        let ports = vec![Port { number: 1, state: Some(PortState::Active), ..Port::default() }];
        snapshot.devices.push(Device { ports, ..Device::named(Name::new("mlx5_0"), DeviceKind::Adapter) });
        add_listed(&mut snapshot, None);
        let first = crate::diagnose::audit::audit_pick(&snapshot, &Default::default()).remove(0);
        assert_eq!((first.kind.id, first.severity), ("device-open-failed", crate::model::Severity::Error));
    }
}
