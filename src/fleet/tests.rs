//! Tests of `mesh`'s schedule and verdicts, on simulated fleets with planted faults.

use super::message::{DirectionResult, PairOutcome, Purpose};
use super::tester::{PairTester, Test};
use super::*;
use crate::diagnose::hosts_to_pull;
use crate::diagnose::kinds::*;
use crate::host::inventory::Inventory;
use crate::model::fleet::State;
use crate::model::{ControlError, PcieCause, Severity, Verdict};
use crate::path::fixtures::roce;
use rdmakit_verbs::{LinkLayer, Mtu, PortState};
use std::collections::HashSet;
use std::time::Duration;

mod schedule;

const CEILING: f32 = 92.6;

/// `devices` are names, with `!` before one that is down. Device `b` is on 10.1/16 and the others are not.
pub(super) fn member(index: u32, devices: &str) -> Member {
    let port = |word: &str| {
        let name = word.trim_start_matches('!');
        let mut port = roce(name, 1, &[if name == "b" { "10.1.0.1" } else { "10.0.0.1" }]);
        port.state = if name == word { PortState::Active } else { PortState::Down };
        port
    };
    let name = Name::new(&format!("n{index}"));
    let inventory = Inventory {
        host: name.clone(),
        ports: devices.split(' ').map(port).collect(),
        obstacles: Vec::new(),
        addresses_withheld: false,
    };
    Member { joined: true, host_ports: Some(inventory), ..Member::new(name) }
}

/// A direction of a pair, in the circumstances of one test.
struct Flow<'a> {
    from: u32,
    to: u32,
    rail: &'a str,
    /// How many pairs run at once.
    pairs_at_once: usize,
    rails_at_once: usize,
    /// The number of the batch of tests, from 1.
    batch: usize,
}

