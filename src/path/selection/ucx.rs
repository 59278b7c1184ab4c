//! UCX's rules, as in its releases from 1.8 to 1.22.

use super::{Choice, Mistake, Offer, Part, Selection, leading_number, subnet};
use crate::host::GidSlot;
use crate::host::net::same_subnet;
use crate::model::hostlist;
use crate::model::library::Setting;
use crate::name::Name;
use rdmakit_verbs::GidType;
use rdmakit_verbs::ranking::FULL_MEMBER;

/// The class on RoCE v2 if none is set: DSCP 26, with ECN.
const DEFAULT_CLASS: u8 = 106;
pub const REFUSED: &str = "UCX cannot use this value, and refuses to start";

pub(super) fn choose(selection: &mut Selection, offers: &[Offer], interfaces: &[&Name]) {
    if transport(selection, true).is_none() {
        return;
    }
    for (offer, is_named) in ports(selection, offers, interfaces) {
        let Some(transport) = transport(selection, offer.may_be_mlx5) else { continue };
        let mut port = PortSettings { selection, transport, offer: &offer };
        let Some((gid_index, pkey_index)) = port.gid_index().zip(port.pkey_index()) else { continue };
        let forced = port.selection.settings.forced_class(&offer.device, offer.number);
        let is_v2 = offer.gid(gid_index).is_some_and(|slot| slot.gid_type == GidType::RoceV2);
        let default = forced.filter(|_| port.selection.library.is_from(21)).unwrap_or(DEFAULT_CLASS);
        let traffic_class =
            port.number(Part::Class, "TRAFFIC_CLASS", 255).unwrap_or(if is_v2 { default } else { 0 });
        let (service_level, timeout) = (port.number(Part::Level, "SL", 15).unwrap_or(0), port.timeout());
        port.number(Part::Timeout, "RETRY_COUNT", 7);
        selection.choices.push(Choice {
            offer,
            is_named,
            gid_index,
            pkey_index,
            traffic_class,
            service_level,
            timeout,
        });
    }
}

/// Splits a list that may start with `^`. It is `None` if it allows all.
fn list(setting: Option<Setting>, may_exclude: bool) -> Option<(bool, Vec<String>)> {
    let value = setting?.value;
    let (excludes, names) =
        value.strip_prefix('^').filter(|_| may_exclude).map_or((false, &*value), |rest| (true, rest));
    // A comma within brackets belongs to a range.
    let mut in_brackets = false;
    let is_separator = |c| {
        in_brackets = c == '[' || in_brackets && c != ']';
        c == ',' && !in_brackets
    };
    let names: Vec<_> = names.split(is_separator).filter(|name| !name.is_empty()).map(String::from).collect();
    names.iter().all(|name| name != "all").then_some((excludes, names))
}

/// The RDMA transport that UCX prefers among those that UCX_TLS allows, as its settings' names have it.
/// DC and the accelerated variants exist only on mlx5.
fn transport(selection: &mut Selection, is_mlx5: bool) -> Option<&'static str> {
    let Some((excludes, names)) = list(selection.read(Part::Ports, "UCX_TLS"), true) else {
        return Some("RC");
    };
    let is_listed = |transport: &str| {
        let word = transport.to_lowercase();
        let mut names =
            names.iter().map(|name| name.trim_start_matches('\\')).filter(|name| !name.contains(':'));
        // Excluding one variant, such as rc_mlx5, leaves the other.
        let is_variant = |name: &str| name.starts_with(&format!("{word}_{}", if is_mlx5 { "" } else { "v" }));
        names.any(|name| name == "ib" || name == word || !excludes && is_variant(name))
    };
    ["RC", "DC", "UD"]
        .into_iter()
        .find(|&transport| is_listed(transport) != excludes && (is_mlx5 || transport != "DC"))
}

