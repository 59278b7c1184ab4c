//! The first datagram of a UD queue pair that librdmacm has set up. librdmacm tells only the client where its
//! peer is, so perftest's client greets a server that has to send, and the server answers to that address.

use super::buffers::Outgoing;
use super::endpoint::{Endpoint, WrId};
use super::receiver::Receiver;
use crate::model::Fault;
use rdmakit_verbs::{Completion, SendRequest};
use std::time::{Duration, Instant};

/// The bytes of a greeting's payload, whose content nobody reads.
pub(super) const GREETING_LEN: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(10);

fn next_completion(endpoint: &mut Endpoint) -> Result<Completion, Fault> {
    let started = Instant::now();
    while started.elapsed() < TIMEOUT {
        if let Some(completion) = endpoint.poll(&mut [Completion::default()])?.first() {
            return Ok(*completion);
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    Err(Fault::Stalled { seconds: TIMEOUT.as_secs() })
}

pub(super) fn send(endpoint: &mut Endpoint, outgoing: &Outgoing, qp_index: usize) -> Result<(), Fault> {
    let qp = &mut endpoint.qps[qp_index];
    let greeting = SendRequest::send(outgoing.buffer.region.slice(0..GREETING_LEN)?);
    qp.post_send(&greeting.immediate(qp.number().get()).signalled(0))?;
    next_completion(endpoint).map(drop)
}

/// Aims a queue pair at whoever greets it, and replaces the receive that the greeting used up.
pub(super) fn receive(
    endpoint: &mut Endpoint,
    receiver: &mut Receiver,
    qp_index: usize,
) -> Result<(), Fault> {
    let arrival = next_completion(endpoint)?;
    let (id, mut header) = (WrId::of(&arrival), [0; 40]);
    receiver.buffer.read_slot((id.qp_index(), id.message()), &mut header)?;
    endpoint.qps[qp_index].aim_at_sender(&arrival, header)?;
    receiver.post(&mut endpoint.qps[qp_index], id.qp_index(), id.message())
}