/// The share of the healthy figure that a flow gets; with none, nothing arrives.
type Fabric<'a> = &'a dyn Fn(&Flow<'_>) -> f32;

/// What a client reports in place of figures.
type PlantedCause = fn(&Flow<'_>) -> Option<Finding>;

#[derive(Clone, Copy, Default)]
struct Quirks {
    /// A host whose link has half the rate of the rest.
    half_rate: Option<u32>,
    /// A host that keeps no class lossless.
    without_pfc: Option<u32>,
    /// The devices have no ceiling.
    is_software: bool,
    /// What a load takes beyond its second of traffic.
    overhead: Duration,
}

struct Simulation<'a> {
    fabric: Fabric<'a>,
    planted_cause: PlantedCause,
    quirks: Quirks,
    /// A host, and after how many batches it dies.
    dies: Option<(u32, usize)>,
    /// After how many batches a signal stops the run.
    stops: usize,
    batches: usize,
    members: Vec<Member>,
}

/// Shows nothing.
pub(super) struct Silence;

impl Progress for Silence {}

impl PairTester for Simulation<'_> {
    fn members(&self) -> &[Member] {
        &self.members
    }

    fn is_stopped(&self) -> bool {
        self.batches >= self.stops
    }

    fn is_one_machine(&self) -> bool {
        false
    }

    fn tests_for_each_host(&self) -> usize {
        8
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn test(&mut self, tests: &[Test<'_>]) -> (Vec<Option<PairOutcome>>, Duration) {
        if self.is_stopped() {
            return (vec![None; tests.len()], Duration::ZERO);
        }
        self.batches += 1;
        if let Some((host, _)) = self.dies.filter(|&(_, after)| self.batches > after) {
            self.members[host as usize].gone = Some(crate::diagnose::connect::lost(&ControlError::Silent));
        }
        let mut busy = HashSet::new();
        for test in tests.iter().filter(|test| test.purpose != Purpose::Incast) {
            assert!(test.ends.iter().all(|&host| busy.insert((test.rail.0, host))));
        }
        let rails_at_once = tests.chunk_by(|a, b| a.rail.0 == b.rail.0).count();
        let outcome = |&Test { rail: (_, rail), ends: [a, b], .. }: &Test<'_>| {
            let (pairs_at_once, batch) = (tests.len(), self.batches);
            let flow = |from, to| Flow { from, to, rail: &rail.name, pairs_at_once, rails_at_once, batch };
            if let Some(cause) = (self.planted_cause)(&flow(a, b)) {
                return Some(PairOutcome { causes: vec![cause.into()], ..PairOutcome::default() });
            }
            let shares = [flow(a, b), flow(b, a)].map(|flow| (self.fabric)(&flow));
            let rate = share(self.quirks.half_rate.is_some_and(|host| [a, b].contains(&host)), 0.5);
            let results = shares.map(|share| DirectionResult {
                state: match share {
                    0.0 => State::Blocked,
                    _ if shares.contains(&0.0) => State::Unanswered,
                    _ => State::Measured,
                },
                gbps: rate * share * (90.0 - ((a + b) % 5) as f32 * 0.3),
                ceiling_gbps: (!self.quirks.is_software).then_some(rate * CEILING),
                slowness: (share < 0.85 && !self.quirks.is_software).then_some(if share < 0.6 {
                    Severity::Error
                } else {
                    Severity::Warning
                }),
                others_gbps: 0.0,
                unjudged: false,
            });
            let bytes = (results[0].gbps * 1e9 / 8.0) as u64;
            [a, b].iter().all(|&end| self.members[end as usize].is_present()).then(|| PairOutcome {
                results,
                bytes,
                link_gbps: Some(rate * CEILING),
                traffic_class: self.quirks.without_pfc.map(|host| 106 * u8::from(![a, b].contains(&host))),
                ..PairOutcome::default()
            })
        };
        (tests.iter().map(outcome).collect(), Duration::from_secs(1) + self.quirks.overhead)
    }
}

struct Setup {
    members: Vec<Member>,
    plan: MeshPlan,
    dies: Option<(u32, usize)>,
    stops: usize,
    planted_cause: PlantedCause,
    quirks: Quirks,
}

pub(super) fn plan() -> MeshPlan {
    let load = Load {
        events: false,
        size: 65_536,
        time: Duration::ZERO,
        mtu: None,
        traffic_class: None,
        flows: Default::default(),
        service_level: 0,
        library: None,
        min_gbps: None,
        gpus: Default::default(),
    };
    MeshPlan {
        job: None,
        rails: RailFilter::default(),
        load,
        quick: false,
        many_to_one: None,
        parallel: None,
        retests: 200,
    }
}

fn fleet(hosts: u32, devices: &str) -> Setup {
    Setup {
        members: (0..hosts).map(|index| member(index, devices)).collect(),
        plan: plan(),
        dies: None,
        stops: usize::MAX,
        planted_cause: |_| None,
        quirks: Quirks::default(),
    }
}

impl Setup {
    fn quick(mut self, quick: bool) -> Self {
        self.plan.quick = quick;
        self
    }

    fn run(self, fabric: Fabric<'_>) -> (Fleet, Vec<Finding>) {
        let Self { members, plan, dies, stops, planted_cause, quirks } = self;
        let (target, rails) = (plan.many_to_one.as_ref().map(|_| 0), rails::find(&members, &plan.rails));
        let mut tester = Simulation { fabric, planted_cause, quirks, dies, stops, batches: 0, members };
        let (matrices, notes) = fleet_test::run(&mut tester, rails, &plan, target, &Silence);
        let (fleet, findings) = summary::of(&tester.members, matrices, &plan, tester.is_stopped());
        (fleet, [findings, notes].concat())
    }

    /// The culprits in order, and then the ids of all findings.
    fn verdict(self, fabric: Fabric<'_>) -> (Vec<String>, Vec<&'static str>) {
        let (fleet, findings) = self.run(fabric);
        let mut culprits: Vec<_> = fleet.culprits.iter().map(|culprit| culprit.describe()).collect();
        culprits.sort();
        (culprits, findings.iter().map(|finding| finding.kind.id).collect())
    }
}

fn share(hit: bool, share: f32) -> f32 {
    if hit { share } else { 1.0 }
}

impl Flow<'_> {
    fn joins(&self, a: u32, b: u32) -> bool {
        [(a, b), (b, a)].contains(&(self.from, self.to))
    }

    fn touches(&self, host: u32) -> bool {
        self.from == host || self.to == host
    }
}

