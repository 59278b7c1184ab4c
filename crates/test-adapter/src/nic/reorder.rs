//! Decides which reads overtake a write, as on an adapter that places data out of order.

use super::Request;
use crate::abi::{IBV_SEND_FENCE, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE};
use crate::settings::Reorder;
use std::collections::HashMap;

/// A queue pair's writes that it has not read back yet.
#[derive(Default)]
pub(super) struct UnreadWrites {
    /// How many requests the queue pair has posted.
    posted: u64,
    /// For each remote address, the value of `posted` at the last write to it.
    by_address: HashMap<u64, u64>,
}

impl UnreadWrites {
    /// Records a request, and returns whether it is a read that gets old bytes. `unpolled` counts the earlier
    /// requests that no polled completion covers yet.
    pub(super) fn record(&mut self, request: &Request, reorder: Reorder, unpolled: u32) -> bool {
        self.posted += 1;
        match (request.opcode, reorder) {
            (_, Reorder::None) => false,
            (IBV_WR_RDMA_WRITE, _) => {
                self.by_address.insert(request.address, self.posted);
                false
            }
            (IBV_WR_RDMA_READ, _) => self.by_address.remove(&request.address).is_some_and(|write| {
                let unordered = request.flags & IBV_SEND_FENCE == 0 && self.posted - write <= unpolled.into();
                unordered || reorder == Reorder::First
            }),
            _ => false,
        }
    }
}
