//! Tests of GPU memory on stand-in drivers, whose memory crashes on any touch by the CPU. They run under the
//! test adapter, and under the real mlx5 provider on a simulated ConnectX. No real GPU takes part.

mod perftest;
mod stand_in;
mod symptoms;

use crate::connectx::simulator::{Fabric, Link};
use crate::harness::*;
use rdmakit_test_adapter::{Adapter, Profile, free_port};
use serde_json::{Value, json};
use stand_in::{Driver, GPUS, Sysfs, drivers};
use std::process::Command;

fn roce() -> Adapter {
    Adapter::new(&Profile::CONNECTX_ROCE)
}

/// Runs `client`, which lacks only its host, against `server`.
#[track_caller]
fn against(server: Command, mut client: Command) -> Ended {
    let (server, host) = serve(server, "127.0.0.2");
    let ended = run(client.arg(host));
    assert_eq!(server.stop().status, Some(0));
    ended
}

/// Each result's operation and memory, as in `write cuda-host`.
fn steps(report: &Value) -> Vec<String> {
    let step = |result: &Value| {
        let [op, local, remote] = [&result["op"], &result["memory"]["local"], &result["memory"]["remote"]];
        format!("{op} {local}-{remote}").replace('"', "")
    };
    results(report).iter().map(step).collect()
}

/// Runs every operation against one server. `on_host` makes a command for host 1 or 2.
fn every_operation_passes(driver: Driver, registration: &str, on_host: impl Fn(u8, &str) -> Command) {
    let (server, host) = serve(driver.under(on_host(2, "serve")), "127.0.0.2");
    for op in OPS.into_iter().filter(|&op| op != "channel") {
        let sizes: &[_] = if op.ends_with("add") || op.ends_with("swap") { &[8] } else { &[8, 1 << 20] };
        for (size, command) in sizes.iter().flat_map(|size| [(size, "bw -b -t 2"), (size, "lat")]) {
            let words =
                format!("{command} --op {op} -s {size} -n 5 --verify --gpu 1 --remote-gpu 2 --json {host}");
            let report = run(&mut driver.under(on_host(1, &words))).passes();
            let timed = if (command, op) == ("lat", "write") { "write-imm" } else { op };
            assert_eq!(steps(&report), [format!("{timed} {0}-{0}", driver.0)], "{words}");
            assert_eq!(has_finding(&report, "unsupported"), timed != op, "{report}");
            let (result, path) = (&results(&report)[0], &report["path"]);
            let seen = [&result["size"], &result["messages"], &result["verified"], &result["inline"]];
            assert_eq!(
                json!(seen),
                json!([size, if command == "lat" { 5 } else { 10 }, true, false]),
                "{words}"
            );
            for (end, bus_id) in [("local", GPUS[1]), ("remote", GPUS[2])] {
                assert_eq!(
                    [&path[end]["gpu"]["bus_id"], &path[end]["gpu"]["registration"]],
                    [bus_id, registration]
                );
            }
        }
    }
    assert_eq!(server.stop().status, Some(0));
}

#[test]
fn every_operation_is_verified_on_the_test_adapter() {
    let _machine = together();
    let adapter = roce();
    for driver in drivers().into_iter().flatten() {
        every_operation_passes(driver, "dma-buf", |host, words| on(&adapter.clone().host(host), words));
    }
}

#[test]
fn every_operation_is_verified_on_the_mlx5_provider() {
    let _machine = together();
    let Some(fabric) = Fabric::new(Link::Roce) else { return };
    for driver in drivers().into_iter().flatten() {
        every_operation_passes(driver, "dma-buf", |host, words| fabric.on(host, 1, words));
    }
}

#[test]
fn peer_memory_serves_where_dma_buf_does_not() {
    let _machine = together();
    let (Some([cuda, rocm]), Some(fabric)) = (drivers(), Fabric::new(Link::Roce)) else { return };
    every_operation_passes(cuda, "peer-memory", |host, words| {
        let mut command = fabric.on(host, 1, words);
        command.env("GPU_ATTRIBUTE_124", "0").env("SIM_PEER_MEMORY", "1");
        command
    });
    let adapter = roce().set("peer-memory", true).set("dma-buf-errno", 95);
    let report = run(&mut rocm.under(on(&adapter, "ping -c 5 --gpu 0 --json"))).passes();
    assert_eq!(report["path"]["remote"]["gpu"]["registration"], "peer-memory");
}

