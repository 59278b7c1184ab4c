//! The option `--as`, which `devices`, `doctor`, `check` and `mesh` share, and the notice without it.

use super::Usage;
use crate::diagnose::kinds::{GID_INDEX_DIFFERS, LINK_LAYER_MISMATCH};
use crate::diagnose::selection::{Tested, leads_elsewhere, review};
use crate::host::DeviceKind;
use crate::host::settings::Surroundings;
use crate::host::snapshot::Snapshot;
use crate::host::tree::Node;
use crate::job;
use crate::model::library::{Family, JobEnvironment, Library, Settings};
use crate::model::{Finding, Host, Pair, Severity};
use crate::name::Name;
use crate::path::selection::{Offer, Selection};
use crate::path::{HostView, PortFilter};
use crate::report::Report;
use clap::Args;
use std::io::ErrorKind;

#[derive(Args)]
pub struct AsLibrary {
    /// Choose ports, GID, P_Key and class as nccl or ucx would, from the environment and the library's files
    #[arg(long = "as", value_name = "LIBRARY[@VERSION]", help_heading = "A job's path")]
    pub library: Option<Library>,
}

impl AsLibrary {
    /// What to ask of other hosts, which get this process's settings as if from a launcher.
    pub fn environment(&self) -> Option<JobEnvironment> {
        let variables = |library: Library| Surroundings::own(None).variables(library.family);
        self.library.map(|library| JobEnvironment { library, variables: variables(library) })
    }

    /// Joins to the `findings` of `doctor` those about the library's settings, or else the notice. Another
    /// process's settings are judged unasked, since they are what it was named for.
    pub fn audit(
        &self,
        report: &mut Report,
        surroundings: &Surroundings,
        (snapshot, pick): (&Snapshot, &PortFilter),
        mut findings: Vec<Finding>,
    ) {
        let select = |library, settings| select(library, settings, snapshot);
        let judged: Vec<_> = match self.library {
            Some(library) => vec![(library, surroundings.settings(library))],
            None => configured(surroundings).filter(|_| surroundings.is_of_other_process()).collect(),
        };
        for (library, settings) in judged.into_iter().rev() {
            let selection = &select(library, settings);
            report.selection(selection);
            // These notes guess at what is now known.
            let guesses = [&LINK_LAYER_MISMATCH, &GID_INDEX_DIFFERS];
            findings.retain(|finding| finding.severity > Severity::Note || !guesses.contains(&finding.kind));
            let after_errors =
                findings.iter().take_while(|finding| finding.severity == Severity::Error).count();
            findings.splice(after_errors..after_errors, review(selection, Host::Local, &snapshot.host));
        }
        report.add(findings);
        // A snapshot gives the same findings wherever it is replayed.
        if self.library.is_none() && surroundings.has_files() && !surroundings.is_of_other_process() {
            report.add(notices(
                surroundings,
                select,
                (&snapshot.host, &Tested::in_audit(snapshot, pick)),
                "doctor",
            ));
        }
    }

    /// Ends the report of a test with what is wrong with the hosts' settings, or with the notice.
    pub fn conclude(&self, report: &mut Report, views: &Pair<HostView>, command: &str) {
        if self.library.is_some() {
            return report.add_about_settings(job::selection::review(views));
        }
        let (inventory, tested) = (&views.local.inventory, report.tested());
        if inventory.ports.iter().any(|port| port.kind != DeviceKind::Soft) {
            let select = |library, settings| job::selection::select(library, settings, inventory);
            report.add(notices(&Surroundings::here(), select, (&inventory.host, &tested), command));
        }
    }
}

/// Those of this process, or of the process `pid`, whose limits then replace this one's in `snapshot`.
pub fn surroundings(
    root: Option<Node>,
    pid: Option<u32>,
    snapshot: &mut Snapshot,
) -> Result<Surroundings, Usage> {
    let Some((root, pid)) = root.as_ref().zip(pid) else { return Ok(Surroundings::own(root.as_ref())) };
    let process = root.at(format!("proc/{pid}"));
    snapshot.take_limits_of(root, &process);
    Surroundings::of_process(root, &process).map_err(|error| match error.kind() {
        ErrorKind::NotFound => Usage(format!("there is no process {pid} on {}", snapshot.host)),
        ErrorKind::InvalidData => Usage(format!(
            "process {pid} has overwritten its environment, as setproctitle does, so its settings are \
             unknown; give the process that started it"
        )),
        _ => Usage(format!(
            "cannot read the settings of process {pid}: {error}; run this as its user, or as root"
        )),
    })
}

pub fn select(library: Library, settings: Settings, snapshot: &Snapshot) -> Selection {
    let interfaces: Vec<_> = snapshot.interfaces.iter().map(|interface| &interface.name).collect();
    Selection::of(library, settings, &Offer::all_in_snapshot(snapshot), &interfaces)
}

/// The libraries that have any setting, with those settings.
fn configured(surroundings: &Surroundings) -> impl Iterator<Item = (Library, Settings)> {
    let all = Family::ALL.map(Library::newest).into_iter();
    all.map(|library| (library, surroundings.settings(library)))
        .filter(|(_, own)| !own.defined.is_empty() || !own.passed_over.is_empty())
}

/// A note for each library whose settings lead elsewhere than `command` went.
fn notices(
    surroundings: &Surroundings,
    select: impl Fn(Library, Settings) -> Selection,
    (host, tested): (&Name, &[Tested]),
    command: &str,
) -> Vec<Finding> {
    let notice = |(library, settings)| leads_elsewhere(&select(library, settings), tested, host, command);
    configured(surroundings).filter_map(notice).collect()
}
