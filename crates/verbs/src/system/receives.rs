//! `RecvChain`: links several receives, so that libibverbs takes them in one call.

use super::abi::{ibv_recv_wr, ibv_sge};
use super::post::{entries, sge};
use crate::request::Sge;
use std::ptr;

/// An `ibv_recv_wr` together with its one scatter entry.
#[repr(C)]
struct RecvWr {
    wr: ibv_recv_wr,
    sge: ibv_sge,
}

/// Room for a list of receives, which is kept from one list to the next.
#[derive(Default)]
pub(crate) struct RecvChain(Vec<RecvWr>);

// SAFETY: the pointers lead only into the chain's own allocation, and every access takes `&mut self`.
unsafe impl Send for RecvChain {}
// SAFETY: as above.
unsafe impl Sync for RecvChain {}

impl RecvChain {
    /// Links `receives`, and returns the first, which stays valid until the chain is next used.
    pub(super) fn link(&mut self, receives: impl Iterator<Item = (u64, Sge)>) -> Option<*mut ibv_recv_wr> {
        self.0.clear();
        self.0.extend(receives.map(|(wr_id, buffer)| RecvWr {
            wr: ibv_recv_wr {
                wr_id,
                next: ptr::null_mut(),
                sg_list: ptr::null_mut(),
                num_sge: entries(buffer),
            },
            sge: sge(buffer),
        }));
        let (first, len) = (self.0.as_mut_ptr(), self.0.len());
        for index in 0..len {
            // SAFETY: this request and, unless it is the last, the next lie within the vector.
            unsafe {
                let request = first.add(index);
                (*request).wr.sg_list = &raw mut (*request).sge;
                (*request).wr.next = if index + 1 < len { request.add(1).cast() } else { ptr::null_mut() };
            }
        }
        (len > 0).then_some(first.cast())
    }

    /// How many receives of the linked list come before `request`.
    pub(super) fn position(&self, request: *mut ibv_recv_wr) -> usize {
        request.addr().saturating_sub(self.0.as_ptr().addr()) / size_of::<RecvWr>()
    }
}
