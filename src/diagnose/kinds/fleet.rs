//! What shows only across a fleet.

kinds! {
    /// A rank did not join in time, or a member could not reach rank 0.
    HOST_MISSING = "host-missing", Untested;
    /// The coordinator was frozen, or lost contact with most hosts at once. No host is blamed.
    COORDINATOR_LOST = "coordinator-lost", Untested;
    /// Several names in the fleet lead to one machine, or HOST is this machine.
    SAME_MACHINE = "same-machine", Untested;
    /// A host lacks the port for a rail that the other host has, or in a fleet, at least half of the hosts.
    RAIL_MISSING = "rail-missing", Broken;
    /// The test left rails out, or ports that are down and have no address; in a fleet, also an active port
    /// that is on no rail.
    PORT_UNTESTED = "port-untested", Untested;
    /// A host, a pair or the way between groups is well below the fleet's median.
    SLOWER_THAN_FLEET = "slower-than-fleet", Broken;
    /// Some hosts' firmware, MTU, rate, PCIe link or lossless class differs from the rest.
    HOSTS_DIFFER = "hosts-differ", Broken;
    /// Pairs or rails were slow or failed while others ran, and passed alone.
    PASSES_ALONE = "passes-alone", Broken;
    /// Pairs were slow or failed, and the run ended before they were tested alone.
    SUSPECTS_UNCONFIRMED = "suspects-unconfirmed", Broken;
    /// With many senders at once, one fails or starves, or together they deliver less than one alone.
    INCAST_COLLAPSE = "incast-collapse", Broken;
    /// With many senders at once, packets were lost that PFC should have held back.
    PFC_NOT_WORKING = "pfc-not-working", Broken;
    /// With many senders at once, no packet was marked although senders were paused, or marks slowed nobody.
    ECN_NOT_WORKING = "ecn-not-working", Broken;
}
