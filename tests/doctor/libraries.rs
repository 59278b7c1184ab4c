//! Tests of `--as` on `devices` and `doctor`, of `doctor --pid`, and of the notice without them.

use crate::tree::*;
use serde_json::json;
use std::process::Command;

/// Runs `words` with only these variables, given as `NAME=VALUE` with spaces between them.
fn under(tree: &Tree, variables: &str, words: &str) -> Ran {
    let variables = variables.split_whitespace().map(|variable| variable.split_once('=').unwrap());
    run(tree.command(words).env_clear().env("HOME", "/home/me").envs(variables))
}

/// These fields of each selected port, with colons between the fields and spaces between the ports.
fn chosen(ran: &Ran, fields: &[&str]) -> String {
    let port = |port: &serde_json::Value| {
        fields.iter().map(|&field| port[field].to_string().replace('"', "")).collect::<Vec<_>>().join(":")
    };
    ran.report["selection"].as_array().unwrap().iter().map(port).collect::<Vec<_>>().join(" ")
}

/// mlx5_0, mlx5_1 and mlx5_10.
fn three_ports() -> Tree {
    let tree = Tree::roce();
    tree.add_roce(1, "10.0.1.1");
    tree.add_roce(10, "10.0.10.1");
    tree
}

#[test]
fn device_lists_are_read_as_each_version_reads_them() {
    let tree = three_ports();
    for (library, variables, expected) in [
        ("nccl", "NCCL_IB_HCA=", "mlx5_0 mlx5_1 mlx5_10"),
        ("nccl", "NCCL_IB_HCA=mlx5_1", "mlx5_1 mlx5_10"),
        ("nccl", "NCCL_IB_HCA==mlx5_1:1,mlx5_0::0", "mlx5_0 mlx5_1"),
        ("nccl", "NCCL_IB_HCA=^mlx5_1", "mlx5_0"),
        ("nccl", "NCCL_IB_HCA=^=mlx5_1", "mlx5_0 mlx5_10"),
        ("nccl", "NCCL_IB_HCA==^mlx5_1", ""),
        ("nccl", "NCCL_IB_HCA=^", ""),
        ("nccl", "NCCL_IB_HCA=mlx5_0:2", ""),
        ("nccl", "NCCL_NET=Socket", ""),
        ("ucx", "UCX_NET_DEVICES=mlx5_1:1,eth0", "mlx5_1"),
        ("ucx@1.20", "UCX_NET_DEVICES=mlx5_1", ""),
        ("ucx@1.21", "UCX_NET_DEVICES=^mlx5_1", "mlx5_0 mlx5_10"),
        ("ucx@1.21", "UCX_NET_DEVICES=mlx5_[0-1]", ""),
        ("ucx", "UCX_NET_DEVICES=mlx5_[0-1]:1", "mlx5_0 mlx5_1"),
        ("ucx", "UCX_TLS=tcp,cuda_copy", ""),
        ("ucx", "UCX_TLS=^ib", ""),
        ("ucx", "UCX_TLS=sm,dc_x UCX_NET_DEVICES=mlx5_0:1", "mlx5_0"),
    ] {
        let ran = under(&tree, variables, &format!("devices --as {library}"));
        assert_eq!(chosen(&ran, &["device"]), expected, "{library} {variables}");
    }
}

