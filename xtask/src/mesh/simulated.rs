//! Runs two ignored unit tests of rdmakit: the benchmark of the real coordinator against simulated ranks, and
//! one agent that stands for a thousand senders.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::cargo;

pub const NAME: &str = "bench_simulated";
const TEST: &str = "fleet::agent_pool::tests::benchmark";
pub const SESSIONS: &str = "full_1000_sessions";
const MOST_CPU_MS: f64 = 0.3;

/// Hosts, rails and mode, and the most seconds and MiB that they may take.
const FLEETS: [(&str, f64, f64); 2] = [("4096 8 quick", 60.0, 1024.0), ("1024 8 all", 900.0, 1024.0)];

pub fn many_sessions() -> Result<bool> {
    const TEST: &str = "fleet::agent::tests::a_receiver_takes_1000_senders";
    let output = Command::new(cargo::build_unit_tests()?).args(["--exact", TEST, "--ignored"]).output()?;
    let said = String::from_utf8_lossy(&output.stdout);
    let passed = said.contains("ok. 1 passed");
    if passed {
        println!("ok    {SESSIONS}")
    } else {
        println!("FAIL  {SESSIONS}\n{said}")
    }
    Ok(passed)
}

pub fn run() -> Result<bool> {
    let (program, mut all_met) = (cargo::build_release_unit_tests()?, true);
    for (fleet, most_seconds, most_mib) in FLEETS {
        let mut command = Command::new(&program);
        let output = command
            .args(["--exact", TEST, "--ignored", "--nocapture"])
            .env("RDMAKIT_SIMULATE", fleet)
            .output()?;
        let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        let figures: Value =
            said.lines().find_map(|line| serde_json::from_str(line).ok()).context(said.to_string())?;
        let [pairs, seconds, mib, cpu, page] =
            ["pairs", "seconds", "peak_mib", "cpu_ms_per_pair", "page_kib"]
                .map(|name| figures[name].as_f64().unwrap_or(f64::NAN));
        let is_met = seconds <= most_seconds && mib <= most_mib && cpu <= MOST_CPU_MS;
        println!(
            "{:4}  {NAME} {fleet}: {pairs} pairs in {seconds:.0} simulated s (at most {most_seconds}), \
             {mib} MiB ({most_mib}), {cpu:.3} ms of CPU a pair ({MOST_CPU_MS}), a page of {page} KiB",
            if is_met { "ok" } else { "FAIL" }
        );
        println!("      a real hub takes {}", figures["hub"].as_str().unwrap_or("?"));
        if let Some(json @ 1..) = figures["json_mib"].as_u64() {
            let opening = figures["open_seconds"].as_f64().unwrap_or(f64::NAN);
            println!("      its {json} MiB of JSON open again in {opening:.1} s");
        }
        all_met &= is_met;
    }
    Ok(all_met)
}
