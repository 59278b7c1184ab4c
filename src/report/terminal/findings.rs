//! Findings as text, each with its place, evidence and fix. On a terminal, lines are wrapped to its width.

use super::{BAD, BOLD, DIM, DOUBTFUL};
use crate::model::run::Run;
use crate::model::{FindingRecord, Severity};
use crate::report::tables::{json_name, label_of_fix};
use crate::report::{escape, place};
use textwrap::core::Word;
use textwrap::{Options, WordSeparator, WordSplitter};

/// Splits at spaces, but not within backticks, so that a command can be copied whole.
fn words(line: &str) -> Box<dyn Iterator<Item = Word<'_>> + '_> {
    let mut in_command = false;
    let ends_word = move |c| {
        in_command ^= c == '`';
        c == ' ' && !in_command
    };
    Box::new(line.split_inclusive(ends_word).map(Word::from))
}

/// Lays out the lines of findings. Without a width, as in a file or a pipe, nothing is wrapped.
struct Layout(Option<usize>);

impl Layout {
    fn of_standard_output() -> Self {
        Self(terminal_size::terminal_size_of(std::io::stdout()).map(|(width, _)| width.0.into()))
    }

    /// `text` after `label`, continued at the column `indent`.
    fn line(&self, label: &str, text: &str, indent: usize) -> String {
        let Some(width) = self.0 else { return format!("{label}{text}\n") };
        let indent = " ".repeat(indent);
        let options = Options::new(width)
            .initial_indent(label)
            .subsequent_indent(&indent)
            .word_separator(WordSeparator::Custom(words))
            .word_splitter(WordSplitter::NoHyphenation)
            .break_words(false);
        textwrap::fill(text, options) + "\n"
    }

    /// `likewise` has the other places of which the same is true.
    fn finding(&self, finding: &FindingRecord, run: &Run, likewise: &[String]) -> String {
        let style = match finding.severity {
            _ if finding.ignored => DIM,
            Severity::Note => BOLD,
            Severity::Warning => DOUBTFUL,
            Severity::Error => BAD,
        };
        let (severity, id) = (json_name(finding.severity), escape(&finding.id));
        let heading = format!("{style}{severity:<8}{id}{style:#}{}  ", escape(&place::of(finding, run)));
        let mut text = self.line(&heading, &escape(&finding.summary), 8);
        let likewise = (!likewise.is_empty()).then(|| format!("likewise{}", likewise.join(",")));
        for (index, line) in finding.evidence.iter().chain(&likewise).enumerate() {
            let label = format!("        {DIM}{:<10}{DIM:#}", if index == 0 { "evidence:" } else { "" });
            text += &self.line(&label, &escape(line), 20);
        }
        if !finding.fix.is_empty() {
            let (label, fix) = label_of_fix(&finding.fix);
            text += &self.line(&format!("        {BOLD}{label}:{BOLD:#} "), &escape(fix), 10 + label.len());
        }
        text
    }
}

pub fn one(finding: &FindingRecord, run: &Run) -> String {
    Layout::of_standard_output().finding(finding, run, &[])
}

/// Findings in a row that differ only in their place, as those of several rails do, are shown once.
pub(super) fn all(findings: &[FindingRecord], run: &Run) -> String {
    let layout = Layout::of_standard_output();
    let mut shown = Vec::<(&FindingRecord, Vec<String>)>::new();
    for alike in findings.chunk_by(|a, b| a.id == b.id) {
        let first = shown.len();
        for finding in alike {
            let is_same = |other: &FindingRecord| {
                (other.severity, &other.summary, &other.evidence, &other.fix)
                    == (finding.severity, &finding.summary, &finding.evidence, &finding.fix)
            };
            match shown[first..].iter_mut().take(MOST_COMPARED).find(|(other, _)| is_same(other)) {
                Some((_, places)) => places.push(place::of(finding, run)),
                None => shown.push((finding, Vec::new())),
            }
        }
    }
    shown.iter().map(|(finding, places)| layout.finding(finding, run, places)).collect()
}

/// Keeps the search for a like finding short in a saved run that has very many.
const MOST_COMPARED: usize = 16;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::kinds::GPU_DRIVER_UNUSABLE;
    use crate::model::{Side, Subject};
    use crate::name::Name;

    #[test]
    fn a_command_is_never_wrapped() {
        let line =
            Layout(Some(24)).line("fix: ", "on node1, run `rdmakit check node2 -d mlx5_0` once more", 5);
        assert_eq!(line, "fix: on node1, run\n     `rdmakit check node2 -d mlx5_0`\n     once more\n");
    }

    #[test]
    fn what_several_rails_share_is_shown_once() {
        let on = |(device, summary)| {
            let subject = Subject { device: Some(Name::new(device)), ..Subject::default() };
            GPU_DRIVER_UNUSABLE.error(Side::Local, summary).about(subject).into()
        };
        let findings = [("r0", "here"), ("r0", "there"), ("r1", "here"), ("r2", "here")].map(on);
        let text = anstream::adapter::strip_str(&all(&findings, &Run::new("check"))).to_string();
        assert!(text.lines().count() == 3 && text.contains("likewise (r1), (r2)"), "{text}");
    }
}
