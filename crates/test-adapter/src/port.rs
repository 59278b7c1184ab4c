//! The one port of a test adapter's device: its addresses, its state, and the paths that it accepts.

use crate::abi::ibv_ah_attr;
use crate::link::Link;
use crate::profile::{Fabric, GidType, Origin};
use crate::rule::{Rule, Verb};
use crate::settings::{PortState, Settings};
use crate::wire::Envelope;
use nix::errno::Errno;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Instant;

/// A locally administered prefix, so that no GUID is a real device's.
const GUID_PREFIX: u64 = 0x0200_00ff_fe00_0000;
const LINK_LOCAL: u64 = 0xfe80 << 48;

/// Every address of host N ends in the byte N, which is all that the fabric routes by.
pub(crate) struct Port {
    pub(crate) settings: &'static Settings,
    device: usize,
    pub(crate) state: PortState,
    pub(crate) link: Link,
    carried: u64,
    first_packet: Option<Instant>,
    /// The port has gone down, and the contexts have not been told yet.
    went_down: bool,
}

impl Port {
    pub(crate) fn new(settings: &'static Settings, device: usize) -> Self {
        let rails = &settings.rails;
        let delivers = if rails.slow == Some(device) { settings.delivers / 2.0 } else { settings.delivers };
        let member_rate = settings.profile.data_rate() * delivers / settings.reports;
        let link = Link::new(member_rate, settings.bond, settings.bond_hash);
        Self {
            settings,
            device,
            state: if rails.down == Some(device) { PortState::Down } else { settings.state },
            link,
            carried: 0,
            first_packet: None,
            went_down: false,
        }
    }

    fn cabled(&self) -> bool {
        self.settings.rails.count.is_some() || self.settings.profile.devices[self.device].cabled
    }

    /// The number of the port's rail, which is 0 on a host without rails.
    fn rail(&self) -> u8 {
        self.settings.rails.count.map_or(0, |_| self.device as u8)
    }

    pub(crate) fn is_infiniband(&self) -> bool {
        self.settings.profile.fabric == Fabric::Infiniband
    }

    /// Identifies the port's network. Ports reach each other only if this is equal.
    pub(crate) fn network(&self) -> [u8; 2] {
        let Settings { profile, rails, host, .. } = self.settings;
        let is_cut_off = !self.cabled() || rails.dead == Some(self.device);
        [profile.fabric as u8 | rails.switch_of(self.rail()) << 2, if is_cut_off { *host } else { 0 }]
    }

    pub(crate) fn guid(&self) -> u64 {
        GUID_PREFIX | (self.device as u64) << 8 | u64::from(self.settings.host)
    }

    /// A port keeps the LID that it was given when it goes down.
    pub(crate) fn lid(&self) -> u16 {
        let assigned = self.is_infiniband() && self.settings.state == PortState::Active;
        if assigned { u16::from_be_bytes([(!self.cabled()).into(), self.settings.host]) } else { 0 }
    }

    pub(crate) fn subnet_prefix(&self) -> u64 {
        LINK_LOCAL | u64::from(self.settings.subnet)
    }

    pub(crate) fn gid(&self, index: u32) -> Option<(Ipv6Addr, GidType)> {
        let settings = self.settings;
        let gids = settings.profile.gids.iter();
        let mut gids =
            gids.filter(|(_, gid_type, _)| settings.only_gid_type.is_none_or(|only| only == *gid_type));
        gids.find_map(|&(slot, gid_type, origin)| {
            let (slot, gid) = match origin {
                Origin::Guid => {
                    (slot, (u128::from(self.subnet_prefix()) << 64 | u128::from(self.guid())).into())
                }
                Origin::Ipv4 => (
                    slot + settings.gid_shift,
                    Ipv4Addr::new(127, self.rail(), 0, settings.host).to_ipv6_mapped(),
                ),
            };
            (u32::from(slot) == index).then_some((gid, gid_type))
        })
    }

