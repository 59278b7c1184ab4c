//! Tests of `doctor` as a node check: `--expect`, `--ignore`, `--brief`, rails that differ, and its metrics.

use crate::tree::*;
use serde_json::json;
use std::process::Command;

const SHORT: &[&str] = &["error below-expectation"];

fn rails(count: u8) -> Tree {
    let tree = Tree::empty();
    (0..count).for_each(|n| drop(tree.add_roce(n, &format!("10.0.{n}.1"))));
    tree
}

fn brief(tree: &Tree, words: &str) -> (i32, String) {
    let output = tree.command(format!("doctor --brief {words}").trim()).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
}

#[test]
fn a_vanished_adapter_needs_an_expectation_to_be_found() {
    let tree = rails(4);
    tree.run("doctor --expect ports=4,rate=100,mtu=4096 --record good.json").finds(&[]);
    tree.remove("sys/class/infiniband/mlx5_2").remove("sys/bus/pci/devices/0000:03:00.0").finds(&[]);
    tree.run("doctor --expect ports=4").finds(SHORT).saying("3 data ports are active, and 4 should be");
    tree.run("doctor --expect good.json").finds(SHORT).saying("mlx5_2/1 at 0000:03:00.0 is missing");
    assert_eq!(brief(&tree, "--expect good.json"), (1, "FAIL below-expectation node1 mlx5_2/1\n".into()));
    tree.run("doctor --expect good.json --record good.json").finds(&["error bad-usage"]);
}

#[test]
fn only_the_named_devices_meet_an_expectation_and_a_vanished_one_falls_short() {
    let tree = rails(3);
    tree.write("sys/class/net/eth1/speed", "25000").write("sys/class/infiniband/mlx5_1/board_id", "MT_1");
    assert_eq!(brief(&tree, "-d mlx5_0,mlx5_1 --expect ports=2,rate=100").0, 1);
    assert_eq!(brief(&tree, "-d mlx5_0,mlx5_2 --expect rate=100").0, 0);
    let (status, line) = brief(&tree, "-d mlx5_[0-3] --expect ports=4");
    assert!(status == 1 && line.starts_with("FAIL below-expectation"), "{line}");
}

#[test]
fn an_active_port_that_does_not_open_meets_no_expectation() {
    let tree = rails(2);
    tree.run("doctor --record good.json");
    tree.with(|snapshot| {
        snapshot["library"] = json!({});
        snapshot["devices"][1]["verbs"] = json!({ "fails": { "error": "no", "errno": 13 } });
    });
    let expect = |what: &str| {
        let mut command = Command::new(PROGRAM);
        command.current_dir(tree.path(".")).args(["doctor", "--replay", "snapshot.json", "--expect", what]);
        let ran = run(&mut command);
        (ran.status, ran.report["findings"][0]["summary"].to_string().contains("mlx5_1/1 has a fault"))
    };
    assert_eq!(["ports=2", "good.json"].map(expect), [(1, true); 2]);
    assert_eq!(expect("ports=1").0, 0);
}

#[test]
fn a_port_without_gids_counts_if_its_virtual_function_works() {
    let (tree, function) = (Tree::roce(), format!("{BRIDGE}/0000:01:00.1"));
    let port = tree.add_device_at(&function, 1, "Ethernet");
    tree.add_roce(2, "10.0.2.1");
    tree.link(&format!("{function}/physfn"), CARD).gids(&port, "eth0", &["10.0.1.1"]);
    tree.remove(&format!("{PORT}/gids")).write(&format!("{PORT}/gids/gone"), "");
    tree.remove(&format!("{PORT}/gids/gone")).set(PORT, &[("cap_mask", "0x00000000")]);
    assert_eq!(brief(&tree, "--expect ports=2").0, 0);
    tree.set(&port, &[("state", "1: DOWN")]);
    assert_eq!(
        brief(&tree, "--ignore port-down --expect ports=2").1,
        "FAIL below-expectation node1 mlx5_0/1\n"
    );
}

#[test]
fn pfc_that_has_moved_to_other_priorities_is_worse() {
    let tree = rails(1);
    let record = |mask: u8| {
        tree.with(|snapshot| snapshot["interfaces"][0]["pfc"] = json!(mask));
        std::fs::rename(tree.path("snapshot.json"), tree.path(&mask.to_string())).unwrap();
        tree.path(&mask.to_string())
    };
    let before = record(0b1000);
    let status = |mask| run(Command::new(PROGRAM).arg("diff").args([&before, &record(mask)])).status;
    assert_eq!([0b1_0000, 0b11_0000, 0b1_1000].map(status), [1, 1, 0]);
}

