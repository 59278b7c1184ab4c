//! Times `doctor` on a tree of 8 rails and 128 virtual functions, beside `cat` of the files that it reads.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::child::Child;
use sysfs::Tree;

#[allow(dead_code)] // The tests use more of it.
#[path = "../../../tests/doctor/sysfs.rs"]
mod sysfs;

const RAILS: u8 = 8;
const FUNCTIONS_PER_RAIL: u8 = 16;
/// The length of a ConnectX's GID table on Ethernet.
const GIDS: usize = 255;

/// The tree, whose file `list` names the files that `doctor` opens.
pub struct LargeHost {
    tree: Tree,
}

impl LargeHost {
    pub fn build(rdmakit: &Path) -> Result<Self> {
        let tree = Tree::empty();
        for rail in 0..RAILS {
            let mut ports = vec![tree.add_roce(rail, &format!("10.{rail}.0.1"))];
            let slot = format!("sys/devices/pci0000:00/0000:00:{0:02x}.0/0000:{0:02x}", rail + 1);
            for function in 0..FUNCTIONS_PER_RAIL {
                let number = RAILS + rail * FUNCTIONS_PER_RAIL + function;
                let (card, netdev) = (format!("{slot}:{:02x}.0", function + 1), format!("eth{number}"));
                let port = tree.add_device_at(&card, number, "Ethernet");
                tree.add_netdev(&netdev, "9000").gids(&port, &netdev, &["fe80::1"]);
                tree.link(&format!("{card}/physfn"), format!("{slot}:00.0"));
                tree.link(&format!("sys/class/net/{netdev}/device"), &card);
                ports.push(port);
            }
            for (port, index) in ports.iter().flat_map(|port| (8..GIDS).map(move |index| (port, index))) {
                tree.write(&format!("{port}/gids/{index}"), ["0000"; 8].join(":"));
            }
        }
        let host = Self { tree };
        let trace = host.tree.path("trace");
        let mut strace = Command::new("strace");
        strace
            .args(["--seccomp-bpf", "-fyz", "-e", "trace=open,openat,openat2", "-o"])
            .arg(&trace)
            .arg(rdmakit);
        host.doctor(strace)?;
        let root = format!("<{}", fs::canonicalize(host.tree.path(""))?.join("").display());
        let opened =
            |line: &str| Some(line.rsplit_once(" = ")?.1.split_once(&root)?.1.strip_suffix('>')?.to_owned());
        let trace = fs::read_to_string(trace)?;
        let files: BTreeSet<_> =
            trace.lines().filter_map(opened).filter(|file| host.tree.path(file).is_file()).collect();
        ensure!(files.len() > 1000, "doctor opened only {} files", files.len());
        eprintln!("doctor reads {} files", files.len());
        host.tree.write("list", files.iter().map(|file| format!("{file}\n")).collect::<String>());
        Ok(host)
    }

    /// The seconds that `command`, which ends with the program, takes to audit the tree.
    pub fn doctor(&self, mut command: Command) -> Result<f64> {
        let ended =
            Child::start(command.args(["doctor", "--json", "--sysroot"]).arg(self.tree.path("")))?.wait()?;
        let devices =
            serde_json::from_str::<serde_json::Value>(&ended.stdout)?["devices"].as_array().map(Vec::len);
        ensure!(
            devices == Some(usize::from(RAILS) * usize::from(1 + FUNCTIONS_PER_RAIL)),
            "{devices:?} devices"
        );
        Ok(ended.elapsed.as_secs_f64())
    }

    pub fn cat(&self) -> Result<f64> {
        let mut shell = Command::new("sh");
        shell.args(["-c", "xargs -a list cat >/dev/null"]).current_dir(self.tree.path(""));
        Ok(Child::start(&mut shell)?.wait()?.elapsed.as_secs_f64())
    }
}
