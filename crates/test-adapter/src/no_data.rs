//! The post and poll of the `no-data` profile, which move nothing and cost next to nothing, so that a
//! program's own speed shows. A request completes when the modelled link would have finished it.
//!
//! These functions take no lock and look nothing up: their state follows the struct that the program holds.
//! In return the program must use a completion queue and its queue pairs from one thread at a time.

#![allow(unsafe_code)]

use crate::abi::*;
use crate::rule::Rule;
use nix::errno::Errno;
use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

/// Times are in picoseconds, since a small message takes less than a nanosecond.
type Time = u64;
pub(crate) const NANOSECOND: Time = 1000;

/// When the process's link has carried all that was posted.
static LINK_FREE_AT: AtomicU64 = AtomicU64::new(0);

fn now() -> Time {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    EPOCH.elapsed().as_nanos() as Time * NANOSECOND
}

/// The costs of the modelled link. All zeros is a link that is infinitely fast.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Model {
    pub(crate) link_per_byte: f64,
    pub(crate) qp_per_byte: f64,
    pub(crate) latency: Time,
    pub(crate) doorbell: Time,
}

impl Model {
    /// The time that a byte takes at this rate.
    pub(crate) fn per_byte(gbps: f64) -> f64 {
        8.0 * NANOSECOND as f64 / gbps
    }

    /// Spins for the doorbell's time, and returns the moment after it.
    fn ring_doorbell(&self) -> Time {
        let mut time = now();
        let until = time + self.doorbell;
        while time < until {
            time = now();
        }
        time
    }

    /// When a request completes. Idle time is never saved up, so no stretch is faster than the link.
    fn book(&self, link: &AtomicU64, qp_free_at: &mut Time, posted: Time, bytes: u32) -> Time {
        let after =
            |free_at: Time, per_byte: f64| free_at.max(posted) + (f64::from(bytes) * per_byte) as Time;
        let take = |free_at| Some(after(free_at, self.link_per_byte));
        let (Ok(before) | Err(before)) = link.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
        *qp_free_at = after(*qp_free_at, self.qp_per_byte);
        after(before, self.link_per_byte).max(*qp_free_at) + self.latency
    }
}

/// What a program's `ibv_qp` points to, on every profile.
#[repr(C)]
pub(crate) struct RawQp {
    pub(crate) verbs: ibv_qp_ex,
    /// `None` if the clock need not be read.
    model: Option<Model>,
    signal_all: u32,
    depth: u64,
    posted: u64,
    /// How many of the posted requests' slots a poll has freed.
    freed: u64,
    free_at: Time,
}

struct Completion {
    id: u64,
    qp: *mut RawQp,
    /// The queue pair's count of requests, this one included.
    posted: u64,
    due: Time,
    opcode: u32,
}

/// What a program's `ibv_cq` points to, on every profile.
#[repr(C)]
pub(crate) struct RawCq {
    verbs: ibv_cq_ex,
    pending: VecDeque<Completion>,
    overrun: bool,
}

impl RawCq {
    pub(crate) fn new(verbs: ibv_cq_ex) -> Self {
        Self { verbs, pending: VecDeque::new(), overrun: false }
    }
}

impl RawQp {
    pub(crate) fn new(verbs: ibv_qp_ex, model: Model, depth: u32, signal_all: bool) -> Self {
        Self {
            verbs,
            model: Some(model).filter(|model| *model != Model::default()),
            signal_all: if signal_all { IBV_SEND_SIGNALED } else { 0 },
            depth: depth.into(),
            posted: 0,
            freed: 0,
            free_at: 0,
        }
    }

    /// Empties the send queue, and drops the completions that point to it.
    ///
    /// # Safety
    /// The queue pair and its completion queue are alive, and not in [`post_send`] or [`poll_cq`].
    pub(crate) unsafe fn clear(qp: *mut Self) {
        // SAFETY: the caller vouches for the queue pair and its completion queue.
        unsafe {
            (*qp).freed = (*qp).posted;
            (*(*qp).verbs.qp_base.send_cq.cast::<RawCq>()).pending.retain(|entry| entry.qp != qp);
        }
    }
}

#[cold]
fn refuse(rule: Rule, errno: Errno, detail: &str) -> c_int {
    rule.refuse(errno, detail) as c_int
}

/// # Safety
/// As for `ibv_post_send`, and no other thread is using the completion queue or its queue pairs.
pub(crate) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    let qp = qp.cast::<RawQp>();
    // SAFETY: every queue pair is the start of a `RawQp`, and the caller vouches for the rest.
    unsafe {
        if (*qp).verbs.qp_base.state != IBV_QPS_RTS {
            bad.write(first);
            return refuse(Rule::Start, Errno::EINVAL, "a send was posted outside RTS");
        }
        if (*qp).model.is_none() { post::<false>(qp, first, bad) } else { post::<true>(qp, first, bad) }
    }
}

