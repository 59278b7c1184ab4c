//! Builds the stand-in GPU drivers of `driver.c`, and starts programs on them and on made-up PCI trees.

use crate::harness::*;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use tempfile::TempDir;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/gpu/driver.c");
const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/stand-in-gpu");

/// A stand-in driver, by the name that reports give its memory.
#[derive(Clone, Copy)]
pub struct Driver(pub &'static str);

/// The CUDA and the HIP driver. `None`, after saying so, if there is no C compiler.
pub fn drivers() -> Option<[Driver; 2]> {
    static BUILT: OnceLock<bool> = OnceLock::new();
    let built = BUILT.get_or_init(|| {
        if Command::new("cc").arg("--version").output().is_err() {
            return false;
        }
        for (flag, file) in [
            ("-DCUDA", "cuda/libcuda.so.1"),
            ("-DHIP", "rocm/libamdhip64.so"),
            ("-DHSA", "rocm/libhsa-runtime64.so.1"),
        ] {
            // Renamed into place, since another run of the tests may have the library loaded.
            let (library, fresh) = (Path::new(FOLDER).join(file), format!("{FOLDER}/{}", std::process::id()));
            fs::create_dir_all(library.parent().unwrap()).unwrap();
            let compiled = run(Command::new("cc")
                .args([flag, "-O1", "-shared", "-fPIC", "-pthread", SOURCE, "-ldl", "-o", &fresh]));
            assert_eq!(compiled.status, Some(0), "{}", compiled.stderr);
            fs::rename(fresh, library).unwrap();
        }
        true
    });
    if !built {
        skip("the stand-in GPU drivers need cc");
    }
    built.then_some([Driver("cuda"), Driver("rocm")])
}

impl Driver {
    /// `command`, with this driver ahead of whatever else is on its library path.
    pub fn under(self, mut command: Command) -> Command {
        let mut path = OsString::from(format!("{FOLDER}/{}", self.0));
        let others = command.get_envs().find_map(|(name, value)| value.filter(|_| name == "LD_LIBRARY_PATH"));
        path.extend(others.into_iter().flat_map(|others| [":".as_ref(), others]));
        command
            .env("LD_LIBRARY_PATH", path)
            .env_remove("CUDA_VISIBLE_DEVICES")
            .env_remove("MLX5_SCATTER_TO_CQE");
        command
    }
}

/// The bus ids of the stand-in's GPUs 0, 1 and 2.
pub const GPUS: [&str; 3] = ["0000:8b:00.0", "0000:1a:00.0", "0000:1b:00.0"];
/// The switch's port above GPU 1.
pub const PORT_ABOVE_GPU_1: &str = "0000:11:02.0";

/// A host's sysfs. GPUs 1 and 2 are under one switch of NUMA node 0, and GPU 0 under another of node 1.
pub struct Sysfs(TempDir);

impl Sysfs {
    /// `None`, after saying so, where a program cannot be given a /sys of its own.
    pub fn new() -> Option<Self> {
        let sysfs = Self(tempfile::tempdir().unwrap());
        fs::create_dir_all(sysfs.0.path().join("sys/bus/pci/devices")).unwrap();
        fs::create_dir_all(sysfs.0.path().join("sys/class/infiniband")).unwrap();
        fs::write(sysfs.0.path().join("cpuinfo"), "flags\t\t: fpu\n").unwrap();
        if !sysfs.around(Command::new("true")).output().is_ok_and(|output| output.status.success()) {
            skip("`unshare -rm` and `mount --bind` do not work here");
            return None;
        }
        for (gpu, node, slot) in [(0, 1, 2), (1, 0, 2), (2, 0, 3)] {
            sysfs.card(GPUS[gpu], (node, slot), ("0x030200", "0x10de"));
        }
        Some(sysfs)
    }

    pub fn function(&self, address: &str) -> PathBuf {
        self.0.path().join("sys/bus/pci/devices").join(address)
    }

    pub fn set(&self, address: &str, file: &str, text: impl AsRef<[u8]>) -> &Self {
        fs::write(self.function(address).join(file), text).unwrap();
        self
    }

    /// Puts a card, of this class and vendor, in a slot of a NUMA node's switch.
    pub fn card(&self, address: &str, (node, slot): (u8, u8), kind: (&str, &str)) {
        let (bridge, bus) = (("0x060400", "0x8086"), 0x10 + 0x70 * node);
        let mut path = format!("devices/pci0000:{:02x}", bus - 1);
        for (name, (class, vendor)) in [
            (format!("0000:{:02x}:01.0", bus - 1), bridge),
            (format!("0000:{bus:02x}:00.0"), bridge),
            (format!("0000:{:02x}:{slot:02x}.0", bus + 1), bridge),
            (address.into(), kind),
        ] {
            path = format!("{path}/{name}");
            fs::create_dir_all(self.0.path().join("sys").join(&path)).unwrap();
            let _ = symlink(format!("../../../{path}"), self.function(&name));
            self.set(&name, "class", class).set(&name, "vendor", vendor).set(&name, "device", "0x1");
            self.set(&name, "numa_node", node.to_string()).set(&name, "config", [0; 4096]);
            for which in ["current", "max"] {
                self.set(&name, &format!("{which}_link_width"), "16");
                self.set(&name, &format!("{which}_link_speed"), "32.0 GT/s PCIe");
            }
        }
    }

    /// Puts an adapter with an active port under a NUMA node's switch.
    pub fn adapter(&self, name: &str, node: u8) -> &Self {
        let class = self.0.path().join("sys/class/infiniband");
        let count = class.read_dir().unwrap().count() as u8;
        let address = format!("0000:{:02x}:00.0", 0x20 + 0x70 * node + count);
        self.card(&address, (node, 8 + count), ("0x020000", "0x15b3"));
        fs::create_dir_all(class.join(name).join("ports/1")).unwrap();
        fs::create_dir_all(self.function(&address).join("infiniband").join(name)).unwrap();
        fs::write(class.join(name).join("ports/1/state"), "4: ACTIVE").unwrap();
        symlink(format!("../../../bus/pci/devices/{address}"), class.join(name).join("device")).unwrap();
        self
    }

    /// Turns ACS's request and completion redirection on at a bridge.
    pub fn redirect(&self, bridge: &str) -> &Self {
        let mut config = [0; 4096];
        config[0x100..0x108].copy_from_slice(&[0x0d, 0, 0x01, 0, 0x1f, 0, 0x1d, 0]);
        self.set(bridge, "config", config)
    }

    pub fn iommu_group(&self, address: &str, group: u8) -> &Self {
        symlink(format!("/sys/kernel/iommu_groups/{group}"), self.function(address).join("iommu_group"))
            .unwrap();
        self
    }

    /// `command`, on a machine that has this sysfs and is not a virtual one.
    pub fn around(&self, command: Command) -> Command {
        let script = r#"mount --bind "$0/sys" /sys; mount --bind "$0/cpuinfo" /proc/cpuinfo; exec env "$@""#;
        let mut outer = Command::new("unshare");
        outer.args(["-rm", "sh", "-ec", script]).arg(self.0.path()).env_remove("CUDA_VISIBLE_DEVICES");
        for (name, value) in command.get_envs().filter_map(|(name, value)| Some((name, value?))) {
            outer.arg([name, value].join("=".as_ref()));
        }
        outer.arg(command.get_program()).args(command.get_args());
        outer
    }
}
