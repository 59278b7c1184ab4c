//! What the audit of one host and the test of a path both have to say.

use super::kinds::*;
use crate::host::GidSlot;
use crate::host::net::is_link_local;
use crate::host::routing::Table;
use crate::model::{Finding, Host};
use crate::name::Name;
use crate::path;
use rdmakit_verbs::{GidType, Mtu, PortState};
use std::fmt::Display;

pub const RAISE_MEMLOCK: &str = "`ulimit -l unlimited`, after `* - memlock unlimited` in \
                                 /etc/security/limits.conf and a new login; for a service \
                                 `LimitMEMLOCK=infinity`, for a container `--ulimit memlock=-1`, under \
                                 Slurm `srun --propagate=NONE` with that setting for slurmd";
pub const RESET_ADAPTER: &str = "read the driver's messages in `dmesg`; unless somebody unloaded the \
                                 driver, drain and power-cycle the host, which interrupts all work on it; \
                                 if it recurs, reseat the card and update its firmware";
pub const CHECK_CABLING: &str = "check the cable, the switch port, and that both ends agree on speed and FEC";
pub const WHEN_IDLE: &str = "run it again when no other program uses the port";
pub const V1_DRAWBACKS: &str = "crosses no router, has no ECN, and uses one member of a bond";

pub fn describe(slot: &GidSlot) -> String {
    let ip = slot.gid.ip();
    let scope = if is_link_local(ip) && slot.gid_type != GidType::Infiniband { ", link-local" } else { "" };
    let netdev = slot.netdev.as_ref().map(|netdev| format!(" on {netdev}")).unwrap_or_default();
    format!("GID {} is {ip}{netdev} ({}{scope})", slot.index, path::protocol(slot.gid_type))
}

/// The fix for a port that waits for a subnet manager. A second manager can take over a fabric and undo its
/// partitions, so starting one is never advised if `others_managed` says that other ports are active.
pub fn subnet_manager_fix(others_managed: bool) -> &'static str {
    match others_managed {
        true => {
            "other ports have a subnet manager: read its log (/var/log/opensm.log) for why it leaves this \
             one out, and check the switch port; if this port is on a fabric of its own, ask whether that \
             has a manager"
        }
        false => {
            "run `sminfo` on an active port of this fabric, if any host has one, and if a manager answers, \
             read its log; only if the fabric is yours and has none, `systemctl start opensm` on one host, \
             since a second manager can take over and undo the partitions"
        }
    }
}

pub fn no_subnet_manager(
    host: Host,
    name: &Name,
    port: impl Display,
    sm_lid: Option<u16>,
    others_managed: bool,
) -> Finding {
    let manager = sm_lid.map(|lid| format!(", and its subnet manager's LID is {lid}")).unwrap_or_default();
    NO_SUBNET_MANAGER
        .error(host, format!("{port} on {name} has a link, but no subnet manager has configured it"))
        .evidence(format!("the port's state is Init{manager}"))
        .fix(subnet_manager_fix(others_managed))
}

pub fn port_down(
    host: Host,
    name: &Name,
    port: impl Display,
    state: PortState,
    netdev: Option<&Name>,
) -> Finding {
    PORT_DOWN
        .error(host, format!("{port} on {name} is down"))
        .evidence(format!("the port's state is {state:?}"))
        .fix(match netdev {
            Some(netdev) => {
                format!("on {name}: `ip link set {netdev} up`; if it is up already, {CHECK_CABLING}")
            }
            None => CHECK_CABLING.into(),
        })
}

/// A mask of priorities with PFC, as in `PFC on priority 3`.
pub fn pfc(mask: u8) -> String {
    let on: Vec<_> = (0..8).filter(|priority| mask >> priority & 1 == 1).map(|n| n.to_string()).collect();
    match on.len() {
        0 => "no PFC".into(),
        1 => format!("PFC on priority {}", on[0]),
        _ => format!("PFC on priorities {}", on.join(", ")),
    }
}

/// An Ethernet MTU with room for RoCE's headers around `mtu`.
pub fn interface_mtu(mtu: Mtu) -> u32 {
    (mtu.bytes() + 104).max(1500)
}

/// The commands that give each of `interfaces`, in order, room for `mtu`.
pub fn set_mtu(interfaces: &[&Name], mtu: Mtu) -> String {
    let set = |netdev| format!("ip link set {netdev} mtu {}", interface_mtu(mtu));
    format!("`{}`", interfaces.iter().map(set).collect::<Vec<_>>().join("; "))
}

/// A VLAN's MTU cannot exceed its parent's, so `interfaces` starts with the lowest.
pub fn raise_mtu(interfaces: &[&Name], mtu: Mtu, peers: impl Display) -> String {
    format!(
        "first on every switch between the hosts, then here and on {peers}: {}, which interrupts traffic",
        set_mtu(interfaces, mtu)
    )
}

/// The command that adds a route, in `table` if the source address has one of its own.
pub fn add_route(to: impl Display, interface: &Name, table: Option<&Table>) -> String {
    let table = table.map(|table| format!(" {table}")).unwrap_or_default();
    format!("`ip route add {to} via GATEWAY dev {interface}{table}`")
}

pub const SPREAD_OVER_BOND: &str = "during `rdmakit bw -q 16 -D 60`, see which members carry traffic \
                                    (`ethtool -S MEMBER`). If one is idle, the switches' hash must include \
                                    UDP ports, and the bond's xmit_hash_policy should be layer3+4; if one \
                                    is slow, check its cable and switch port";
