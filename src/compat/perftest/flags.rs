//! Every flag of perftest: those that rdmakit takes, and those that it refuses by name.

use crate::compat::getopt::{Flag, Refusal};

pub(super) const TAKEN: &[Flag] = &[
    Flag("-d --ib-dev DEVICE", "the device, or `soft` (by the route to the peer)"),
    Flag("-i --ib-port N", "the device's port"),
    Flag("-x --gid-index N", "the GID index (on Ethernet, by the route to the peer)"),
    Flag("--ipv6", "choose an IPv6 GID"),
    Flag("-p --port PORT", "the port of the side channel (18515)"),
    Flag("--ipv6-addr", "use IPv6 for the side channel"),
    Flag("--bind_source_ip ADDRESS", "this end's address on the side channel"),
    Flag("--source_ip ADDRESS", "the same, by its older name"),
    Flag("-R --rdma_cm", "connect everything through librdmacm"),
    Flag("-z --comm_rdma_cm", "connect only the side channel through librdmacm"),
    Flag("-c --connection TYPE", "RC, UC, UD, or SRD on EFA (RC)"),
    Flag("-m --mtu BYTES", "the largest path MTU (the port's)"),
    Flag("-S --sl N", "the service level"),
    Flag("--tclass N", "the traffic class"),
    Flag("-T --tos N", "the type of service, with -R"),
    Flag("--flow_label N", "the flow label (0)"),
    Flag("-u --qp-timeout N", "resend after 4.096 us times 2 to this power (14; 17 on software)"),
    Flag("--retry_count N", "how often a packet is sent again (7)"),
    Flag("--pkey_index N", "the partition's index in the P_Key table"),
    Flag("-s --size BYTES", "the message size, perhaps with K or M (65536; 2 for latency)"),
    Flag("-a --all", "every power of two from 2 bytes to 8 MiB"),
    Flag("-n --iters N", "messages on each queue pair (1000; 5000 for ib_write_bw)"),
    Flag("-D --duration SECONDS", "run for this long"),
    Flag("-f --margin SECONDS", "leave this much out at each end of -D (a quarter)"),
    Flag("--run_infinitely", "run until stopped, with a row every -D seconds (5)"),
    Flag("-b --bidirectional", "both sides send"),
    Flag("--reversed", "the server sends"),
    Flag("-q --qp N", "queue pairs (1)"),
    Flag("-t --tx-depth N", "messages in flight on each (128; 1 for latency)"),
    Flag("-r --rx-depth N", "receives kept posted (512)"),
    Flag("-l --post_list N", "messages posted with one doorbell (1)"),
    Flag("--recv_post_list N", "receives posted with one call (1)"),
    Flag("-Q --cq-mod N", "ask for a completion once in this many messages"),
    Flag("-I --inline_size BYTES", "send messages of up to this size inline"),
    Flag("-o --outs N", "reads or atomics outstanding (the device's most)"),
    Flag("-e --events", "sleep on completion events"),
    Flag("-A --atomic_type TYPE", "FETCH_AND_ADD or CMP_AND_SWAP"),
    Flag("--write_with_imm", "write with an immediate value"),
    Flag("--use-srq", "use a shared receive queue"),
    Flag("--use_hugepages", "put the buffers in huge pages"),
    Flag("--odp", "use on-demand paging"),
    Flag("--mr_per_qp", "register a memory region for each queue pair"),
    Flag("--disable_pcie_relaxed", "do not ask for relaxed ordering on PCIe"),
    Flag("--numa_node N", "run on this NUMA node (the device's)"),
    Flag("--disable_numa", "run on any NUMA node"),
    Flag("--use_cuda N", "put the buffers on this NVIDIA GPU, as peer memory"),
    Flag("--use_cuda_bus_id ID", "the same, by its PCI address"),
    Flag("--use_cuda_dmabuf", "register them as a dma-buf"),
    Flag("--use_cuda_pcie_mapping", "map that dma-buf through the GPU's PCIe window"),
    Flag("--use_data_direct", "reach that dma-buf by the adapter's Data Direct function"),
    Flag("--use_rocm N", "put the buffers on this AMD GPU, as peer memory"),
    Flag("--use_rocm_dmabuf", "register them as a dma-buf"),
    Flag("--use_old_post_send", "post with ibv_post_send"),
    Flag("--no_enhanced_reorder", "accepted; rdmakit never asks for out-of-order placement"),
    Flag("--no_ddp", "the same, by its older name"),
    Flag("--perform_warm_up", "send one untimed queueful first"),
    Flag("--rate_limit RATE", "send no faster than this"),
    Flag("--rate_units UNIT", "g for Gb/s, M for MiB/s or p for messages a second (g)"),
    Flag("--rate_limit_type TYPE", "only SW"),
    Flag("--report_gbits", "report Gb/s rather than MiB/s"),
    Flag("--report-both", "with -b, also report each direction"),
    Flag("-N --noPeak", "report no peak"),
    Flag("-H --report-histogram", "print every sample, sorted"),
    Flag("--report-histogrm", "the same, as the original spells it"),
    Flag("-U --report-unsorted", "print every sample, in order of time"),
    Flag("-C --report-cycles", "report latencies in cycles"),
    Flag(
        "-W --report-counters FILES",
        "report the growth of these counters of the port, as counters/A,hw_counters/B",
    ),
    Flag("-w --limit_bw RATE", "fail below this average bandwidth, in the unit that is reported"),
    Flag("-y --limit_msgrate MPPS", "fail below this message rate"),
    Flag("--cpu_util", "with -D, report the machine's load"),
    Flag("--output WHAT", "print only the bandwidth, message_rate or latency"),
    Flag("--out_json", "also write the result as JSON"),
    Flag("--out_json_file FILE", "to this file (perftest_out.json)"),
    Flag("-F --CPU-freq", "accepted; times never depend on the processor's frequency"),
    Flag("-h --help", "print this"),
    Flag("-V --version", "print the version of the handshake"),
];

