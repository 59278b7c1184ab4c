//! The soft device's counters. Where kernel Soft-RoCE counts the same thing, the name is the same.

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Debug, Default)]
        pub(crate) struct Counters { $($(#[$doc])* pub(crate) $name: u64,)* }

        impl Counters {
            pub(crate) fn named(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($name), self.$name)),*]
            }
        }
    };
}

counters! {
    sent_pkts,
    /// Packets that were intact and reached their queue pair.
    rcvd_pkts,
    /// Requests that had been carried out before.
    duplicate_request,
    /// Gaps seen in the peer's requests.
    out_of_seq_request,
    /// Gaps in this end's requests that the peer reported.
    rcvd_seq_err,
    rcvd_rnr_err,
    send_rnr_err,
    /// Retransmissions, whatever the reason.
    completer_retry_err,
    /// The retransmissions that a time-out caused.
    local_ack_timeout_err,
    retry_exceeded_err,
    /// Packets that the socket refused.
    send_err,
    icrc_errors,
    malformed_pkts,
    /// Packets for no connected queue pair, or from anybody but its peer.
    stray_pkts,
    /// Packets that arrived while the socket's buffer was full: this host's loss, not the network's.
    socket_overruns,
}
