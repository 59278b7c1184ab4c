//! Breaks each of the test adapter's rules through the C functions, and checks the refusal and its report.
//! Each case gets a process of its own, since settings and reports belong to a process.

mod addressing;
mod fixture;
mod objects;
mod requests;
mod srd;

use libtest_mimic::{Arguments, Failed, Trial};
use rdmakit_test_adapter::{Adapter, Process, Rule, broken_rules, notes};
use std::env;

/// Names the case that a child process is to run.
const CASE: &str = "RDMAKIT_RULE_CASE";

pub struct Case {
    name: &'static str,
    settings: &'static str,
    /// The rules that must be reported. No other may be reported as broken.
    reports: &'static [Rule],
    body: fn(),
}

#[macro_export]
macro_rules! cases {
    ($($body:ident on $settings:literal => [$($rule:ident),*];)*) => {
        pub const CASES: &[$crate::Case] = &[$($crate::Case {
            name: stringify!($body),
            settings: $settings,
            reports: &[$(rdmakit_test_adapter::Rule::$rule),*],
            body: $body,
        }),*];
    };
}

fn run(case: &Case) -> Result<(), Failed> {
    let adapter = Adapter::parse(case.settings)?.set("fabric", format_args!("rules-{}", std::process::id()));
    let ended = Process::start(adapter.command(env::current_exe()?).env(CASE, case.name))?.wait()?;
    let (broken, notes) = (broken_rules(&ended.stderr), notes(&ended.stderr));
    let expected: Vec<_> = case.reports.iter().map(|rule| rule.name()).collect();
    let all_said = expected.iter().all(|name| broken.contains(name) || notes.contains(name));
    if ended.status.success() && all_said && broken.iter().all(|name| expected.contains(name)) {
        return Ok(());
    }
    Err(format!("expected {expected:?}; {}\n{}", ended.status, ended.stderr).into())
}

fn main() {
    let cases = || [addressing::CASES, objects::CASES, requests::CASES, srd::CASES].into_iter().flatten();
    if let Ok(name) = env::var(CASE) {
        return (cases().find(|case| case.name == name).unwrap().body)();
    }
    let complete = Trial::test("every_rule_has_a_case_and_is_in_the_manual", move || {
        let manual = include_str!("../../../../docs/test-adapter.md");
        for rule in Rule::ALL {
            assert!(cases().any(|case| case.reports.contains(rule)), "no case breaks {rule:?}");
            assert!(manual.contains(&format!("| `{}` |", rule.name())), "the manual lacks {rule:?}");
        }
        Ok(())
    });
    let trials = cases().map(|case| Trial::test(case.name, || run(case))).chain([complete]);
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
