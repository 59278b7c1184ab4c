//! Works out which rails a command tests, from its options and from what HOST is.

use super::super::path_choice;
use super::{Findings, Hosts, Job, JobSpec};
use crate::diagnose;
use crate::host::DeviceKind;
use crate::host::inventory::UsablePort;
use crate::model::{Host, Pair};
use crate::path::rails::{self, Pairing, Rail};
use crate::path::{HostView, NoPath, PortFilter};
use crate::peer::PeerSpec;
use rdmakit_verbs::{LinkLayer, Transport};

/// A host's ports on which this test could make connections.
fn connectable<'a>(spec: &JobSpec, view: &'a HostView) -> Vec<&'a UsablePort> {
    let connects = |port: &&UsablePort| {
        (port.transport == Transport::Infiniband || spec.cm && port.transport == Transport::Iwarp)
            && port.link_layer != LinkLayer::Unknown
            && port.kind != DeviceKind::Soft
    };
    view.inventory.ports.iter().filter(connects).collect()
}

/// There are none if the hosts share no rail, since the choice of one path then tells best what is amiss.
pub(super) fn all_rails(spec: &JobSpec, views: &Pair<HostView>) -> Vec<Rail> {
    let found = rails::between(&views.map(|view| connectable(spec, view)));
    if found.iter().any(|rail| rail.ends().is_some()) { found } else { Vec::new() }
}

