//! Chooses ports, GIDs, P_Keys, classes and time-outs as NCCL or UCX would, from one host's settings.

mod nccl;
mod offer;
mod ucx;

pub use offer::Offer;
pub use ucx::REFUSED;

use crate::host::GidSlot;
use crate::model::library::{Family, Library, Setting, Settings};
use crate::name::Name;
use std::net::IpAddr;

/// What a setting decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Ports,
    Gid,
    Pkey,
    Class,
    Level,
    Timeout,
}

/// A port that the library would use, and how.
#[derive(Clone, Debug)]
pub struct Choice {
    pub offer: Offer,
    /// The device list names this very port or its device, and does not merely take it in.
    pub is_named: bool,
    pub gid_index: u8,
    pub pkey_index: u16,
    pub traffic_class: u8,
    pub service_level: u8,
    /// The exponent in 4.096 us times 2^N. 0 waits for ever.
    pub timeout: u8,
}

impl Choice {
    pub fn gid(&self) -> Option<&GidSlot> {
        self.offer.gid(self.gid_index)
    }
}

/// What shows while choosing that a setting does not do what was meant.
#[derive(Clone, Debug)]
pub enum Mistake {
    /// The library ignores or misreads the setting, for this reason. The second text says what to write.
    Ineffective(Setting, &'static str, &'static str),
    /// An entry of the device list matches no port.
    UnknownName(String),
    /// An entry is a whole device's name, and as a prefix also takes this port.
    AlsoPrefix(String, Offer),
    /// The port lacks the GID index that is fixed, or with `None` any GID in the given subnets.
    NoGid(Offer, Option<u8>),
    NoPkey(Offer),
}

#[derive(Clone, Debug)]
pub struct Selection {
    pub library: Library,
    pub settings: Settings,
    pub choices: Vec<Choice>,
    /// The ports that the settings take, and that the library passes over because they are not active. Each
    /// is given with whether the device list names it.
    pub inactive: Vec<(Offer, bool)>,
    /// The settings that were read for each part.
    reasons: Vec<(Part, Setting)>,
    pub mistakes: Vec<Mistake>,
}

impl Selection {
    /// `interfaces` are the host's network interfaces, if they are known.
    pub fn of(library: Library, settings: Settings, offers: &[Offer], interfaces: &[&Name]) -> Self {
        let passed_over = settings.passed_over.iter().map(|line| {
            let why = "it is passed over, since whatever stands around the name counts as part of it";
            Mistake::Ineffective(
                line.clone(),
                why,
                "write NAME=VALUE in a UTF-8 file, with no `export`, spaces or byte-order mark",
            )
        });
        let mistakes = passed_over.collect();
        let mut selection = Self {
            library,
            settings,
            choices: Vec::new(),
            inactive: Vec::new(),
            reasons: Vec::new(),
            mistakes,
        };
        for setting in selection.settings.defined.clone() {
            if setting.value.contains(['"', '\''])
                || setting.value.ends_with('\r') && setting.value.trim().parse::<i64>().is_err()
            {
                let why = "quotes and carriage returns count as part of the value";
                selection.misreads(
                    &setting,
                    why,
                    "write the value bare, on a line that ends in a plain newline",
                );
            }
        }
        match library.family {
            Family::Nccl => nccl::choose(&mut selection, offers),
            Family::Ucx => ucx::choose(&mut selection, offers, interfaces),
        }
        selection
    }

    /// The settings behind `part`. With none, the library's default holds.
    pub fn reasons(&self, part: Part) -> impl Iterator<Item = &Setting> {
        self.reasons.iter().filter(move |(own, _)| *own == part).map(|(_, setting)| setting)
    }

    pub fn choice(&self, device: &Name, port: u8) -> Option<&Choice> {
        self.choices.iter().find(|choice| choice.offer.is(device, port))
    }

    /// Whether the job would use this port if it were active.
    pub fn takes(&self, device: &Name, port: u8) -> bool {
        self.choice(device, port).is_some() || self.inactive.iter().any(|(offer, _)| offer.is(device, port))
    }

    /// The setting `name`, unless it is empty, which is noted as a reason for `part`.
    fn read(&mut self, part: Part, name: &str) -> Option<Setting> {
        let setting = self.settings.get(name).filter(|setting| !setting.value.is_empty())?.clone();
        if self.reasons(part).all(|known| *known != setting) {
            self.reasons.push((part, setting.clone()));
        }
        Some(setting)
    }

    /// Notes the first thing that is wrong with `setting`, and whether the library refuses to start for it.
    fn misreads(&mut self, setting: &Setting, why: &'static str, instead: &'static str) {
        let known = self.mistakes.iter_mut().find_map(|known| match known {
            Mistake::Ineffective(other, why, _) if other == setting => Some(why),
            _ => None,
        });
        match known {
            Some(known) if why == REFUSED => *known = why,
            Some(_) => {}
            None => self.mistakes.push(Mistake::Ineffective(setting.clone(), why, instead)),
        }
    }

    /// Whether the library has the setting `name`, which came in release `minor`.
    fn knows(&mut self, name: &str, minor: u16) -> bool {
        if let Some(setting) = self.settings.get(name).filter(|_| !self.library.is_from(minor)).cloned() {
            self.misreads(
                &setting,
                "this version does not have that setting",
                "upgrade the library, or unset it",
            );
        }
        self.library.is_from(minor)
    }
}

/// Parses `ADDRESS/BITS`.
fn subnet(text: &str) -> Option<(IpAddr, u8)> {
    let (address, bits) = text.split_once('/')?;
    let (address, bits): (IpAddr, u8) = (address.parse().ok()?, bits.trim().parse().ok()?);
    (bits <= if address.is_ipv4() { 32 } else { 128 }).then_some((address, bits))
}

/// Reads the digits that `text` starts with, as C does, and tells whether they were all of it.
fn leading_number(text: &str, radix: u32) -> (Option<i64>, bool) {
    let end = text.find(|c: char| !c.is_digit(radix)).unwrap_or(text.len());
    (i64::from_str_radix(&text[..end], radix).ok(), end > 0 && text[end..].trim().is_empty())
}