#[test]
fn threads_datagrams_and_tune_keep_off_the_memory() {
    let _machine = together();
    let (Some(drivers), Some(fabric)) = (drivers(), Fabric::new(Link::Roce)) else { return };
    for words in ["bw --threads 2 --op send --verify -n 20", "lat -c ud --op send -n 20", "lat -c uc -n 20"] {
        for driver in drivers {
            let client = fabric.on(1, 1, &format!("{words} --gpu {} --json", GPUS[2]));
            let report = against(driver.under(fabric.on(2, 1, "serve")), driver.under(client)).passes();
            assert_eq!(results(&report)[0]["memory"], json!({ "local": driver.0, "remote": driver.0 }));
        }
    }
    let words = "tune -s 8 --keep size,depth,qps,mtu --gpu 2 --remote-gpu none --json";
    let report = against(fabric.on(2, 1, "serve"), drivers[0].under(fabric.on(1, 1, words))).json();
    let best = report["best"].to_string();
    assert!(
        best.contains("--gpu 2 --remote-gpu none") && best.contains("--use_cuda=2 --use_cuda_dmabuf"),
        "{report}"
    );
    assert_eq!(report["best"]["inline"], false);
}

#[test]
fn damage_on_the_way_to_a_gpu_is_found_and_not_blamed_on_it() {
    let _machine = together();
    let Some([cuda, _]) = drivers() else { return };
    let words = "bw --op send --verify -n 20 --gpu 0 --json";
    let report =
        run(&mut cuda.under(on(&roce().set("corrupt", 7), words))).reports(1, Some("data-corruption"));
    assert_eq!(report["findings"][0]["side"], "path");
}

#[test]
fn what_the_cpu_would_have_to_touch_is_refused() {
    let _machine = together();
    for words in [
        "bw --op channel",
        "lat -I 64",
        "bw --use-hugepages",
        "bw --op send --use-srq",
        "tune -s 8 -I 8",
        "pipe 127.0.0.1",
    ] {
        run(&mut rdmakit(&format!("{words} --gpu 0 --json"))).reports(2, Some("bad-usage"));
    }
    let report = run(&mut rdmakit("bw -d soft --gpu 0 --json")).reports(3, Some("unsupported"));
    assert!(results(&report).is_empty() && report["findings"].to_string().contains("copies with the CPU"));
}

#[test]
fn a_server_touches_a_gpu_only_when_asked_and_lets_it_go_afterwards() {
    let _machine = together();
    let Some([cuda, _]) = drivers() else { return };
    let adapter = roce();
    let start_server = || {
        let mut server = cuda.under(on(&adapter.clone().host(2), "serve"));
        server.env("GPU_TRACE", "1");
        serve(server, "127.0.0.2")
    };
    let (server, host) = start_server();
    let report =
        run(&mut cuda.under(on(&adapter, &format!("ping -c 3 --gpu 0 --remote-gpu none --json {host}"))))
            .passes();
    assert_eq!(steps(&report), ["ping cuda-host"]);
    assert!(!server.stop().stderr.contains("stand-in GPU"));
    let (mut server, host) = start_server();
    let report = run(&mut on(&adapter, &format!("ping -c 3 --remote-gpu 0 --json {host}"))).passes();
    assert_eq!(steps(&report), ["ping host-cuda"]);
    server.await_line("stand-in GPU: released");
}

