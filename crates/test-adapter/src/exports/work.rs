//! The C entry points that post work requests: as lists, and through the `ibv_wr_*` calls.

use super::{code, list};
use crate::abi::*;
use crate::nic::{Destination, Handle, Nic, Payload, Request};
use crate::rule::{Rule, Verb};
use nix::errno::Errno;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::time::Instant;

/// # Safety
/// `first` points to `count` entries.
unsafe fn entries<'a>(first: *const ibv_sge, count: c_int) -> Verb<&'a [ibv_sge]> {
    let count = count
        .try_into()
        .map_err(|_| Rule::Capacity.refuse(Errno::EINVAL, format_args!("num_sge is {count}")))?;
    // SAFETY: the caller vouches for the entries.
    Ok(unsafe { list(first, count) })
}

/// # Safety
/// Each part is readable.
unsafe fn copy_inline(
    nic: &mut Nic,
    qp: Handle,
    parts: impl Iterator<Item = (*const u8, usize)>,
) -> Verb<Payload> {
    let mut bytes = Vec::new();
    for (start, len) in parts {
        nic.check_inline(qp, len.saturating_add(bytes.len()))?;
        // SAFETY: the caller vouches for the part.
        bytes.extend_from_slice(unsafe { list(start, len) });
    }
    Ok(Payload::Inline(bytes))
}

/// # Safety
/// The request's scatter list is readable, and so is its data if it is inline.
unsafe fn read_request(nic: &mut Nic, qp: Handle, wr: &ibv_send_wr) -> Verb<Request> {
    // SAFETY: the caller vouches for the scatter list and the data.
    let payload = unsafe {
        let entries = entries(wr.sg_list, wr.num_sge)?;
        let part =
            |entry: &ibv_sge| (ptr::with_exposed_provenance(entry.addr as usize), entry.length as usize);
        match wr.send_flags & IBV_SEND_INLINE {
            0 => Payload::gather(entries),
            _ => copy_inline(nic, qp, entries.iter().map(part)),
        }
    }?;
    let [a, b, c, d, ..] = wr.wr__atomic__compare_add.to_ne_bytes();
    let atomic = wr.opcode >= IBV_WR_ATOMIC_CMP_AND_SWP;
    Ok(Request {
        id: wr.wr_id,
        opcode: wr.opcode,
        flags: wr.send_flags,
        immediate: wr.imm_data,
        address: wr.wr__atomic__remote_addr,
        key: if atomic { wr.wr__atomic__rkey } else { u32::from_ne_bytes([a, b, c, d]) },
        compare_add: wr.wr__atomic__compare_add,
        swap: wr.wr__atomic__swap,
        payload,
        destination: None,
    })
}

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    code(|nic| {
        let (qp, now, mut next, mut outcome) = (qp.into(), Instant::now(), first, Ok(()));
        // SAFETY: the list and what it points to are readable, and `bad` is writable.
        unsafe {
            while let Some(wr) = next.as_ref() {
                outcome = read_request(nic, qp, wr).and_then(|request| nic.post_send(qp, &request, now));
                if outcome.is_err() {
                    bad.write(next);
                    break;
                }
                next = wr.next;
            }
        }
        // The requests before a refused one stay posted.
        outcome.and(nic.ring_doorbell(qp, now))
    })
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    code(|nic| {
        let mut next = first;
        // SAFETY: the list and what it points to are readable, and `bad` is writable.
        unsafe {
            while let Some(wr) = next.as_ref() {
                let posted =
                    entries(wr.sg_list, wr.num_sge).and_then(|list| nic.post_recv(qp.into(), wr.wr_id, list));
                posted.inspect_err(|_| bad.write(next))?;
                next = wr.next;
            }
        }
        Ok(())
    })
}