#[test]
fn the_gid_class_level_and_timeout_are_each_versions() {
    let tree = Tree::roce();
    tree.gids(PORT, "eth0", &["fe80::1", "fd00::1", "10.0.0.1", "10.9.0.1"]);
    for (library, variables, expected) in [
        ("nccl", "", "5:0:0:20"),
        ("nccl@2.13", "", "0:0:0:14"),
        ("nccl@v2.21.5-1", "NCCL_IB_TC=0x6a NCCL_IB_SL=010", "5:106:8:18"),
        ("nccl", "NCCL_IB_GID_INDEX=3 NCCL_IB_TIMEOUT=32", "3:0:0:0"),
        ("nccl", "NCCL_IB_GID_INDEX=auto", "0:0:0:20"),
        ("nccl", "NCCL_IB_ADDR_RANGE=10.9.0.0/16", "7:0:0:20"),
        ("nccl", "NCCL_IB_ADDR_RANGE=10.8.0.0/16", "0:0:0:20"),
        ("nccl", "NCCL_IB_ADDR_FAMILY=AF_INET6", "3:0:0:20"),
        ("nccl", "NCCL_IB_ROCE_VERSION_NUM=1", "4:0:0:20"),
        ("ucx", "", "5:106:0:18"),
        ("ucx", "UCX_IB_GID_INDEX=4 UCX_RC_TIMEOUT=100ms", "4:0:0:15"),
        ("ucx", "UCX_IB_TRAFFIC_CLASS=96 UCX_RC_TRAFFIC_CLASS=160 UCX_IB_SL=3", "5:160:3:18"),
        ("ucx", "UCX_IB_ROCE_SUBNETS=^10.0.0.0/16", "7:106:0:18"),
        ("ucx", "UCX_IB_ROCE_SUBNETS=^10.0.0.0/8", "3:106:0:18"),
        ("ucx@1.20", "UCX_IB_ROCE_SUBNETS=^10.0.0.0/8", "1:106:0:18"),
    ] {
        let ran = under(&tree, variables, &format!("devices --as {library}"));
        let fields = ["gid_index", "traffic_class", "service_level", "timeout"];
        assert_eq!(chosen(&ran, &fields), expected, "{library} {variables}");
        assert_eq!(ran.report["library"]["version_assumed"], !library.contains('@'));
    }
    tree.write(&format!("{DEVICE}/tc/1/traffic_class"), "Global tclass=162\n");
    let class = |library| chosen(&under(&tree, "", &format!("devices --as {library}")), &["traffic_class"]);
    assert_eq!(["ucx@1.20", "ucx@1.21"].map(class), ["106", "162"]);
}

#[test]
fn nccl_takes_a_pkeys_index_and_ucx_its_value() {
    let tree = Tree::infiniband(1);
    tree.set(PORT, &[("pkeys/0", "0x7fff"), ("pkeys/1", "0x8001"), ("pkeys/2", "0x8002")]);
    let index = |variables, library| {
        chosen(&under(&tree, variables, &format!("devices --as {library}")), &["pkey_index", "gid_index"])
    };
    assert_eq!(index("NCCL_IB_PKEY=2 NCCL_IB_GID_INDEX=3", "nccl"), "2:0");
    assert_eq!([index("", "ucx"), index("UCX_IB_PKEY=0x2", "ucx")], ["1:0", "2:0"]);
    under(&tree, "NCCL_IB_PKEY=0x8001", "doctor --as nccl").saying("setting-ineffective");
    under(&tree, "UCX_IB_PKEY=0x3", "doctor --as ucx").saying("pkey-mismatch");
}

