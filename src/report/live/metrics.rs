//! The latest interval as Prometheus metrics, for `watch --listen`. The names and labels are a released
//! interface. `device` and `port` are spelt as in node_exporter, so that queries can join the two.

use super::json::seconds;
use crate::diagnose::live::{Interval, PortStatus};
use crate::host::counters::Meaning::{self, *};
use crate::name::Name;
use crate::report::Ignored;
use crate::report::prometheus::{BYTES_PER_GIGABIT, PORT_RATE, PORT_UP, PORTS_ACTIVE, label};
use crate::report::tables::json_name;
use parking_lot::Mutex;
use rdmakit_verbs::PortState;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// A metric's name after `rdmakit_`, and its help text. A name that ends in `_total` is a counter's.
type Metric = (&'static str, &'static str);

const SAMPLED: Metric = ("watch_sample_timestamp_seconds", "When the ports were last sampled.");
const INTERVAL: Metric = ("watch_interval_seconds", "The time between two samples.");
const INFO: Metric = ("port_info", "1 for each port, with what is known of it.");
const SENT: Metric = ("port_transmitted_bytes_total", "Bytes that the port has sent.");
const RECEIVED: Metric = ("port_received_bytes_total", "Bytes that the port has received.");
const EVENTS: Metric = ("port_events_total", "One of the driver's counters. Several may count one event.");
const PAUSED: Metric =
    ("port_paused_seconds_total", "Time for which pause frames received or sent held the link.");
const SATURATED: Metric = ("port_saturated", "1 for each counter that can hold no more.");
const PEER_UP: Metric = ("peer_up", "Whether the peer's server was reached and its rails could be probed.");
const PROBE: Metric = ("probe_success", "Whether the last probe of the peer passed both ways on this rail.");
const FINDING: Metric = ("finding_active", "1 for each finding while it lasts.");

/// The value of the label `event`, which is the same for every driver.
fn event(meaning: Meaning) -> Option<&'static str> {
    Some(match meaning {
        LinkFlaps => "link_flap",
        BitErrors | CrcErrors | FecUncorrected => "link_error",
        FecCorrected => "fec_corrected",
        GapsSeen | GapsReported | GapsInReadAnswers => "sequence_gap",
        Retries => "retry",
        Resent => "resent",
        Discards | SendDiscards | AdapterDrops => "discard",
        NotReadySeen | NotReadySeenInSoftware | NotReadyReported => "receiver_not_ready",
        EcnMarks | CnpsSent | CnpsHandled => "congestion",
        CreditWaits => "credit_wait",
        PausesReceived => "pause_received",
        PausesSent => "pause_sent",
        BondFailures => "bond_member_down",
        PcieCorrected => "pcie_corrected",
        PcieUncorrected => "pcie_uncorrected",
        _ => return None,
    })
}

/// Holds the latest interval, and makes its text when somebody first asks.
pub struct Metrics {
    ignored: Ignored,
    interval: Duration,
    latest: Mutex<Arc<(Interval, OnceLock<Arc<str>>)>>,
}

impl Metrics {
    pub fn new(first: Interval, interval: Duration, ignored: Ignored) -> Self {
        Self { ignored, interval, latest: Arc::new((first, OnceLock::new())).into() }
    }

    pub fn update(&self, interval: Interval) {
        *self.latest.lock() = Arc::new((interval, OnceLock::new()));
    }

    pub fn text(&self) -> Arc<str> {
        let latest = Arc::clone(&self.latest.lock());
        Arc::clone(latest.1.get_or_init(|| self.series(&latest.0).text().into()))
    }

