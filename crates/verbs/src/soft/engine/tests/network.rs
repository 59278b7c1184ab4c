//! The simulated network of soft's tests: two connected hosts, a faulty link and a virtual clock.

#![allow(unsafe_code)]

use super::super::{Domain, Engine, QpIdentity, window};
use crate::pages::Pages;
use crate::request::{Operation, Sge, Work};
use crate::soft::outbox::Outbox;
use crate::*;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

pub const MEMORY: usize = 8 << 20;
pub const DEPTH: u32 = 256;
const DOMAIN: Domain = Domain(0);
const LATENCY: Duration = Duration::from_micros(5);

/// The probability of each fault, for each packet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    pub reordering: f64,
    pub corruption: f64,
}

pub struct Host {
    // Before `pages`, so that it is dropped first.
    pub engine: Engine,
    pub address: SocketAddr,
    pub qp: QpNumber,
    pub completions: Vec<Completion>,
    outbox: Outbox,
    cq: u32,
    key: u32,
    pages: Pages,
}

impl Host {
    fn new(address: SocketAddr) -> Self {
        let mut engine = Engine::new(address, window::USUAL_BUFFER);
        let pages = Pages::new(MEMORY).unwrap();
        let remote_access = Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        // SAFETY: the pages outlive the engine, and the test touches them only through it.
        let key =
            unsafe { engine.shared.regions.insert(DOMAIN, pages.start(), MEMORY, remote_access) }.unwrap();
        let cq = engine.shared.cqs.create(2 * DEPTH as usize).unwrap();
        let id =
            QpIdentity { number: QpNumber::new(0), domain: DOMAIN, send_cq: cq, recv_cq: cq, remote_access };
        let qp =
            engine.create_qp(id, QpCapacity { send_depth: DEPTH, recv_depth: DEPTH, max_inline: 0 }).unwrap();
        Self {
            engine,
            address,
            qp,
            completions: Vec::new(),
            outbox: Outbox::new(address, true),
            cq,
            key,
            pages,
        }
    }

    pub fn local(&self, offset: usize, len: usize) -> Sge {
        Sge { address: (self.pages.start().addr().get() + offset) as u64, len: len as u32, key: self.key }
    }

    pub fn remote(&self, offset: usize) -> RemoteAddress {
        RemoteAddress { address: self.local(offset, 0).address, key: RemoteKey(self.key) }
    }

    pub fn memory(&mut self, offset: usize, len: usize) -> &mut [u8] {
        let range = self.local(offset, len);
        self.engine.shared.regions.bytes_mut(DOMAIN, range, Access::NONE).unwrap()
    }

    pub fn deregister(&mut self) {
        self.engine.shared.regions.remove(self.key);
    }

    pub fn post(&mut self, id: u64, operation: Operation, local: Sge, immediate: Option<u32>) {
        let work = Work { id, immediate, signalled: true, ..Work::new(operation, local) };
        self.engine.post_send(self.qp, &work, &[]).unwrap();
    }

    pub fn post_recv(&mut self, id: u64, buffer: Sge) {
        self.engine.post_recv(self.qp, id, buffer).unwrap();
    }

    pub fn statuses(&self) -> Vec<Status> {
        self.completions.iter().map(Completion::status).collect()
    }
}

pub struct Network {
    pub hosts: [Host; 2],
    pub faults: Faults,
    pub now: Instant,
    /// The most that was ever on its way to one host, as a socket would charge it.
    pub peak_charge: usize,
    random: fastrand::Rng,
    /// The receiving host and the datagram, keyed by arrival time and a serial number.
    on_the_wire: BTreeMap<(Instant, u64), (usize, Vec<u8>)>,
    serial: u64,
}

