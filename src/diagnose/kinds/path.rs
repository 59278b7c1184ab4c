//! What shows only between two hosts.

kinds! {
    /// A GID is RoCE v1 or link-local where that does not work, or the two differ in type or family.
    GID_WRONG_KIND = "gid-wrong-kind", Broken;
    /// The GID index that was given is an empty slot.
    GID_INDEX_EMPTY = "gid-index-empty", Broken;
    /// The GID left its slot during the test.
    GID_INDEX_DRIFT = "gid-index-drift", Broken;
    /// One port is InfiniBand and the other Ethernet. `doctor` notes a host that has both.
    LINK_LAYER_MISMATCH = "link-layer-mismatch", Broken;
    /// The InfiniBand ports share no partition in which they may talk. It is a note if they do, but not at
    /// index 0.
    PKEY_MISMATCH = "pkey-mismatch", Broken;
    /// The ports' active MTUs differ, so the smaller is used.
    MTU_MISMATCH = "mtu-mismatch", Broken;
    /// One GID index was given for both hosts, and means a different kind of GID on each. `doctor` notes a
    /// host whose own ports need different indexes.
    GID_INDEX_DIFFERS = "gid-index-differs", Broken;
    /// The device that was named is down or does not reach the peer, and another does.
    WRONG_DEVICE_CHOSEN = "wrong-device-chosen", Broken;
    /// One host has only iWARP and the other only RoCE.
    IWARP_VS_ROCE = "iwarp-vs-roce", Broken;
    /// With `-R`, librdmacm made no connection.
    CM_CONNECT_FAILED = "cm-connect-failed", Broken;
    /// No packet passes between the ports, and nothing shows that a wire joins them. With `--cross-rail`,
    /// between unlike rails.
    RAILS_NOT_CONNECTED = "rails-not-connected", Broken;
    /// Ports are cabled to each other's rails, or the hosts give one name to ports of different rails.
    RAILS_SWAPPED = "rails-swapped", Broken;
    /// No route to the peer leaves by the RDMA interface, or the routing table of a port's address is empty.
    ROUTE_MISSING = "route-missing", Broken;
    /// The peer or its gateway does not answer ARP or neighbour discovery.
    NEIGHBOUR_UNRESOLVED = "neighbour-unresolved", Broken;
    /// The hosts can reach each other, but RDMA packets are dropped in one direction or both.
    DATA_PATH_FILTERED = "data-path-filtered", Broken;
    /// Packets above some size never arrive, although both ports allow them.
    PATH_MTU_BLACKHOLE = "path-mtu-blackhole", Broken;
    /// One traffic class or service level is dropped, and another passes.
    TRAFFIC_CLASS_MISMATCH = "traffic-class-mismatch", Broken;
    /// Some flows never arrive and others do, as when one spine or one member of a bond is dead.
    SOME_FLOWS_DROPPED = "some-flows-dropped", Broken;
    /// One flow label is slow each time, and another fills the path.
    SOME_FLOWS_SLOW = "some-flows-slow", Broken;
    /// An adapter chooses its own UDP source ports, so a flow that fails cannot be named or traced.
    FLOW_LABELS_IGNORED = "flow-labels-ignored", Untested;
    /// The flows, or the DSCP and ECN bits with which packets arrive, could not be probed.
    FLOWS_NOT_PROBED = "flows-not-probed", Untested;
    /// Packets arrive with another DSCP than they were sent with. It is an error if RoCE leaves the lossless
    /// class that way.
    DSCP_REWRITTEN = "dscp-rewritten", Broken;
    /// Packets that were sent as ECN-capable arrive with the ECN bits cleared.
    ECN_BLEACHED = "ecn-bleached", Broken;
    /// Both hosts have faster ports than the ones tested. It is a warning if a probe failed on them.
    FASTER_PATH = "faster-path", Broken;
    /// A probe failed between two addresses on one subnet or routed rail, and the test ran on another pair.
    OTHER_PATH_FAILED = "other-path-failed", Broken;
    /// Packets are lost or reordered on the way.
    LOSSY_FABRIC = "lossy-fabric", Broken;
    /// Messages on UC or UD never arrived (a warning), or that ended the run (an error).
    MESSAGES_LOST = "messages-lost", Broken;
    /// Packets arrive, fail their checksum, and are sent again.
    PACKET_CORRUPTION = "packet-corruption", Broken;
    /// The test was slow, and the fabric signalled congestion.
    FABRIC_PATH_COLLISION = "fabric-path-collision", Broken;
    /// The test was slow or failed, and the fabric paused the sender's port for long.
    SENDER_PAUSED = "sender-paused", Broken;
    /// The test was slow or failed, and the receiver's port paused its link for long.
    RECEIVER_PAUSING = "receiver-pausing", Broken;
    /// Packets were lost, and the receiver's own port discarded enough to account for most of them.
    RECEIVER_DISCARDING = "receiver-discarding", Broken;
    /// A host keeps some traffic class lossless, and the test ran in another.
    OUTSIDE_LOSSLESS_CLASS = "outside-lossless-class", Broken;
    /// A bond changed its active member, or lost one, during the test.
    BOND_FAILOVER = "bond-failover", Broken;
    /// Requests failed, and the evidence fits several causes. The finding lists them.
    TRANSFER_FAILED = "transfer-failed", Broken;
    /// A payload arrived with wrong bytes, or a message was lost or doubled, with no error from the device.
    DATA_CORRUPTION = "data-corruption", Broken;
    /// Bandwidth is under 85% of the ceiling (a warning) or under 60% (an error).
    BANDWIDTH_LOW = "bandwidth-low", Broken;
    /// One second of a long run carried far less than the rest.
    BANDWIDTH_DIP = "bandwidth-dip", Broken;
    /// Nothing completed for a while, and then the run went on.
    TRAFFIC_STALLED = "traffic-stalled", Broken;
    /// One queue pair gets one member of a bond, and several get the whole.
    BOND_SINGLE_FLOW = "bond-single-flow", Broken;
    /// One queue pair fills a member of a bond, and many do not fill the bond.
    BOND_NOT_FILLED = "bond-not-filled", Broken;
    /// One queue pair does not fill the link, and several do.
    ONE_QP_LIMITED = "one-qp-limited", Broken;
}
