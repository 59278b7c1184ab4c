//! Every counter that rdmakit reads: its name, where it is found, its width, its unit and its meaning.
//! Rules ask for a meaning, so supporting another driver's counter takes only a row here.

/// What a counter counts. Drivers have different names for the same thing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// A RoCE port may leave TCP out of this, but its interface's own count can be seconds old.
    DataSent,
    DataReceived,
    /// The same by the driver's own count, for a port that has no standard counters.
    DriverDataSent,
    DriverDataReceived,
    /// All of the interface's traffic, which on a software device includes RDMA.
    InterfaceDataSent,
    InterfaceDataReceived,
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
    /// Packets that were sent again for any reason. One lost packet can cause a whole window of them.
    Resent,
    /// RDMA packets that the adapter dropped. The drivers' reasons vary, from no buffer to a rate limit.
    AdapterDrops,
    /// Packets that an InfiniBand port gave up sending, because the link was down or had no credits for too
    /// long.
    SendDiscards,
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
    /// Packets that arrived with ECN's mark for congestion.
    EcnMarks,
    /// Congestion notifications (CNPs) with which this port answered such marks.
    CnpsSent,
    /// CNPs that this port received. Where the driver tells them apart, those that it slowed down for.
    CnpsHandled,
    /// CNPs that this port received while its congestion control was off.
    CnpsIgnored,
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
    /// Pause or PFC frames with which the other end of the cable held this port back.
    PausesReceived,
    /// Pause or PFC frames that this port sent because it could not take traffic in.
    PausesSent,
    PauseTimeReceived,
    PauseTimeSent,
    /// Ethernet frames that arrived with a bad checksum.
    CrcErrors,
    /// Errors on this very link that forward error correction (FEC) could not mend, in bits or blocks.
    FecUncorrected,
    /// Errors that FEC mended. They cost no packet, and a healthy fast link has many.
    FecCorrected,
    /// Good Ethernet frames that the port dropped on arrival. One drop can show in several counters.
    Discards,
    /// PCIe errors that a replay on the link mended.
    PcieCorrected,
    /// PCIe errors that cost a transaction, and left the link working.
    PcieUncorrected,
}

