//! Runs each `system` case on the strict test adapter, in a process of its own that loads it as libibverbs.

use crate::Case;
use libtest_mimic::{Completion, Failed, Trial};
use rdmakit_test_adapter::{Adapter, Process, Profile, Rule, broken_rules};
use std::process::Command;

/// The rules that cases break on purpose. The adapter must report these, and no others.
const ON_PURPOSE: [(&str, &[Rule]); 6] = [
    ("a_wrong_key_is_refused", &[Rule::RemoteKey]),
    ("a_range_past_the_end_is_refused", &[Rule::RemoteKey]),
    ("a_region_without_the_right_is_refused", &[Rule::RemoteKey]),
    ("a_region_of_another_domain_is_refused", &[Rule::RemoteKey]),
    ("a_dropped_region_is_refused", &[Rule::RemoteKey]),
    ("a_message_longer_than_its_receive_fails_both_ends", &[Rule::ReceiveLength, Rule::RemoteRequest]),
];

/// The cases that a profile may skip. Any other skip would hide a device that the library failed to find.
const LACKS: [(&str, &str); 1] = [("minimal", "atomics")];

pub fn trials(cases: &[Case]) -> impl Iterator<Item = Trial> {
    let targets = [
        ("connectx-roce", &Profile::CONNECTX_ROCE, "system"),
        ("connectx-roce-classic", &Profile::CONNECTX_ROCE, "system-classic"),
        ("connectx-ib", &Profile::CONNECTX_IB, "system"),
        ("broadcom", &Profile::BROADCOM, "system"),
        ("minimal", &Profile::MINIMAL, "system"),
    ];
    targets.into_iter().flat_map(move |(target, profile, provider)| {
        cases.iter().map(move |&(case, _)| {
            Trial::ignorable_test(format!("{target}::{case}"), move || run(profile, provider, case))
        })
    })
}

fn run(profile: &Profile, provider: &str, case: &str) -> Result<Completion, Failed> {
    let environment = match Adapter::new(profile).env() {
        Err(error) if std::env::var_os("CARGO").is_none() => {
            return Ok(Completion::ignored_with(format!(
                "the suite was copied away from its build: {error}"
            )));
        }
        found => found?,
    };
    let mut command = Command::new(std::env::current_exe()?);
    command.envs(environment).args(["--exact", &format!("{provider}::{case}")]);
    // Device memory takes receives only with scatter to CQE off, so one profile runs each way.
    command.env("MLX5_SCATTER_TO_CQE", if profile.name == Profile::CONNECTX_IB.name { "0" } else { "1" });
    let ended = Process::start(&mut command)?.wait()?;

    let on_purpose = ON_PURPOSE.iter().filter(|(name, _)| *name == case).flat_map(|(_, rules)| *rules);
    let expected = broken_rules(&ended.stderr).into_iter().eq(on_purpose.map(|rule| rule.name()));
    let lacking = LACKS.contains(&(profile.name, case));
    let tally = if lacking { "0 passed; 0 failed; 1 ignored" } else { "1 passed" };
    if !(ended.status.success() && expected && ended.stdout.contains(tally)) {
        return Err(format!("{}\n{}{}", ended.status, ended.stdout, ended.stderr).into());
    }
    Ok(if lacking {
        Completion::ignored_with(format!("the device lacks {case}"))
    } else {
        Completion::Completed
    })
}
