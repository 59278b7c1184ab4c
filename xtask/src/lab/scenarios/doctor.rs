//! Lab scenarios for `doctor` and `devices` on one guest: healthy, then with one host fault at a time.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::expect::AS_NOBODY;
use super::path_faults::add_vlan;
use crate::lab::node::{Lab, quote};

scenarios![
    healthy,
    ways,
    no_device,
    port_down,
    no_address,
    memlock,
    permission,
    node_missing,
    provider_missing,
    provider_from_another_stack,
    library_broken,
    no_netdev_in_the_namespace,
    cgroup_limit,
    governor,
];

const DOCTOR: &str = "rdmakit doctor --json";
const ADD_RXE: &str = "modprobe rdma_rxe; rdma link add rxe0 type rxe netdev eth0";

/// Runs `command`, which must give this status and this one finding, and returns the finding as text.
fn finds(lab: &Lab, command: &str, status: i32, id: &str) -> Result<String> {
    let report = lab.a.run(command)?.exits(status)?.json()?;
    ensure!(report["findings"][0]["id"] == id && report["findings"][1].is_null(), "{report:#}");
    Ok(report["findings"][0].to_string())
}

fn mentions(finding: &str, text: &str) -> Result<()> {
    ensure!(finding.contains(text), "{text:?} is not in {finding}");
    Ok(())
}

/// Wraps `script` in a mount namespace of its own, so that its mounts end with it.
fn isolated(script: &str) -> String {
    format!("unshare -m bash -ec {}", quote(script))
}

fn first_port(report: &Value) -> &Value {
    &report["devices"][0]["ports"][0]
}

fn healthy(lab: &Lab) -> Result<()> {
    let mut times = Vec::new();
    for user in ["", AS_NOBODY].repeat(10) {
        let output = lab.a.run(format!("{user} {DOCTOR} --strict"))?.ok()?;
        let report = output.json()?;
        ensure!(report["verdict"] == "pass" && report["findings"] == json!([]), "{report:#}");
        times.push(output.elapsed);
    }
    times.sort();
    let idle = lab.a.run("rdmakit --version")?.ok()?.elapsed;
    println!(
        "      doctor took {:.2?} in the median of 20 runs and {:.2?} at most; --version took {idle:.2?}",
        times[10], times[19]
    );

    let report = lab.a.run("rdmakit devices --json")?.ok()?.json()?;
    let port = first_port(&report);
    ensure!(port["state"] == "active" && port["netdev"] == "eth0", "{report:#}");
    ensure!(port["rate_gbps"].is_null(), "{report:#}");
    ensure!(port["gid_index"] == 1 && port["gids"][1]["address"] == "198.18.0.1", "{report:#}");
    // Reading sysfs alone must give the same facts as verbs.
    let from_sysfs = lab.a.run("rdmakit devices --json --sysroot /")?.ok()?.json()?;
    for field in ["state", "link_layer", "rate_gbps", "active_mtu", "netdev", "gids"] {
        ensure!(first_port(&from_sysfs)[field] == port[field], "{field}: {from_sysfs:#}");
    }
    lab.a.run("rdmakit doctor --record /run/a.json >/run/a.txt")?.ok()?;
    lab.a.run("rdmakit doctor --replay /run/a.json | diff /run/a.txt -")?.ok()?;
    finds(lab, &format!("{DOCTOR} -x 0"), 0, "gid-wrong-kind")?;
    finds(lab, &format!("{DOCTOR} -x 5"), 1, "gid-index-empty").map(drop)
}

fn ways(lab: &Lab) -> Result<()> {
    lab.a.run("rdmakit devices --for 198.18.0.2")?.ok()?.says("-d rxe0 -i 1 -x 1")?;
    mentions(&finds(lab, "rdmakit devices --json --for 198.19.0.2", 1, "cm-address-not-rdma")?, "eth1")?;
    finds(lab, "rdmakit devices --json --for 198.18.200.2", 1, "route-missing")?;
    let _vlan = add_vlan(&lab.a)?;
    // The kernel adds the GID a moment after the address.
    lab.a.run("until rdmakit devices | grep -q 198.18.100.1; do sleep 0.1; done")?.ok()?;
    for source in ["", "--sysroot /"] {
        let report =
            lab.a.run(format!("rdmakit devices --json --for 198.18.100.2 {source}"))?.ok()?.json()?;
        let local = &report["path"]["local"];
        ensure!(local["netdev"] == "eth0.100" && local["gid"] == "::ffff:198.18.100.1", "{report:#}");
    }
    Ok(())
}

fn no_device(lab: &Lab) -> Result<()> {
    let _fault = lab.a.plant("rdma link del rxe0", ADD_RXE)?;
    mentions(&finds(lab, DOCTOR, 1, "no-rdma-device")?, "rdma_rxe is loaded")?;
    lab.a.run("modprobe -r rdma_rxe")?.ok()?;
    mentions(&finds(lab, DOCTOR, 1, "no-rdma-device")?, "modprobe rdma_rxe")?;
    finds(lab, "rdmakit devices --json", 1, "no-rdma-device").map(drop)
}

