//! What the audit of one host and the test of a path both have to say.

use super::kinds::*;
use crate::host::GidSlot;
use crate::host::net::is_link_local;
use crate::model::{Finding, Host, PcieLink};
use crate::name::Name;
use crate::path;
use crate::units::figure;
use rdmakit_verbs::{GidType, Mtu, PortState};
use std::fmt::Display;

pub const RAISE_MEMLOCK: &str = "`ulimit -l unlimited`, after `* - memlock unlimited` in \
                                 /etc/security/limits.conf and a new login; for a service \
                                 `LimitMEMLOCK=infinity`, for a container `--ulimit memlock=-1`";
pub const CHECK_CABLING: &str = "check the cable, the switch port, and that both ends agree on speed and FEC";
pub const WHEN_IDLE: &str = "run it again when no other program uses the port";
pub const V1_DRAWBACKS: &str = "crosses no router, has no ECN, and uses one member of a bond";

pub fn describe(slot: &GidSlot) -> String {
    let ip = slot.gid.ip();
    let scope = if is_link_local(ip) && slot.gid_type != GidType::Infiniband { ", link-local" } else { "" };
    let netdev = slot.netdev.as_ref().map(|netdev| format!(" on {netdev}")).unwrap_or_default();
    format!("GID {} is {ip}{netdev} ({}{scope})", slot.index, path::protocol(slot.gid_type))
}

pub fn no_subnet_manager(host: Host, name: &Name, port: impl Display, sm_lid: Option<u16>) -> Finding {
    let manager = sm_lid.map(|lid| format!(", and its subnet manager's LID is {lid}")).unwrap_or_default();
    NO_SUBNET_MANAGER
        .error(host, format!("{port} on {name} has a link, but no subnet manager has configured it"))
        .evidence(format!("the port's state is Init{manager}"))
        .fix("start one on this fabric: `systemctl start opensm` on a host, or enable the switch's")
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

/// `link_gbps` is the payload that the cable could carry.
pub fn pcie_limited(host: Host, name: &Name, port: impl Display, link: &PcieLink, link_gbps: f64) -> Finding {
    let (held, free) = (figure(link.payload_gbps()), figure(link_gbps));
    PCIE_LINK_LIMITED
        .warning(
            host,
            format!("PCIe holds {port} on {name} to {held} Gb/s, of the {free} that the link could carry"),
        )
        .evidence(format!("{} runs at {link}", link.function))
        .fix(format!(
            "compare LnkCap and LnkSta in `lspci -vvs {}`; reseat the card, move it to a wider slot, or \
             correct the slot's BIOS setting",
            link.function
        ))
}

/// An Ethernet MTU with room for RoCE's headers around `mtu`.
pub fn interface_mtu(mtu: Mtu) -> u32 {
    (mtu.bytes() + 104).max(1500)
}

pub fn raise_mtu(netdev: &Name, mtu: Mtu, peers: impl Display) -> String {
    format!(
        "`ip link set {netdev} mtu {}`, and the same on {peers} and on every switch between them",
        interface_mtu(mtu)
    )
}
