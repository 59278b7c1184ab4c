//! The text that people read in the terminal: the path, each measurement, the findings and the verdict.

pub mod curve;
pub mod findings;
pub mod flows;
pub mod heat_map;
pub mod rails;
pub mod saved_run;
pub mod tuning;

use super::escape;
use crate::diagnose::speed::JudgedMeasurement;
use crate::model::gpu::Gpu;
use crate::model::run::Run;
use crate::model::{Direction, Finding, FindingRecord, Host, Mode, Outcome, Plan, Role, Severity, Verdict};
use crate::path::Path;
use crate::units::{bytes, figure};
use anstyle::{AnsiColor, Style};

pub(super) const GOOD: Style = AnsiColor::Green.on_default().bold();
const DOUBTFUL: Style = AnsiColor::Yellow.on_default().bold();
pub(super) const BAD: Style = AnsiColor::Red.on_default().bold();
pub(super) const BOLD: Style = Style::new().bold();
pub(super) const DIM: Style = Style::new().dimmed();

pub(super) fn path(path: &Path) -> String {
    let mut facts = vec![path.protocol().to_owned()];
    facts.extend(path.rate_gbps().map(|rate| format!("{} Gb/s", (rate * 10.0).round() / 10.0)));
    facts.extend((!path.is_iwarp() && !path.is_efa()).then(|| format!("MTU {}", path.mtu)));
    facts.extend(path.cm.then(|| "through librdmacm".into()));
    facts.extend(super::tables::traffic_class(path.traffic_class, path.is_lossless()));
    facts.extend((path.service_level != 0).then(|| format!("service level {}", path.service_level)));
    let caveat = if path.is_software() {
        "; a software device, so the figures describe CPUs and not an adapter"
    } else if path.is_one_port() {
        "; one port, so the figures describe the adapter and not the network"
    } else if path.is_iwarp() {
        "; no ceiling is derived for iWARP, so the figures are not judged"
    } else if path.is_efa() {
        "; no ceiling is derived for EFA, so only --min-gbps judges the figures"
    } else {
        ""
    };
    let memory = path.ends.each().into_iter().filter(|_| path.ends.any(|end| end.gpu.is_some()));
    let memory = memory.map(|(host, end)| {
        let (label, memory) =
            (if host == Host::Local { "memory" } else { "" }, end.gpu.as_ref().map(Gpu::describe));
        format!(
            "{BOLD}{label:<8}{BOLD:#}{}: {}\n",
            end.host,
            escape(memory.as_deref().unwrap_or("host memory"))
        )
    });
    format!(
        "{BOLD}path{BOLD:#}    {path}\n        {}{caveat}\n{}",
        facts.join(", "),
        memory.collect::<String>()
    )
}

/// Which ends of a run had their buffers in GPU memory, if any did.
fn gpu_memory(plan: &Plan) -> Option<&'static str> {
    match [Role::Client, Role::Server].map(|role| plan.features.memory.of(role).is_gpu()) {
        [true, true] => Some("GPU memory at both ends"),
        [true, false] => Some("GPU memory here"),
        [false, true] => Some("GPU memory at the peer"),
        [false, false] => None,
    }
}

/// A share as a percentage, rounded down so that a figure just under a threshold never reads as on it.
fn percent(share: f64) -> String {
    format!("{:.0}%", (100.0 * share).floor())
}

fn step_line(name: &str, (style, grade): (Style, &str), text: &str) -> String {
    format!("{BOLD}{name:<8}{BOLD:#}{style}{grade:<6}{style:#}{text}\n")
}

pub(super) fn step(name: &str, judged: &JudgedMeasurement) -> String {
    let (measurement, plan) = (&judged.measurement, &judged.measurement.plan);
    let mut text = match (measurement.latency, judged.share().zip(judged.ceiling_gbps)) {
        (Some(latency), _) => format!(
            "{} round trips, payloads verified, p50 {} us, p99 {} us, max {} us",
            measurement.span.messages,
            figure(latency.p50_us),
            figure(latency.p99_us),
            figure(latency.max_us)
        ),
        (None, Some((share, ceiling))) => {
            format!(
                "{} Gb/s   {} of the {} that this path can carry",
                figure(measurement.gbps()),
                percent(share),
                figure(ceiling)
            )
        }
        (None, None) => format!("{} Gb/s", figure(measurement.gbps())),
    };
    if plan.qps > 1 {
        text += &format!(", on {} queue pairs", plan.qps);
    }
    text.extend(gpu_memory(plan).map(|memory| format!("; {memory}")));
    let grade = match judged.slowness() {
        _ if measurement.partial => (DOUBTFUL, "part"),
        None if judged.disproves_ceiling() => (DOUBTFUL, "?"),
        None => (GOOD, "ok"),
        Some(Severity::Error) => (BAD, "SLOW"),
        Some(_) => (DOUBTFUL, "slow"),
    };
    step_line(name, grade, &text)
}

