//! What `mesh` records in a run: the hosts, rails, culprits and pairs. The fields are a released interface
//! (docs/fleets.md): add, but never rename or remove.

use super::Verdict;
use crate::model::hostlist::MOST_HOSTS;
use crate::units::figure;
use serde::de::{DeserializeSeed, Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

/// The most pairs that a saved run may have: every pair of 4096 hosts on eight rails, in 3.5 GiB of memory.
pub const MAX_PAIRS: usize = 1 << 27;

/// Any text in a fleet may come from a peer or a file, so whoever shows it escapes it.
#[derive(Default, Serialize)]
pub struct Fleet {
    pub hosts: Vec<HostRecord>,
    pub rails: Vec<RailRecord>,
    pub culprits: Vec<Culprit>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub many_to_one: Vec<ManyToOne>,
    pub pairs: Pairs,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HostRecord {
    pub name: String,
    /// The host never joined, or left before the end.
    pub lost: bool,
    /// The host's port on each rail, by the rail's name.
    pub ports: BTreeMap<String, PortSummary>,
}

/// The facts of a port that are compared across the fleet, under the names that `devices` gives them.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PortSummary {
    pub device: String,
    pub port: u8,
    pub data_gbps: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_gbps: Option<f64>,
    pub active_mtu: Option<u32>,
    pub pcie: Option<crate::model::PcieLink>,
    pub firmware: Option<String>,
    /// The memory that was tested through the port, if a GPU's was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<super::gpu::MemoryName>,
}

impl PortSummary {
    pub fn rate(&self) -> Option<String> {
        self.data_gbps.map(|rate| format!("{} Gb/s", (rate * 10.0).round() / 10.0))
    }

    pub fn describe(&self) -> String {
        let facts = [
            Some(format!("{}/{}", self.device, self.port)),
            self.rate(),
            self.active_mtu.map(|mtu| format!("MTU {mtu}")),
            self.pcie.as_ref().map(|link| format!("PCIe {link}")),
            self.firmware.as_ref().map(|version| format!("firmware {version}")),
            self.memory.map(|memory| format!("{memory} memory")),
        ];
        facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RailRecord {
    pub name: String,
    pub median_gbps: Option<f32>,
    /// True if a device is software, so that the figures describe CPUs and not an adapter.
    pub software: bool,
    /// The traffic class of the first pair that was tested, if that is not 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic_class: Option<u8>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Culprit {
    /// The host's name, or for a group a folded list such as `n[1-4]`.
    pub host: String,
    /// The id of the finding that explains the fault.
    pub finding: String,
    /// `host`, `port`, `pair` or `groups`.
    pub scope: String,
    /// The other side of a pair, or the other groups.
    pub peer: Option<String>,
    /// The direction that fails, seen from `host`: `out`, `in` or `both`.
    pub direction: Option<String>,
    pub rail: Option<String>,
}

/// The result of all other hosts sending to one at once.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ManyToOne {
    pub to: String,
    pub rail: String,
    /// All bytes over the time from the start signal to the last report, so a lower bound.
    pub total_gbps: f32,
    /// Each sender's Gb/s, or `None` if it failed.
    pub senders: BTreeMap<String, Option<f32>>,
    /// On Ethernet, as is `ecn`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pfc: Option<Mechanism>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ecn: Option<Mechanism>,
}

/// What the counters of a many-to-one load say about PFC or about ECN.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Mechanism {
    pub state: MechanismState,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MechanismState {
    Works,
    Broken,
    #[default]
    #[serde(other)]
    Untested,
}

impl ManyToOne {
    /// A line each for PFC and ECN, such as `PFC works: senders were paused, and nothing was lost`.
    pub fn mechanisms(&self) -> impl Iterator<Item = String> {
        [("PFC", &self.pfc), ("ECN", &self.ecn)].into_iter().filter_map(|(name, mechanism)| {
            let Mechanism { state, reason } = mechanism.as_ref()?;
            Some(format!("{name} {}: {reason}", ["works", "is broken", "went untested"][*state as usize]))
        })
    }
    pub fn describe(&self) -> String {
        let (figures, gbps) =
            (|| self.senders.values().flatten().copied(), |value: f32| figure(value.into()));
        let range = figures().reduce(f32::min).zip(figures().reduce(f32::max));
        format!(
            "{} to {} on rail {}: at least {} Gb/s in all{}",
            crate::units::counted(self.senders.len(), "sender"),
            self.to,
            self.rail,
            gbps(self.total_gbps),
            range
                .map(|(low, high)| format!(", from {} to {} each", gbps(low), gbps(high)))
                .unwrap_or_default()
        )
    }
}

/// How far the test of one direction of a pair came.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// The bandwidth was measured.
    Measured,
    /// Some flows fail in this direction. The bandwidth is that of a good one.
    SomeFlowsFail,
    /// Nothing arrives in this direction.
    Blocked,
    /// Packets arrive, but the way back is blocked, so none is acknowledged.
    Unanswered,
    #[default]
    #[serde(other)]
    Failed,
}

impl State {
    pub fn word(self) -> &'static str {
        match self {
            Self::Measured => "measured",
            Self::SomeFlowsFail => "some-flows-fail",
            Self::Blocked => "blocked",
            Self::Unanswered => "unanswered",
            Self::Failed => "failed",
        }
    }
}

