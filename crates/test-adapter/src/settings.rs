//! The test adapter's settings for one host: a profile and its overrides, read from an environment variable.

use crate::link::BondHash;
use crate::no_data::{Model, NANOSECOND};
use crate::profile::{GidType, Profile};
use crate::rails::Rails;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

/// Holds a profile's name and then `KEY=VALUE` words, of which the later ones win.
pub(crate) const VARIABLE: &str = "RDMAKIT_TEST_ADAPTER";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PortState {
    Down,
    /// A link, but no subnet manager.
    Init,
    Active,
}

/// Which reads get the bytes from before a write to the same address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reorder {
    None,
    /// Those posted with no fence, before the write's completion was polled.
    Unordered,
    /// The first after each write, however it was posted.
    First,
}

/// The generations of EFA devices, by the operations that each adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum EfaOperations {
    Sends,
    Reads,
    Writes,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) profile: &'static Profile,
    /// Only hosts with the same fabric name can reach each other.
    pub(crate) fabric: String,
    pub(crate) host: u8,
    pub(crate) delivers: f64,
    pub(crate) bond: u8,
    pub(crate) bond_hash: BondHash,
    /// The rate that `ibv_query_port` gives, as a percentage of a link's true rate.
    pub(crate) reports: f64,
    pub(crate) state: PortState,
    pub(crate) down_after_bytes: Option<u64>,
    pub(crate) down_after: Option<Duration>,
    pub(crate) mtu: u32,
    pub(crate) black_hole_above: u32,
    /// The dead one of several equal paths that leave this host, and how many there are.
    pub(crate) dead_path: Option<(u16, u16)>,
    pub(crate) honours_flow_labels: bool,
    pub(crate) pkeys: Vec<u16>,
    pub(crate) only_gid_type: Option<GidType>,
    pub(crate) gid_shift: u8,
    pub(crate) routers: u8,
    pub(crate) subnet: u8,
    pub(crate) grh_required: bool,
    pub(crate) has_devices: bool,
    /// Whether a port that goes down raises `IBV_EVENT_DEVICE_FATAL` in place of `IBV_EVENT_PORT_ERR`.
    pub(crate) down_is_fatal: bool,
    pub(crate) reorder: Reorder,
    pub(crate) efa_operations: EfaOperations,
    /// One in this many arriving data packets is damaged.
    pub(crate) corrupt: Option<u64>,
    /// Takes the place of `delivers` for a request whose buffer has no relaxed ordering.
    pub(crate) strict_delivers: Option<f64>,
    pub(crate) gpu: crate::nic::GpuSettings,
    pub(crate) model: Model,
    pub(crate) rails: Rails,
}

impl FromStr for Settings {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut words = text.split_whitespace();
        let name = words.next().unwrap_or_default();
        let profile = Profile::named(name).ok_or_else(|| {
            format!("no profile {name:?}; there are {}", Profile::ALL.map(|profile| profile.name).join(", "))
        })?;
        let mut settings = Self {
            profile,
            fabric: "default".into(),
            host: 1,
            delivers: profile.delivers,
            bond: 1,
            bond_hash: BondHash::Layer3And4,
            reports: 100.0,
            state: PortState::Active,
            down_after_bytes: None,
            down_after: None,
            mtu: profile.mtu,
            black_hole_above: 4096,
            dead_path: None,
            honours_flow_labels: true,
            pkeys: profile.pkeys.to_vec(),
            only_gid_type: None,
            gid_shift: 0,
            routers: 0,
            subnet: 0,
            grh_required: false,
            has_devices: true,
            down_is_fatal: false,
            reorder: Reorder::None,
            efa_operations: EfaOperations::Writes,
            corrupt: None,
            strict_delivers: None,
            gpu: Default::default(),
            model: Model::default(),
            rails: Rails::default(),
        };
        for word in words {
            let known = word.split_once('=').and_then(|(key, value)| settings.set(key, value));
            known.ok_or_else(|| format!("{word:?} is not a setting of {name}, or is out of range"))?;
        }
        Ok(settings)
    }
}

