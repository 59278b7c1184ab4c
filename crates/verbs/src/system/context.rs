//! An open device: its limits, its extended verbs and its asynchronous events.

use super::abi::{self, ibv_async_event, ibv_context, ibv_device, ibv_device_attr};
use super::library::Library;
use super::{Raw, check, set_nonblocking, text};
use crate::{AsyncEvent, DeviceAttr, Error, QpNumber, Result, Transport};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

pub(crate) struct Context {
    handle: Handle,
    name: String,
    attr: DeviceAttr,
    /// The device's directory in sysfs, for GID attributes that old libraries cannot report.
    pub(super) sysfs: PathBuf,
}

struct Handle {
    raw: Raw<ibv_context>,
    library: &'static Library,
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: every object made from the context held an `Arc` of it, so none is in use.
        unsafe { (self.library.ibv_close_device)(self.raw.get()) };
    }
}

impl Context {
    /// # Safety
    /// `device` comes from a list that has not been freed.
    pub(super) unsafe fn open(library: &'static Library, device: *mut ibv_device) -> Result<Self> {
        // SAFETY: the caller vouches for the device, which the library does not change once listed.
        // The attributes are plain integers, valid when zeroed.
        unsafe {
            let handle =
                Handle { raw: Raw::new("ibv_open_device", (library.ibv_open_device)(device))?, library };
            let mut attr = MaybeUninit::<ibv_device_attr>::zeroed().assume_init();
            check("ibv_query_device", (library.ibv_query_device)(handle.raw.get(), &mut attr))?;
            let context = Self {
                handle,
                name: text(&(*device).name),
                attr: device_attr(&attr, (*device).transport_type),
                sysfs: text(&(*device).ibdev_path).into(),
            };
            context.async_fd().map_or(Ok(()), set_nonblocking)?;
            Ok(context)
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn attr(&self) -> &DeviceAttr {
        &self.attr
    }

    pub(super) fn library(&self) -> &'static Library {
        self.handle.library
    }

    pub(super) fn raw(&self) -> *mut ibv_context {
        self.handle.raw.get()
    }

    /// The extended verb that lies `distance` bytes before the context, if the provider has it.
    ///
    /// # Safety
    /// `F` is the function pointer type of the `verbs_context` member at that distance.
    pub(super) unsafe fn extended<F: Copy>(&self, distance: usize) -> Option<F> {
        // SAFETY: the marker says that a `verbs_context` precedes the context, and its `sz` how far it
        // reaches. Only the one member is read, since an older library allocates a shorter struct.
        unsafe {
            if (*self.raw()).abi_compat != abi::EXTENDED {
                return None;
            }
            let size = self.raw().byte_sub(abi::before_context::SZ).cast::<usize>().read();
            if size < size_of::<ibv_context>() + distance {
                return None;
            }
            self.raw().byte_sub(distance).cast::<Option<F>>().read()
        }
    }

    pub(crate) fn async_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the descriptor stays open for as long as the context.
        unsafe { Some((*self.raw()).async_fd).filter(|&fd| fd >= 0).map(|fd| BorrowedFd::borrow_raw(fd)) }
    }

    pub(crate) fn poll_event(&self) -> Result<Option<AsyncEvent>> {
        let Some(fd) = self.async_fd() else { return Ok(None) };
        if poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], PollTimeout::ZERO).unwrap_or(0) == 0 {
            return Ok(None);
        }
        let mut raw = MaybeUninit::<ibv_async_event>::zeroed();
        // SAFETY: on success the call fills the event. The object that it names cannot be destroyed
        // until the event is acknowledged, which is done last.
        unsafe {
            match check(
                "ibv_get_async_event",
                (self.library().ibv_get_async_event)(self.raw(), raw.as_mut_ptr()),
            ) {
                Err(Error::Verb { cause, .. }) if cause.kind() == std::io::ErrorKind::WouldBlock => {
                    return Ok(None);
                }
                other => other?,
            }
            let event = async_event(raw.assume_init_ref());
            (self.library().ibv_ack_async_event)(raw.as_mut_ptr());
            Ok(Some(event))
        }
    }
}

fn device_attr(attr: &ibv_device_attr, transport: i32) -> DeviceAttr {
    let count = |value: i32| u32::try_from(value).unwrap_or(0);
    let depth = |value: i32| value.clamp(0, u8::MAX.into()) as u8;
    DeviceAttr {
        transport: match transport {
            abi::IBV_TRANSPORT_IB => Transport::Infiniband,
            abi::IBV_TRANSPORT_IWARP => Transport::Iwarp,
            _ => Transport::Other,
        },
        firmware: text(&attr.fw_ver),
        node_guid: u64::from_be(attr.node_guid),
        vendor_id: attr.vendor_id,
        vendor_part_id: attr.vendor_part_id,
        ports: attr.phys_port_cnt,
        max_qps: count(attr.max_qp),
        max_queue_depth: count(attr.max_qp_wr),
        max_cq_entries: count(attr.max_cqe),
        max_initiator_depth: depth(attr.max_qp_init_rd_atom),
        max_responder_resources: depth(attr.max_qp_rd_atom),
        atomics: attr.atomic_cap != abi::IBV_ATOMIC_NONE,
    }
}

/// # Safety
/// `event` was filled by libibverbs and has not been acknowledged.
unsafe fn async_event(event: &ibv_async_event) -> AsyncEvent {
    // SAFETY: the event's type says which member of the union is set, and each arm reads only that one.
    let port = || unsafe { event.element.port_num as u8 };
    // SAFETY: as above.
    let qp = || QpNumber::new(unsafe { (*event.element.qp).qp_num });
    match event.event_type {
        abi::IBV_EVENT_CQ_ERR => AsyncEvent::CqError,
        abi::IBV_EVENT_QP_FATAL => AsyncEvent::QpFatal(qp()),
        abi::IBV_EVENT_QP_REQ_ERR => AsyncEvent::QpRequestError(qp()),
        abi::IBV_EVENT_QP_ACCESS_ERR => AsyncEvent::QpAccessError(qp()),
        abi::IBV_EVENT_DEVICE_FATAL => AsyncEvent::DeviceFatal,
        abi::IBV_EVENT_PORT_ACTIVE => AsyncEvent::PortActive(port()),
        abi::IBV_EVENT_PORT_ERR => AsyncEvent::PortDown(port()),
        abi::IBV_EVENT_LID_CHANGE => AsyncEvent::LidChanged(port()),
        abi::IBV_EVENT_PKEY_CHANGE => AsyncEvent::PkeyChanged(port()),
        abi::IBV_EVENT_GID_CHANGE => AsyncEvent::GidChanged(port()),
        other => AsyncEvent::Other(other),
    }
}