pub(super) const REFUSED: &[Refusal] = &[
    Refusal(
        &["--data_validation", "--data_validation_debug", "--payload_file_path"],
        "`rdmakit bw HOST --verify` checks every byte",
    ),
    Refusal(&["--burst_size", "--typical_pkt_size"], "--rate_limit alone spaces the messages evenly"),
    Refusal(
        &["--send_with_imm"],
        "ib_write_bw and ib_write_lat carry an immediate value with --write_with_imm",
    ),
    Refusal(&["--pin_cores"], "start the command under `taskset -c CPUS`, or give --numa_node"),
    Refusal(
        &["--cqe_poll", "--disable_dynamic_polling", "--no_lock", "-X --vector", "--inline_recv"],
        "it only tunes how this side polls, so leave it out",
    ),
    Refusal(
        &["--mmap", "--mmap-offset", "--use-null-mr"],
        "leave it out to use ordinary memory, or give --use_hugepages",
    ),
    Refusal(&["--latency_gap"], "leave it out; `rdmakit watch HOST` probes at intervals"),
    Refusal(
        &["-O --dualport", "--report-per-port"],
        "run one pair for each port, with its own -i and -p; `rdmakit check HOST` tests every port at once",
    ),
    Refusal(
        &["-g --mcg", "-M --MGID", "--connectionless"],
        "there is no multicast; -c UD sends datagrams to one peer",
    ),
    Refusal(&["--dlid", "--force-link"], "leave it out, since the port and the peer say what they are"),
    Refusal(&["--wait_destroy"], "leave it out, and put `sleep` after the command"),
    Refusal(&["--dont_xchg_versions"], "leave it out on both sides"),
    Refusal(&["--cuda_mem_type", "--gpu_touch"], "--use_cuda alone tests the GPU's own memory"),
    Refusal(
        &[
            "--use_neuron",
            "--use_neuron_dmabuf",
            "--use_hl",
            "--use_mlu",
            "--use_mlu_dmabuf",
            "--use_musa",
            "--use_musa_bus_id",
            "--use_musa_dmabuf",
            "--use_musa_pcie_mapping",
            "--use_opencl",
            "--opencl_platform_id",
            "--use_ib_dm_dmabuf",
        ],
        "run the original on this side; rdmakit on host memory can be its peer",
    ),
    Refusal(
        &[
            "--use_ooo",
            "--log_dci_streams",
            "--log_active_dci_streams",
            "--aes_xts",
            "--encrypt_on_tx",
            "--sig_before",
            "--aes_block_size",
            "--data_enc_keys_number",
            "--kek_path",
            "--credentials_path",
            "--data_enc_key_app_path",
            "--sig_offload",
            "--tph_mem",
            "--cpu_id",
            "--ph",
            "--congest_type",
            "--unsolicited_write",
        ],
        "it needs one maker's own library, so run the original on both sides",
    ),
];

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_every_flag() {
        let manual =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/compatibility.md")).unwrap();
        for form in super::TAKEN
            .iter()
            .map(|flag| flag.0)
            .chain(super::REFUSED.iter().flat_map(|refusal| refusal.0).copied())
        {
            let long = form.split(' ').find(|word| word.starts_with("--")).unwrap();
            assert!(manual.contains(&format!("{long}`")), "{long}");
        }
    }
}
