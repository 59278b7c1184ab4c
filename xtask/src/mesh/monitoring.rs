//! Scenarios that run the shipped monitoring files under real Slurm and Prometheus. Each is a script in
//! `monitoring/`.

use std::time::Instant;

use super::cluster::Cluster;
use crate::cargo;
use crate::lab::quote;

pub const NAMES: [&str; 2] = ["monitoring::slurm", "monitoring::prometheus"];

/// Runs one scenario, prints a line for it, and returns whether it passed.
pub fn run(cluster: &Cluster, name: &str) -> bool {
    let (root, start) = (cargo::workspace(), Instant::now());
    let script = root.join(format!("xtask/src/mesh/{}.sh", name.replace("::", "/")));
    let [script, root] = [&script, root].map(|path| quote(&path.to_string_lossy()));
    let status =
        cluster.spawn("monitoring", &format!("bash {script} {root} 2>&1")).and_then(|mut job| job.wait());
    let passed = matches!(status, Ok(Some(0)));
    println!("{:4}  {name}  {:5.1} s", if passed { "ok" } else { "FAIL" }, start.elapsed().as_secs_f64());
    if !passed {
        println!("{status:?}\n{}", cluster.output("monitoring.out"));
    }
    passed
}
