//! Fuzz tests of the control protocol: a live server and client on the soft device get mutated messages.

use super::PeerSpec;
use super::control::ControlConnection;
use super::handshake;
use super::key::Key;
use super::message::{Reply, Request};
use super::pipe::{Deadline, Duplex};
use super::server::{self, Caps, ControlAddresses, Policy};
use crate::bench::Settings;
use crate::fuzz::{Edit, assert_safe_fixes, edits, spoil, text_of};
use crate::job::{Job, JobSpec};
use crate::model::gpu::GpuChoice;
use crate::model::library::{Family, JobEnvironment, Library};
use crate::model::{
    Direction, Features, Inline, IpAndPort, Limit, Memory, MemoryKinds, Mode, Op, Pair, Plan, Target,
};
use crate::name::Name;
use crate::path::PortFilter;
use proptest::prelude::*;
use proptest::sample::select;
use rdmakit_verbs::SoftEndpoint;
use serde_json::{Value, json};
use std::io::Write;
use std::net::{Ipv4Addr, Shutdown, UdpSocket};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::thread::{JoinHandle, spawn};
use std::time::Duration;

/// The fields that decide where packets go. They are never mutated, so packets reach only the test's sockets.
#[rustfmt::skip]
const ADDRESSES: &[&str] = &[
    "gid", "gids", "soft", "device", "kind", "peer_is_soft", "client_address", "server_address", "routes",
];
#[rustfmt::skip]
const WORDS: &[&str] = &[
    "write", "read", "send", "write-imm", "fetch-add", "compare-swap", "channel", "latency", "reverse",
    "both",
    "required", "if-granted", "uc", "ud", "on-demand", "start", "stop", "finish", "pipe", "snapshot", "down",
];
const PREAMBLES: &[&[u8]] =
    &[b"rdmakit\0\x01\x01", b"rdmakit\0\xff\xff", b"rdmakit\0\x01\0", b"rrdmakit\0\0", b""];
const OPS: &[Op] = &[Op::Write, Op::Read, Op::Send, Op::WriteImm, Op::FetchAdd, Op::CompareSwap, Op::Channel];

/// A passing test never waits this out.
fn deadline() -> Deadline {
    Deadline::of(Duration::from_secs(120))
}

fn duplex(stream: UnixStream) -> Duplex {
    Duplex::of_socket(stream).unwrap()
}

/// Starts a server on a thread, which ends when the returned connection is dropped.
fn start_server(needs_proof: bool) -> (ControlConnection, JoinHandle<()>) {
    let (near, far) = UnixStream::pair().unwrap();
    let thread = spawn(move || {
        let caps = Some(Caps { memory: 8 << 20, qps: 8, time: Duration::from_secs(120) });
        let (policy, loopback) =
            (Policy { caps, needs_proof, ..Policy::default() }, Ipv4Addr::LOCALHOST.into());
        let control = handshake::as_server(duplex(far), None, deadline()).unwrap();
        if let Ok(first) = control.receive(deadline()) {
            let _ = server::serve(
                control,
                first,
                &policy,
                ControlAddresses { client: Some(loopback), server: Some(loopback) },
            );
        }
    });
    (handshake::as_client(duplex(near), None, 0, deadline()).unwrap(), thread)
}

