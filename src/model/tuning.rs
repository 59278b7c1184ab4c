//! What `tune` works on and reports: the settings, each change that gained, and the best result.

use super::run::Fields;
use rdmakit_verbs::Mtu;
use serde::{Deserialize, Serialize};

/// A setting that the search can change, the easiest for an application first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Knob {
    Size,
    Depth,
    #[serde(rename = "signal_every")]
    #[value(alias = "signal_every")]
    Signalling,
    #[value(alias = "post_list")]
    PostList,
    Inline,
    Mtu,
    Qps,
}

/// A value for every setting that the search can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Point {
    pub size: u32,
    pub qps: u32,
    pub depth: u32,
    pub post_list: u32,
    pub signal_every: u32,
    pub inline: bool,
    pub mtu: Mtu,
}

/// One change that gained. Both figures are medians of alternating runs.
#[derive(Clone, Debug)]
pub struct Step {
    pub knob: Knob,
    pub from: Point,
    pub to: Point,
    pub before_gbps: f64,
    pub gbps: f64,
}

impl Step {
    /// The gain as a factor.
    pub fn gain(&self) -> f64 {
        self.gbps / self.before_gbps.max(f64::MIN_POSITIVE)
    }
}

/// A [`Step`] as a run records it.
#[derive(Serialize, Deserialize)]
pub struct StepRecord {
    pub change: Knob,
    pub gbps: f64,
    pub gain: f64,
    pub settings: Point,
    #[serde(flatten)]
    pub unknown: Fields,
}

/// What holds the best result back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Bottleneck {
    Link,
    Pcie,
    OneQueuePair,
    MessageRate,
    LatencyTimesWindow,
    Cpu,
    /// No setting helps, and the figure is short of what the port could carry.
    Unknown,
}

/// The result of a search.
#[derive(Serialize, Deserialize)]
pub struct Best {
    #[serde(flatten)]
    pub point: Point,
    pub gbps: f64,
    pub bottleneck: Bottleneck,
    /// The settings with the smallest message size that reaches 90% of `gbps`.
    pub smallest: Option<Point>,
    pub out_of_time: bool,
    /// The commands that repeat the measurement.
    pub bw_command: String,
    pub perftest_command: String,
    #[serde(flatten)]
    pub unknown: Fields,
}
