//! Chooses the path of a test: it lists both hosts' ports, probes the likely pairs, and opens the best that
//! works.

use super::{Findings, Job, JobSpec, describe, selection};
use crate::diagnose;
use crate::diagnose::kinds::{
    ADAPTER_FAULT, NO_RDMA_DEVICE, ROCE_DISABLED, ROUTE_MISSING, SERVER_LIMIT, UNSUPPORTED,
    VF_NOT_PROVISIONED,
};
use crate::host::inventory::{Inventory, SOFT};
use crate::host::snapshot::Snapshot;
use crate::host::tree::Node;
use crate::model::{ConnectError, Finding, Host, Pair, Severity, Side};
use crate::name::Name;
use crate::path::rails::{self, Rail};
use crate::path::{self, Candidates, HostView, NoPath, Path, PortFilter};
use crate::peer::{ClientSession, LocalSources, PeerSpec, RunError};
use std::io::ErrorKind;

/// The most paths to probe: enough for every pair of four rails, and for the likely pairs of more.
const MOST_TRIED: usize = 16;
/// The size of a probe that holds only its nonce, and so passes under any MTU.
pub(super) const SMALL_PROBE: u32 = 16;

/// A session with the peer, and what both hosts have.
pub(super) struct Survey {
    pub(super) session: ClientSession,
    pub(super) views: Pair<HostView>,
    /// The warning that soft stands in unasked.
    pub(super) fallback: Option<Finding>,
}

pub(super) fn connect(spec: &JobSpec) -> Result<Survey, Findings> {
    let (local, mut picks, fallback) = local_inventory(spec);
    picks.local = picks.local.on(&local.ports);
    let sources = LocalSources {
        gids: local.sources(|port, slot| picks.local.allows(port, slot)),
        named: picks.local != PortFilter::default(),
    };
    let session =
        ClientSession::open(&spec.peer, &sources).map_err(|error| unreached(&error, &picks.local))?;
    let mut views = session.survey(local, picks).map_err(|error| match error {
        RunError::Control(error) => vec![diagnose::connect::lost(&error)],
        RunError::Fault(host, fault) => {
            vec![SERVER_LIMIT.error(host, fault.to_string()).fix("look at the server's output")]
        }
    })?;
    views.remote.pick = views.remote.pick.on(&views.remote.inventory.ports);
    if let Some(job) = &spec.library {
        selection::add_to(&mut views, job, &session)?;
    }
    Ok(Survey { session, views, fallback })
}

/// Chooses and opens a path, on `rail` if one is given, and returns what makes a job of it and the session.
/// The picks in `asked` are those that a failure may be blamed on. With `probe`, even the only possible path
/// is probed.
pub(super) fn choose(
    spec: &JobSpec,
    session: &mut ClientSession,
    asked: Pair<HostView>,
    rail: Option<&Rail>,
    probe: bool,
) -> Result<impl FnOnce(ClientSession) -> Job + use<>, Findings> {
    let views = rail.map_or_else(|| selection::pin(asked.clone()), |rail| on_rail(&asked, rail));
    let is_choice = rail.is_none() || asked.any(|view| view.pick.device.is_some());
    let class = (spec.traffic_class.unwrap_or(0), spec.service_level);
    let unforced = candidates(&without_gid_picks(&views), class).ok().map(|mut found| found.paths.remove(0));
    let found = if spec.cm { path::candidates_through_cm(&views) } else { path::candidates(&views) };
    let found = found.map_err(|why| no_path(session, &why, &views, unforced.as_ref(), is_choice))?;
    let class = (class_of(spec, session, &found.paths[0]), spec.service_level);
    let found = in_class(found, class);
    let unforced = unforced.filter(|_| !found.paths[0].is_iwarp());
    let (chosen, probe_failure) = first_that_works(session, &found, probe || spec.library.is_some())?;
    let mut path = found.paths[chosen].clone();
    let faster = diagnose::choice::faster_path(&found.paths, chosen).filter(|_| probe_failure.is_none());
    let passed_over = diagnose::choice::passed_over(&found.paths[..chosen], &path, &views.local.routes);
    if let Some(obstacle) = diagnose::cm::obstacle(&path) {
        return Err(vec![obstacle]);
    }
    session.attach(&mut path).map_err(|error| vec![describe(&path, &error)])?;
    path.flow_label = spec.flow_label;
    path.traffic_class = prescribed_class(spec, &path).unwrap_or_else(|| path.default_class());
    path.mtu = match spec.mtu {
        Some(mtu) if mtu > path.mtu => return Err(vec![mtu_too_large(&path, mtu)]),
        asked => asked.unwrap_or(path.mtu),
    };
    let remarks = selection::hosts_differ(&views, &path)
        .into_iter()
        .chain(faster)
        .chain(passed_over)
        .chain(diagnose::choice::remarks(&path, unforced.as_ref().unwrap_or(&path)))
        .chain(diagnose::lossless::dscp_as_class(&path).or_else(|| diagnose::lossless::outside_class(&path)))
        .collect();
    let baseline = session.counters(&path).map_err(|error| vec![describe(&path, &error)])?;
    let gpu_choices = spec.gpus;
    let flows = super::flows::FlowNotes::new(spec.host_arguments.clone());
    Ok(move |session| Job {
        flows,
        gpu_choices,
        session,
        views: asked,
        path,
        rail: None,
        rails: Vec::new(),
        group: Default::default(),
        remarks,
        unread_counters: None,
        probe_failure,
        baseline,
        packets: 0,
        has_worked: false,
        shared: false,
        audits: Default::default(),
    })
}

