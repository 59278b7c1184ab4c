//! Tests of `check`, `ping`, `bw`, `lat` and `tune` with both ends in one process, on the soft device.

use crate::harness::*;
use nix::sys::signal::Signal;

fn soft(words: &str) -> serde_json::Value {
    run(&mut rdmakit(&format!("{words} -d soft --json"))).passes()
}

#[test]
fn check_measures_everything_and_gives_software_no_percentage() {
    let _machine = together();
    let report = soft("check");
    assert!(results(&report).iter().map(|result| &result["op"]).eq(["ping", "write", "read", "send"]));
    assert_eq!(
        (&report["path"]["local"]["device"], &report["path"]["software"]),
        (&"soft".into(), &true.into())
    );
    for result in &results(&report)[1..] {
        let number = |name: &str| result[name].as_f64().unwrap();
        let gbps = number("messages") * number("size") * 8.0 / number("seconds") / 1e9;
        assert!(
            gbps > 0.0 && (number("gbps") / gbps - 1.0).abs() < 1e-6 && result["ceiling_gbps"].is_null(),
            "{result}"
        );
    }
}

/// Whether this machine has an RDMA device, or a PCI function that is InfiniBand or Mellanox's.
fn has_rdma_hardware() -> bool {
    let entries = |folder| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let is_adapter = |function: std::fs::DirEntry| {
        let read = |name| std::fs::read_to_string(function.path().join(name)).unwrap_or_default();
        read("vendor").trim() == "0x15b3"
            || ["0x0207", "0x0c06"].iter().any(|class| read("class").starts_with(class))
    };
    entries("/sys/class/infiniband").count() > 0 || entries("/sys/bus/pci/devices").any(is_adapter)
}

#[test]
fn soft_stands_in_only_aloud_and_only_with_no_host() {
    let _machine = together();
    if has_rdma_hardware() {
        return skip("the fallback to soft needs a machine with no sign of RDMA");
    }
    let ended = run(&mut rdmakit("ping --json"));
    assert_eq!(ended.json()["path"]["local"]["device"], "soft");
    assert_eq!(ended.reports(0, Some("no-rdma-device"))["verdict"], "warn");
    assert_eq!(
        run(&mut rdmakit("ping --json --strict")).reports(1, Some("no-rdma-device"))["verdict"],
        "fail"
    );
    let (_server, host) = serve(rdmakit("serve"), "127.0.0.1");
    let report = run(&mut rdmakit(&format!("ping --json {host}"))).json();
    assert!(report["verdict"] == "fail" && results(&report).is_empty(), "{report}");
}

#[test]
fn every_operation_moves_verified_payloads_whoever_starts_it() {
    let _machine = together();
    for op in OPS {
        let size = if op.ends_with("add") || op.ends_with("swap") { 8 } else { 9001 };
        let qps = if op == "channel" { 1 } else { 3 };
        let wakes = if op == "write" { "" } else { "-e" };
        for (command, rows, each) in
            [("bw -b", 1, 2), ("bw --reverse -e", 1, 1), ("lat -b", 2, 1), (&format!("lat {wakes}"), 1, 1)]
        {
            let report = soft(&format!("{command} --op {op} -s {size} -q {qps} -n 70 --verify"));
            let right = |result: &serde_json::Value| {
                result["messages"] == 70 * qps * each && result["verified"] == true && result["op"] == op
            };
            assert!(
                results(&report).len() == rows && results(&report).iter().all(right),
                "{command} {op}: {report}"
            );
        }
    }
}

#[test]
fn counts_are_exact_whatever_the_lists_and_signals() {
    let _machine = together();
    for options in [
        "-t 1",
        "-l 32 -Q 32",
        "-l 7 -Q 3 -t 20",
        "-l 5 -Q 19 -t 19",
        "-Q 100",
        "-I 64",
        "-q 4 --threads 2",
        "-q 2 --threads 2 -b",
    ] {
        // The receiver counts too, and a difference is an error.
        let result = &soft(&format!("bw --op send -s 64 -n 1003 {options}"))["results"][0];
        let directions = if result["direction"] == "both" { 2 } else { 1 };
        assert_eq!(result["messages"], 1003 * directions * result["qps"].as_u64().unwrap(), "{options}");
    }
}

#[test]
fn a_thread_that_has_sent_its_share_goes_on_receiving() {
    let _machine = together();
    for _ in 0..4 {
        assert_eq!(soft("bw --op send -b --threads 4 -s 64 -n 4000")["results"][0]["messages"], 32_000);
    }
}

#[test]
fn a_run_that_would_exhaust_memory_is_refused() {
    let _machine = together();
    let report =
        run(&mut rdmakit("bw -s 1G -t 8192 --verify -d soft --json")).reports(3, Some("unsupported"));
    assert!(report.to_string().contains("memory"), "{report}");
}

