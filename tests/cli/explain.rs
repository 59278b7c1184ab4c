//! Tests of `explain` as a command: its inputs, its exit statuses and its reports. The rules that it goes by
//! are tested in `src/explain`.

use crate::harness::{Ended, rdmakit, run, together};
use flate2::{Compression, write::GzEncoder};
use std::io::Write;
use tempfile::TempDir;

fn failure(host: &str) -> String {
    format!(
        "step 1\n{host}:7:9 [0] x.cc:1 NCCL WARN NET/IB: Got completion from peer n3<4001> with status=13 \
         opcode=0 len=0 vendor err 135 (Send) hca mlx5_2\n"
    )
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Runs the program among the files `a`, `b` and so on, with `a` also as its standard input.
fn among(files: &[&[u8]], words: &str) -> Ended {
    let folder = TempDir::new().unwrap();
    for (name, bytes) in ('a'..).zip(files) {
        std::fs::write(folder.path().join(name.to_string()), bytes).unwrap();
    }
    let stdin = std::fs::File::open(folder.path().join("a")).unwrap();
    run(rdmakit(words).current_dir(&folder).stdin(stdin))
}

#[test]
fn logs_are_read_together_however_they_were_saved() {
    let _machine = together();
    let (one, other) = (failure("n1"), failure("n2"));
    let utf16: Vec<_> = format!("\u{feff}{one}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let in_two_members = [gzip(&one.as_bytes()[..40]), gzip(&one.as_bytes()[40..])].concat();
    for saved in
        [one.clone().into_bytes(), gzip(&utf16), utf16, in_two_members, one.replace(' ', "\u{a0}").into()]
    {
        for (words, name) in [("explain a b --json", "a"), ("explain - b --json", "standard input")] {
            let report = among(&[&saved, other.as_bytes()], words).reports(1, Some("receiver-not-ready"));
            assert_eq!(
                report["culprits"],
                serde_json::json!([{"host": "n3", "finding": "receiver-not-ready"}])
            );
            assert!(
                report["findings"][0]["evidence"][0].as_str().unwrap().starts_with(&format!("{name}:2: n1:"))
            );
        }
    }
}

#[test]
fn a_rank_that_died_is_not_placed_on_the_only_host_that_wrote() {
    let _machine = together();
    let log = "[rank5]: torch.OutOfMemoryError: CUDA out of memory.\n".to_owned()
        + &failure("n2").replace("=13", "=12");
    let report = among(&[log.as_bytes()], "explain a --json").json();
    assert!(!report["findings"].to_string().contains("process on n2"), "{report:#}");
}

#[test]
fn a_saved_explanation_shows_its_culprit_and_asks_to_pull_no_host() {
    let _machine = together();
    let saved = among(&[(failure("n1") + &failure("n2")).as_bytes()], "explain --json").stdout;
    let shown = among(&[saved.as_bytes()], "report a").stdout;
    assert!(shown.contains("culprit n3 (receiver-not-ready)") && !shown.contains("pull"), "{shown}");
}

#[test]
fn a_log_that_cannot_be_read_whole_never_passes() {
    let _machine = together();
    let cut = |text: &str| {
        let packed = gzip(text.as_bytes());
        packed[..packed.len() - 6].to_vec()
    };
    among(&[&cut("step 1\nstep 2\n")], "explain a --json").reports(3, Some("log-unreadable"));
    among(&[&cut(&failure("n1"))], "explain a --json").reports(1, Some("receiver-not-ready"));
    let after_text = |part: Vec<u8>| among(&[&[b"step 1\n", &part[..]].concat()], "explain a --json");
    after_text(gzip(failure("n1").as_bytes())).reports(3, Some("log-unreadable"));
    after_text(failure("n1").encode_utf16().flat_map(u16::to_le_bytes).collect())
        .reports(1, Some("receiver-not-ready"));
    for (words, reason) in
        [("a", "zstd -dc"), ("b", "No such file"), (".", "a directory"), ("port-dwon", "a finding")]
    {
        let ended = among(&[b"\x28\xb5\x2f\xfd...."], &format!("explain {words}"));
        assert!(ended.status == Some(2) && ended.stderr.contains(reason), "{ended:?}");
    }
}

#[test]
fn every_finding_in_the_manual_is_described() {
    let _machine = together();
    let rows = include_str!("../../docs/findings.md").lines().filter_map(|line| line.strip_prefix("| `"));
    for row in rows.filter(|row| row.split(" | ").nth(1).is_some_and(|status| status.parse::<u8>().is_ok())) {
        let (id, meaning) = (row.split('`').next().unwrap(), row.splitn(3, '|').last().unwrap());
        let ended = run(&mut rdmakit(&format!("explain {id}")));
        assert!(
            ended.status == Some(0) && ended.stdout.contains(meaning.trim_matches([' ', '|'])),
            "{ended:?}"
        );
    }
}