/// The class that the user names, or else the one that the library of `--as` would take, lossless or not.
fn prescribed_class(spec: &JobSpec, path: &Path) -> Option<u8> {
    spec.traffic_class.or(path.chosen.as_ref().map(|chosen| chosen.traffic_class))
}

/// The traffic class in which to probe `path`. Only an adapter keeps a class lossless, and tells once it is
/// open.
pub(super) fn class_of(spec: &JobSpec, session: &mut ClientSession, path: &Path) -> u8 {
    prescribed_class(spec, path).unwrap_or_else(|| {
        let mut path = path.clone();
        let is_open = !path.is_software() && session.attach(&mut path).is_ok();
        if is_open { path.default_class() } else { 0 }
    })
}

/// Explains why the peer was not reached. A named port that has lost its routes is likelier than a firewall.
fn unreached(error: &ConnectError, pick: &PortFilter) -> Findings {
    let mut findings = Vec::new();
    if let ConnectError::Connect { error, .. } = error
        && error.kind() != ErrorKind::ConnectionRefused
        && pick.device.is_some()
    {
        findings = diagnose::audit::audit_pick(&Snapshot::take(), pick);
        findings.retain(|finding| *finding.kind == ROUTE_MISSING && finding.severity > Severity::Note);
    }
    if findings.iter().all(|finding| finding.severity != Severity::Error) {
        findings.insert(0, diagnose::connect::unreached(error));
    }
    findings
}

/// Explains why no path exists. If the user's options rule one out, a probe shows whether it would have
/// worked. `is_choice` says that the user may have meant other ports.
fn no_path(
    session: &mut ClientSession,
    why: &NoPath,
    views: &Pair<HostView>,
    unforced: Option<&Path>,
    is_choice: bool,
) -> Findings {
    if let NoPath::NoDevice(host) | NoPath::NoGid(host, _) | NoPath::NoSuchDevice(host, _) = why
        && rails::in_use(&views[*host].inventory.ports).iter().all(|port| port.gids.is_empty())
    {
        // Verbs say only that nothing is there. The host's audit finds the first thing that is missing.
        let gaps = session
            .snapshots()
            .map(|snapshots| diagnose::audit::audit(&snapshots[*host], *host, None))
            .unwrap_or_default();
        if gaps.first().is_some_and(|first| first.severity == Severity::Error) {
            return gaps;
        }
    }
    let cause = cause_on_host(session, why);
    let mut passes = |path: &Path| {
        session
            .probe(&[(path, SMALL_PROBE)])
            .is_ok_and(|results| results.iter().any(|result| result.local.fault.is_none()))
    };
    let tried = unforced.map(|path| (path, matches!(why, NoPath::GidKinds(_)) && passes(path)));
    let mut findings = vec![cause.unwrap_or_else(|| diagnose::choice::no_path(why, views, tried))];
    if let (NoPath::Inactive(host, _), true) = (why, is_choice) {
        let other = candidates(&without_picks(views), (0, 0)).ok().map(|mut found| found.paths.remove(0));
        findings
            .extend(other.filter(passes).map(|path| diagnose::choice::another_device_works(*host, &path)));
    }
    findings
}

/// Why a port is down or has no GID, where only its host's audit can tell that from a cable or an address.
fn cause_on_host(session: &ClientSession, why: &NoPath) -> Option<Finding> {
    let (NoPath::Inactive(host, port) | NoPath::NoGid(host, port)) = why else { return None };
    let snapshots = session.snapshots().ok()?;
    let findings = diagnose::audit::audit(&snapshots[*host], *host, Some((&port.device, port.number)));
    let kinds = [&ADAPTER_FAULT, &ROCE_DISABLED, &VF_NOT_PROVISIONED];
    findings.into_iter().find(|finding| finding.severity == Severity::Error && kinds.contains(&finding.kind))
}