/// The requests of a whole session, from a client whose RDMA address is the socket `hole`.
fn requests(plan: &Plan, hole: &UdpSocket) -> Value {
    let gid = "::ffff:127.0.0.1";
    let at = json!({ "device": "soft", "port": 1, "gid": gid, "gid_type": "roce-v2", "gid_index": 0,
        "pkey_index": 0, "peer_is_soft": true });
    let wiring = json!({ "mtu": 1024, "traffic_class": 0, "service_level": 0, "global": true,
        "ack_timeout": 8, "flow_label": null });
    let soft = SoftEndpoint::new(hole.local_addr().unwrap().port(), 1 << 18);
    let client = |count, target| {
        let qps = vec![[7, 0]; count];
        json!({ "lid": 0, "gid": gid, "soft": soft, "active_mtu": 1024, "responder_resources": 4, "qps": qps,
            "target": target })
    };
    let target = json!({ "address": 4096, "key": 1 });
    let instant = Duration::from_millis(1);
    let variables = [("NCCL_IB_TC".into(), "106".into())].into();
    let library = JobEnvironment { library: Library::newest(Family::ALL[0]), variables };
    json!([
        { "request": "survey", "device": "soft", "soft_if_none": true },
        { "request": "counters", "at": at },
        { "request": "port-users", "at": at },
        { "request": "open-sessions", "count": 2 },
        { "request": "library-settings", "job": library },
        { "request": "flows", "at": at, "params": wiring, "client": client(2, target.clone()), "load": {
            "labels": [1, 2], "packets": 2, "size": 64, "time": instant, "patience": instant,
            "one_by_one": false } },
        { "request": "start" },
        { "request": "finish", "sent": null },
        { "request": "trace", "at": at, "client": client(0, Value::Null), "plan": {
            "flows": [{ "label": 1, "is_bad": true, "arrives": true }], "traffic_class": 0, "routers": 0,
            "time": instant } },
        // With no target, the probe fails at once.
        { "request": "probe", "probes": [{ "at": at, "wiring": wiring, "size": 16,
            "client": client(1, Value::Null) }] },
        { "request": "send-probes" },
        { "request": "end-probes", "seen": [[1, 2]] },
        { "request": "setup", "at": at, "wiring": wiring, "plan": plan,
            "client": client(plan.qps as usize, target) },
        { "request": "start" },
        { "request": "stop" },
        { "request": "finish", "sent": null },
    ])
}

/// Small plans, in shapes that the command line would never choose.
fn plan() -> impl Strategy<Value = Plan> {
    let kind =
        (select(OPS), any::<bool>(), select(&[Direction::Forward, Direction::Reverse, Direction::Both][..]));
    let queues = (1..3u32, 1..3u32, 1..7u32, 1..7u32, 1..7u32, 1..12u32);
    let rest = (select(&[1, 7, 8, 9, 220, 1024, 4097, 70_000][..]), 1..20u64, any::<[bool; 3]>());
    (kind, queues, rest).prop_map(|(kind, queues, (size, count, [inline, events, verify]))| {
        let ((op, latency, direction), (threads, each, depth, list, signal, receives)) = (kind, queues);
        let (plain, one_way) = (op == Op::Channel, direction != Direction::Both);
        let mode = if latency && one_way { Mode::Latency } else { Mode::Bandwidth };
        let threads = if plain || mode == Mode::Latency { 1 } else { threads };
        Plan {
            mode,
            op,
            size: if op.is_atomic() { 8 } else { size },
            direction,
            limit: Limit::count(count),
            qps: if plain { 1 } else { threads * each },
            threads,
            depth,
            recv_depth: receives.min(2 * depth - 1),
            post_list: if plain { 1 } else { list.min(depth) },
            signal_every: signal.min(depth),
            inline: if inline && !op.fetches() { Inline::IfGranted } else { Inline::No },
            events: events && (op, mode) != (Op::Write, Mode::Latency),
            verify: verify.then_some(count),
            features: Features::default(),
        }
    })
}

fn spec(peer: PeerSpec) -> JobSpec {
    let pick = PortFilter { device: Some(Name::new("soft")), ..PortFilter::default() };
    let picks = Pair { local: pick.clone(), remote: pick };
    JobSpec {
        library: None,
        peer,
        picks,
        rails: Default::default(),
        mtu: None,
        traffic_class: None,
        host_arguments: String::new(),
        service_level: 0,
        flow_label: None,
        cm: false,
        gpus: Default::default(),
    }
}

