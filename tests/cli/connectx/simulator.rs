//! Starts rdmakit on the real libibverbs and mlx5 provider, over the simulated ConnectX of `simulator.c`.

use crate::harness::{rdmakit, run, skip};
use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;
use tempfile::TempDir;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/connectx/simulator.c");
const LIBRARY: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/simulated-connectx.so");
const HEADER: &str = "/usr/include/infiniband/mlx5dv.h";
const PROVIDER: &str = "/etc/libibverbs.d/mlx5.driver";

/// Compiles the simulator, once for all tests. Returns false if this machine lacks what that takes.
fn build() -> bool {
    static BUILT: OnceLock<bool> = OnceLock::new();
    *BUILT.get_or_init(|| {
        let has_files = [HEADER, PROVIDER].iter().all(|file| Path::new(file).exists());
        if !has_files || Command::new("cc").arg("--version").output().is_err() {
            return false;
        }
        // Renamed into place, since another run of the tests may have the library loaded.
        let fresh = format!("{LIBRARY}.{}", std::process::id());
        let flags = ["-O1", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", "-pthread"];
        let compiled = run(Command::new("cc").args(flags).args([SOURCE, "-o", &fresh]));
        assert_eq!(compiled.status, Some(0), "{}", compiled.stderr);
        fs::rename(fresh, LIBRARY).unwrap();
        true
    })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Roce,
    Infiniband,
}

/// A network of simulated hosts, which no other test can reach.
pub struct Fabric {
    folder: TempDir,
    link: Link,
}

impl Fabric {
    /// `None`, after saying so, where the simulator cannot run.
    pub fn new(link: Link) -> Option<Self> {
        if !build() {
            skip(&format!("the simulated ConnectX needs cc, {HEADER} and {PROVIDER}"));
            return None;
        }
        Some(Self { folder: tempfile::tempdir().unwrap(), link })
    }

    /// rdmakit on host number `host`, which has `rails` devices. `mlx5_R` has the address 127.R.0.HOST, and
    /// reaches only its namesakes.
    pub fn on(&self, host: u8, rails: u8, words: &str) -> Command {
        let sysfs = self.folder.path().join(format!("sys-{host}-{rails}"));
        if !sysfs.exists() {
            (0..rails).for_each(|rail| self.describe_device(&sysfs, host, rail));
        }
        let mut command = rdmakit(words);
        command.env("LD_PRELOAD", LIBRARY).env("SYSFS_PATH", sysfs);
        command.env("SIM_FABRIC", self.folder.path().join("fabric")).env("SIM_HOST", host.to_string());
        command.env("SIM_INFINIBAND", u8::from(self.link == Link::Infiniband).to_string());
        command
    }

    /// Writes the sysfs files from which libibverbs learns of one device.
    fn describe_device(&self, sysfs: &Path, host: u8, rail: u8) {
        let put = |name: String, text: &str| {
            let file = sysfs.join("class").join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{text}\n")).unwrap();
        };
        let (name, guid) = (format!("mlx5_{rail}"), format!("0002:c900:{rail:04x}:{host:04x}"));
        put("infiniband_verbs/abi_version".into(), "6");
        // 1:5 is /dev/zero, which the simulator opens in place of the device's node.
        for (file, text) in [("ibdev", name.as_str()), ("dev", "1:5"), ("abi_version", "1")] {
            put(format!("infiniband_verbs/uverbs{rail}/{file}"), text);
        }
        let put = |file: &str, text: &str| put(format!("infiniband/{name}/{file}"), text);
        put("node_type", "1: CA");
        put("node_guid", &guid);
        put("device/modalias", "pci:v000015B3d0000101Dsv000015B3sd00000001bc02sc00i00");
        put("ports/1/pkeys/0", "0xffff");
        let roce = self.link == Link::Roce;
        for slot in 0..4 {
            let gid = match (slot, roce) {
                (0, _) | (1, true) => format!("fe80:0000:0000:0000:{guid}"),
                (_, true) => format!("0000:0000:0000:0000:0000:ffff:7f{rail:02x}:{host:04x}"),
                (_, false) => ["0000"; 8].join(":"),
            };
            put(&format!("ports/1/gids/{slot}"), &gid);
            let gid_type = if roce && slot % 2 == 1 { "RoCE v2" } else { "IB/RoCE v1" };
            put(&format!("ports/1/gid_attrs/types/{slot}"), gid_type);
            if roce {
                put(&format!("ports/1/gid_attrs/ndevs/{slot}"), "lo");
            }
        }
    }
}
