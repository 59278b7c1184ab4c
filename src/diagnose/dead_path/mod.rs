//! Explains why requests got no answer. A dozen faults give the same "retry exceeded" status, so the results
//! of probes that vary the size, flow, class and ports tell them apart.

use super::choice::{self, flags_for};
use super::kinds::*;
use super::traffic::Traffic;
use super::wording::{add_route, interface_mtu};
use crate::host::DeviceKind;
use crate::host::net::{is_link_local, same_subnet};
use crate::model::{Fault, Finding, Host, Pair, ProbeOutcome, ProbeResult, Severity, Side};
use crate::path::{HostView, Path};
use rdmakit_verbs::{GidType, LinkLayer, Mtu};

/// A probe, and the path that it took.
pub struct ProbedPath {
    pub path: Path,
    pub result: ProbeResult,
}

impl ProbedPath {
    pub fn passed(&self) -> bool {
        !self.result.any(|fate| fate.fault.is_some())
    }

    /// Whether the probe got no answer, as opposed to failing for a reason within one host.
    fn went_unanswered(&self) -> bool {
        !self.passed()
            && !self.result.any(|fate| fate.fault.as_ref().is_some_and(|fault| !fault.is_silence()))
    }

    /// The end whose queue pair could not be given its peer's address, with the error number and the fault.
    fn unconnected(&self) -> Option<(Host, i32, &Fault)> {
        self.result.each().into_iter().find_map(|(host, fate)| match &fate.fault {
            Some(fault @ Fault::Connect { errno, .. }) => Some((host, errno.unwrap_or(0), fault)),
            _ => None,
        })
    }

    fn direction(&self) -> String {
        let Pair { local, remote } = self.path.ends.map(|end| &end.host);
        match (self.result.local.arrived, self.result.remote.arrived) {
            (false, true) => format!("from {local} to {remote}"),
            (true, false) => format!("from {remote} to {local}"),
            _ => format!("in both directions between {local} and {remote}"),
        }
    }

    fn arrivals(&self) -> String {
        let fate = |(host, fate): (Host, &ProbeOutcome)| {
            let verb = if fate.arrived { "arrived" } else { "did not arrive" };
            format!("a probe from {} {verb}", self.path.ends[host].host)
        };
        self.result.each().map(fate).join("; ")
    }
}

/// What `job` gathers after a run has failed for want of an answer.
pub struct DeadPathEvidence<'a> {
    pub views: &'a Pair<HostView>,
    pub traffic: &'a Traffic<'a>,
    /// What each host's audit says about its port.
    pub audits: &'a [Finding],
    /// The fault that ended the run, and the host that had it.
    pub fault: (Host, &'a Fault),
    /// A probe of a few bytes on the path that failed.
    pub small: ProbedPath,
    /// Small probes under other flow labels. All other probes share one label, and so take the same links
    /// through bonds and switches.
    pub flows: Vec<ProbedPath>,
    /// If `flows` and `sizes` all passed: a second try of each flow on which a full packet failed.
    pub full_flows: Vec<ProbedPath>,
    /// Probes of one full packet of each MTU, smallest first.
    pub sizes: Vec<ProbedPath>,
    /// Small probes in other traffic classes and service levels.
    pub classes: Vec<ProbedPath>,
    /// Small probes between other ports and GIDs, best first, whatever the user has named.
    pub others: Vec<ProbedPath>,
}

