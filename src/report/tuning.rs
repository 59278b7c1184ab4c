//! `tune`'s ladder and its result.

use super::terminal::{BOLD, DIM};
use super::{Report, json};
use crate::diagnose::speed::JudgedMeasurement;
use crate::tune::{Bottleneck, Knob, Point, Step};
use crate::units::{bytes, figure};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Best {
    #[serde(flatten)]
    pub point: Point,
    pub gbps: f64,
    pub bottleneck: Bottleneck,
    /// The settings with the smallest size that reaches 90% of it.
    pub smallest: Option<Point>,
    pub out_of_time: bool,
    pub bw_command: String,
    pub perftest_command: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Rung {
    change: Knob,
    gbps: f64,
    /// As a factor.
    gain: f64,
    settings: Point,
}

/// `tune`'s part of the JSON document.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Tuning {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    steps: Option<Vec<Rung>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    best: Option<Best>,
}

impl Report {
    pub fn tuning_start(&mut self, point: &Point, rated: &JudgedMeasurement) {
        self.document.results.push(json::Row::new(&rated.measurement.plan.op.to_string(), rated));
        self.document.tuning.steps = Some(Vec::new());
        self.show(|| format!("\n{}", line("start", rated.measurement.gbps(), "", &describe(point))));
    }

    pub fn tuning_step(&mut self, step: &Step) {
        let gain = step.gbps / step.before_gbps.max(f64::MIN_POSITIVE);
        self.document.tuning.steps.get_or_insert_default().push(Rung {
            change: step.knob,
            gbps: step.gbps,
            gain,
            settings: step.to,
        });
        let shown =
            if gain < 2.0 { format!("+{:.0}%", 100.0 * (gain - 1.0)) } else { format!("x {}", figure(gain)) };
        self.show(|| line("", step.gbps, &shown, &change(step)));
    }

    pub fn tuning_best(&mut self, best: Best, rated: &JudgedMeasurement) {
        self.document.results.push(json::Row::new(&rated.measurement.plan.op.to_string(), rated));
        self.show(|| conclusion(&best));
        self.document.tuning.best = Some(best);
    }
}

fn line(label: &str, gbps: f64, gain: &str, text: &str) -> String {
    format!("{BOLD}{label:<8}{BOLD:#}{:>9} Gb/s {gain:>9}   {text}\n", figure(gbps))
}

fn describe(point: &Point) -> String {
    let Point { depth, signal_every, post_list, qps, mtu, .. } = point;
    let inline = if point.inline { ", inline" } else { "" };
    let size = bytes(point.size.into());
    format!(
        "{size}, depth {depth}, 1 in {signal_every} signalled, lists of {post_list}, queue pairs {qps}, MTU \
         {mtu}{inline}"
    )
}

fn change(Step { knob, from, to, .. }: &Step) -> String {
    let text = match knob {
        Knob::Size => format!("size {} -> {}", bytes(from.size.into()), bytes(to.size.into())),
        Knob::Depth => format!("depth {} -> {}", from.depth, to.depth),
        Knob::Signalling => format!("signalling 1 in {} -> 1 in {}", from.signal_every, to.signal_every),
        Knob::PostList => format!("post list {} -> {}", from.post_list, to.post_list),
        Knob::Inline => format!("inline data {}", if to.inline { "on" } else { "off" }),
        Knob::Mtu => format!("MTU {} -> {}", from.mtu, to.mtu),
        Knob::Qps => format!("queue pairs {} -> {}", from.qps, to.qps),
    };
    let needs_depth = *knob != Knob::Depth && from.depth != to.depth;
    if needs_depth {
        format!("{text} {DIM}(with the depth of {} that it needs){DIM:#}", to.depth)
    } else {
        text
    }
}

fn conclusion(best: &Best) -> String {
    let limit = match best.bottleneck {
        Bottleneck::Link => "the link: it is full",
        Bottleneck::Pcie => "PCIe: it is full",
        Bottleneck::OneQueuePair => "what one queue pair carries: more of them would gain",
        Bottleneck::MessageRate => "the message rate: larger messages would gain",
        Bottleneck::LatencyTimesWindow => "latency times window: more in flight would gain",
        Bottleneck::Cpu => "the CPU, which is what a software device runs on",
        Bottleneck::Unknown => {
            "not found among the settings; `rdmakit check` looks at the link and the hosts"
        }
    };
    let mut text = line("best", best.gbps, "", &describe(&best.point));
    if best.out_of_time {
        text += "        the search ran out of time; start it again from these settings to go on\n";
    }
    text += &format!("\n{BOLD}limit{BOLD:#}   {limit}\n");
    if let Some(Point { size, depth, .. }) = best.smallest {
        text += &format!("{BOLD}90%{BOLD:#}     from {} messages, at depth {depth}\n", bytes(size.into()));
    }
    text + &format!(
        "{BOLD}repeat{BOLD:#}  {}\n        {}\n",
        super::escape(&best.bw_command),
        super::escape(&best.perftest_command)
    )
}
