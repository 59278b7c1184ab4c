//! Each way in which GPU memory fails or is slow, planted, and the finding that it must give.

use super::stand_in::PORT_ABOVE_GPU_1;
use super::*;

/// Asserts that the first finding is on `side` and says all of `words`, and that no finding says `never`.
#[track_caller]
fn says(report: &Value, side: &str, words: &[&str], never: &[&str]) {
    let (first, all) = (&report["findings"][0], report["findings"].to_string());
    let is_right = first["side"] == side && words.iter().all(|word| first.to_string().contains(word));
    assert!(is_right && never.iter().all(|word| !all.contains(word)), "{:#}", report["findings"]);
    assert!(first["subject"]["host"].is_string(), "{first:#}");
}

/// A ping to a server whose GPU has these `variables`, from a client in host memory.
fn ping_gpu(driver: Driver, there: &Adapter, variables: &[(&str, &str)]) -> Ended {
    let mut server = driver.under(on(&there.clone().host(2), "serve"));
    server.envs(variables.iter().copied());
    against(server, on(there, "ping -c 3 --remote-gpu 0 --json"))
}

#[test]
fn a_driver_that_does_not_start_is_named_with_its_fix() {
    let _machine = together();
    let Some([cuda, rocm]) = drivers() else { return };
    for (driver, variable, word) in [
        (Driver("absent"), ("GPU_TRACE", "1"), "libcuda.so.1"),
        (cuda, ("GPU_INIT_ERROR", "34"), "stub"),
        (cuda, ("GPU_INIT_ERROR", "100"), "--gpus all"),
        (cuda, ("CUDA_VISIBLE_DEVICES", ""), "CUDA_VISIBLE_DEVICES="),
        (cuda, ("GPU_INIT_ERROR", "802"), "nvidia-fabricmanager"),
        (cuda, ("GPU_INIT_ERROR", "803"), "reboot"),
        (rocm, ("GPU_INIT_ERROR", "100"), "/dev/kfd"),
    ] {
        if driver.0 == "absent"
            && ["/dev/nvidiactl", "/dev/kfd"].iter().any(|node| std::path::Path::new(node).exists())
        {
            skip("a missing driver cannot be shown on a machine that has one");
            continue;
        }
        let report = ping_gpu(driver, &roce(), &[variable]).reports(3, Some("gpu-driver-unusable"));
        says(&report, "remote", &[word], &[]);
        assert!(results(&report).is_empty());
    }
    let report = run(&mut cuda.under(on(&roce(), "bw --gpu 3 --json"))).reports(3, Some("no-such-device"));
    says(&report, "local", &GPUS, &[]);
    ping_gpu(cuda, &roce(), &[("GPU_MEMORY", "1000")]).reports(3, Some("gpu-memory-full"));
}

#[test]
fn memory_that_no_way_registers_comes_with_each_ways_error_and_fix() {
    let _machine = together();
    let Some([cuda, rocm]) = drivers() else { return };
    for (driver, errno, variables, words) in [
        (cuda, 93, &[][..], ["os error 93", "Linux 5.12", "modprobe nvidia-peermem"]),
        (cuda, 95, &[], ["os error 95", "rdma-core 34", "modprobe nvidia-peermem"]),
        (cuda, 95, &[("GPU_ATTRIBUTE_124", "0")], ["attribute 124", "open GPU kernel modules", "modprobe"]),
        (rocm, 95, &[], ["os error 95", "rdma-core 34", "amdgpu"]),
    ] {
        let ended = ping_gpu(driver, &roce().set("dma-buf-errno", errno), variables);
        let report = ended.reports(1, Some("gpu-memory-unregistrable"));
        says(
            &report,
            "remote",
            &[&words[..], &["os error 14"]].concat(),
            if driver.0 == "rocm" { &["nvidia"] } else { &[] },
        );
    }
}

#[test]
fn a_gpu_without_gpudirect_is_no_fault_and_gets_no_module_advised() {
    let _machine = together();
    let Some([cuda, _]) = drivers() else { return };
    let lacks = [("GPU_ATTRIBUTE_116", "0"), ("GPU_ATTRIBUTE_124", "0"), ("GPU_ATTRIBUTE_18", "1")];
    let report = ping_gpu(cuda, &roce(), &lacks[..2]).reports(3, Some("unsupported"));
    says(&report, "remote", &["--remote-gpu none"], &["modprobe"]);
    let unified = ping_gpu(cuda, &roce(), &lacks).reports(0, Some("gpu-memory-unified"));
    says(&unified, "remote", &["host memory was tested"], &["modprobe"]);
    assert_eq!(steps(&unified), ["ping host-host"]);
}

#[test]
fn a_small_bar_is_found_by_smaller_trials() {
    let _machine = together();
    let (Some([cuda, _]), Some(sysfs)) = (drivers(), Sysfs::new()) else { return };
    let windows =
        "0x00000000a0000000 0x00000000a0ffffff 0x40200\n0x0000002000000000 0x000000200fffffff 0x14220c\n";
    sysfs.set(GPUS[1], "resource", windows);
    let bw = cuda.under(on(&roce().set("gpu-bar", 3 << 20), "bw -s 8M -n 1 --gpu 1 --json"));
    let report = run(&mut sysfs.around(bw)).reports(1, Some("gpu-bar-small"));
    says(&report, "local", &["a buffer of 2 MiB registers", "is 256 MiB", "Resizable BAR"], &[]);
}

