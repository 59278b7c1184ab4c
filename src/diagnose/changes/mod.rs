//! The rules of `diff`. Each file is turned into named facts, and a fact says how a change of it is judged.
//! Addresses, serial numbers and times are no facts, so they are never changes.

mod fleet;
mod host;
mod run;
#[cfg(test)]
mod tests;

use super::kinds::GOT_WORSE;
use crate::host::snapshot::Snapshot;
use crate::model::change::{Change, Effect};
use crate::model::host_record::HostRecord;
use crate::model::run::Run;
use crate::model::{Finding, FindingRecord, Host, Severity, Side};
use crate::units::counted;
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::HashMap;

/// How a fact's two values are compared.
#[derive(Clone, Copy)]
enum Scale {
    /// Any difference is neither worse nor better.
    Setting,
    /// A higher score is better, unless the lower of the two is within this share of the higher.
    Score { score: f64, noise: f64 },
    /// A lower figure is better, unless the lower is within the share `noise` or the amount `slack`.
    Delay { figure: f64, noise: f64, slack: f64 },
    /// A count of errors, which can only be compared on one host, and whose fall is a reset.
    Errors(u64),
    /// A bit for each thing that is switched on. Losing one is worse, whichever others are gained.
    Switches(u8),
}

struct Fact {
    value: Value,
    scale: Scale,
    /// What stands for the fact in a file that lacks it, and what it means to have lost it. Without this, a
    /// fact that one file lacks is unknown there, and no change.
    absence: Option<(&'static str, Effect)>,
}

/// The facts of one file, the more telling first.
#[derive(Default)]
struct Facts(Vec<(String, Fact)>);

impl Facts {
    fn add(&mut self, what: impl Into<String>, value: impl Serialize, scale: Scale) -> Option<&mut Fact> {
        let value = Some(json!(value)).filter(|value| !value.is_null())?;
        self.0.push((what.into(), Fact { value, scale, absence: None }));
        self.0.last_mut().map(|(_, fact)| fact)
    }

    fn setting(&mut self, what: impl Into<String>, value: impl Serialize) {
        self.add(what, value, Scale::Setting);
    }

    /// A value that is better the higher its `rank` is.
    fn ranked(&mut self, what: impl Into<String>, value: impl Serialize, rank: impl Into<f64>) {
        self.add(what, value, Scale::Score { score: rank.into(), noise: 0.0 });
    }

    /// A figure that is better when higher.
    fn figure(&mut self, what: impl Into<String>, figure: Option<impl Into<f64>>, noise: f64) {
        if let Some(score) = figure.map(Into::into) {
            self.add(what, score, Scale::Score { score, noise });
        }
    }

