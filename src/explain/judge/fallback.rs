//! Jobs that ran on over TCP, and the reasons that their logs give.

use super::Suspect;
use super::cause::{Cause, Next, Rank};
use crate::diagnose::kinds::*;
use crate::explain::event::{Entry, What};
use crate::explain::log::Log;
use crate::model::Severity;
use std::collections::HashSet;

/// NCCL chooses sockets on one host too, where they carry nothing.
fn is_fallback(log: &Log, what: What) -> bool {
    match what {
        What::Fallback => true,
        What::SocketsChosen => log.nodes.map_or(log.writers.len() > 1, |nodes| nodes > 1),
        What::SocketChannel => log.nodes.is_none_or(|nodes| nodes > 1),
        _ => false,
    }
}

pub fn warnings(log: &Log) -> Vec<Suspect<'_>> {
    let lacks_rdma =
        |entry: &&Entry| is_fallback(log, entry.event.what) || entry.event.what == What::NoNetwork;
    let hosts: HashSet<_> = log.entries.iter().filter(lacks_rdma).map(Entry::host).collect();
    let cause = |entry: &Entry| {
        // Where a plugin or another device carries the traffic, these reasons are harmless.
        let is_reason = hosts.contains(&entry.host()) || hosts.contains(&None);
        Some(match entry.event.what {
            what if is_fallback(log, what) => Cause::new(
                &SOCKET_FALLBACK,
                "PORT sends its traffic over TCP, and not over RDMA",
                "it shows what hides the devices from the job",
            ),
            What::NoLibibverbs if is_reason => Cause::new(
                &LIBIBVERBS_MISSING,
                "the job on PORT cannot load libibverbs",
                "install it and its providers in the job's image (libibverbs1 and ibverbs-providers, or \
                 libibverbs)",
            )
            .rank(Rank::Indirect),
            What::DeviceWillNotOpen if is_reason => Cause::new(
                &UVERBS_NODE_MISSING,
                "the job cannot open PORT",
                "give the job's container /dev/infiniband, as with `--device /dev/infiniband` or the RDMA \
                 device plugin",
            )
            .rank(Rank::Indirect),
            What::UnknownDevice => Cause::new(
                &NO_SUCH_DEVICE,
                "UCX_NET_DEVICES names a device that PORT does not offer",
                "name ports as UCX lists them in that line, such as mlx5_0:1",
            )
            .rank(Rank::Indirect),
            _ => return None,
        })
    };
    let suspect =
        |entry| Some(Suspect { entry, cause: cause(entry)?.next(Next::Doctor), severity: Severity::Warning });
    log.entries.iter().filter_map(suspect).collect()
}
