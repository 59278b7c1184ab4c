//! The CPUs' frequency governors.

use super::tree::Node;

/// The file that names each CPU's governor.
pub fn files(root: &Node) -> Vec<Node> {
    let is_cpu = |node: &Node| node.name().strip_prefix("cpu").is_some_and(|n| n.parse::<u32>().is_ok());
    let cpus = root.at("sys/devices/system/cpu").children().into_iter().filter(is_cpu);
    cpus.map(|cpu| cpu.at("cpufreq/scaling_governor")).filter(Node::exists).collect()
}