/// Passes messages between a client and a server until either leaves, and mutates the answer at `turn`.
fn relay(client: UnixStream, server: ControlConnection, turn: usize, edits: &[Edit]) {
    let client = handshake::as_server(duplex(client), None, deadline()).unwrap();
    // Wrong queue pairs would only have each case wait out its retries.
    let frozen = [ADDRESSES, &["reply", "server", "servers"]].concat();
    let (mut answers, wait) = (0, Duration::from_micros(200));
    while let (Ok(request), Ok(reply)) = (client.poll::<Value>(wait), server.poll::<Value>(wait)) {
        let _ = request.map(|request| server.send(&request));
        if let Some(reply) = reply {
            let _ = client.send(&spoil::<Reply>(reply, if answers == turn { edits } else { &[] }, &frozen));
            answers += 1;
        }
    }
}

#[test]
fn a_server_without_a_capability_is_not_sent_a_plan_that_needs_it() {
    let ((server, thread), (near, far)) = (start_server(false), UnixStream::pair().unwrap());
    let as_first_release = spawn(move || {
        let client = handshake::as_server(duplex(far), None, deadline()).unwrap();
        let wait = Duration::from_micros(200);
        while let (Ok(request), Ok(reply)) = (client.poll::<Value>(wait), server.poll::<Value>(wait)) {
            let _ = request.map(|request| server.send(&request));
            if let Some(Value::Object(mut reply)) = reply {
                reply.remove("capabilities");
                let _ = client.send(&reply);
            }
        }
    });
    let gpus = Pair { local: GpuChoice::None, remote: GpuChoice::Nearest };
    let mut job = Job::start(&JobSpec { gpus, ..spec(relayed(near)) }).unwrap();
    let refusal = job.open_gpus().unwrap_err().remove(0);
    assert!(
        refusal.kind.id == "unsupported" && refusal.summary.contains("lacks `gpu-memory`"),
        "{refusal:?}"
    );
    let mut settings = Settings::new(Mode::Bandwidth, Op::Write, 4096, Limit::count(4));
    job.measure(&settings, &AtomicU64::new(0)).unwrap();
    settings.features.memory = MemoryKinds::new(Memory::Pinned, Memory::HugePages);
    let refusal = job.measure(&settings, &AtomicU64::new(0)).unwrap_err().remove(0);
    assert_eq!((refusal.kind.id, refusal.kind.outcome as u8), ("unsupported", 3));
    assert!(refusal.fix.starts_with(&format!("upgrade rdmakit on {}", crate::host::name())), "{refusal:?}");
    drop(job);
    [as_first_release, thread].into_iter().for_each(|thread| thread.join().unwrap());
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn a_server_outlives_any_requests(plan in plan(), edits in edits(WORDS)) {
        let hole = UdpSocket::bind("127.0.0.1:0").unwrap();
        let (control, server) = start_server(false);
        let requests: Vec<Request> =
            spoil(requests(&plan, &hole), &edits[..edits.len().div_ceil(3)], ADDRESSES);
        for request in requests {
            let _ = control.send(&request);
            while let Ok(Some(_)) = control.poll::<Reply>(Duration::from_millis(2)) {}
        }
        // Once this is answered, or has ended the session, all before it has been dealt with.
        let _ = control.send(&Request::Routes { to: Vec::new(), from: Vec::new() });
        while control.receive(deadline()).is_ok_and(|reply| !matches!(reply, Reply::Routes { .. })) {}
        drop(control);
        server.join().expect("the server panicked");
    }

    #[test]
    fn a_plan_that_passes_its_check_runs_to_its_count(plan in plan()) {
        assert_eq!(plan.check(), Ok(()));
        let mut session = super::ClientSession::open(&PeerSpec::Here, &Default::default()).unwrap();
        let views =
            session.survey(crate::host::inventory::Inventory::soft(), spec(PeerSpec::Here).picks).unwrap();
        let mut path = crate::path::fixtures::best(&views);
        session.attach(&mut path).unwrap();
        let measured = session.run(&path, plan.clone(), &AtomicU64::new(0)).unwrap();
        let ends = if plan.direction == Direction::Both { 2 } else { 1 };
        assert_eq!(Some(measured.completed),
            plan.limit.count.map(|count| count * ends * u64::from(plan.qps)));
    }

    #[test]
    fn a_client_outlives_any_answer(turn in 0..17usize, edits in edits(WORDS)) {
        let ((control, server), (near, far)) = (start_server(true), UnixStream::pair().unwrap());
        let relay = spawn(move || relay(far, control, turn, &edits));
        let usual = Settings::new(Mode::Bandwidth, Op::Write, 4096, Limit::count(4));
        let findings = Job::start(&spec(relayed(near))).and_then(|mut job| {
            let settings = Settings { direction: Direction::Reverse, events: true, ..usual };
            let judged = job.measure(&settings, &AtomicU64::new(0))?;
            Ok(job.review(&[judged], true))
        });
        assert_safe_fixes(&findings.unwrap_or_else(|findings| findings));
        [relay, server].into_iter().for_each(|thread| thread.join().unwrap());
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(256))]

    #[test]
    fn no_bytes_get_through_a_keyed_handshake(
        preamble in select(PREAMBLES),
        len in prop_oneof![Just(48), 0..64u16, any::<u16>()],
        rest in prop::collection::vec(any::<u8>(), 0..200),
        to_server: bool,
    ) {
        let (key, (mut stranger, victim)) = (Key::generate().unwrap(), UnixStream::pair().unwrap());
        stranger.write_all(&[preamble, &len.to_be_bytes(), &rest].concat()).unwrap();
        stranger.shutdown(Shutdown::Write).unwrap();
        let control = match to_server {
            true => handshake::as_server(duplex(victim), Some(&key), deadline()),
            false => handshake::as_client(duplex(victim), Some(&key), 16, deadline()),
        };
        assert!(control.is_err());
    }

    #[test]
    fn a_host_or_an_address_means_nothing_to_a_shell(
        text in text_of(&["a", "-", "@", "[", "]", ":", "::1", "10.0.0.2", "%", " ", ";", "$"]),
    ) {
        if let Ok(target) = text.parse::<Target>() {
            let plain = |c: char| c.is_ascii_alphanumeric() || "._-:%@".contains(c);
            assert!(target.to_string().chars().all(plain) && !target.to_string().starts_with('-'));
        }
        if let Ok(IpAndPort { ip, port: Some(port @ 1..) }) = text.parse() {
            assert_eq!(text.parse().map(|target: Target| (target.host.parse(), target.port)),
                Ok((Ok(ip), Some(port))));
        }
    }

    #[test]
    fn no_text_around_a_key_changes_it(around in prop::array::uniform2(text_of(&["\n", "\r", "#", " ", "\"",
        "RDMAKIT_KEY="]))) {
        let key = Key::generate().unwrap().reveal();
        assert!(around.join(&key).parse::<Key>().ok().is_none_or(|read| read.reveal() == key));
    }
}

/// A peer that is reached over `stream`.
fn relayed(stream: UnixStream) -> PeerSpec {
    struct OverStream(parking_lot::Mutex<ControlConnection>);

    impl super::control::Relay for OverStream {
        fn send(&self, message: Vec<u8>) -> Result<(), crate::model::ControlError> {
            self.0.lock().sender().send(&message)
        }

        fn receive(&self, wait: Duration) -> Result<Option<Vec<u8>>, crate::model::ControlError> {
            self.0.lock().poll_bytes(wait)
        }
    }
    let control = handshake::as_client(duplex(stream), None, 0, deadline()).unwrap();
    PeerSpec::Relayed(std::sync::Arc::new(OverStream(control.into())))
}
