//! Tests of whole logs: launchers' prefixes, causes against echoes, the common factor, and the limits.

use super::judge::Explanation;
use super::log::MOST_EVENTS;
use super::{Reader, judge};
use crate::model::{Finding, Severity};

fn explain_all(logs: &[&[u8]]) -> Explanation {
    let mut reader = Reader::new();
    logs.iter().for_each(|&log| reader.read("job.log", &mut &*log).unwrap());
    judge(reader.finish())
}

pub fn explain(log: impl AsRef<[u8]>) -> Explanation {
    explain_all(&[log.as_ref()])
}

/// The first finding that is not a note.
pub fn first(explanation: &Explanation) -> Option<&Finding> {
    explanation.findings.iter().find(|finding| finding.severity != Severity::Note)
}

/// The first finding's id and the culprit, each empty if there is none.
fn outcome(explanation: &Explanation) -> (&'static str, String) {
    let culprit = explanation.common_factor.as_ref().map(|factor| factor.host.clone());
    (first(explanation).map_or("", |finding| finding.kind.id), culprit.unwrap_or_default())
}

#[track_caller]
fn gives(lines: &[String], id: &str, culprit: &str) -> Explanation {
    let explanation = explain(lines.concat());
    assert_eq!(outcome(&explanation), (id, culprit.into()), "{}{:#?}", lines.concat(), explanation.findings);
    explanation
}

fn start(host: u32) -> String {
    format!("n{host}:7:9 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB [RO]; OOB ib0:10.1.0.{host}<0>\n")
}

fn hosts() -> String {
    (1..=4).map(start).collect()
}

fn failed(host: u32, peer: u32, status: u8) -> String {
    format!(
        "n{host}:7:9 [0] x.cc:1 NCCL WARN NET/IB: Got completion from peer 10.1.0.{peer}<4001> with \
         status={status} opcode=0 len=0 vendor err 129 (Send) hca mlx5_0\n"
    )
}

fn port_error(host: u32, pid: u32) -> String {
    format!("n{host}:{pid}:9 [0] x.cc:1 NCCL WARN NET/IB : mlx5_0:1 Got async event : port error\n")
}

fn at(clock: &str, line: String) -> String {
    format!("[2025-03-04 {clock}] {line}")
}

fn out_of_memory(host: u32) -> String {
    format!("n{host}:7:9 [0] alloc.h:1 NCCL WARN Cuda failure 'out of memory'\n")
}

#[test]
fn the_host_at_one_end_of_every_pair_is_named_in_any_order_of_lines() {
    let mut lines = [hosts(), failed(1, 3, 5), failed(1, 3, 12), failed(2, 3, 12), failed(4, 1, 5)];
    for _ in 0..lines.len() {
        let found = gives(&lines, "transfer-failed", "n3");
        assert!(found.findings.len() == 1 && found.findings[0].summary.contains("status 12"));
        lines.rotate_left(1);
    }
    gives(&[failed(1, 3, 12), failed(2, 3, 12)], "transfer-failed", "10.1.0.3");
    gives(&[hosts(), failed(1, 2, 12), failed(1, 3, 12)], "transfer-failed", "n1");
}

#[test]
fn nobody_is_named_without_the_evidence() {
    let repeated = failed(2, 3, 12).replace('\n', " [repeated 5x across cluster]\n");
    let shared_address = start(4).replace("10.1.0.4", "10.1.0.3");
    for lines in [
        [hosts(), failed(1, 2, 12), failed(2, 1, 12)],
        [hosts(), failed(1, 2, 12), failed(3, 4, 12)],
        [start(1), failed(1, 2, 12), failed(1, 3, 12)],
        [hosts(), failed(1, 3, 4), failed(2, 3, 4)],
        [hosts(), failed(1, 3, 12), repeated],
        [start(3) + &shared_address, failed(1, 3, 12), failed(2, 3, 12)],
    ] {
        gives(&lines, "transfer-failed", "");
    }
}

#[test]
fn a_port_event_leads_unless_it_cannot_be_the_cause() {
    let found = gives(&[hosts(), failed(1, 2, 12), port_error(2, 7), port_error(2, 8)], "port-down", "n2");
    assert!(
        found.findings.len() == 1 && found.findings[0].fix.starts_with("on n2: `rdmakit check n1 -d mlx5_0")
    );
    gives(&[hosts(), failed(1, 2, 12), port_error(2, 7), port_error(2, 7)], "link-flap-errors", "n2");
    gives(&[hosts(), port_error(4, 7), failed(1, 2, 12)], "transfer-failed", "");
    let back = at("01:00:05", port_error(2, 7).replace("port error", "port active"));
    let long_ago = at("01:00:00", port_error(2, 7)) + &back;
    gives(&[hosts(), long_ago, at("09:00:00", failed(1, 2, 12))], "transfer-failed", "");
    assert_eq!(
        gives(&[hosts(), port_error(2, 7)], "port-down", "n2").findings[0].severity,
        Severity::Warning
    );
}

