//! librdmacm as perftest uses it: for the side channel with `-z`, and for the tested queue pairs with `-R`.

use super::control::{self, POLL_INTERVAL, Rendezvous, check_interrupt, peer_timeout};
use super::failure::{Failure, Result};
use rdmakit_verbs::{
    Access, CmConnection, CmListener, Completion, CompletionChannel, CompletionQueue, Device, MemoryRegion,
    Notify, QpConfig, QueuePair, SendRequest,
};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The bytes of each buffer, which is more than the longest message.
const SLOT: usize = 512;
const RECEIVES: usize = 4;
const SEND_ID: u64 = u64::MAX;
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(3);
/// How often a refused connection is tried. The server listens for the queue pairs under test only after it
/// has answered, so a request may come too early.
const ATTEMPTS: u32 = 50;

/// Makes librdmacm connections to the peer, one for each queue pair, as the client or as the server.
pub(super) struct CmConnector {
    rendezvous: Rendezvous,
    tos: Option<u8>,
    /// Whether the queue pairs are UD, for which librdmacm has ports of their own.
    datagrams: bool,
    listener: Option<CmListener>,
}

impl CmConnector {
    pub(super) fn new(rendezvous: &Rendezvous, tos: Option<u8>, datagrams: bool) -> Result<Self> {
        let listen = || CmListener::bind_for(rendezvous.listening_address(), tos, datagrams);
        Ok(Self {
            rendezvous: rendezvous.clone(),
            tos,
            datagrams,
            listener: rendezvous.host.is_none().then(listen).transpose()?,
        })
    }

    /// The next connection. A server waits up to `limit` for it, or until Ctrl-C.
    pub(super) fn route(&mut self, limit: Option<Duration>) -> Result<CmConnection> {
        let started = Instant::now();
        while let Some(listener) = &mut self.listener {
            if let Some(request) = listener.next_request(POLL_INTERVAL)? {
                return Ok(request);
            } else if limit.is_some_and(|limit| started.elapsed() > limit) {
                return Err(Failure::Peer(
                    "the peer connected too few queue pairs; both sides need -R, and the same -q".into(),
                ));
            }
            check_interrupt()?;
        }
        let host = self.rendezvous.host.as_deref().unwrap_or_default();
        let address = self.rendezvous.addresses(host)?.into_iter().next().ok_or_else(control::peer_closed)?;
        let route = crate::bench::cm::resolve(
            self.rendezvous.source,
            address,
            self.tos,
            RESOLVE_TIMEOUT,
            4,
            self.datagrams,
        );
        route.map_err(|error| match error.raw_os_error() {
            Some(
                libc::ENODEV | libc::EHOSTUNREACH | libc::ETIMEDOUT | libc::ENETUNREACH | libc::EADDRNOTAVAIL,
            ) => Failure::Peer(format!(
                "no RDMA device reaches {host} ({error}); -R and -z need the address of the peer's RDMA \
                 interface"
            )),
            _ => error.into(),
        })
    }

    pub(super) fn connect(&mut self, qp: &mut QueuePair, reads: u8, retries: u8) -> Result<CmConnection> {
        let mut attempts = 1;
        loop {
            let mut route = self.route(Some(peer_timeout()))?;
            route.set_retries(retries);
            match route.connect(qp, reads, peer_timeout()) {
                Err(error) if error.raw_os_error() == Some(libc::ECONNREFUSED) && attempts < ATTEMPTS => {
                    attempts += 1
                }
                outcome => return outcome.map(|()| route).map_err(refused),
            }
            check_interrupt()?;
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

fn refused(error: rdmakit_verbs::Error) -> Failure {
    Failure::Peer(format!("{error}; is the server running, with the same -R or -z and -q?"))
}

/// The side channel over librdmacm. Each message is one send.
pub(super) struct CmSideChannel {
    pub(super) route: CmConnection,
    qp: QueuePair,
    cq: CompletionQueue,
    channel: CompletionChannel,
    /// A slot for each receive, and then one for sends.
    region: MemoryRegion,
    sending: bool,
    failed: bool,
}

impl CmSideChannel {
    pub(super) fn open(mut route: CmConnection) -> Result<Self> {
        let device = Device::list()?.into_iter().find(|device| device.name() == route.device());
        let gone = || crate::model::Fault::DeviceGone { device: crate::name::Name::new(route.device()) };
        let context = device.ok_or_else(gone)?.open()?;
        let (pd, channel) = (context.alloc_pd()?, context.create_completion_channel()?);
        let cq = context.create_cq(2 * RECEIVES as u32, Some(&channel))?;
        let mut config = QpConfig::new(&cq, &cq);
        (config.port, config.capacity.recv_depth) = (route.port(), RECEIVES as u32);
        let mut qp = pd.create_qp(&config)?;
        let region = pd.register((RECEIVES + 1) * SLOT, Access::LOCAL_WRITE)?;
        for slot in 0..RECEIVES {
            qp.post_recv(slot as u64, region.slice(slot * SLOT..(slot + 1) * SLOT)?)?;
        }
        route.connect(&mut qp, 0, peer_timeout()).map_err(refused)?;
        Ok(Self { route, qp, cq, channel, region, sending: false, failed: false })
    }

    /// Returns once the peer has the message. Its answer may come first, and goes to `inbox`.
    pub(super) fn send(&mut self, message: &[u8], inbox: &mut VecDeque<u8>) -> Result<()> {
        let (start, started) = (RECEIVES * SLOT, Instant::now());
        self.region.write_at(start, message)?;
        self.qp.post_send(
            &SendRequest::send(self.region.slice(start..start + message.len())?).signalled(SEND_ID),
        )?;
        self.sending = true;
        while self.sending {
            // A peer may leave without acknowledging. If it left too early, the next read fails.
            if !self.pull(POLL_INTERVAL, inbox)? {
                break;
            } else if started.elapsed() > peer_timeout() {
                return Err(Failure::Peer(
                    "the peer takes no more messages; it may have been given other options".into(),
                ));
            }
        }
        Ok(())
    }

    /// Waits up to `wait` for bytes to add to `inbox`, and returns whether the peer is still there.
    pub(super) fn pull(&mut self, wait: Duration, inbox: &mut VecDeque<u8>) -> Result<bool> {
        // Checked before polling, so that what the peer sent before it left is still read.
        let ended = self.failed || self.route.has_ended()?;
        let mut found = [Completion::default(); 2 * RECEIVES];
        let mut count = self.cq.poll(&mut found)?;
        if count == 0 && !wait.is_zero() && !ended {
            self.cq.arm(Notify::All)?;
            count = self.cq.poll(&mut found)?;
            if count == 0 && self.channel.wait(wait)? {
                count = self.cq.poll(&mut found)?;
            }
        }
        for completion in &found[..count] {
            if !completion.status().is_success() {
                self.failed = true;
                return Ok(false);
            } else if completion.id() == SEND_ID {
                self.sending = false;
            } else {
                let start = completion.id() as usize * SLOT;
                let mut message = vec![0; completion.received_bytes().unwrap_or(0) as usize];
                self.region.read_at(start, &mut message)?;
                inbox.extend(message);
                self.qp.post_recv(completion.id(), self.region.slice(start..start + SLOT)?)?;
            }
        }
        Ok(!ended)
    }
}
