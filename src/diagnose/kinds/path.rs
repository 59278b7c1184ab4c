//! What shows only between two hosts.

kinds! {
    /// A GID is RoCE v1 or link-local where that does not work, or the two differ in type or family.
    GID_WRONG_KIND = "gid-wrong-kind", Broken;
    /// The GID index that was given is an empty slot.
    GID_INDEX_EMPTY = "gid-index-empty", Broken;
    /// The GID left its slot during the test.
    GID_INDEX_DRIFT = "gid-index-drift", Broken;
    /// One port is InfiniBand and the other Ethernet.
    LINK_LAYER_MISMATCH = "link-layer-mismatch", Broken;
    /// The InfiniBand ports share no partition in which they may talk.
    PKEY_MISMATCH = "pkey-mismatch", Broken;
    /// The ports' active MTUs differ, so the smaller is used.
    MTU_MISMATCH = "mtu-mismatch", Broken;
    /// Requests failed, and the evidence fits several causes. The finding lists them.
    TRANSFER_FAILED = "transfer-failed", Broken;
    /// A payload arrived with wrong bytes, or a message was lost or doubled, with no error from the device.
    DATA_CORRUPTION = "data-corruption", Broken;
    /// Bandwidth is under 85% of the ceiling (a warning) or under 60% (an error).
    BANDWIDTH_LOW = "bandwidth-low", Broken;
    /// One queue pair gets one member of a bond, and several get the whole.
    BOND_SINGLE_FLOW = "bond-single-flow", Broken;
    /// One queue pair does not fill the link, and several do.
    ONE_QP_LIMITED = "one-qp-limited", Broken;
}
