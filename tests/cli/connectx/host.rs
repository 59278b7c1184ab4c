//! Puts a command on one host of the simulated ConnectX of `simulator.c`. The benchmarks use it too.

use std::fs;
use std::path::Path;
use std::process::Command;

#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Roce,
    Infiniband,
}

/// The command that compiles the simulator from `source` into `library`.
pub fn compile(source: &str, library: &Path) -> Command {
    let mut cc = Command::new("cc");
    cc.args(["-O2", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", "-pthread", source, "-o"]).arg(library);
    cc
}

/// Makes `command` run on host number `host` of the fabric in `folder`. The host has `rails` devices.
/// `mlx5_R` has the address 127.R.0.HOST, and reaches only its namesakes.
pub fn place(command: &mut Command, library: &Path, (folder, link): (&Path, Link), host: u8, rails: u8) {
    let sysfs = folder.join(format!("sys-{host}-{rails}"));
    if !sysfs.exists() {
        (0..rails).for_each(|rail| describe_device(link, &sysfs, host, rail));
    }
    command.env("LD_PRELOAD", library).env("SYSFS_PATH", sysfs);
    command.env("SIM_FABRIC", folder.join("fabric")).env("SIM_HOST", host.to_string());
    command.env("SIM_INFINIBAND", u8::from(link == Link::Infiniband).to_string());
}

/// Writes the sysfs files from which libibverbs learns of one device.
fn describe_device(link: Link, sysfs: &Path, host: u8, rail: u8) {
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
    let roce = link == Link::Roce;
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
