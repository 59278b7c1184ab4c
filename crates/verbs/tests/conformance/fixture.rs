//! The conformance suite's fixture: two connected queue pairs on the provider under test.

use rdmakit_verbs::*;
use std::ops::Range;
use std::time::{Duration, Instant};

/// Long enough for an emulated machine under load. A passing test never waits it out.
pub const TIMEOUT: Duration = Duration::from_secs(30);
/// How long to watch for something that must not happen.
pub const QUIET: Duration = Duration::from_millis(150);
pub const REGION: usize = 256 << 10;

pub struct Skip(pub String);

#[derive(Clone, Copy)]
pub enum Target {
    Soft { address: &'static str, offload: bool },
    System { classic_post: bool },
}

pub struct Setup {
    pub depth: u32,
    pub max_inline: u32,
    pub events: bool,
    /// The case posts to a full send queue.
    pub overfills: bool,
    pub access: Access,
    pub adjust: fn(&mut Connection),
}

impl Default for Setup {
    fn default() -> Self {
        let access = Access::REMOTE_WRITE | Access::REMOTE_READ;
        Self { depth: 16, max_inline: 0, events: false, overfills: false, access, adjust: |_| {} }
    }
}

pub struct End {
    pub context: Context,
    pub pd: ProtectionDomain,
    pub channel: Option<CompletionChannel>,
    pub send_cq: CompletionQueue,
    pub recv_cq: CompletionQueue,
    pub qp: QueuePair,
    pub region: MemoryRegion,
    pub port: u8,
}

impl Target {
    pub fn open(&self) -> std::result::Result<(Context, u8), Skip> {
        match *self {
            Self::Soft { address, offload } => {
                let mut config = SoftConfig::new(address.parse().unwrap());
                config.offload = offload;
                match Context::open_soft(&config) {
                    Err(error) if config.address.is_ipv6() => Err(Skip(format!("no IPv6 loopback: {error}"))),
                    context => Ok((context.unwrap(), 1)),
                }
            }
            Self::System { .. } => {
                let devices = Device::list().map_err(|error| Skip(format!("no RDMA device: {error}")))?;
                let mut contexts = devices.iter().filter_map(|device| device.open().ok());
                let usable = contexts.find_map(|context| {
                    let active = |port: &u8| {
                        context.query_port(*port).is_ok_and(|port| port.state == PortState::Active)
                    };
                    let port = (1..=context.attr().ports).find(active)?;
                    (context.attr().transport == Transport::Infiniband).then_some((context, port))
                });
                usable.ok_or(Skip("no active RDMA port with reliable connections".into()))
            }
        }
    }

    /// One end, not yet connected.
    pub fn end(&self, setup: &Setup) -> std::result::Result<End, Skip> {
        let (context, port) = self.open()?;
        let pd = context.alloc_pd().unwrap();
        let channel = setup.events.then(|| context.create_completion_channel().unwrap());
        // Devices round depths up, and some tests fill what was granted.
        let cq = || context.create_cq(16 * setup.depth, channel.as_ref()).unwrap();
        let (send_cq, recv_cq) = (cq(), cq());
        let mut config = QpConfig::new(&send_cq, &recv_cq);
        (config.port, config.remote_access) = (port, setup.access);
        (config.capacity.send_depth, config.capacity.recv_depth) = (setup.depth, setup.depth);
        config.capacity.max_inline = setup.max_inline;
        if matches!(self, Self::System { classic_post: false }) && !setup.overfills {
            // SAFETY: a case that posts to a full send queue says so in its set-up.
            #[allow(unsafe_code)]
            unsafe {
                config.allow_extended_posts()
            };
        }
        let qp = pd.create_qp(&config).unwrap();
        let region = pd.register(REGION, setup.access | Access::LOCAL_WRITE).unwrap();
        Ok(End { context, pd, channel, send_cq, recv_cq, qp, region, port })
    }