/// One direction of one pair on one rail. There can be millions, so hosts and rails are indices in [`Pairs`].
#[derive(Clone, Copy)]
pub struct Cell {
    pub from: u32,
    pub to: u32,
    pub rail: u8,
    pub state: State,
    pub verdict: Verdict,
    /// The pair was tested again with no other pair running.
    pub alone: bool,
    pub gbps: Option<f32>,
    pub ceiling_gbps: Option<f32>,
}

#[derive(Default)]
pub struct Pairs {
    pub hosts: Vec<String>,
    pub rails: Vec<String>,
    pub cells: Vec<Cell>,
}

/// A [`Cell`] as JSON holds it, with names in place of indices.
#[derive(Serialize, Deserialize)]
struct PairRecord<'a> {
    from: Cow<'a, str>,
    to: Cow<'a, str>,
    #[serde(default)]
    rail: Cow<'a, str>,
    verdict: Verdict,
    state: Option<State>,
    gbps: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ceiling_gbps: Option<f32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    alone: bool,
}

impl Pairs {
    /// The names of a cell's sender, receiver and rail.
    pub fn names(&self, cell: &Cell) -> [&str; 3] {
        [&self.hosts[cell.from as usize], &self.hosts[cell.to as usize], &self.rails[usize::from(cell.rail)]]
    }
}

impl Serialize for Pairs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.cells.iter().map(|cell| {
            let [from, to, rail] = self.names(cell).map(Cow::from);
            let &Cell { verdict, state, gbps, ceiling_gbps, alone, .. } = cell;
            PairRecord { from, to, rail, verdict, state: Some(state), gbps, ceiling_gbps, alone }
        }))
    }
}

/// Deserialises the list of pairs, or `null`, and calls the function after each pair.
pub struct PairsReader<F>(pub F);

impl<'de, F: FnMut()> DeserializeSeed<'de> for PairsReader<F> {
    type Value = Option<Pairs>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de, F: FnMut()> Visitor<'de> for PairsReader<F> {
    type Value = Option<Pairs>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a list of pairs")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self::Value, A::Error> {
        let (mut pairs, mut hosts, mut rails) = (Pairs::default(), HashMap::new(), HashMap::new());
        let index = |known: &mut HashMap<String, u32>, names: &mut Vec<String>, name: Cow<'_, str>| {
            *known.entry(name.into_owned()).or_insert_with_key(|name| {
                names.push(name.clone());
                names.len() as u32 - 1
            })
        };
        while let Some(pair) = list.next_element::<PairRecord<'_>>()? {
            if pairs.cells.len() == MAX_PAIRS {
                return Err(A::Error::custom(format!("more than {MAX_PAIRS} pairs")));
            }
            let rail = index(&mut rails, &mut pairs.rails, pair.rail);
            pairs.cells.push(Cell {
                from: index(&mut hosts, &mut pairs.hosts, pair.from),
                to: index(&mut hosts, &mut pairs.hosts, pair.to),
                rail: rail.try_into().map_err(|_| A::Error::custom("more than 256 rails"))?,
                state: pair.state.or(pair.gbps.map(|_| State::Measured)).unwrap_or_default(),
                verdict: pair.verdict,
                alone: pair.alone,
                gbps: pair.gbps,
                ceiling_gbps: pair.ceiling_gbps,
            });
            if hosts.len() > MOST_HOSTS {
                return Err(A::Error::custom(format!("more than {MOST_HOSTS} hosts")));
            }
            self.0();
        }
        Ok(Some(pairs))
    }
}

impl Culprit {
    /// Who is to blame, in a few words such as `n1 -> n2, on rail mlx5_0`.
    pub fn describe(&self) -> String {
        let (host, direction) = (&self.host, self.direction.as_deref());
        let who = match (&self.peer, direction) {
            (Some(peer), Some("out")) => format!("{host} -> {peer}"),
            (Some(peer), Some("in")) => format!("{peer} -> {host}"),
            (Some(peer), _) => format!("{host} <-> {peer}"),
            (None, Some("out")) => format!("{host}, sending"),
            (None, Some("in")) => format!("{host}, receiving"),
            (None, _) => host.clone(),
        };
        self.rail.iter().fold(who, |who, rail| format!("{who}, on rail {rail}"))
    }
}