impl DeadPathEvidence<'_> {
    fn path(&self) -> &Path {
        &self.small.path
    }

    /// The findings, root cause first. There is at least one.
    pub fn explain(&self) -> Vec<Finding> {
        let flows = || self.flows.iter().chain([&self.small]);
        let passing = flows().filter(|tried| tried.passed()).count();
        // A probe that was never sent says nothing about its flow.
        let dropped =
            flows().filter(|tried| tried.went_unanswered() && tried.unconnected().is_none()).count();
        let causes = match self.small.passed() {
            _ if passing > 0 && dropped > 0 => vec![self.some_flows(passing, dropped)],
            true => self
                .blackhole()
                .or_else(|| self.small_mtu_on_some_flows())
                .map_or_else(|| self.traffic.impairments(true), |finding| vec![finding]),
            // The same class and the same ports pass under other labels, so neither is to blame.
            false if passing > 0 => self.unconnected().into_iter().collect(),
            false => vec![
                self.wrong_class()
                    .or_else(|| self.withheld_address())
                    .or_else(|| self.missing_address())
                    .or_else(|| self.wrong_choice())
                    .or_else(|| self.unconnected())
                    .unwrap_or_else(|| self.blocked()),
            ],
        };
        let causes = if causes.is_empty() { vec![self.transient_fault()] } else { causes };
        let (host, fault) = self.fault;
        let observed = [format!("on {}: {fault}", self.path().ends[host].host)]
            .into_iter()
            .chain(super::run::vendor_code(fault));
        let mut causes = causes.into_iter().map(|cause| self.path().set_subject(cause));
        causes.next().map(|first| first.all_evidence(observed)).into_iter().chain(causes).collect()
    }

    fn some_flows(&self, passing: usize, dropped: usize) -> Finding {
        let summary = "some flows pass and others do not: one of several parallel links drops everything, \
                       or the path loses most packets";
        SOME_FLOWS_DROPPED
            .error(Side::Path, summary)
            .evidence(format!(
                "{passing} of {} probes pass, which differ only in their flow labels",
                passing + dropped
            ))
            .all_evidence([Host::Local, Host::Remote].into_iter().filter_map(|from| self.dropped_ports(from)))
            .fix("look for drops on the bond member or uplink that these ports hash to")
    }

    /// The UDP source ports of the probes from `from` that did not arrive.
    fn dropped_ports(&self, from: Host) -> Option<String> {
        let dropped = self
            .flows
            .iter()
            .chain([&self.small])
            .filter(|tried| tried.went_unanswered() && !tried.result[from].arrived);
        let labels: std::collections::BTreeSet<_> =
            dropped.filter_map(|tried| tried.path.label_of(from)).collect();
        let [sender, receiver] = [from, from.other()].map(|host| &self.path().ends[host].host);
        (!labels.is_empty()).then(|| {
            format!("from {sender} to {receiver}, {} failed", super::flows::findings::source_ports(labels))
        })
    }

    /// Packets above some size are dropped. Only a clean threshold counts, since scattered failures are loss.
    fn blackhole(&self) -> Option<Finding> {
        let passing = self.sizes.iter().take_while(|tried| tried.passed()).count();
        let (pass, fail) = self.sizes.split_at(passing);
        let first_bad = fail.first().filter(|_| fail.iter().all(ProbedPath::went_unanswered))?;
        let list = |tried: &[ProbedPath]| {
            tried.iter().map(|tried| tried.path.mtu.to_string()).collect::<Vec<_>>().join(", ")
        };
        let largest = pass.last().map(|tried| tried.path.mtu);
        let (wanted, over) = (self.path().mtu, largest.map_or(16, Mtu::bytes));
        let summary = format!(
            "the path uses MTU {wanted}, but packets with over {over} bytes of payload are dropped {}",
            first_bad.direction()
        );
        let raise = match self.path().ends.local.port.link_layer {
            LinkLayer::Infiniband => {
                format!("raise the MTU of the switch ports between the hosts to {wanted}")
            }
            _ => format!(
                "raise the MTU of the switch ports between the hosts to {} or more",
                interface_mtu(wanted)
            ),
        };
        let finding = PATH_MTU_BLACKHOLE.error(Side::Path, summary);
        Some(match largest {
            Some(mtu) => finding
                .evidence(format!("MTU {} pass; {} fail", list(pass), list(fail)))
                .fix(format!("{raise}; until then, use -m {mtu}")),
            None => finding.evidence(format!("16 bytes pass; MTU {} fail", list(fail))).fix(raise),
        })
    }

    fn small_mtu_on_some_flows(&self) -> Option<Finding> {
        let dropped: Vec<_> = self
            .full_flows
            .iter()
            .filter(|tried| tried.went_unanswered() && tried.unconnected().is_none())
            .collect();
        let (first, mtu) = (dropped.first()?, self.path().mtu);
        let summary = format!(
            "full packets of MTU {mtu} are dropped {} on some flows: one of several parallel links has a \
             smaller MTU, or damages long packets",
            first.direction()
        );
        let flows = self.flows.len() + 1;
        let finding = PATH_MTU_BLACKHOLE
            .error(Side::Path, summary)
            .evidence(format!(
                "16 bytes pass under all {flows} flow labels; full packets fail under {}",
                dropped.len()
            ))
            .fix(format!(
                "on every bond member and uplink of the path, look for an MTU below {} and for CRC errors; \
                 --flow-label {} takes the bad link",
                interface_mtu(mtu),
                first.path.flow_label?
            ));
        Some(finding)
    }

    fn wrong_class(&self) -> Option<Finding> {
        let (path, working) = (self.path(), &self.classes.iter().find(|tried| tried.passed())?.path);
        let name = |path: &Path, by_level: bool| match by_level {
            true => format!("service level {}", path.service_level),
            false => format!("traffic class {} (DSCP {})", path.traffic_class, path.dscp()),
        };
        let by_level = working.traffic_class == path.traffic_class;
        let (what, other) = (name(path, by_level), name(working, by_level));
        let summary =
            format!("packets in {what} are dropped {}, but pass in {other}", self.small.direction());
        // A job that moved to another class would seem to work, and then lose packets under load.
        let fix = match !by_level && working.is_lossless() && !path.is_lossless() {
            true => format!(
                "use --tclass {}, which both hosts keep lossless, or have the path carry {what}",
                working.traffic_class
            ),
            false => format!(
                "have every switch and filter on the path carry {what}; keep jobs in their class, since \
                 another may not be lossless"
            ),
        };
        Some(TRAFFIC_CLASS_MISMATCH.error(Side::Path, summary).evidence(self.small.arrivals()).fix(fix))
    }

    /// An open server offered soft only on the control connection's address, and this host's end is on
    /// another network. The server may well have an address there too.
    fn withheld_address(&self) -> Option<Finding> {
        let (path, server) = (self.path(), &self.views.remote);
        let elsewhere = self.views.local.control != Some(path.ends.local.gid.gid.ip());
        (server.inventory.addresses_withheld && server.pick.gid_index.is_none() && elsewhere).then(|| {
            choice::addresses_withheld(&server.inventory).evidence(format!("a probe fails on {path}"))
        })
    }

    /// A port has no IP address, so the test fell back on link-local GIDs, and those do not reach the peer.
    fn missing_address(&self) -> Option<Finding> {
        let any_arrived = self.small.result.any(|fate| fate.arrived);
        let lacking = self.path().ends.any(|end| end.port.lacks_address());
        // Two hosts may be joined by addresses in 169.254/16 on purpose.
        let lacking = lacking && self.path().ends.any(|end| end.gid.gid.ip().is_ipv6());
        (lacking && !any_arrived).then(|| self.no_routable_address().all_evidence(self.alternative()))
    }

    fn no_routable_address(&self) -> Finding {
        let consequence = "only link-local GIDs were left, and no packet passes between those";
        choice::no_routable_address(self.path(), Severity::Error, consequence)
    }

    /// Another path works, and the one that failed uses a device or GID that the user named.
    fn wrong_choice(&self) -> Option<Finding> {
        let (path, working) = (self.path(), &self.others.iter().find(|tried| tried.passed())?.path);
        let differs = |host: Host| {
            (&path.ends[host].port.device, path.ends[host].port.number)
                != (&working.ends[host].port.device, working.ends[host].port.number)
        };
        let picked =
            |host: Host| self.views[host].pick.device.is_some() || self.views[host].pick.port.is_some();
        let of = |holds: &dyn Fn(Host) -> bool| {
            Side::of(Pair { local: holds(Host::Local), remote: holds(Host::Remote) })
        };
        let evidence = [format!("a probe fails on {path}"), format!("a probe passes on {working}")];
        let finding = if let Some(side) = of(&|host| differs(host) && picked(host) && !self.share_a_network())
        {
            WRONG_DEVICE_CHOSEN
                .error(side, "the device that was named does not reach the peer, and another does")
        } else {
            let side = of(&|host| {
                (self.views[host].pick.gid_index.is_some() || self.views[host].selection.is_some())
                    && path.ends[host].gid != working.ends[host].gid
                    && working.has_ports_of(path)
            })?;
            let gid = &path.ends.local.gid;
            let why = match (gid.gid_type, path.ends.any(|end| is_link_local(end.gid.gid.ip()))) {
                (GidType::RoceV1, _) => "is RoCE v1, which crosses no router",
                (_, true) => "is link-local, which crosses no router",
                // Any other GID could have worked, so the reason why it did not connect comes first.
                _ if self.small.unconnected().is_some() || self.host_without_route().is_some() => {
                    return None;
                }
                _ => "is on a network where RoCE does not reach the peer",
            };
            GID_WRONG_KIND.error(side, format!("the GID that was asked for {why}"))
        };
        let fix = format!("leave the choice to the route, or use {}", flags_for(working));
        Some(finding.all_evidence(evidence).fix(fix))
    }

    /// Whether the hosts' own settings put the two ports on one network. If so, a user who names one is
    /// testing that rail, and a failure is the rail's even if other rails work.
    fn share_a_network(&self) -> bool {
        let Pair { local, remote } = &self.path().ends;
        let (from, to) = (local.gid.gid.ip(), remote.gid.gid.ip());
        match local.port.link_layer {
            _ if local.port.is_efa() => true,
            LinkLayer::Infiniband => local.port.sm_lid == remote.port.sm_lid,
            _ => {
                // A port with a table of its own is a routed rail, even if that table has lost its routes.
                let routes = &self.views.local.routes;
                routes.leaves_from(&local.gid, to)
                    || routes.own_table(&local.gid).is_some_and(|_| self.is_same_rail())
                    || !is_link_local(to)
                        && local.gid.prefix_len.is_some_and(|len| same_subnet(from, to, len))
            }
        }
    }

    fn is_same_rail(&self) -> bool {
        let Pair { local, remote } = &self.path().ends;
        local.port.device == remote.port.device
    }

    /// Whether `host` has a route to the peer. The soft device is not tied to its interface, so any route
    /// serves it. Where only an unbound socket's routes are known, those decide.
    fn has_route(&self, host: Host) -> bool {
        let (end, peer) = (&self.path().ends[host], self.path().ends[host.other()].gid.gid.ip());
        let routes = &self.views[host].routes;
        match routes.answer(&end.gid, peer) {
            Some(Some(_)) => true,
            Some(None) if end.port.kind != DeviceKind::Soft => false,
            _ => routes.unbound.contains_key(&peer) || is_link_local(peer),
        }
    }

    /// A host whose probe did not arrive, and whose kernel says that its GID has no route to the peer.
    fn host_without_route(&self) -> Option<Host> {
        let ends = &self.path().ends;
        let asked =
            |host: Host| self.views[host].routes.answer(&ends[host].gid, ends[host.other()].gid.gid.ip());
        [Host::Local, Host::Remote]
            .into_iter()
            .find(|&host| !self.small.result[host].arrived && asked(host).is_some() && !self.has_route(host))
    }

    fn unconnected(&self) -> Option<Finding> {
        let (host, errno, fault) = self.small.unconnected()?;
        let (end, peer) = (&self.path().ends[host], self.path().ends[host.other()].gid.gid.ip());
        let (name, interface) = (&end.host, end.interface());
        let finding = match errno {
            libc::ENETUNREACH => self.no_route(host),
            libc::ETIMEDOUT | libc::EHOSTUNREACH if !self.has_route(host) => self.no_route(host),
            libc::ETIMEDOUT | libc::EHOSTUNREACH if self.host_without_route().is_some() => {
                self.no_route(host.other())
            }
            libc::ETIMEDOUT | libc::EHOSTUNREACH => NEIGHBOUR_UNRESOLVED
                .error(
                    Side::Path,
                    format!(
                        "{name} gets no ARP or neighbour reply on {interface} for {peer} or its gateway: \
                         the ports are on different networks or VLANs, or the route leads elsewhere"
                    ),
                )
                .fix(format!(
                    "on {name}, see `ip route get {peer} from {} oif {interface}` and `ip neigh show dev \
                     {interface}`; then compare the two switch ports' VLANs",
                    end.gid.gid.ip()
                )),
            libc::ENODATA => super::run::fault(self.path(), host, &Fault::GidGone),
            _ => super::run::fault(self.path(), host, fault),
        };
        let of_probe = (self.fault.1 != fault).then(|| format!("on {name}: {fault}"));
        Some(finding.all_evidence(of_probe).all_evidence(self.alternative()))
    }

    fn no_route(&self, host: Host) -> Finding {
        let (end, peer) = (&self.path().ends[host], self.path().ends[host.other()].gid.gid.ip());
        let interface = end.interface();
        // No route helps where an address is link-local.
        if self.path().ends.any(|end| end.gid.is_link_local()) {
            let Some(side) = Side::of(self.views.map(|view| view.pick.gid_index.is_some())) else {
                return self.no_routable_address();
            };
            return GID_WRONG_KIND
                .error(side, "the GID that was asked for is link-local, and does not reach the peer")
                .fix("leave the GID index out");
        }
        let (name, source, routes) = (&end.host, end.gid.gid.ip(), &self.views[host].routes);
        let table = routes.own_table(&end.gid);
        let looked_up = match routes.answer(&end.gid, peer) {
            None => Some(format!(
                "{name} did not tell this GID's own routes; `ip route get {peer} from {source} oif \
                 {interface} fibmatch` there does"
            )),
            Some(_) => table.map(|table| format!("{name} routes from {source} by {table}")),
        };
        ROUTE_MISSING
            .error(host, format!("{name} has no route to {peer} that leaves by {interface}"))
            .all_evidence(looked_up)
            .fix(format!("on {name}: {}", add_route(peer, interface, table)))
    }

    fn alternative(&self) -> Option<String> {
        let working = &self.others.iter().find(|tried| tried.passed())?.path;
        Some(format!("a probe passes on {working} ({})", flags_for(working)))
    }

    /// Nothing gets through, although both ends are set up.
    fn blocked(&self) -> Finding {
        let (path, result) = (self.path(), &self.small.result);
        let ips = path.ends.map(|end| end.gid.gid.ip());
        let tcp_passes = ips.each().iter().all(|(host, ip)| self.views[*host].control == Some(**ip));
        // To connect, the kernel has resolved the peer's MAC address, which shows that the ports share a
        // link. The soft device connects without that.
        let neighbours = !path.ends.local.port.kind.eq(&DeviceKind::Soft)
            && path.ends.local.gid.prefix_len.is_some_and(|len| same_subnet(ips.local, ips.remote, len));
        let unrouted = |&host: &Host| !self.has_route(host) || is_link_local(ips[host.other()]);
        let finding = if result.local.arrived && result.remote.arrived {
            return self.transient_fault();
        } else if path.is_efa() {
            super::efa::silent(path)
        } else if path.ends.local.port.link_layer == LinkLayer::Infiniband {
            self.blocked_on_infiniband()
        } else if let Some(host) = self.host_without_route() {
            self.no_route(host)
        } else if tcp_passes || neighbours || result.any(|fate| fate.arrived) {
            self.filtered().all_evidence(tcp_passes.then(|| "TCP passes between the same addresses".into()))
        } else if let Some(host) = [Host::Local, Host::Remote].into_iter().find(unrouted) {
            self.no_route(host)
        } else {
            let Pair { local, remote } = ips;
            let summary = format!(
                "no RoCE packet passes between {local} and {remote}: their networks are not connected, or a \
                 filter drops RoCE"
            );
            RAILS_NOT_CONNECTED.error(Side::Path, summary).fix(format!(
                "next: if `ping -I {local} {remote}` works, allow UDP port 4791 on the path; if not, route \
                 between the networks"
            ))
        };
        let senders = [Host::Local, Host::Remote]
            .into_iter()
            .filter(|&host| self.traffic.packet_counts(host).is_some_and(|(sent, _)| sent > 0));
        finding
            .evidence(self.small.arrivals())
            .all_evidence(senders.filter_map(|host| self.traffic.describe_packet_counts(host)))
            .all_evidence(self.alternative())
    }

    fn blocked_on_infiniband(&self) -> Finding {
        let (ends, result) = (&self.path().ends, &self.small.result);
        let sender = if result.local.arrived { Host::Remote } else { Host::Local };
        let [from, to] = [sender, sender.other()].map(|host| ends[host].port.lid.0);
        if result.any(|fate| fate.arrived) {
            let summary = format!(
                "packets are dropped {}, and arrive the other way: the ports share a fabric, but that route \
                 is broken or a switch enforces another partition",
                self.small.direction()
            );
            let fix =
                format!("follow the route with `ibtracert {from} {to}`, and read the subnet manager's log");
            return DATA_PATH_FILTERED.error(Side::Path, summary).fix(fix);
        }
        let summary = "no packet passes between these InfiniBand ports: they are on separate fabrics, or \
                       the subnet manager has no route or enforces another partition";
        let managers =
            ends.each().map(|(_, end)| format!("{end} has its subnet manager at LID {}", end.port.sm_lid.0));
        RAILS_NOT_CONNECTED.error(Side::Path, summary).all_evidence(managers).fix(format!(
            "next: run `sminfo` on both hosts, whose GUIDs differ on separate fabrics, then `ibtracert \
             {from} {to}`"
        ))
    }

    /// RoCE is dropped although the ports can reach each other.
    fn filtered(&self) -> Finding {
        let (path, result) = (self.path(), &self.small.result);
        let summary = format!("RoCE packets are dropped {}", self.small.direction());
        if path.ends.local.gid.gid_type == GidType::RoceV1 {
            return DATA_PATH_FILTERED
                .error(Side::Path, summary)
                .fix("allow Ethertype 0x8915 on the switches, or use RoCE v2");
        }
        let senders = || [Host::Local, Host::Remote].into_iter().filter(|&from| !result[from].arrived);
        let ip = |host: Host| path.ends[host].gid.gid.ip();
        let flows: Vec<_> =
            senders().map(|from| format!("from {} to {}", ip(from), ip(from.other()))).collect();
        let receivers = senders().map(|from| &path.ends[from.other()]);
        let firewalls = receivers.filter(|to| to.port.kind != DeviceKind::Adapter).map(|to| to.host.as_str());
        let both_soft = !path.ends.any(|end| end.port.kind != DeviceKind::Soft);
        let port = if both_soft { "UDP (two soft devices use free ports)" } else { "UDP port 4791" };
        // An adapter's packets never meet its host's firewall.
        let places = match firewalls.collect::<Vec<_>>().join(" and ") {
            hosts if hosts.is_empty() => "in the switches' ACLs or the cloud's security group".to_owned(),
            hosts => format!("in the firewall of {hosts}, and in any filter on the way"),
        };
        let allow = format!("allow {port} {}, {places}", flows.join(" and "));
        // If another port of the receiver answers ARP, TCP still passes and RoCE does not.
        let answers_any_arp = |host: Host| {
            self.audits.iter().any(|finding| *finding.kind == SAME_SUBNET_ARP && finding.side == host.into())
        };
        let Some(to) = senders().map(Host::other).rfind(|&to| answers_any_arp(to)) else {
            return DATA_PATH_FILTERED.error(Side::Path, summary).fix(allow);
        };
        let [name, from] = [to, to.other()].map(|host| &path.ends[host].host);
        let (address, interface) = (ip(to), path.ends[to].interface());
        let summary =
            format!("{summary}: they reach another port of {name} that answered ARP, or a filter drops them");
        DATA_PATH_FILTERED.error(Side::Path, summary).fix(format!(
            "next: if `ip neigh show {address}` on {from} or its gateway is not the MAC address of \
             {interface} on {name}, mend same-subnet-arp; if it is, {allow}"
        ))
    }

    /// The run failed, but the probes find nothing that is broken for good.
    fn transient_fault(&self) -> Finding {
        let state = if self.small.passed() {
            "probes of every size pass now"
        } else if self.flows.iter().any(ProbedPath::passed) {
            "probes pass now"
        } else {
            "probes arrive and go unacknowledged"
        };
        let summary = format!(
            "requests failed, but {state}: the path loses packets under load, or a link or switch was \
             briefly out"
        );
        TRANSFER_FAILED.error(Side::Path, summary).fix(
            "next: run it again; loss under load fails each time and shows as drops on a switch port, and \
             an outage shows in the switches' logs",
        )
    }
}

#[cfg(test)]
mod tests;