type Fault = fn(&Flow<'_>) -> f32;

/// For twelve hosts or more, with the culprit that each should yield.
const FAULTS: [(Fault, &str); 6] = [
    (|flow| share(flow.from == 4 || flow.to == 4, 0.3), "n4"),
    (|flow| share(flow.to == 5, 0.7), "n5, receiving"),
    (|flow| share(flow.from == 6, 0.0), "n6, sending"),
    (|flow| share((flow.from, flow.to) == (8, 7), 0.0), "n8 -> n7"),
    (|flow| share(flow.from.min(flow.to) == 9 && flow.from.max(flow.to) == 10, 0.4), "n9 <-> n10"),
    (|flow| share((flow.from < 3) != (flow.to < 3), 0.0), "n[0-2] <-> "),
];

fn names_exactly(found: &[String], expected: &[&str]) -> bool {
    let is = |found: &String, expected: &str| {
        found == expected || expected.ends_with(' ') && found.starts_with(expected)
    };
    found.len() == expected.len()
        && expected.iter().all(|expected| found.iter().any(|found| is(found, expected)))
}

#[test]
fn faults_alone_and_in_twos_yield_exactly_their_culprits() {
    for (hosts, dies) in [(12, None), (13, None), (33, None), (12, Some((11, 10)))] {
        for (index, (first, one)) in FAULTS.iter().enumerate() {
            for (second, other) in &FAULTS[index..] {
                let (found, _) =
                    Setup { dies, ..fleet(hosts, "a") }.verdict(&|flow| first(flow).min(second(flow)));
                let mut expected = vec![*one, *other];
                expected.dedup();
                expected.extend(dies.map(|_| "n11"));
                assert!(names_exactly(&found, &expected), "{hosts} hosts: {found:?}, not {expected:?}");
            }
        }
    }
}

#[test]
fn a_quick_run_finds_hosts_and_splits_and_blames_nobody_else() {
    for hosts in (12..70).chain([500]) {
        for faults in [&[0, 1][..], &[2, 5], &[0, 5], &[]] {
            let fabric =
                |flow: &Flow<'_>| faults.iter().map(|&index| FAULTS[index].0(flow)).fold(1.0, f32::min);
            let (found, _) = fleet(hosts, "a").quick(true).verdict(&fabric);
            let expected: Vec<_> = faults.iter().map(|&index| FAULTS[index].1).collect();
            assert!(names_exactly(&found, &expected), "{hosts} hosts: {found:?}, not {expected:?}");
        }
        let (found, _) =
            fleet(hosts, "a").quick(true).verdict(&|flow| share(flow.from % 2 != flow.to % 2, 0.0));
        assert!(
            matches!(&found[..], [split] if split.matches(',').count() == hosts as usize - 2),
            "{hosts} hosts: {found:?}"
        );
    }
}

#[test]
fn a_small_fleet_blames_no_more_than_it_can_know() {
    let slow = |flow: &Flow<'_>| share(flow.from == 1, 0.3);
    assert_eq!(fleet(2, "a").verdict(&slow).0, ["n1 -> n0"]);
    assert_eq!(fleet(3, "a").verdict(&slow).0, ["n1, sending"]);
    assert_eq!(fleet(3, "a").verdict(&|flow| share(flow.from == 1 || flow.to == 1, 0.3)).0, ["n1"]);
}

#[test]
fn what_all_hosts_share_is_blamed_on_none() {
    assert_eq!(fleet(8, "a").verdict(&|_| 1.0), (vec![], vec![]));
    assert_eq!(fleet(8, "a").verdict(&|_| 0.0), (vec![], vec!["transfer-failed"]));
    assert_eq!(fleet(8, "a").verdict(&|_| 0.7), (vec![], vec!["bandwidth-low"]));
    assert_eq!(
        fleet(8, "a").verdict(&|flow| share(flow.pairs_at_once > 1, 0.5)),
        (vec![], vec!["passes-alone"])
    );
    assert_eq!(fleet(8, "a").verdict(&|flow| 0.7 * share(flow.from == 2, 0.3)).0, ["n2, sending"]);
}

#[test]
fn a_host_that_is_bad_only_in_company_is_cleared() {
    for bad in [0.0, 0.3] {
        let fabric = |flow: &Flow<'_>| share(flow.from == 2 && flow.pairs_at_once > 1, bad);
        assert_eq!(fleet(8, "a").verdict(&fabric), (vec![], vec!["passes-alone"]));
        let mut hurried = fleet(8, "a");
        hurried.plan.retests = 0;
        assert_eq!(hurried.verdict(&fabric), (vec![], vec!["suspects-unconfirmed"]));
    }
}

#[test]
fn one_rail_is_a_port_and_all_rails_are_the_host() {
    let mut setup = fleet(8, "a b");
    setup.members[7] = member(7, "b");
    let (found, _) = setup.verdict(&|flow| share(flow.from == 1 || flow.to == 2 && flow.rail == "b/1", 0.0));
    assert_eq!(found, ["n1, sending", "n2, receiving, on rail b/1", "n7, on rail a/1"]);
}

#[test]
fn hosts_that_differ_are_reported_and_not_blamed() {
    let mut setup = fleet(8, "a");
    for (index, member) in setup.members.iter_mut().enumerate() {
        let port = &mut member.host_ports.as_mut().unwrap().ports[0];
        port.firmware = Some(if index < 2 { "22.31" } else { "22.39" }.into());
        port.active_mtu = if index == 3 { Mtu::B512 } else { Mtu::B1024 };
        port.data_gbps = Some(if index == 4 { 200.0 } else { 100.0 });
        port.pcie = Some(crate::model::PcieLink {
            function: Name::new("f"),
            lanes: if index == 5 { 8 } else { 16 },
            speed: 16.0,
        });
    }
    let (fleet, findings) = setup.run(&|_| 1.0);
    let summaries: Vec<_> =
        findings.iter().map(|finding| finding.summary.split(" on rail").next().unwrap()).collect();
    assert_eq!(
        summaries,
        ["the rate of n4", "the PCIe link of n5", "the MTU of n3", "the firmware of n[0-1]"]
    );
    assert!(fleet.culprits.is_empty());
}

#[test]
fn many_senders_are_judged_by_their_sum() {
    let run_incast = |each: f32| {
        let mut setup = fleet(9, "a");
        setup.plan.many_to_one = Some(Name::new("n0"));
        setup.verdict(&|flow| share(flow.pairs_at_once == 8, each)).1
    };
    assert_eq!((run_incast(0.12), run_incast(0.04)), (vec![], vec!["incast-collapse"]));
}

#[test]
fn wrong_bytes_and_a_failed_adapter_are_never_cleared() {
    let with = |planted_cause: PlantedCause| Setup { planted_cause, ..fleet(8, "a") };
    let once: PlantedCause = |flow| {
        (flow.joins(2, 5) && flow.pairs_at_once > 1).then(|| DATA_CORRUPTION.error(Side::Path, "byte 7"))
    };
    assert_eq!(with(once).verdict(&|_| 1.0), (vec!["n2 <-> n5".into()], vec!["data-corruption"]));
    let (fleet, findings) = with(once).run(&|_| 1.0);
    assert!(findings[0].severity == Severity::Error && findings[0].evidence[0].ends_with("byte 7"));
    assert_eq!(fleet.pairs.cells.iter().filter(|cell| cell.verdict == Verdict::Fail).count(), 2);

    let under_load: PlantedCause =
        |flow| (flow.touches(2) && flow.pairs_at_once > 1).then(|| DATA_CORRUPTION.error(Side::Path, ""));
    let always: PlantedCause = |flow| flow.touches(2).then(|| DATA_CORRUPTION.error(Side::Path, ""));
    for planted_cause in [under_load, always] {
        assert_eq!(with(planted_cause).verdict(&|_| 1.0), (vec!["n2".into()], vec!["data-corruption"]));
    }
    let reset: PlantedCause = |flow| {
        let side = if flow.from == 5 { Side::Local } else { Side::Remote };
        (flow.joins(2, 5) && flow.pairs_at_once > 1).then(|| ADAPTER_FAULT.error(side, ""))
    };
    assert_eq!(with(reset).verdict(&|_| 1.0), (vec!["n5".into()], vec!["adapter-fault"]));
}

#[test]
fn a_pair_that_passes_alone_keeps_its_cause() {
    let planted_cause: PlantedCause = |flow| {
        (flow.joins(2, 5) && flow.pairs_at_once > 1)
            .then(|| LINK_FLAP_ERRORS.error(Side::Local, "it flapped"))
    };
    let (_, findings) = Setup { planted_cause, ..fleet(8, "a") }.run(&|_| 1.0);
    assert!(
        findings[0].kind == &PASSES_ALONE
            && findings[0].evidence[1].ends_with("link-flap-errors: it flapped"),
        "{findings:?}"
    );
}

#[test]
fn a_warning_hides_no_error() {
    let fails_at = |setup: Setup, fabric: Fabric<'_>, words: &str| {
        let (fleet, findings) = setup.run(fabric);
        assert_eq!((hosts_to_pull(&fleet).as_str(), findings.len()), ("n1", 1), "{findings:?}");
        assert!(
            findings[0].severity == Severity::Error && findings[0].summary.contains(words),
            "{findings:?}"
        );
    };
    fails_at(
        fleet(8, "a b"),
        &|flow| share(flow.touches(1), if flow.rail == "a/1" { 0.8 } else { 0.2 }),
        "19%",
    );
    fails_at(fleet(8, "a"), &|flow| share(flow.to == 1, 0.8) * share(flow.from == 1, 0.2), "19%");
    fails_at(
        fleet(8, "a"),
        &|flow| share(flow.touches(1), if flow.joins(1, 4) { 0.2 } else { 0.8 }),
        "only 18.0",
    );
    let mut floored = fleet(8, "a");
    floored.plan.load.min_gbps = Some(65.0);
    fails_at(floored, &|flow| share(flow.to == 1, 0.8) * share(flow.from == 1, 0.7), "--min-gbps");
}

