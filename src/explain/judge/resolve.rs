//! Completes each event from the rest of the log: the host behind a label or an address, and the device and
//! settings that its line leaves out. This waits for the end, since those lines may come in any order.

use crate::explain::event::{Entry, HostName, Library, Path, What, Writer};
use crate::explain::facts::Topic;
use crate::explain::log::Log;
use crate::name::Name;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem::take;

/// The first version of NCCL that searches for its GID. Those before take slot 0.
const SEARCHES_FOR_GID: (u32, u32) = (2, 21);

pub fn resolve(log: &mut Log) {
    let mut entries = take(&mut log.entries);
    drop_repeats(&mut entries);
    let headers = entries.iter().filter(|entry| entry.event.writer.has_header).filter_map(Entry::host);
    let own_names: BTreeSet<_> = headers.chain(&log.writers).cloned().collect();
    for entry in &mut entries {
        entry.event.writer.host = host(log, &own_names, &entry.event.writer);
        add_device(log, entry);
        let Path { local_gid, remote_gid, device, .. } = &entry.event.path;
        // The line is known to be whole up to its local GID only if it goes on after it.
        let whole = local_gid.filter(|gid| !gid.is_unspecified() && remote_gid.is_some());
        if let Some((gid, host)) = whole.map(HostName::of_gid).zip(entry.host()) {
            log.facts.learn(Topic::Owner, &gid, host.as_str());
            device.iter().for_each(|device| log.facts.learn(Topic::Device, &gid, device.as_str()));
        }
    }
    for entry in &mut entries {
        add_peer(log, &own_names, entry);
        add_settings(log, entry);
    }
    add_interfaces(&mut entries);
    let writers = log.writers.iter().filter_map(|name| own_name(log, &own_names, name));
    log.writers = writers.chain(entries.iter().filter_map(Entry::host).cloned()).collect();
    log.entries = entries;
}

/// PyTorch repeats NCCL's last warning without its header.
fn drop_repeats(entries: &mut Vec<Entry>) {
    let key = |entry: &Entry| (entry.event.what, entry.event.path.clone());
    let is_repeat = |entry: &Entry| entry.event.library == Library::Nccl && !entry.event.writer.has_header;
    let mut repeats: HashSet<_> = entries.iter().filter(|entry| is_repeat(entry)).map(key).collect();
    let originals = entries.iter().filter(|entry| entry.event.writer.has_header);
    let repeated: HashSet<_> = originals.filter_map(|entry| repeats.take(&key(entry))).collect();
    entries.retain(|entry| !is_repeat(entry) || !repeated.contains(&key(entry)));
}

/// The name by which a host calls itself, or `None` if `name` could be any of several hosts.
fn own_name(log: &Log, own_names: &BTreeSet<HostName>, name: &HostName) -> Option<HostName> {
    let is_local =
        name.as_str() == "localhost" || name.ip().is_some_and(|ip| ip.is_loopback() || ip.is_unspecified());
    if is_local || log.facts.is_disputed(Topic::Owner, name.unscoped()) {
        return None;
    }
    let name = log.facts.get(Topic::Owner, name.unscoped()).and_then(HostName::parse).unwrap_or(name.clone());
    let short = name.as_str().split('.').next().filter(|_| name.ip().is_none()).and_then(HostName::parse);
    let is_known =
        |short: &HostName| own_names.contains(short) || log.told_by(Topic::Ports, Some(short)).is_some();
    Some(short.filter(is_known).unwrap_or(name))
}

fn host(log: &Log, own_names: &BTreeSet<HostName>, writer: &Writer) -> Option<HostName> {
    let (Writer { task, rank, local_rank, file, .. }, facts) = (writer, &log.facts);
    let of_task = || {
        let task = task.as_ref()?;
        facts.get(Topic::Task, format_args!("{file} {task}")).or_else(|| facts.get(Topic::Task, task))
    };
    let of_rank = || {
        let labelled = facts.get(Topic::Task, format_args!("rank {}", (*rank)?));
        labelled.or_else(|| facts.get(Topic::Rank, format!("{} {}", log.ranks, (*rank)?)))
    };
    let of_local_rank = || facts.get(Topic::LocalRank, format_args!("{file} {}", (*local_rank)?));
    // A file in which tasks are labelled has the lines of many hosts, even if only one wrote a header.
    let of_file =
        || facts.get(Topic::File, file).filter(|_| task.is_none() && (rank.is_none() || log.has_nccl_info));
    let labelled = of_task().or_else(of_rank).and_then(HostName::parse);
    let guessed = || HostName::parse(of_local_rank().or_else(of_file)?);
    let by_header = writer.host.clone().filter(|_| writer.has_header);
    own_name(log, own_names, &by_header.or(labelled).or(writer.host.clone()).or_else(guessed)?)
}

/// An entry of NCCL's list of a host's ports.
struct ListedPort {
    index: Option<u32>,
    device: Name,
    port: Option<u8>,
    is_roce: bool,
}

/// Parses `[0]mlx5_0:1/IB [1]mlx5_1:1/RoCE`. The indexes of merged ports are not those of the channels.
fn ports_of(log: &Log, host: Option<&HostName>) -> Vec<ListedPort> {
    let list = log.told_by(Topic::Ports, host).unwrap_or_default();
    let port = |text: &str| {
        let (index, rest) = text.split_once(']')?;
        let (place, link) = rest.trim_start().split_once('/')?;
        let (device, numbers) = place.split_once(':')?;
        Some(ListedPort {
            index: index.parse().ok().filter(|_| !list.contains('{')),
            device: Some(Name::new(device)).filter(|name| name.as_str() == device)?,
            port: numbers.split(':').next()?.parse().ok().filter(|&port| port > 0),
            is_roce: link.starts_with("RoCE"),
        })
    };
    list.split('[').filter_map(port).collect()
}

