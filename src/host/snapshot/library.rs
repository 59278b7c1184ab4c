//! Describes libibverbs for a snapshot: where it was loaded from, its providers, and why it failed.

use super::Library;
use crate::host::bounded::FEW;
use crate::host::reader::ListError;
use crate::host::tree::Node;
use crate::host::{Device, VerbsAccess};
use crate::name::Name;
use rdmakit_verbs::Error;
use std::path::Path;

pub(super) fn describe(devices: &[Device], list_error: Option<ListError>) -> Library {
    let unlisted = |device: &Device| matches!(device.verbs, None | Some(VerbsAccess::Unlisted));
    let mut library = files(&Node::this_machine(), devices.iter().any(unlisted));
    match list_error {
        Some(ListError::Failed(Error::Load(why))) => library.load_error = Some(why),
        other => library.list_error = other.map(|error| error.to_string()),
    }
    library
}

fn files(root: &Node, with_providers: bool) -> Library {
    let maps = root.at("proc/self/maps").text().unwrap_or_default();
    let path = maps
        .lines()
        .filter_map(|line| Some(&line[line.find('/')?..]))
        .find(|path| path.contains("/libibverbs.so"));
    if !with_providers {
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
    use crate::host::snapshot::Snapshot;
    use crate::host::{DeviceKind, Port};
    use rdmakit_verbs::PortState;

    #[test]
    fn a_library_that_hangs_fails_the_audit() {
        let tree = tempfile::tempdir().unwrap();
        let mut snapshot = Snapshot::of_tree(&Node::root(tree.path()));
        let ports = vec![Port { number: 1, state: Some(PortState::Active), ..Port::default() }];
        snapshot.devices.push(Device { ports, ..Device::named(Name::new("mlx5_0"), DeviceKind::Adapter) });
        snapshot.library = Some(describe(&snapshot.devices, Some(ListError::TimedOut)));
        let first = crate::diagnose::audit::audit_pick(&snapshot, &Default::default()).remove(0);
        assert_eq!((first.kind.id, first.severity), ("device-open-failed", crate::model::Severity::Error));
    }
}