fn port_down(lab: &Lab) -> Result<()> {
    let _fault = lab.a.plant(
        "ip link set eth0 down",
        "ip link set eth0 up; until rdma link | grep -q ACTIVE; do sleep 0.1; done",
    )?;
    mentions(&finds(lab, DOCTOR, 1, "port-down")?, "ip link set eth0 up")?;
    let report = lab.a.run("rdmakit devices --json")?.ok()?.json()?;
    ensure!(first_port(&report)["state"] == "down", "{report:#}");
    Ok(())
}

fn no_address(lab: &Lab) -> Result<()> {
    let _fault = lab.a.plant("ip addr del 198.18.0.1/24 dev eth0", "ip addr add 198.18.0.1/24 dev eth0")?;
    mentions(&finds(lab, DOCTOR, 0, "no-ip-address")?, "dev eth0")?;
    finds(lab, &format!("{DOCTOR} --strict"), 1, "no-ip-address").map(drop)
}

fn memlock(lab: &Lab) -> Result<()> {
    let limited = "prlimit --memlock=65536:65536";
    let finding = finds(lab, &format!("{limited} {AS_NOBODY} {DOCTOR} --strict"), 1, "memlock-limit")?;
    mentions(&finding, "64 KiB")?;
    // Root is exempt from the limit.
    lab.a.run(format!("{limited} {DOCTOR} --strict"))?.ok().map(drop)
}

fn permission(lab: &Lab) -> Result<()> {
    let _fault = lab.a.plant("chmod 600 /dev/infiniband/uverbs0", "chmod 666 /dev/infiniband/uverbs0")?;
    mentions(&finds(lab, &format!("{AS_NOBODY} {DOCTOR}"), 1, "uverbs-permission")?, "0600")?;
    lab.a.run(format!("{AS_NOBODY} rdmakit devices"))?.ok()?.says("198.18.0.1").map(drop)
}

fn node_missing(lab: &Lab) -> Result<()> {
    finds(lab, &isolated(&format!("mount -t tmpfs none /dev/infiniband; {DOCTOR}")), 1, "uverbs-node-missing")
        .map(drop)
}

fn provider_missing(lab: &Lab) -> Result<()> {
    let unnamed = isolated(&format!("mount -t tmpfs none /etc/libibverbs.d; {DOCTOR}"));
    mentions(&finds(lab, &unnamed, 1, "provider-missing")?, "rxe.driver")?;
    let absent = isolated(&format!("mount -t tmpfs none /usr/lib/*/libibverbs; {DOCTOR}"));
    mentions(&finds(lab, &absent, 1, "provider-missing")?, "librxe")
}

fn provider_from_another_stack(lab: &Lab) -> Result<()> {
    let script =
        format!("cd /usr/lib/*/libibverbs; mount -t tmpfs none $PWD; touch $PWD/librxe-rdmav1.so; {DOCTOR}");
    finds(lab, &isolated(&script), 1, "provider-abi-mismatch").map(drop)
}

fn library_broken(lab: &Lab) -> Result<()> {
    let script = format!("mount --bind /dev/null $(realpath /usr/lib/*/libibverbs.so.1); {DOCTOR}");
    finds(lab, &isolated(&script), 1, "libibverbs-missing").map(drop)
}

fn no_netdev_in_the_namespace(lab: &Lab) -> Result<()> {
    let container =
        format!("unshare -n {}", isolated(&format!("mount -t sysfs none /sys; {DOCTOR} --strict")));
    // The finding's severity depends on whether the kernel shows the host's GIDs there, hence --strict.
    finds(lab, &container, 1, "container-no-roce-netdev").map(drop)
}

fn cgroup_limit(lab: &Lab) -> Result<()> {
    let script = format!(
        "mount -t cgroup2 none /sys/fs/cgroup; cd /sys/fs/cgroup; echo +rdma >cgroup.subtree_control
         mkdir -p tight
         echo rxe0 hca_handle=0 >tight/rdma.max; echo $$ >tight/cgroup.procs; {DOCTOR}"
    );
    mentions(&finds(lab, &isolated(&script), 1, "registration-resources")?, "hca_handle=0")
}

/// The guests' processors have no governors, so files stand in for them.
fn governor(lab: &Lab) -> Result<()> {
    let script = r#"
        cpus=/sys/devices/system/cpu; file=$cpus/cpu0/cpufreq/scaling_governor
        mount -t tmpfs none $cpus; mkdir -p $cpus/cpu0/cpufreq; echo powersave >$file
        is() { [[ $(<$file) == $1 ]]; }
        start() {
            rdmakit serve --open --bind 127.0.0.1 --governor performance &
            until is performance; do sleep 0.1; done
        }
        start; rdmakit ping -c 1 --governor performance; is performance; kill $!; wait $!; is powersave
        start; kill -9 $!; wait $! || true; is performance
        rdmakit doctor; is performance
        rdmakit ping -c 1; is powersave"#;
    lab.a.run(isolated(script))?.ok().map(drop)
}