/// The active ports that UCX_NET_DEVICES allows, each with whether it names them.
fn ports(selection: &mut Selection, offers: &[Offer], interfaces: &[&Name]) -> Vec<(Offer, bool)> {
    let library = selection.library;
    let (excludes, entries) = list(selection.read(Part::Ports, "UCX_NET_DEVICES"), library.is_from(21))
        .unwrap_or((true, Vec::new()));
    let takes = |entry: &str, offer: &Offer| {
        let (name, port) = entry.split_once(':').map_or((entry, None), |(name, port)| (name, Some(port)));
        let in_range =
            || hostlist::parse(name).is_ok_and(|all| all.iter().any(|one| one.host == offer.device.as_str()));
        (name == offer.device.as_str() || library.is_from(22) && name.contains('[') && in_range())
            && port.map_or(library.is_from(21), |port| port == offer.number.to_string())
    };
    for entry in entries.iter().filter(|entry| !excludes && !offers.iter().any(|offer| takes(entry, offer))) {
        // An interface's name is valid, and selects TCP.
        let may_be_interface = match interfaces {
            [] => {
                !entry.contains(':') && offers.iter().all(|offer| stem(offer.device.as_str()) != stem(entry))
            }
            known => known.iter().any(|name| name.as_str() == entry),
        };
        selection.mistakes.extend((!may_be_interface).then(|| Mistake::UnknownName(entry.clone())));
    }
    let is_listed = |offer: &Offer| entries.iter().any(|entry| takes(entry, offer));
    let taken = offers.iter().filter(|offer| !offer.is_iwarp && is_listed(offer) != excludes);
    let (active, inactive) =
        taken.map(|offer| (offer.clone(), !excludes)).partition(|(offer, _)| offer.is_active);
    selection.inactive = inactive;
    active
}

fn stem(name: &str) -> &str {
    name.trim_end_matches(|c: char| c.is_ascii_digit())
}

/// Reads the settings that hold for one port.
struct PortSettings<'a> {
    selection: &'a mut Selection,
    transport: &'static str,
    offer: &'a Offer,
}

