//! Both sides of the request that looks for swapped cables among dead rails.

use super::client::{ANSWER_TIME, unexpected};
use super::control::ControlConnection;
use super::message::{Reply, Request};
use super::pipe::Deadline;
use super::{ClientSession, RunError, capabilities};
use crate::host::cabling::{CablingCheck, MOST_RAILS, RailEnd, Token};
use crate::host::inventory::Inventory;
use crate::host::routing::Source;
use crate::model::{ControlError, Fault, Host, Pair};

impl ClientSession {
    /// For each host and each of `rails`, the place of the rail whose interface its network leads to. It is
    /// empty for a server that cannot tell.
    pub fn check_cabling(&self, rails: &[Pair<Source>]) -> Result<Pair<Vec<Option<usize>>>, RunError> {
        if !self.server_has(capabilities::CABLING) {
            return Ok(Pair::default());
        }
        let ends = |host: Host| {
            let end = |rail: &Pair<Source>| RailEnd { own: rail[host].clone(), peer: rail[host.other()].ip };
            rails.iter().take(MOST_RAILS).map(end).collect()
        };
        let token = [crate::random::word(), crate::random::word()];
        let ours = CablingCheck::open(ends(Host::Local), token);
        let local = match self.ask(&Request::CheckCabling { ends: ends(Host::Remote), token })? {
            Reply::CablingReady { udp_ports } => ours.run(Some(&udp_ports)),
            other => return Err(unexpected(other)),
        };
        match self.control().receive(Deadline::of(ANSWER_TIME))? {
            Reply::Cabling { leads_to } => Ok(Pair { local, remote: leads_to }),
            other => Err(unexpected(other)),
        }
    }
}

/// The server's side. It listens only on its RDMA ports' addresses, and sends nothing beyond its own gateways
/// but the return of a datagram.
pub(super) fn answer(
    control: &ControlConnection,
    ends: Vec<RailEnd>,
    token: Token,
) -> Result<Result<Reply, Fault>, ControlError> {
    let sources = Inventory::system().sources(|_, _| true);
    if ends.len() > MOST_RAILS || ends.iter().any(|end| !sources.contains(&end.own)) {
        return Ok(Err(Fault::Refused { why: "those are not the server's RDMA addresses".into() }));
    }
    let check = CablingCheck::open(ends, token);
    control.send(&Reply::CablingReady { udp_ports: check.udp_ports() })?;
    Ok(Ok(Reply::Cabling { leads_to: check.run(None) }))
}
