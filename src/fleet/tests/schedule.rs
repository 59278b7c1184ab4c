//! Tests of what the schedule does about dead hosts, slow majorities, rails that share a card, and an early
//! end.

use super::*;

fn pairs_with(fleet: &Fleet, host: u32) -> usize {
    fleet.pairs.cells.iter().filter(|cell| cell.from == host).count()
}

#[test]
fn a_dead_host_leaves_after_a_few_pairs_and_the_rest_all_meet() {
    for hosts in [8, 20, 21, 64] {
        let (fleet, _) = fleet(hosts, "a").run(&|flow| share(flow.touches(5), 0.0));
        assert_eq!(hosts_to_pull(&fleet), "n5");
        let (theirs, others) = (pairs_with(&fleet, 5), hosts as usize - 1);
        assert!(theirs <= 4, "{theirs} pairs of {hosts} hosts");
        assert_eq!(fleet.pairs.cells.len(), others * (others - 1) + 2 * theirs);
    }
}

#[test]
fn a_host_that_dies_during_the_run_leaves_too() {
    let (fleet, _) = fleet(64, "a").run(&|flow| share(flow.touches(5) && flow.batch > 20, 0.0));
    assert_eq!((hosts_to_pull(&fleet).as_str(), fleet.culprits.len()), ("n5", 1));
    assert!(pairs_with(&fleet, 5) <= 24, "{} pairs", pairs_with(&fleet, 5));
}

#[test]
fn a_dead_host_stays_proven_whichever_partner_is_lost_later() {
    for lost in (0..20).filter(|&lost| lost != 5) {
        let setup = Setup { dies: Some((lost, 10)), ..fleet(20, "a") };
        let (found, _) = setup.verdict(&|flow| share(flow.touches(5), 0.0));
        assert!(names_exactly(&found, &["n5", &format!("n{lost}")]), "{found:?}");
    }
}

#[test]
fn hosts_that_are_cut_off_together_are_not_dead() {
    for hosts in 8..40 {
        for cut_off in [2, 3] {
            let fabric = |flow: &Flow<'_>| share((flow.from < cut_off) != (flow.to < cut_off), 0.0);
            let (fleet, _) = fleet(hosts, "a").run(&fabric);
            let scopes: Vec<_> = fleet.culprits.iter().map(|culprit| culprit.scope.as_str()).collect();
            assert_eq!(scopes, ["groups"], "{cut_off} of {hosts}");
            assert_eq!(fleet.pairs.cells.len() as u32, hosts * (hosts - 1), "{cut_off} of {hosts}");
        }
    }
}

#[test]
fn ports_that_are_blocked_only_under_load_are_no_culprits() {
    let fabric = |flow: &Flow<'_>| share((flow.touches(2) || flow.touches(9)) && flow.pairs_at_once > 4, 0.0);
    assert_eq!(fleet(16, "a b").verdict(&fabric).0, [""; 0]);
}

#[test]
fn a_slow_minority_or_majority_is_named_with_or_without_a_ceiling() {
    for (is_software, quick) in [(false, false), (false, true), (true, false)] {
        for (sound, slow) in [(6, "n[6-7]"), (4, "n[4-7]"), (3, "n[3-7]"), (2, "n[2-7]")] {
            let mut setup = fleet(8, "a").quick(quick);
            setup.quirks.is_software = is_software;
            let (fleet, _) = setup.run(&|flow| share(flow.from.max(flow.to) >= sound, 0.3));
            assert_eq!(hosts_to_pull(&fleet), slow, "software: {is_software}, quick: {quick}");
        }
    }
    let (fleet, _) = fleet(32, "a").run(&|flow| share(flow.from.max(flow.to) >= 3, 0.3));
    assert_eq!(hosts_to_pull(&fleet), "n[3-31]");
}

#[test]
fn one_lucky_pair_makes_nobody_slow() {
    for (hosts, batches) in [(8, 7), (32, usize::MAX)] {
        let mut setup = fleet(hosts, "a");
        setup.quirks.is_software = true;
        let fabric = |flow: &Flow<'_>| share(!flow.joins(0, 1) || flow.batch > batches, 0.3);
        assert_eq!(setup.verdict(&fabric).0, [""; 0], "{hosts} hosts");
    }
}

#[test]
fn rails_run_at_once_unless_they_slow_each_other() {
    let alone = std::cell::Cell::new(0);
    let counted = |flow: &Flow<'_>| {
        alone.set(alone.get() + usize::from(flow.rails_at_once < 2));
        1.0
    };
    assert_eq!((fleet(8, "a b").verdict(&counted), alone.get()), ((vec![], vec![]), 0));
    let (fleet, findings) = fleet(8, "a b").run(&|flow| share(flow.rails_at_once > 1, 0.5));
    assert!(fleet.pairs.cells.iter().all(|cell| cell.verdict == Verdict::Pass) && fleet.culprits.is_empty());
    assert!(matches!(&findings[..], [note] if note.summary.ends_with("took turns")), "{findings:?}");
}

#[test]
fn a_rail_on_which_nothing_works_is_an_error_and_ends_early() {
    let (fleet, findings) = fleet(32, "a b").run(&|flow| share(flow.rail == "b/1", 0.0));
    let [dead] = &findings[..] else { panic!("{findings:?}") };
    assert!(dead.severity == Severity::Error && dead.summary.contains("on rail b/1"), "{dead:?}");
    assert_eq!((fleet.culprits.len(), fleet.pairs.cells.len()), (0, 32 * 31 + 32 * 8));
}

#[test]
fn a_run_that_is_stopped_has_its_culprits() {
    let fabric = |flow: &Flow<'_>| share(flow.touches(5), 0.0) * share(flow.touches(11), 0.3);
    let (found, ids) = Setup { stops: 16, ..fleet(200, "a") }.verdict(&fabric);
    assert_eq!((found, ids.last()), (vec!["n11".into(), "n5".into()], Some(&"interrupted")));
}