#[test]
fn ignoring_a_device_that_does_not_open_does_not_pass_its_ports() {
    let tree = rails(1);
    tree.with(|snapshot| {
        snapshot["library"] = json!({});
        snapshot["devices"][0]["verbs"] = json!({ "fails": { "error": "no", "errno": 13 } });
    });
    let id = tree.replay("snapshot.json").report["findings"][0]["id"].as_str().unwrap().to_owned();
    let ran = run(Command::new(PROGRAM)
        .args(["doctor", "--ignore", &id, "--replay"])
        .arg(tree.path("snapshot.json")));
    assert_eq!(
        (ran.status, &ran.report["findings"][0]["id"]),
        (3, &json!("test-incomplete")),
        "{:#}",
        ran.report
    );
}

#[test]
fn watch_does_not_pass_over_a_name_that_is_missing() {
    let output = rails(1).command("watch -d mlx5_0,absent -c 1 --interval 10ms").output().unwrap();
    assert!(output.status.code() == Some(3) && String::from_utf8_lossy(&output.stdout).contains("of absent"));
}

#[test]
fn a_repair_is_no_change_for_the_worse() {
    let tree = Tree::infiniband(3);
    let state = |n, state| tree.write(&format!("sys/class/infiniband/mlx5_{n}/ports/1/state"), state);
    state(1, "2: INIT");
    state(2, "2: INIT").run("doctor --record old.json");
    state(1, "4: ACTIVE").run("doctor --record new.json");
    let ran =
        run(Command::new(PROGRAM).arg("diff").args(["old.json", "new.json"].map(|file| tree.path(file))));
    assert_eq!(ran.status, 0, "{:#}", ran.report);
}

#[test]
fn a_port_for_storage_neither_fails_the_rails_nor_stands_in_for_one() {
    let tree = rails(3);
    tree.write("sys/class/net/eth2/speed", "25000").write("sys/class/infiniband/mlx5_2/board_id", "MT_1");
    tree.run("doctor --expect ports=2,rate=100").finds(&[]);
    tree.run("doctor --expect rate=100").finds(SHORT).saying("mlx5_2/1 has 25 Gb/s");
    tree.run("doctor --expect ports=3,rate=100").finds(SHORT).saying("so not counted: mlx5_2/1");
}

#[test]
fn neither_a_spare_port_for_storage_nor_a_replaced_card_is_taken_for_a_lost_adapter() {
    let tree = rails(5);
    let device = |n: u8, file: &str| format!("sys/class/infiniband/mlx5_{n}/{file}");
    tree.write(&device(3, "board_id"), "MT_1").write("sys/class/net/eth3/mtu", "1500");
    tree.write(&device(4, "board_id"), "MT_1");
    assert_eq!(brief(&tree, "--expect ports=5,mtu=9000").1, "FAIL below-expectation node1 mlx5_3/1\n");
    tree.write("sys/class/net/eth3/speed", "25000").write(&device(4, "ports/1/state"), "1: DOWN");
    assert_eq!(
        brief(&tree, "--ignore port-down --expect ports=4,rate=100").1,
        "FAIL below-expectation node1\n"
    );
}

#[test]
fn a_lost_rail_is_not_blamed_on_the_port_for_storage() {
    let tree = Tree::infiniband(5);
    tree.add_roce(5, "10.0.5.1");
    tree.write("sys/class/net/eth5/speed", "25000").write("sys/class/infiniband/mlx5_5/board_id", "MT_1");
    assert_eq!(brief(&tree, "--expect ports=5,rate=100"), (0, "PASS\n".into()));
    tree.write("sys/class/infiniband/mlx5_3/ports/1/state", "1: DOWN");
    let failure = (1, "FAIL below-expectation node1 mlx5_3/1\n".into());
    assert_eq!(brief(&tree, "--expect ports=5,rate=100"), failure);
    // It has no address, but is the odd one out among cards of its model.
    assert_eq!(brief(&tree, ""), (0, "WARN port-down node1 mlx5_3/1\n".into()));
    tree.write("sys/class/infiniband/mlx5_2/ports/1/state", "1: DOWN").finds(&["note link-layer-mismatch"]);
}

#[test]
fn what_cannot_be_read_is_neither_met_nor_missed() {
    let tree = rails(1);
    let ran = tree.run("doctor --expect pfc=3");
    assert_eq!((ran.status, &ran.report["findings"][0]["id"]), (3, &json!("expectation-unverified")));
    for (mask, expected) in [(0b11000, &[][..]), (0b10000, SHORT)] {
        tree.with(|host| host["interfaces"][0]["pfc"] = json!(mask));
        let words = ["doctor", "--expect", "pfc=3", "--replay"];
        run(Command::new(PROGRAM).args(words).arg(tree.path("snapshot.json"))).finds(expected);
    }
}

