//! One safe RDMA verbs API over two providers.
//!
//! - **system** drives real adapters through `libibverbs.so.1`, which is loaded on first use. Start from
//!   [`Device::list`].
//! - **soft** is a built-in device that speaks RoCEv2 from an ordinary UDP socket, with no root and no kernel
//!   module. Start from [`Context::open_soft`].
//!
//! Reliable connections are the same on both. UC, UD, SRD, shared receive queues, librdmacm and on-demand
//! paging are the system provider's alone; soft refuses them with [`Error::Unsupported`].
//!
//! # Memory
//!
//! A device may touch registered memory at any time, so a [`MemoryRegion`] never lends out a Rust
//! reference: bytes are copied in and out. A [`QueuePair`] shares ownership of every region that
//! its requests have named, and lets go only once it has been destroyed. If the device refuses to
//! destroy or deregister something, the memory leaks rather than being freed under it.
//!
//! So dropping a region does not revoke its key, or unlock its pages, while such a queue pair lives.
//! Register long-lived regions and reuse them.
//!
//! # Stability
//!
//! Later releases keep what this documentation shows. That excludes the wording of errors, the numbers
//! that casting an enum gives unless it states them, and the hidden items of the `internal-channel` and
//! `internal-unstable` features, which are for rdmakit's own packages.
//!
//! # Example
//!
//! An RDMA write through a queue pair that is connected to itself:
//!
//! ```
//! use rdmakit_verbs::*;
//! use std::time::{Duration, Instant};
//!
//! let context = Context::open_soft(&SoftConfig::new("127.0.0.1:0".parse()?))?;
//! let pd = context.alloc_pd()?;
//! let mut cq = context.create_cq(16, None)?;
//! let mut config = QpConfig::new(&cq, &cq);
//! config.remote_access = Access::REMOTE_WRITE;
//! let mut qp = pd.create_qp(&config)?;
//!
//! let entry = &context.gid_table(1)?[0];
//! let mut path = Path::global(GlobalRoute::new(entry.index, entry.gid));
//! path.soft_peer = context.soft_endpoint();
//! qp.connect(&Connection::new(path, Mtu::B1024, qp.number(), Psn::new(7), Psn::new(7)))?;
//!
//! let mut region = pd.register(16, Access::REMOTE_WRITE)?;
//! region.write_at(0, b"hello")?;
//! let target = region.remote_address().offset(8);
//! qp.post_send(&SendRequest::write(region.slice(0..5)?, target).signalled(1))?;
//!
//! let mut done = [Completion::default()];
//! let deadline = Instant::now() + Duration::from_secs(5);
//! while cq.poll(&mut done)? == 0 {
//!     assert!(Instant::now() < deadline);
//! }
//! assert!(done[0].status().is_success());
//! let mut text = [0; 5];
//! region.read_at(8, &mut text)?;
//! assert_eq!(&text, b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![deny(missing_docs)]
#![cfg_attr(
    not(feature = "internal-unstable"),
    allow(dead_code, reason = "the providers are the same with and without the feature")
)]

mod attr;
#[cfg(feature = "internal-unstable")]
#[doc(hidden)]
pub use connection::udp_source_port;
#[cfg(feature = "internal-channel")]
mod buffer;
mod cm;
mod completion;
mod connection;
mod context;
mod cq;
mod debug;
mod error;
#[cfg(feature = "internal-unstable")]
mod foreign;
mod ids;
mod memory;
#[cfg(feature = "internal-channel")]
mod message_qp;
mod pages;
mod provider;
mod qp;
#[cfg(feature = "internal-channel")]
#[doc(hidden)]
pub mod ranking;
mod request;
mod retained_regions;
mod soft;
mod srq;
mod system;

pub use attr::{
    AsyncEvent, DeviceAttr, GidEntry, GidType, LinkLayer, PkeyEntry, PortAttr, PortState, SrdAttr, Transport,
};
pub use cm::{CmConnection, CmListener};
pub use completion::{Completion, CompletionKind, Status};
pub use connection::{Connection, GlobalRoute, Path, SoftEndpoint};
pub use context::{Context, Device, ProtectionDomain};
pub use cq::{CompletionChannel, CompletionQueue, Notify};
pub use error::{Error, Result};
pub use ids::{Gid, Lid, Mtu, Psn, QpNumber, RemoteKey};
pub use memory::{Access, Backing, MemoryRegion, RemoteAddress, Slice};
pub use qp::{QpCapacity, QpConfig, QpType, QueuePair};
pub use request::{SendList, SendRequest};
pub use soft::{ROCE_V2_PORT, SoftConfig};
pub use srq::SharedReceiveQueue;

#[cfg(feature = "internal-channel")]
#[doc(hidden)]
pub use {
    buffer::Buffer,
    message_qp::{Message, MessageQpConfig, MessageQueuePair},
};
#[cfg(feature = "internal-unstable")]
#[doc(hidden)]
pub use {foreign::ForeignMapping, soft::internal_unstable_engine};

/// Checks at compile time that the public types keep these traits, which a private field could take away.
const _: () = {
    const fn shareable<T: Send + Sync + Unpin + std::fmt::Debug>() {}
    shareable::<(Device, Context, ProtectionDomain, MemoryRegion, Slice<'_>, Error)>();
    shareable::<(CompletionChannel, CompletionQueue, Completion, CmListener, CmConnection)>();
    shareable::<(QpConfig<'_>, QueuePair, SharedReceiveQueue, SendRequest<'_>, SendList)>();
};
