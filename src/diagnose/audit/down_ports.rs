//! Joins the findings about several ports that are down into one that names them all.

use crate::diagnose::kinds::PORT_DOWN;
use crate::diagnose::wording::CHECK_CABLING;
use crate::host::snapshot::Snapshot;
use crate::model::{Finding, Severity, hostlist, rail_name};
use crate::name::Name;

const MOST_QUOTED: usize = 16;

fn port_name(finding: &Finding) -> Option<String> {
    let subject = finding.subject.as_ref()?;
    Some(rail_name(subject.device.as_ref()?, subject.port?))
}

fn folded(findings: &[&Finding]) -> String {
    let names: Vec<_> = findings.iter().filter_map(|finding| port_name(finding)).collect();
    hostlist::fold(names.iter().map(String::as_str))
}

/// The joined finding has the place and the subject of the first.
pub(super) fn join(snapshot: &Snapshot, mut findings: Vec<Finding>) -> Vec<Finding> {
    let is_down = |finding: &Finding| {
        *finding.kind == PORT_DOWN && finding.severity == Severity::Error && port_name(finding).is_some()
    };
    let down: Vec<_> = findings.iter().filter(|finding| is_down(finding)).collect();
    let (Some(place), [first, _, ..]) = (findings.iter().position(is_down), &down[..]) else {
        return findings;
    };
    let data = snapshot.devices.iter().filter(|device| !device.management);
    let (host, total) =
        (&snapshot.host, data.map(|device| device.ports.len()).sum::<usize>().max(down.len()));
    let quoted = &down[..down.len().min(MOST_QUOTED)];
    let line = |finding: &&Finding| format!("{}: {}", folded(&[finding]), finding.evidence.join("; "));
    let joined = Finding {
        summary: format!("{} of {total} ports are down on {host}: {}", down.len(), folded(&down)),
        evidence: quoted.iter().map(line).collect(),
        fix: fix(snapshot, quoted),
        ..(*first).clone()
    };
    findings.retain(|finding| !is_down(finding));
    findings.insert(place, joined);
    findings
}

/// One command for all the interfaces that are switched off, and each other fix once, with its ports.
fn fix(snapshot: &Snapshot, down: &[&Finding]) -> String {
    let switched_off = |finding: &Finding| -> Option<Name> {
        let name = finding.subject.as_ref()?.interface.clone()?;
        finding.fix.contains(&format!("`ip link set {name} up`")).then_some(name)
    };
    let commands =
        down.iter().filter_map(|finding| Some(format!("ip link set {} up", switched_off(finding)?)));
    let commands = commands.collect::<Vec<_>>().join("; ");
    let mut fixes =
        Vec::from_iter((!commands.is_empty()).then(|| {
            format!("on {}: `{commands}`; for a port that stays down, {CHECK_CABLING}", snapshot.host)
        }));
    let mut rest: Vec<_> = down.iter().copied().filter(|finding| switched_off(finding).is_none()).collect();
    rest.sort_by_key(|finding| &finding.fix);
    fixes.extend(
        rest.chunk_by(|a, b| a.fix == b.fix).map(|alike| format!("for {}: {}", folded(alike), alike[0].fix)),
    );
    fixes.join("; ")
}
