//! What shows in a job's log, or in its library's settings.

kinds! {
    /// The job's traffic between hosts goes over TCP, or would.
    SOCKET_FALLBACK = "socket-fallback", Broken;
    /// The library ignores or misreads one of its settings.
    SETTING_INEFFECTIVE = "setting-ineffective", Broken;
    /// Settings of NCCL or UCX would lead a job to another port, GID or class than the test took.
    JOB_PATH_DIFFERS = "job-path-differs", Broken;
    /// A process of the job died of something else, such as a lack of GPU memory.
    NOT_RDMA = "not-rdma", Broken;
    /// The log shows too little. The fix says what to switch on.
    LOG_INCONCLUSIVE = "log-inconclusive", Untested;
    /// A log could not be read to its end. It is only a warning if what was read shows a failure.
    LOG_UNREADABLE = "log-unreadable", Untested;
}