#[test]
fn the_environment_goes_before_the_users_file_and_that_before_the_hosts() {
    let tree = Tree::roce();
    tree.write(
        "etc/nccl.conf",
        "NCCL_IB_TC=4\nNCCL_IB_SL=1\nNCCL_IB_SL=9\n#NCCL_IB_DISABLE=1\nNCCL_IB_TIMEOUT=9\n",
    );
    tree.write("home/me/.nccl.conf", "NCCL_IB_TC=8\nNCCL_IB_TIMEOUT=10")
        .write("job.conf", "NCCL_IB_TC=12\r\n");
    tree.write(
        "etc/ucx/ucx.conf",
        "UCX_IB_SL=1\nUCX_IB_TRAFFIC_CLASS=4\n[Grace]\nCPU model=Grace\nUCX_IB_SL=7",
    );
    tree.write("home/me/ucx.conf", "\u{feff}UCX_IB_TRAFFIC_CLASS = 8 ; why\r\n");
    for (library, variables, expected) in [
        ("nccl", "NCCL_IB_TIMEOUT=11", "8:1:11"),
        ("nccl", "NCCL_CONF_FILE=/job.conf", "12:1:9"),
        ("nccl@2.22", "NCCL_CONF_FILE=/job.conf", "8:1:10"),
        ("ucx", "", "8:1:18"),
        ("ucx@1.11", "", "106:0:18"),
    ] {
        let ran = under(&tree, variables, &format!("devices --as {library}"));
        assert_eq!(chosen(&ran, &["traffic_class", "service_level", "timeout"]), expected, "{library}");
    }
    let shown = tree.command("devices --as nccl").env_clear().output().unwrap().stdout;
    let shown = String::from_utf8(shown).unwrap();
    assert!(shown.contains("NCCL_IB_SL=1 (in /etc/nccl.conf:2)") && shown.contains("assumed"), "{shown}");
}

#[test]
fn doctor_flags_each_wrong_setting() {
    let tree = three_ports();
    for (library, variables, expected) in [
        ("nccl", "NCCL_IB_TC=106 NCCL_IB_HCA=mlx5", &[][..]),
        ("nccl", "NCCL_IB_DISABLE=1", &["warning socket-fallback"]),
        ("ucx", "UCX_NET_DEVICES=eth0", &["warning socket-fallback"]),
        ("nccl", "NCCL_IB_HCA=mlx5_0,mlx5_7", &["warning no-such-device"]),
        ("ucx", "UCX_NET_DEVICES=mlx5_0:1,mlx5_0:2", &["warning no-such-device"]),
        ("nccl", "NCCL_IB_HCA=mlx5_1", &["warning wrong-device-chosen"]),
        ("nccl", "NCCL_IB_GID_INDEX=5", &["error gid-index-empty"]),
        ("ucx", "UCX_IB_GID_INDEX=5", &["error gid-index-empty", "warning socket-fallback"]),
        ("nccl@2.18", "", &["warning gid-wrong-kind"]),
        ("ucx", "UCX_IB_GID_INDEX=2", &["warning gid-wrong-kind"]),
        ("nccl", "NCCL_IB_TC=26", &["warning traffic-class-mismatch"]),
        ("ucx", "UCX_IB_GID_INDEX=abc", &["error setting-ineffective"]),
        ("nccl", "NCCL_NET=IB NCCL_IB_DISABLE=1", &["error socket-fallback"]),
        ("nccl", "NCCL_IB_RETRY_CNT=13", &["warning setting-ineffective"]),
        ("nccl", "NCCL_IB_GID_INDEX=3 NCCL_IB_ADDR_RANGE=10.0.0.0/8", &["warning setting-ineffective"]),
        ("ucx", "UCX_IB_TRAFFIC_CLASS=0x6a", &["warning setting-ineffective"]),
    ] {
        under(&tree, variables, &format!("doctor --as {library}")).finds(expected);
    }
    for line in ["export NCCL_IB_TC=106", "NCCL_IB_TC = 106", "NCCL_IB_TC=\"106\"", "\u{feff}NCCL_IB_TC=106"]
    {
        tree.write("etc/nccl.conf", line);
        under(&tree, "", "doctor --as nccl")
            .finds(&["warning setting-ineffective"])
            .saying("/etc/nccl.conf:1");
    }
    let wide = "\u{feff}NCCL_IB_TC=106\r\n# NCCL_IB_SL=1\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    std::fs::write(tree.path("etc/nccl.conf"), wide.collect::<Vec<_>>()).unwrap();
    under(&tree, "", "doctor --as nccl").finds(&["warning setting-ineffective"]).saying("NCCL_IB_TC=106");
}

