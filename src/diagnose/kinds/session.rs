//! What concerns the test rather than the network.

kinds! {
    /// The command line, a key or a file cannot be used.
    BAD_USAGE = "bad-usage", Usage;
    /// The host name does not resolve.
    HOST_UNKNOWN = "host-unknown", Untested;
    /// The TCP connection to `serve` was dropped or refused, or reached something else.
    CONTROL_CHANNEL_BLOCKED = "control-channel-blocked", Untested;
    /// The keys differ, or only one end has one.
    WRONG_KEY = "wrong-key", Untested;
    /// ssh did not start the other end.
    SSH_FAILED = "ssh-failed", Untested;
    /// The run is beyond what the server gives a client.
    SERVER_LIMIT = "server-limit", Untested;
    /// A limit on open files, threads or processes is too low for the run.
    PROCESS_LIMIT = "process-limit", Untested;
    /// The other end died or fell silent.
    PEER_LOST = "peer-lost", Untested;
    /// The device, port or GPU that was named does not exist, but others do.
    NO_SUCH_DEVICE = "no-such-device", Untested;
    /// The device that was named exists on one host, and goes by another name on the other.
    DEVICE_NAMES_DIFFER = "device-names-differ", Untested;
    /// The device cannot do what was asked. It is not broken.
    UNSUPPORTED = "unsupported", Untested;
    /// `pipe` could not read its input, or its listener could not write its output.
    STREAM_FAILED = "stream-failed", Untested;
    /// The GPU has too little free memory for the test.
    GPU_MEMORY_FULL = "gpu-memory-full", Untested;
    /// The GPU shares the host's memory and has no GPUDirect RDMA, so host memory was tested. It is no fault.
    GPU_MEMORY_UNIFIED = "gpu-memory-unified", Untested;
    /// The hosts have GPUs, and `check` tested only host memory.
    GPU_MEMORY_UNTESTED = "gpu-memory-untested", Untested;
    /// The test was stopped early.
    INTERRUPTED = "interrupted", Untested;
    /// An error that `--ignore` names kept the test from running to its end.
    TEST_INCOMPLETE = "test-incomplete", Untested;
    /// Another client of the server, or another program, loaded the same port meanwhile.
    PORT_SHARED = "port-shared", Untested;
    /// Other work kept the measuring thread from feeding the link.
    HOST_BUSY = "host-busy", Untested;
    /// The settings put too little in flight, or for too short a time, to show what the link can do.
    TEST_TOO_LIGHT = "test-too-light", Untested;
    /// The test's own receiver fell behind, so the sender had to wait and repeat.
    RECEIVER_NOT_READY = "receiver-not-ready", Untested;
    /// The test was slow or failed, and counters that could have shown why were not read.
    COUNTERS_UNREAD = "counters-unread", Untested;
    /// The soft device's socket overflowed. That loss is this host's, not the network's.
    SOFT_OVERRUN = "soft-overrun", Untested;
    /// The figure is above the derived ceiling, so the ceiling was wrong.
    CEILING_EXCEEDED = "ceiling-exceeded", Untested;
    /// Bandwidth on an adapter had no ceiling and no `--min-gbps` to be compared with.
    SPEED_NOT_JUDGED = "speed-not-judged", Untested;
    /// The bandwidth is below `--min-gbps`.
    BELOW_MIN_GBPS = "below-min-gbps", Broken;
    /// The median round trip is above `--max-latency-us`.
    ABOVE_MAX_LATENCY = "above-max-latency", Broken;
    /// The second file of `diff` is worse than the first.
    GOT_WORSE = "got-worse", Broken;
}
