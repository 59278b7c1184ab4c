//! Lays out the screen of `top`: a title, and the lists of ports, processes and findings. It is made for 80
//! by 24, uses more room if there is some, and is cut off in less.

use super::view::{Page, View};
use crate::diagnose::live::{Episode, Interval, PortStatus};
use crate::model::Severity;
use crate::report::escape;
use crate::report::tables::json_name;
use crate::units::figure;
use ratatui::Frame;
use ratatui::style::{Style, Stylize};
use ratatui::symbols::bar::NINE_LEVELS;
use ratatui::text::{Line, Span};
use ratatui::widgets::Paragraph;
use rdmakit_verbs::PortState;
use std::time::SystemTime;

/// The width of a port's row without its name and its history.
const FIGURES_WIDTH: usize = 56;
/// On the first page, the rows that ports leave to each of the other lists if it needs them.
const RESERVED_ROWS: usize = 3;

struct List {
    heading: String,
    rows: Vec<Line<'static>>,
}

pub(super) fn all(frame: &mut Frame, view: &mut View) {
    let (width, height) = (usize::from(frame.area().width), usize::from(frame.area().height));
    let Some(interval) = &view.latest else { return frame.render_widget("rdmakit top", frame.area()) };
    let lists = match view.page {
        Page::All => {
            vec![ports(view, interval, width), processes(view, interval), findings(view, interval, None)]
        }
        Page::Ports => vec![ports(view, interval, width)],
        Page::Processes => vec![processes(view, interval)],
        Page::Findings => vec![findings(view, interval, Some(width))],
    };
    let mut lines = vec![title(interval, width)];
    // Each list has a heading. The later ones are sure of a few rows, and the first gets what it needs of the
    // rest.
    let mut free = height.saturating_sub(1 + lists.len());
    let reserved = |list: &List| list.rows.len().min(RESERVED_ROWS).min(free / 4);
    let mut shares: Vec<_> = lists.iter().map(reserved).collect();
    free -= shares.iter().sum::<usize>();
    for index in [0, 2, 1].into_iter().filter(|&index| index < lists.len()) {
        // Findings that have ended do not push out processes.
        let wanted = if index == 2 { interval.active.len() } else { lists[index].rows.len() };
        let more = wanted.saturating_sub(shares[index]).min(free);
        (shares[index], free) = (shares[index] + more, free - more);
    }
    let is_spaced = free >= lists.len();
    free -= if is_spaced { lists.len() } else { 0 };
    shares.last_mut().into_iter().for_each(|share| *share += free);
    view.scroll = view.scroll.min(lists[0].rows.len().saturating_sub(shares[0]));
    for (index, (list, share)) in lists.into_iter().zip(shares).enumerate() {
        lines.extend(is_spaced.then(Line::default));
        lines.push(Line::from(format!("{:width$}", list.heading)).reversed());
        let mut rows: Vec<_> = list.rows.into_iter().skip(if index == 0 { view.scroll } else { 0 }).collect();
        if rows.len() > share && share > 1 {
            let hidden = rows.split_off(share - 1).len();
            rows.push(
                Line::from(format!(
                    "and {hidden} more: {}",
                    if index == 0 { "arrows scroll" } else { "press Tab" }
                ))
                .dim(),
            );
        }
        lines.extend(rows.into_iter().take(share));
    }
    frame.render_widget(Paragraph::new(lines), frame.area());
}

fn clock(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string().chars().skip(11).take(8).collect()
}

fn title(interval: &Interval, width: usize) -> Line<'static> {
    const KEYS: &str = "  Tab next page, q quit";
    let active = interval.ports.iter().filter(|port| port.state == PortState::Active).count();
    let (host, time) = (interval.host.as_str(), clock(interval.time));
    let text = format!("{host:.20}  {time} UTC  {active} of {} ports active", interval.ports.len());
    let room = width.saturating_sub(KEYS.len());
    Line::from(vec![format!("{text:room$}").bold(), KEYS.dim()])
}

fn name_width(interval: &Interval) -> usize {
    interval.ports.iter().map(|port| port.facts.to_string().len()).max().unwrap_or(0).clamp(8, 18)
}

/// A name in its column. Long names differ at their ends, so their start is cut.
fn fit(name: &str, width: usize) -> String {
    match name.len().checked_sub(width) {
        Some(excess @ 1..) => format!("~{}", &name[excess + 1..]),
        _ => format!("{name:width$}"),
    }
}

/// A rate of events in at most five characters.
fn events(rate: Option<f64>) -> String {
    match rate {
        None => "-".into(),
        Some(0.0) => "0".into(),
        Some(rate @ ..9.95) => format!("{rate:.1}"),
        Some(rate @ ..9999.5) => format!("{rate:.0}"),
        Some(rate @ ..9_999_500.0) => format!("{:.0}k", rate / 1e3),
        Some(rate) => format!("{:.0}M", (rate / 1e6).min(9999.0)),
    }
}

fn style(severity: Severity) -> Style {
    match severity {
        Severity::Note => Style::new(),
        Severity::Warning => Style::new().yellow().bold(),
        Severity::Error => Style::new().red().bold(),
    }
}