    fn series(&self, interval: &Interval) -> Series {
        let mut series = Series::default();
        series.set(SAMPLED, &[], seconds(interval.time));
        series.set(INTERVAL, &[], self.interval.as_secs_f64());
        series.set(
            PORTS_ACTIVE,
            &[],
            interval.ports.iter().filter(|port| port.state == PortState::Active).count(),
        );
        interval.ports.iter().for_each(|port| series.port(port));
        for peer in &interval.peers {
            let name = ("peer", peer.name.as_str());
            series.set(PEER_UP, &[name], u8::from(peer.failure.is_none()));
            peer.verdicts()
                .for_each(|(rail, works)| series.set(PROBE, &[name, ("rail", rail)], u8::from(works)));
        }
        for finding in interval.active.iter().map(|episode| &episode.finding) {
            let subject = finding.subject.as_deref().cloned().unwrap_or_default();
            let labels = [
                ("id", finding.kind.id),
                ("severity", &json_name(finding.severity)),
                (
                    "peer",
                    subject.host.as_ref().filter(|host| **host != interval.host).map_or("", Name::as_str),
                ),
                ("device", subject.device.as_ref().map_or("", Name::as_str)),
                ("port", &json_name(subject.port)),
                ("rail", subject.rail.as_deref().unwrap_or_default()),
                ("ignored", if self.ignored.covers(finding) { "true" } else { "" }),
            ];
            series.set(FINDING, &labels, 1);
        }
        series
    }
}

/// Values by metric and labels, since Prometheus rejects a series that comes twice.
#[derive(Default)]
struct Series(BTreeMap<Metric, BTreeMap<String, String>>);

impl Series {
    /// Labels that are empty are left out.
    fn set(&mut self, metric: Metric, labels: &[(&str, &str)], value: impl ToString) {
        let given: Vec<_> = labels
            .iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| label(name, value))
            .collect();
        let labels = if given.is_empty() { String::new() } else { format!("{{{}}}", given.join(",")) };
        self.0.entry(metric).or_default().insert(labels, value.to_string());
    }

    fn port(&mut self, port: &PortStatus) {
        let (facts, number) = (&port.facts, port.facts.number.to_string());
        let mut set = |metric, more: &[(&str, &str)], value: Option<String>| {
            let labels = [&[("device", facts.device.as_str()), ("port", &number)], more].concat();
            value.into_iter().for_each(|value| self.set(metric, &labels, value));
        };
        let info = [
            ("link_layer", &*json_name(facts.link_layer)),
            ("netdev", facts.netdev.as_ref().map_or("", Name::as_str)),
            ("firmware", facts.firmware.as_deref().unwrap_or_default()),
        ];
        set(INFO, &info, Some("1".into()));
        let up = (port.state != PortState::Unknown).then_some(u8::from(port.state == PortState::Active));
        set(PORT_UP, &[], up.map(|up| up.to_string()));
        set(PORT_RATE, &[], facts.link_gbps.map(|gbps| (gbps * BYTES_PER_GIGABIT).round().to_string()));
        set(SENT, &[], port.tx_bytes.map(|bytes| bytes.to_string()));
        set(RECEIVED, &[], port.rx_bytes.map(|bytes| bytes.to_string()));
        for total in &port.totals {
            let (count, name) = (&total.count, total.count.name());
            let (counter, interface) =
                (("counter", &*name), ("interface", count.interface.as_ref().map_or("", Name::as_str)));
            set(SATURATED, &[counter, interface], total.saturated.then(|| "1".into()));
            if total.saturated && count.is_wide() {
                // Prometheus would take the failed read for a huge increase.
                continue;
            }
            if let meaning @ (PauseTimeReceived | PauseTimeSent) = count.meaning() {
                let direction = ("direction", if meaning == PauseTimeSent { "sent" } else { "received" });
                let labels = [direction, ("priority", &json_name(count.priority)), interface];
                set(PAUSED, &labels, Some((total.value as f64 / 1e6).to_string()));
            } else if let Some(event) = event(count.meaning()) {
                set(EVENTS, &[("event", event), counter, interface], Some(total.value.to_string()));
            }
        }
    }

    fn text(&self) -> String {
        let mut text = String::new();
        for ((name, help), series) in &self.0 {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            text += &format!("# HELP rdmakit_{name} {help}\n# TYPE rdmakit_{name} {kind}\n");
            text.extend(series.iter().map(|(labels, value)| format!("rdmakit_{name}{labels} {value}\n")));
        }
        text
    }
}
