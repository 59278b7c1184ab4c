//! Lab scenarios for `-R`, which connects through librdmacm, on Soft-RoCE and the kernel's software iWARP.

use anyhow::{Result, ensure};

use super::compat::{Ours, between_guests};
use super::expect::{self, SERVE_PORT, fails, passes};
use crate::lab::node::Lab;

scenarios![on_roce, faults_are_told_apart, on_iwarp];

fn on_roce(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    // The peer is named by its management address, which librdmacm itself could not use.
    let report = passes(&lab.a, "bw 198.19.0.2 -R --op read -b -q 3 -n 8 --verify")?;
    ensure!(report["path"]["rdma_cm"] == true && report["results"][0]["messages"] == 48, "{report:#}");
    passes(&lab.a, "lat 198.18.0.2 -R --op send -e -n 20 --tclass 104")?;
    fails(&lab.host, "ping 198.18.0.2 -R -d soft", 3, "unsupported").map(drop)
}

fn faults_are_told_apart(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    let hidden =
        lab.b.plant("mv /dev/infiniband/rdma_cm /dev/hidden", "mv /dev/hidden /dev/infiniband/rdma_cm")?;
    fails(&lab.a, "ping 198.18.0.2 -R", 1, "access-modules-missing")?.on("remote")?;
    drop(hidden);
    // Drop only librdmacm's messages: they are UD sends, whose transport header starts with opcode 0x64.
    let _fault = lab.b.filter_input("udp dport 4791 @th,64,8 0x64 drop")?;
    fails(&lab.a, "ping 198.18.0.2 -R", 1, "cm-connect-failed")?.says("RDMA passes without it").map(drop)
}

fn on_iwarp(lab: &Lab) -> Result<()> {
    if lab.a.run("modinfo siw")?.status != 0 {
        println!("      skipped: the guests' kernel has no siw module, so iWARP is not tested");
        return Ok(());
    }
    let siw = "rdma link delete rxe0 && modprobe siw && rdma link add siw0 type siw netdev eth0";
    let rxe = "rdma link delete siw0 && rdma link add rxe0 type rxe netdev eth0";
    let _devices = (lab.a.plant(siw, rxe)?, lab.b.plant(siw, rxe)?);
    let _server = lab.b.serve("rdmakit serve --open", SERVE_PORT)?;
    let report = expect::report(&lab.a, "rdmakit check 198.18.0.2 -R --open --json", 0)?;
    ensure!(report["path"]["protocol"] == "iwarp" && expect::results(&report).len() == 3, "{report:#}");
    let report = expect::report(&lab.a, "rdmakit check 198.18.0.2 --open --json", 3)?;
    expect::Diagnosis::new(report, "fail", "unsupported")?.says("-R")?;
    between_guests(lab, "ib_write_bw -R -s 4096 -n 20", Ours::Client)?;
    between_guests(lab, "ib_read_bw -R -s 4096 -n 20", Ours::Client)?;
    between_guests(lab, "ib_send_lat -R -n 20", Ours::Server).map(drop)
}
