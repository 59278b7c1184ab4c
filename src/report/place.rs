//! Where a finding lies, in words: the host and port, or both ends of its rail.

use crate::model::run::{EndRecord, Run};
use crate::model::{FindingRecord, Side, Subject, rail_name};
use crate::name::Name;

fn words(host: Option<&Name>, device: Option<&Name>, port: Option<u8>) -> String {
    let port = device.map(|device| rail_name(device, port.unwrap_or(1)));
    host.map(Name::to_string).into_iter().chain(port).collect::<Vec<_>>().join(" ")
}

/// The place in parentheses after a space, or nothing if none is known. It is not yet escaped.
pub(super) fn of(finding: &FindingRecord, run: &Run) -> String {
    let subject = finding.subject.as_deref().cloned().unwrap_or_default();
    let Subject { host, device, port, rail, .. } = &subject;
    // A run from the first release has one path, and no subjects.
    let is_there = |end: &EndRecord| finding.subject.is_none() || (&end.device, &end.port) == (device, port);
    let mut paths = run.rails.iter().filter_map(|rail| rail.path.as_ref()).chain(&run.path);
    let path = paths.find(|path| path.local.as_ref().is_some_and(is_there)).filter(|_| host.is_none());
    let end = |end: &EndRecord| words(end.host.as_ref(), end.device.as_ref(), end.port);
    let ends = path.and_then(|path| Some((end(path.local.as_ref()?), end(path.remote.as_ref()?))));
    let place = match (ends, finding.side) {
        (Some((local, _)), Side::Local) => local,
        (Some((_, remote)), Side::Remote) => remote,
        (Some((local, remote)), _) => format!("{local} to {remote}"),
        _ if host.is_some() || device.is_some() => words(host.as_ref(), device.as_ref(), *port),
        _ if rail.is_some() => format!("rail {}", rail.as_deref().unwrap_or_default()),
        // A log is about other hosts than the one that reads it.
        (_, Side::Local) if run.command != "explain" => "this host".into(),
        (_, Side::Remote) => run.target.clone().unwrap_or_default(),
        _ => String::new(),
    };
    match (place.is_empty(), finding.ignored) {
        (true, false) => place,
        (true, true) => " (ignored)".into(),
        (false, false) => format!(" ({place})"),
        (false, true) => format!(" ({place}, ignored)"),
    }
}
