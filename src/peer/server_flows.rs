//! The server's side of the tests of flows: a round of probes, the headers as they arrive, and traces.

use super::message::{Reply, Request};
use super::server::{Answer, ServerSession, out_of_turn};
use crate::bench::{self, Address, ConnectionParams, FlowProbe, HeaderAddress, HeaderProbe, PortSelection};
use crate::model::Fault;
use crate::model::flows::{FlowLoad, TracePlan};
use rdmakit_verbs::GidType;

impl ServerSession<'_> {
    pub(super) fn probe_flows(
        &mut self,
        at: &PortSelection,
        params: &ConnectionParams,
        load: FlowLoad,
        client: &Address,
    ) -> Answer {
        let set_up = || {
            self.reserve(FlowProbe::memory(load.labels.len()), load.labels.len() as u32)?;
            let mut probe = FlowProbe::new(self.proven_adapter(at, client)?, load)?;
            probe.connect(client, params).map(|()| probe)
        };
        let mut probe = match set_up() {
            Ok(probe) => probe,
            Err(fault) => return Ok(Err(fault)),
        };
        self.control.send(&Reply::Ready { server: probe.address(), cm_port: None })?;
        let tries = match self.next()? {
            Request::Start => probe.send(),
            Request::Finish { .. } => return Ok(Err(Fault::Abandoned)),
            _ => return Err(out_of_turn()),
        };
        let Request::Finish { .. } = self.next()? else { return Err(out_of_turn()) };
        let ignores_labels = probe.ignores_labels();
        Ok(tries.and_then(|tries| Ok(Reply::FlowsEnded { tries, ignores_labels, arrived: probe.arrived()? })))
    }

    /// Whether plain UDP may be sent to the IP address of `client`. Even a client with the key must have
    /// shown that the address is its own: by connecting from it, or by returning a nonce that was sent
    /// there. Only on RoCE v2 is a nonce delivered by that address.
    fn may_send_udp(&self, at: &PortSelection, client: &Address) -> bool {
        let has_connected_from_it = self.ends.client == Some(client.gid.ip());
        at.gid_type == GidType::RoceV2 && (has_connected_from_it || self.has_reached(at, client))
    }

    pub(super) fn probe_headers(
        &mut self,
        at: &PortSelection,
        params: &ConnectionParams,
        client: HeaderAddress,
    ) -> Answer {
        let adapter = match self.may_send_udp(at, &client.roce) {
            true => self.adapters.attach(at),
            false => Err(Fault::Refused {
                why: "the server's nonce has not reached the client at that address".into(),
            }),
        };
        let mut probe = match adapter {
            Ok(adapter) => HeaderProbe::new(adapter),
            Err(fault) => return Ok(Err(fault)),
        };
        probe.connect(client, params);
        self.control.send(&Reply::HeadersReady { server: probe.address() })?;
        let Request::Start = self.next()? else { return Err(out_of_turn()) };
        probe.send(params.traffic_class);
        Ok(Ok(Reply::HeadersSeen { headers: probe.collect() }))
    }

    /// A client whose address is not proven can still trace its own direction, and gets no route of ours.
    pub(super) fn trace(&mut self, at: &PortSelection, client: &Address, plan: &TracePlan) -> Answer {
        let adapter = match self.adapters.attach(at) {
            Ok(adapter) => adapter,
            Err(fault) => return Ok(Err(fault)),
        };
        self.control.send(&Reply::Ready { server: Address::of(&adapter), cm_port: None })?;
        let routes = self.may_send_udp(at, client).then(|| bench::trace(&adapter, client, plan));
        Ok(Ok(Reply::Traced { routes: routes.unwrap_or_default() }))
    }
}
