//! `Probe`: the smallest test of a path. Each end writes a nonce to the other, on a queue pair of its own.
//!
//! A write that completed shows that both directions work. One that did not may still have arrived, which the
//! other end can see, so one probe also tells which direction is at fault. Not every EFA device has writes,
//! so on SRD the nonce is sent into a receive at the same place.

use super::adapter::Adapter;
use super::endpoint::{Endpoint, QueueSpec, WrId};
use super::{Address, ConnectionParams};
use crate::model::{Fault, Features, Service};
use rdmakit_verbs::{Access, Completion, MemoryRegion, RemoteAddress, SendRequest};
use std::time::{Duration, Instant};

/// One packet at the largest MTU.
const MAX_PROBE_SIZE: u32 = 4096;
/// How long a probe may take. An adapter needs longer to use up its retries, and that is not waited for.
const PROBE_TIMEOUT: Duration = Duration::from_millis(2500);
const NONCE_LEN: usize = size_of::<Nonce>();

/// A random value that is never all zeros, since zeros mean that nothing arrived.
pub type Nonce = [u64; 2];

pub struct Probe {
    endpoint: Endpoint,
    /// The bytes to send, followed by room for the peer's. Each half ends with its nonce.
    region: MemoryRegion,
    size: usize,
    service: Service,
    nonce: Nonce,
    target: Option<RemoteAddress>,
}

impl Probe {
    pub fn new(adapter: Adapter, size: u32) -> Result<Self, Fault> {
        let size = size.clamp(NONCE_LEN as u32, MAX_PROBE_SIZE) as usize;
        let service = adapter.reliable_service();
        let access = if service == Service::Srd { Access::LOCAL_WRITE } else { Access::REMOTE_WRITE };
        let spec = QueueSpec {
            qps: 1,
            send_depth: 1,
            is_measured: false,
            recv_depth: 1,
            inline: 0,
            remote_access: Access::REMOTE_WRITE,
            events: false,
            features: Features { service, ..Features::default() },
        };
        let build = || {
            let mut region = adapter.pd.register(2 * size, access)?;
            let nonce = [crate::random::word() | 1, crate::random::word()];
            region.write_at(size - NONCE_LEN, nonce.map(u64::to_be_bytes).as_flattened())?;
            let mut endpoint = Endpoint::new(adapter.clone(), &spec)?;
            if service == Service::Srd {
                endpoint.qps[0].post_recv(WrId::receive(0, 0), region.slice(size..2 * size)?)?;
            }
            Ok(Self { endpoint, region, size, service, nonce, target: None })
        };
        build().map_err(|fault| adapter.or_memlock(fault, spec.memory() + 2 * size as u64))
    }

    pub fn address(&self) -> Address {
        self.endpoint.address(Some(self.region.remote_address().offset(self.size as u64)))
    }

    /// The nonce that this end sends.
    pub fn nonce(&self) -> Nonce {
        self.nonce
    }

    /// The peer's nonce, if it has arrived.
    pub fn seen(&self) -> Option<Nonce> {
        let mut bytes = [[0; 8]; 2];
        self.region.read_at(2 * self.size - NONCE_LEN, bytes.as_flattened_mut()).ok()?;
        Some(bytes.map(u64::from_be_bytes)).filter(|nonce| *nonce != [0; 2])
    }

    /// Connects the probes in parallel, since each can block for seconds on a neighbour that does not answer.
    pub fn connect_all<'a>(
        probes: impl Iterator<Item = (&'a mut Result<Self, Fault>, &'a Address, ConnectionParams)>,
    ) {
        std::thread::scope(|scope| {
            for (slot, peer, params) in probes {
                let connect = move || {
                    let Ok(probe) = slot else { return };
                    probe.target = peer.target;
                    // The client chooses the time-out, and a short one would turn the retries into a flood.
                    // With a library's long one, they would outlast the probe.
                    let params = ConnectionParams { ack_timeout: params.ack_timeout.clamp(14, 16), ..params };
                    if let Err(fault) = probe.endpoint.connect(peer, &params) {
                        *slot = Err(fault);
                    }
                };
                // If no thread starts, the probe stays unconnected and fails when it is sent.
                let _ = std::thread::Builder::new().spawn_scoped(scope, connect);
            }
        });
    }

    /// Sends all the probes at once, and returns each one's outcome.
    pub fn send_all(probes: &mut [Result<Self, Fault>]) -> Vec<Result<(), Fault>> {
        let post = |probe: &mut Result<Self, Fault>| {
            probe.as_mut().map_err(|fault| fault.clone()).and_then(Self::post).err().map(Err)
        };
        let mut outcomes: Vec<_> = probes.iter_mut().map(post).collect();
        let deadline = Instant::now() + PROBE_TIMEOUT;
        while outcomes.contains(&None) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(200));
            for (outcome, probe) in outcomes.iter_mut().zip(probes.iter_mut()) {
                if let (None, Ok(probe)) = (&outcome, probe) {
                    *outcome = probe.poll();
                }
            }
        }
        // Kernel Soft-RoCE would go on retrying for as long as the queue pair lives.
        for (_, probe) in outcomes.iter().zip(probes).filter(|(outcome, _)| outcome.is_none()) {
            let _ = probe.as_mut().map(|probe| probe.endpoint.qps[0].abort());
        }
        outcomes
            .into_iter()
            .map(|outcome| outcome.unwrap_or(Err(Fault::Stalled { seconds: PROBE_TIMEOUT.as_secs() })))
            .collect()
    }

    fn post(&mut self) -> Result<(), Fault> {
        let (source, target) = (self.region.slice(0..self.size)?, self.target.ok_or(Fault::Abandoned)?);
        let request = match self.service {
            Service::Srd => SendRequest::send(source),
            _ => SendRequest::write(source, target),
        };
        Ok(self.endpoint.qps[0].post_send(&request.signalled(0))?)
    }

    fn poll(&mut self) -> Option<Result<(), Fault>> {
        let was_sent = |found: &[Completion]| found.iter().any(|done| !WrId::of(done).is_receive());
        self.endpoint
            .poll(&mut [Completion::default(); 2])
            .map(|found| was_sent(found).then_some(()))
            .transpose()
    }
}
