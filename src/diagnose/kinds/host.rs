//! The kinds of finding that can be seen on one host. Their doc comments are the text of docs/findings.md.

kinds! {
    /// The host has no RDMA device.
    NO_RDMA_DEVICE = "no-rdma-device", Broken;
    /// An adapter is on the PCI bus, but no driver has made an RDMA device of it.
    RDMA_DRIVER_NOT_LOADED = "rdma-driver-not-loaded", Broken;
    /// A vendor's RDMA modules are mixed with the kernel's, or were built for another kernel.
    VENDOR_STACK_KERNEL_MISMATCH = "vendor-stack-kernel-mismatch", Broken;
    /// RDMA devices are exclusive to network namespaces, and this one has none.
    NETNS_MODE = "netns-mode", Broken;
    /// `ib_uverbs` (an error) or `rdma_ucm` (a note, but an error with `-R`) is not loaded.
    ACCESS_MODULES_MISSING = "access-modules-missing", Broken;
    /// The kernel has the device, but `/dev/infiniband` has no node for it.
    UVERBS_NODE_MISSING = "uverbs-node-missing", Broken;
    /// This process may not open the device's node.
    UVERBS_PERMISSION = "uverbs-permission", Broken;
    /// libibverbs does not load.
    LIBIBVERBS_MISSING = "libibverbs-missing", Broken;
    /// libibverbs has no provider for the device.
    PROVIDER_MISSING = "provider-missing", Broken;
    /// The provider is installed, but does not fit the driver or the library.
    PROVIDER_ABI_MISMATCH = "provider-abi-mismatch", Broken;
    /// libibverbs cannot open the device, and the evidence fits several causes.
    DEVICE_OPEN_FAILED = "device-open-failed", Broken;
    /// A virtual function has no GUID, or the subnet manager ignores it.
    VF_NOT_PROVISIONED = "vf-not-provisioned", Broken;
    /// The port has no link, or lost it during the run.
    PORT_DOWN = "port-down", Broken;
    /// The InfiniBand port has a link, but no subnet manager has configured it.
    NO_SUBNET_MANAGER = "no-subnet-manager", Broken;
    /// RoCE is switched off on the port, or the adapter is in switchdev mode and leaves it to its virtual
    /// functions.
    ROCE_DISABLED = "roce-disabled", Broken;
    /// The RoCE port's interface has no routable address, so it has link-local GIDs at best.
    NO_IP_ADDRESS = "no-ip-address", Broken;
    /// The RoCE port's interface is in another network namespace, so the port has no GID of this one.
    CONTAINER_NO_ROCE_NETDEV = "container-no-roce-netdev", Broken;
    /// An address is reached through no RDMA port, or a port lacks the IP address that librdmacm needs.
    CM_ADDRESS_NOT_RDMA = "cm-address-not-rdma", Broken;
    /// Interfaces share a subnet, and a peer that asks by ARP learns the wrong one's MAC address, or none.
    SAME_SUBNET_ARP = "same-subnet-arp", Broken;
    /// The locked-memory limit of this process is too small.
    MEMLOCK_LIMIT = "memlock-limit", Broken;
    /// Registering memory or creating a queue failed, although the locked-memory limit allows it.
    REGISTRATION_RESOURCES = "registration-resources", Broken;
    /// The adapter has failed, vanished or logged errors of its firmware or its PCIe links.
    ADAPTER_FAULT = "adapter-fault", Broken;
    /// A PCIe link carries less than the port. It is a note if the hardware can do no better.
    PCIE_LINK_LIMITED = "pcie-link-limited", Broken;
    /// The interface's MTU keeps RoCE packets smaller than the adapter allows.
    MTU_SMALL = "mtu-small", Broken;
    /// The link's error counters grew during the run, or are saturated.
    LINK_FLAP_ERRORS = "link-flap-errors", Broken;
    /// The port is slower than its peer, its model's other ports or its bond, or has one InfiniBand lane.
    LINK_RATE_LOW = "link-rate-low", Broken;
    /// Like ports of one host differ in PFC, lossless class, MTU or firmware.
    RAILS_DIFFER = "rails-differ", Broken;
    /// The host has less than `doctor --expect` asks for.
    BELOW_EXPECTATION = "below-expectation", Broken;
    /// Something that `doctor --expect` asks for could not be read.
    EXPECTATION_UNVERIFIED = "expectation-unverified", Untested;
    /// A member of the bond under the port has no link, is left out by LACP, or lost its link in the test.
    BOND_DEGRADED = "bond-degraded", Broken;
    /// A bond balances traffic over several RDMA devices, so packets can reach the wrong one.
    BOND_NOT_OFFLOADED = "bond-not-offloaded", Broken;
    /// The interface has neither PFC nor ECN on any priority, as far as they can be read.
    FLOW_CONTROL_OFF = "flow-control-off", Broken;
    /// Several ports share a PCIe link that cannot carry them all, or one port is split over several links.
    PCIE_SHARED_OR_SPLIT = "pcie-shared-or-split", Broken;
    /// The adapter may not relax the order of its PCIe writes.
    RELAXED_ORDERING_OFF = "relaxed-ordering-off", Broken;
    /// The process may not run on the adapter's NUMA node.
    NUMA_REMOTE = "numa-remote", Broken;
    /// CPUs have a governor other than `performance`.
    CPU_POWER_STATE = "cpu-power-state", Broken;
    /// The kernel keeps time by a source that is too slow or too coarse for timing round trips.
    SLOW_CLOCK = "slow-clock", Broken;
    /// The GPU's driver is missing, does not start, or shows no GPU.
    GPU_DRIVER_UNUSABLE = "gpu-driver-unusable", Untested;
    /// No way of registering GPU memory works. `doctor` notes a missing or outdated peer-memory module.
    GPU_MEMORY_UNREGISTRABLE = "gpu-memory-unregistrable", Broken;
    /// Only small buffers of GPU memory register, since the GPU's PCIe window (BAR1) is small or full.
    GPU_BAR_SMALL = "gpu-bar-small", Broken;
    /// PCIe ACS or the IOMMU slows or stops traffic between a GPU and an adapter.
    ACS_IOMMU = "acs-iommu", Broken;
    /// A GPU shares no PCIe switch with the adapter in use, or with any that is active.
    GPU_NIC_DISTANCE = "gpu-nic-distance", Broken;
}
