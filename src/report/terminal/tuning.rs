//! The lines that `tune` prints in the terminal: the start, each change that gained, and the best result.

use super::{BOLD, DIM, escape};
use crate::model::tuning::{Best, Bottleneck, Knob, Point, Step};
use crate::units::{bytes, figure};

pub fn start(point: &Point, gbps: f64) -> String {
    format!("\n{}", line("start", gbps, "", &describe(point)))
}

pub fn step(step: &Step) -> String {
    let gain = match step.gain() {
        small @ ..2.0 => format!("+{:.0}%", 100.0 * (small - 1.0)),
        large => format!("x {}", figure(large)),
    };
    line("", step.gbps, &gain, &change(step))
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

pub fn conclusion(best: &Best) -> String {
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
        escape(&best.bw_command),
        escape(&best.perftest_command)
    )
}