#[test]
fn a_setting_with_which_ucx_will_not_start_is_an_error() {
    let tree = Tree::roce();
    for variables in ["UCX_IB_GID_INDEX=3 UCX_IB_ROCE_SUBNETS=10.0.0.0/8", "UCX_IB_GID_INDEX=\"3\""] {
        under(&tree, variables, "doctor --as ucx").finds(&["error setting-ineffective"]);
    }
}

#[test]
fn doctor_flags_ports_that_are_unlike_the_rest() {
    let tree = three_ports();
    let last = "sys/class/infiniband/mlx5_10/ports/1";
    tree.gids(last, "eth10", &["fe80::1", "fd00::1", "10.0.10.1"]);
    under(&tree, "NCCL_IB_GID_INDEX=3", "doctor --as nccl").finds(&["warning gid-index-differs"]);
    tree.set(last, &[("rate", "25 Gb/sec (1X EDR)")]).set("sys/class/net/eth10", &[("speed", "25000")]);
    under(&tree, "", "doctor --as nccl").saying("NCCL_IB_HCA==mlx5_0:1,mlx5_1:1");
    tree.set(last, &[("state", "1: DOWN")]);
    under(&tree, "NCCL_IB_HCA==mlx5_0,mlx5_10", "doctor --as nccl").saying("leaves it out in silence");
    let mixed = Tree::infiniband(1);
    mixed.add_roce(1, "10.0.1.1");
    under(&mixed, "", "doctor --as nccl").finds(&["warning link-layer-mismatch"]);
}

#[test]
fn a_class_outside_the_lossless_queue_is_flagged() {
    let tree = Tree::roce();
    tree.with(|host| {
        host["interfaces"][0]["pfc"] = json!(8);
        host["interfaces"][0]["dscp_map"] = json!([[24, 3]]);
    });
    let replay = |class| {
        let mut command = Command::new(PROGRAM);
        command.args(["doctor", "--as", "ucx", "--replay"]).arg(tree.path("snapshot.json"));
        run(command.env_clear().env("UCX_IB_TRAFFIC_CLASS", class))
    };
    replay("auto").finds(&["warning traffic-class-mismatch"]).saying("UCX_IB_TRAFFIC_CLASS=98");
    replay("96").finds(&[]);
}

#[test]
fn without_as_one_line_tells_of_settings_that_lead_elsewhere() {
    let tree = Tree::roce();
    let notices = |variables| {
        let ran = under(&tree, variables, "doctor");
        assert_eq!(ran.report["verdict"], "pass");
        ran.report["findings"].to_string()
    };
    assert_eq!(notices("NCCL_IB_GID_INDEX=3 NCCL_IB_HCA=mlx5 UCX_TLS=rc NCCL_DEBUG=INFO"), "[]");
    assert!(
        notices("NCCL_IB_GID_INDEX=1")
            .contains("GID index 1 (NCCL_IB_GID_INDEX) instead; `doctor --as nccl`")
    );
    assert!(notices("UCX_TLS=tcp").contains("would use TCP (UCX_TLS)"));
}

#[test]
fn another_process_gives_its_limits_and_only_its_libraries_settings() {
    let tree = Tree::roce();
    tree.write("proc/77/environ", "TOKEN=secret\0NCCL_IB_GID_INDEX=1\0NCCL_COMM_ID=secret\0HOME=/secret\0");
    tree.write("proc/77/limits", "Max locked memory   65536   65536   bytes\n");
    let ran = under(&tree, "NCCL_IB_DISABLE=1", "doctor --as nccl --pid 77");
    assert!(!ran.report.to_string().contains("secret"));
    ran.finds(&["warning gid-wrong-kind", "warning memlock-limit"]);
    under(&tree, "", "doctor --pid 77").saying("gid-wrong-kind");
    under(&tree, "", "doctor --pid 78").finds(&["error bad-usage"]).saying("no process 78");
    tree.write("proc/77/environ", "\0\0\0\0");
    under(&tree, "", "doctor --pid 77").finds(&["error bad-usage"]).saying("overwritten its environment");
}