#[test]
fn a_slower_link_is_held_to_its_own_ceiling() {
    let mixed = || {
        let mut setup = fleet(8, "a");
        setup.quirks.half_rate = Some(0);
        setup.members[0].host_ports.as_mut().unwrap().ports[0].data_gbps = Some(50.0);
        setup
    };
    assert_eq!(mixed().verdict(&|_| 1.0), (vec![], vec!["hosts-differ"]));
    assert_eq!(mixed().run(&|flow| share(flow.touches(0), 0.8)).1[0].severity, Severity::Warning);
    let mut receiving = mixed();
    receiving.plan.many_to_one = Some(Name::new("n0"));
    assert_eq!(receiving.verdict(&|flow| share(flow.pairs_at_once == 7, 0.14)).1, ["hosts-differ"]);
}

#[test]
fn half_a_fleet_that_is_slow_is_named() {
    for (hosts, quick, slow) in [(8, false, "n[4-7]"), (64, false, "n[28-63]"), (64, true, "n[28-63]")] {
        let first = if hosts == 8 { 4 } else { 28 };
        let (fleet, _) =
            fleet(hosts, "a").quick(quick).run(&|flow| share(flow.from.max(flow.to) >= first, 0.3));
        assert_eq!(hosts_to_pull(&fleet), slow, "{hosts} hosts, quick: {quick}");
    }
}

