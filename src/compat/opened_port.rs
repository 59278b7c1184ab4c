//! Chooses and opens the port of a perftest or `ibv_rc_pingpong` command, from the peer's IP address alone.

use super::failure::{Failure, FailureContext, Result};
use super::print_note;
use crate::bench::{Adapter, Adapters, Address, PortSelection};
use crate::diagnose;
use crate::host::DeviceKind;
use crate::host::inventory::{Inventory, SOFT};
use crate::model::{Host, Pair};
use crate::name::Name;
use crate::path::{self, HostView, Path, PortFilter};
use rdmakit_verbs::{CmConnection, Gid, Lid, LinkLayer, Mtu, Psn, QpNumber, ROCE_V2_PORT, SoftEndpoint};
use std::net::IpAddr;

/// Linux's default size of a socket's receive buffer.
const USUAL_SOCKET_BUFFER: u32 = 208 << 10;

/// The ports that the flags leave to choose from.
pub(super) struct PortCandidates {
    view: HostView,
    through_cm: bool,
    /// The P_Key index that the user named, in place of the chosen one.
    pub(super) pkey_index: Option<u16>,
}

impl PortCandidates {
    /// Lists the ports, and fails at once if none is usable. Unless a GID index was given, GIDs of the other
    /// address family are left out, since the peer chooses its own by family alone.
    pub(super) fn take(
        pick: &PortFilter,
        ipv6: bool,
        through_cm: bool,
        context: &mut FailureContext,
    ) -> Result<Self> {
        context.pick = pick.clone();
        let soft = pick.device.as_ref().is_some_and(|device| device.as_str() == SOFT);
        let mut inventory = if soft { Inventory::soft() } else { Inventory::system() };
        for port in &mut inventory.ports {
            let fits = |gid: Gid| gid.ip().is_ipv6() == ipv6;
            if pick.gid_index.is_none() && !through_cm && port.gids.iter().any(|slot| fits(slot.gid)) {
                port.gids.retain(|slot| fits(slot.gid));
            }
        }
        let view = HostView {
            inventory,
            pick: pick.clone(),
            control: None,
            routes: Default::default(),
            selection: None,
        };
        let candidates = Self { view, through_cm, pkey_index: None };
        candidates.best(candidates.view.clone()).map(|_| candidates)
    }

    /// Opens the port with the address `ours`, from which the route to the peer leaves, or else the best.
    pub(super) fn open(
        &self,
        ours: IpAddr,
        theirs: Option<IpAddr>,
        context: &mut FailureContext,
    ) -> Result<OpenedPort> {
        let path = self.best(HostView { control: Some(ours), ..self.view.clone() })?;
        let end = &path.ends.local;
        if self.view.pick.gid_index.is_none() && end.port.link_layer == LinkLayer::Ethernet {
            let why = if end.gid.gid.ip() == ours {
                "by the route to the peer"
            } else {
                "as the likeliest; the route to the peer leaves by no RDMA port"
            };
            print_note(&format!("chose {end} {why}"));
        }
        // Two ends on one host cannot both have RoCE's own UDP port.
        self.attach(path, theirs == Some(ours) || ours.is_loopback(), context)
    }

    /// Opens the port that librdmacm has chosen.
    pub(super) fn open_for(&self, route: &CmConnection, context: &mut FailureContext) -> Result<OpenedPort> {
        let pick =
            PortFilter { device: Some(Name::new(route.device())), port: Some(route.port()), gid_index: None };
        let path = self.best(HostView { pick, control: Some(route.gid().ip()), ..self.view.clone() })?;
        self.attach(path, false, context)
    }

    fn attach(&self, mut path: Path, any_udp_port: bool, context: &mut FailureContext) -> Result<OpenedPort> {
        let end = &mut path.ends.local;
        match (self.pkey_index, &end.port.pkeys[..]) {
            (None, _) | (Some(0), []) => {}
            (Some(_), []) => print_note(&format!("{} has no partitions, so --pkey_index is 0", end.port)),
            (Some(index), pkeys) if pkeys.iter().any(|(used, _)| *used == index) => end.pkey_index = index,
            (Some(index), pkeys) => {
                let used: Vec<_> =
                    pkeys.iter().map(|(index, pkey)| format!("{index} ({pkey:#06x})")).collect();
                let (port, used) = (&end.port, used.join(", "));
                return Err(Failure::Usage(format!(
                    "{port} has no P_Key at --pkey_index {index}, only at {used}"
                )));
            }
        }
        context.path = Some(path.clone());
        let at = PortSelection { peer_is_soft: any_udp_port, ..PortSelection::of(&path, Host::Local) };
        let adapter = Adapters::default().attach(&at)?;
        Ok(OpenedPort { adapter, path })
    }

    /// The best path, found by ranking this host's ports as if the peer had the same.
    fn best(&self, view: HostView) -> Result<Path> {
        let views = Pair { local: view.clone(), remote: view };
        let found =
            if self.through_cm { path::candidates_through_cm(&views) } else { path::candidates(&views) }
                .map_err(|why| Failure::NoPort(Box::new(diagnose::choice::no_path(&why, &views, None))))?;
        found.paths.into_iter().next().ok_or_else(|| Failure::Usage("no port can be used".into()))
    }
}

pub(super) struct OpenedPort {
    pub(super) adapter: Adapter,
    /// The path, with this end in both places.
    pub(super) path: Path,
}

impl OpenedPort {
    fn is_soft(&self) -> bool {
        self.path.ends.local.port.kind == DeviceKind::Soft
    }

    /// The LID to tell the peer. RoCE has none, so soft sends its UDP port, which the originals ignore.
    pub(super) fn advertised_lid(ours: &Address) -> Lid {
        ours.soft.map_or(ours.lid, |soft| Lid(soft.udp_port))
    }

    /// The peer's address, from what the originals' handshakes carry.
    pub(super) fn peer(
        &self,
        ours: &Address,
        (lid, gid): (Lid, Gid),
        qps: Vec<(QpNumber, Psn)>,
        reads: u8,
    ) -> Result<Address> {
        let soft = (self.is_soft() && lid.0 != 0).then(|| SoftEndpoint::new(lid.0, USUAL_SOCKET_BUFFER));
        if soft.is_none() && ours.soft.is_some_and(|ours| ours.udp_port != ROCE_V2_PORT) {
            return Err(Failure::Usage(
                "-d soft can talk to another kind of device only on another host".into(),
            ));
        }
        if self.path.global && gid.ip().is_ipv4() != ours.gid.ip().is_ipv4() {
            let (ours, theirs) = (ours.gid.ip(), gid.ip());
            return Err(Failure::Peer(format!(
                "our GID is {ours} and the peer's is {theirs}; both sides need an index of the same address \
                 family"
            )));
        }
        let lid = if self.path.ends.local.port.link_layer == LinkLayer::Ethernet { Lid(0) } else { lid };
        let (responder_resources, active_mtu) = (reads, Mtu::B4096);
        Ok(Address { lid, gid, soft, qps, responder_resources, active_mtu, ..ours.clone() })
    }
}
