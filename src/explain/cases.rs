//! A line for each shape that `explain` knows, with the finding that it gives. A test demands that no shape
//! is left out.

use super::read::shape_of;
use super::read::shapes::SHAPES;
use super::tests::{explain, first};

/// The id of the first finding or nothing, a text that the finding must hold, and the log.
#[rustfmt::skip]
pub const CASES: &[(&str, &str, &str)] = &[
    // NCCL 2.7, 2.14, 2.18, 2.21, 2.27, 2.28.7 and 2.30
    ("transfer-failed", "on n1: `rdmakit check PEER --ssh`",
     "n1:7:9 [0] transport/net_ib.cc:839 NCCL WARN NET/IB : Got completion with error 12, opcode 1, len 0, \
      vendor err 129"),
    ("receiver-not-ready", "check 10.1.0.2 --ssh",
     "n1:7:9 [0] x.cc:1 NCCL WARN NET/IB : Got completion from peer 10.1.0.2<4001> with error 13, opcode 0, \
      len 0, vendor err 135"),
    ("gid-wrong-kind", "check n2 --ssh",
     "n1:7:9 [0] x.cc:1 NCCL WARN NET/IB : Got completion from peer n2<4001> with error 12, opcode 0, len 0, \
      vendor err 129 (Recv) localGid fe80::1 remoteGid fe80::2"),
    ("gid-wrong-kind", "status 12",
     "n1:7:9 [0] x.cc:1 NCCL WARN NET/IB : Got completion from peer n2<4001> with status=12 opcode=0 len=0 \
      vendor err 129 (Send) localGid ::ffff:10.2.0.1 remoteGidsfe80::2"),
    ("mtu-mismatch", "check n2 -d mlx5_4",
     "[2025-05-02 10:00:00] n1:7:9 [0] x.cc:1 NCCL WARN NET/IB: Got completion from peer n2<4001> with \
      status=1 opcode=0 len=0 vendor err 215 (Recv) localGid ::ffff:10.2.0.1 remoteGids::ffff:10.2.0.2 hca \
      mlx5_4"),
    ("transfer-failed", "n2 refused a request from mlx5_4 on n1",
     "n1:7:9 [0] x.cc:1 NCCL WARN NET/IB: Got completion from peer n2<4001> with \
      status=IBV_WC_REM_ACCESS_ERR(10) opcode=IBV_WC_SEND(0) reqSize=8 vendor_err=136 req_type=Send hca \
      mlx5_4"),
    ("mtu-mismatch", "-d mlx5_4",
     "n1:7:9 [0] p2p.cc:1 (ncclIbTest) NCCL WARN NET/IB: Got completion from peer n2<4001> with \
      status=IBV_WC_REM_INV_REQ_ERR(9) opcode=IBV_WC_SEND(0) vendor_err=138  localGid ::ffff:10.2.0.1 \
      remoteGids::ffff:10.2.0.2 hca mlx5_4"),
    ("transfer-failed", "no status",
     "n1:7:9 [0] x.cc:1 NCCL WARN NET/IB : Got completion from peer n2<4001> with status=1"),
    ("transfer-failed", "n1", "n1:7:9 [0] x.cc:1 NCCL WARN NET/IB: Got CQE with error (devIndex=0, req=0x1)"),
    ("", "", "n1:7:9 [0] NCCL TRACE Got completion from peer n2<1> with status=0 opcode=1 len=8 wr_id=1"),
    ("", "",
     "Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_1:1, retrying 1/35 after"),
    ("", "", "n1:7:9 [0] NCCL INFO Call to ibv_reg_dmabuf_mr failed with error Operation not supported"),
    ("", "", "n1:7:9 [0] x.cc:1 NCCL WARN Call to ibv_dereg_mr failed with error Invalid argument errno 22"),
    ("neighbour-unresolved", "check 10.2.0.2 -d mlx5_1 -i 1 -x 3",
     "n1:7:9 [0] x.cc:1 NCCL WARN Call to ibv_modify_qp failed with 110 Connection timed out, on dev \
      mlx5_1:1, curr state INIT, next state RTR, local GID index 3, local GID ::ffff:10.2.0.1, remote GID \
      ::ffff:10.2.0.2"),
    ("rails-not-connected", "10.3.0.2",
     "n1:7:9 [0] x.cc:1 NCCL WARN Call to ibv_modify_qp failed with 110 Connection timed out, on dev \
      mlx5_1:1, curr state INIT, next state RTR, local GID index 3, local GID ::ffff:10.2.0.1, remote GID \
      ::ffff:10.3.0.2"),
    ("gid-index-differs", "-x 5",
     "n1:7:9 [0] x.cc:1 NCCL WARN Call to ibv_modify_qp failed with 22 Invalid argument, on dev mlx5_1:1, \
      curr state INIT, next state RTR, local GID index 5, local GID ::ffff:10.2.0.1, remote GID fd00::2"),
    ("route-missing", "n1",
     "n1:7:9 [0] x.cc:1 NCCL WARN Call to ibv_modify_qp failed with error Network is unreachable errno 101"),
    ("gid-index-drift", "n1",
     "n1:7:8 [0] x.cc:1 NCCL WARN NET/IB : mlx5_0:1 GID table changed\n\
      n1:7:9 [0] x.cc:1 NCCL WARN Call to ibv_modify_qp failed with error No data available"),
    ("memlock-limit", "`rdmakit doctor --as nccl`",
     "n1:7:9 [0] x.cc:1 NCCL WARN Call to ibv_create_qp failed"),
    ("registration-resources", "n1",
     "max locked memory       (kbytes, -l) unlimited\n\
      n1:7:9 [0] x.cc:1 NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"),
    ("gpu-memory-unregistrable", "--gpu nearest",
     "n1:7:9 [0] x.cc:1 NCCL WARN Call to ibv_reg_mr failed with error Bad address"),
    ("adapter-fault", "n1",
     "n1:7:9 [0] x.cc:1 NCCL WARN NET/IB : Got async event : local catastrophic error"),
    ("adapter-fault", "mlx5_2/1 on n1",
     "n1:7:9 [0] x.cc:1 NCCL WARN NET/IB : mlx5_2:1 async fatal event: local catastrophic error"),
    ("port-down", "mlx5_2/1",
     "n1:7:9 [0] x.cc:1 NCCL WARN NET/IB : mlx5_2:1 Got async error event: port error"),
    ("link-flap-errors", "mlx5_2/1",
     "n1:7:9 [0] x.cc:1 NCCL WARN NET/IB : mlx5_2:1 Got non-fatal async event: port error(10)\n\
      n1:7:9 [0] x.cc:1 NCCL WARN NET/IB : mlx5_2:1 Got non-fatal async event: port active(9)"),
    ("", "", "n1:7:9 [0] x.cc:1 NCCL WARN NET/IB : mlx5_2:1 Got async error event: SM change"),
    ("link-layer-mismatch", "mlx5_3/1",
     "n1:7:9 [0] x.cc:1 NCCL WARN NET/IB : Remote IB device is incompatible with the local \
      [3]mlx5_3:1/RoCE."),
    ("socket-fallback", "NCCL_IB_DISABLE=1",
     "n1:7:9 [0] NCCL INFO NCCL_IB_DISABLE set by environment to 1.\n\
      n1:7:9 [0] NCCL INFO Using network Socket\n\
      n1:7:9 [0] NCCL INFO comm 0x1 rank 0 nRanks 16 nNodes 2 localRanks 8"),
    ("", "",
     "n1:7:9 [0] NCCL INFO Failed to open libibverbs.so[.1]\n\
      n1:7:9 [0] NCCL INFO Channel 00 : 0[0] -> 1[1] [send] via NET/Socket/0\n\
      n1:7:9 [0] NCCL INFO comm 0x1 rank 0 nRanks 8 nNodes 1 localRanks 8"),
    ("no-rdma-device", "n1",
     "n1:7:9 [0] x.cc:1 NCCL WARN NET/IB : Unable to open device mlx5_0\n\
      n1:7:9 [0] x.cc:1 NCCL WARN Error: network IB not found."),
    ("no-rdma-device", "n1", "n1:7:9 [0] x.cc:1 NCCL WARN Failed to initialize any NET plugin"),
    // An old NCCL's device, GID and class are only in its other lines.
    ("gid-wrong-kind", "on n1: `rdmakit check n2 -d mlx5_1 -i 1 -x 0 --tclass 106 --ssh`",
     "NCCL version 2.14.3+cuda11.7\n\
      n2:7:9 [0] NCCL INFO Bootstrap : Using eth0:10.1.0.2<0>\n\
      n1:7:9 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/RoCE [1]mlx5_1:1/RoCE ; OOB eth0:10.1.0.1<0>\n\
      n1:7:9 [0] NCCL INFO NCCL_IB_TC set by environment to 106.\n\
      n1:7:9 [0] NCCL INFO Channel 00 : 0[0] -> 8[0] [send] via NET/IB/1\n\
      n1:7:9 [0] NCCL INFO NET/IB: Dev 1 Port 1 qpn 77 mtu 3 GID 0 (80FE/1)\n\
      n1:7:9 [0] x.cc:1 NCCL WARN NET/IB : Got completion from peer 10.1.0.2<1> with error 12, opcode 0"),
    // RCCL, with a plugin
    ("acs-iommu", "--gpu nearest",
     "n1:7:9 [0] NCCL INFO RCCL version : 2.21.5-HEAD\n\
      n1:7:9 [0] NCCL INFO comm 0x1 rank 0 nranks 16 cudaDev 0 - Init COMPLETE\n\
      n1:7:9 [0] NCCL INFO Channel 00 : 0[0] -> 8[0] [send] via NET/Plugin/1/GDRDMA\n\
      n1:7:9 [0] /src/hipify/net_ib.cc:1 NCCL WARN NET/IB : Got completion from peer n2<1> with status=4 op"),
    // UCX 1.8, 1.12 and 1.16
    ("transfer-failed", "`smpquery nodedesc 77`",
     "[n1:7  :0:7] ib_mlx5_log.c:139  Transport retry count exceeded on mlx5_0:1 (synd 0x15 vend 0x81 \
      hw_synd 0/0)\n\
      DCI QP 0x1 wqe[1]: SEND s-e [rqpn 0x2 rlid 77] [inl len 26]"),
    ("transfer-failed", "check 10.2.0.2 -d mlx5_0 -i 1 -x 3 --remote-device 10.2.0.2 --tclass 106 -S 2 --ssh",
     "[1726000000.000001] [n1:7 :0] ib_mlx5_log.c:1 UCX  DIAG  Transport retry count exceeded on \
      mlx5_0:1/RoCE (synd 0x15 vend 0x81 hw_synd 0/0)\n\
      [1726000000.000001] [n1:7 :0] ib_mlx5_log.c:1 UCX  DIAG  RC QP 0x1 wqe[0]: SEND --e [inl len 10] \
      [rqpn 0x2 dlid=0 sl=2 port=1 src_path_bits=0 dgid=::ffff:10.2.0.2 flow_label=0x1 sgid_index=3 \
      traffic_class=106]"),
    ("gid-wrong-kind", "-x 1 --tclass 0",
     "[n1:7:0:7] a.c:1  Transport retry count exceeded on mlx5_0:1/RoCE (synd 0x15 vend 0x81 hw_synd 0/0)\n\
      [n1:7:0:7] a.c:1  DCI QP 0x1 wqe[0]: SEND [rqpn 0x2 rmac 0:1:2:3:4:5 sgix 1 dgid fe80::2 tc 0]"),
    ("transfer-failed", "status 4", "otection (synd 0x4 vend 0x51 hw_synd 0/2)"),
    ("receiver-not-ready", "n1",
     "[1726000000.000001] [n1:7 :0] a.c:1 UCX  ERROR send completion with error: RNR retry counter \
      exceeded [q"),
    ("neighbour-unresolved", "check 10.2.0.2 -d mlx5_2 -i 1 -x 3 --remote-device 10.2.0.2 --tclass 106",
     "[1726000000.000001] [n1:7 :0] a.c:1 UCX  ERROR ibv_create_ah(dlid=49152 sl=0 port=1 src_path_bits=0 \
      dgid=::ffff:10.2.0.2 sgid_index=3 traffic_class=106) for RC DEVX QP connect on mlx5_2 failed: \
      Connection timed out"),
    ("memlock-limit", "--as ucx",
     "[n1:7 :0] a.c:1 UCX  ERROR ibv_create_cq(cqe=4096) failed: Cannot allocate memory"),
    ("registration-resources", "n1",
     "[n1:7 :0] a.c:1 UCX  ERROR ibv_reg_mr(address=0x1, length=4096, access=0xf) failed: Cannot allocate \
      memory : Please set max locked memory (ulimit -l) to 'unlimited' (current: 67108864 kbytes)"),
    ("memlock-limit", "n1",
     "[n1:7 :0] a.c:1 UCX  ERROR mlx5dv_devx_umem_reg() failed: Cannot allocate memory : Please set max \
      locked memory (ulimit -l) to 'unlimited' (current: 64 kbytes)"),
    ("memlock-limit", "n1",
     "[n1:7 :0] a.c:1 UCX  ERROR iface=0x1: failed to create UD QP TX wr:256 sge:6 inl:64 resp:0 RX wr:4096 \
      sge:1 resp:0: Cannot allocate memory"),
    ("", "", "[n1:7 :0] a.c:1 UCX  DEBUG ibv_reg_mr(address=0x1, length=1, access=0xf) failed: Bad address"),
    ("route-missing", "n1", "[n1:7 :0] a.c:1 UCX  ERROR error modifying QP to RTR: Network is unreachable"),
    ("port-down", "mlx5_0/1", "[n1:7 :a] a.c:1 UCX  DIAG  IB Async event on mlx5_0: port error on port 1"),
    ("no-such-device", "n1",
     "[n1:7 :0] a.c:1 UCX  WARN  network device 'mlx5_0' is not available, please use one or more of: \
      'eth0'(tcp), 'mlx5_0:1'(ib)"),
    ("socket-fallback", "n1",
     "[n1:7 :0] a.c:1 UCX  WARN  network device 'mlx5_0:1' is not available, please use one or more of: \
      'eth0'(tcp), 'lo'(tcp)"),
    ("", "",
     "[n1:7 :0] a.c:1 UCX  WARN  transport 'dc' is not available, please use one or more of: rc, tcp"),
    ("socket-fallback", "n1",
     "[n1:7 :0] a.c:1 UCX  WARN  transport 'rc' is not available, please use one or more of: self, sm, tcp"),
    // Mooncake, NVSHMEM, brpc and EFA
    ("transfer-failed", "check 10.1.0.2 -d mlx5_2 --remote-device mlx5_3",
     "E0301 10:00:00.000001 7 worker_pool.cpp:1] Worker: Process failed for slice (opcode: 0, local_nic: \
      mlx5_2, peer_nic: 10.1.0.2:12001@mlx5_3, dest_rkey: 1, retry_cnt: 0): transport retry counter \
      exceeded"),
    ("port-down", "mlx5_2",
     "W0301 10:00:00.1 7 a.cpp:1] Received context async event port error for context mlx5_2"),
    ("neighbour-unresolved", "",
     "E0301 10:00:00.1 7 a.cpp:1] [Handshake] Failed to modify QP to RTR, check mtu: Connection timed out \
      [110]"),
    ("gpu-memory-unregistrable", "",
     "E0301 10:00:00.1 7 a.cpp:1] Failed to register memory 0x7f: Bad address [14]"),
    ("acs-iommu", "", "ibrc.cpp:962: non-zero status: 4 ibv_poll_cq failed, status: 4"),
    ("gid-index-empty", "", "ibrc.cpp:420: non-zero status: 61 ibv_modify_qp failed"),
    ("transfer-failed", "check 10.1.0.2 --tclass 0 -m 1024",
     "W0301 10:00:00.1 7 rdma_endpoint.cpp:1] Fail to handle RDMA completion, error status(12): Socket{id=1 \
      fd=9 addr=10.1.0.2:8002:41000} (0x1)"),
    ("socket-fallback", "",
     "W0301 10:00:00.1 7 rdma_endpoint.cpp:1] Fail to bringup QP, fallback to tcp:Socket{"),
    ("transfer-failed", "security group",
     "n1:7:9 [0] int f(ctx*, int):46 NCCL WARN NET/OFI Request 0x1 completed with error. RC: 113. Error: \
      15 (Unreachable remote - never received a response My EFA addr: fi_addr_efa://[fe80::1]:0:1 My host \
      id: i-01 Peer EFA addr: fi_addr_efa://[fe80::2]:0:2 Peer host id: N/A). Completed length: 0"),
    ("transfer-failed", "n1",
     "n1:7:9 [0] f:1 NCCL WARN NET/OFI Request 0x1 completed with error. RC: 22. Error: 5"),
    // The driver and the kernel
    ("mtu-mismatch", "n1",
     "mlx5: n1: got completion with error:\n00000000 00000000 00000000 00000000\nstep 7\n\
      00000000 00000000 00000000 00000000\n00000000 00000000 00000000 00000000\n\
      00000000 00008a12 08000100 000001d2"),
    ("transfer-failed", "status 10",
     "[ 900.000001] infiniband mlx5_1: dump_cqe:272:(pid 0): dump error cqe\n\
      [ 900.000002] 00000000: 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00\n\
      [ 900.000003] 00000010: 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00\n\
      [ 900.000004] 00000020: 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00\n\
      [ 900.000005] 00000030: 00 00 00 00 00 00 88 13 08 00 01 00 00 00 01 d2"),
    ("transfer-failed", "mlx5_1",
     "infiniband mlx5_1: dump_cqe:1:(pid 0): WC error: 4, Message: local protection"),
    ("port-down", "-d ens1", "[ 900.000001] mlx5_core 0000:3b:00.0 ens1: Link down"),
    ("", "",
     "[   9.000001] mlx5_core 0000:3b:00.0 ens1: Link down\n[  12.0] mlx5_core 0000:3b:00.0 ens1: Link up"),
    ("", "",
     "Mar  4 10:00:00 n1 kernel: mlx5_core 0000:3b:00.1: firmware version: 22.39.1002\n\
      Mar  4 10:00:01 n1 kernel: mlx5_core 0000:3b:00.1: Port module event: module 1, Cable unplugged\n\
      Mar  4 10:00:09 n1 kernel: mlx5_core 0000:3b:00.1 ens2: Link down"),
    ("port-down", "ens1 on n1",
     "Mar  4 10:00:09 n1 kernel: mlx5_core 0000:3b:00.0 ens1: Link up\n\
      Mar  9 10:00:01 n1 kernel: mlx5_core 0000:3b:00.0: Port module event: module 0, Cable unplugged"),
    ("adapter-fault", "0000:3b:00.0",
     "mlx5_core 0000:3b:00.0: poll_health:1:(pid 0): device's health compromised - reached miss count"),
    ("cm-connect-failed", "check 10.1.0.9 -R",
     "nvme nvme1: new ctrl: NQN \"nqn.a\", addr 10.1.0.9:4420\n\
      nvme nvme1: Connect rejected: status 8 (invalid service ID).\n\
      nvme nvme1: rdma connection establishment failed (-104)"),
    ("transfer-failed", "status 12",
     "nvme nvme1: SEND for CQE 0x1 failed with status transport retry counter exceeded (12)\n\
      nvme nvme1: starting error recovery\nnvme nvme1: rdma connection establishment failed (-104)"),
    ("", "",
     "nvme nvme1: Removing ctrl: NQN \"a\"\nnvme nvme1: RECV for CQE 0x1 failed with status WR flushed (5)"),
    ("cm-address-not-rdma", "", "cma event RDMA_CM_EVENT_ADDR_ERROR, error -19"),
    ("neighbour-unresolved", "",
     "but received RDMA_CM_EVENT_ADDR_ERROR (1) from CM event channel (status = -110)"),
];