pub(super) fn failed_step(name: &str, why: Option<&Finding>) -> String {
    let untested = why.is_some_and(|finding| finding.kind.outcome != Outcome::Broken);
    step_line(
        name,
        if untested { (DOUBTFUL, "--") } else { (BAD, "FAIL") },
        why.map_or("", |finding| finding.kind.id),
    )
}

/// The settings and the column headings above the table of `bw` or `lat`.
pub(super) fn heading(judged: &JudgedMeasurement) -> String {
    let plan = &judged.measurement.plan;
    let mut facts = vec![plan.op.to_string()];
    facts.extend((plan.qps > 1).then(|| format!("{} queue pairs", plan.qps)));
    facts.extend((plan.post_list > 1).then(|| format!("lists of {}", plan.post_list)));
    facts.extend((plan.direction == Direction::Both).then(|| "the sum of both directions".into()));
    facts.extend(plan.events.then(|| "sleeping on events".into()));
    facts.extend(plan.verify.map(|_| "payloads verified, which slows it".into()));
    let columns = match plan.mode {
        Mode::Bandwidth => {
            let share = if judged.ceiling_gbps.is_some() { "  of ceiling" } else { "" };
            format!(
                "{:>10}{:>7}{:>12}{:>9}{:>11}{:>11}{share}",
                "size", "depth", "messages", "seconds", "Gb/s", "Mpps"
            )
        }
        Mode::Latency => {
            facts.push("full round trips in us".into());
            format!(
                "{:>10}{:>12}{}",
                "size",
                "messages",
                ["min", "mean", "p50", "p99", "p99.9", "max"].map(|name| format!("{name:>9}")).concat()
            )
        }
    };
    format!("{BOLD}test{BOLD:#}    {}\n\n{BOLD}{columns}{BOLD:#}\n", facts.join(", "))
}

pub(super) fn row(judged: &JudgedMeasurement) -> String {
    let (measurement, plan) = (&judged.measurement, &judged.measurement.plan);
    let (size, messages) = (bytes(plan.size.into()), measurement.span.messages);
    let columns = match measurement.latency {
        Some(l) => {
            let times = [l.min_us, l.mean_us, l.p50_us, l.p99_us, l.p999_us, l.max_us];
            format!("{size:>10} {messages:>11}{}", times.map(|time| format!(" {:>8}", figure(time))).concat())
        }
        None => format!(
            "{size:>10} {:>6} {messages:>11} {:>8.3} {:>10} {:>10}{}",
            plan.depth,
            measurement.span.elapsed.as_secs_f64(),
            figure(measurement.gbps()),
            figure(measurement.mpps()),
            judged.share().map(|share| format!(" {:>11}", percent(share))).unwrap_or_default(),
        ),
    };
    let marks = [
        (plan.direction == Direction::Reverse, "from the server"),
        (measurement.partial, "stopped early"),
        (measurement.steady == Some(false) && !measurement.partial, "never steady"),
    ];
    let marks: String =
        marks.iter().filter(|(set, _)| *set).map(|(_, mark)| format!("  {DIM}{mark}{DIM:#}")).collect();
    format!("{columns}{marks}\n")
}

/// The findings and the verdict. `spaced` puts an empty line first.
pub(super) fn ending(run: &Run, findings: &[FindingRecord], spaced: bool) -> String {
    let untested = findings.first().is_some_and(|first| first.untested);
    let (style, word) = match run.verdict {
        Verdict::Pass if run.command == "explain" => {
            (GOOD, "PASS (no RDMA fault in the log; nothing was tested)")
        }
        Verdict::Pass => (GOOD, "PASS"),
        Verdict::Warn => (DOUBTFUL, "WARN"),
        Verdict::Fail if untested => (BAD, "FAIL (could not test)"),
        Verdict::Fail => (BAD, "FAIL"),
    };
    format!("{}{}{style}{word}{style:#}\n", if spaced { "\n" } else { "" }, findings::all(findings, run))
}
