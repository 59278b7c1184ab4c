//! Makes a test follow a library: each host's settings choose its ports, and each port's GID and class.

use super::{Findings, JobSpec};
use crate::diagnose;
use crate::diagnose::kinds::{SERVER_LIMIT, UNSUPPORTED};
use crate::host::inventory::Inventory;
use crate::host::settings::Surroundings;
use crate::model::library::{JobEnvironment, Library, Settings};
use crate::model::{Finding, Host, Pair, Side};
use crate::path::selection::{Choice, Offer, Selection};
use crate::path::{self, End, HostView, Path};
use crate::peer::{ClientSession, RunError};

pub fn select(library: Library, settings: Settings, inventory: &Inventory) -> Selection {
    Selection::of(library, settings, &Offer::all_in_inventory(inventory), &[])
}

/// This host's ports, or with `job` those that its library takes, and what is wrong with its settings.
pub fn ports_here(job: Option<&JobEnvironment>) -> (Inventory, Findings) {
    let mut inventory = Inventory::system();
    let Some(selection) = job.map(|job| select_here(job, &inventory)) else { return (inventory, Vec::new()) };
    let wrong = diagnose::selection::review(&selection, Host::Local, &inventory.host);
    narrow(&mut inventory, &selection);
    (inventory, wrong)
}

pub fn select_here(job: &JobEnvironment, inventory: &Inventory) -> Selection {
    select(job.library, Surroundings::here().with(&job.variables).settings(job.library), inventory)
}

/// Leaves in `inventory` the ports that the library takes, each with the P_Key that it would use. A port
/// that is down stays, so that the test reports it.
fn narrow(inventory: &mut Inventory, selection: &Selection) {
    inventory.ports.retain(|port| selection.takes(&port.device, port.number));
    for port in &mut inventory.ports {
        if let Some(choice) = selection.choice(&port.device, port.number) {
            port.pkeys.retain(|&(index, _)| index == choice.pkey_index);
        }
    }
}

/// Gives each of `views` its host's selection, and narrows it to that.
pub(super) fn add_to(
    views: &mut Pair<HostView>,
    job: &JobEnvironment,
    session: &ClientSession,
) -> Result<(), Findings> {
    let theirs = session.library_settings(job).map_err(|error| match error {
        RunError::Control(error) => vec![diagnose::connect::lost(&error)],
        RunError::Fault(host, fault) => {
            vec![SERVER_LIMIT.error(host, fault.to_string()).fix("use --ssh, or a key")]
        }
    })?;
    let theirs =
        theirs.ok_or_else(|| vec![diagnose::connect::outdated(&views.remote.inventory.host, "--as")])?;
    let ours = select_here(job, &views.local.inventory);
    let theirs = select(job.library, theirs, &views.remote.inventory);
    if views.any(|view| view.inventory.ports.iter().any(|port| port.is_efa())) {
        let summary = format!("{} reaches EFA by other rules, which --as does not follow", job.library);
        return Err(vec![UNSUPPORTED.error(Side::Both, summary).fix("leave out --as")]);
    }
    for (view, selection) in [(&mut views.local, ours), (&mut views.remote, theirs)] {
        narrow(&mut view.inventory, &selection);
        view.selection = Some(selection.into());
    }
    Ok(())
}

fn selections(views: &Pair<HostView>) -> impl Iterator<Item = (Host, &Selection)> {
    views.each().into_iter().filter_map(|(host, view)| Some((host, view.selection.as_deref()?)))
}

/// Fails if the selections leave nothing to test, or not the devices that the user has named.
pub fn check(spec: &JobSpec, views: &Pair<HostView>) -> Result<(), Findings> {
    let mut findings = Vec::new();
    for (host, selection) in selections(views) {
        let (view, name) = (&views[host], &views[host].inventory.host);
        let listed = spec.rails.devices.iter().filter(|_| host == Host::Local);
        let is_left = |device: &crate::name::Name| {
            view.inventory.ports.iter().any(|p| p.device == *device || p.has_interface(device))
        };
        if selection.choices.is_empty() {
            findings.push(diagnose::selection::nothing_to_test(selection, host, name));
        } else if let Some(device) = listed.chain(&view.pick.device).find(|device| !is_left(device)) {
            findings.push(diagnose::selection::not_selected(selection, host, name, device));
        }
    }
    findings.dedup_by(|a, b| a.summary == b.summary);
    if findings.is_empty() { Ok(()) } else { Err(findings) }
}

/// Settles on the best pair of ports that `views` allow, and picks the library's GID on each, unless the user
/// has named one.
pub(super) fn pin(mut views: Pair<HostView>) -> Pair<HostView> {
    let Some(found) = views.local.selection.as_ref().and_then(|_| path::candidates(&views).ok()) else {
        return views;
    };
    let ends = &found.paths[0].ends;
    for (view, end) in [(&mut views.local, &ends.local), (&mut views.remote, &ends.remote)] {
        // InfiniBand addresses by LID, and naming a GID would add a global route header.
        let gid_index =
            choice(view, end).filter(|choice| choice.offer.is_ethernet).map(|choice| choice.gid_index);
        view.pick = path::rails::pick(&end.port, view.pick.gid_index.or(gid_index));
    }
    views
}

fn choice<'a>(view: &'a HostView, end: &End) -> Option<&'a Choice> {
    view.selection.as_ref()?.choice(&end.port.device, end.port.number)
}

pub(super) fn hosts_differ(views: &Pair<HostView>, path: &Path) -> Option<Finding> {
    let choices = Pair { local: path.chosen.as_ref()?, remote: choice(&views.remote, &path.ends.remote)? };
    diagnose::selection::hosts_differ(choices, path.ends.map(|end| &end.host))
}

/// What is wrong with either host's settings. What is the same on both is said once.
pub fn review(views: &Pair<HostView>) -> Findings {
    let mut findings = Findings::new();
    for (host, selection) in selections(views) {
        for found in diagnose::selection::review(selection, host, &views[host].inventory.host) {
            findings.extend(findings.iter().all(|known| known.summary != found.summary).then_some(found));
        }
    }
    findings
}