impl Hosts<'_> {
    /// The peer's port whose address the user gave as HOST. A host's name stands for the whole host, wherever
    /// it leads.
    fn port_given_as_host(&self) -> Option<&UsablePort> {
        let (PeerSpec::Serve { target, .. } | PeerSpec::Ssh { target, .. }) = &self.spec.peer else {
            return None;
        };
        let address: std::net::IpAddr = target.host.split('%').next()?.parse().ok()?;
        self.views.remote.inventory.ports.iter().find(|port| port.has_address(address.to_canonical()))
    }

    /// The rails of the device that `pick` names on `host`. A port that is on no rail gets one of its own.
    fn rails_of(&self, host: Host, pick: &PortFilter) -> Vec<Rail> {
        let mut named: Vec<_> =
            self.rails.iter().filter(|rail| rail.is_named_by(host, pick)).cloned().collect();
        if named.is_empty() && host == Host::Local {
            let ports = self.views.map(|view| connectable(self.spec, view));
            let on_no_rail = |port: &&UsablePort| {
                !self.rails.iter().any(|rail| rail.is_named_by(Host::Remote, &rails::pick(port, None)))
            };
            let theirs: Vec<_> = ports.remote.iter().copied().filter(on_no_rail).collect();
            let own = ports.local.iter().map(|&port| {
                Rail::new(
                    Pair { local: Some(port), remote: rails::counterpart(port, &theirs) },
                    Pairing::Name,
                )
            });
            named.extend(own.filter(|rail| rail.is_named_by(host, pick)).take(1));
        }
        named
    }

    /// The rails that `check` and `ping` test, or `None` where they test one path. With `even_one`, a device
    /// that is named alone counts as a list of one.
    pub fn several(&mut self, even_one: bool) -> Result<Option<Vec<Rail>>, Findings> {
        let (options, picks) = (&self.spec.rails, self.views.map(|view| view.pick.clone()));
        let mut chosen = Vec::<Rail>::new();
        for name in &options.devices {
            let pick = PortFilter { device: Some(name.clone()), ..picks.local.clone() };
            let pick = pick.on(&self.views.local.inventory.ports);
            let named = self.rails_of(Host::Local, &pick);
            if named.is_empty() {
                let mut views = self.views.clone();
                views.local.pick = pick;
                let why = crate::path::candidates(&views).err();
                let why = why.unwrap_or_else(|| NoPath::NoSuchDevice(Host::Local, name.clone()));
                return Err(vec![diagnose::choice::no_path(&why, &views, None)]);
            }
            for mut rail in named {
                rail.gid_indexes.local = pick.gid_index;
                chosen.extend((!chosen.iter().any(|known| known.is(&rail))).then_some(rail));
            }
        }
        if options.devices.is_empty() {
            let one_is_meant = picks.remote.device.is_some()
                || matches!(self.spec.peer, PeerSpec::Here)
                || self.port_given_as_host().is_some();
            if picks.local.device.is_some() {
                chosen = if picks.remote.device.is_none() {
                    self.rails_of(Host::Local, &picks.local)
                } else {
                    chosen
                };
            } else if options.all || !one_is_meant {
                chosen = self.rails.clone();
                // A library also takes ports that are on no rail, such as those without an address.
                let taken = self.views.local.selection.iter().flat_map(|selection| &selection.choices);
                for port in taken.map(|choice| &choice.offer).filter(|port| !port.is_management) {
                    let (device, port) = (Some(port.device.clone()), Some(port.number));
                    let own = self.rails_of(Host::Local, &PortFilter { device, port, gid_index: None });
                    chosen.extend(
                        own.into_iter().filter(|rail| !self.rails.iter().any(|known| known.is(rail))),
                    );
                }
                let has_number = |rail: &Rail, number| {
                    rail.ports.any(|port| port.as_ref().is_some_and(|port| port.number == number))
                };
                chosen.retain(|rail| picks.local.port.is_none_or(|number| has_number(rail, number)));
            }
            if chosen.len() < 2 && !(even_one && chosen.len() == 1 && self.rails.len() > 1) {
                return Ok(None);
            }
        }
        self.pair_by_probes(&mut chosen);
        Ok(Some(chosen))
    }

    /// The rail that a device named on one host or both stands for, or the only one that the hosts have. No
    /// port that is on no rail may stand in for that.
    fn named_rail(&self) -> Result<Option<Rail>, Findings> {
        let Pair { local, remote } = self.views.map(|view| &view.pick);
        let is_open = remote.device.is_none() && local.port.is_none();
        let means_host = self.spec.rails.all || !matches!(self.spec.peer, PeerSpec::Here);
        let mut named = match (&local.device, self.port_given_as_host()) {
            (Some(_), _) => self.rails_of(Host::Local, local),
            (None, Some(port)) if is_open => self.rails_of(Host::Remote, &rails::pick(port, None)),
            (None, None) if is_open && means_host && self.rails.len() == 1 => self.rails.clone(),
            (None, _) => self.rails_of(Host::Remote, remote),
        };
        named.retain(|rail| remote.device.is_none() || rail.is_named_by(Host::Remote, remote));
        let is_up = |rail: &&Rail| rail.ends().is_some_and(|ends| rails::in_use([ends.local]).len() == 1);
        let Some(rail) = named.iter().find(is_up).or(named.first()) else { return Ok(None) };
        let Some(missing) = diagnose::rails::missing(rail, &self.views) else {
            return Ok(Some(rail.clone()));
        };
        // Where the other end has been named too, or the named port is unfit, the choice of a path says more.
        let is_meant = match self.port_given_as_host() {
            Some(_) => local.device.is_none() && remote.device.is_none(),
            None => local.device.is_some() && rail.ports.local.as_ref().is_some_and(rails::is_configured),
        };
        let is_meant = is_meant && !self.rails.is_empty();
        if is_meant { Err(vec![missing]) } else { Ok(None) }
    }

    /// The job of a test of one path. Its remarks say how many rails that leaves out.
    pub fn one_path(mut self) -> Result<Job, Findings> {
        let mut named: Vec<_> = self.named_rail()?.into_iter().collect();
        self.pair_by_probes(&mut named);
        let rail = named.pop();
        // A failure on a rail is the rail's, and no wrong choice, unless HOST is on another one.
        let is_choice = |rail: &Rail| {
            let elsewhere = |port| !rail.is_named_by(Host::Remote, &rails::pick(port, None));
            self.port_given_as_host().is_some_and(elsewhere) || !self.rails.iter().any(|known| known.is(rail))
        };
        let views = match &rail {
            Some(rail) if !is_choice(rail) => path_choice::without_devices(&self.views),
            _ => self.views.clone(),
        };
        // With a HOST, one path is what `bw` or a rail's address asks for. Without, the test is of this host.
        let narrowed = !matches!(self.spec.peer, PeerSpec::Here)
            || self.views.any(|view| view.pick.device.is_some() || view.pick.port.is_some());
        let mut session = self.sessions.remove(0);
        let mut job = path_choice::choose(self.spec, &mut session, views, rail.as_ref(), false)?(session);
        let ends = job.path.ends.map(|end| rails::pick(&end.port, None));
        let is_on = |rail: &Rail, host| rail.is_named_by(host, &ends[host]);
        if let Some(rail) =
            self.rails.iter().find(|rail| is_on(rail, Host::Local) && is_on(rail, Host::Remote))
        {
            job.join_rails(rail, &self.rails);
        }
        let others: Vec<_> = self.rails.iter().filter(|rail| !is_on(rail, Host::Local)).collect();
        job.remarks.splice(..0, self.fallback);
        job.remarks.extend(diagnose::rails::untested(
            &others,
            &self.views,
            narrowed,
            &self.spec.host_arguments,
        ));
        Ok(job)
    }
}
