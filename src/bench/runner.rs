//! `Runner`: one end of a measurement as the control protocol drives it, and which runner a plan gets.

use super::adapter::Adapter;
use super::channel_runner::ChannelRunner;
use super::threaded_runner::ThreadedRunner;
use super::{Address, ConnectionParams, QpRunner, RunControl};
use crate::host::process;
use crate::model::{Fault, InitiatorStats, Op, Plan, Role};
use rdmakit_verbs::QueuePair;

const UNCHECKED_MEMORY: u64 = 32 << 20;

/// One end of a run. The methods are called in this order.
pub trait Runner {
    fn address(&self) -> Address;
    fn connect(&mut self, peer: &Address, params: &ConnectionParams) -> Result<(), Fault>;
    /// The queue pairs that `connect` has left for librdmacm to connect.
    fn unconnected(&mut self) -> &mut [QueuePair] {
        &mut []
    }
    /// Starts operations until the plan's limit. Returns `None` if this end starts none.
    fn initiate(&mut self, control: &mut dyn RunControl) -> Result<Option<InitiatorStats>, Fault>;
    /// Serves the peer's operations until `control` says stop.
    fn serve(&mut self, control: &mut dyn RunControl) -> Result<(), Fault>;
    /// Checks that exactly the messages that the peer has `sent` arrived.
    fn verify_count(&mut self, sent: u64, control: &mut dyn RunControl) -> Result<(), Fault>;
}

/// Makes the runner for `plan` with its receives posted, and moves the calling thread to the adapter's NUMA
/// node. A server passes the `client`'s address, and then sends to no other.
pub fn new_runner(
    adapter: Adapter,
    plan: &Plan,
    params: &ConnectionParams,
    client: Option<&Address>,
) -> Result<Box<dyn Runner>, Fault> {
    let role = if client.is_some() { Role::Server } else { Role::Client };
    // Every page is touched, so asking for too much would end in the kernel killing something.
    let needed = memory_needed(plan, role);
    if let Some(free) = (needed > UNCHECKED_MEMORY)
        .then(process::available_memory)
        .flatten()
        .filter(|&free| needed > free / 2)
    {
        let what = format!(
            "the run needs {} MiB of memory, over half of the {} MiB that are free",
            needed >> 20,
            free >> 20
        );
        return Err(Fault::Unsupported { what });
    }
    Ok(match (plan.op, plan.threads) {
        (Op::Channel, _) => Box::new(ChannelRunner::new(adapter, plan, role, params, client)?),
        (_, 1) => Box::new(QpRunner::new(adapter, plan, role)?),
        _ => Box::new(ThreadedRunner::new(&adapter, plan, role)?),
    })
}

/// About how many bytes `role` takes for a plan that has passed its check.
pub fn memory_needed(plan: &Plan, role: Role) -> u64 {
    match plan.op {
        Op::Channel => ChannelRunner::memory(plan),
        _ => QpRunner::memory(&ThreadedRunner::share(plan), role).saturating_mul(plan.threads.into()),
    }
}