    /// Something whose loss has this `effect`.
    fn presence(&mut self, what: impl Into<String>, [present, absent]: [&'static str; 2], effect: Effect) {
        self.add(what, present, Scale::Setting)
            .into_iter()
            .for_each(|fact| fact.absence = Some((absent, effect)));
    }

    /// Something that is wrong, to a degree.
    fn fault(&mut self, what: impl Into<String>, value: impl Serialize, severity: Severity) {
        let fact = self.add(what, value, Scale::Score { score: -f64::from(severity as u8), noise: 0.0 });
        fact.into_iter().for_each(|fact| fact.absence = Some(("none", Effect::Better)));
    }

    /// Notes come and go with a host's load, so only warnings and errors count.
    /// An audit joins the findings of one kind under their first device, so its are not told apart
    /// `by_device`.
    fn findings(&mut self, findings: &[FindingRecord], by_device: bool) {
        for finding in findings.iter().filter(|finding| finding.severity > Severity::Note) {
            let subject = finding.subject.as_deref().filter(|_| by_device);
            let place =
                subject.and_then(|subject| subject.device.as_ref()).map(|device| format!(" on {device}"));
            // A released file names no subjects, so the id alone decides whether a finding is new.
            self.fault(format!("finding {}", finding.id), finding.severity, finding.severity);
            let side = if finding.side == Side::Remote { " of the peer" } else { "" };
            place.into_iter().for_each(|place| {
                self.fault(
                    format!("finding {}{place}{side}", finding.id),
                    finding.severity,
                    finding.severity,
                );
            });
        }
    }
}

fn judge(old: &Fact, new: &Fact, is_same_host: bool) -> Option<Effect> {
    let by = |is_worse: bool| if is_worse { Effect::Worse } else { Effect::Better };
    let within = |a: f64, b: f64, noise: f64| (a - b).abs() <= noise * a.abs().max(b.abs());
    match (old.scale, new.scale) {
        _ if old.value == new.value => None,
        (Scale::Score { score: before, noise: a }, Scale::Score { score: after, noise: b })
            if before != after =>
        {
            (!within(before, after, a.max(b))).then(|| by(after < before))
        }
        (Scale::Delay { figure: before, noise: a, slack }, Scale::Delay { figure: after, noise: b, .. }) => {
            (!within(before, after, a.max(b)) && (after - before).abs() > slack).then(|| by(after > before))
        }
        (Scale::Errors(before), Scale::Errors(after)) => {
            (is_same_host && after > before).then_some(Effect::Worse)
        }
        (Scale::Switches(before), Scale::Switches(after)) => Some(by(before & !after != 0)),
        _ => Some(Effect::Different),
    }
}

/// The first of the facts that share a name.
fn by_name(facts: &Facts) -> HashMap<&str, &Fact> {
    facts.0.iter().rev().map(|(what, fact)| (what.as_str(), fact)).collect()
}

fn compare(old: &Facts, new: &Facts, is_same_host: bool) -> Vec<Change> {
    let (mut before, mut after) = (by_name(old), by_name(new));
    let mut changes = Vec::new();
    for (what, _) in new.0.iter().chain(&old.0) {
        let change = match (before.remove(what.as_str()), after.remove(what.as_str())) {
            (Some(old), Some(new)) => {
                judge(old, new, is_same_host).map(|effect| (old.value.clone(), new.value.clone(), effect))
            }
            (Some(old), None) => {
                old.absence.map(|(absent, effect)| (old.value.clone(), absent.into(), effect))
            }
            (None, Some(new)) => new.absence.map(|(absent, of_loss)| {
                let effect = if of_loss == Effect::Better { Effect::Worse } else { Effect::Different };
                (absent.into(), new.value.clone(), effect)
            }),
            (None, None) => None,
        };
        changes.extend(change.map(|(old, new, effect)| Change { what: what.clone(), old, new, effect }));
    }
    // A finding is listed with its device, or by its id alone if either file names no device for it.
    let has_places =
        |facts: &Facts, id: &str| facts.0.iter().any(|(what, _)| what.starts_with(&format!("{id} on ")));
    let lacks_places =
        |facts: &Facts, id: &str| facts.0.iter().any(|(what, _)| what == id) && !has_places(facts, id);
    changes.retain(|change| {
        let id = change.what.split(" on ").next().unwrap_or_default();
        !id.starts_with("finding ") || (lacks_places(old, id) || lacks_places(new, id)) == (id == change.what)
    });
    changes.sort_by_key(|change| change.effect);
    changes
}

/// What differs between two runs of one command, the worse first.
pub fn of_runs(old: &Run, new: &Run) -> Vec<Change> {
    let name = |run: &Run| run.host.as_ref().and_then(|host| host.host.clone());
    let is_one_path = old.rails.len() <= 1 && new.rails.len() <= 1;
    compare(&run::facts(old, is_one_path), &run::facts(new, is_one_path), name(old) == name(new))
}

/// What differs between two snapshots, each with its record of ports, the worse first.
pub fn of_snapshots(old: (&Snapshot, &HostRecord), new: (&Snapshot, &HostRecord)) -> Vec<Change> {
    let facts = |(snapshot, record)| {
        let mut facts = Facts::default();
        facts.host(record);
        facts.settings(snapshot);
        let findings = super::audit::audit(snapshot, Host::Local, None);
        facts.findings(&findings.into_iter().map(Into::into).collect::<Vec<_>>(), false);
        facts
    };
    compare(&facts(old), &facts(new), old.0.host == new.0.host)
}

/// The error that gives `diff` its status, if anything got worse.
pub fn verdict(changes: &[Change]) -> Option<Finding> {
    let worse = changes.iter().filter(|change| change.effect == Effect::Worse).count();
    let first = changes.first().filter(|_| worse > 0)?;
    let summary = format!("{} got worse, first {}", counted(worse, "thing"), first.what);
    Some(GOT_WORSE.error(Side::Both, summary).fix(
        "`rdmakit report` on the new run, or `rdmakit doctor --replay` on the new snapshot, gives its \
         findings and fixes",
    ))
}
