//! Learns from the lines that report no fault: whose label or address is whose, and how the job is set up.

use super::pattern::Fields;
use crate::explain::event::{HostName, Writer};
use crate::explain::facts::Topic;
use crate::explain::log::Log;

/// A line with both a launcher's prefixes and a header tells whose the lines with only those prefixes are.
pub fn learn_labels(log: &mut Log, prefixes: &Writer, host: &HostName) {
    let (facts, file, host) = (&mut log.facts, prefixes.file, host.as_str());
    if let Some(name) = &prefixes.host {
        facts.learn(Topic::Owner, name, host);
    }
    if let Some(task) = &prefixes.task {
        facts.learn(Topic::Task, task, host);
        facts.learn(Topic::Task, format_args!("{file} {task}"), host);
    }
    if let Some(rank) = prefixes.rank {
        facts.learn(Topic::Task, format_args!("rank {rank}"), host);
    }
    if let Some(local_rank) = prefixes.local_rank {
        facts.learn(Topic::LocalRank, format_args!("{file} {local_rank}"), host);
    }
}

/// Learns whatever `fields` holds. `host` and `pid` are those of the line's writer.
pub fn learn(log: &mut Log, fields: &Fields, host: Option<&HostName>, pid: Option<u32>) {
    let own_facts = [
        (Topic::Ports, "ports"),
        (Topic::Version, "version"),
        (Topic::Mtu, "mtu"),
        (Topic::Memlock, "memlock"),
    ];
    for (topic, value) in own_facts.iter().filter_map(|&(topic, field)| Some((topic, fields.text(field)?))) {
        log.learn_about(topic, host, "", value);
    }
    if let Some((index, prefix)) = fields.text("gid_index").zip(fields.text("gid_prefix")) {
        log.learn_about(Topic::GidIndex, host, "", index);
        // NCCL prints the first eight bytes of a GID as a little-endian number.
        log.learn_about(Topic::LinkLocal, host, "", if prefix == "80FE" { "yes" } else { "no" });
    }
    if let Some((setting, value)) = fields.text("setting").zip(fields.text("value")) {
        log.learn_about(Topic::Setting, host, setting, value);
    }
    if let Some((controller, target)) = fields.name("controller").zip(fields.host("target")) {
        let key = format!("{} {controller}", host.map_or("", HostName::as_str));
        log.facts.learn(Topic::Target, key, target.as_str());
    }
    log.uses_gpu_memory |= fields.has("gpu_memory");
    log.nodes = log.nodes.max(fields.parse("nodes"));
    let Some(host) = host else { return };
    if let Some(address) = fields.host("address").or_else(|| fields.host("own_address")) {
        log.facts.learn(Topic::Owner, address.unscoped(), host.as_str());
    }
    if let Some(task) = fields.text("own_task") {
        log.facts.learn(Topic::Task, task, host.as_str());
    }
    if let Some((nic, pid)) = fields.text("nic").zip(pid) {
        log.facts.learn(Topic::Channel, format_args!("{host} {pid}"), nic);
    }
    // Only in the largest communicator are NCCL's ranks those of PyTorch.
    if let Some((rank, ranks)) = fields.parse::<u32>("rank").zip(fields.parse("ranks"))
        && ranks >= log.ranks
    {
        log.ranks = ranks;
        log.facts.learn(Topic::Rank, format_args!("{ranks} {rank}"), host.as_str());
    }
}

/// The host of a header that reads as `name`. If it `follows_torn_text`, the end of that may stick to its
/// front, and a process that was seen before shows where the name starts.
pub fn host_of(log: &mut Log, name: &HostName, pid: Option<u32>, follows_torn_text: bool) -> HostName {
    let key = |name: &str| format!("{name} {}", pid.unwrap_or(0));
    let mut endings = (0..name.as_str().len()).map(|start| &name.as_str()[start..]);
    let is_known = |ending: &&str| log.facts.get(Topic::Process, key(ending)).is_some();
    let known = follows_torn_text.then(|| endings.find(is_known)).flatten().and_then(HostName::parse);
    known.unwrap_or_else(|| {
        log.facts.learn(Topic::Process, key(name.as_str()), "");
        name.clone()
    })
}