/// Compiled twice, so that the infinitely fast link pays nothing for the model.
///
/// # Safety
/// As for [`post_send`].
#[inline(always)]
unsafe fn post<const TIMED: bool>(
    qp: *mut RawQp,
    mut next: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: every completion queue is the start of a `RawCq` and outlives its queue pairs. The caller
    // vouches that both are this thread's, that the list is readable and that `bad` is writable.
    unsafe {
        let cq = (*qp).verbs.qp_base.send_cq.cast::<RawCq>();
        let model = if TIMED { (*qp).model.map(|model| (model, model.ring_doorbell())) } else { None };
        let (mut posted, full, signal_all) = ((*qp).posted, (*qp).freed + (*qp).depth, (*qp).signal_all);
        let mut code = 0;
        while let Some(wr) = next.as_ref() {
            // Writes, reads and atomics: whatever needs no receive at the other end.
            if !matches!(wr.opcode, IBV_WR_RDMA_WRITE | IBV_WR_RDMA_READ..=IBV_WR_ATOMIC_FETCH_AND_ADD) {
                code = refuse(Rule::Unsupported, Errno::EOPNOTSUPP, "without data nothing is ever received");
                break;
            }
            if posted == full {
                code = refuse(Rule::QueueFull, Errno::ENOMEM, "the send queue is full");
                break;
            }
            if TIMED && wr.num_sge > 1 {
                code = refuse(Rule::Capacity, Errno::EINVAL, "more than one scatter entry");
                break;
            }
            posted += 1;
            let due = model.map_or(0, |(model, time)| {
                let bytes = if wr.num_sge > 0 { (*wr.sg_list).length } else { 0 };
                model.book(&LINK_FREE_AT, &mut (*qp).free_at, time, bytes)
            });
            if (wr.send_flags | signal_all) & IBV_SEND_SIGNALED != 0 {
                complete(cq, Completion { id: wr.wr_id, qp, posted, due, opcode: wr.opcode });
            }
            next = wr.next;
        }
        (*qp).posted = posted;
        if code != 0 {
            bad.write(next);
        }
        code
    }
}

/// # Safety
/// The queue is alive, and this thread's.
unsafe fn complete(cq: *mut RawCq, completion: Completion) {
    // SAFETY: the caller vouches for the queue.
    unsafe {
        if (*cq).pending.len() < (*cq).verbs._base.cqe as usize {
            (*cq).pending.push_back(completion);
        } else {
            (*cq).overrun = true;
            refuse(Rule::CqOverrun, Errno::EOVERFLOW, "a completion queue overran");
        }
    }
}

/// Completions come in the order of posting, so one may wait behind another queue pair's.
///
/// # Safety
/// As for `ibv_poll_cq`, and no other thread is using the queue or its queue pairs.
pub(crate) unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    let cq = cq.cast::<RawCq>();
    // SAFETY: every completion queue is the start of a `RawCq`, a queue pair takes its completions with
    // it when it goes, and the caller vouches for the rest.
    unsafe {
        if (*cq).overrun {
            return -1;
        }
        let pending = &mut (*cq).pending;
        let time = if pending.front().is_some_and(|first| first.due > 0) { now() } else { 0 };
        let mut count = 0;
        while count < room
            && let Some(entry) = pending.front().filter(|entry| entry.due <= time)
        {
            (*entry.qp).freed = entry.posted;
            let opcode = match entry.opcode {
                IBV_WR_RDMA_WRITE => IBV_WC_RDMA_WRITE,
                IBV_WR_RDMA_READ => IBV_WC_RDMA_READ,
                IBV_WR_ATOMIC_CMP_AND_SWP => IBV_WC_COMP_SWAP,
                _ => IBV_WC_FETCH_ADD,
            };
            let qp_num = (*entry.qp).verbs.qp_base.qp_num;
            out.add(count as usize).write(ibv_wc { wr_id: entry.id, opcode, qp_num, ..Default::default() });
            pending.pop_front();
            count += 1;
        }
        count
    }
}

pub(crate) extern "C" fn req_notify_cq(_cq: *mut ibv_cq, _solicited_only: c_int) -> c_int {
    refuse(Rule::Unsupported, Errno::EOPNOTSUPP, "without data there are no completion events")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queue_pairs_share_the_link_and_each_has_its_own_limit() {
        let (link_per_byte, qp_per_byte) = (Model::per_byte(8.0), Model::per_byte(2.0));
        let model = Model { link_per_byte, qp_per_byte, latency: 7 * NANOSECOND, doorbell: 0 };
        let (link, mut qps) = (AtomicU64::new(0), [0; 5]);
        let mut book =
            |qp: usize, at: Time| model.book(&link, &mut qps[qp], at * NANOSECOND, 100) / NANOSECOND;
        assert_eq!([0, 1, 2, 3, 4, 0].map(|qp| book(qp, 0)), [407, 407, 407, 407, 507, 807]);
        assert_eq!(book(0, 5000), 5407, "idle time is not saved up");
    }
}