#[test]
fn timed_and_steady_runs_end_cleanly() {
    let _machine = together();
    for options in ["-l 7 -Q 50", "-b", "--reverse --threads 2"] {
        let timed = &soft(&format!("bw --op send -s 64 -D 50ms {options}"))["results"][0];
        assert!(timed["seconds"].as_f64().unwrap() >= 0.05 && timed["steady"].is_null(), "{timed}");
    }
    for command in ["bw --op write-imm -b", "bw --op channel -b", "bw -b --threads 2", "lat"] {
        assert!(soft(command)["results"][0]["steady"].is_boolean());
    }
}

#[test]
fn latency_figures_are_in_order() {
    let _machine = together();
    let result = &soft("lat -n 500")["results"][0];
    let figures =
        ["min_us", "p50_us", "p99_us", "p999_us", "max_us"].map(|name| result[name].as_f64().unwrap());
    assert!(
        figures[0] > 0.0
            && figures.is_sorted()
            && (figures[0]..=figures[4]).contains(&result["mean_us"].as_f64().unwrap())
    );
    assert_eq!(soft("ping -c 17")["results"][0]["messages"], 17);
}

#[test]
fn a_sweep_has_23_sizes_and_a_curve() {
    let _machine = together();
    let sweep = soft("bw -a -n 2");
    let sizes = results(&sweep).iter().map(|result| result["size"].as_u64().unwrap());
    assert!(sizes.eq((1..=23).map(|power| 1 << power)));
    let text = run(rdmakit("lat -a -n 2 --op read -d soft").env("LC_ALL", "C")).stdout;
    assert!(text.contains("8 MiB") && text.contains("## ##") && text.ends_with("PASS\n"), "{text}");
}

#[test]
fn a_threshold_turns_a_figure_into_a_failure() {
    let _machine = together();
    run(&mut rdmakit("bw -n 9 --min-gbps 100000 -d soft --json")).reports(1, Some("below-min-gbps"));
    run(&mut rdmakit("lat -n 9 --max-latency-us 0.001 -d soft --json")).reports(1, Some("above-max-latency"));
    run(&mut rdmakit("bw -s 2 -t 1 -n 99 -d soft --json")).reports(0, Some("test-too-light"));
}

#[test]
fn ctrl_c_gives_the_partial_result_after_showing_progress() {
    let _machine = together();
    for command in ["bw -b --op send", "lat --reverse"] {
        let mut running = start(&mut rdmakit(&format!("{command} -D 100 -d soft --json")));
        running.await_line(" s of 100");
        running.signal(Signal::SIGINT);
        let result = &running.wait().reports(0, Some("interrupted"))["results"][0];
        assert!(result["partial"] == true && result["messages"].as_u64() > Some(0), "{result}");
    }
}

#[test]
fn bad_usage_exits_with_2_and_still_prints_json() {
    let _machine = together();
    for (words, reason) in [
        ("bw -s 0", "1 byte"),
        ("bw -s 64Q", "not a size"),
        ("bw -n 5 -D 5", "cannot be used with"),
        ("bw -t 4 -l 8", "post list"),
        ("bw --op fetch-add -s 64", "8 bytes"),
        ("bw -q 3 --threads 2", "evenly"),
        ("lat -e", "write-imm"),
        ("check -m 1500", "256"),
        ("check --ssh", "HOST"),
        ("check -p 5", "HOST"),
        ("check a;b", "not a host"),
        ("check localhost --key-file /nonexistent", "/nonexistent"),
    ] {
        let ended = run(&mut rdmakit(&format!("{words} --json")));
        let summary = ended.reports(2, Some("bad-usage"))["findings"][0]["summary"].to_string();
        assert!(summary.contains(reason) && ended.stderr.contains(reason), "{words}: {summary}");
    }
}

#[test]
fn a_closed_pipe_or_a_full_disk_ends_cleanly() {
    let _machine = together();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(
        start_with_output(&mut rdmakit("bw -a -D 100 -d soft"), Some(writer.into())).wait().status.is_some()
    );
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let ended = start_with_output(&mut rdmakit("ping -c 1 -d soft --json"), Some(full.into())).wait();
    assert!(ended.status == Some(3) && ended.stderr.contains("No space left"), "{ended:?}");
}

#[test]
fn tune_climbs_from_a_naive_program_and_its_command_runs() {
    let _machine = together();
    let report = soft("tune -s 16 -t 1 -Q 1 --keep qps,post-list,signalling,inline,depth");
    let best = &report["best"];
    assert!(
        report["steps"][0]["change"] == "size" && best["size"].as_u64() > Some(16) && best["depth"] == 1,
        "{report}"
    );
    let words = best["bw_command"].as_str().unwrap().strip_prefix("rdmakit ").unwrap();
    assert_eq!(
        run(&mut rdmakit(&format!("{words} -n 9 --json"))).passes()["results"][0]["size"],
        best["size"]
    );
}
