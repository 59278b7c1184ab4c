//! The client's session with a server: the greeting, and the requests for ports, counters and probes.

use super::connect::Connection;
use super::control::ControlConnection;
use super::message::{self, MAX_PROBES, MAX_ROUTES, ProbeSpec, Reply, Request};
use super::pipe::Deadline;
use super::{Capabilities, LocalSources, PeerSpec, RunError, capabilities};
use crate::bench::{Adapters, ConnectionParams, PortSelection, Probe};
use crate::host::counters::Sample;
use crate::host::inventory::Inventory;
use crate::host::port_users::PortUser;
use crate::host::snapshot::Snapshot;
use crate::host::{DeviceKind, Disclosure, net, routing};
use crate::model::gpu::{Gpu, GpuChoice};
use crate::model::library::{JobEnvironment, Settings};
use crate::model::{ConnectError, ControlError, Fault, Host, Pair, Plan, ProbeOutcome, ProbeResult};
use crate::path::{HostView, Path, PortFilter, Routes};
use rdmakit_verbs::{GidType, LinkLayer};
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

/// How long a live server may take to answer. Setting up thousands of queue pairs is slow, and a dead server
/// is noticed much sooner, by its heartbeat.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(120);

/// With one path of eight dead, one in 300 probes on this many flows has none that works both ways.
const FLOWS_PER_PROBE: usize = 4;

pub struct ClientSession {
    pub(super) adapters: Adapters,
    connection: Connection,
    control_addresses: Pair<Option<IpAddr>>,
    /// The server sends nothing in bulk over a path until a probe has passed on it.
    pub needs_proof: bool,
    server_capabilities: Capabilities,
    /// While this is set, each run reports its progress to it.
    pub progress: Option<std::sync::mpsc::Sender<crate::model::timeline::ProgressEvent>>,
}

pub(super) fn unexpected(reply: Reply) -> RunError {
    match reply {
        Reply::Failed { fault } => RunError::Fault(Host::Remote, fault),
        _ => RunError::Control(ControlError::Protocol("an answer out of turn".into())),
    }
}

impl ClientSession {
    pub fn open(peer: &PeerSpec, sources: &LocalSources) -> Result<Self, ConnectError> {
        let connection = peer.connect(sources)?;
        let hello =
            Request::Hello { program: message::program(), capabilities: Capabilities::of_this_program() };
        let reply = connection
            .control
            .send(&hello)
            .and_then(|()| connection.control.receive(Deadline::of(ANSWER_TIME)));
        match reply.map_err(ConnectError::Control)? {
            Reply::Hello { client_address, server_address, needs_proof, capabilities, .. } => Ok(Self {
                adapters: Adapters::default(),
                control_addresses: Pair {
                    local: connection.local_address.or(client_address),
                    remote: server_address,
                },
                connection,
                needs_proof,
                server_capabilities: capabilities,
                progress: None,
            }),
            Reply::Failed { fault } => Err(ConnectError::Declined(fault)),
            _ => Err(ConnectError::Control(ControlError::Protocol("no greeting".into()))),
        }
    }

    pub(super) fn server_has(&self, capability: &str) -> bool {
        self.server_capabilities.has(capability)
    }

    /// Opens up to `count` more sessions on this connection, which end with this one. Returns them and the
    /// server's number of cores. They need no further login, and are one client to the server.
    pub fn open_more(&self, count: usize) -> Result<(Vec<Self>, usize), RunError> {
        if !self.server_has(capabilities::SESSIONS) {
            return Ok((Vec::new(), usize::MAX));
        }
        let wanted = count.min(message::MAX_MORE_SESSIONS.into()) as u8;
        let (count, cores) = match self.ask(&Request::OpenSessions { count: wanted })? {
            Reply::SessionsOpen { count, cores } => (count.min(wanted), cores),
            other => return Err(unexpected(other)),
        };
        let session = |control| Self {
            adapters: Adapters::default(),
            connection: Connection::plain(control, self.connection.local_address),
            control_addresses: self.control_addresses,
            needs_proof: self.needs_proof,
            server_capabilities: self.server_capabilities.clone(),
            progress: None,
        };
        Ok(((0..count).filter_map(|_| self.control().next_session()).map(session).collect(), cores))
    }