#[test]
fn the_locked_memory_limit_is_not_taken_for_a_small_bar() {
    let _machine = together();
    let (Some([cuda, _]), Some(fabric), Some(sysfs)) = (drivers(), Fabric::new(Link::Roce), Sysfs::new())
    else {
        return;
    };
    let inner = cuda.under(fabric.on(1, 1, "bw -s 8M -n 1 --gpu 0 --json"));
    let mut limited = Command::new("prlimit");
    limited.args(["--memlock=1048576", PROGRAM]).args(inner.get_args());
    limited.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    limited.envs([("GPU_ATTRIBUTE_124", "0"), ("SIM_PEER_MEMORY", "1"), ("SIM_MOST_PINNED", "1048576")]);
    // In a user namespace even root is held to the limit.
    says(&run(&mut sysfs.around(limited)).reports(1, Some("memlock-limit")), "local", &["1 MiB"], &["BAR"]);
}

#[test]
fn transfers_that_fail_only_from_one_gpu_are_traced_to_its_acs_or_its_distance() {
    let _machine = together();
    let (Some([cuda, _]), Some(fabric), Some(sysfs)) = (drivers(), Fabric::new(Link::Roce), Sysfs::new())
    else {
        return;
    };
    sysfs.adapter("mlx5_0", 0).adapter("mlx5_9", 1);
    let unreadable = |words: &str| {
        let mut command = cuda.under(fabric.on(2, 1, words));
        command.env("SIM_GPU_UNREADABLE", "1");
        sysfs.around(command)
    };
    let both_gpus = |op: &str| {
        against(
            unreadable("serve"),
            cuda.under(fabric.on(1, 1, &format!("bw --op {op} -n 9 --gpu 0 --json"))),
        )
    };
    // A process in a user namespace cannot reach another's memory, so for its own writes it runs both ends.
    let bw = |gpu: u8| run(&mut unreadable(&format!("bw --reverse -n 9 --remote-gpu {gpu} --json")));
    both_gpus("write").reports(0, None);
    says(
        &both_gpus("read").reports(1, Some("gpu-nic-distance")),
        "remote",
        &["SYS", "--remote-device mlx5_9", GPUS[1]],
        &["setpci"],
    );
    sysfs.set(PORT_ABOVE_GPU_1, "config", [0; 64]);
    says(&bw(1).reports(1, Some("acs-iommu")), "remote", &["likely", "unknown", "0x51"], &["setpci"]);
    sysfs.redirect(PORT_ABOVE_GPU_1);
    says(
        &bw(1).reports(1, Some("acs-iommu")),
        "remote",
        &["setpci -s 0000:11:02.0 ECAP_ACS+6.w=0:c", "0x51"],
        &[],
    );
}

#[test]
#[ignore = "takes a minute"]
fn full_a_transfer_that_hangs_only_from_a_gpu_is_traced_to_its_acs() {
    let _machine = together();
    let (Some([cuda, _]), Some(sysfs)) = (drivers(), Sysfs::new()) else { return };
    sysfs.adapter("mlx5_bond_0", 0).redirect(PORT_ABOVE_GPU_1);
    let adapter = roce().set("gpu-hangs", true);
    let client = cuda.under(on(&adapter, "bw -n 1 --gpu 1 --remote-gpu none --json"));
    let report = against(on(&adapter.clone().host(2), "serve"), sysfs.around(client));
    says(&report.reports(1, Some("acs-iommu")), "local", &["fails where host memory works", "setpci"], &[]);
}

#[test]
fn a_way_that_the_gpus_driver_rejects_names_the_nearer_adapter() {
    let _machine = together();
    let (Some([cuda, _]), Some(sysfs)) = (drivers(), Sysfs::new()) else { return };
    sysfs.adapter("mlx5_bond_0", 0).adapter("mlx5_9", 1);
    let ping = cuda.under(on(&roce().set("dma-buf-errno", 524), "ping -d mlx5_bond_0 --gpu 0 --json"));
    let report = run(&mut sysfs.around(ping)).reports(1, Some("gpu-nic-distance"));
    says(&report, "local", &["524", "-d mlx5_9"], &["modprobe"]);
}

