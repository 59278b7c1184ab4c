//! Tests of the pairing of two hosts' ports, on made-up hosts.

use super::*;
use crate::name::Name;
use crate::path::fixtures::{infiniband, roce};

/// A port is `NAME=ADDRESS`, `NAME` without an address, or `NAME@LID` on InfiniBand with that subnet manager.
/// Before it, `!` says that it is down, `#` that it manages a switch, and `PARENT>` that it is virtual.
fn port(text: &str) -> UsablePort {
    let (parent, plain) = text.split_once('>').map_or((None, text), |(parent, rest)| (Some(parent), rest));
    let plain = plain.trim_start_matches(['!', '#']);
    let port = match (plain.split_once('='), plain.split_once('@')) {
        (Some((name, address)), _) => roce(name, 1, &[address]),
        (_, Some((name, manager))) => infiniband(name, 1, manager.parse().unwrap()),
        _ => roce(plain, 1, &[]),
    };
    UsablePort {
        state: if text.contains('!') { PortState::Down } else { PortState::Active },
        management: text.contains('#'),
        physical_function: parent.map(Name::new),
        ..port
    }
}

fn rails(local: &str, remote: &str) -> String {
    let ports = Pair { local, remote }.map(|text| text.split_whitespace().map(port).collect::<Vec<_>>());
    let device = |port: &Option<UsablePort>| port.as_ref().map_or("?".into(), |port| port.device.to_string());
    let name = |rail: &Rail| format!("{}-{}", device(&rail.ports.local), device(&rail.ports.remote));
    between(&ports.map(|ports| ports.iter().collect())).iter().map(name).collect::<Vec<_>>().join(" ")
}

#[test]
fn networks_count_for_more_than_names() {
    assert_eq!(rails("a=10.0.0.1 b=10.0.1.1", "b=10.0.0.2 c=10.0.1.2"), "a-b b-c");
    assert_eq!(rails("a=10.10.1.2 b=10.11.1.2", "x=10.11.2.2 y=10.10.2.2"), "a-y b-x");
    assert_eq!(rails("a@1 b@2", "x@2 y@1"), "a-y b-x");
    // The names have closed up after an adapter was lost.
    assert_eq!(rails("a=10.10.1.2 b=10.11.1.2 c=10.12.1.2", "a=10.10.2.2 b=10.12.2.2"), "a-a b-? c-b");
}

#[test]
fn where_networks_say_nothing_names_do_and_then_order() {
    assert_eq!(rails("a=10.0.0.1 b=10.0.0.2", "a=10.0.0.3 b=10.0.0.4"), "a-a b-b");
    assert_eq!(rails("a=10.0.0.1 b=10.0.0.2", "a=10.0.0.3"), "a-a b-?");
    assert_eq!(rails("a=10.0.1.1 b=10.0.2.1", "a=10.0.3.1 b=10.0.4.1"), "a-a b-b");
    assert_eq!(rails("a@1 b@1", "x10@1 x2@1"), "a-x2 b-x10");
    assert_eq!(rails("a@1 b=10.0.0.1", "a=10.9.0.2 b@2"), "a-b b-a");
}

#[test]
fn a_port_that_is_down_or_has_lost_its_address_stays_on_its_rail() {
    assert_eq!(rails("a=10.0.0.1 !b=10.0.1.1", "a=10.0.0.2 !b=10.0.1.2"), "a-a b-b");
    assert_eq!(rails("a=10.0.0.1 b=10.0.1.1", "a=10.0.0.2 b"), "a-a b-b");
    assert_eq!(rails("a@1 !b@1 c@1", "a@1 b@1 !c@1"), "a-a b-b c-c");
    assert_eq!(rails("a@1", "a@1 b@1"), "a-a ?-b");
}

#[test]
fn unused_ports_management_devices_and_virtual_functions_are_no_rails() {
    assert_eq!(rails("a=10.0.0.1 b !c !d@1 #m@5", "a=10.0.0.2 b !c !d@1 m@5"), "a-a");
    assert_eq!(rails("a=10.1.0.1 !b", "!a b=10.2.0.2"), "a-b");
    assert_eq!(rails("a@1 a>v@1 a>w@1", "a@1 a>v@1"), "a-a");
    // Each container has the address on another of its host's virtual functions.
    let containers = ["p p>u=10.0.0.1 p>v=10.0.0.2 p>w", "p p>u=10.0.0.3 p>v p>w=10.0.0.4"];
    assert_eq!(rails(containers[0], containers[1]), "u-u v-w");
}
