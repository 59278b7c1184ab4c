//! The client's side of the tests of flows: a round of probes, the headers as they arrive, and traces.

use super::client::{ANSWER_TIME, unexpected};
use super::message::{Reply, Request};
use super::pipe::Deadline;
use super::run::ours;
use super::{ClientSession, RunError};
use crate::bench::{self, Adapter, Address, ConnectionParams, FlowProbe, HeaderProbe, PortSelection};
use crate::model::flows::{ArrivedHeader, FlowLoad, FlowTry, MOST_HOPS, Route, TracePlan};
use crate::model::{ControlError, Host, Pair};
use crate::path::Path;

/// One end's part in a round of probes.
pub struct FlowsSent {
    /// One for each queue pair.
    pub tries: Vec<FlowTry>,
    pub ignores_labels: bool,
}

impl ClientSession {
    fn own_adapter(&mut self, path: &Path) -> Result<Adapter, RunError> {
        self.adapters.attach(&PortSelection::of(path, Host::Local)).map_err(ours)
    }

    /// Has each end send its load, on fresh queue pairs. The loads have equally many labels.
    pub fn probe_flows(&mut self, path: &Path, loads: Pair<FlowLoad>) -> Result<Pair<FlowsSent>, RunError> {
        let (params, flows) = (ConnectionParams::of(path), loads.local.labels.len());
        let mut probe = FlowProbe::new(self.own_adapter(path)?, loads.local).map_err(ours)?;
        let at = PortSelection::of(path, Host::Remote);
        let server =
            match self.ask(&Request::Flows { at, params, load: loads.remote, client: probe.address() })? {
                Reply::Ready { server, .. } => server,
                other => return Err(unexpected(other)),
            };
        if let Err(fault) = probe.connect(&server, &params) {
            self.ask(&Request::Finish { sent: None })?;
            return Err(ours(fault));
        }
        self.control().send(&Request::Start)?;
        let sent_here = probe.send();
        let (sent_there, ignores_labels, arrived_there) = match self.ask(&Request::Finish { sent: None })? {
            Reply::FlowsEnded { tries, ignores_labels, arrived } => (tries, ignores_labels, arrived),
            other => return Err(sent_here.err().map_or_else(|| unexpected(other), ours)),
        };
        if crate::interrupt::requested() {
            return Err(ControlError::Interrupted.into());
        } else if [sent_there.len(), arrived_there.len()] != [flows; 2] {
            return Err(ControlError::Protocol("an answer about other flows".into()).into());
        }
        let join = |tries: Vec<FlowTry>, arrived: Vec<u32>| {
            let join = |(tried, arrived): (FlowTry, u32)| FlowTry {
                // An acknowledgement proves arrival too, whatever the memory shows by then.
                arrived: arrived.max(tried.acknowledged).min(tried.sent),
                ..tried
            };
            tries.into_iter().zip(arrived).map(join).collect()
        };
        Ok(Pair {
            local: FlowsSent {
                tries: join(sent_here.map_err(ours)?, arrived_there),
                ignores_labels: probe.ignores_labels(),
            },
            remote: FlowsSent { tries: join(sent_there, probe.arrived().map_err(ours)?), ignores_labels },
        })
    }

    /// The headers with which the packets that each host sends in `traffic_class` arrive. The server takes
    /// part only once a probe has shown that the path leads to this client.
    pub fn probe_headers(
        &mut self,
        path: &Path,
        traffic_class: u8,
    ) -> Result<Pair<Vec<ArrivedHeader>>, RunError> {
        let params = ConnectionParams { traffic_class, ..ConnectionParams::of(path) };
        let mut probe = HeaderProbe::new(self.own_adapter(path)?);
        let at = PortSelection::of(path, Host::Remote);
        match self.ask(&Request::Headers { at, params, client: probe.address() })? {
            Reply::HeadersReady { server } if server.roce.gid == path.ends.remote.gid.gid => {
                probe.connect(server, &params)
            }
            other => return Err(unexpected(other)),
        }
        probe.send(traffic_class);
        match self.ask(&Request::Start)? {
            Reply::HeadersSeen { headers } => Ok(Pair { local: headers, remote: probe.collect() }),
            other => Err(unexpected(other)),
        }
    }

    /// Has both ends trace their flows at once. A route is missing where the server refuses, as it does until
    /// a probe has shown that the path leads to this client.
    pub fn trace(
        &mut self,
        path: &Path,
        plans: Pair<TracePlan>,
    ) -> Result<Pair<Vec<Option<Route>>>, RunError> {
        let (adapter, at) = (self.own_adapter(path)?, PortSelection::of(path, Host::Remote));
        let server =
            match self.ask(&Request::Trace { at, client: Address::of(&adapter), plan: plans.remote })? {
                Reply::Ready { server, .. } => Address { gid: path.ends.remote.gid.gid, ..server },
                other => return Err(unexpected(other)),
            };
        let local = bench::trace(&adapter, &server, &plans.local);
        let mut remote = match self.control().receive(Deadline::of(ANSWER_TIME))? {
            Reply::Traced { routes } => routes,
            other => return Err(unexpected(other)),
        };
        remote.iter_mut().flatten().for_each(|route| route.hops.truncate(MOST_HOPS.into()));
        Ok(Pair { local, remote })
    }
}
