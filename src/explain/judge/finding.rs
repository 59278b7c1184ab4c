//! Makes one finding of all the events that have one cause.

use super::Suspect;
use super::common_factor::CommonFactor;
use super::resolve::takes_slot_0;
use super::wording::{command, list, peer, port, quote};
use crate::diagnose::kinds::*;
use crate::explain::event::{Entry, HostName, Library};
use crate::explain::facts::Topic;
use crate::explain::log::Log;
use crate::model::{Finding, Side, Subject};
use crate::name::Name;
use std::collections::HashSet;

const MOST_QUOTED: usize = 3;

/// The events of one cause, root cause first, and those that only follow from them.
pub struct Group<'a> {
    pub members: Vec<&'a Suspect<'a>>,
    pub echoes: Vec<&'a Suspect<'a>>,
}

impl Group<'_> {
    pub fn finding(&self, log: &Log, factor: Option<&CommonFactor>) -> Finding {
        let &Suspect { entry, cause, severity } = self.members[0];
        let (mut summary, path) = (cause.summary(entry), &entry.event.path);
        let name = |host: &HostName| Name::new(host.as_str());
        let (device, interface) = (path.device.clone(), path.interface.clone());
        let mut subject =
            Subject { host: entry.host().map(name), device, port: path.port, interface, rail: None };
        if let Some(CommonFactor { host, partners, .. }) = factor {
            summary += &list(partners.iter()).map_or_else(
                || format!("; {host} is the only host that reports this"),
                |partners| {
                    format!(
                        "; {host} is the common factor, at one end of every failed pair (with {partners})"
                    )
                },
            );
            if entry.host() != Some(host) {
                subject = Subject {
                    host: Some(name(host)),
                    device: path.peer_device.clone(),
                    ..Subject::default()
                };
            }
        }
        let mut seen = HashSet::new();
        let quoted = self.members.iter().filter(|member| seen.insert(member.entry.host())).take(MOST_QUOTED);
        let echoes = self.echoes.iter().take(2).map(|echo| format!("echo: {}", quote(log, echo.entry)));
        cause
            .kind
            .at(severity, if cause.is_local { Side::Local } else { Side::Path }, summary)
            .about(subject)
            .all_evidence(quoted.map(|member| quote(log, member.entry)))
            .all_evidence(self.extent())
            .all_evidence(self.settings(log))
            .all_evidence(echoes)
            .fix(format!("{}; {}", command(log, entry, cause.next, self.partner(log)), cause.advice))
    }

    /// Another host of the job, preferably one with which a transfer failed.
    fn partner<'a>(&'a self, log: &'a Log) -> Option<&'a HostName> {
        let own = self.members[0].entry;
        let other_end = |entry: &'a Entry| match entry.host() == own.host() {
            true => entry.peer(),
            false => entry.host().filter(|_| entry.peer() == own.host()),
        };
        let failed = self.echoes.iter().find_map(|echo| other_end(echo.entry));
        let any = || log.writers.iter().find(|&host| Some(host) != own.host());
        failed.or_else(any).filter(|_| self.members[0].cause.is_local)
    }

    /// Who else is affected.
    fn extent(&self) -> Vec<String> {
        let (mut lines, entries) = (Vec::new(), || self.members.iter().map(|member| member.entry));
        let places = || entries().filter(|entry| entry.host().is_some() || entry.event.path.device.is_some());
        if self.members.len() > 1 {
            let has_peer = |entry: &&Entry| entry.peer().is_some() || entry.event.path.remote_lid.is_some();
            lines.extend(list(places().map(port)).map(|ports| format!("reported by {ports}")));
            lines.extend(list(entries().filter(has_peer).map(peer)).map(|peers| format!("towards {peers}")));
        }
        let victims = self.echoes.iter().map(|echo| echo.entry).filter(|entry| entry.host().is_some());
        lines.extend(list(victims.map(port)).map(|ports| format!("then transfers failed at {ports}")));
        if entries().any(|entry| entry.event.hides_others) {
            lines.push("Ray has left out similar lines of other hosts; RAY_DEDUP_LOGS=0 shows them".into());
        }
        lines
    }

    /// What the rest of the log says about the cause.
    fn settings(&self, log: &Log) -> Vec<String> {
        let Suspect { entry, cause, .. } = self.members[0];
        let mut lines = Vec::new();
        if *cause.kind == MTU_MISMATCH {
            lines.extend([entry.host(), entry.peer()].into_iter().filter_map(|host| {
                let number: u32 = log.told_by(Topic::Mtu, host)?.parse().ok()?;
                Some(format!("{} uses MTU {}", host?, 128 << number))
            }));
        } else if *cause.kind == SOCKET_FALLBACK {
            let shown = ["NCCL_IB_DISABLE", "NCCL_IB_HCA"].into_iter().filter_map(|name| {
                let value = log.setting(entry.host(), name).filter(|value| *value != "0")?;
                Some(format!("the job sets {name}={value}"))
            });
            lines.extend(shown);
        }
        let is_nccl_on_roce = entry.event.library == Library::Nccl && entry.event.path.is_roce == Some(true);
        if is_nccl_on_roce
            && !cause.is_local
            && takes_slot_0(log, entry.host())
            && entry.event.path.gid_index == Some(0)
        {
            lines
                .push("without NCCL_IB_GID_INDEX this NCCL takes slot 0, which is usually link-local".into());
        }
        lines
    }
}