#[test]
fn a_few_good_pairs_in_a_slow_fleet_single_nobody_out() {
    let near_the_line = |flow: &Flow<'_>| if flow.from.max(flow.to) < 3 { 0.86 } else { 0.82 };
    assert_eq!(fleet(8, "a").verdict(&near_the_line), (vec![], vec!["bandwidth-low"]));
    let thin_uplinks = |flow: &Flow<'_>| share(flow.from / 4 != flow.to / 4 && flow.pairs_at_once > 1, 0.5);
    assert_eq!(fleet(32, "a").verdict(&thin_uplinks), (vec![], vec!["passes-alone"]));
}

#[test]
fn of_two_hosts_the_one_that_lost_a_device_is_the_culprit() {
    let setup = Setup { members: vec![member(0, "a b"), member(1, "a")], ..fleet(2, "a") };
    assert_eq!(setup.verdict(&|_| 1.0), (vec!["n1, on rail b/1".into()], vec!["rail-missing"]));
}

#[test]
fn a_slow_start_is_no_collapse() {
    let mut setup = fleet(9, "a");
    (setup.plan.many_to_one, setup.quirks.overhead) = (Some(Name::new("n0")), Duration::from_secs(2));
    assert_eq!(setup.verdict(&|flow| share(flow.pairs_at_once == 8, 0.12)).1, [""; 0]);
}