/// Lines that give only this note.
const NOTES: &[(&str, &str)] = &[
    ("not-rdma", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1 GiB"),
    ("not-rdma", "n1:7:9 [0] alloc.h:1 NCCL WARN Cuda failure 2 'out of memory'"),
    ("not-rdma", "n1:7:9 [0] x.cc:1 NCCL WARN Cuda failure 'unspecified launch failure'"),
    ("not-rdma", "[900.000001] Memory cgroup out of memory: Killed process 7 (python)"),
    ("not-rdma", "srun: error: n1: task 3: Out Of Memory"),
    ("not-rdma", "slurmstepd: error: Detected 1 oom_kill event in StepId=1.0."),
    ("not-rdma", "      Reason:       OOMKilled"),
    ("not-rdma", "RuntimeError: CUDA error: an illegal memory access was encountered"),
    ("not-rdma", "[n1:7 :0:7] Caught signal 11 (Segmentation fault: address not mapped)"),
    ("not-rdma", "[rank3]: ValueError: the loss is not a number"),
    ("log-inconclusive", "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)"),
    ("log-inconclusive", "n1:7:9 [0] socket.cc:1 NCCL WARN Connection closed by remote peer n2<1>"),
    ("log-inconclusive", "[n1:7 :0] a.c:1 UCX  ERROR request failed: Endpoint timeout"),
    ("log-inconclusive", "[rank3]: torch.distributed.DistBackendError: NCCL error"),
    ("log-inconclusive", "n1:7:9 [0] NCCL INFO Using network Socket"),
    ("log-inconclusive", "step 1 loss 2.5"),
    ("", "CUDA out of memory, retrying with half the batch"),
    ("", "srun: error: n1: task 3: Exited with exit code 1"),
    ("", "E0301 10:00:00.1 7 api.py:1] failed (exitcode: 1) local_rank: 0"),
];

#[test]
fn each_line_gives_its_finding() {
    let wrong = CASES.iter().filter_map(|&(id, text, log)| {
        let found = explain(log);
        let says = first(&found).map(|one| format!("{} {:?} {}", one.summary, one.evidence, one.fix));
        let is_right =
            first(&found).map_or("", |one| one.kind.id) == id && says.unwrap_or_default().contains(text);
        (!is_right).then(|| format!("{log}\nshould give {id} with {text:?}, not {:#?}\n", found.findings))
    });
    assert_eq!(wrong.collect::<String>(), "");
    for &(id, line) in NOTES {
        let ids: String = explain(line).findings.iter().map(|finding| finding.kind.id).collect();
        assert_eq!(ids, id, "{line}");
    }
}

#[test]
fn every_shape_has_a_case() {
    let logs = CASES.iter().map(|case| case.2).chain(NOTES.iter().map(|case| case.1));
    let matched: Vec<_> = logs.flat_map(str::lines).filter_map(|line| Some(shape_of(line)?.0)).collect();
    let missed = SHAPES.iter().filter(|&shape| !matched.iter().any(|&other| std::ptr::eq(shape, other)));
    assert_eq!(missed.map(|shape| shape.pattern.regex().as_str()).collect::<Vec<_>>(), [""; 0]);
}
