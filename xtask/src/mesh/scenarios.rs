//! The `mesh` scenarios: which faults are planted under which launcher, and which culprits must be named.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::cluster::{Cluster, HOSTS, MEGABITS, OUT, shape};
use crate::lab::{nft_rule, quote};
use crate::tool::Tool;
use crate::{cargo, wait};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Launcher {
    Srun,
    /// Two ranks on each host.
    SrunTwice,
    /// The script in docs/large-fleets.md.
    Sbatch,
    Mpirun,
    Ssh,
    /// `serve` runs on each host.
    Servers,
    /// RANK, WORLD_SIZE and MASTER_ADDR, as in a Kubernetes job.
    Variables,
}

/// A planted fault. Each affects different hosts, so that any two can be combined.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Slow,
    OneWay,
    Pair,
    Split,
    Killed,
    Hung,
    Missing,
    /// One host's port is slow, on the second rail only.
    SlowPort,
}

use Fault::*;
use Launcher::*;

pub struct Scenario {
    pub name: String,
    pub compact: bool,
    launcher: Launcher,
    faults: Vec<Fault>,
    flags: &'static str,
}

pub fn all() -> Vec<Scenario> {
    let new = |launcher: Launcher, faults: &[Fault], flags: &'static str| {
        let what = faults.iter().map(|fault| format!("{fault:?}")).reduce(|all, one| all + "+" + &one);
        let mode = flags.split(' ').next().unwrap_or_default().replace("--", "+");
        let name = format!("{launcher:?}::{}{mode}", what.unwrap_or("healthy".into())).to_lowercase();
        let compact = matches!(
            (launcher, faults, flags),
            (SrunTwice, [], _) | (Mpirun, [Slow, Pair], _) | (Ssh, [OneWay, Killed], _) | (Srun, [Split], "")
        );
        Scenario { name, compact, launcher, faults: faults.into(), flags }
    };
    let mut all: Vec<_> =
        [SrunTwice, Mpirun, Ssh].into_iter().map(|launcher| new(launcher, &[], "")).collect();
    let faults = [Slow, OneWay, Pair, Split, Killed];
    for (index, &first) in faults.iter().enumerate() {
        all.push(new(Srun, &[first], ""));
        // mpirun ends the job when a rank dies.
        let launcher = |second| if second == Killed || first == OneWay { Ssh } else { Mpirun };
        all.extend(faults[index + 1..].iter().map(|&second| new(launcher(second), &[first, second], "")));
    }
    all.extend([
        new(Sbatch, &[Slow], ""),
        new(Servers, &[OneWay], ""),
        new(Ssh, &[], "--copy"),
        new(Ssh, &[Hung], ""),
        new(Variables, &[Missing], "--timeout 5"),
        new(Mpirun, &[Killed], ""),
        new(Ssh, &[Slow, Split], "--quick"),
        new(Ssh, &[SlowPort], "--rail 198.18.1.0/24"),
        new(Srun, &[], "--many-to-one node3"),
    ]);
    all
}

impl Launcher {
    fn command(self, mesh: &str, faults: &[Fault]) -> String {
        let hosts = (1..=HOSTS).map(|n| format!("node{n}")).collect::<Vec<_>>().join(",");
        let started = HOSTS - u32::from(faults.contains(&Missing));
        match self {
            Srun => format!("srun -N {HOSTS} {mesh}"),
            SrunTwice => format!("srun -N {HOSTS} --ntasks-per-node 2 {mesh}"),
            Mpirun => format!(
                "mpirun --allow-run-as-root --bind-to none --mca orte_tmpdir_base /run/mesh/tmp \
                 --mca oob_tcp_if_include admin --mca rtc ^hwloc -H {hosts} -x RDMAKIT_KEY \
                 {mesh} --coordinator node1"
            ),
            Ssh => format!("{mesh} --hosts 'node[1-{HOSTS}]' --ssh"),
            Sbatch => format!(
                "cd {OUT}
                 sed -n '/^    #!.bin.bash/,/^    exit/s/^    //p' {docs} |
                     sed 's|rdmakit mesh --json --html [^ ]*|{mesh}|' >job.sh
                 trap 'cat mesh-*.json' EXIT
                 sbatch --quiet --wait --no-kill --nodes={HOSTS} job.sh",
                docs = quote(&cargo::workspace().join("docs/large-fleets.md").to_string_lossy())
            ),
            Servers => format!(
                "trap 'kill $(jobs -p)' EXIT
                 for n in $(seq {HOSTS}); do
                     on node$n rdmakit serve >{OUT}/serve$n.log 2>&1 &
                     until grep -qs listening {OUT}/serve$n.log; do sleep 0.05; done
                 done
                 {mesh} --hosts 'node[1-{HOSTS}]'"
            ),
            Variables => format!(
                "export WORLD_SIZE={HOSTS} MASTER_ADDR=node1 MASTER_PORT=29500
                 for n in $(seq 2 {started}); do RANK=$((n - 1)) on node$n {mesh} & done
                 RANK=0 on node1 {mesh}"
            ),
        }
    }
}

