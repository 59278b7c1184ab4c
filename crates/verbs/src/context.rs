//! Finding and opening devices.

use crate::provider::{Provider, either};
use crate::system::CqKind;
use crate::{
    Access, AsyncEvent, Backing, CompletionChannel, CompletionQueue, DeviceAttr, GidEntry, MemoryRegion,
    PkeyEntry, PortAttr, QpConfig, QueuePair, Result, SharedReceiveQueue, SoftConfig, SoftEndpoint, soft,
    system,
};
use std::sync::Arc;

/// A device of the system provider, not yet opened.
pub struct Device(system::Device);

impl Device {
    /// The devices that libibverbs can drive.
    ///
    /// # Errors
    /// [`Error::Load`](crate::Error::Load) without the library; `ENOSYS` if the kernel has no RDMA support.
    pub fn list() -> Result<Vec<Self>> {
        Ok(system::Device::list()?.into_iter().map(Self).collect())
    }

    /// The kernel's name for it, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// Opens the device.
    pub fn open(&self) -> Result<Context> {
        Ok(Context(Provider::System(Arc::new(self.0.open()?))))
    }
}

/// An open device. It closes once it and everything made from it have been dropped.
pub struct Context(pub(crate) Provider<Arc<system::Context>, Arc<soft::Device>>);

impl Context {
    /// Opens the built-in device on one local address. It has one port, whose only GID is that address.
    ///
    /// Opening the same address and UDP port again in one process gives the same device.
    pub fn open_soft(config: &SoftConfig) -> Result<Self> {
        Ok(Self(Provider::Soft(soft::Device::open(config)?)))
    }

    /// The device's name; `soft` for the built-in one.
    pub fn name(&self) -> &str {
        either!(&self.0, device => device.name())
    }

    /// The device's identity and limits.
    pub fn attr(&self) -> &DeviceAttr {
        either!(&self.0, device => device.attr())
    }

    /// What the device offers over SRD, or `None` if it is not an EFA device.
    pub fn query_srd(&self) -> Result<Option<crate::SrdAttr>> {
        match &self.0 {
            Provider::System(context) => context.query_srd(),
            Provider::Soft(_) => Ok(None),
        }
    }

    /// The state of `port`, counting from 1.
    pub fn query_port(&self, port: u8) -> Result<PortAttr> {
        either!(&self.0, device => device.query_port(port))
    }

    /// The GIDs of `port`, without the table's holes.
    pub fn gid_table(&self, port: u8) -> Result<Vec<GidEntry>> {
        either!(&self.0, device => device.gid_table(port))
    }

    /// The partitions that `port` belongs to.
    pub fn pkey_table(&self, port: u8) -> Result<Vec<PkeyEntry>> {
        either!(&self.0, device => device.pkey_table(port))
    }

    /// The next asynchronous event, already acknowledged. Never blocks.
    pub fn poll_event(&self) -> Result<Option<AsyncEvent>> {
        either!(&self.0, device => device.poll_event())
    }

    /// A descriptor that is readable while [`poll_event`](Self::poll_event) has an event. Soft has none.
    #[cfg(feature = "internal-channel")]
    #[doc(hidden)]
    pub fn event_descriptor(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
        match &self.0 {
            Provider::System(context) => context.async_fd(),
            Provider::Soft(_) => None,
        }
    }

    /// Makes a protection domain.
    pub fn alloc_pd(&self) -> Result<ProtectionDomain> {
        Ok(ProtectionDomain(Arc::new(match &self.0 {
            Provider::System(context) => Provider::System(Arc::new(system::Pd::new(context)?)),
            Provider::Soft(device) => Provider::Soft(soft::Pd::new(device)),
        })))
    }

    /// Makes a channel on which completion queues can wake a sleeper.
    pub fn create_completion_channel(&self) -> Result<CompletionChannel> {
        CompletionChannel::new(self)
    }

    /// Makes a completion queue with room for at least `entries`.
    ///
    /// Size it for the full depth of every work queue that uses it: when a queue pair fails, all
    /// its requests complete, signalled or not.
    pub fn create_cq(&self, entries: u32, channel: Option<&CompletionChannel>) -> Result<CompletionQueue> {
        CompletionQueue::new(self, entries, channel, CqKind::Plain)
    }

    /// As [`create_cq`](Self::create_cq). Where the provider can, it takes no lock to poll this queue, or to
    /// post to the queue pairs that send on it with the `ibv_wr_*` calls.
    ///
    /// # Safety
    /// The queue and all its queue pairs are used and dropped by one thread at a time. They are RC.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    #[allow(unsafe_code)]
    pub unsafe fn create_single_threaded_cq(
        &self,
        entries: u32,
        channel: Option<&CompletionChannel>,
    ) -> Result<CompletionQueue> {
        CompletionQueue::new(self, entries, channel, CqKind::SingleThreaded)
    }

    /// As [`create_cq`](Self::create_cq), for [`CompletionQueue::poll_timestamped`]. A device without a
    /// clock refuses with [`Error::Unsupported`](crate::Error::Unsupported).
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    pub fn create_timestamped_cq(
        &self,
        entries: u32,
        channel: Option<&CompletionChannel>,
    ) -> Result<CompletionQueue> {
        CompletionQueue::new(self, entries, channel, CqKind::Timestamped)
    }

    /// If this is the soft device, what another soft device needs for its [`Path`](crate::Path).
    pub fn soft_endpoint(&self) -> Option<SoftEndpoint> {
        self.soft().map(soft::Device::endpoint)
    }

    /// If this is the soft device, its counters by name. Other devices keep theirs in sysfs.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    pub fn soft_counters(&self) -> Option<Vec<(&'static str, u64)>> {
        self.soft().map(soft::Device::counters)
    }

    fn soft(&self) -> Option<&soft::Device> {
        match &self.0 {
            Provider::System(_) => None,
            Provider::Soft(device) => Some(device),
        }
    }
}

impl Clone for Context {
    fn clone(&self) -> Self {
        Self(match &self.0 {
            Provider::System(context) => Provider::System(Arc::clone(context)),
            Provider::Soft(device) => Provider::Soft(Arc::clone(device)),
        })
    }
}

/// A group of queue pairs and the memory that they, and their peers, may reach.
#[derive(Clone)]
pub struct ProtectionDomain(pub(crate) Arc<Provider<Arc<system::Pd>, soft::Pd>>);

impl ProtectionDomain {
    /// Allocates `len` zeroed bytes, starting on a page boundary, and registers them.
    ///
    /// The pages are placed by the calling thread's NUMA policy. On an adapter they count against the
    /// locked-memory limit, beyond which this fails with `ENOMEM`.
    pub fn register(&self, len: usize, access: Access) -> Result<MemoryRegion> {
        MemoryRegion::new(self, len, access, Backing::Pinned)
    }

    /// As [`register`](Self::register), with another kind of memory. A device that lacks it refuses,
    /// usually with [`Error::Unsupported`](crate::Error::Unsupported).
    pub fn register_backed(&self, len: usize, access: Access, backing: Backing) -> Result<MemoryRegion> {
        MemoryRegion::new(self, len, access, backing)
    }

    /// Makes a receive queue of at least `depth` for several of this domain's queue pairs.
    pub fn create_srq(&self, depth: u32) -> Result<SharedReceiveQueue> {
        SharedReceiveQueue::new(self, depth)
    }

    /// Makes a queue pair, ready to have receives posted.
    pub fn create_qp(&self, config: &QpConfig<'_>) -> Result<QueuePair> {
        QueuePair::new(self, config)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