impl Meaning {
    /// Whether this tells of a bad link or of lost packets.
    pub fn is_error(self) -> bool {
        use Meaning::*;
        matches!(
            self,
            BitErrors | LinkFlaps | GapsReported | GapsSeen | GapsInReadAnswers | Retries | SendDiscards
        )
    }
    /// ECN marks and the notifications that answer them. One mark can show in several of these.
    pub const CONGESTION_SIGNALS: &[Self] = &[Self::EcnMarks, Self::CnpsSent, Self::CnpsHandled];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unit {
    Events,
    Packets,
    Bytes,
    /// Four bytes.
    Words,
    /// Of a clock whose rate the adapter chooses.
    Ticks,
    Microseconds,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    /// A file in the port's `counters`. Reading one can cost a command to the firmware.
    Standard,
    /// One of the port's `hw_counters`, or one of the soft device's own counts.
    Driver,
    /// A file in the `hw_counters` beside the device's `ports`.
    WholeDevice,
    /// A statistic of each Ethernet interface that has one of the port's cables.
    Ethernet,
    /// The port's network interface.
    Carrier,
    /// This file in the `statistics` of that interface.
    Interface(&'static str),
    BondMembers,
    BondActiveMember,
    /// An AER file of the card and of every bridge above it, added up.
    Pcie,
    /// This field of the UDP statistics in /proc/net.
    Udp(&'static str),
}

#[derive(Debug)]
pub struct Counter {
    /// `serve` sends samples by name, so a name never changes. `#` stands for a priority or a queue, 0 to 7.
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
        row("tx_bytes", Driver, 64, Bytes, DriverDataSent),
        row("rx_bytes", Driver, 64, Bytes, DriverDataReceived),
        row("sent_bytes", Driver, 64, Bytes, DriverDataSent),
        row("rcvd_bytes", Driver, 64, Bytes, DriverDataReceived),
        row("ip4OutOctets", Driver, 64, Bytes, DriverDataSent),
        row("ip4InOctets", Driver, 64, Bytes, DriverDataReceived),
        row("ip6OutOctets", Driver, 64, Bytes, DriverDataSent),
        row("ip6InOctets", Driver, 64, Bytes, DriverDataReceived),
        row("tx_rdma_ucast_bytes", Driver, 64, Bytes, DriverDataSent),
        row("rx_rdma_ucast_bytes", Driver, 64, Bytes, DriverDataReceived),
        row("interface_tx_bytes", Interface("tx_bytes"), 64, Bytes, InterfaceDataSent),
        row("interface_rx_bytes", Interface("rx_bytes"), 64, Bytes, InterfaceDataReceived),
        row("sent_pkts", Driver, 64, Packets, PacketsSent),
        row("rcvd_pkts", Driver, 64, Packets, PacketsReceived),
        row("stray_pkts", Driver, 64, Packets, StrayPackets),
        row("symbol_error", Standard, 16, Events, BitErrors),
        row("port_rcv_errors", Standard, 16, Packets, BitErrors),
        row("link_error_recovery", Standard, 8, Events, BitErrors),
        row("local_link_integrity_errors", Standard, 4, Events, BitErrors),
        row("port_xmit_discards", Standard, 16, Packets, SendDiscards),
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
        row("rp_cnp_handled", Driver, 64, Packets, CnpsHandled),
        row("np_ecn_marked_roce_packets", Driver, 64, Packets, EcnMarks),
        row("port_xmit_wait", Standard, 32, Ticks, CreditWaits),
        row("socket_overruns", Driver, 32, Packets, SocketOverruns),
        row("bond_link_failures", BondMembers, 64, Events, BondFailures),
        row("bond_active_link_failures", BondActiveMember, 32, Events, ActiveMemberFailures),
        row("aer_dev_correctable", Pcie, 64, Events, PcieCorrected),
        row("aer_dev_nonfatal", Pcie, 64, Events, PcieUncorrected),
        row("udp_in_datagrams", Udp("InDatagrams"), 64, Packets, UdpDelivered),
        row("udp_in_csum_errors", Udp("InCsumErrors"), 64, Packets, UdpBadChecksums),
        row("np_cnp_sent", Driver, 64, Packets, CnpsSent),
        row("rp_cnp_ignored", Driver, 64, Packets, CnpsIgnored),
        // bnxt_re. Its later versions use mlx5's names, which are above.
        row("oos_drop_count", Driver, 64, Events, GapsSeen),
        row("seq_err_naks_rcvd", Driver, 64, Events, GapsReported),
        row("missing_resp", Driver, 64, Events, GapsInReadAnswers),
        row("to_retransmits", Driver, 64, Events, Retries),
        row("rx_out_of_buffer", Driver, 64, Events, NotReadySeen),
        row("rnr_naks_rcvd", Driver, 64, Events, NotReadyReported),
        row("rx_ecn_marked_pkts", Driver, 64, Packets, EcnMarks),
        row("tx_cnp_pkts", Driver, 64, Packets, CnpsSent),
        row("rx_cnp_pkts", Driver, 64, Packets, CnpsHandled),
        row("rx_roce_discards", Driver, 64, Packets, AdapterDrops),
        row("tx_roce_discards", Driver, 64, Packets, AdapterDrops),
        // ionic. The firmware spells the first name so.
        row("resp_rx_outouf_seq", Driver, 64, Events, GapsSeen),
        row("req_rx_pkt_seq_err", Driver, 64, Events, GapsReported),
        row("req_rx_impl_nak_seq_err", Driver, 64, Events, GapsInReadAnswers),
        row("tx_rdma_ack_timeout", Driver, 64, Events, Retries),
        row("tx_rdma_retx_pkts", Driver, 64, Packets, Resent),
        row("resp_rx_outof_buf", Driver, 64, Events, NotReadySeen),
        row("req_rx_rnr_retry_err", Driver, 64, Events, NotReadyReported),
        row("rx_rdma_ecn_pkts", Driver, 64, Packets, EcnMarks),
        row("tx_rdma_cnp_pkts", Driver, 64, Packets, CnpsSent),
        row("rx_rdma_cnp_pkts", Driver, 64, Packets, CnpsHandled),
        // mana
        row("responder_oos", Driver, 64, Events, GapsSeen),
        row("requester_oos_nak", Driver, 64, Events, GapsReported),
        row("requester_implicit_nak", Driver, 64, Events, GapsInReadAnswers),
        row("requester_timeout", Driver, 64, Events, Retries),
        row("responder_rnr_nak", Driver, 64, Events, NotReadySeen),
        row("requester_rnr_nak", Driver, 64, Events, NotReadyReported),
        row("received_ecns", WholeDevice, 64, Packets, EcnMarks),
        row("sent_cnps", WholeDevice, 64, Packets, CnpsSent),
        row("received_cnps", Driver, 64, Packets, CnpsHandled),
        // irdma, which counts neither gaps nor time-outs on RoCE
        row("RxECNMrkd", Driver, 64, Packets, EcnMarks),
        row("cnpSent", Driver, 64, Packets, CnpsSent),
        row("cnpHandled", Driver, 64, Packets, CnpsHandled),
        row("cnpIgnored", Driver, 64, Packets, CnpsIgnored),
        row("ip4InDiscards", Driver, 64, Packets, AdapterDrops),
        row("ip6InDiscards", Driver, 64, Packets, AdapterDrops),
        row("tcpRetransSegs", Driver, 64, Packets, Resent),
        // efa
        row("rx_drops", Driver, 64, Packets, AdapterDrops),
        row("rdma_read_wr_err", Driver, 64, Events, AdapterDrops),
        row("rdma_write_wr_err", Driver, 64, Events, AdapterDrops),
        row("retrans_pkts", Driver, 64, Packets, Resent),
        row("retrans_timeout_events", Driver, 64, Events, Retries),
        row("unresponsive_remote_events", Driver, 64, Events, Retries),
        row("impaired_remote_conn_events", Driver, 64, Events, Retries),
        // erdma
        row("tx_disable_drop_cnt", Driver, 64, Packets, AdapterDrops),
        row("tx_bps_limit_drop_cnt", Driver, 64, Packets, AdapterDrops),
        row("tx_pps_limit_drop_cnt", Driver, 64, Packets, AdapterDrops),
        row("rx_disable_drop_cnt", Driver, 64, Packets, AdapterDrops),
        row("rx_bps_limit_drop_cnt", Driver, 64, Packets, AdapterDrops),
        row("rx_pps_limit_drop_cnt", Driver, 64, Packets, AdapterDrops),
        // hns
        row("rx_err_pkt", Driver, 64, Packets, AdapterDrops),
        row("tx_err_pkt", Driver, 64, Packets, AdapterDrops),
        row("rx_cnp_pkt", Driver, 64, Packets, CnpsHandled),
        row("tx_cnp_pkt", Driver, 64, Packets, CnpsSent),
        row("ecn_doorbell", Driver, 64, Packets, EcnMarks),
        // mlx5's Ethernet interface
        row("rx_pause_ctrl_phy", Ethernet, 64, Packets, PausesReceived),
        row("rx_prio#_pause", Ethernet, 64, Packets, PausesReceived),
        row("tx_pause_ctrl_phy", Ethernet, 64, Packets, PausesSent),
        row("tx_prio#_pause", Ethernet, 64, Packets, PausesSent),
        row("rx_global_pause_duration", Ethernet, 64, Microseconds, PauseTimeReceived),
        row("rx_prio#_pause_duration", Ethernet, 64, Microseconds, PauseTimeReceived),
        row("tx_global_pause_duration", Ethernet, 64, Microseconds, PauseTimeSent),
        row("tx_prio#_pause_duration", Ethernet, 64, Microseconds, PauseTimeSent),
        row("rx_crc_errors_phy", Ethernet, 64, Packets, CrcErrors),
        row("rx_pcs_symbol_err_phy", Ethernet, 64, Events, FecUncorrected),
        row("rx_corrected_bits_phy", Ethernet, 64, Events, FecCorrected),
        row("rx_discards_phy", Ethernet, 64, Packets, Discards),
        row("rx_prio#_discards", Ethernet, 64, Packets, Discards),
        // bnxt_en
        row("rx_pause_frames", Ethernet, 64, Packets, PausesReceived),
        row("rx_pfc_ena_frames_pri#", Ethernet, 64, Packets, PausesReceived),
        row("tx_pause_frames", Ethernet, 64, Packets, PausesSent),
        row("tx_pfc_ena_frames_pri#", Ethernet, 64, Packets, PausesSent),
        row("pfc_pri#_rx_duration_us", Ethernet, 64, Microseconds, PauseTimeReceived),
        row("pfc_pri#_tx_duration_us", Ethernet, 64, Microseconds, PauseTimeSent),
        row("rx_fcs_err_frames", Ethernet, 64, Packets, CrcErrors),
        row("rx_fec_uncorrectable_blocks", Ethernet, 64, Events, FecUncorrected),
        row("rx_fec_corrected_blocks", Ethernet, 64, Events, FecCorrected),
        row("rx_stat_discard", Ethernet, 64, Packets, Discards),
        row("rx_discard_packets_cos#", Ethernet, 64, Packets, Discards),
        // ice
        row("link_xoff_rx.nic", Ethernet, 64, Packets, PausesReceived),
        row("rx_priority_#_xoff.nic", Ethernet, 64, Packets, PausesReceived),
        row("link_xoff_tx.nic", Ethernet, 64, Packets, PausesSent),
        row("tx_priority_#_xoff.nic", Ethernet, 64, Packets, PausesSent),
        row("rx_crc_errors.nic", Ethernet, 64, Packets, CrcErrors),
        row("rx_dropped.nic", Ethernet, 64, Packets, Discards),
        // ionic's Ethernet interface
        row("frames_rx_pause", Ethernet, 64, Packets, PausesReceived),
        row("frames_tx_pause", Ethernet, 64, Packets, PausesSent),
        row("rx_pripause_#_1us_count", Ethernet, 64, Microseconds, PauseTimeReceived),
        row("tx_pripause_#_1us_count", Ethernet, 64, Microseconds, PauseTimeSent),
        row("frames_rx_bad_fcs", Ethernet, 64, Packets, CrcErrors),
        row("frames_rx_dropped", Ethernet, 64, Packets, Discards),
    ]
};

impl Counter {
    pub fn named(name: &str) -> Option<&'static Self> {
        CATALOGUE.iter().find(|counter| counter.name == name)
    }

    /// The Ethernet statistic that a driver calls `name`, and the number that stands for its `#`.
    pub(super) fn of_ethernet(name: &str) -> Option<(&'static Self, Option<u8>)> {
        CATALOGUE.iter().filter(|counter| counter.source == Source::Ethernet).find_map(|counter| {
            let Some((before, after)) = counter.name.split_once('#') else {
                return (counter.name == name).then_some((counter, None));
            };
            match name.strip_prefix(before)?.strip_suffix(after)?.as_bytes() {
                [digit @ b'0'..=b'7'] => Some((counter, Some(digit - b'0'))),
                _ => None,
            }
        })
    }

    /// The standard counters that speak of a port's cable.
    pub(in crate::host) fn of_cable() -> impl Iterator<Item = &'static Self> {
        let of_link = |counter: &&Self| matches!(counter.meaning, Meaning::BitErrors | Meaning::LinkFlaps);
        CATALOGUE.iter().filter(of_link).filter(|counter| counter.source == Source::Standard)
    }

    /// Whether `count` is the largest that fits. InfiniBand's counters stay there until they are reset.
    pub fn is_saturated(&self, count: u64) -> bool {
        // Old devices count data in 32 bits.
        count == u64::MAX >> (64 - self.bits) || self.unit == Unit::Words && count == u64::from(u32::MAX)
    }

    pub(super) fn is_wide(&self) -> bool {
        self.bits >= 32
    }
}