/// A script that drops the UDP packets that reach `host` from the addresses `from`.
fn drop_udp(host: u32, from: &str) -> String {
    format!("on node{host} {}\n", nft_rule("input", &format!("ip saddr {from} meta l4proto udp drop")))
}

/// A script that sends `signal` to the last host's rdmakit, once that host has sent two megabytes.
fn signal_mid_run(signal: &str) -> String {
    format!(
        "sent() {{ on node{HOSTS} cat /sys/class/net/rail0/statistics/tx_bytes; }}
         start=$(sent)
         until (( $(sent) > start + 2000000 )); do sleep 0.1; done
         for pid in $(ip netns pids node{HOSTS}); do
             if [[ $(cat /proc/$pid/comm) == rdmakit ]]; then kill -{signal} $pid; echo $pid; fi
         done"
    )
}

impl Fault {
    fn plant(self) -> String {
        match self {
            Slow => format!("tc -n node4 qdisc replace dev rail0 root {}", shape(MEGABITS / 4)),
            SlowPort => format!("tc qdisc replace dev rail1-2 root {}", shape(MEGABITS / 4)),
            OneWay => drop_udp(5, "198.18.0.0/24"),
            Pair => drop_udp(6, "198.18.0.7") + &drop_udp(7, "198.18.0.6"),
            Split => (1..=HOSTS)
                .map(|n| {
                    drop_udp(n, if n <= 3 { "198.18.0.4-198.18.0.254" } else { "198.18.0.1-198.18.0.3" })
                })
                .collect(),
            Killed | Hung | Missing => String::new(),
        }
    }

    /// The culprit that the report must name: scope, host, peer, direction, rail and finding.
    fn culprit(self, all: &[Fault]) -> String {
        match self {
            Slow => "host node4 - out - slower-than-fleet".into(),
            SlowPort => "port node2 - in 198.18.1.0/24 slower-than-fleet".into(),
            OneWay => "host node5 - in - data-path-filtered".into(),
            Pair => "pair node6 node7 both - rails-not-connected".into(),
            Killed | Hung => "host node8 - - - peer-lost".into(),
            Missing => "host rank7 - - - host-missing".into(),
            // A host that is gone, or that reaches nobody, is in neither group.
            Split => {
                let rest = if all.contains(&Killed) {
                    "4-7"
                } else if all.contains(&OneWay) {
                    "4,6-8"
                } else {
                    "4-8"
                };
                format!("groups node[1-3] node[{rest}] both - rails-not-connected")
            }
        }
    }
}