#[test]
fn data_direct_is_used_where_it_reaches_and_its_refusal_points_to_rdma_topo() {
    const FUNCTION: &str = "0000:1f:00.0";
    let _machine = together();
    let (Some([cuda, _]), Some(sysfs)) = (drivers(), Sysfs::new()) else { return };
    sysfs.adapter("mlx5_bond_0", 1).card(FUNCTION, (0, 4), ("0x080100", "0x15b3"));
    sysfs
        .set(FUNCTION, "device", "0x2100")
        .iommu_group(FUNCTION, 7)
        .iommu_group(GPUS[1], 8)
        .redirect(PORT_ABOVE_GPU_1);
    let ping = |adapter: Adapter, gpu: &str| {
        let mut command =
            cuda.under(on(&adapter.set("data-direct", FUNCTION), &format!("ping -c 3 --gpu {gpu} --json")));
        command.env("GPU_TRACE", "1");
        run(&mut sysfs.around(command))
    };
    let way = |report: &Value| {
        ["ordinal", "registration", "distance"].map(|field| report["path"]["local"]["gpu"][field].clone())
    };
    let direct = ping(roce(), "nearest");
    assert_eq!(json!(way(&direct.passes())), json!([1, "data-direct", "PIX"]));
    assert!(direct.stderr.contains("exported through PCIe") && !direct.stderr.contains("exported\n"));
    assert_eq!(json!(way(&ping(roce(), "0").passes())), json!([0, "dma-buf", "PIX"]));

    let refusing = roce().set("data-direct-errno", 524);
    let words = ["rdma_topo check", "IOMMU group 8", "group 7"];
    let slower = ping(refusing.clone(), "1").reports(0, Some("acs-iommu"));
    says(&slower, "local", &words, &["setpci", "modprobe"]);
    assert_eq!([&slower["verdict"], &way(&slower)[1]], ["warn", "dma-buf"]);
    let broken = ping(refusing.set("dma-buf-errno", 524), "1").reports(1, Some("acs-iommu"));
    says(&broken, "local", &words, &["setpci", "modprobe"]);
}

/// A link of 0.3 Gb/s, which a busy machine can still fill.
fn slow_link() -> Adapter {
    roce().set("reports", 833)
}

#[test]
fn check_names_the_host_and_the_direction_in_which_a_gpu_is_slow() {
    let _machine = alone();
    let (Some([cuda, _]), Some(sysfs)) = (drivers(), Sysfs::new()) else { return };
    sysfs.adapter("mlx5_bond_0", 0).adapter("mlx5_9", 1);
    sysfs.set(GPUS[0], "current_link_width", "4");
    let adapter = slow_link().set("gpu-out-delivers", 30);
    let client = cuda.under(on(&adapter, "check -d mlx5_bond_0 --gpu 0 --json"));
    let ended = against(cuda.under(on(&adapter.clone().host(2), "serve")), sysfs.around(client));
    let report = ended.reports(1, Some("gpu-nic-distance"));
    says(&report, "local", &["out of the GPU", "into the GPU", "-d mlx5_9"], &["\"remote\""]);
    // The link has lost lanes, which is noted, but it is far too fast to be the cause.
    assert!(
        has_finding(&report, "pcie-link-limited") && report.to_string().contains("runs at x4"),
        "{report:#}"
    );
    let all_four = |memory| ["ping", "write", "read", "send"].map(|op| format!("{op} {memory}"));
    let alone = ["write cuda-host", "read cuda-host", "write host-cuda", "read host-cuda"].map(String::from);
    assert_eq!(steps(&report), [all_four("host-host"), alone, all_four("cuda-cuda")].concat());
}

#[test]
fn a_slow_gpu_fails_on_an_efa_device_that_has_only_sends() {
    let _machine = alone();
    let Some([cuda, _]) = drivers() else { return };
    let efa = Adapter::new(&Profile::EFA).set("efa-rdma", "none").delivers(10).set("gpu-out-delivers", 2);
    let client = cuda.under(on(&efa, "check --gpu 0 --remote-gpu none --min-gbps 0.001 --json"));
    let report = against(on(&efa.clone().host(2), "serve"), client).reports(1, Some("bandwidth-low"));
    says(&report, "local", &["slower than host memory", "(send)"], &[]);
}

#[test]
fn a_dead_flow_is_not_blamed_on_a_gpu_and_paths_claims_none_that_it_does_not_use() {
    let _machine = together();
    let Some([cuda, _]) = drivers() else { return };
    let adapter = roce().set("dead-path", "1/2");
    let (_server, host) = serve(cuda.under(on(&adapter.clone().host(2), "serve")), "127.0.0.2");
    let test = |words: &str| run(&mut cuda.under(on(&adapter, &format!("{words} --gpu 0 --json {host}"))));
    // Of 16 queue pairs, some draw a dead flow.
    test("bw -q 16 -n 64").reports(1, Some("some-flows-dropped"));
    test("paths").reports(2, Some("bad-usage"));
}

#[test]
fn check_blames_the_peers_acs_for_a_crawl_into_its_gpu() {
    let _machine = alone();
    let (Some([_, rocm]), Some(sysfs)) = (drivers(), Sysfs::new()) else { return };
    sysfs.adapter("mlx5_bond_0", 0).redirect(PORT_ABOVE_GPU_1);
    let adapter = slow_link().set("gpu-peer-delivers", 30);
    let server = sysfs.around(rocm.under(on(&adapter.clone().host(2), "serve")));
    let report =
        against(server, on(&adapter, "check --remote-gpu nearest --json")).reports(1, Some("acs-iommu"));
    says(&report, "remote", &["slower than host memory", "setpci -s 0000:11:02.0"], &[]);
}