/// A fleet whose first hosts ssh could not reach, each with ssh's last words.
fn without_logins(hosts: u32, said: &[&str]) -> (Fleet, Vec<Finding>) {
    let mut setup = fleet(hosts, "a");
    for (index, (member, said)) in setup.members.iter_mut().zip(said).enumerate() {
        let why = SSH_FAILED.error(Side::Remote, format!("ssh could not log in to {}", member.name));
        member.gone = Some(why.evidence(format!("{} (10.0.0.{index}): {said}", member.name)));
        (member.joined, member.host_ports) = (false, None);
    }
    setup.run(&|_| 1.0)
}

#[test]
fn a_fleet_that_never_met_has_no_culprits() {
    for hosts in [3, 4] {
        let (fleet, findings) = without_logins(hosts, &["No route to host"; 3]);
        assert!(fleet.culprits.is_empty() && findings[0].summary.starts_with("n[0-2]: ssh"), "{findings:?}");
    }
    assert_eq!(hosts_to_pull(&without_logins(5, &["No route to host"; 3]).0), "n[0-2]");
}

#[test]
fn a_login_that_fails_on_the_coordinators_side_blames_nobody() {
    for said in ["ssh: Could not resolve hostname", "Host key verification failed.", "Permission denied"] {
        let (fleet, findings) = without_logins(5, &[said]);
        assert!(fleet.culprits.is_empty() && findings[0].summary.starts_with("n0: "), "{findings:?}");
    }
}

#[test]
fn logins_that_fail_differently_are_told_apart() {
    let (_, findings) = without_logins(8, &["Permission denied", "No route to host", "Permission denied"]);
    let reported: Vec<_> = findings
        .iter()
        .map(|finding| (finding.summary.split(':').next().unwrap(), finding.evidence[0].as_str()))
        .collect();
    assert_eq!(
        reported,
        [("n1", "n1 (10.0.0.1): No route to host"), ("n[0,2]", "n0 (10.0.0.0): Permission denied")]
    );
}

#[test]
fn a_setting_is_no_reason_to_pull_a_host() {
    let limited: PlantedCause = |flow| flow.touches(2).then(|| MEMLOCK_LIMIT.error(Side::Both, ""));
    let unable: PlantedCause = |flow| flow.touches(2).then(|| UNSUPPORTED.error(Side::Both, ""));
    for planted_cause in [limited, unable] {
        let (record, findings) = Setup { planted_cause, ..fleet(8, "a") }.run(&|_| 1.0);
        assert_eq!((record.culprits[0].host.as_str(), hosts_to_pull(&record).as_str()), ("n2", ""));
        assert!(!findings[0].fix.contains("cable"), "{findings:?}");
    }
    let (_, ids) =
        Setup { planted_cause: unable, ..fleet(8, "a") }.verdict(&|flow| share(flow.from == 6, 0.0));
    assert_eq!(ids, ["transfer-failed", "unsupported"]);
}

