//! Property tests of the log reader: damage never makes it panic or print an unsafe command, and the way in
//! which a log was saved or arrives never changes what it finds.

use super::cases::CASES;
use super::tests::explain;
use super::{Reader, judge};
use crate::model::Finding;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use std::io::{self, Read};

fn log() -> impl Strategy<Value = String> {
    vec(select(CASES), 1..6).prop_map(|cases| cases.iter().map(|case| format!("{}\n", case.2)).collect())
}

/// Gives at most so many bytes at a time, as a pipe does.
struct InPieces<'a>(&'a [u8], usize);

impl Read for InPieces<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let most = out.len().min(self.1);
        self.0.read(&mut out[..most])
    }
}

fn conclusions(findings: &[Finding]) -> Vec<(&str, &str, &str)> {
    findings.iter().map(|finding| (finding.kind.id, &*finding.summary, &*finding.fix)).collect()
}

proptest! {
    #[test]
    fn damage_gives_no_panic_and_no_unsafe_command(
        log in log(),
        edits in vec((any::<Index>(), 0..40usize, prop_oneof![
            vec(any::<u8>(), 0..8),
            select(&["$(evil)", ";evil&", "`evil`", "'evil\"", "\n", "99999999999999999999", "\x1b]0;"][..])
                .prop_map(Vec::from),
        ]), 0..12),
    ) {
        let mut bytes = log.into_bytes();
        for (place, removed, inserted) in edits {
            let start = place.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + removed), inserted);
        }
        for finding in explain(&bytes).findings {
            let command = finding.fix.split('`').nth(1).filter(|_| finding.fix.starts_with("on "));
            let is_plain = |c: char| c.is_ascii_alphanumeric() || " ._:%-".contains(c);
            prop_assert!(command.is_none_or(|command| command.chars().all(is_plain)), "{}", finding.fix);
            let text = [finding.summary, finding.evidence.concat(), finding.fix].concat();
            prop_assert!(text.chars().all(|c| matches!(c, ' '..='~')), "{text}");
        }
    }

    #[test]
    fn the_size_of_the_reads_changes_nothing(log in log(), padding in 0..9000usize, piece in 1..5000usize) {
        let log = format!("{}\n{log}", "-".repeat(padding));
        let mut reader = Reader::new();
        reader.read("job.log", &mut InPieces(log.as_bytes(), piece)).unwrap();
        prop_assert_eq!(judge(reader.finish()).findings, explain(&log).findings);
    }

    #[test]
    fn colours_line_ends_and_stray_bytes_change_nothing(
        log in log(),
        ending in select(&["\r\n", "\r\r\n", "\x1b[0m\n", "\n\0\x7f\u{fffd}\n", "\n\x1b[1;31m"][..]),
    ) {
        let (clean, saved) = (explain(&log), explain(log.replace('\n', ending)));
        prop_assert_eq!(conclusions(&clean.findings), conclusions(&saved.findings));
    }
}