/// This host's ports, the port filters with their defaults filled in, and a warning if soft stands in
/// unasked.
fn local_inventory(spec: &JobSpec) -> (Inventory, Pair<PortFilter>, Option<Finding>) {
    let (mut picks, here) = (spec.picks.clone(), matches!(spec.peer, PeerSpec::Here));
    if here && picks.remote.device.is_none() {
        picks.remote =
            PortFilter { gid_index: picks.remote.gid_index.or(picks.local.gid_index), ..picks.local.clone() };
    }
    if picks.local.device.as_ref().is_some_and(|device| device.as_str() == SOFT) {
        return (Inventory::soft(), picks, None);
    }
    let system = Inventory::system();
    let unnamed = picks.local.device.is_none() && picks.remote.device.is_none();
    if !here || !unnamed || !system.ports.is_empty() || crate::host::any_sign_of_rdma(&Node::this_machine()) {
        return (system, picks, None);
    }
    picks.remote.device = Some(Name::new(SOFT));
    let warning = NO_RDMA_DEVICE
        .warning(
            Side::Local,
            "this machine has no RDMA adapter or device, so the built-in soft device stood in",
        )
        .all_evidence(system.obstacles)
        .fix(
            "if it should have an adapter, look for it in `lspci` and `dmesg`; if not, -d soft asks for the \
             built-in device",
        );
    (Inventory::soft(), picks, Some(warning))
}

pub(super) fn without_picks(views: &Pair<HostView>) -> Pair<HostView> {
    views.map(|view| HostView { pick: PortFilter::default(), ..view.clone() })
}

/// Keeps of the picks only the GID indexes.
pub(super) fn without_devices(views: &Pair<HostView>) -> Pair<HostView> {
    let pick = |view: &HostView| PortFilter { gid_index: view.pick.gid_index, ..PortFilter::default() };
    views.map(|view| HostView { pick: pick(view), ..view.clone() })
}

/// Narrows the picks to the ports of `rail`.
pub(super) fn on_rail(views: &Pair<HostView>, rail: &Rail) -> Pair<HostView> {
    let narrow = |host: Host| {
        let (view, gid_index) = (&views[host], rail.gid_indexes[host].or(views[host].pick.gid_index));
        let pick = rail.ports[host].as_ref().map_or(view.pick.clone(), |port| rails::pick(port, gid_index));
        HostView { pick, ..view.clone() }
    };
    selection::pin(Pair { local: narrow(Host::Local), remote: narrow(Host::Remote) })
}

fn without_gid_picks(views: &Pair<HostView>) -> Pair<HostView> {
    views.map(|view| HostView { pick: PortFilter { gid_index: None, ..view.pick.clone() }, ..view.clone() })
}

/// The possible paths, each with this traffic class and service level.
pub(super) fn candidates(views: &Pair<HostView>, class: (u8, u8)) -> Result<Candidates, NoPath> {
    path::candidates(views).map(|found| in_class(found, class))
}

fn in_class(mut found: Candidates, class: (u8, u8)) -> Candidates {
    for path in &mut found.paths {
        let of_library = path.chosen.as_ref().filter(|_| class.1 == 0).map(|chosen| chosen.service_level);
        (path.traffic_class, path.service_level) = (class.0, of_library.unwrap_or(class.1));
    }
    found
}

/// Probes the paths that the routes cannot choose between. Returns the index of the best that passes, or else
/// that of the best with its failure.
fn first_that_works(
    session: &mut ClientSession,
    found: &Candidates,
    even_one: bool,
) -> Result<(usize, Option<RunError>), Findings> {
    let best = &found.paths[0];
    if found.eligible == 1 && !even_one && !session.needs_proof || best.is_iwarp() {
        return Ok((0, None));
    }
    let tried: Vec<_> =
        found.paths[..found.eligible.min(MOST_TRIED)].iter().map(|path| (path, SMALL_PROBE)).collect();
    let results = session.probe(&tried).map_err(|error| vec![describe(best, &error)])?;
    let failures: Vec<_> =
        results.iter().map(|result| RunError::closest(result.map(|outcome| outcome.fault.clone()))).collect();
    Ok(match failures.iter().position(Option::is_none) {
        Some(working) => (working, None),
        None => (0, failures.into_iter().next().flatten()),
    })
}

fn mtu_too_large(path: &Path, asked: rdmakit_verbs::Mtu) -> Finding {
    let side = Side::of(path.ends.map(|end| end.port.active_mtu < asked)).unwrap_or(Side::Both);
    UNSUPPORTED
        .error(side, format!("unsupported: -m {asked} is above the active MTU of {}", path.mtu))
        .fix(format!("use -m {} or less, or raise the interfaces' MTU", path.mtu))
}