#[test]
fn a_rail_that_every_host_has_lost_is_no_pass() {
    let (_, findings) = fleet(4, "a !b").run(&|_| 1.0);
    let [down] = &findings[..] else { panic!("{findings:?}") };
    assert_eq!(
        (down.kind, down.severity, down.evidence[0].as_str()),
        (&PORT_DOWN, Severity::Error, "b/1: n[0-3]")
    );
    let mut one_spare = fleet(4, "a");
    one_spare.members[0] = member(0, "a !b");
    assert_eq!(one_spare.run(&|_| 1.0).1[0].severity, Severity::Warning);
    let with = |change: fn(&mut Inventory)| {
        let mut setup = fleet(4, "a !b");
        setup.members.iter_mut().flat_map(|member| &mut member.host_ports).for_each(change);
        setup.verdict(&|_| 1.0).1
    };
    fn unmanaged(host_ports: &mut Inventory) {
        let port = &mut host_ports.ports[1];
        (port.link_layer, port.state) = (LinkLayer::Infiniband, PortState::Init);
    }
    assert_eq!(with(unmanaged), ["no-subnet-manager"]);
    let no_address = with(|host_ports| host_ports.ports[1].gids.truncate(2));
    let management = with(|host_ports| {
        unmanaged(host_ports);
        host_ports.ports[1].management = true;
    });
    assert_eq!((no_address, management), (vec!["port-untested"], vec![]));
}

#[test]
fn a_host_that_was_tested_outside_the_lossless_class_is_named() {
    let quirks = Quirks { without_pfc: Some(0), ..Quirks::default() };
    let (fleet, findings) = Setup { quirks, ..fleet(6, "a") }.run(&|_| 1.0);
    let summaries: Vec<_> = findings.iter().map(|finding| finding.summary.as_str()).collect();
    assert_eq!(summaries, ["the traffic class of n0 on rail a/1 differs from the rest"]);
    assert_eq!(fleet.rails[0].traffic_class, Some(106));
}

#[test]
fn an_infiniband_rail_that_is_down_needs_no_address_to_be_missed() {
    let worst = |working: u32, guid_of_b: u64| {
        let mut setup = fleet(8, "a !b");
        (0..working).for_each(|index| setup.members[index as usize] = member(index, "a b"));
        for inventory in setup.members.iter_mut().flat_map(|member| &mut member.host_ports) {
            for (port, guid) in inventory.ports.iter_mut().zip([0x100, guid_of_b]) {
                (port.link_layer, port.node_guid) = (LinkLayer::Infiniband, guid);
            }
        }
        let findings = setup.run(&|_| 1.0).1;
        findings.iter().map(|finding| (finding.severity, finding.kind.id)).max().unwrap()
    };
    assert_eq!(worst(2, 0x200), (Severity::Error, "port-down"));
    assert_eq!(worst(0, 0x200), (Severity::Warning, "port-untested"));
    // The second port of a card is often left without a cable.
    assert_eq!([worst(0, 0x101), worst(1, 0x101)], [(Severity::Note, "port-untested"); 2]);
    let mut one_cable_more = fleet(4, "a !b");
    let down = one_cable_more.members.iter_mut().flat_map(|member| &mut member.host_ports);
    down.for_each(|inventory| inventory.ports[1].gids.truncate(2));
    one_cable_more.members[0] = member(0, "a b");
    assert!(one_cable_more.run(&|_| 1.0).1.iter().all(|finding| finding.severity == Severity::Note));
}

#[test]
fn the_retest_of_a_slow_sender_runs_on_that_host() {
    for slow in 0..4 {
        let (_, findings) = fleet(4, "a").run(&|flow| share(flow.from == slow, 0.3));
        assert!(findings[0].fix.contains(&format!("on n{slow}: `rdmakit check")), "{findings:?}");
    }
}