fn ports(view: &View, interval: &Interval, width: usize) -> List {
    let names = name_width(interval);
    let bars = width.saturating_sub(names + FIGURES_WIDTH).min(120);
    let row = |port: &PortStatus| {
        let (facts, name) = (&port.facts, port.facts.to_string());
        let gbps = |gbps: Option<f64>| {
            gbps.map_or("-".into(), |gbps| {
                if gbps < 0.1 && gbps > 0.0 { format!("{gbps:.4}") } else { figure(gbps) }
            })
        };
        let history = view.history.get(&name).into_iter().flatten().rev().take(bars).copied();
        let busier = [port.rx_gbps, port.tx_gbps].into_iter().flatten().reduce(f64::max);
        let percent = |share: f64| format!("{:.0}%", (100.0 * share).min(999.0));
        let used =
            busier.zip(facts.ceiling_gbps).map_or("-".into(), |(gbps, ceiling)| percent(gbps / ceiling));
        let ceiling = facts.ceiling_gbps.map_or("-".into(), |gbps| format!("{gbps:.0}"));
        let paused = port.paused.map_or_else(|| events(port.pauses_per_second), percent);
        // A counter that is full counts nothing, which must not read as no errors.
        let hides_errors =
            port.totals.iter().any(|total| total.saturated && total.count.meaning().is_error());
        let loss = if hides_errors && port.losses_per_second.is_none_or(|rate| rate == 0.0) {
            "sat.".into()
        } else {
            events(port.losses_per_second)
        };
        let is_about_it = |episode: &&Episode| {
            let subject = episode.finding.subject.as_ref();
            subject.is_some_and(|of| {
                of.device.as_ref() == Some(&facts.device) && of.port.is_none_or(|n| n == facts.number)
            })
        };
        let usual = if port.state == PortState::Active { Style::new() } else { Style::new().dim() };
        let style =
            interval.active.iter().find(is_about_it).map_or(usual, |episode| style(episode.finding.severity));
        let (state, rx, tx) = (json_name(port.state), gbps(port.rx_gbps), gbps(port.tx_gbps));
        Line::from(vec![
            Span::styled(
                format!("{} {state:7}{rx:>8}{tx:>8}{ceiling:>6}{used:>5} ", fit(&name, names)),
                style,
            ),
            format!("{:>bars$}", sparkline(history.collect(), facts.ceiling_gbps)).cyan(),
            Span::styled(format!("{loss:>7}{paused:>7}{:>6}", events(port.cnps_per_second)), style),
        ])
    };
    let heading = format!(
        "{:names$} state   rx Gb/s tx Gb/s    of  use {:bars$.bars$} loss/s paused CNP/s",
        "port", "history"
    );
    List { heading, rows: interval.ports.iter().map(row).collect() }
}

/// Bars for `history`, which has the latest first. A full bar is the ceiling, or else the highest figure.
fn sparkline(history: Vec<Option<f64>>, ceiling: Option<f64>) -> String {
    let set = NINE_LEVELS;
    let levels = [
        set.empty,
        set.one_eighth,
        set.one_quarter,
        set.three_eighths,
        set.half,
        set.five_eighths,
        set.three_quarters,
        set.seven_eighths,
        set.full,
    ];
    // On an idle port, a stray packet is not to fill a bar.
    let full = ceiling.unwrap_or_else(|| history.iter().flatten().copied().fold(0.001, f64::max));
    history
        .iter()
        .rev()
        .map(|gbps| levels[((8.0 * gbps.unwrap_or(0.0) / full).ceil() as usize).min(8)])
        .collect()
}

fn processes(view: &View, interval: &Interval) -> List {
    let names = name_width(interval);
    let note = |text: &str| vec![Line::from(text.to_owned()).dim()];
    let rows = match &view.users {
        None => note("reading"),
        Some(Err(why)) => note(why),
        Some(Ok(users)) if users.is_empty() => note("no process holds a queue pair"),
        Some(Ok(users)) => {
            let rows = users.iter().map(|(port, user)| {
                let (pid, command) =
                    (user.pid.map_or("-".into(), |pid| pid.to_string()), escape(&user.command));
                let workload = user.workload.as_ref().map(ToString::to_string).unwrap_or_default();
                Line::from(format!(
                    "{} {pid:>7} {:>5}  {command:16} {workload}",
                    fit(port, names),
                    user.queue_pairs
                ))
            });
            rows.collect()
        }
    };
    List { heading: format!("{:names$}     PID   QPs  process          job or pod", "port"), rows }
}

/// A line for each finding, or, given a `width` to wrap at, all that is known of each.
fn findings(view: &View, interval: &Interval, width: Option<usize>) -> List {
    let mut rows = Vec::new();
    let episodes =
        interval.active.iter().map(|one| (one, true)).chain(view.ended.iter().map(|one| (one, false)));
    for (episode, lasts) in episodes {
        let finding = &episode.finding;
        let (status, style) = match lasts {
            true => (json_name(finding.severity), style(finding.severity)),
            false => ("ended".into(), Style::new().dim()),
        };
        let head = Span::styled(format!("{} {status:7} {} ", clock(episode.since), finding.kind.id), style);
        // The title has the host's name, and the line is short of room.
        let summary = escape(&finding.summary).replace(&format!(" on {}", interval.host), "");
        let Some(width) = width else {
            rows.push(Line::from(vec![head, summary.into()]));
            continue;
        };
        let end = if lasts { String::new() } else { format!("at {}", clock(episode.until)) };
        rows.push(Line::from(vec![head, end.into()]));
        let details = finding
            .evidence
            .iter()
            .map(|line| escape(line))
            .chain([format!("fix: {}", escape(&finding.fix))]);
        rows.extend([summary].into_iter().chain(details).flat_map(|text| wrap(&text, width)).map(Line::from));
    }
    rows.extend(rows.is_empty().then(|| Line::from("none").dim()));
    List { heading: "since    finding".into(), rows }
}

/// Indented lines of at most `width` characters, unless one word is longer.
fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for word in text.split(' ') {
        match lines.last_mut().filter(|line| line.len() + word.len() < width) {
            Some(line) => *line += &format!(" {word}"),
            None => lines.push(format!("  {word}")),
        }
    }
    lines
}