/// Declares the calls that each begin a request, whose arguments are named after its members.
macro_rules! operations {
    ($($name:ident($($member:ident: $type:ty),*) = $opcode:ident;)*) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($member: $type),*) {
            // SAFETY: the caller has just read this function from the struct.
            let (id, flags) = unsafe { ((*qp).wr_id, (*qp).wr_flags) };
            let request = Request { id, flags, opcode: $opcode, $($member,)* ..Default::default() };
            code(|nic| nic.add_to_batch(qp.into(), request));
        }
    )*};
}

operations! {
    send() = IBV_WR_SEND;
    send_imm(immediate: u32) = IBV_WR_SEND_WITH_IMM;
    write(key: u32, address: u64) = IBV_WR_RDMA_WRITE;
    write_imm(key: u32, address: u64, immediate: u32) = IBV_WR_RDMA_WRITE_WITH_IMM;
    read(key: u32, address: u64) = IBV_WR_RDMA_READ;
    fetch_add(key: u32, address: u64, compare_add: u64) = IBV_WR_ATOMIC_FETCH_AND_ADD;
    compare_swap(key: u32, address: u64, compare_add: u64, swap: u64) = IBV_WR_ATOMIC_CMP_AND_SWP;
}

unsafe extern "C" fn set_inline(qp: *mut ibv_qp_ex, addr: *mut c_void, length: usize) {
    // SAFETY: the one buffer is readable.
    unsafe { set_inline_list(qp, 1, &ibv_data_buf { addr, length }) }
}

unsafe extern "C" fn set_inline_list(qp: *mut ibv_qp_ex, count: usize, first: *const ibv_data_buf) {
    code(|nic| {
        let part = |buffer: &ibv_data_buf| (buffer.addr.cast_const().cast(), buffer.length);
        // SAFETY: the list and its buffers are readable.
        let payload = unsafe { copy_inline(nic, qp.into(), list(first, count).iter().map(part)) };
        nic.set_batch_payload(qp.into(), payload)
    });
}

extern "C" fn set_entry(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
    code(|nic| nic.set_batch_payload(qp.into(), Payload::gather(&[ibv_sge { addr, length, lkey }])));
}

unsafe extern "C" fn set_entries(qp: *mut ibv_qp_ex, count: usize, first: *const ibv_sge) {
    // SAFETY: the list is readable.
    code(|nic| nic.set_batch_payload(qp.into(), Payload::gather(unsafe { list(first, count) })));
}

extern "C" fn set_destination(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, number: u32, qkey: u32) {
    code(|nic| nic.set_batch_destination(qp.into(), Destination { ah: ah.into(), qp: number, qkey }));
}

extern "C" fn start(qp: *mut ibv_qp_ex) {
    code(|nic| nic.start_batch(qp.into()));
}

extern "C" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    code(|nic| nic.complete_batch(qp.into()))
}

extern "C" fn abort(qp: *mut ibv_qp_ex) {
    code(|nic| nic.take_batch(qp.into()).map(drop));
}

/// The functions of an SRD queue pair.
pub(super) fn srd_builders() -> ibv_qp_ex {
    ibv_qp_ex {
        wr_set_ud_addr: Some(set_destination),
        wr_atomic_fetch_add: None,
        wr_atomic_cmp_swp: None,
        ..builders()
    }
}

/// The functions of an extended queue pair.
pub(super) fn builders() -> ibv_qp_ex {
    ibv_qp_ex {
        wr_send: Some(send),
        wr_send_imm: Some(send_imm),
        wr_rdma_write: Some(write),
        wr_rdma_write_imm: Some(write_imm),
        wr_rdma_read: Some(read),
        wr_atomic_fetch_add: Some(fetch_add),
        wr_atomic_cmp_swp: Some(compare_swap),
        wr_set_inline_data: Some(set_inline),
        wr_set_inline_data_list: Some(set_inline_list),
        wr_set_sge: Some(set_entry),
        wr_set_sge_list: Some(set_entries),
        wr_start: Some(start),
        wr_complete: Some(complete),
        wr_abort: Some(abort),
        ..Default::default()
    }
}