    /// `None` past the table's end, and 0 in an empty slot.
    pub(crate) fn pkey(&self, index: u16) -> Option<u16> {
        let pkey = self.settings.pkeys.get(usize::from(index)).copied().unwrap_or(0);
        (index < self.settings.profile.pkey_slots).then_some(pkey)
    }

    /// Counts traffic towards the `down-after` limits, and returns whether the port is still up.
    pub(crate) fn carry(&mut self, now: Instant, bytes: usize) -> bool {
        self.first_packet.get_or_insert(now);
        self.carried += bytes as u64;
        self.expire(now);
        if self.state != PortState::Active {
            Rule::PortDown.report(format_args!("packets are lost, since the port is {:?}", self.state));
        }
        self.state == PortState::Active
    }

    fn expire(&mut self, now: Instant) {
        let age = self.first_packet.map(|first| now.saturating_duration_since(first));
        let old = self.settings.down_after.is_some_and(|limit| age.is_some_and(|age| age >= limit));
        let over_bytes = self.settings.down_after_bytes.is_some_and(|limit| self.carried > limit);
        if self.state == PortState::Active && (old || over_bytes) {
            (self.state, self.went_down) = (PortState::Down, true);
        }
    }

    /// Returns true once, when the port has gone down.
    pub(crate) fn take_went_down(&mut self, now: Instant) -> bool {
        self.expire(now);
        std::mem::take(&mut self.went_down)
    }

    /// Checks a path, and gives the addresses that packets along it carry.
    pub(crate) fn resolve(&self, path: &ibv_ah_attr) -> Verb<Envelope> {
        let (settings, route) = (self.settings, &path.grh);
        let in_range =
            path.port_num == 1 && path.sl < 16 && (path.is_global == 0 || route.flow_label < 1 << 20);
        Rule::AttributeRange.require(in_range, "the path's port, service level or flow label")?;
        Rule::Lid.require(
            !self.is_infiniband() || (1..0xc000).contains(&path.dlid),
            format_args!("InfiniBand needs a unicast destination LID, not {}", path.dlid),
        )?;
        let mut envelope = Envelope {
            network: self.network(),
            subnet: settings.subnet,
            routers: settings.routers,
            black_hole_above: settings.black_hole_above,
            lid: if self.is_infiniband() { path.dlid } else { 0 },
            ..Envelope::default()
        };
        if path.is_global == 0 {
            let optional = self.is_infiniband() && !settings.grh_required;
            Rule::GlobalRoute.require(optional, "this port needs a global route header")?;
            return Ok(envelope);
        }
        let (source, gid_type) = self.gid(route.sgid_index.into()).ok_or_else(|| {
            Rule::GidIndex.refuse(Errno::ENODATA, format_args!("GID slot {} is empty", route.sgid_index))
        })?;
        let target = Ipv6Addr::from(route.dgid.raw);
        if settings.profile.fabric == Fabric::Roce {
            self.find_neighbour(source, target)?;
        }
        if gid_type == GidType::RoceV2 && route.hop_limit < 64 {
            // Only reported: adapters accept it, and it works until there is a router on the path.
            Rule::HopLimit
                .report(format_args!("{} is below 64, so routers may drop packets", route.hop_limit));
        }
        (envelope.global, envelope.gid_type, envelope.hop_limit) = (1, gid_type as u8, route.hop_limit);
        (envelope.source, envelope.target) = (source.octets(), target.octets());
        Ok(envelope)
    }

    fn find_neighbour(&self, source: Ipv6Addr, target: Ipv6Addr) -> Verb {
        Rule::GidFamily.require(
            source.to_ipv4_mapped().is_some() == target.to_ipv4_mapped().is_some(),
            format_args!("{source} and {target} are of different families"),
        )?;
        let up = self.state == PortState::Active;
        Rule::PortDown.require_or(Errno::ENETUNREACH, up, format_args!("no route to {target}"))?;
        // Between rails there is always a neighbour, and their switches decide what arrives.
        let on_link = self.settings.rails.count.is_some() || source.octets()[..15] == target.octets()[..15];
        Rule::Unreachable.require_or(Errno::ETIMEDOUT, on_link, format_args!("no neighbour has {target}"))
    }
}
