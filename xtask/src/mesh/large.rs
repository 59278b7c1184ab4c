//! The `mesh` scenarios with many real ranks, which are started as the pods of a Kubernetes Indexed Job are.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::cluster::{Cluster, MEGABITS, OUT, shape};
use crate::lab::nft_rule;

pub struct Scenario {
    pub name: &'static str,
    pub hosts: u32,
    run: fn(&Cluster, u32) -> Result<String>,
}

impl Scenario {
    /// Runs the scenario, prints how that went, and returns whether it passed.
    pub fn report(&self, cluster: &Cluster) -> bool {
        let (began, outcome) = (Instant::now(), (self.run)(cluster, self.hosts));
        let (verdict, text) = match &outcome {
            Ok(figures) => ("ok", figures.clone()),
            Err(error) => {
                let shown = cluster.run(&format!("rdmakit report {OUT}/mesh.out 2>&1 || true"));
                ("FAIL", format!("{error:#}\n{}{}", shown.unwrap_or_default(), cluster.output("mesh.err")))
            }
        };
        println!("{verdict:4}  {}  {:5.1} s  {text}", self.name, began.elapsed().as_secs_f64());
        outcome.is_ok()
    }
}

pub const ALL: [Scenario; 4] = [
    Scenario { name: "full_slow_majority", hosts: 8, run: slow_majority },
    Scenario { name: "full_256_ranks", hosts: 256, run: three_faults },
    Scenario { name: "full_256_senders", hosts: 257, run: many_senders },
    Scenario { name: "bench_dead_host", hosts: 20, run: cost_of_a_dead_host },
];

/// A run's report, and what rank 0 took.
struct Measured {
    report: Value,
    time: Duration,
    threads: usize,
    descriptors: usize,
    /// The CPU time of the coordinator's main thread.
    cpu_ms: f64,
}

impl Measured {
    fn culprits(&self) -> Vec<String> {
        let text = |value: &Value| value.as_str().unwrap_or("-").to_owned();
        let all = self.report["culprits"].as_array().into_iter().flatten();
        let mut all: Vec<_> =
            all.map(|culprit| text(&culprit["host"]) + " " + &text(&culprit["finding"])).collect();
        all.sort();
        all
    }

    fn pairs(&self) -> usize {
        self.report["pairs"].as_array().map_or(0, Vec::len) / 2
    }
}

/// `files` is the hard limit on each rank's open files.
fn mesh(cluster: &Cluster, hosts: u32, files: u32, flags: &str) -> Result<Measured> {
    // The ranks share a few cores, so the coordinator and the receiver come first, and the rest start in
    // turn.
    let pause = if hosts > 100 { 0.04 } else { 0.0 };
    let script = format!(
        "ulimit -n {files}
         export WORLD_SIZE={hosts} MASTER_ADDR=198.19.0.2
         rank() {{
             JOB_COMPLETION_INDEX=$(($1 - 1)) NODE_NAME=node$1 exec nice -n $2 ip netns exec node$1 \\
                 rdmakit mesh -d soft --rail 198.18.0.0/16 --timeout 120 --json {flags}
         }}
         rank 1 -15 & echo $! >{OUT}/pid
         rank 2 -10 &
         for n in $(seq 3 {hosts}); do rank $n 0 2>>{OUT}/ranks.err & sleep {pause}; done
         wait"
    );
    let (began, mut job) = (Instant::now(), cluster.spawn("mesh", &script)?);
    let (mut threads, mut descriptors, mut cpu_ms) = (0, 0, 0.0);
    job.watch(|| {
        let pid = cluster.output("pid").trim().to_owned();
        let count = |folder| fs::read_dir(format!("/proc/{pid}/{folder}")).map_or(0, Iterator::count);
        (threads, descriptors) = (threads.max(count("task")), descriptors.max(count("fd")));
        let times = fs::read_to_string(format!("/proc/{pid}/task/{pid}/stat")).unwrap_or_default();
        let ticks: f64 =
            times.split(' ').skip(13).take(2).filter_map(|ticks| ticks.parse::<f64>().ok()).sum();
        cpu_ms = f64::max(cpu_ms, 10.0 * ticks);
    })?;
    let report = serde_json::from_str(&cluster.output("mesh.out")).context("rank 0 printed no JSON")?;
    Ok(Measured { report, time: began.elapsed(), threads, descriptors, cpu_ms })
}

