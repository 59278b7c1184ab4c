//! The soft device's protection domains, regions, completion queues and queue pairs, as verbs handles.

#![allow(unsafe_code)]

use super::Device;
use super::device::check_port;
use super::driver::event_fd;
use super::engine::{Domain, QpIdentity};
use super::socket::Socket;
use crate::error::require;
use crate::provider::OTHER_CONTEXT;
use crate::request::{Sge, Work};
use crate::{
    Access, Completion, Connection, Error, Notify, QpCapacity, QpConfig, QpNumber, RemoteKey, Result,
};
use nix::sys::eventfd::EventFd;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

const MAX_INLINE: u32 = 1024;

fn exhausted(verb: &'static str) -> Error {
    Error::errno(verb, libc::ENOMEM)
}

pub(crate) struct Pd {
    device: Arc<Device>,
    domain: Domain,
}

impl Pd {
    pub(crate) fn new(device: &Arc<Device>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { device: Arc::clone(device), domain: Domain(NEXT.fetch_add(1, Ordering::Relaxed)) }
    }
}

pub(crate) struct Mr {
    device: Arc<Device>,
    key: u32,
}

impl Mr {
    /// # Safety
    /// Until [`Mr::deregister`], the memory stays mapped, and bytes that a request or a peer can reach
    /// are touched only under [`Mr::pause_device`].
    pub(crate) unsafe fn new(pd: &Pd, start: NonNull<u8>, len: usize, access: Access) -> Result<Self> {
        // SAFETY: the engine runs only under the lock that `pause_device` takes.
        let key =
            unsafe { pd.device.driver.lock().engine.shared.regions.insert(pd.domain, start, len, access) };
        Ok(Self { device: Arc::clone(&pd.device), key: key.ok_or_else(|| exhausted("registering memory"))? })
    }

    pub(crate) fn local_key(&self) -> u32 {
        self.key
    }

    pub(crate) fn remote_key(&self) -> RemoteKey {
        RemoteKey(self.key)
    }

    pub(crate) fn pause_device(&self) -> impl Sized {
        self.device.driver.lock()
    }

    pub(crate) fn deregister(&self) -> bool {
        self.device.driver.lock().engine.shared.regions.remove(self.key);
        true
    }
}

pub(crate) struct Channel(Arc<EventFd>);

impl Channel {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(Arc::new(event_fd().map_err(|error| Error::os("eventfd", error))?)))
    }

    pub(crate) fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub(crate) fn take_events(&self) -> Result<bool> {
        Ok(self.0.read().is_ok())
    }
}

pub(crate) struct Cq {
    device: Arc<Device>,
    id: u32,
}

impl Cq {
    pub(crate) fn new(
        device: &Arc<Device>,
        entries: u32,
        channel: Option<&Arc<Channel>>,
    ) -> Result<Arc<Self>> {
        let mut state = device.driver.lock();
        let id = state
            .engine
            .shared
            .cqs
            .create(entries as usize)
            .ok_or_else(|| exhausted("creating a completion queue"))?;
        state.channels.extend(channel.map(|channel| (id, Arc::clone(&channel.0))));
        Ok(Arc::new(Self { device: Arc::clone(device), id }))
    }

    pub(crate) fn poll(&self, out: &mut [Completion]) -> Result<usize> {
        self.device.driver.poll_cq(self.id, out)
    }

    pub(crate) fn arm(&self, notify: Notify) -> Result<()> {
        self.device.driver.update(|state| state.engine.shared.cqs.arm(self.id, notify));
        Ok(())
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        let mut state = self.device.driver.lock();
        state.engine.shared.cqs.destroy(self.id);
        state.channels.remove(&self.id);
    }
}

pub(crate) struct Qp {
    device: Arc<Device>,
    number: QpNumber,
    capacity: QpCapacity,
    /// The socket of the flow label's UDP source port.
    sender: Option<Arc<Socket>>,
    _cqs: [Arc<Cq>; 2],
}

impl Qp {
    pub(crate) fn new(pd: &Pd, send_cq: &Arc<Cq>, recv_cq: &Arc<Cq>, config: &QpConfig<'_>) -> Result<Self> {
        let device = &pd.device;
        if !Arc::ptr_eq(device, &send_cq.device) || !Arc::ptr_eq(device, &recv_cq.device) {
            return Err(OTHER_CONTEXT);
        }
        check_port(config.port)?;
        require(config.pkey_index == 0, "the soft device has only the default partition")?;
        let capacity =
            QpCapacity { max_inline: config.capacity.max_inline.min(MAX_INLINE), ..config.capacity };
        let deepest = capacity.send_depth.max(capacity.recv_depth);
        require(deepest <= device.attr().max_queue_depth, "a deeper work queue than the device allows")?;
        let id = QpIdentity {
            number: QpNumber::new(0),
            domain: pd.domain,
            send_cq: send_cq.id,
            recv_cq: recv_cq.id,
            remote_access: config.remote_access,
        };
        let number = device
            .driver
            .lock()
            .engine
            .create_qp(id, capacity)
            .ok_or_else(|| exhausted("creating a queue pair"))?;
        Ok(Self {
            device: Arc::clone(device),
            number,
            capacity,
            sender: None,
            _cqs: [Arc::clone(send_cq), Arc::clone(recv_cq)],
        })
    }

    pub(crate) fn number(&self) -> QpNumber {
        self.number
    }

    pub(crate) fn capacity(&self) -> QpCapacity {
        self.capacity
    }

    pub(crate) fn connect(&mut self, connection: &Connection) -> Result<()> {
        let driver = &self.device.driver;
        driver.update(|state| {
            state.engine.connect(self.number, connection)?;
            self.sender = state.source_ports.open(&driver.socket, self.number, connection);
            state.engine.set_source_port(self.number, self.sender.as_ref().map(|sender| sender.local.port()));
            Ok(())
        })
    }

    #[cfg(feature = "internal-unstable")]
    pub(crate) fn source_port(&self) -> u16 {
        self.sender.as_deref().unwrap_or(&self.device.driver.socket).local.port()
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.device.driver.update(|state| state.engine.flush(self.number))
    }

    pub(crate) fn post_recv(&mut self, id: u64, buffer: Sge) -> Result<()> {
        self.device.driver.update(|state| state.engine.post_recv(self.number, id, buffer))
    }

    /// # Safety
    /// The requests passed `Work::check` for this queue pair. An inline one's bytes are readable, and
    /// written only under the device's lock.
    #[inline(never)]
    pub(crate) unsafe fn post(&mut self, list: &[Work]) -> Result<()> {
        let driver = &self.device.driver;
        driver.update(|state| {
            let outcome = list.iter().enumerate().try_for_each(|(posted, work)| {
                let inline = match work.local {
                    // SAFETY: the caller vouches for the bytes, and the lock is held.
                    Sge { address, len: len @ 1.., .. } if work.inline => unsafe {
                        std::slice::from_raw_parts(
                            ptr::with_exposed_provenance(address as usize),
                            len as usize,
                        )
                    },
                    _ => &[],
                };
                state.engine.post_send(self.number, work, inline).map_err(|error| match error {
                    Error::QueueFull { .. } => Error::QueueFull { posted },
                    other => other,
                })
            });
            driver.transmit(state);
            outcome
        })
    }

    pub(crate) fn destroy(&mut self) -> bool {
        let driver = &self.device.driver;
        driver.update(|state| {
            // The last acknowledgement may still be waiting to leave with a later packet.
            driver.transmit(state);
            state.engine.destroy_qp(self.number);
        });
        true
    }
}
