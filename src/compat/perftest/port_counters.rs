//! `-W`: the growth of the port's counters in sysfs, which perftest prints below each row.

use crate::compat::failure::{Failure, Result};
use crate::host::inventory::UsablePort;
use crate::host::tree::Node;
use std::cell::Cell;
use std::path::{Component, Path};

/// Parses a list of files below a port's folder, such as `counters/port_xmit_data,hw_counters/out_of_buffer`.
pub(super) fn parse_names(list: &str) -> Option<Vec<String>> {
    let stays_below =
        |name: &str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
    names.map(|name| stays_below(name).then(|| name.to_owned())).collect()
}

/// Each counter's name, its file, and its latest value.
#[derive(Default)]
pub(super) struct PortCounters(Vec<(String, Node, Cell<u64>)>);

impl PortCounters {
    pub(super) fn open(root: &Node, port: &UsablePort, names: &[String]) -> Result<Self> {
        let folder = root.at(format!("sys/class/infiniband/{}/ports/{}", port.device, port.number));
        let open = |name: &String| {
            let file = folder.at(name);
            let value = file.number().ok_or_else(|| {
                Failure::Usage(format!(
                    "-W (--report-counters): {} holds no number that can be read; the port's counters are \
                     the files in counters/ and hw_counters/ of {}",
                    file.path().display(),
                    folder.path().display()
                ))
            })?;
            Ok((name.clone(), file, Cell::new(value)))
        };
        names.iter().map(open).collect::<Result<_>>().map(Self)
    }

    /// The lines that give each counter's growth since the last call. That of one which fell is unknown.
    pub(super) fn growth(&self) -> String {
        let line = |(name, file, latest): &(String, Node, Cell<u64>)| {
            let growth = file.number().and_then(|now: u64| now.checked_sub(latest.replace(now)));
            format!("\t{name}={}\n", growth.map_or("unknown".into(), |growth| growth.to_string()))
        };
        self.0.iter().map(line).chain((!self.0.is_empty()).then(|| "\n".into())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_files_below_the_port_are_named() {
        assert_eq!(parse_names("counters/a, hw_counters/b,").unwrap(), ["counters/a", "hw_counters/b"]);
        for list in ["../../../x", "/etc/passwd", "counters/a,counters/../../b"] {
            assert_eq!(parse_names(list), None, "{list}");
        }
    }

    #[test]
    fn each_row_gets_the_growth_since_the_last() {
        let (tree, port) = (tempfile::tempdir().unwrap(), crate::path::fixtures::roce("mlx5_0", 1, &[]));
        let folder = tree.path().join("sys/class/infiniband/mlx5_0/ports/1/counters");
        std::fs::create_dir_all(&folder).unwrap();
        let set = |value: u64| std::fs::write(folder.join("sent"), format!("{value}\n")).unwrap();
        let open = |name: &str| PortCounters::open(&Node::root(tree.path()), &port, &[name.into()]);
        set(100);
        let counters = open("counters/sent").unwrap();
        for (value, growth) in [(130, "30"), (131, "1"), (2, "unknown"), (9, "7")] {
            set(value);
            assert_eq!(counters.growth(), format!("\tcounters/sent={growth}\n\n"));
        }
        assert!(matches!(open("counters/none"), Err(Failure::Usage(why)) if why.contains("counters/none")));
    }
}