    pub fn probes_flows(&self) -> bool {
        self.server_capabilities.has(capabilities::FLOWS)
    }

    /// A capability that `plan` needs and the server lacks.
    pub fn missing_capability(&self, plan: &Plan) -> Option<String> {
        self.server_capabilities.first_missing(&Capabilities::for_plan(plan)).map(Into::into)
    }

    /// The capability for GPU memory, if the server lacks it.
    pub fn missing_gpu_capability(&self) -> Option<&'static str> {
        Some(capabilities::GPU_MEMORY).filter(|name| !self.server_capabilities.has(name))
    }

    /// Opens a GPU at one end of `path`.
    pub fn open_gpu(&mut self, path: &Path, host: Host, choice: GpuChoice) -> Result<Gpu, RunError> {
        let at = PortSelection::of(path, host);
        if host == Host::Local {
            return self.adapters.open_gpu(&at, choice).map_err(|fault| RunError::Fault(host, fault));
        }
        match self.ask(&Request::OpenGpu { at, choice })? {
            Reply::GpuOpen { gpu } => Ok(*gpu),
            other => Err(unexpected(other)),
        }
    }

    /// The capability by which the server reports its own progress, if it lacks that.
    pub fn missing_progress(&self) -> Option<&'static str> {
        Some(capabilities::PROGRESS).filter(|name| !self.server_capabilities.has(name))
    }

    pub(super) fn control(&self) -> &ControlConnection {
        &self.connection.control
    }

    pub(super) fn ask(&self, request: &Request) -> Result<Reply, ControlError> {
        self.control().send(request)?;
        self.control().receive(Deadline::of(ANSWER_TIME))
    }

    /// Learns the server's ports, and each host's routes to the other's.
    pub fn survey(&self, local: Inventory, picks: Pair<PortFilter>) -> Result<Pair<HostView>, RunError> {
        let soft_if_none = local.ports.iter().any(|port| port.kind == DeviceKind::Soft);
        let (remote, preset) =
            match self.ask(&Request::Survey { device: picks.remote.device.clone(), soft_if_none })? {
                Reply::Inventory { inventory, pick } => (inventory, pick),
                other => return Err(unexpected(other)),
            };
        let from = remote.sources(|_, _| true).into_iter().take(MAX_ROUTES).collect();
        let routes = match self.ask(&Request::Routes { to: routable(&local), from })? {
            Reply::Routes { routes, by_gid } => Routes { unbound: routes.into_iter().collect(), by_gid },
            other => return Err(unexpected(other)),
        };
        // The options that `serve` was started with apply only if the client names the same device, or none.
        let preset = Some(preset).filter(|preset| {
            picks.remote.device.is_none() || [&None, &picks.remote.device].contains(&&preset.device)
        });
        let preset = preset.unwrap_or_default();
        let pick = PortFilter {
            device: picks.remote.device.or(preset.device),
            port: picks.remote.port.or(preset.port),
            gid_index: picks.remote.gid_index.or(preset.gid_index),
        };
        let theirs = routable(&remote);
        let ours = Routes {
            unbound: theirs.iter().filter_map(|&to| Some((to, net::source_towards(to)?))).collect(),
            by_gid: routing::look_up(&local.sources(|_, _| true), &theirs),
        };
        Ok(Pair {
            local: HostView {
                inventory: local,
                pick: picks.local,
                control: self.control_addresses.local,
                routes: ours,
                selection: None,
            },
            remote: HostView {
                inventory: remote,
                pick,
                control: self.control_addresses.remote,
                routes,
                selection: None,
            },
        })
    }

    /// The server's own settings for `job`, or `None` if it is too old to tell them.
    pub fn library_settings(&self, job: &JobEnvironment) -> Result<Option<Settings>, RunError> {
        if !self.server_capabilities.has(capabilities::LIBRARY_SETTINGS) {
            return Ok(None);
        }
        match self.ask(&Request::LibrarySettings { job: job.clone() })? {
            Reply::LibrarySettings { settings } => Ok(Some(settings.bounded())),
            other => Err(unexpected(other)),
        }
    }

    pub fn snapshots(&self) -> Result<Pair<Snapshot>, RunError> {
        self.control().send(&Request::Snapshot)?;
        let local = Snapshot::take();
        match self.control().receive(Deadline::of(ANSWER_TIME))? {
            Reply::Snapshot { snapshot } => Ok(Pair { local, remote: *snapshot }),
            other => Err(unexpected(other)),
        }
    }

    /// Opens both ends of `path`, and brings its MTUs and priorities up to date.
    pub fn attach(&mut self, path: &mut Path) -> Result<(), RunError> {
        let local = self.adapters.attach(&PortSelection::of(path, Host::Local));
        let local = local.map_err(|fault| RunError::Fault(Host::Local, fault))?;
        (path.ends.local.port.active_mtu, path.priorities.local) = (local.active_mtu(), local.priorities());
        (path.ends.remote.port.active_mtu, path.priorities.remote) =
            match self.ask(&Request::Attach { at: PortSelection::of(path, Host::Remote) })? {
                Reply::Attached { active_mtu, priorities } => (active_mtu, priorities),
                other => return Err(unexpected(other)),
            };
        path.mtu = path.ends.local.port.active_mtu.min(path.ends.remote.port.active_mtu);
        Ok(())
    }

    pub fn counters(&mut self, path: &Path) -> Result<Pair<Sample>, RunError> {
        let local = self.adapters.attach(&PortSelection::of(path, Host::Local));
        let local =
            local.map_err(|fault| RunError::Fault(Host::Local, fault))?.counters(Disclosure::Everything);
        match self.ask(&Request::Counters { at: PortSelection::of(path, Host::Remote) })? {
            Reply::Counters { counters } => Ok(Pair { local, remote: counters }),
            other => Err(unexpected(other)),
        }
    }

    /// Who else holds queue pairs on `host`'s port. `None` if its kernel or its server does not tell.
    pub fn port_users(&self, path: &Path, host: Host) -> Option<Vec<PortUser>> {
        let at = PortSelection::of(path, host);
        if host == Host::Local {
            return Disclosure::Everything.port_users(&at.device, at.port);
        }
        match self.ask(&Request::PortUsers { at }).ok()? {
            Reply::PortUsers { users } => users,
            _ => None,
        }
    }

    /// Probes each path with a write of the given size each way, side by side. Any beyond the
    /// protocol's limit are left out.
    ///
    /// One dead flow must not pass for a dead path, so a path with no fixed flow label is probed on several
    /// flows, as far as there is room, and its best result counts.
    pub fn probe(&mut self, wanted: &[(&Path, u32)]) -> Result<Vec<ProbeResult>, RunError> {
        let wanted = &wanted[..wanted.len().min(MAX_PROBES)];
        let flows = |path: &Path| {
            let is_open = path.flow_label.is_none() && path.ends.local.gid.gid_type == GidType::RoceV2;
            if is_open { (MAX_PROBES / wanted.len()).min(FLOWS_PER_PROBE) } else { 1 }
        };
        let all: Vec<_> = wanted.iter().flat_map(|&probe| vec![probe; flows(probe.0)]).collect();
        let mut results = self.probe_once(&all)?.into_iter();
        let merit = |result: &ProbeResult| {
            let count = |holds: fn(&ProbeOutcome) -> bool| {
                u8::from(holds(&result.local)) + u8::from(holds(&result.remote))
            };
            std::cmp::Reverse((count(|outcome| outcome.fault.is_none()), count(|outcome| outcome.arrived)))
        };
        Ok(wanted
            .iter()
            .filter_map(|(path, _)| results.by_ref().take(flows(path)).min_by_key(merit))
            .collect())
    }

    fn probe_once(&mut self, wanted: &[(&Path, u32)]) -> Result<Vec<ProbeResult>, RunError> {
        let create = |&(path, size): &(&Path, u32)| {
            Probe::new(self.adapters.attach(&PortSelection::of(path, Host::Local))?, size)
        };
        let created: Vec<_> = wanted.iter().map(create).collect();
        let failed = |fault| ProbeOutcome { fault: Some(fault), arrived: false };
        // Only the probes that this host could create are sent. Their results are filled in below.
        let (mut results, mut all_params) = (Vec::new(), Vec::new());
        let (mut places, mut probes, mut specs) = (Vec::new(), Vec::new(), Vec::new());
        for (place, (probe, &(path, size))) in created.into_iter().zip(wanted).enumerate() {
            results.push(Pair {
                local: failed(probe.as_ref().err().cloned().unwrap_or(Fault::Abandoned)),
                remote: failed(Fault::Abandoned),
            });
            if let Ok(probe) = probe {
                specs.push(ProbeSpec {
                    at: PortSelection::of(path, Host::Remote),
                    params: ConnectionParams::of(path).for_server(path),
                    size,
                    client: probe.address(),
                });
                places.push(place);
                all_params.push(ConnectionParams::of(path));
                probes.push(Ok(probe));
            }
        }
        for (place, result) in places.into_iter().zip(self.exchange(&mut probes, all_params, specs)?) {
            results[place] = result;
        }
        Ok(results)
    }

    fn exchange(
        &self,
        probes: &mut [Result<Probe, Fault>],
        all_params: Vec<ConnectionParams>,
        specs: Vec<ProbeSpec>,
    ) -> Result<Vec<ProbeResult>, RunError> {
        let servers = match self.ask(&Request::Probe { probes: specs })? {
            Reply::ProbesReady { servers } => servers,
            other => return Err(unexpected(other)),
        };
        let ready = probes.iter_mut().zip(&servers).zip(all_params);
        Probe::connect_all(
            ready.filter_map(|((probe, server), params)| Some((probe, server.as_ref().ok()?, params))),
        );

        self.control().send(&Request::SendProbes)?;
        let ours = Probe::send_all(probes);
        let theirs = match self.control().receive(Deadline::of(ANSWER_TIME))? {
            Reply::ProbesSent { fates } => fates,
            other => return Err(unexpected(other)),
        };
        let seen_here: Vec<_> = probes.iter().map(|probe| probe.as_ref().ok()?.seen()).collect();
        let seen_there = match self.ask(&Request::EndProbes { seen: seen_here.clone() })? {
            Reply::ProbesEnded { seen } => seen,
            other => return Err(unexpected(other)),
        };
        let result = |(index, outcome): (usize, Result<(), Fault>)| Pair {
            local: ProbeOutcome {
                fault: outcome.err(),
                arrived: seen_there.get(index).is_some_and(Option::is_some),
            },
            remote: ProbeOutcome {
                fault: theirs.get(index).cloned().unwrap_or(Some(Fault::Abandoned)),
                arrived: seen_here[index].is_some(),
            },
        };
        Ok(ours.into_iter().enumerate().map(result).collect())
    }
}

/// The addresses of a host's GIDs that a route could lead to.
fn routable(inventory: &Inventory) -> Vec<IpAddr> {
    let slots = inventory
        .ports
        .iter()
        .filter(|port| port.link_layer == LinkLayer::Ethernet)
        .flat_map(|port| &port.gids);
    let addresses: BTreeSet<_> =
        slots.map(|slot| slot.gid.ip()).filter(|&ip| !net::is_link_local(ip)).collect();
    addresses.into_iter().take(MAX_ROUTES).collect()
}
