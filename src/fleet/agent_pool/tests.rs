//! The whole coordinator against simulated ranks on a virtual clock: tests, and the benchmark that
//! `cargo xtask mesh bench_simulated` runs.
//!
//! The ranks read and write the real messages. The clock moves by their delays, by the CPU time that the
//! coordinator really takes, and by what a real [`Hub`] takes for each frame and heartbeat.

use crate::fleet::members::{self, JoinAttempt};
use crate::fleet::message::{DirectionResult, PairOutcome, Purpose};
use crate::fleet::network::Network;
use crate::fleet::tests::{member, plan};
use crate::fleet::wire::{self, Capacity, FINISH, FromAgent, Join, ToAgent};
use crate::fleet::{MeshPlan, Progress, test_hosts};
use crate::model::fleet::{Fleet, State};
use crate::model::journal::Entry;
use crate::model::run::Run;
use crate::model::{Finding, Severity};
use crate::name::Name;
use crate::peer::{Capabilities, Hub, Link, LinkEvent, LinkId, Part};
use crate::report::{Journal, saved};
use nix::time::{ClockId, clock_gettime};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

/// One way between the coordinator and a rank.
const LATENCY: Duration = Duration::from_micros(500);
/// How often a rank sends a heartbeat.
const HEARTBEAT: Duration = Duration::from_millis(400);
/// What a pair takes beyond its two measurements.
const SETUP: Duration = Duration::from_millis(150);
/// What a probe of a dead path takes, and a tunnel before it gives up its channel.
const PROBE: Duration = Duration::from_millis(2500);
const FALLBACK: Duration = Duration::from_secs(1);
/// The messages of a session that is relayed throughout.
const SESSION: usize = 48;
/// About as long as the offer of a channel.
const BODY: &[u8] = &[b'x'; 900];

fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap().into()
}

/// The CPU time of a system call with its encryption: for the least of frames, and for eight bodies.
#[derive(Clone, Copy, Debug)]
struct Cost([Duration; 2]);

impl Cost {
    fn of(self, bytes: usize) -> Duration {
        let Self([least, of_eight]) = self;
        least + of_eight.saturating_sub(least).mul_f64(bytes as f64 / (8 * BODY.len()) as f64)
    }
}

