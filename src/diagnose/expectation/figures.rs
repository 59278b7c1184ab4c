//! An expectation given as figures, such as `ports=8,rate=400,mtu=4096,pfc=3`.

use super::{CHECK_CABLING, Comparison, DataPort, FIND_ADAPTER, Need, list};

use rdmakit_verbs::{Mtu, PortState};
use std::str::FromStr;

const FORM: &str = "give a snapshot's file, or any of ports=8,rate=400,mtu=4096,pfc=3,firmware=28.39.1002";

#[derive(Debug, Default, PartialEq)]
pub struct Figures {
    /// How many active ports must meet all the needs. Without a number, every active port must.
    ports: Option<usize>,
    needs: Vec<Need>,
}

impl FromStr for Figures {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut figures, mut keys, mut pfc) = (Self::default(), Vec::new(), 0);
        let text = text.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        for item in text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty()) {
            let (key, value) = match item.split_once('=') {
                Some((key, value)) => (key.to_ascii_lowercase(), value),
                // `pfc=3,4` names two priorities.
                None if keys.last().is_some_and(|key| key == "pfc") => ("pfc".into(), item),
                None => return Err(format!("`{item}` is neither a file nor NAME=VALUE; {FORM}")),
            };
            if key != "pfc" && keys.contains(&key) {
                return Err(format!("it has {key} twice"));
            }
            let wrong = |what: &str| format!("{key} takes {what}, and not `{value}`");
            match key.as_str() {
                "ports" => {
                    let count = value.parse().ok().filter(|count| (1..=512).contains(count));
                    figures.ports = Some(count.ok_or_else(|| wrong("a number from 1 to 512"))?);
                }
                "rate" => figures.needs.push(rate(value).ok_or_else(|| wrong("Gb/s, such as 400"))?),
                "mtu" => figures.needs.push(mtu(value).ok_or_else(|| {
                    wrong("RDMA's 256, 512, 1024, 2048 or 4096, or an interface's from 1280 to 65535")
                })?),
                "pfc" => {
                    let priority = value.parse::<u8>().ok().filter(|priority| *priority < 8);
                    pfc |= 1 << priority.ok_or_else(|| wrong("priorities from 0 to 7"))?;
                }
                "firmware" if value.starts_with(|c: char| c.is_ascii_digit()) => {
                    figures.needs.push(Need::Firmware(value.into()));
                }
                "firmware" => return Err(wrong("a version, such as 28.39.1002")),
                _ => return Err(format!("there is no figure `{key}`; {FORM}")),
            }
            keys.push(key);
        }
        figures.needs.extend((pfc != 0).then_some(Need::Pfc(pfc)));
        if keys.is_empty() { Err(format!("it is empty; {FORM}")) } else { Ok(figures) }
    }
}

fn rate(text: &str) -> Option<Need> {
    let text = text.to_ascii_lowercase();
    let number = ["gbps", "gb/s", "gbit", "gb", "g", ""].iter().find_map(|unit| text.strip_suffix(unit))?;
    number.parse().ok().filter(|gbps| (1.0..1e5).contains(gbps)).map(Need::Gbps)
}

fn mtu(text: &str) -> Option<Need> {
    let bytes = u32::try_from(crate::units::parse_bytes(text).ok()?).ok()?;
    Mtu::try_from(bytes)
        .ok()
        .map(Need::Mtu)
        .or((1280..=65535).contains(&bytes).then_some(Need::InterfaceMtu(bytes)))
}