#[test]
fn errors_echo_a_death_only_if_they_follow_it_and_point_at_its_host() {
    let found =
        gives(&[hosts(), out_of_memory(3), failed(1, 3, 12), failed(2, 3, 12), failed(4, 1, 5)], "", "");
    assert_eq!(found.findings[0].kind.id, "not-rdma");
    gives(&[hosts(), at("10:00:30", failed(1, 3, 12)), at("10:00:00", out_of_memory(3))], "", "");
    for lines in [
        [out_of_memory(4), failed(1, 3, 12)],
        [failed(1, 3, 12), out_of_memory(3)],
        [at("10:00:30", out_of_memory(3)), at("10:00:00", failed(1, 3, 12))],
        [at("01:00:00", out_of_memory(3)), at("10:00:00", failed(1, 3, 12))],
        [
            at("01:00:00", out_of_memory(3)) + &at("01:00:30", failed(1, 3, 12)),
            at("10:00:00", failed(1, 3, 12)),
        ],
    ] {
        gives(&[hosts(), lines.concat()], "transfer-failed", "");
    }
    // Without the lines that say whose address it is, the dead host may or may not be the peer.
    gives(&[out_of_memory(3), failed(1, 3, 12), failed(2, 3, 12)], "transfer-failed", "");
}

#[test]
fn a_kill_in_the_kernels_log_explains_only_what_is_known_to_follow_it() {
    let job = hosts() + &at("10:00:30", failed(1, 3, 12));
    let with = |stamp: &str| {
        let kernel = format!("{stamp} n3 kernel: Memory cgroup out of memory: Killed process 7 (python)\n");
        outcome(&explain_all(&[job.as_bytes(), kernel.as_bytes()])).0
    };
    assert_eq!(["Mar  4 10:00:00", "[  900.000001]"].map(with), ["", "transfer-failed"]);
}

#[test]
fn a_loggers_place_in_its_source_is_no_host() {
    let by = |host: u32, line: &str| format!("10.1.0.{host}: {line}");
    for place in ["[INFO] [launch.py:138:main]", "[launch.py:138]"] {
        let setting = format!("[2025-03-04 10:11:12,123] {place} 2 NCCL_IB_HCA=mlx5\n");
        let lines = [by(3, &setting), by(1, &setting), by(1, &failed(1, 3, 12)), by(2, &failed(2, 3, 12))];
        let found = gives(&lines, "transfer-failed", "10.1.0.3");
        assert!(!format!("{:?}", found.findings).contains("launch.py"), "{:#?}", found.findings);
    }
}

#[test]
fn a_host_that_tells_its_settings_is_not_given_another_hosts() {
    let class = "n2:7:9 [0] NCCL INFO NCCL_IB_TC set by environment to 106.\n";
    let fix = |lines: [&str; 2]| {
        let log = (lines.concat() + class + &failed(1, 2, 12)).replace("/IB [RO]", "/RoCE [RO]");
        explain(log).findings.remove(0).fix
    };
    assert!(fix([&start(1), &start(2)]).contains("--tclass 0"));
    assert!(fix(["", &start(2)]).contains("--tclass 106"));
}

#[test]
fn every_launchers_label_leads_to_its_host() {
    for prefix in [
        " #: ",
        "[1,#]<stdout>:",
        "[prterun-n1-77@1,#][n#:7]<stderr>: ",
        "10.9.0.#: ",
        "n#.example.org: ",
        "[pod/job-#/main] 2025-03-04T10:11:12.123456789Z ",
        "2025-03-04T10:11:12Z [pod/job-#/main] [default0]:",
        "\x1b[36m(Worker pid=7, ip=10.9.0.#)\x1b[0m ",
        "Mar  4 10:11:12 n# python[7]: ",
        "[default0]:[rank#]: ",
    ] {
        let by = |host: u32, line: String| prefix.replace('#', &host.to_string()) + &line;
        let death = by(3, "torch.OutOfMemoryError: CUDA out of memory.\n".into());
        let found = gives(&[by(1, start(1)), by(3, start(3)), death, by(1, failed(1, 3, 12))], "", "");
        assert!(found.findings[0].summary.contains("on n3"), "{prefix}");
    }
}

#[test]
fn a_traceback_in_another_file_is_placed_by_its_rank() {
    let rank = "n3:7:9 [0] NCCL INFO comm 0x1 rank 17 nranks 32 cudaDev 0\n";
    let out = [hosts(), rank.into(), failed(1, 3, 12)].concat();
    let found = explain_all(&[out.as_bytes(), b"[rank17]: RuntimeError: CUDA out of memory."]);
    assert_eq!(outcome(&found), ("", String::new()));
}

#[test]
fn lines_that_were_written_into_each_other_are_told_apart() {
    let torn = failed(1, 3, 12).split("2 opcode").next().unwrap().to_owned();
    let found = gives(&[hosts(), torn, failed(2, 3, 12), failed(4, 3, 12)], "transfer-failed", "n3");
    assert!(found.findings[0].summary.starts_with("mlx5_0/1 on n2 "), "{:#?}", found.findings);
}

#[test]
fn a_fault_is_found_within_a_very_long_line_and_cited_by_its_number() {
    let junk = "x ".repeat(300_000);
    let found = gives(&[hosts(), junk.clone(), failed(1, 2, 9).replace('\n', " "), junk], "mtu-mismatch", "");
    let quote = &found.findings[0].evidence[0];
    assert!(quote.starts_with("job.log:5: ") && quote.len() < 800, "{quote}");
}

#[test]
fn a_flood_of_distinct_errors_is_bounded_and_hides_no_other_sort() {
    let mut reader = Reader::new();
    let flood: String = (0..MOST_EVENTS + 100).map(|n| format!("n{n}: WC error: 12, Message\n")).collect();
    reader.read("flood", &mut (flood + &port_error(1, 7)).as_bytes()).unwrap();
    let log = reader.finish();
    assert_eq!(log.entries.len(), MOST_EVENTS + 1);
    assert_eq!(outcome(&judge(log)), ("port-down", String::new()));
}