    pub fn pair_with(&self, setup: Setup) -> std::result::Result<(End, End), Skip> {
        let (mut a, mut b) = (self.end(&setup)?, self.end(&setup)?);
        // Both directions cross the wrap of the packet sequence numbers early on.
        let (psn_a, psn_b) = (Psn::new(0xff_fffd), Psn::new(0xff_fff0));
        a.connect(&b, (psn_a, psn_b), &setup);
        b.connect(&a, (psn_b, psn_a), &setup);
        Ok((a, b))
    }

    pub fn pair(&self) -> std::result::Result<(End, End), Skip> {
        self.pair_with(Setup::default())
    }
}

impl End {
    pub fn connect(&mut self, peer: &Self, (local_psn, remote_psn): (Psn, Psn), setup: &Setup) {
        let port = self.context.query_port(self.port).unwrap();
        let path = path_between((&self.context, self.port), (&peer.context, peer.port));
        let mut connection = Connection::new(path, port.active_mtu, peer.qp.number(), local_psn, remote_psn);
        let attr = self.context.attr();
        let reads = attr.max_initiator_depth.min(attr.max_responder_resources).min(4);
        (connection.initiator_depth, connection.responder_resources, connection.ack_timeout) =
            (reads, reads, 18);
        (setup.adjust)(&mut connection);
        self.qp.connect(&connection).unwrap();
    }

    /// Fills `range` with bytes that depend on `seed`, and returns them.
    pub fn fill(&mut self, range: Range<usize>, seed: u64) -> Vec<u8> {
        let mut data = vec![0; range.len()];
        fastrand::Rng::with_seed(seed).fill(&mut data);
        self.region.write_at(range.start, &data).unwrap();
        data
    }

    pub fn bytes(&self, range: Range<usize>) -> Vec<u8> {
        let mut data = vec![0; range.len()];
        self.region.read_at(range.start, &mut data).unwrap();
        data
    }

    pub fn at(&self, offset: usize) -> RemoteAddress {
        self.region.remote_address().offset(offset as u64)
    }

    pub fn try_post(
        &mut self,
        range: Range<usize>,
        request: impl FnOnce(Slice<'_>) -> SendRequest<'_>,
    ) -> Result<()> {
        self.qp.post_send(&request(self.region.slice(range).unwrap()))
    }

    pub fn post(&mut self, range: Range<usize>, request: impl FnOnce(Slice<'_>) -> SendRequest<'_>) {
        self.try_post(range, request).unwrap();
    }

    pub fn post_recv(&mut self, id: u64, range: Range<usize>) {
        self.qp.post_recv(id, self.region.slice(range).unwrap()).unwrap();
    }

    pub fn sent(&mut self) -> Completion {
        next(&mut self.send_cq, TIMEOUT).expect("no send completion")
    }

    pub fn received(&mut self) -> Completion {
        next(&mut self.recv_cq, TIMEOUT).expect("no receive completion")
    }
}

/// The path from one device's port to another's.
pub fn path_between(from: (&Context, u8), to: (&Context, u8)) -> Path {
    let (port, ours, theirs) =
        (to.0.query_port(to.1).unwrap(), best_gid(from.0, from.1), best_gid(to.0, to.1));
    let mut path = Path::lid(port.lid);
    path.global = port.global_route_required.then(|| GlobalRoute::new(ours.index, theirs.gid));
    path.soft_peer = to.0.soft_endpoint();
    path
}

pub fn best_gid(context: &Context, port: u8) -> GidEntry {
    let table = context.gid_table(port).unwrap().into_iter();
    table.min_by_key(|entry| (entry.gid_type != GidType::RoceV2, !entry.gid.ip().is_ipv4())).unwrap()
}

pub fn eventually<T>(timeout: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + timeout;
    loop {
        let found = look();
        if found.is_some() || Instant::now() > deadline {
            return found;
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}

pub fn next(cq: &mut CompletionQueue, timeout: Duration) -> Option<Completion> {
    let mut found = [Completion::default()];
    eventually(timeout, || (cq.poll(&mut found).unwrap() == 1).then_some(found[0]))
}

#[track_caller]
pub fn assert_done(completion: Completion, id: u64, kind: CompletionKind) {
    assert_eq!((completion.status(), completion.id(), completion.kind()), (Status::SUCCESS, id, Some(kind)));
}