fn make_dead(cluster: &Cluster, host: u32) -> Result<()> {
    let rule = nft_rule("input", "ip saddr 198.18.0.0/16 meta l4proto udp drop");
    cluster.run(&format!("ip netns exec node{host} {rule}")).map(drop)
}

/// A load that two cores can carry for hundreds of ranks.
const LIGHT: &str = "--parallel 8 -s 16K -D 100ms";

fn three_faults(cluster: &Cluster, hosts: u32) -> Result<String> {
    make_dead(cluster, 50)?;
    cluster.run(&format!("tc -n node100 qdisc replace dev rail0 root {}", shape(MEGABITS / 8)))?;
    let _killer = cluster.spawn(
        "killer",
        "until (( $(ip netns exec node200 cat /sys/class/net/rail0/statistics/tx_bytes) > 200000 )); do
             sleep 1
         done
         kill -KILL $(ip netns pids node200)",
    )?;
    let run = mesh(cluster, hosts, 1024, &format!("--quick {LIGHT}"))?;
    let planted = ["node100 slower-than-fleet", "node200 peer-lost", "node50 data-path-filtered"];
    ensure!(run.culprits() == planted, "planted {planted:#?}, but it named {:#?}", run.culprits());
    let Measured { threads, descriptors, .. } = run;
    ensure!(threads <= 32 && descriptors <= hosts as usize + 64, "{threads} threads, {descriptors} files");
    Ok(format!("{} pairs; rank 0 had at most {threads} threads and {descriptors} files", run.pairs()))
}

fn slow_majority(cluster: &Cluster, hosts: u32) -> Result<String> {
    for host in 3..=hosts {
        cluster.run(&format!("tc -n node{host} qdisc replace dev rail0 root {}", shape(MEGABITS / 4)))?;
    }
    let named = mesh(cluster, hosts, 1024, "")?.culprits();
    let planted: Vec<_> = (3..=hosts).map(|host| format!("node{host} slower-than-fleet")).collect();
    ensure!(named == planted, "planted {planted:#?}, but it named {named:#?}");
    Ok(format!("{} of {hosts} hosts named", named.len()))
}

fn many_senders(cluster: &Cluster, hosts: u32) -> Result<String> {
    // The senders share the receiver's link, which also keeps the load within the cores.
    cluster.run(&format!("tc qdisc add dev rail0-2 root {}", shape(MEGABITS)))?;
    let run = mesh(cluster, hosts, 2048, "--many-to-one node2 --parallel 4 -s 1K -D 50ms")?;
    let senders = run.report["many_to_one"][0]["senders"].as_object().context("no many-to-one load")?;
    let working = senders.values().filter(|gbps| gbps.is_number()).count();
    ensure!(working == hosts as usize - 1, "{working} senders got through");
    Ok(format!("{working} senders"))
}

fn cost_of_a_dead_host(cluster: &Cluster, hosts: u32) -> Result<String> {
    let healthy = mesh(cluster, hosts, 1024, "")?;
    make_dead(cluster, 7)?;
    let dead = mesh(cluster, hosts, 1024, "")?;
    let named = [healthy.culprits(), dead.culprits()].concat();
    ensure!(named == ["node7 data-path-filtered"], "it named {named:#?}");
    let [healthy_s, dead_s] = [healthy.time, dead.time].map(|time| time.as_secs_f64());
    let ratio = dead_s / healthy_s;
    let figures = format!(
        "{dead_s:.1} s with a dead host, {healthy_s:.1} s without: {ratio:.2} times, of at most 2.5; the \
         coordinator took {:.2} ms of CPU for each healthy pair",
        healthy.cpu_ms / healthy.pairs() as f64
    );
    ensure!(ratio <= 2.5, "{figures}");
    Ok(figures)
}
