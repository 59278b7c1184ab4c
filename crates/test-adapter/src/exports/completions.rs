//! The C entry points for completion queues, classic and extended, and their channels.

use super::{Locked, await_event, call, code, object};
use crate::abi::*;
use crate::nic::{Entry, Handle, Nic};
use crate::rule::{Rule, Verb};
use nix::errno::Errno;
use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::time::Duration;

/// A real adapter has its own processor, but this one shares the program's. So after this many empty polls a
/// thread sleeps, until anything happens or `IDLE_SLEEP` has passed.
const POLLS_BEFORE_SLEEP: u32 = 32;
const IDLE_SLEEP: Duration = Duration::from_millis(1);

thread_local! {
    static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) };
}

fn poll_first(nic: &mut Locked, cq: Handle) -> Verb<Option<Entry>> {
    let entry = nic.poll(cq, true)?;
    let misses = if entry.is_some() { 0 } else { EMPTY_POLLS.get() + 1 };
    EMPTY_POLLS.set(misses % POLLS_BEFORE_SLEEP);
    if misses == POLLS_BEFORE_SLEEP && !nic.has_completions() {
        nic.wait(IDLE_SLEEP);
    }
    Ok(entry)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    object(|nic| nic.create_channel(context.into()))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    code(|nic| nic.destroy_channel(channel.into()))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: u32,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    comp_vector: u32,
) -> *mut ibv_cq {
    let attr = ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
    object(|nic| nic.create_cq(context.into(), &attr, ibv_cq_ex::default())).cast()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    code(|nic| Nic::destroy_cq(nic, cq.into()))
}

pub(super) unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    let count = call(|nic| {
        for count in 0..room {
            let next = if count == 0 { poll_first(nic, cq.into()) } else { nic.poll(cq.into(), false) };
            let Some(entry) = next? else { return Ok(count) };
            // SAFETY: `out` has room for `room` completions.
            unsafe { out.add(count as usize).write(entry.wc) };
        }
        Ok(room.max(0))
    });
    count.unwrap_or(-1)
}

pub(super) extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    code(|nic| nic.arm(cq.into(), solicited_only != 0))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    user: *mut *mut c_void,
) -> c_int {
    let Ok(event) = await_event(|nic| nic.next_cq_event(channel.into())) else { return -1 };
    // SAFETY: the caller passes two writable pointers.
    unsafe { (*cq, *user) = (event.0.pointer(), event.1.pointer()) };
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, events: u32) {
    code(|nic| nic.ack_cq_events(cq.into(), events));
}

/// A function that reads one value of the current completion.
macro_rules! reader {
    ($type:ty, $entry:pat => $value:expr) => {{
        extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
            let value = call(|nic| Ok(nic.current(cq.into())?.as_ref().map(|$entry| $value)));
            value.ok().flatten().unwrap_or_default()
        }
        Some(read as unsafe extern "C" fn(*mut ibv_cq_ex) -> $type)
    }};
}

/// As in mlx5, the readers of what was not asked for stay null.
pub(super) unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: `attr` is readable.
    let attr = unsafe { &*attr };
    let wanted = |flag: u64| attr.wc_flags & flag != 0;
    let raw = ibv_cq_ex {
        start_poll: Some(start_poll),
        next_poll: Some(next_poll),
        end_poll: Some(end_poll),
        read_opcode: reader!(u32, entry => entry.wc.opcode),
        read_vendor_err: reader!(u32, entry => entry.wc.vendor_err),
        read_wc_flags: reader!(u32, entry => entry.wc.wc_flags),
        read_byte_len: reader!(u32, entry => entry.wc.byte_len).filter(|_| wanted(IBV_WC_EX_WITH_BYTE_LEN)),
        read_imm_data: reader!(u32, entry => entry.wc.imm_data).filter(|_| wanted(IBV_WC_EX_WITH_IMM)),
        read_qp_num: reader!(u32, entry => entry.wc.qp_num).filter(|_| wanted(IBV_WC_EX_WITH_QP_NUM)),
        read_completion_ts: reader!(u64, entry => entry.timestamp)
            .filter(|_| wanted(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP)),
        // These four have a meaning only for datagrams.
        read_src_qp: reader!(u32, entry => entry.wc.src_qp),
        read_slid: reader!(u32, entry => entry.wc.slid.into()),
        read_sl: reader!(u8, entry => entry.wc.sl),
        read_dlid_path_bits: reader!(u8, entry => entry.wc.dlid_path_bits),
        ..Default::default()
    };
    object(|nic| {
        let modelled = !wanted(!(IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP));
        Rule::Unsupported.require_or(
            Errno::EOPNOTSUPP,
            modelled,
            format_args!("wc_flags {:#x}", attr.wc_flags),
        )?;
        nic.create_cq(context.into(), attr, raw)
    })
}

fn set_current(nic: &mut Nic, cq: *mut ibv_cq_ex, entry: Option<Entry>) -> Verb {
    let entry = entry.ok_or(Errno::ENOENT)?;
    let current = nic.current(cq.into())?;
    // SAFETY: the adapter has just found the queue to be alive, and only its poller reads these members.
    unsafe { ((*cq).status, (*cq).wr_id) = (entry.wc.status, entry.wc.wr_id) };
    *current = Some(entry);
    Ok(())
}

extern "C" fn start_poll(cq: *mut ibv_cq_ex, _attr: *mut c_void) -> c_int {
    code(|nic| poll_first(nic, cq.into()).and_then(|entry| set_current(nic, cq, entry)))
}

extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    code(|nic| nic.poll(cq.into(), false).and_then(|entry| set_current(nic, cq, entry)))
}

extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    code(|nic| nic.current(cq.into()).map(|current| *current = None));
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_wc_status_str(status: u32) -> *const c_char {
    let words: &CStr = match status {
        IBV_WC_SUCCESS => c"success",
        IBV_WC_LOC_LEN_ERR => c"local length error",
        IBV_WC_LOC_PROT_ERR => c"local protection error",
        IBV_WC_WR_FLUSH_ERR => c"request flushed",
        IBV_WC_REM_INV_REQ_ERR => c"remote invalid request",
        IBV_WC_REM_ACCESS_ERR => c"remote access error",
        IBV_WC_RETRY_EXC_ERR => c"transport retries exceeded",
        IBV_WC_RNR_RETRY_EXC_ERR => c"receiver-not-ready retries exceeded",
        _ => c"completion error",
    };
    words.as_ptr()
}