#[test]
fn check_without_gpu_says_that_the_gpus_went_untested_and_touches_none() {
    let _machine = together();
    let (Some([cuda, _]), Some(sysfs)) = (drivers(), Sysfs::new()) else { return };
    let adapter = roce();
    let mut client = cuda.under(on(&adapter, "check --json"));
    client.env("GPU_TRACE", "1");
    let ended = against(on(&adapter.clone().host(2), "serve"), sysfs.around(client));
    let report = ended.checks_at_any_speed();
    let notes =
        report["findings"].as_array().unwrap().iter().filter(|found| found["id"] == "gpu-memory-untested");
    assert_eq!(notes.map(|note| &note["side"]).collect::<Vec<_>>(), ["local"], "{report:#}");
    assert!(
        !ended.stderr.contains("stand-in GPU")
            && steps(&report).iter().all(|step| step.ends_with("host-host"))
    );
}

#[test]
fn nearest_gives_each_rail_a_gpu_of_its_own_switch() {
    let _machine = together();
    let (Some([cuda, _]), Some(sysfs)) = (drivers(), Sysfs::new()) else { return };
    sysfs.adapter("mlx5_0", 0).adapter("mlx5_1", 1).adapter("mlx5_2", 0);
    let ping = |visible: Option<&str>| {
        let mut command =
            cuda.under(on(&roce().set("rails", 3), "ping -c 3 --all-rails --gpu nearest --json"));
        command.envs(visible.map(|only| ("CUDA_VISIBLE_DEVICES", only)));
        let report = run(&mut sysfs.around(command)).passes();
        let gpu = |rail: &Value| {
            let (gpu, theirs) = (&rail["path"]["local"]["gpu"], &rail["path"]["remote"]["gpu"]);
            assert_eq!(gpu, theirs);
            format!("{} {} {}", gpu["ordinal"], gpu["bus_id"], gpu["distance"]).replace('"', "")
        };
        report["rails"].as_array().unwrap().iter().map(gpu).collect::<Vec<_>>()
    };
    assert_eq!(ping(None), ["1 0000:1a:00.0 PIX", "0 0000:8b:00.0 PIX", "2 0000:1b:00.0 PIX"]);
    assert_eq!(ping(Some("2")), ["0 0000:1b:00.0 PIX", "0 0000:1b:00.0 SYS", "0 0000:1b:00.0 PIX"]);
}

#[test]
fn mesh_uses_each_hosts_gpu_and_names_the_host_whose_gpu_fails() {
    let _machine = together();
    let (Some([cuda, _]), Some(fabric)) = (drivers(), Fabric::new(Link::Roce)) else { return };
    // The simulator is only as fast as this machine lets it be, so its speeds are not compared.
    let options = "--gpu 0 -s 1K -D 20ms --json --ignore bandwidth-low,slower-than-fleet";
    let words = format!("mesh {options} --coordinator 127.0.0.1:{}", free_port().unwrap());
    let ranks = [0, 1, 2, 3].map(|rank| {
        let mut command = cuda.under(fabric.on(rank + 1, 1, &words));
        let variables: &[_] = match rank {
            2 => &[("GPU_ATTRIBUTE_18", "1"), ("GPU_ATTRIBUTE_116", "0"), ("GPU_ATTRIBUTE_124", "0")],
            3 => &[("GPU_INIT_ERROR", "802")],
            _ => &[],
        };
        start(command.envs(variables.iter().copied()).env("RANK", rank.to_string()).env("WORLD_SIZE", "4"))
    });
    let [coordinator, ..] = ranks.map(Running::wait);
    let report = coordinator.reports(3, Some("gpu-driver-unusable"));
    let memory = report["hosts"].as_array().unwrap().iter().map(|host| &host["ports"]["mlx5_0/1"]["memory"]);
    assert_eq!(json!(memory.collect::<Vec<_>>()), json!(["cuda", "cuda", "host", null]), "{report:#}");
    let mut culprits = report["culprits"].as_array().unwrap().iter();
    let culprit = culprits.find(|culprit| culprit["finding"] == "gpu-driver-unusable").unwrap();
    assert!(
        culprit["host"].as_str().unwrap().ends_with(":3") && has_finding(&report, "gpu-memory-unified"),
        "{report:#}"
    );
    assert!(report["findings"][0]["fix"].as_str().unwrap().contains("--gpu 0"), "{report:#}");
}