fn add_device(log: &Log, entry: &mut Entry) {
    let ports = ports_of(log, entry.host());
    if entry.event.library != Library::Nccl || ports.is_empty() || entry.event.what == What::DeviceWillNotOpen
    {
        return;
    }
    let process = entry.host().zip(entry.pid).map(|(host, pid)| format!("{host} {pid}"));
    let channel = process.and_then(|process| log.facts.get(Topic::Channel, process)?.parse().ok());
    let path = &mut entry.event.path;
    // A name that only starts one of the host's is what a tear left of it.
    let is_torn = |name: &mut Name| {
        ports.iter().all(|port| port.device != *name)
            && ports.iter().any(|port| port.device.as_str().starts_with(name.as_str()))
    };
    path.device.take_if(is_torn);
    let fits = |port: &&ListedPort| match &path.device {
        Some(device) => port.device == *device && path.port.is_none_or(|number| port.port == Some(number)),
        None => channel.is_none() || port.index.is_none() || port.index == channel,
    };
    let candidates: Vec<_> = ports.iter().filter(fits).collect();
    if let [only] = candidates[..] {
        (path.device, path.port) = (Some(only.device.clone()), only.port);
    }
    if let Some(first) =
        candidates.first().filter(|first| candidates.iter().all(|c| c.is_roce == first.is_roce))
    {
        path.is_roce = path.is_roce.or(Some(first.is_roce));
    }
}

fn add_peer(log: &Log, own_names: &BTreeSet<HostName>, entry: &mut Entry) {
    let (writer, path) = (&entry.event.writer, &mut entry.event.path);
    let target = path.controller.as_ref().and_then(|controller| {
        let of = |host: &str| log.facts.get(Topic::Target, format_args!("{host} {controller}"));
        HostName::parse(of(writer.host.as_ref().map_or("", HostName::as_str)).or_else(|| of(""))?)
    });
    let gid = path.remote_gid.filter(|gid| !gid.is_unspecified()).map(HostName::of_gid);
    let owner = gid.as_ref().and_then(|gid| HostName::parse(log.facts.get(Topic::Owner, gid)?));
    let named = path.peer.take().or(target).and_then(|peer| own_name(log, own_names, &peer));
    // A routable RoCE GID is an address of the peer.
    let is_address =
        path.is_roce != Some(false) && path.remote_gid.is_some_and(|gid| !gid.is_unicast_link_local());
    path.peer = match (named, owner) {
        (Some(named), Some(owner)) if named.ip().is_some() => Some(owner),
        (named, owner) => named.or(owner).or(gid.clone().filter(|_| is_address)),
    };
    let of_gid = gid.and_then(|gid| log.facts.get(Topic::Device, gid).map(Name::new));
    let only = match &ports_of(log, path.peer.as_ref())[..] {
        [only] => Some(only.device.clone()),
        _ => None,
    };
    path.peer_device = path.peer_device.take().or(of_gid).or(only);
}

/// Whether the log shows that NCCL on `host` takes slot 0 because it is too old to search.
pub fn takes_slot_0(log: &Log, host: Option<&HostName>) -> bool {
    let version = log.about(Topic::Version, host, "").and_then(|version| {
        let (major, minor) = version.split_once('.')?;
        Some((major.parse().ok()?, minor.parse().ok()?))
    });
    log.has_nccl_info
        && version.is_some_and(|version| version < SEARCHES_FOR_GID)
        && log.setting(host, "NCCL_IB_GID_INDEX").is_none()
}

fn add_settings(log: &Log, entry: &mut Entry) {
    let (host, path) = (entry.event.writer.host.as_ref(), &mut entry.event.path);
    let setting = |name| log.setting(host, name)?.parse::<u8>().ok();
    let is_roce = path.is_roce == Some(true);
    match entry.event.library {
        Library::Nccl => {
            let used = log.told_by(Topic::GidIndex, host).and_then(|index| index.parse().ok());
            let index = used.or(setting("NCCL_IB_GID_INDEX")).filter(|_| path.is_roce != Some(false));
            path.gid_index = path.gid_index.or(index).or((is_roce && takes_slot_0(log, host)).then_some(0));
            let class = setting("NCCL_IB_TC").filter(|_| path.is_roce != Some(false));
            path.traffic_class = class.or((is_roce && log.has_nccl_info).then_some(0));
            path.service_level = setting("NCCL_IB_SL").filter(|&level| level < 16);
        }
        Library::Brpc => path.traffic_class = Some(0),
        _ => {}
    }
}

/// The kernel names an interface with some events of an adapter, and only its PCI address with others.
fn add_interfaces(entries: &mut [Entry]) {
    let function = |entry: &Entry| Some((entry.host().cloned(), entry.event.path.function.clone()?));
    let named = entries.iter().filter_map(|entry| function(entry).zip(entry.event.path.interface.clone()));
    let interfaces: HashMap<_, _> = named.collect();
    for entry in entries.iter_mut().filter(|entry| entry.event.path.interface.is_none()) {
        entry.event.path.interface = function(entry).and_then(|function| interfaces.get(&function)).cloned();
    }
}
