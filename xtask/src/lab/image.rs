//! Builds the guests' initramfs and their QEMU command line.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::config::{Config, Net, Role};
use super::network;
use crate::tool::Tool;

/// The kernel modules needed to mount the root filesystem, which supplies the others.
const EARLY_MODULES: &[&str] = &["virtio_pci", "virtio_net", "9pnet_virtio", "9p", "overlay"];

pub fn kernel_version(kernel: &Path) -> Result<String> {
    let modules = kernel.join("lib/modules");
    let entry = fs::read_dir(&modules).ok().and_then(|mut entries| entries.next());
    let entry = entry.with_context(|| format!("{} holds no kernel", modules.display()))??;
    Ok(entry.file_name().to_string_lossy().into_owned())
}

pub fn build_initramfs(config: &Config) -> Result<()> {
    let tree = config.state.join("initramfs");
    fs::create_dir_all(tree.join("bin"))?;
    fs::copy("/bin/busybox", tree.join("bin/busybox")).context("copying /bin/busybox")?;
    fs::copy(env::current_exe()?, tree.join("agent")).context("copying the agent")?;
    fs::write(tree.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;
    let hosts = Role::GUESTS.map(|guest| format!("{} {guest}\n", guest.address(Net::Rdma)));
    fs::write(tree.join("hosts"), hosts.concat())?;
    copy_early_modules(&config.kernel, &tree.join("modules"))?;
    Command::new("sh")
        .current_dir(&tree)
        .args(["-c", "find . | bin/busybox cpio -o -H newc 2>&1 >../initrd"])
        .quick()?;
    Ok(fs::remove_dir_all(tree)?)
}

/// Copies [`EARLY_MODULES`], numbered so that alphabetical order puts each after its dependencies.
fn copy_early_modules(kernel: &Path, to: &Path) -> Result<()> {
    fs::create_dir(to)?;
    let plan = Command::new("modprobe")
        .arg("--dirname")
        .arg(kernel)
        .args(["--set-version", &kernel_version(kernel)?, "--show-depends", "--all"])
        .args(EARLY_MODULES)
        .quick()?;
    let mut copied = Vec::new();
    for module in plan.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim) {
        if copied.contains(&module) {
            continue;
        }
        let name = format!("{:02}.ko", copied.len());
        if module.ends_with(".xz") {
            let packed = to.join(name + ".xz");
            fs::copy(module, &packed)?;
            Command::new("xz").arg("--decompress").arg(packed).quick()?;
        } else {
            fs::copy(module, to.join(name)).with_context(|| format!("copying {module}"))?;
        }
        copied.push(module);
    }
    Ok(())
}

pub fn qemu(config: &Config, guest: Role) -> Result<Command> {
    let arch = config.arch;
    let mut qemu = network::command(&config.name, arch.qemu);
    // Not KVM: inside another virtual machine, /dev/kvm can open and then never run the guest.
    qemu.args(["-machine", arch.machine, "-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "2G"]);
    qemu.args(["-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"]);
    qemu.arg("-kernel").arg(config.kernel.join(format!("boot/vmlinuz-{}", kernel_version(&config.kernel)?)));
    qemu.arg("-initrd").arg(config.state.join("initrd"));
    qemu.arg("-append").arg(format!(
        "console={} quiet panic=-1 mitigations=off net.ifnames=0 \
         lab_name={guest} lab_eth0={} lab_eth1={} lab_agent={} {}",
        arch.console,
        guest.address(Net::Rdma),
        guest.address(Net::Management),
        guest.agent(),
        config.kernel_arguments,
    ));
    let modules = config.kernel.join("lib/modules");
    for (tag, path) in [("root", config.root.as_path()), ("host", Path::new("/")), ("modules", &modules)] {
        let path = path.to_string_lossy().replace(',', ",,");
        qemu.arg("-virtfs").arg(format!(
            "local,mount_tag={tag},path={path},readonly=on,security_model=none,multidevs=remap"
        ));
    }
    for net in Net::ALL {
        let port = net.port(guest);
        let mac = format!("52:54:00:00:{:02x}:{:02x}", net as u8, guest.number());
        qemu.arg("-netdev").arg(format!("tap,id={port},ifname={port},script=no,downscript=no"));
        qemu.arg("-device").arg(format!("virtio-net-pci,netdev={port},mac={mac},romfile="));
    }
    Ok(qemu)
}
