//! The distance from each GPU to each port, which `devices` shows and records.

use crate::host::snapshot::Snapshot;
use crate::host::{Device, Function};
use crate::model::host_record::GpuDistances;
use crate::model::run::Fields;
use crate::report::terminal::BOLD;
use std::collections::BTreeSet;

/// The column for the Data Direct function that is nearest to a GPU. sysfs does not say whose it is.
const DATA_DIRECT: &str = "data-direct";

/// The PCI function of each port that can carry data, by the port's name.
fn ports(snapshot: &Snapshot) -> Vec<(String, &Function)> {
    let adapters = snapshot.devices.iter().filter(|device| device.is_adapter() && !device.management);
    let names = |device: &Device| -> Vec<_> {
        device.ports.iter().map(|port| format!("{}/{}", device.name, port.number)).collect()
    };
    adapters.flat_map(|device| names(device).into_iter().zip(device.function.iter().cycle())).collect()
}

pub(super) fn records(snapshot: &Snapshot) -> Vec<GpuDistances> {
    let ports = ports(snapshot);
    let record = |gpu: &Function| GpuDistances {
        pci: gpu.address.clone(),
        numa_node: gpu.numa_node,
        unified_memory: gpu.has_unified_memory(),
        distances: (ports.iter())
            .filter_map(|(name, adapter)| Some((name.clone(), gpu.distance_to(adapter)?.to_string())))
            .collect(),
        data_direct: (snapshot.data_direct.iter().filter_map(|function| gpu.distance_to(function)).min())
            .map(|distance| distance.to_string()),
        unknown: Fields::new(),
    };
    snapshot.gpus.iter().map(record).collect()
}

pub(super) fn table(snapshot: &Snapshot) -> String {
    let mut columns: Vec<_> =
        ports(snapshot).into_iter().map(|(name, adapter)| (name, vec![adapter])).collect();
    if snapshot.gpus.is_empty() || columns.is_empty() {
        return String::new();
    }
    columns.extend(
        (!snapshot.data_direct.is_empty())
            .then(|| (DATA_DIRECT.into(), snapshot.data_direct.iter().collect())),
    );
    let width = snapshot.gpus.iter().map(|gpu| gpu.address.as_str().len()).max().unwrap_or(0);
    let heading: String = columns.iter().map(|(name, _)| format!("  {name}")).collect();
    let (mut text, mut used) = (format!("{BOLD}{:width$}{heading}{BOLD:#}\n", "GPU"), BTreeSet::new());
    for gpu in &snapshot.gpus {
        let mut row = format!("{:width$}", gpu.address);
        for (name, functions) in &columns {
            let distance = functions.iter().filter_map(|function| gpu.distance_to(function)).min();
            used.extend(distance);
            row +=
                &format!("  {:1$}", distance.map_or("?".into(), |distance| distance.to_string()), name.len());
        }
        row += if gpu.has_unified_memory() { "  (shares the host's memory)" } else { "" };
        text += &format!("{}\n", row.trim_end());
    }
    let legend = used.iter().map(|distance| format!("{distance}: {}", distance.meaning()));
    let caveat =
        snapshot.system.virtual_machine.then(|| "a virtual machine's tree may be made up".to_owned());
    let legend = legend.chain(caveat).collect::<Vec<_>>().join("; ");
    if legend.is_empty() { text } else { format!("{text}{legend}\n") }
}
