//! What can be seen on one host.

kinds! {
    /// The host has no RDMA device.
    NO_RDMA_DEVICE = "no-rdma-device", Broken;
    /// The port has no link, or lost it during the run.
    PORT_DOWN = "port-down", Broken;
    /// The InfiniBand port has a link, but no subnet manager has configured it.
    NO_SUBNET_MANAGER = "no-subnet-manager", Broken;
    /// The RoCE port's interface has no routable address, so it has link-local GIDs at best.
    NO_IP_ADDRESS = "no-ip-address", Broken;
    /// The locked-memory limit of this process is too small.
    MEMLOCK_LIMIT = "memlock-limit", Broken;
    /// Registering memory or creating a queue failed, although the locked-memory limit allows it.
    REGISTRATION_RESOURCES = "registration-resources", Broken;
    /// The adapter has failed, vanished or logged PCIe errors.
    ADAPTER_FAULT = "adapter-fault", Broken;
    /// The link goes down and up, or receives damaged bits.
    LINK_FLAP_ERRORS = "link-flap-errors", Broken;
    /// The port runs at a lower rate than its peer or its siblings.
    LINK_RATE_LOW = "link-rate-low", Broken;
    /// A PCIe link carries less than the port.
    PCIE_LINK_LIMITED = "pcie-link-limited", Broken;
    /// The interface's MTU keeps RoCE packets smaller than the adapter allows.
    MTU_SMALL = "mtu-small", Broken;
}