impl PortSettings<'_> {
    /// The narrowest definition of a transport's setting, unless it is `auto`.
    fn read(&mut self, part: Part, name: &str) -> Option<Setting> {
        let variant = if self.offer.may_be_mlx5 { "MLX5" } else { "VERBS" };
        let (transport, has_general_form) = (self.transport, part != Part::Timeout);
        let general = has_general_form.then(|| "IB".to_owned());
        let mut prefixes = [format!("{transport}_{variant}"), transport.into()].into_iter().chain(general);
        let setting = prefixes.find_map(|prefix| self.selection.read(part, &format!("UCX_{prefix}_{name}")));
        setting.filter(|setting| !setting.value.eq_ignore_ascii_case("auto"))
    }

    fn number(&mut self, part: Part, name: &str, most: u8) -> Option<u8> {
        let setting = self.read(part, name)?;
        self.decimal(&setting, most)
    }

    fn decimal(&mut self, setting: &Setting, most: u8) -> Option<u8> {
        let (value, is_whole) = leading_number(setting.value.trim_start(), 10);
        let why = match value {
            None => Some(REFUSED),
            Some(_) if !is_whole => Some("only its leading decimal digits are read"),
            Some(value) => (value > most.into()).then_some("the number does not fit its field"),
        };
        why.inspect(|why| {
            self.selection.misreads(setting, why, "write a decimal number in its range, or unset it")
        });
        value.map(|value| if value > most.into() && most < u8::MAX { most } else { value as u8 })
    }

    /// `None` if the port has no such GID, in which case UCX does not use it.
    fn gid_index(&mut self) -> Option<u8> {
        let (offer, library) = (self.offer, self.selection.library);
        let fixed = self.selection.read(Part::Gid, "UCX_IB_GID_INDEX");
        let fixed = fixed.filter(|fixed| !fixed.value.eq_ignore_ascii_case("auto"));
        let fixed = fixed.and_then(|setting| self.decimal(&setting, u8::MAX));
        let has_subnets = self.selection.knows("UCX_IB_ROCE_SUBNETS", 18) && offer.is_ethernet;
        let setting = has_subnets.then(|| self.selection.read(Part::Gid, "UCX_IB_ROCE_SUBNETS")).flatten();
        let subnets = list(setting.clone(), true);
        if let Some((setting, (_, names))) = setting.as_ref().zip(subnets.as_ref()) {
            if fixed.is_some() {
                self.selection.misreads(setting, REFUSED, "unset it or UCX_IB_GID_INDEX; UCX takes only one");
            } else if names.iter().any(|name| subnet(name).is_none()) {
                self.selection.misreads(setting, REFUSED, "write subnets such as 10.1.0.0/16");
            }
        }
        let is_allowed = |slot: &&GidSlot| {
            subnets.as_ref().is_none_or(|(excludes, names)| {
                let mut subnets = names.iter().filter_map(|name| subnet(name));
                subnets.any(|(network, bits)| same_subnet(slot.gid.ip(), network, bits)) != *excludes
            })
        };
        let rank = |slot: &&GidSlot| {
            let comes_last = library.is_from(21) && slot.is_ipv6_link_local();
            (slot.gid_type != GidType::RoceV2, slot.gid.ip().is_ipv6(), comes_last, slot.index)
        };
        let best = offer.gids.iter().filter(|_| offer.is_ethernet).filter(is_allowed).min_by_key(rank);
        let index = fixed.or(best.map(|slot| slot.index)).or(subnets.is_none().then_some(0));
        let usable = index.filter(|&index| !offer.lacks_gid(index));
        self.selection.mistakes.extend(usable.is_none().then(|| Mistake::NoGid(offer.clone(), index)));
        usable
    }

    /// `None` if the port is not in the partition, in which case UCX does not use it.
    fn pkey_index(&mut self) -> Option<u16> {
        let offer = self.offer;
        let setting = self.read(Part::Pkey, "PKEY").filter(|_| !offer.is_ethernet);
        let wanted = setting.and_then(|setting| {
            let hex = setting.value.to_ascii_lowercase();
            let value = hex.strip_prefix("0x").and_then(|digits| u16::from_str_radix(digits.trim(), 16).ok());
            if value.is_none_or(|value| value & FULL_MEMBER != 0) {
                let instead =
                    "write the P_Key in hexadecimal and without its membership bit, from 0x1 to 0x7fff";
                self.selection.misreads(&setting, REFUSED, instead);
            }
            value.map(|value| value & !FULL_MEMBER)
        });
        if offer.is_ethernet || offer.pkeys.is_empty() {
            return Some(0);
        }
        let matching =
            offer.pkeys.iter().filter(|(_, pkey)| wanted.is_none_or(|value| pkey & !FULL_MEMBER == value));
        let index =
            matching.min_by_key(|&&(index, pkey)| (pkey & FULL_MEMBER == 0, index)).map(|&(index, _)| index);
        self.selection.mistakes.extend(index.is_none().then(|| Mistake::NoPkey(offer.clone())));
        index
    }

    fn timeout(&mut self) -> u8 {
        const UNITS: [(&str, f64); 5] = [("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9), ("s", 1.0), ("m", 60.0)];
        let setting = self.read(Part::Timeout, "TIMEOUT").filter(|_| self.transport != "UD");
        let seconds = setting.and_then(|setting| {
            let text = setting.value.trim();
            let with_unit =
                UNITS.iter().find_map(|(unit, seconds)| Some((text.strip_suffix(unit)?, *seconds)));
            let (number, unit) = with_unit.unwrap_or((text, 1.0));
            let seconds = number.parse::<f64>().ok().map(|number| number * unit);
            if seconds.is_none() {
                self.selection.misreads(&setting, REFUSED, "write a time such as 1s or 500ms");
            }
            seconds
        });
        match (seconds.unwrap_or(1.0) / 4.096e-6).log2().round() {
            32.0.. => 0,
            exponent => (exponent as u8).max(1),
        }
    }
}
