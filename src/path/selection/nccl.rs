//! NCCL's rules, as in its releases from 2.7 to 2.30. A network plugin may have others.

use super::{Choice, Mistake, Offer, Part, Selection, leading_number, subnet};
use crate::host::net::same_subnet;
use crate::model::library::Setting;
use rdmakit_verbs::GidType;
use std::net::{IpAddr, Ipv6Addr};

pub(super) fn choose(selection: &mut Selection, offers: &[Offer]) {
    selection.knows("NCCL_CONF_FILE", 23);
    let ports = ports(selection, offers);
    let library = selection.library;
    let default_timeout =
        [(23, 20), (14, 18)].into_iter().find(|row| library.is_from(row.0)).map_or(14, |row| row.1);
    let timeout = number(selection, Part::Timeout, "NCCL_IB_TIMEOUT")
        .map_or(default_timeout, |(value, _)| {
            u8::try_from(value).ok().filter(|&exponent| exponent < 32).unwrap_or(0)
        });
    bounded(selection, Part::Timeout, "NCCL_IB_RETRY_CNT", 7, "write a count from 0 to 7");
    let class = bounded(selection, Part::Class, "NCCL_IB_TC", 255, "write four times the DSCP, up to 255");
    let service_level = bounded(selection, Part::Level, "NCCL_IB_SL", 15, "write a level from 0 to 15");
    let pkey =
        selection.knows("NCCL_IB_PKEY", 8).then(|| number(selection, Part::Pkey, "NCCL_IB_PKEY")).flatten();
    let gids = GidRule::read(selection);
    for (offer, is_named) in ports {
        if let Some((index, setting)) = &pkey
            && *index != 0
            && offer.pkeys.iter().all(|&(own, _)| i64::from(own) != *index)
            && (offer.is_ethernet || !offer.pkeys.is_empty() || *index > 0xff)
        {
            let why = "it is an index into the port's table of P_Keys, which has no such entry";
            selection.misreads(setting, why, "write the index that `rdmakit devices` shows for that P_Key");
        }
        let gid_index = gids.index(&offer, library.is_from(22));
        if offer.is_roce() && offer.lacks_gid(gid_index) {
            selection.mistakes.push(Mistake::NoGid(offer.clone(), Some(gid_index)));
        }
        let traffic_class = if offer.is_ethernet { class } else { 0 };
        let pkey_index = pkey.as_ref().map_or(0, |(index, _)| *index as u16);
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

/// Reads a number as `strtoll` does with base 0.
fn number(selection: &mut Selection, part: Part, name: &str) -> Option<(i64, Setting)> {
    let setting = selection.read(part, name)?;
    let text = setting.value.trim_start().to_ascii_lowercase();
    let (sign, digits) = text.strip_prefix('-').map_or((1, text.trim_start_matches('+')), |rest| (-1, rest));
    let radix = if digits.starts_with('0') { 8 } else { 10 };
    let (value, is_whole) =
        digits.strip_prefix("0x").map_or(leading_number(digits, radix), |hex| leading_number(hex, 16));
    if !is_whole {
        selection.misreads(
            &setting,
            "it is read as a number, and a word as 0",
            "write a number, or unset it",
        );
    } else if value != digits.trim().parse().ok() && !digits.starts_with("0x") {
        selection.misreads(&setting, "a leading 0 makes the number octal", "write it without the 0");
    }
    Some((sign * value.unwrap_or(0), setting))
}

/// A setting that goes into a field of which `most` is the mask. It is 0 if unset, as -1 also says.
fn bounded(selection: &mut Selection, part: Part, name: &str, most: u8, instead: &'static str) -> u8 {
    let Some((value, setting)) = number(selection, part, name).filter(|(value, _)| *value != -1) else {
        return 0;
    };
    if !(0..=most.into()).contains(&value) {
        selection.misreads(&setting, "the number does not fit its field, so it is cut or refused", instead);
    }
    value as u8 & most
}

/// The active ports that NCCL keeps, each with whether the list names it.
fn ports(selection: &mut Selection, offers: &[Offer]) -> Vec<(Offer, bool)> {
    let is_off = number(selection, Part::Ports, "NCCL_IB_DISABLE").is_some_and(|(value, _)| value != 0);
    let network = selection.read(Part::Ports, "NCCL_NET");
    if is_off || network.is_some_and(|network| network.value.eq_ignore_ascii_case("socket")) {
        return Vec::new();
    }
    let list = selection.read(Part::Ports, "NCCL_IB_HCA").map(|list| list.value).unwrap_or_default();
    let (excludes, list) = list.strip_prefix('^').map_or((false, &*list), |rest| (true, rest));
    let (is_exact, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    let library = selection.library;
    let has_32 = library.is_from(19) || library.is_from(18) && library.patch.is_none_or(|patch| patch >= 5);
    let most = if has_32 { 32 } else { 16 };
    let entries: Vec<_> =
        list.split(',').map(Entry::parse).filter(|entry| !entry.name.is_empty()).take(most).collect();
    let is_device = |name| offers.iter().any(|offer| offer.device.as_str() == name);
    // An exclusion is often written for several kinds of host, and does no harm where it matches nothing.
    let unknown =
        entries.iter().filter(|entry| !excludes && !offers.iter().any(|offer| entry.takes(offer, is_exact)));
    selection.mistakes.extend(unknown.map(|entry| Mistake::UnknownName(entry.text.into())));
    let mut kept = Vec::new();
    for offer in offers {
        let matching = entries.iter().find(|entry| entry.takes(offer, is_exact));
        let is_named = !excludes && entries.iter().any(|entry| entry.takes(offer, true));
        if (matching.is_some() || entries.is_empty()) == excludes {
            continue;
        } else if !offer.is_active {
            selection.inactive.push((offer.clone(), is_named));
        } else if kept.len() < most {
            let by_accident = matching.filter(|entry| !is_named && is_device(entry.name));
            selection
                .mistakes
                .extend(by_accident.map(|entry| Mistake::AlsoPrefix(entry.text.into(), offer.clone())));
            kept.push((offer.clone(), is_named));
        }
    }
    kept
}

/// An entry of NCCL_IB_HCA: `NAME[:PORT[:RAIL[:PLANE]]]`.
struct Entry<'a> {
    text: &'a str,
    name: &'a str,
    port: Option<i64>,
}

impl<'a> Entry<'a> {
    fn parse(text: &'a str) -> Self {
        let mut fields = text.split(':');
        let name = fields.next().unwrap_or_default();
        let port = fields.next().filter(|port| !port.is_empty() && *port != "-1");
        Self { text, name, port: port.map(|port| leading_number(port.trim_start(), 10).0.unwrap_or(0)) }
    }

    fn takes(&self, offer: &Offer, is_exact: bool) -> bool {
        let device = offer.device.as_str();
        (if is_exact { device == self.name } else { device.starts_with(self.name) })
            && self.port.is_none_or(|port| port == i64::from(offer.number))
    }
}

enum GidRule {
    Fixed(u8),
    Search { ipv6: bool, gid_type: Option<GidType>, range: Option<(IpAddr, u8)> },
}

impl GidRule {
    const SEARCH_SETTINGS: [&str; 3] =
        ["NCCL_IB_ADDR_FAMILY", "NCCL_IB_ADDR_RANGE", "NCCL_IB_ROCE_VERSION_NUM"];

    fn read(selection: &mut Selection) -> Self {
        let searches = Self::SEARCH_SETTINGS.map(|name| selection.knows(name, 21)) == [true; 3];
        let fixed = number(selection, Part::Gid, "NCCL_IB_GID_INDEX").map(|(index, _)| index);
        if let Some(index) = fixed.filter(|&index| index >= 0 || !searches).or((!searches).then_some(0)) {
            if let Some(range) =
                selection.settings.get("NCCL_IB_ADDR_RANGE").filter(|s| !s.value.is_empty()).cloned()
            {
                selection.misreads(
                    &range,
                    "a fixed GID index leaves nothing to search for",
                    "unset NCCL_IB_GID_INDEX",
                );
            }
            return Self::Fixed(index.try_into().unwrap_or(u8::MAX));
        }
        let family = selection.read(Part::Gid, "NCCL_IB_ADDR_FAMILY");
        if let Some(family) =
            family.as_ref().filter(|family| !["AF_INET", "AF_INET6"].contains(&&*family.value))
        {
            selection.misreads(family, "any other word stands for AF_INET", "write AF_INET or AF_INET6");
        }
        let ipv6 = family.is_some_and(|family| family.value == "AF_INET6");
        let range = selection.read(Part::Gid, "NCCL_IB_ADDR_RANGE").and_then(|setting| {
            let range =
                subnet(setting.value.split(',').next()?).filter(|(address, _)| address.is_ipv6() == ipv6);
            if range.is_none() || setting.value.contains(',') {
                let why = "only one ADDRESS/BITS, in the family of NCCL_IB_ADDR_FAMILY, is heeded";
                selection.misreads(&setting, why, "write one range, such as 10.1.0.0/16");
            }
            range
        });
        let gid_type = match number(selection, Part::Gid, "NCCL_IB_ROCE_VERSION_NUM") {
            None | Some((2, _)) => Some(GidType::RoceV2),
            Some((1, _)) => Some(GidType::RoceV1),
            Some(_) => None,
        };
        Self::Search { ipv6, gid_type, range }
    }

    fn index(&self, offer: &Offer, knows_flids: bool) -> u8 {
        if !offer.is_ethernet && knows_flids {
            // A router's LID, by which other subnets are reached, is in the third 16 bits of the GID.
            return offer.gid(1).is_some_and(|slot| slot.gid.octets()[4..6] != [0, 0]).into();
        }
        let (ipv6, gid_type, range) = match *self {
            Self::Fixed(index) => return index,
            Self::Search { ipv6, gid_type, range } => (ipv6, gid_type, range),
        };
        let ip = |index| offer.gid(index).map_or(Ipv6Addr::UNSPECIFIED.into(), |slot| slot.gid.ip());
        let is_valid = |index| offer.gid(index).is_some_and(|slot| !slot.is_ipv6_link_local());
        let is_wanted = |index| is_valid(index) && offer.gid(index).map(|slot| slot.gid_type) == gid_type;
        let is_in_range = |index| range.is_none_or(|(network, bits)| same_subnet(ip(index), network, bits));
        let last = offer.gids.iter().map(|slot| slot.index).max().unwrap_or(0);
        let candidates = (1..=last).filter(|&index| ip(index).is_ipv6() == ipv6 && is_in_range(index));
        candidates.fold(0, |chosen, index| {
            let is_better = ip(chosen).is_ipv6() != ipv6 || is_wanted(index) && !is_wanted(chosen);
            if is_better { index } else { chosen }
        })
    }
}