impl Figures {
    /// Takes out of `active` the ports that miss the rate and are unlike the rails, as one for storage is.
    /// Such a port is not to be blamed for a rail that is lost. The rails are the kind of which more ports
    /// have the rate.
    fn of_another_kind<'a>(&self, active: &mut Vec<DataPort<'a>>) -> Vec<DataPort<'a>> {
        let rate: Vec<_> = self.needs.iter().filter(|need| matches!(need, Need::Gbps(_))).cloned().collect();
        let meets = |port: &DataPort| Comparison::of_port(*port, &rate).shortfalls.is_empty();
        let rails: Vec<_> = active.iter().copied().filter(meets).collect();
        let is_other = |port: &DataPort| !rails.iter().any(|rail| rail.is_like(*port));
        let others = active.iter().filter(|port| is_other(port)).count();
        let applies = self.ports.is_some() && rails.len() > others;
        active.extract_if(.., |port| applies && is_other(port)).collect()
    }

    pub(super) fn compare(&self, ports: &[DataPort]) -> Comparison {
        let (mut active, mut idle): (Vec<DataPort>, Vec<DataPort>) =
            ports.iter().partition(|port| port.is_active());
        let uncounted = self.of_another_kind(&mut active);
        idle.retain(|port| !uncounted.iter().any(|other| other.is_like(*port)));
        // Without a number of ports, nothing says that one which carries only TCP is meant for RDMA.
        let needs: Vec<_> = self.ports.map(|_| Need::Usable).into_iter().chain(self.needs.clone()).collect();
        let mut each: Vec<_> = active.iter().map(|&port| Comparison::of_port(port, &needs)).collect();
        let needed = self.ports.unwrap_or(active.len().max(1));
        let mut all = Comparison::default();
        let (unread, idle): (Vec<DataPort>, Vec<DataPort>) =
            idle.iter().partition(|idle| idle.port.state.is_none_or(|state| state == PortState::Unknown));
        if active.len() + unread.len() < needed {
            let verb = if active.len() == 1 { "port is" } else { "ports are" };
            let text = format!("{} data {verb} active, and {needed} should be", active.len());
            // Beside an unused port or a lost adapter, nothing says which port is the one that is missing.
            let is_alike = |port: &&DataPort| active.iter().any(|other| other.is_like(**port));
            let alike: Vec<_> = idle.iter().filter(is_alike).copied().collect();
            let missing = [&idle, &alike].into_iter().find(|idle| active.len() + idle.len() == needed);
            let subject = missing.and_then(|idle| idle.first()).map(|port| port.subject());
            let fix =
                if active.len() + unread.len() + idle.len() < needed { FIND_ADAPTER } else { CHECK_CABLING };
            all.lacks(subject.unwrap_or_default(), text, fix);
            let other_kind = "of another kind and below the rate, so not counted";
            for (what, ports) in [("active", &active), ("not active", &idle), (other_kind, &uncounted)] {
                all.evidence.extend((!ports.is_empty()).then(|| format!("{what}: {}", list(ports))));
            }
        } else if active.len() < needed {
            unread.into_iter().for_each(|port| all.inactive(port));
        }
        // Ports beyond the number may be slower, as one for storage is. Those that come nearest to the
        // figures are the likeliest to be meant.
        each.sort_by_key(|port| (port.shortfalls.len(), port.unknown.len()));
        let last = each.get(needed - 1).map(|port| (port.shortfalls.len(), port.unknown.len()));
        each.retain(|port| last.is_none_or(|last| (port.shortfalls.len(), port.unknown.len()) <= last));
        each.into_iter().for_each(|port| all.add(port));
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_as_people_type_them() {
        let needs = vec![Need::Gbps(400.0), Need::Mtu(Mtu::B4096), Need::Pfc(0b11000)];
        let expected = Ok(Figures { ports: Some(8), needs });
        for text in ["ports=8,rate=400,mtu=4096,pfc=3,4", " Ports = 8, pfc=4 rate=400G,MTU=4k,pfc=3,\r\n"] {
            assert_eq!(text.parse(), expected, "{text}");
        }
        for text in
            ["", "8", "ports=0", "ports=", "ports=1,ports=2", "rate=nan", "mtu=1000", "pfc=8", "speed=1"]
        {
            assert!(text.parse::<Figures>().is_err(), "{text}");
        }
    }
}
