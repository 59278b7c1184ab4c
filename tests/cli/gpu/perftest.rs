//! perftest's flags for GPU memory, with the stock perftest on host memory at the other end.

use super::*;
use crate::compat::listening;

/// Runs `line` with rdmakit on a GPU in each role. Returns its two outcomes, after checking the peer's.
fn with_stock(driver: Driver, adapter: &Adapter, line: &str, gpu_flags: &str) -> Vec<Ended> {
    let (program, flags) = line.split_once(' ').unwrap();
    if Command::new(program).arg("--version").output().is_err() {
        skip(&format!("`{line}` needs {program}"));
        return Vec::new();
    }
    let outcome = |is_server: bool| {
        let [ours, theirs] = if is_server { [2, 1] } else { [1, 2] }.map(|host| adapter.clone().host(host));
        let (ours, mut stock) =
            (driver.under(on(&ours, &format!("{line} {gpu_flags}"))), theirs.command(program));
        stock.args(flags.split(' '));
        let ([server, mut client], port) =
            (if is_server { [ours, stock] } else { [stock, ours] }, free_port().unwrap());
        let server = listening(server, port);
        let [client, server] = [run(client.args(["-p", &port.to_string(), "127.0.0.2"])), server.wait()];
        assert!(client.status == Some(0) && server.status == Some(0), "{line}: {client:#?} {server:#?}");
        if is_server { server } else { client }
    };
    vec![outcome(false), outcome(true)]
}

#[test]
fn stock_perftest_in_host_memory_works_with_ours_on_a_gpu_in_both_roles() {
    let _machine = together();
    let Some([cuda, rocm]) = drivers() else { return };
    let adapter = roce().set("peer-memory", true).set("data-direct", "0000:1f:00.0");
    for (driver, line, flags, way) in [
        (cuda, "ib_write_bw -s 1048576", "--use_cuda=1", "CUDA through peer memory"),
        (cuda, "ib_read_bw -s 8", "--use_cuda 1 --use_cuda_dmabuf", "CUDA through dma-buf"),
        (
            cuda,
            "ib_send_bw -b -s 8",
            "--use_cuda_bus_id=0000:1A:00.0 --use_cuda_dmabuf",
            "CUDA through dma-buf",
        ),
        (
            cuda,
            "ib_atomic_bw -A CMP_AND_SWAP",
            "--use_cuda=1 --use_cuda_dmabuf --use_cuda_pcie_mapping",
            "over PCIe",
        ),
        (cuda, "ib_read_lat -s 8", "--use_cuda=1 --use_cuda_dmabuf --use_data_direct", "Data Direct"),
        (rocm, "ib_write_bw -b", "--use_rocm=1", "ROCm through peer memory"),
        (rocm, "ib_send_lat -s 8", "--use_rocm=1 --use_rocm_dmabuf", "ROCm through dma-buf"),
    ] {
        for ours in with_stock(driver, &adapter, &format!("{line} -F -n 10"), flags) {
            assert!(ours.stderr.contains("GPU 1 (0000:1a:00.0)") && ours.stderr.contains(way), "{ours:#?}");
        }
    }
}

#[test]
fn write_latency_needs_an_immediate_value_and_the_json_names_the_gpu() {
    let _machine = together();
    let (Some([cuda, _]), Some(fabric)) = (drivers(), Fabric::new(Link::Roce)) else { return };
    let (port, file) = (free_port().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let line = "ib_write_lat --write_with_imm --use_cuda=2 --use_cuda_dmabuf -x 3 -n 10";
    let server = listening(cuda.under(fabric.on(2, 1, line)), port);
    let words = format!("{line} -p {port} 127.0.0.1 --out_json --out_json_file {}", file.path().display());
    for end in [run(&mut cuda.under(fabric.on(1, 1, &words))), server.wait()] {
        assert!(end.status == Some(0) && end.stdout.contains("Max inline data : 0[B]"), "{end:#?}");
    }
    let json: Value = serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap();
    assert_eq!(json["test_info"]["cuda_device"], 2);
}

#[test]
fn a_flag_that_cannot_hold_is_refused_and_no_other_way_is_taken() {
    let _machine = together();
    for (line, words) in [
        ("ib_write_lat --use_cuda=0", "--write_with_imm"),
        ("ib_send_lat --use_rocm=0 -I 64", "leave out -I"),
        ("ib_write_bw --use_cuda_dmabuf", "with --use_cuda"),
        ("ib_write_bw --use_cuda=0 --use_data_direct", "with --use_cuda_dmabuf"),
        ("ib_write_bw --use_cuda=0 --use_rocm=0", "without the flags for CUDA"),
        ("ib_write_bw --use_cuda_bus_id=0", "PCI address"),
        ("ib_write_bw --use_cuda=0 --odp", "in host memory"),
    ] {
        let ended = run(&mut rdmakit(line));
        assert!(ended.status == Some(1) && ended.stderr.contains(words), "{line}: {ended:?}");
    }
    let Some([cuda, _]) = drivers() else { return };
    let (adapter, port) = (roce(), free_port().unwrap());
    let _server = listening(on(&adapter.clone().host(2), "ib_write_bw"), port);
    let ended = run(&mut cuda.under(on(&adapter, &format!("ib_write_bw --use_cuda=0 -p {port} 127.0.0.2"))));
    let advises = ["gpu-memory-unregistrable", "--use_cuda_dmabuf", "nvidia-peermem"]
        .map(|word| ended.stderr.contains(word));
    assert!(ended.status == Some(1) && advises == [true; 3], "{ended:#?}");
}
