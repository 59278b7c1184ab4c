//! An interval as log lines, each of which starts with the time and can be read by itself.

use super::Changes;
use crate::diagnose::live::{Interval, PortStatus};
use crate::report::tables::json_name;
use crate::report::{Ignored, escape};
use crate::units::figure;
use rdmakit_verbs::PortState;
use std::time::{Duration, SystemTime};

fn line(time: SystemTime, text: &str) -> String {
    format!("{}  {text}\n", humantime::format_rfc3339_millis(time))
}

pub(super) fn opening(first: &Interval) -> String {
    let active = first.ports.iter().filter(|port| port.state == PortState::Active).count();
    line(first.time, &format!("watching {}: {active} of {} ports active", first.host, first.ports.len()))
}

/// One line for all ports, in which those with nothing to show are only counted.
pub(super) fn ports(interval: &Interval) -> String {
    let mut parts: Vec<_> = interval.ports.iter().filter_map(port).collect();
    let idle = interval.ports.len() - parts.len();
    if idle > 0 || parts.is_empty() && interval.peers.is_empty() {
        parts.push(format!("{idle} {} idle", if idle == 1 { "port" } else { "ports" }));
    }
    parts.extend(interval.peers.iter().map(|peer| match peer.failure {
        Some(_) => format!("{} not probed", peer.name),
        None => {
            let working = peer.verdicts().filter(|(_, works)| *works).count();
            format!("{} answers on {working} of {} rails", peer.name, peer.rails.len())
        }
    }));
    line(interval.time, &parts.join("; "))
}

fn port(port: &PortStatus) -> Option<String> {
    if port.state != PortState::Active {
        return Some(format!("{} {}", port.facts, json_name(port.state)));
    }
    let rates = [
        (port.losses_per_second, "losses"),
        (port.pauses_per_second, "pauses"),
        (port.cnps_per_second, "CNPs"),
    ];
    let rates = rates
        .into_iter()
        .filter_map(|(rate, what)| Some(format!(", {} {what}/s", figure(rate.filter(|&rate| rate > 0.0)?))));
    let remarks: String =
        rates.chain(port.saturated().iter().map(|name| format!(", {name} saturated"))).collect();
    let [rx, tx] = [port.rx_gbps, port.tx_gbps].map(|gbps| gbps.map_or("?".into(), figure));
    (rx != "0" || tx != "0" || !remarks.is_empty())
        .then(|| format!("{} rx {rx} tx {tx} Gb/s{remarks}", port.facts))
}

pub(super) fn changes(time: SystemTime, Changes { started, ended }: Changes, ignored: &Ignored) -> String {
    let starts = started.iter().map(|finding| {
        let mark = if ignored.covers(finding) { " (ignored)" } else { "" };
        let evidence: String = finding.evidence.iter().map(|line| format!("; {}", escape(line))).collect();
        let (severity, id, summary) =
            (json_name(finding.severity), finding.kind.id, escape(&finding.summary));
        format!("{severity} {id}{mark}: {summary}{evidence}; fix: {}", escape(&finding.fix))
    });
    let ends = ended.iter().map(|episode| {
        let time = episode.duration();
        let time = match time.as_secs() {
            ..60 => format!("{:.1}s", time.as_secs_f64()),
            seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
        };
        format!("ended {} after {time}: {}", episode.finding.kind.id, escape(&episode.finding.summary))
    });
    starts.chain(ends).map(|text| line(time, &text)).collect()
}
