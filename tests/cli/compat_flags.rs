//! Tests of what single flags of the perftest commands do, and of how the rest are refused.

use crate::compat::{listening, matches_stock, on_soft, rows};
use crate::harness::*;
use rdmakit_test_adapter::{Adapter, Profile, free_port, notes};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

/// Runs a client's and a server's line on two hosts like `here`. Returns the client first.
fn on_adapter(here: &Adapter, client: &str, server: &str) -> [Ended; 2] {
    let port = free_port().unwrap();
    let server = listening(on(&here.clone().host(2), server), port);
    [run(&mut on(here, &format!("{client} -p {port} 127.0.0.2"))), server.wait()]
}

#[test]
fn regions_lists_and_ordering_work_against_the_original() {
    let _machine = together();
    for line in [
        "ib_write_bw -q 3 --mr_per_qp --disable_pcie_relaxed",
        "ib_send_bw -q 2 -b -s 512 -r 16 --recv_post_list 5 --mr_per_qp --retry_count 3 --pkey_index 0",
    ] {
        matches_stock(&Profile::CONNECTX_ROCE, &format!("{line} -F -n 50"));
    }
}

#[test]
fn each_queue_pair_gets_a_key_of_its_own_only_if_asked() {
    let _machine = together();
    for (line, keys) in [("ib_read_bw -n 9 -q 3 --mr_per_qp", 3), ("ib_read_bw -n 9 -q 3", 1)] {
        let [client, _] = on_soft(line, line);
        let remote = client.stdout.lines().filter(|line| line.contains("remote address"));
        let found: std::collections::HashSet<_> =
            remote.map(|line| line.split("RKey ").nth(1).unwrap()[..8].to_owned()).collect();
        assert!(client.status == Some(0) && found.len() == keys, "{client:#?}");
    }
}

#[test]
fn relaxed_ordering_is_left_out_only_if_asked() {
    let (_machine, here) = (together(), Adapter::new(&Profile::CONNECTX_ROCE).set("strict-delivers", 50));
    let ends = on_adapter(&here, "ib_write_bw -n 9 --disable_pcie_relaxed", "ib_write_bw -n 9");
    assert_eq!(ends.each_ref().map(|end| notes(&end.stderr).contains(&"strict-ordering")), [true, false]);
    assert!(ends[0].status == Some(0) && ends[0].stdout.contains("PCIe relax order: OFF"), "{ends:#?}");
}

#[test]
fn a_figure_below_its_limit_fails_the_client() {
    let _machine = together();
    for (line, statuses) in [
        ("ib_write_bw --report_gbits -w 9000", [1, 0]),
        ("ib_write_bw -w 0.001 -y 0.000001", [0, 0]),
        ("ib_read_bw -y 9000", [1, 0]),
        ("ib_write_bw --reversed -w 1e9", [1, 1]),
        ("ib_send_bw --limit_bw=1e9", [1, 1]),
    ] {
        let line = format!("{line} -n 20");
        let ends = on_soft(&line, &line);
        assert_eq!(ends.each_ref().map(|end| end.status), statuses.map(Some), "{line}: {ends:#?}");
        assert_eq!(ends[0].stderr.contains("is below the"), statuses[0] == 1, "{ends:#?}");
        assert_eq!(rows(&ends[0].stdout).len(), 1);
    }
}

#[test]
fn the_named_partition_is_the_one_that_is_used() {
    let (_machine, here) = (together(), Adapter::new(&Profile::CONNECTX_IB).pkeys(&[0xffff, 0x8005]));
    let with = |index: u8| format!("ib_write_bw -d mlx5_1 -n 9 --pkey_index {index}");
    assert_eq!(on_adapter(&here, &with(1), &with(1)).map(|end| end.status), [Some(0); 2]);
    let [client, server] = on_adapter(&here, &with(1), &with(0));
    assert!(
        client.status == Some(1) && notes(&server.stderr).contains(&"partition"),
        "{client:#?} {server:#?}"
    );
    let [client, _] = on_adapter(&here, &with(2), &with(0));
    assert!(client.stderr.contains("only at 0 (0xffff), 1 (0x8005)"), "{client:#?}");
}

#[test]
fn cycles_are_microseconds_times_the_counters_rate() {
    let _machine = together();
    let [client, _] = on_soft("ib_send_lat -n 20 -C -U", "ib_send_lat -n 20");
    let mhz: f64 =
        client.stderr.split("cycles of ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    // No round trip through two UDP sockets takes under a microsecond.
    assert!(
        client.stdout.contains("#, cycles") && mhz > 10.0 && rows(&client.stdout)[0][2] > mhz / 2.0,
        "{client:#?}"
    );
}

#[test]
fn a_bad_value_is_named_before_anything_runs() {
    for (line, said) in [
        ("ib_write_bw --numa_node 999", "no NUMA node 999"),
        ("ib_write_bw -W ../../../../etc/passwd", "files below the port's folder"),
        ("ib_write_bw -w -1", "0 or more"),
        ("ib_write_bw -C", "only in latency tests"),
        ("ib_send_bw -r 4 --recv_post_list 5", "no longer than the receive depth"),
        ("ib_send_bw -c SRD -Q 100", "-Q can only be 1"),
    ] {
        let ended = run(&mut rdmakit(&format!("{line} -d soft")));
        assert!(ended.status == Some(1) && ended.stderr.contains(said), "{line}: {ended:#?}");
    }
}

#[test]
fn a_refusal_says_what_to_do_and_where_the_hidden_original_is() {
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [link, original] = folders.each_ref().map(|folder| folder.path().join("ib_write_bw"));
    symlink(PROGRAM, &link).unwrap();
    let path = std::env::join_paths(folders.iter().map(|folder| folder.path())).unwrap();
    let refusal = |flags: &[&str]| run(Command::new(&link).args(flags).env("PATH", &path)).stderr;
    let alone = refusal(&["--data_validation"]);
    assert!(alone.contains("--verify") && !alone.contains("installed"), "{alone}");
    std::fs::write(&original, "").unwrap();
    std::fs::set_permissions(&original, PermissionsExt::from_mode(0o755)).unwrap();
    for flags in [&["-O"][..], &["-c", "DC"], &["--flow_label=1,2"]] {
        assert!(refusal(flags).contains(&format!("installed as {}", original.display())), "{flags:?}");
    }
}