impl Network {
    pub fn new(seed: u64, ipv6: bool, first_psn: u32, adjust: impl Fn(&mut Connection)) -> Self {
        let addresses = if ipv6 {
            ["[2001:db8::1]:4791", "[2001:db8::2]:4791"]
        } else {
            ["192.0.2.1:4791", "192.0.2.2:4791"]
        };
        let mut hosts = addresses.map(|address| Host::new(address.parse().unwrap()));
        for (near, far) in [(0, 1), (1, 0)] {
            let mut path = Path::global(GlobalRoute::new(0, hosts[far].address.ip().into()));
            path.soft_peer = Some(SoftEndpoint::new(4791, window::USUAL_BUFFER));
            let mut connection =
                Connection::new(path, Mtu::B1024, hosts[far].qp, Psn::new(first_psn), Psn::new(first_psn));
            (connection.initiator_depth, connection.responder_resources, connection.retries) = (4, 4, 7);
            adjust(&mut connection);
            hosts[near].engine.connect(hosts[near].qp, &connection).unwrap();
        }
        Self {
            hosts,
            faults: Faults::default(),
            now: Instant::now(),
            peak_charge: 0,
            random: fastrand::Rng::with_seed(seed),
            on_the_wire: BTreeMap::new(),
            serial: 0,
        }
    }

    pub fn plain() -> Self {
        Self::new(0, false, 100, |_| {})
    }

    /// Runs until nothing is on the wire and no timer is set.
    pub fn run(&mut self) {
        self.run_for(Duration::from_secs(3600));
        assert!(self.on_the_wire.is_empty(), "the link never fell silent");
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            (0..2).for_each(|host| self.drain(host));
            let arrival = self.on_the_wire.first_key_value().map(|(&(at, _), _)| at);
            let timers = self.hosts.iter().filter_map(|host| host.engine.deadline());
            let Some(next) = timers.chain(arrival).min().filter(|&next| next <= end) else { return };
            self.now = self.now.max(next);
            while let Some(entry) = self.on_the_wire.first_entry().filter(|entry| entry.key().0 <= self.now) {
                let (to, datagram) = entry.remove();
                let from = self.hosts[1 - to].address;
                self.hosts[to].engine.handle_datagram(self.now, from, 0, &datagram);
            }
            self.hosts.iter_mut().for_each(|host| host.engine.handle_timeout(self.now));
        }
    }

    /// What `host` has to send now, kept off the wire.
    pub fn capture(&mut self, host: usize) -> Vec<Vec<u8>> {
        let Host { engine, outbox, .. } = &mut self.hosts[host];
        let mut datagrams = Vec::new();
        while engine.wants_to_transmit() {
            engine.transmit(self.now, outbox);
            datagrams.extend(
                outbox.batches().flat_map(|(batch, bytes)| bytes.chunks(batch.segment_len)).map(Vec::from),
            );
            outbox.discard(outbox.batches().count());
        }
        datagrams
    }

    fn drain(&mut self, from: usize) {
        for datagram in self.capture(from) {
            let copies = 1 + usize::from(self.happens(self.faults.duplication));
            (0..copies).for_each(|_| self.launch(1 - from, datagram.clone()));
        }
        let inbound = self.on_the_wire.values().filter(|(to, _)| *to != from);
        let payload = |datagram: &[u8]| {
            crate::soft::wire::Packet::parse(datagram).map_or(0, |packet| packet.payload.len())
        };
        self.peak_charge =
            self.peak_charge.max(inbound.map(|(_, datagram)| window::charge(payload(datagram) as u32)).sum());
        let host = &mut self.hosts[from];
        let mut found = [Completion::default(); 2 * DEPTH as usize];
        let count = host.engine.poll_cq(host.cq, &mut found).unwrap();
        host.completions.extend(&found[..count]);
    }

    fn launch(&mut self, to: usize, mut datagram: Vec<u8>) {
        if self.happens(self.faults.loss) {
            return;
        }
        if self.happens(self.faults.corruption) {
            let bit = self.random.usize(..8 * datagram.len());
            datagram[bit / 8] ^= 1 << (bit % 8);
        }
        let delay = if self.happens(self.faults.reordering) { self.random.u32(2..40) } else { 1 };
        self.serial += 1;
        self.on_the_wire.insert((self.now + LATENCY * delay, self.serial), (to, datagram));
    }

    fn happens(&mut self, chance: f64) -> bool {
        self.random.f64() < chance
    }
}
