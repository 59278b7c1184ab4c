//! How findings name the ends of a path, quote lines, and give the command that tests the path.

use super::cause::Next;
use crate::explain::event::{Entry, HostName, Library, Path};
use crate::explain::log::Log;
use crate::model::{hostlist, secret};
use crate::name::Name;
use std::collections::BTreeSet;
use std::fmt::Display;

const MOST_LISTED: usize = 16;

/// The reporting end, as in `mlx5_0/1 on node1`.
pub fn port(entry: &Entry) -> String {
    let Path { device, port, interface, function, controller, .. } = &entry.event.path;
    let name = [device, interface, function, controller].into_iter().flatten().next();
    let number = port.filter(|_| device.is_some()).map(|port| format!("/{port}")).unwrap_or_default();
    match (name, entry.host()) {
        (Some(name), Some(host)) => format!("{name}{number} on {host}"),
        (Some(name), None) => format!("{name}{number}"),
        (None, Some(host)) => host.to_string(),
        (None, None) => "a host that the log does not name".into(),
    }
}

/// The other end, by the best that is known of it.
pub fn peer(entry: &Entry) -> String {
    let path = &entry.event.path;
    let gid = path.remote_gid.filter(|gid| !gid.is_unspecified());
    match (&path.peer, &path.peer_device, path.remote_lid, gid) {
        (Some(host), Some(device), ..) => format!("{device} on {host}"),
        (Some(host), ..) => host.to_string(),
        (_, _, Some(lid), _) => format!("LID {lid}"),
        (.., Some(gid)) => format!("GID {gid}"),
        _ => "its peer".into(),
    }
}

pub fn quote(log: &Log, entry: &Entry) -> String {
    let times = if entry.lines > 1 { format!(" ({} lines like it)", entry.lines) } else { String::new() };
    format!("{}: {}{times}", log.cite(entry.first), secret::hide_keys(&entry.quote))
}

/// The distinct items in order, up to a limit, or `None` if there are none.
pub fn list(items: impl Iterator<Item = impl Display>) -> Option<String> {
    let mut items: Vec<_> = items.map(|item| item.to_string()).collect::<BTreeSet<_>>().into_iter().collect();
    items.sort_by_cached_key(|item| hostlist::natural(item));
    let shown = items[..items.len().min(MOST_LISTED)].join(", ");
    match items.len().checked_sub(MOST_LISTED) {
        Some(more @ 1..) => Some(format!("{shown} and {more} more")),
        _ => (!items.is_empty()).then_some(shown),
    }
}

/// The command to run next, and where. `partner` is a host to test with if the entry names no peer.
pub fn command(log: &Log, entry: &Entry, next: Next, partner: Option<&HostName>) -> String {
    let on = entry.host().map_or("on that host".into(), |host| format!("on {host}"));
    let path = &entry.event.path;
    if next == Next::Doctor {
        let library = match entry.event.library {
            Library::Nccl => " --as nccl",
            Library::Ucx => " --as ucx",
            Library::Kernel => return format!("{on}: `rdmakit doctor`"),
            _ => "",
        };
        return format!("{on}, under the job's launcher and in its container: `rdmakit doctor{library}`");
    }
    fn option(flag: &str, value: Option<impl Display>) -> String {
        value.map(|value| format!(" {flag} {value}")).unwrap_or_default()
    }
    // A link-local GID, which is all that EFA gives, is no address to reach a host at.
    let is_reachable = |host: &&HostName| entry.event.library != Library::Efa || host.ip().is_none();
    let peer = entry.peer().or(partner).filter(is_reachable);
    let device = path.device.as_ref().or(path.interface.as_ref());
    // Beside -d, HOST only says where to log in, and the job may have sent to another rail.
    let is_port = |peer: &&HostName| path.remote_gid.map(HostName::of_gid).as_ref() == Some(*peer);
    let peer_port = peer.filter(|peer| device.is_some() && is_port(peer)).map(HostName::as_str);
    let is_cm = next == Next::CheckCm || path.controller.is_some();
    let shows_no_settings =
        entry.event.library == Library::Nccl && !log.has_nccl_info && path.is_roce != Some(false);
    let options = [
        option("-d", device),
        option("-i", path.port.filter(|_| path.device.is_some())),
        option("-x", path.gid_index),
        option("--remote-device", path.peer_device.as_ref().map(Name::as_str).or(peer_port)),
        option("--tclass", path.traffic_class.filter(|_| path.is_roce != Some(false))),
        option("-S", path.service_level.filter(|&level| level != 0)),
        option("-m", (entry.event.library == Library::Brpc).then_some(1024)),
        option("--gpu", (next == Next::CheckGpu).then_some("nearest")),
        if is_cm { " -R" } else { "" }.into(),
    ];
    let remark = match (peer, path.remote_lid) {
        (None, Some(lid)) => format!(", where PEER has LID {lid} (`smpquery nodedesc {lid}` names it)"),
        (None, None) => ", where PEER is another host of the job".into(),
        _ if shows_no_settings => " (the log does not show the job's GID index or class)".into(),
        _ => String::new(),
    };
    format!(
        "{on}: `rdmakit check {}{} --ssh`{remark}",
        peer.map_or("PEER", HostName::as_str),
        options.concat()
    )
}