fn remove_faults(cluster: &Cluster) -> Result<()> {
    let shape = shape(MEGABITS);
    let script = format!(
        "for n in $(seq {HOSTS}); do
             on node$n nft flush ruleset
             tc -n node$n qdisc replace dev rail0 root {shape}
             tc qdisc replace dev rail1-$n root {shape}
         done
         for pid in $(cat {OUT}/signalled.out 2>/dev/null); do kill -KILL $pid 2>/dev/null || true; done
         rm -f {OUT}/*"
    );
    cluster.run(&script).map(drop)
}

impl Scenario {
    /// Plants the faults, runs `mesh` and checks its report. Returns a summary of what was measured.
    fn run(&self, cluster: &Cluster) -> Result<String> {
        let faults = &self.faults;
        faults.iter().try_for_each(|fault| cluster.run(&fault.plant()).map(drop))?;
        let signal = [(Killed, "KILL"), (Hung, "STOP")].into_iter().find(|(fault, _)| faults.contains(fault));
        let _signaller =
            signal.map(|(_, signal)| cluster.spawn("signalled", &signal_mid_run(signal))).transpose()?;
        let mesh = format!(
            "rdmakit mesh -d soft --rail 198.18.0.0/24 {} --json \
             --html {OUT}/page.html --prometheus {OUT}/mesh.prom",
            self.flags
        );
        let status = cluster.spawn("mesh", &self.launcher.command(&mesh, faults))?.wait()?;
        let report: Value =
            serde_json::from_str(&cluster.output("mesh.out")).context("rank 0 printed no JSON")?;

        let list = |name: &str| report[name].as_array().map_or(&[][..], Vec::as_slice);
        let fields = ["scope", "host", "peer", "direction", "rail", "finding"];
        let mut named: Vec<_> = list("culprits")
            .iter()
            .map(|culprit| fields.map(|field| culprit[field].as_str().unwrap_or("-")).join(" "))
            .collect();
        let mut planted: Vec<_> = faults.iter().map(|fault| fault.culprit(faults)).collect();
        named.sort();
        planted.sort();
        ensure!(named == planted, "planted {planted:#?}, but it named {named:#?}");

        let gone = faults.iter().filter(|fault| [Killed, Hung, Missing].contains(fault)).count();
        let expected = if faults.len() > gone { 1 } else { 3 * gone as i32 };
        // A launcher reports a killed rank in a way of its own.
        ensure!(
            status == Some(expected) || signal.is_some() && self.launcher != Ssh && status != Some(0),
            "the status is {status:?}"
        );
        // A host that fails with everybody may leave the schedule too.
        let left = [(gone > 0, "node8"), (faults.contains(&OneWay), "node5")];
        let left: Vec<_> = left.into_iter().filter_map(|(has_left, host)| has_left.then_some(host)).collect();
        let (hosts, rails) = (HOSTS as usize - left.len(), list("rails").len());
        let stayed = |pair: &&Value| left.iter().all(|host| pair["from"] != *host && pair["to"] != *host);
        let survivors = list("pairs").iter().filter(stayed).count();
        let cut_short = self.launcher == Mpirun && gone > 0
            || ["--quick", "--many"].iter().any(|flag| self.flags.starts_with(flag));
        ensure!(cut_short || survivors == rails * hosts * (hosts - 1), "{survivors} pairs were tested");
        ensure!(!faults.is_empty() || report["verdict"] == "pass", "the verdict is {}", report["verdict"]);

        // Shaping counts headers, and lets a burst through, but no figure can be above it.
        let link = f64::from(MEGABITS) / 1e3;
        let figures = list("pairs")
            .iter()
            .map(|pair| &pair["gbps"])
            .chain(list("many_to_one").iter().map(|load| &load["total_gbps"]));
        ensure!(
            figures.filter_map(Value::as_f64).all(|gbps| gbps <= link),
            "a figure is above the link's rate"
        );
        ensure!(
            list("many_to_one").len() == usize::from(self.flags.starts_with("--many")),
            "the many-to-one load is amiss"
        );
        cluster.run(&format!(
            "cd {OUT}
             promtool check metrics <mesh.prom
             rdmakit report mesh.out --html again.html --prometheus again.prom >report.txt
             cmp page.html again.html && cmp mesh.prom again.prom"
        ))?;
        let median = report["rails"][0]["median_gbps"].as_f64().context("no median")?;
        Ok(format!("median {:.1} Mb/s, {} pairs", 1e3 * median, list("pairs").len()))
    }
}

/// Runs the scenarios and prints a line for each. Returns whether all of them ran and passed.
pub fn run(cluster: &Cluster, scenarios: &[Scenario], keep: Option<&Path>) -> bool {
    let width = scenarios.iter().map(|scenario| scenario.name.len()).max().unwrap_or(0);
    let (mut passed, mut failed) = (0, 0);
    for scenario in scenarios.iter().take_while(|_| !wait::interrupted()) {
        let (name, start) = (&scenario.name, Instant::now());
        let outcome = remove_faults(cluster).and_then(|()| scenario.run(cluster)).inspect_err(|_| {
            let shown =
                cluster.run(&format!("rdmakit report {OUT}/mesh.out 2>&1 || true")).unwrap_or_default();
            println!("{shown}{}", cluster.output("mesh.err"));
        });
        let kept = keep.map(|folder| {
            Command::new("cp").args(["-rT", OUT]).arg(folder.join(name.replace("::", "-"))).quick()
        });
        let (verdict, count, text) = match kept.transpose().and(outcome) {
            Ok(figures) => ("ok", &mut passed, figures),
            Err(error) => ("FAIL", &mut failed, format!("{error:#}")),
        };
        *count += 1;
        println!("{verdict:4}  {name:width$}  {:5.1} s  {text}", start.elapsed().as_secs_f64());
    }
    println!("{passed} passed, {failed} failed");
    passed == scenarios.len()
}
