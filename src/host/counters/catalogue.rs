//! Every counter that rdmakit reads: its name, where it is found, its width, its unit and its meaning.
//! Rules ask for a meaning, so supporting another driver's counter takes only a row here.

/// What a counter counts. Drivers have different names for the same thing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// A RoCE port may leave TCP out of this, but its interface's own count can be seconds old.
    DataSent,
    DataReceived,
    PacketsSent,
    PacketsReceived,
    /// Packets that arrived after their queue pair had gone.
    StrayPackets,
    BitErrors,
    /// Packets that the soft device dropped for a wrong invariant CRC.
    IcrcErrors,
    LinkFlaps,
    /// Gaps in the packet sequence that the responder reported back to this requester.
    GapsReported,
    /// Requests that were sent again. A device may count one retry under several names.
    Retries,
    /// Gaps that this responder saw in the requests.
    GapsSeen,
    /// Gaps that this requester saw in the answers to its reads.
    GapsInReadAnswers,
    /// Messages that found no receive posted, as an adapter that responds counts them.
    NotReadySeen,
    /// The same on a software device, which also reports each as a gap.
    NotReadySeenInSoftware,
    /// Messages that found no receive posted, as the requester counts them.
    NotReadyReported,
    /// ECN marks, and the congestion notifications that answer them.
    CongestionSignals,
    /// Time in which an InfiniBand port had data but no credits to send it.
    CreditWaits,
    /// Datagrams that the soft device's socket dropped.
    SocketOverruns,
    /// Link failures of all members of the bond under the port.
    BondFailures,
    /// Link failures of the bond's active member. Comparable only while that member stays the same.
    ActiveMemberFailures,
    /// Datagrams that the whole host's UDP delivered, for any program.
    UdpDelivered,
    /// Datagrams that the whole host's UDP dropped for a bad checksum.
    UdpBadChecksums,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unit {
    Events,
    Packets,
    /// Four bytes.
    Words,
    /// Of a clock whose rate the adapter chooses.
    Ticks,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    /// A file in the port's `counters`. Reading one can cost a command to the firmware.
    Standard,
    /// A file in the port's `hw_counters`, or one of the soft device's own counts.
    Driver,
    /// The port's network interface.
    Carrier,
    BondMembers,
    BondActiveMember,
    /// This field of the UDP statistics in /proc/net.
    Udp(&'static str),
}

#[derive(Debug)]
pub struct Counter {
    /// `serve` sends samples by name, so a name never changes.
    pub name: &'static str,
    pub(super) source: Source,
    bits: u32,
    pub(super) unit: Unit,
    pub(super) meaning: Meaning,
}

const fn row(name: &'static str, source: Source, bits: u32, unit: Unit, meaning: Meaning) -> Counter {
    Counter { name, source, bits, unit, meaning }
}

pub(super) const CATALOGUE: &[Counter] = {
    use {Meaning::*, Source::*, Unit::*};
    &[
        row("port_xmit_data", Standard, 64, Words, DataSent),
        row("port_rcv_data", Standard, 64, Words, DataReceived),
        row("sent_pkts", Driver, 64, Packets, PacketsSent),
        row("rcvd_pkts", Driver, 64, Packets, PacketsReceived),
        row("stray_pkts", Driver, 64, Packets, StrayPackets),
        row("symbol_error", Standard, 16, Events, BitErrors),
        row("port_rcv_errors", Standard, 16, Packets, BitErrors),
        row("link_error_recovery", Standard, 8, Events, BitErrors),
        row("rx_icrc_encapsulated", Driver, 64, Packets, BitErrors),
        row("icrc_errors", Driver, 64, Packets, IcrcErrors),
        row("link_downed", Standard, 8, Events, LinkFlaps),
        row("carrier_changes", Carrier, 32, Events, LinkFlaps),
        row("packet_seq_err", Driver, 32, Events, GapsReported),
        row("rcvd_seq_err", Driver, 64, Events, GapsReported),
        row("completer_retry_err", Driver, 64, Events, Retries),
        row("local_ack_timeout_err", Driver, 32, Events, Retries),
        row("roce_adp_retrans", Driver, 32, Events, Retries),
        row("out_of_sequence", Driver, 32, Events, GapsSeen),
        row("out_of_seq_request", Driver, 64, Events, GapsSeen),
        row("implied_nak_seq_err", Driver, 32, Events, GapsInReadAnswers),
        row("out_of_buffer", Driver, 32, Events, NotReadySeen),
        row("send_rnr_err", Driver, 64, Events, NotReadySeenInSoftware),
        row("rnr_nak_retry_err", Driver, 32, Events, NotReadyReported),
        row("rcvd_rnr_err", Driver, 64, Events, NotReadyReported),
        row("rp_cnp_handled", Driver, 64, Packets, CongestionSignals),
        row("np_ecn_marked_roce_packets", Driver, 64, Packets, CongestionSignals),
        row("port_xmit_wait", Standard, 32, Ticks, CreditWaits),
        row("socket_overruns", Driver, 32, Packets, SocketOverruns),
        row("bond_link_failures", BondMembers, 64, Events, BondFailures),
        row("bond_active_link_failures", BondActiveMember, 32, Events, ActiveMemberFailures),
        row("udp_in_datagrams", Udp("InDatagrams"), 64, Packets, UdpDelivered),
        row("udp_in_csum_errors", Udp("InCsumErrors"), 64, Packets, UdpBadChecksums),
    ]
};

impl Counter {
    pub fn named(name: &str) -> Option<&'static Self> {
        CATALOGUE.iter().find(|counter| counter.name == name)
    }

    /// The standard counters that speak of a port's cable.
    pub(in crate::host) fn of_cable() -> impl Iterator<Item = &'static Self> {
        let of_link = |counter: &&Self| matches!(counter.meaning, Meaning::BitErrors | Meaning::LinkFlaps);
        CATALOGUE.iter().filter(of_link).filter(|counter| counter.source == Source::Standard)
    }

    /// Whether `count` is the largest that fits. InfiniBand's counters stay there until they are reset.
    pub fn is_saturated(&self, count: u64) -> bool {
        count == u64::MAX >> (64 - self.bits)
    }
}