/// What a real hub takes, over TCP on loopback, to send a frame and to read all that has come on a link.
fn hub_costs() -> [Cost; 2] {
    const LINKS: usize = 64;
    const ROUNDS: usize = 20;
    let (hub, listener) = (Hub::start().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    for _ in 0..LINKS / 2 {
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (far, _) = listener.accept().unwrap();
        [&near, &far].into_iter().for_each(|end| end.set_nodelay(true).unwrap());
        for link in [Link::client(near, None), Link::server(far, None)] {
            hub.add(link.unwrap()).unwrap();
        }
    }
    let await_all = |frames: usize| {
        let (mut events, deadline) = (0, Instant::now() + Duration::from_secs(60));
        while events < frames * LINKS {
            assert!(Instant::now() < deadline, "{events} events");
            events += hub.wait(HEARTBEAT).len();
        }
    };
    await_all(1);
    let measure = |frames: usize, frame: &[u8]| {
        let mut times = [Duration::ZERO; 2];
        for _ in 0..ROUNDS {
            let before = cpu_time();
            (0..frames).for_each(|_| hub.send_to_all(frame));
            let sent = cpu_time();
            await_all(frames);
            times = [times[0] + sent - before, times[1] + cpu_time() - sent];
        }
        times.map(|time| time / (LINKS * ROUNDS) as u32)
    };
    let (least, long, several) = (measure(1, b"x"), measure(1, &BODY.repeat(8)), measure(8, BODY));
    [Cost([least[0], long[0]]), Cost([least[1], several[1]])]
}

/// The share of its rate at which a host works. With none, it is dead.
type Health = fn(usize) -> f32;

/// A test, as its client remembers it.
struct Session {
    client: LinkId,
    time: Duration,
    is_explained: bool,
    share: f32,
}

#[derive(Default)]
struct Ranks {
    /// The frames on their way to the coordinator, by their time of arrival.
    coming: BTreeMap<Duration, Vec<(LinkId, Vec<u8>)>>,
    sessions: HashMap<u64, Session>,
    messages_in: usize,
    /// The CPU time that a hub would have taken.
    hub_time: Duration,
    /// How long the coordinator has waited for the ranks.
    waited: Duration,
    /// The time up to which heartbeats have been counted.
    heartbeats: Duration,
    most_frames_with_orders: usize,
}

struct Simulation {
    health: Health,
    hosts: usize,
    sending: Cost,
    reading: Cost,
    devices: String,
    start: Instant,
    clock: Cell<Duration>,
    sent: RefCell<Vec<(LinkId, Vec<u8>)>>,
    ranks: RefCell<Ranks>,
    /// The coordinator's CPU time, and the thread's when the coordinator last got to run.
    cpu: Cell<(Duration, Duration)>,
}

impl Simulation {
    fn outcome(session: &Session) -> PairOutcome {
        let result = DirectionResult {
            state: if session.share > 0.0 { State::Measured } else { State::Blocked },
            gbps: session.share * (385.123 + (session.client % 7) as f32),
            ceiling_gbps: Some(391.7),
            slowness: (session.share < 0.6).then_some(Severity::Error),
            ..DirectionResult::default()
        };
        let (mtus, link_gbps) = (Some([rdmakit_verbs::Mtu::B4096; 2]), Some(391.7));
        PairOutcome { results: [result; 2], mtus, link_gbps, ..PairOutcome::default() }
    }

    /// Has the rank on `link` act on a message. Returns its answer, with its body and its delay.
    fn act(
        &self,
        ranks: &mut Ranks,
        link: LinkId,
        message: ToAgent,
        body: &[u8],
    ) -> Option<(Duration, Vec<u8>)> {
        let relay = |tunnel, part| Some((Duration::ZERO, wire::frame(&FromAgent::Relay(tunnel, part), BODY)));
        match message {
            ToAgent::ListPorts { .. } => {
                let ports = member(link as u32, &self.devices).host_ports?;
                let answer = FromAgent::HostPorts(ports, Capacity { cores: 64, tests: 64 });
                Some((SETUP, wire::frame(&answer, &[])))
            }
            ToAgent::Test { tunnel, task, .. } => {
                let (time, is_explained) = (2 * task.load.time, task.purpose == Purpose::Explain);
                ranks.sessions.insert(tunnel, Session { client: link, time, is_explained, share: 1.0 });
                relay(tunnel, if body.is_empty() { Part::Message(0) } else { Part::Open })
            }
            ToAgent::Relay(tunnel, part) => {
                let session = ranks.sessions.get_mut(&tunnel)?;
                session.share = session.share.min((self.health)(link));
                match part {
                    Part::Open => return relay(tunnel, Part::Accept),
                    Part::Accept if session.share == 0.0 => {
                        return relay(tunnel, Part::Message(0)).map(|(_, frame)| (FALLBACK, frame));
                    }
                    Part::Message(number) if number + 1 < SESSION => {
                        return relay(tunnel, Part::Message(number + 1));
                    }
                    _ => {}
                }
                let session = ranks.sessions.remove(&tunnel)?;
                let outcome = Self::outcome(&session).into();
                // A slow pair is measured again on more queue pairs.
                let measurements = if session.share < 0.85 { 2 } else { 1 };
                let probes = PROBE * if session.is_explained { 3 } else { 1 };
                let time = if session.share > 0.0 { SETUP + session.time * measurements } else { probes };
                Some((time, wire::frame(&FromAgent::Done(tunnel, outcome), &[])))
            }
            ToAgent::Close(_) | ToAgent::Go => None,
        }
    }

    /// Adds the coordinator's latest work to the clock.
    fn charge(&self) {
        let ((total, resumed), now) = (self.cpu.get(), cpu_time());
        self.clock.set(self.clock.get() + now - resumed);
        self.cpu.set((total + now - resumed, now));
    }
}

impl Network for Simulation {
    fn now(&self) -> Instant {
        self.start + self.clock.get()
    }

    fn send(&self, link: LinkId, frame: &[u8]) {
        self.sent.borrow_mut().push((link, frame.into()));
    }

    fn close(&self, _: LinkId) {}

    fn wait(&self, time: Duration) -> Vec<(LinkId, LinkEvent)> {
        self.charge();
        let (ranks, mut clock, mut ordered) =
            (&mut *self.ranks.borrow_mut(), self.clock.get(), HashMap::new());
        for (link, frame) in self.sent.take().into_iter().filter(|(_, frame)| frame != FINISH) {
            let cost = self.sending.of(frame.len());
            (clock, ranks.hub_time) = (clock + cost, ranks.hub_time + cost);
            let mut has_orders = false;
            for (message, body) in wire::messages(&frame).map(Result::unwrap) {
                has_orders |= matches!(message, ToAgent::Test { .. });
                if let Some((delay, answer)) = self.act(ranks, link, message, body) {
                    ranks.coming.entry(clock + 2 * LATENCY + delay).or_default().push((link, answer));
                }
            }
            let frames: &mut usize = ordered.entry(link).or_default();
            *frames += usize::from(has_orders);
            ranks.most_frames_with_orders = ranks.most_frames_with_orders.max(*frames);
        }
        let next = ranks.coming.first_key_value().map_or(Duration::MAX, |(&arrival, _)| arrival);
        if clock >= ranks.heartbeats + HEARTBEAT {
            // The coordinator sends at most two for every five that it gets.
            let cost = (self.reading.of(0) + self.sending.of(0) * 2 / 5) * self.hosts as u32;
            (clock, ranks.hub_time, ranks.heartbeats) =
                (clock + cost, ranks.hub_time + cost, ranks.heartbeats + HEARTBEAT);
        }
        let wait = next.saturating_sub(clock).min(time);
        (clock, ranks.waited) = (clock + wait, ranks.waited + wait);
        let later = ranks.coming.split_off(&(clock + Duration::from_nanos(1)));
        let arrived = std::mem::replace(&mut ranks.coming, later).into_values().flatten();
        let mut bytes_by_link = HashMap::<_, usize>::new();
        let arrived =
            arrived.inspect(|(link, frame)| *bytes_by_link.entry(*link).or_default() += frame.len());
        let events: Vec<_> = arrived.map(|(link, frame)| (link, LinkEvent::Message(frame))).collect();
        let cost: Duration = bytes_by_link.into_values().map(|bytes| self.reading.of(bytes)).sum();
        ranks.hub_time += cost;
        ranks.messages_in += events.len();
        self.clock.set(clock + cost);
        self.cpu.set((self.cpu.get().0, cpu_time()));
        events
    }

    fn quiet_links(&self, _: Duration) -> Vec<LinkId> {
        Vec::new()
    }

    fn last_stall(&self) -> Option<(Instant, Duration)> {
        None
    }
}

/// Keeps what a run announces, and writes its journal.
#[derive(Default)]
struct Output<W> {
    announced: RefCell<Vec<String>>,
    journal: Journal,
    json: RefCell<W>,
}

impl<W: Write> Progress for Output<W> {
    fn announce(&self, text: &str) {
        self.announced.borrow_mut().push(text.into());
    }

    fn keeps_journal(&self) -> bool {
        true
    }

    fn record(&self, entries: &mut dyn Iterator<Item = Entry>) {
        self.journal.write(entries, &mut *self.json.borrow_mut()).unwrap();
    }
}

/// Runs `mesh --json` with the usual load.
fn simulate<W: Write>(
    hosts: u32,
    rails: u32,
    quick: bool,
    health: Health,
    output: &Output<W>,
) -> (Simulation, Run) {
    let devices = (0..rails).map(|rail| format!("mlx5_{rail}")).collect::<Vec<_>>().join(" ");
    let (clock, sent, ranks) = Default::default();
    let [sending, reading] = hub_costs();
    let cpu = Cell::new((Duration::ZERO, cpu_time()));
    let network = Simulation {
        health,
        hosts: hosts as usize,
        sending,
        reading,
        devices,
        start: Instant::now(),
        clock,
        sent,
        ranks,
        cpu,
    };
    let attempt = |rank: u32| {
        let (name, capabilities) = (Name::new(&format!("n{rank}")), Capabilities::for_mesh());
        let (job, machine, address) = (String::new(), name.to_string(), Some([10, 0, 0, 1].into()));
        let join = Join { rank, size: hosts, job, name: name.clone(), machine, address, capabilities };
        JoinAttempt { name, joined: Ok((rank as LinkId, join)) }
    };
    let mut plan = MeshPlan { quick, ..plan() };
    plan.load.time = Duration::from_millis(250);
    let hosts = members::of((0..hosts).map(attempt).collect(), "n0");
    let (fleet, findings): (Fleet, Vec<Finding>) =
        test_hosts(hosts, &network, network.start, &plan, output).unwrap();
    let mut run = Run::new("mesh");
    (run.fleet, run.findings) = (Some(fleet), findings.into_iter().map(Into::into).collect());
    output.journal.finish(&run, &mut *output.json.borrow_mut()).unwrap();
    network.charge();
    (network, run)
}

fn culprits(run: &Run) -> Vec<String> {
    run.fleet.as_ref().unwrap().culprits.iter().map(|culprit| culprit.describe()).collect()
}

fn pairs(run: &Run) -> usize {
    run.fleet.as_ref().unwrap().pairs.cells.len() / 2
}

const HEALTHY: Health = |_| 1.0;
const ONE_DEAD: Health = |host| if host == 5 { 0.0 } else { 1.0 };
const DEAD_AND_SLOW: Health = |host| if host == 11 { 0.3 } else { ONE_DEAD(host) };

#[test]
fn a_round_is_one_frame_of_orders_and_a_pair_three_exchanges() {
    let (network, run) = simulate(16, 8, false, HEALTHY, &Output::<io::Sink>::default());
    let ranks = network.ranks.borrow();
    assert_eq!((pairs(&run), ranks.most_frames_with_orders), (8 * 120, 1));
    assert_eq!(ranks.messages_in, 16 + 3 * pairs(&run));
}

#[test]
fn a_dead_host_leaves_the_schedule() {
    let (_, run) = simulate(20, 2, false, ONE_DEAD, &Output::<io::Sink>::default());
    assert_eq!(culprits(&run), ["n5"]);
    assert!(pairs(&run) <= 2 * (19 * 18 / 2 + 3), "{} pairs", pairs(&run));
}

#[test]
fn the_page_of_a_large_fleet_is_small_and_leads_with_culprits_and_rails() {
    let (_, run) = simulate(256, 8, true, ONE_DEAD, &Output::<io::Sink>::default());
    let page = crate::report::page_of(&run);
    let headings: Vec<_> = page.split("<h2>").skip(1).filter_map(|rest| rest.split('<').next()).collect();
    assert_eq!(headings[..3], ["Culprits", "Hosts and rails", "Findings"]);
    assert!(page.len() < 1 << 20, "{} bytes", page.len());
}

#[test]
fn a_slow_host_does_not_lengthen_every_round() {
    let slow: Health = |host| if host == 11 { 0.3 } else { 1.0 };
    let [healthy, slow] = [HEALTHY, slow].map(|health| {
        let (network, _) = simulate(64, 1, false, health, &Output::<io::Sink>::default());
        // The time that this machine took is left out.
        network.ranks.borrow().waited.as_secs_f64()
    });
    assert!(slow < 1.3 * healthy, "{slow} s and {healthy} s");
}

#[test]
fn a_long_run_says_so_and_a_journal_that_is_cut_anywhere_opens() {
    let output = Output::<Vec<u8>>::default();
    let (_, run) = simulate(200, 1, false, DEAD_AND_SLOW, &output);
    let announced = output.announced.take();
    assert!(announced[0].contains("about 2 min") && announced[0].contains("--quick"), "{announced:?}");
    let json = output.json.take();
    let whole = serde_json::from_slice::<serde_json::Value>(&json).unwrap();
    assert_eq!(whole["pairs"].as_array().unwrap().len(), 2 * pairs(&run));
    for text in [&json, &serde_json::to_vec_pretty(&whole).unwrap()] {
        assert_eq!(serde_json::json!(saved::read(&text[..]).unwrap()), serde_json::json!(run));
    }
    let mut counts = Vec::new();
    for cut in [json.len() / 40, json.len() / 10, json.len() - 9] {
        let line = json[..1000].iter().rposition(|&byte| byte == b'\n').unwrap() + 1;
        let text = [&json[..line], b"round 9 of 199\n", &json[line..cut], b"srun: error: killed\n"].concat();
        let shown = saved::read(&text[..]).unwrap();
        assert_eq!(culprits(&shown), ["n5", "n11"]);
        assert!(shown.findings.iter().any(|finding| finding.id == "interrupted"));
        counts.push(pairs(&shown));
    }
    assert!(counts[0] > 500 && counts[0] < counts[1] && counts[2] == pairs(&run), "{counts:?}");
}

/// `RDMAKIT_SIMULATE` is the hosts, the rails, and `quick` or `all`. It prints one line of JSON.
#[test]
#[ignore = "a benchmark, which `cargo xtask mesh bench_simulated` runs"]
fn benchmark() {
    let setting = std::env::var("RDMAKIT_SIMULATE").unwrap_or("64 8 quick".into());
    let [hosts, rails, mode] = setting.split(' ').collect::<Vec<_>>()[..] else { panic!("{setting}") };
    let (file, quick) = (tempfile::NamedTempFile::new().unwrap(), mode == "quick");
    // All pairs make gigabytes of JSON, which are not kept.
    let json: Box<dyn Write> = if quick { Box::new(file.reopen().unwrap()) } else { Box::new(io::sink()) };
    let output = Output { announced: Default::default(), journal: Journal::default(), json: json.into() };
    let (network, run) =
        simulate(hosts.parse().unwrap(), rails.parse().unwrap(), quick, DEAD_AND_SLOW, &output);
    assert_eq!(culprits(&run), ["n5", "n11"]);
    let opening = Instant::now();
    if quick {
        assert_eq!(pairs(&saved::open(file.path()).unwrap()), pairs(&run));
    }
    let opening = opening.elapsed();
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    let cpu = network.cpu.get().0 + network.ranks.borrow().hub_time;
    let figures = serde_json::json!({
        "hub": format!("{:?} to send, {:?} to read", network.sending.0, network.reading.0),
        "json_mib": file.as_file().metadata().unwrap().len() >> 20,
        "open_seconds": opening.as_secs_f64(),
        "pairs": pairs(&run),
        "seconds": network.clock.get().as_secs_f64(),
        "cpu_ms_per_pair": 1e3 * cpu.as_secs_f64() / pairs(&run) as f64,
        "peak_mib": peak.unwrap().parse::<u64>().unwrap() >> 10,
        "page_kib": crate::report::page_of(&run).len() >> 10,
    });
    println!("\n{figures}");
}
