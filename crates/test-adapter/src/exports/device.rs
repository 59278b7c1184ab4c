//! The C entry points that list, open and query devices, and read their asynchronous events.

use super::{await_event, call, code, completions, fill, memory, object, queue_pairs, status, work};
use crate::abi::*;
use crate::no_data;
use crate::profile::GidType;
use nix::errno::Errno;
use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::ptr;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    object(|nic| {
        let devices: Vec<_> = nic.devices().collect();
        // SAFETY: the list has room for the devices and a null after them, and `count` is null or writable.
        unsafe {
            let list =
                libc::calloc(devices.len() + 1, size_of::<*mut ibv_device>()).cast::<*mut ibv_device>();
            ptr::NonNull::new(list).ok_or(Errno::ENOMEM)?;
            list.copy_from_nonoverlapping(devices.as_ptr(), devices.len());
            if !count.is_null() {
                count.write(devices.len() as c_int);
            }
            Ok(list)
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    // SAFETY: the list came from `calloc`.
    unsafe { libc::free(list.cast()) }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    device.wrapping_byte_add(offset_of!(ibv_device, name)).cast()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> u64 {
    call(|nic| nic.guid(device.into())).unwrap_or(0)
}

/// Nothing is pinned, so a fork needs no preparation.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    let context = ibv_context {
        ops__poll_cq: Some(completions::poll_cq),
        ops__req_notify_cq: Some(completions::req_notify_cq),
        ops__post_send: Some(work::post_send),
        ops__post_recv: Some(work::post_recv),
        ..Default::default()
    };
    let extended = verbs_context {
        query_port: Some(query_port),
        query_device_ex: Some(query_device_ex),
        reg_dm_mr: Some(memory::reg_dm_mr),
        alloc_dm: Some(memory::alloc_dm),
        free_dm: Some(memory::free_dm),
        create_cq_ex: Some(completions::create_cq_ex),
        create_qp_ex: Some(queue_pairs::create_qp_ex),
        sz: size_of::<verbs_context>(),
        context: ibv_context { abi_compat: usize::MAX, ..context },
        ..Default::default()
    };
    object(|nic| {
        let mut context = context;
        if !nic.profile().moves_data {
            context.ops__post_send = Some(no_data::post_send);
            context.ops__poll_cq = Some(no_data::poll_cq);
            context.ops__req_notify_cq = Some(no_data::req_notify_cq);
        }
        let classic = verbs_context { context, ..Default::default() };
        let functions = if nic.profile().extended { extended } else { classic };
        nic.open(device.into(), functions)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    status(|nic| nic.close(context.into()))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_device(context: *mut ibv_context, out: *mut ibv_device_attr) -> c_int {
    // SAFETY: the classic attributes are the start of the extended ones, and `out` has room for them.
    unsafe { query_device_ex(context, ptr::null(), out.cast(), size_of::<ibv_device_attr>()) }
}

unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    _input: *const c_void,
    out: *mut ibv_device_attr_ex,
    room: usize,
) -> c_int {
    // SAFETY: the caller says how much room there is.
    code(|nic| nic.device_attr(context.into()).map(|attr| unsafe { fill(out, room, attr) }))
}

/// The old entry point, which knows nothing of the later members.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: every release's struct is at least this long.
    unsafe { query_port(context, port, out, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
    room: usize,
) -> c_int {
    // SAFETY: the caller says how much room there is.
    code(|nic| nic.port_attr(context.into(), port).map(|attr| unsafe { fill(out, room, attr) }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_port_speed(context: *mut ibv_context, port: u32, out: *mut u64) -> c_int {
    // SAFETY: the caller gives room for one number.
    code(|nic| nic.port_speed(context.into(), port).map(|speed| unsafe { out.write(speed) }))
}

/// The older queries give zeros for an empty slot.
fn gid_or_zeros(context: *mut ibv_context, port: u8, index: u32) -> Option<ibv_gid_entry> {
    match call(|nic| nic.gid_entry(context.into(), port.into(), index)) {
        Err(Errno::ENODATA) => Some(ibv_gid_entry::default()),
        entry => entry.ok(),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    out: *mut ibv_gid,
) -> c_int {
    let Some(entry) = gid_or_zeros(context, port, index) else { return -1 };
    // SAFETY: `out` is writable.
    unsafe { out.write_unaligned(entry.gid) };
    0
}

/// Private to rdma-core, whose `ibv_devinfo` uses it. Gives 1 for RoCE v2 and 0 for the others.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid_type(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    out: *mut u32,
) -> c_int {
    let Some(entry) = gid_or_zeros(context, port, index) else { return -1 };
    // SAFETY: `out` is writable.
    unsafe { out.write((entry.gid_type == GidType::RoceV2 as u32).into()) };
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    room: usize,
) -> c_int {
    code(|nic| {
        if flags != 0 || room < size_of::<ibv_gid_entry>() {
            return Err(Errno::EINVAL);
        }
        // SAFETY: the caller says how much room there is.
        nic.gid_entry(context.into(), port, index).map(|entry| unsafe { fill(out, room, entry) })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    out: *mut ibv_gid_entry,
    most: usize,
    flags: u32,
    room: usize,
) -> isize {
    let count = call(|nic| {
        let (slots, port) = (nic.profile().gid_slots, nic.port(context.into(), 1)?);
        let used: Vec<_> = (0..slots.into()).filter(|&index| port.gid(index).is_some()).collect();
        if flags != 0 || room < size_of::<ibv_gid_entry>() || used.len() > most {
            return Err(Errno::EINVAL);
        }
        for (place, &index) in used.iter().enumerate() {
            let entry = nic.gid_entry(context.into(), 1, index)?;
            // SAFETY: `out` has `most` entries of `room` bytes each.
            unsafe { fill(out.byte_add(place * room), room, entry) };
        }
        Ok(used.len() as isize)
    });
    count.unwrap_or_else(|errno| -(errno as isize))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    out: *mut u16,
) -> c_int {
    status(|nic| {
        let port = nic.port(context.into(), port.into())?;
        let pkey = index.try_into().ok().and_then(|index| port.pkey(index)).ok_or(Errno::EINVAL)?;
        // SAFETY: `out` is writable.
        unsafe { out.write(pkey.to_be()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_async_event(context: *mut ibv_context, out: *mut ibv_async_event) -> c_int {
    let Ok(event) = await_event(|nic| nic.next_async_event(context.into())) else { return -1 };
    // SAFETY: `out` is writable.
    unsafe { out.write(event) };
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: `ibv_get_async_event` filled the event.
    code(|nic| nic.ack_async_event(unsafe { &*event }));
}
