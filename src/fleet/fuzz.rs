//! Fuzz tests of `mesh`: mutated host lists and launcher variables, and whole runs on mutated agent messages.

use super::message::PairOutcome;
use super::tester::{PairTester, Test};
use super::tests::{Silence, member, plan};
use super::*;
use crate::fuzz::{edits, spoil, text_of};
use crate::model::hostlist;
use crate::report::{check_formats, saved};
use proptest::prelude::*;
use serde_json::json;
use std::collections::BTreeSet;
use std::time::Duration;

#[rustfmt::skip]
const LIST: &[&str] = &[
    "n", "N", "node", "[", "]", "[1-3]", "[08-11]", "[7,9]", "-", ",", " ", "\n", "\r\n", "#", "=",
    " slots=4",
    "0", "00", "@", ".", ":", "10.0.0.", "fd00::1", "\u{feff}",
];
const WORDS: &[&str] = &["measured", "blocked", "unanswered", "error", "warning", "down", "kernel", "a", "b"];

/// Stands in for the agents, and gives the same few outcomes in turn whatever was asked.
struct Agents(std::iter::Cycle<std::vec::IntoIter<PairOutcome>>, Vec<Member>);

impl PairTester for Agents {
    fn members(&self) -> &[Member] {
        &self.1
    }

    fn is_stopped(&self) -> bool {
        false
    }

    fn is_one_machine(&self) -> bool {
        false
    }

    fn tests_for_each_host(&self) -> usize {
        2
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn test(&mut self, tests: &[Test<'_>]) -> (Vec<Option<PairOutcome>>, Duration) {
        (tests.iter().map(|_| self.0.next()).collect(), Duration::from_secs(1))
    }
}

fn outcome(state: &str, gbps: f32) -> serde_json::Value {
    let result = |state| {
        let slowness = (gbps < 50.0).then_some("error");
        json!({ "state": state, "gbps": gbps, "ceiling_gbps": 92.6, "slowness": slowness })
    };
    let reported = json!([{ "id": "x", "severity": "error", "side": "remote", "summary": "x",
        "evidence": ["x"], "fix": "x" }]);
    json!({ "results": [result("measured"), result(state)], "mtus": [1024, 1024], "bytes": 1,
        "causes": reported, "remarks": reported })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn whatever_agents_say_ends_in_a_report(
        (of_census, of_outcomes) in (edits(WORDS), edits(WORDS)),
        hosts in 2..8u32,
        healthy in 0..6usize,
        (quick, run_incast) in any::<(bool, bool)>(),
    ) {
        let mut members: Vec<_> = (0..hosts).map(|index| member(index, "a b")).collect();
        let mut host_ports = json!(members[1].host_ports);
        host_ports["ports"][0]["firmware"] = "22.39".into();
        members[1].host_ports = Some(spoil(host_ports, &of_census, &[]));
        let mut said = vec![outcome("measured", 90.0); healthy];
        said.extend([outcome("measured", 20.0), outcome("blocked", 90.0)]);
        let outcomes = spoil::<Vec<PairOutcome>>(said.into(), &of_outcomes, &[]);
        let many_to_one = run_incast.then(|| members[0].name.clone());
        let plan = MeshPlan { quick, many_to_one, retests: 20, ..plan() };
        let rails = rails::find(&members, &plan.rails);
        let mut agents = Agents(outcomes.into_iter().cycle(), members);
        let (matrices, _) = fleet_test::run(&mut agents, rails, &plan, run_incast.then_some(0), &Silence);
        let (fleet, findings) = summary::of(&agents.1, matrices, &plan, false);
        let mut document = json!(fleet);
        (document["schema"], document["verdict"], document["findings"]) =
            (json!(1), json!("fail"), json!(findings));
        check_formats(&saved::read(document.to_string().as_bytes()).unwrap());
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn a_list_gives_plain_hosts_that_fold_back(text in text_of(LIST)) {
        let names =
            |text: &str| hostlist::parse(text).map(|all| all.into_iter().map(|target| target.host).collect());
        let hosts: BTreeSet<String> = names(&text).unwrap_or_default();
        let plain = |c: char| c.is_ascii_alphanumeric() || "._-:%".contains(c);
        assert!(hosts.iter().all(|host| !host.starts_with('-') && host.chars().all(plain)), "{hosts:?}");
        if !hosts.is_empty() {
            assert_eq!(names(&hostlist::fold(hosts.iter().map(String::as_str))), Ok(hosts));
        }
    }
}

#[test]
fn a_launcher_gives_a_rank_within_its_job() {
    #[rustfmt::skip]
    const VARIABLES: &[&str] = &[
        "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMI_SIZE", "RANK", "WORLD_SIZE",
        "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_STEP_NODELIST", "MASTER_ADDR",
    ];
    let value = prop_oneof![(0..5u32).prop_map(|number| number.to_string()), text_of(&["1", " ", "n[1-2]"])];
    let values = prop::collection::vec(prop::option::of(value), VARIABLES.len());
    let placed = std::cell::Cell::new(0);
    proptest!(ProptestConfig::with_cases(2000), |(values in values)| {
        let variable = |name: &str| values[VARIABLES.iter().position(|known| *known == name)?].clone();
        if let Ok(Some(rank_info)) = launcher::rank_info(variable) {
            assert!(rank_info.rank < rank_info.size);
            placed.set(placed.get() + 1);
        }
    });
    assert!(placed.get() >= 20, "only {} cases gave a rank", placed.get());
}