impl Settings {
    fn set(&mut self, key: &str, value: &str) -> Option<()> {
        let profile = self.profile;
        match (key, value) {
            // Settings that this profile would ignore are refused, so that no figure is misread.
            ("gbps" | "qp-gbps" | "latency-ns" | "doorbell-ns", _) if profile.moves_data => return None,
            (
                "delivers" | "bond" | "down-after-bytes" | "down-after-ms" | "black-hole-above" | "routers",
                _,
            ) if !profile.moves_data => return None,
            ("reorder" | "corrupt" | "strict-delivers" | "down-event", _) if !profile.moves_data => {
                return None;
            }
            ("bond-hash" | "reports" | "dead-path", _) if !profile.moves_data => return None,
            ("dead-path", _) => {
                let (dead, paths) = value.split_once('/')?;
                let paths = within(paths, 1..=1024)?;
                self.dead_path = Some((within(dead, 0..=paths - 1)?, paths));
            }
            ("flow-labels", "ignored") => self.honours_flow_labels = false,
            ("bond-hash", "layer2") => self.bond_hash = BondHash::Layer2,
            ("bond-hash", "layer3+4") => self.bond_hash = BondHash::Layer3And4,
            ("reports", _) => self.reports = within(value, 1.0..=1000.0)?,
            ("gbps", _) => self.model.link_per_byte = Model::per_byte(within(value, 0.01..=10_000.0)?),
            ("qp-gbps", _) => self.model.qp_per_byte = Model::per_byte(within(value, 0.01..=10_000.0)?),
            ("latency-ns", _) => self.model.latency = within(value, 0..=1_000_000_000)? * NANOSECOND,
            ("doorbell-ns", _) => self.model.doorbell = within(value, 0..=1_000_000)? * NANOSECOND,
            // The name becomes part of a socket's name, whose length is limited.
            ("fabric", _) if value.len() <= 48 => self.fabric = value.into(),
            ("host", _) => self.host = within(value, 1..=254)?,
            ("delivers", _) => self.delivers = within(value, 0.1..=1000.0)?,
            ("bond", _) => self.bond = within(value, 1..=8)?,
            ("state", "down") => self.state = PortState::Down,
            ("state", "init") => self.state = PortState::Init,
            ("state", "active") => self.state = PortState::Active,
            ("down-after-bytes", _) => self.down_after_bytes = Some(value.parse().ok()?),
            ("down-after-ms", _) => self.down_after = Some(Duration::from_millis(value.parse().ok()?)),
            ("mtu", _) => self.mtu = within(value, 256..=4096).filter(|mtu: &u32| mtu.is_power_of_two())?,
            ("black-hole-above", _) => self.black_hole_above = within(value, 0..=4096)?,
            ("pkeys", _) if value.split(',').count() <= profile.pkey_slots.into() => {
                let parse = |pkey: &str| u16::from_str_radix(pkey.trim_start_matches("0x"), 16).ok();
                self.pkeys = value.split(',').map(parse).collect::<Option<_>>()?;
            }
            _ if ["gpu-", "dma-buf", "data-direct", "peer-memory"]
                .iter()
                .any(|start| key.starts_with(start)) =>
            {
                self.gpu.set(key, value)?;
            }
            ("roce", "v1") => self.only_gid_type = Some(GidType::RoceV1),
            ("roce", "v2") => self.only_gid_type = Some(GidType::RoceV2),
            ("gid-shift", _) => {
                let last = profile.gids.last().map_or(0, |&(slot, ..)| slot);
                self.gid_shift = within(value, 0..=profile.gid_slots - 1 - last)?;
            }
            ("routers", _) => self.routers = value.parse().ok()?,
            ("subnet", _) => self.subnet = value.parse().ok()?,
            ("grh-required", _) => self.grh_required = value.parse().ok()?,
            ("devices", "none") => self.has_devices = false,
            ("down-event", "port") => self.down_is_fatal = false,
            ("down-event", "fatal") => self.down_is_fatal = true,
            ("efa-rdma", "none") => self.efa_operations = EfaOperations::Sends,
            ("efa-rdma", "read") => self.efa_operations = EfaOperations::Reads,
            ("efa-rdma", "write") => self.efa_operations = EfaOperations::Writes,
            ("reorder", "false") => self.reorder = Reorder::None,
            ("reorder", "true") => self.reorder = Reorder::Unordered,
            ("reorder", "first") => self.reorder = Reorder::First,
            ("corrupt", _) => self.corrupt = Some(within(value, 1..=u64::MAX)?),
            ("strict-delivers", _) => self.strict_delivers = Some(within(value, 0.1..=1000.0)?),
            _ if profile.moves_data => self.rails.set(key, value)?,
            _ => return None,
        }
        Some(())
    }
}

pub(crate) fn within<T: FromStr + PartialOrd>(text: &str, range: RangeInclusive<T>) -> Option<T> {
    text.parse().ok().filter(|value| range.contains(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_words_win() {
        let settings: Settings = "connectx-ib host=2 pkeys=0x8001,7fff host=3".parse().unwrap();
        assert_eq!((settings.host, settings.pkeys), (3, vec![0x8001, 0x7fff]));
    }

    #[test]
    fn mistakes_are_named() {
        for word in
            ["host=0", "delivers=NaN", "mtu=1500", "pkeys=1,2", "gid-shift=7", "speed=1", "gbps=1", "bond"]
        {
            assert!(format!("minimal {word}").parse::<Settings>().unwrap_err().contains(word));
        }
        for word in ["gbps=0", "latency-ns=-1", "delivers=50"] {
            assert!(format!("no-data {word}").parse::<Settings>().unwrap_err().contains(word));
        }
        assert!("".parse::<Settings>().unwrap_err().contains("connectx-roce"));
    }
}