#[test]
fn another_host_passes_unless_it_is_worse_than_the_good_one() {
    let (good, tree) = (rails(1), Tree::empty());
    good.run("doctor --record good.json");
    let words = format!("doctor --expect {}", good.path("good.json").display());
    tree.add_roce(5, "10.9.9.9");
    tree.write("sys/class/infiniband/mlx5_5/fw_ver", "22.100.1").run(&words).finds(&[]);
    tree.write("sys/class/infiniband/mlx5_5/fw_ver", "22.8.1").write("sys/class/net/eth5/mtu", "1500");
    tree.run(&words)
        .finds(&["error below-expectation", "note mtu-small"])
        .saying("MTU 1024")
        .saying("22.8.1");
    let empty = Tree::empty();
    empty.run("doctor --record none.json");
    empty.run("doctor --expect none.json").finds(&["error bad-usage"]).saying("no active port");
    empty.run("doctor --expect absent.json").finds(&["error bad-usage"]).saying("No such file");
}

#[test]
fn the_odd_rail_is_named() {
    let tree = rails(4);
    let odd = |ran: Ran| ran.report["findings"][0]["subject"]["device"].clone();
    let ran = tree
        .with(|host| (0..4).for_each(|n| host["interfaces"][n]["pfc"] = json!(if n == 1 { 16 } else { 8 })));
    assert_eq!(odd(ran.finds(&["warning rails-differ"]).saying("3 others have PFC on priority 3")), "mlx5_1");
    tree.write("sys/class/infiniband/mlx5_0/fw_ver", "22.41.1000");
    assert_eq!(odd(tree.finds(&["warning rails-differ"]).saying("differ in firmware")), "mlx5_0");
    tree.write("sys/class/infiniband/mlx5_0/board_id", "MT_1").finds(&[]);
    tree.write("sys/class/net/eth3/mtu", "1500");
    assert_eq!(
        odd(tree.finds(&["warning rails-differ", "note mtu-small"]).saying("differ in MTU")),
        "mlx5_3"
    );
}

#[test]
fn an_ignored_finding_is_shown_last_and_decides_nothing() {
    let tree = rails(2);
    tree.write("sys/class/infiniband/mlx5_1/fw_ver", "22.1.1");
    let ran = tree.run("doctor --expect ports=3 --ignore below-expectation");
    let [first, last] = [0, 1].map(|n| &ran.report["findings"][n]);
    assert_eq!((ran.status, &ran.report["verdict"], &first["ignored"]), (0, &json!("warn"), &json!(null)));
    assert_eq!((&last["id"], &last["ignored"]), (&json!("below-expectation"), &json!(true)));
    assert_eq!(brief(&tree, ""), (0, "WARN rails-differ node1 mlx5_1/1\n".into()));
    assert_eq!(
        brief(&tree, "--strict --expect ports=3 --ignore rails-differ,below-expectation"),
        (0, "PASS\n".into())
    );
    tree.run("doctor --ignore rails-difer").finds(&["error bad-usage"]).saying("no finding has the id");

    let (status, line) = brief(tree.write("proc/sys/kernel/hostname", "n".repeat(200)), "--strict");
    assert!(status == 1 && line.len() == 80 && line.ends_with("n mlx5_1/1\n"), "{line}");
}

#[test]
fn ignoring_what_stopped_a_test_does_not_pass_it() {
    let words = "ping -d soft --remote-device absent --ignore no-such-device,no-rdma-device --brief";
    let output = Command::new(PROGRAM).args(words.split(' ')).output().unwrap();
    assert!(
        output.status.code() == Some(3) && output.stdout.starts_with(b"FAIL test-incomplete"),
        "{output:?}"
    );
}

#[test]
fn the_metrics_have_the_ports_and_the_time() {
    let tree = rails(2);
    tree.run("doctor --prometheus doctor.prom").finds(&[]);
    let metrics = std::fs::read_to_string(tree.path("doctor.prom")).unwrap();
    for series in [
        r#"rdmakit_port_up{command="doctor",device="mlx5_1",port="1"} 1"#,
        r#"rdmakit_port_rate_bytes_per_second{command="doctor",device="mlx5_0",port="1"} 12500000000"#,
        r#"rdmakit_ports_active{command="doctor"} 2"#,
        r#"rdmakit_run_timestamp_seconds{command="doctor"} 1"#,
    ] {
        assert!(metrics.contains(series), "{series}\n{metrics}");
    }
}