#[test]
fn a_pair_below_the_minimum_fails_the_run_even_unconfirmed() {
    let mut setup = fleet(8, "a");
    (setup.plan.retests, setup.plan.load.min_gbps) = (0, Some(80.0));
    let (_, findings) = setup.run(&|flow| share(flow.joins(1, 2), 0.8));
    assert_eq!((findings[0].kind, findings[0].severity), (&SUSPECTS_UNCONFIRMED, Severity::Error));
}

#[test]
fn a_proven_culprit_outlives_a_limit_and_an_abort() {
    let Setup { members, plan, planted_cause, quirks, .. } = fleet(8, "a");
    let fabric = &|flow: &Flow<'_>| share(flow.touches(3), 0.3);
    let (dies, stops) = (None, usize::MAX);
    let mut tester = Simulation { fabric, planted_cause, quirks, dies, stops, batches: 0, members };
    let [first, second] = [(); 2].map(|()| {
        let rails = rails::find(&tester.members, &plan.rails);
        fleet_test::run(&mut tester, rails, &plan, None, &Silence).0
    });
    let (aborted, findings) = summary::aborted(&tester.members, first, self_check::cut_off("n[0-7]"));
    assert_eq!((hosts_to_pull(&aborted).as_str(), findings[1].kind), ("n3", &COORDINATOR_LOST));
    tester.members.iter_mut().for_each(|member| member.gone = Some(SERVER_LIMIT.error(Side::Remote, "")));
    assert_eq!(hosts_to_pull(&summary::of(&tester.members, second, &plan, false).0), "n3");
}

#[test]
fn narrow_pcie_links_on_every_host_are_one_warning() {
    let with = |lanes, cause| {
        let mut setup = fleet(4, "a b");
        for port in setup
            .members
            .iter_mut()
            .flat_map(|member| &mut member.host_ports)
            .flat_map(|host_ports| &mut host_ports.ports)
        {
            port.pcie = Some(crate::model::PcieLink { function: Name::new("f"), lanes, speed: 8.0 });
            port.pcie_cause = cause;
        }
        setup.run(&|_| 1.0)
    };
    assert_eq!(with(16, PcieCause::Unknown).1, []);
    assert_eq!(
        with(8, PcieCause::Design).1.iter().map(|one| one.severity).collect::<Vec<_>>(),
        [Severity::Note]
    );
    let (fleet, findings) = with(8, PcieCause::Unknown);
    let [narrow] = &findings[..] else { panic!("{findings:?}") };
    assert_eq!((narrow.kind, narrow.severity), (&PCIE_LINK_LIMITED, Severity::Warning));
    assert_eq!(narrow.evidence[0], "a/1 has x8 at 8 GT/s, which carries 57.6 of 92.6 Gb/s: n[0-3]");
    let port = &serde_json::json!(fleet.hosts[0])["ports"]["a/1"];
    assert!(port["data_gbps"] == 100.0 && port["active_mtu"] == 1024 && port["pcie"]["lanes"] == 8, "{port}");
}

/// With every fault at once, each of which must be named.
pub fn all_pairs_of_2048_hosts() -> Fleet {
    let (fleet, _) = fleet(2048, "a").run(&|flow| {
        let split = share((flow.from < 1024) != (flow.to < 1024), 0.0);
        FAULTS[..5].iter().map(|(fault, _)| fault(flow)).fold(split, f32::min)
    });
    let found: Vec<_> = fleet.culprits.iter().map(|culprit| culprit.describe()).collect();
    let mut expected = FAULTS.map(|(_, culprit)| culprit);
    expected[5] = "n[0-5,7-1023] <-> n[1024-2047]";
    assert!(names_exactly(&found, &expected), "{found:?}");
    // The dead host leaves the schedule, at the latest once a majority has shown.
    assert!((2047 * 2046..=2048 * 2047).contains(&fleet.pairs.cells.len()));
    fleet
}
