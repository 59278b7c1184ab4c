//! Finds the interfaces that have the cables, below any VLAN or bond.

use super::tree::Node;
use crate::name::Name;

/// More levels than a real host stacks. A recorded tree could hold a loop.
const DEEPEST: usize = 4;
const MOST_MEMBERS: usize = 16;

/// The lowest interfaces that carry the packets of `interface`, which may be that interface itself.
pub(super) fn under(root: &Node, interface: &Name) -> Vec<Name> {
    let mut wires = vec![interface.clone()];
    for _ in 0..DEEPEST {
        wires = wires.iter().flat_map(|upper| one_level_down(root, upper)).take(MOST_MEMBERS).collect();
    }
    wires
}

fn one_level_down(root: &Node, interface: &Name) -> Vec<Name> {
    let entry = root.at("sys/class/net").at(interface.as_str());
    let bond_setting = |file| entry.at("bonding").at(file).text();
    if let Some(members) = bond_setting("active_slave").or_else(|| bond_setting("slaves")) {
        return members.split(' ').map(Name::new).collect();
    }
    let children = entry.children();
    let lower: Vec<_> = children.iter().filter_map(|child| child.name().strip_prefix("lower_")).collect();
    // Nothing tells which of a bridge's several ports is the RDMA port's.
    vec![if let [only] = lower[..] { Name::new(only) } else { interface.clone() }]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vlans_and_bonds_lead_down_to_their_cables() {
        let tree = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("vlan7/lower_lacp", ""),
            ("lacp/bonding/slaves", "eth0 eth1\n"),
            ("lacp/bonding/active_slave", "\n"),
            ("standby/bonding/slaves", "eth2 eth3\n"),
            ("standby/bonding/active_slave", "eth3\n"),
            ("bridge/lower_eth4", ""),
            ("bridge/lower_eth5", ""),
            ("loop/lower_loop", ""),
        ] {
            let path = tree.path().join("sys/class/net").join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        for (interface, expected) in [
            ("vlan7", "eth0 eth1"),
            ("standby", "eth3"),
            ("eth0", "eth0"),
            ("bridge", "bridge"),
            ("loop", "loop"),
        ] {
            let expected: Vec<_> = expected.split(' ').map(Name::new).collect();
            assert_eq!(under(&Node::root(tree.path()), &Name::new(interface)), expected);
        }
    }
}
