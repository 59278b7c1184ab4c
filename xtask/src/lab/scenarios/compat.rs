//! Lab scenarios that pair rdmakit's perftest and pingpong commands with the stock tools, and that try UC, UD
//! and shared receive queues in the native commands.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::lab::job::{Background, Output};
use crate::lab::node::{Lab, Node};

scenarios![
    each_command,
    full_each_option,
    soft_from_the_host,
    full_lines_from_scripts,
    loss_is_reported,
    verbs_beyond_rc,
    full_commands,
    full_options,
    full_flags,
    full_matrix,
];

const PORT: u16 = 18515;
const PINGPONG: &str = "ibv_rc_pingpong -g 1 -n 50 -c";
const COMMANDS: [&str; 8] = [
    "ib_write_bw",
    "ib_read_bw",
    "ib_send_bw",
    "ib_atomic_bw",
    "ib_write_lat",
    "ib_read_lat",
    "ib_send_lat",
    "ib_atomic_lat",
];
/// One command line for each main option.
const OPTIONS: [&str; 10] = [
    "ib_send_lat -n 20 -c UD -R",
    "ib_send_lat -n 20 -c UD -R -s 64",
    "ib_write_bw -s 4096 -n 20 -b -q 4",
    "ib_send_bw -s 4096 -D 2",
    "ib_send_lat -n 20 -e",
    "ib_read_bw -s 4096 -n 20 -R -q 2",
    "ib_send_bw -n 20 -c UD -a",
    "ib_write_bw -s 4096 -n 20 -c UC",
    "ib_send_lat -n 20 -z",
    "ib_send_bw -s 512 -n 20 -q 2 --use-srq",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ours {
    Client,
    Server,
    Neither,
}

const ROLES: [Ours; 2] = [Ours::Client, Ours::Server];

fn listen(node: &Node, line: &str) -> Result<Background> {
    if !line.contains(" -R") && !line.contains(" -z") {
        return node.serve(line, PORT);
    }
    // With -R or -z the server listens through librdmacm, which only the RDMA resource list shows.
    let server = node.spawn(line)?;
    node.run("until rdma resource show cm_id | grep -q LISTEN; do sleep 0.2; done")?.ok()?;
    Ok(server)
}

/// Runs a client's and a server's line. Both must succeed, and rdmakit print a figure wherever stock would.
fn pair(client: &Node, server: &Node, lines: [String; 2]) -> Result<[Output; 2]> {
    let waiting = listen(server, &lines[1])?;
    let outputs = [client.run(format!("{} {}", lines[0], server.address))?.ok()?, waiting.wait()?.ok()?];
    for (index, (line, output)) in
        lines.iter().zip(&outputs).enumerate().filter(|(_, (line, _))| line.starts_with("rdmakit"))
    {
        let passive = index == 1 && (line.contains("read_lat") || line.contains("atomic_lat"));
        ensure!(passive || has_row(&output.stdout, index == 0), "no figure from {output}");
    }
    ensure!(!outputs[1].stdout.contains("invalid data"), "{}", outputs[1].stdout);
    Ok(outputs)
}

/// Whether `text` has a row of results. A server's rate may be 0: it repeats that of a stock client, which
/// prints 0 if it could not time the processor.
fn has_row(text: &str, with_rate: bool) -> bool {
    text.contains("usec/iter")
        || text.lines().any(|line| {
            let numbers: Option<Vec<f64>> = line.split_whitespace().map(|word| word.parse().ok()).collect();
            numbers.is_some_and(|numbers| {
                numbers.len() >= 4 && numbers[1] > 0.0 && (!with_rate || numbers[numbers.len() - 1] > 0.0)
            })
        })
}

pub(super) fn between_guests(lab: &Lab, line: &str, ours: Ours) -> Result<[Output; 2]> {
    // The stock tools cannot time an emulated processor, and give up over that without -F.
    let line =
        if line.starts_with("ib_") && !line.contains(" -F") { format!("{line} -F") } else { line.into() };
    let deadline = Duration::from_secs(if line.contains(" -a") || line.contains("--all") { 300 } else { 60 });
    let lines = ROLES.map(|role| if role == ours { format!("rdmakit {line}") } else { line.clone() });
    pair(&lab.a.within(deadline), &lab.b.within(deadline), lines)
}

fn short_lines() -> Vec<String> {
    let size = |command: &str| if command.contains("atomic") { 8 } else { 2048 };
    COMMANDS
        .iter()
        .map(|command| format!("{command} -s {} -n 20", size(command)))
        .chain([PINGPONG.into()])
        .collect()
}

/// Runs `lines` with rdmakit as client and as server in turn, starting from `ROLES[first]`.
fn alternate(lab: &Lab, lines: &[impl AsRef<str>], first: usize) -> Result<()> {
    (first..)
        .zip(lines)
        .try_for_each(|(turn, line)| between_guests(lab, line.as_ref(), ROLES[turn % 2]).map(drop))
}

fn each_command(lab: &Lab) -> Result<()> {
    alternate(lab, &short_lines(), 0)
}

fn full_each_option(lab: &Lab) -> Result<()> {
    alternate(lab, &OPTIONS, 0)
}

fn full_commands(lab: &Lab) -> Result<()> {
    alternate(lab, &short_lines(), 1)
}

fn full_options(lab: &Lab) -> Result<()> {
    alternate(lab, &OPTIONS, 1)
}

/// Tries the flags that no other scenario gives.
fn full_flags(lab: &Lab) -> Result<()> {
    let lines = [
        "ib_write_bw -s 4096 -n 20 -R -T 104",
        "ib_write_bw -s 4096 -n 64 -l 8 -Q 8 -t 16 -m 512 -S 1 --tclass 104 --flow_label 5",
        "ib_write_bw -s 16384 -n 20 --perform_warm_up --use_old_post_send",
        "ib_write_bw -s 4096 -n 20 --reversed -u 18",
        "ib_write_bw -s 4096 -n 20 -b --report-both",
        "ib_send_bw -s 1024 -n 50 -r 64 --rate_limit 0.001 --rate_limit_type SW",
        "ib_send_bw -s 512 -n 20 -c UD -R",
        "ib_send_bw -s 512 -n 20 -c UD -R -b",
        "ib_send_bw -s 512 -n 64 -q 2 --use-srq -r 32 --recv_post_list 4",
        "ib_write_bw -s 4096 -n 20 -R --retry_count 6 -W hw_counters/sent_pkts",
        "ib_read_bw -s 4096 -n 20 -o 2",
        "ib_atomic_bw -n 20 -A CMP_AND_SWAP",
        "ib_write_lat -n 20 -H",
        "ib_read_lat -n 20 -U",
        "ibv_rc_pingpong -g 1 -n 50 -e -s 100 -m 512 -r 10 -l 1 -N",
    ];
    alternate(lab, &lines, 0).and_then(|()| alternate(lab, &lines, 1))
}

/// Every command with every option in both roles, wherever the stock tools pass against each other.
fn full_matrix(lab: &Lab) -> Result<()> {
    let mut failures = Vec::new();
    for command in COMMANDS {
        for option in ["-a", "-b", "-q 4", "-D 2", "-e", "-R", "-c UD", "-c UC"] {
            let size = if command.contains("atomic") || option == "-a" { "" } else { "-s 1024" };
            let line = format!("{command} {option} {size} {}", if option == "-D 2" { "" } else { "-n 6" });
            // The stock tool checks options before the device, so "not found" means that it accepts them.
            let probe = lab.a.run(format!("{line} -F -d none"))?;
            let refused = !(probe.stdout + &probe.stderr).contains("not found");
            let errors: Vec<_> = ROLES
                .iter()
                .filter(|_| !refused)
                .filter_map(|&ours| between_guests(lab, &line, ours).err())
                .collect();
            let verdict = if refused {
                "stock refuses"
            } else if errors.is_empty() {
                "ok"
            } else if between_guests(lab, &line, Ours::Neither).is_err() {
                "stock fails"
            } else {
                failures.extend(errors.iter().map(|error| format!("{error:#}")));
                "FAIL"
            };
            println!("      {verdict:14} {line}");
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn soft_from_the_host(lab: &Lab) -> Result<()> {
    for line in
        ["ib_write_bw -n 20 -F", "ib_read_bw -n 20 -F", "ib_send_bw -n 20 -F", "ibv_rc_pingpong -n 50 -c"]
    {
        let stock = if line.starts_with("ibv") { format!("{line} -g 1") } else { line.into() };
        pair(&lab.host, &lab.b, [format!("rdmakit {line} -d soft"), stock])?;
    }
    let line = "ib_write_lat -n 20 -F";
    pair(&lab.a, &lab.host, [line.into(), format!("rdmakit {line} -d soft")]).map(drop)
}

fn full_lines_from_scripts(lab: &Lab) -> Result<()> {
    let linked = |line: &str| format!("PATH=/tmp/links:$PATH {line}");
    lab.a.run("rdmakit link /tmp/links")?.ok()?;
    for (line, result) in [
        ("ib_write_bw -d rxe0 -i 1 -x 1 -s 65536 -q 8 -n 5 --noPeak --report_gbits", " 65536      40 "),
        ("ibv_rc_pingpong -d rxe0 -g 1 -c -n 50", "50 iters in"),
    ] {
        let stock = if line.starts_with("ib_") { format!("{line} -F") } else { line.into() };
        let [client, _] = pair(&lab.a, &lab.b, [linked(line), stock])?;
        client.says(result)?;
    }
    let endless =
        "ib_send_bw -d rxe0 -i 1 -x 1 -s 65536 -q 8 -n 500 --noPeak --report_gbits --run_infinitely";
    let mut server = lab.a.serve(linked(endless), PORT)?;
    // Eight full queues take an emulated guest far longer than perftest's usual 67 ms to acknowledge.
    let client = lab.b.spawn(format!("{endless} -F -u 20 {}", lab.a.address))?;
    server.wait_for_line(" 65536 ")?;
    drop(client);
    server.wait()?.ok()?;
    let sweep = "ib_read_bw -d rxe0 -x 1 -F --all -n 5";
    let (a, b) = (lab.a.within(Duration::from_secs(300)), lab.b.within(Duration::from_secs(300)));
    let [client, _] = pair(&a, &b, [linked(sweep), sweep.into()])?;
    client.says(" 8388608 ").map(drop)
}

fn loss_is_reported(lab: &Lab) -> Result<()> {
    let native = |options: &str| {
        let line = format!("rdmakit bw {} --open --json --op send -s 512 -n 100 {options}", lab.b.address);
        lab.a.run(line)?.ok()?.json()
    };
    let _server = lab.b.serve("rdmakit serve --open", 18520)?;
    let _pages =
        [&lab.a, &lab.b].map(|node| node.plant("sysctl vm.nr_hugepages=4", "sysctl vm.nr_hugepages=0"));
    let clean = native("-c uc --use-srq --use-hugepages --flow-label 5")?;
    ensure!(clean["results"][0]["lost"] == 0, "{clean:#}");
    // Drop every tenth UD send, whose transport header starts with opcode 0x64.
    let _fault = lab.b.filter_input("udp dport 4791 @th,64,8 0x64 numgen inc mod 10 0 drop")?;
    let lossy = native("-c ud")?;
    let row = &lossy["results"][0];
    ensure!(row["lost"] == 10 && row["messages"] == 90 && lossy["verdict"] == "warn", "{lossy:#}");
    let line = "ib_send_bw -c UD -s 512 -n 100 -F";
    let receiver = lab.b.serve(format!("rdmakit {line}"), PORT)?;
    lab.a.run(format!("{line} {}", lab.b.address))?.ok()?;
    receiver.wait()?.exits(17)?.says("10 of 100 messages").map(drop)
}

/// Runs the conformance tests of the verbs that the test adapter refuses, which can pass only here.
fn verbs_beyond_rc(lab: &Lab) -> Result<()> {
    let output = lab.a.cargo_test("conformance", &[("RDMAKIT_KERNEL_DEVICE", "1")], &["system::kernel_"])?;
    output.ok()?.says("4 passed").map(drop)
}
