//! Why requests got no answer. A dozen faults give the same "status 12"; probes tell them apart.

use super::choice::flags_for;
use super::kinds::*;
use super::traffic::Traffic;
use super::wording::interface_mtu;
use crate::host::DeviceKind;
use crate::host::net::{is_link_local, same_subnet};
use crate::model::{Fault, Finding, Host, Pair, ProbeResult, Side};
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

    /// It failed on the way, and not for want of something at either end.
    fn went_unanswered(&self) -> bool {
        !self.passed()
            && !self.result.any(|fate| fate.fault.as_ref().is_some_and(|fault| !fault.is_silence()))
    }

    /// The end that could not even be given its peer's address, and the error number.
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
        let fate = |(host, fate): (Host, &crate::model::ProbeOutcome)| {
            format!(
                "a probe from {} {}",
                self.path.ends[host].host,
                if fate.arrived { "arrived" } else { "did not arrive" }
            )
        };
        self.result.each().map(fate).join("; ")
    }
}

pub struct DeadPathEvidence<'a> {
    pub views: &'a Pair<HostView>,
    pub traffic: &'a Traffic<'a>,
    /// What each host's audit says about its port.
    pub audits: &'a [Finding],
    /// What ended the run.
    pub fault: (Host, &'a Fault),
    /// The failed path itself, with a few bytes.
    pub small: ProbedPath,
    /// The same under other flow labels. All other probes share one, and so take one way through bonds and
    /// switches.
    pub flows: Vec<ProbedPath>,
    /// If `flows` and `sizes` all passed: a second try of each flow on which a full packet failed.
    pub full_flows: Vec<ProbedPath>,
    /// The same with one full packet of each MTU, smallest first.
    pub sizes: Vec<ProbedPath>,
    /// The same in other traffic classes and service levels.
    pub classes: Vec<ProbedPath>,
    /// Other ports and GIDs, best first, whatever the user has picked.
    pub others: Vec<ProbedPath>,
}

impl DeadPathEvidence<'_> {
    fn path(&self) -> &Path {
        &self.small.path
    }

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
                .or_else(|| self.narrow_flows())
                .map_or_else(|| self.traffic.impairments(true), |finding| vec![finding]),
            // The same class and the same ports pass under other labels, so neither is to blame.
            false if passing > 0 => self.unconnected().into_iter().collect(),
            false => vec![
                self.wrong_class()
                    .or_else(|| self.wrong_choice())
                    .or_else(|| self.unconnected())
                    .unwrap_or_else(|| self.blocked()),
            ],
        };
        let causes = if causes.is_empty() { vec![self.passing_fault()] } else { causes };
        let (host, fault) = self.fault;
        let observed = [format!("on {}: {fault}", self.path().ends[host].host)]
            .into_iter()
            .chain(super::run::vendor_code(fault));
        let mut causes = causes.into_iter();
        causes.next().map(|first| first.all_evidence(observed)).into_iter().chain(causes).collect()
    }

    fn some_flows(&self, passing: usize, dropped: usize) -> Finding {
        SOME_FLOWS_DROPPED
            .error(
                Side::Path,
                "some flows pass and others do not: one of several parallel links drops everything, or the \
                 path loses most packets",
            )
            .evidence(format!(
                "{passing} of {} probes pass, which differ only in their flow labels",
                passing + dropped
            ))
            .fix(
                "to tell: run `rdmakit ping` with --flow-label 1, 2, 3...; if each label always gives the \
                 same result, look at the members of the bonds and at the uplinks",
            )
    }

    /// Only a clean threshold counts: scattered failures are loss.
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

    fn narrow_flows(&self) -> Option<Finding> {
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
        let (what, flag) = match working.traffic_class == path.traffic_class {
            true => {
                (format!("service level {}", path.service_level), format!("--sl {}", working.service_level))
            }
            false => (
                format!("traffic class {} (DSCP {})", path.traffic_class, path.traffic_class >> 2),
                format!("--tclass {}", working.traffic_class),
            ),
        };
        let finding = TRAFFIC_CLASS_MISMATCH.error(
            Side::Path,
            format!("packets in {what} are dropped {}, but pass with {flag}", self.small.direction()),
        );
        Some(
            finding
                .evidence(self.small.arrivals())
                .fix(format!("use {flag}, or have every switch and filter on the path carry {what}")),
        )
    }

    /// Another path works, and this one was the user's pick or the only kind that was left.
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
        let finding = if let Some(side) = of(&|host| differs(host) && picked(host) && !self.meant_to_meet()) {
            WRONG_DEVICE_CHOSEN
                .error(side, "the device that was named does not reach the peer, and another does")
        } else {
            let side = of(&|host| {
                self.views[host].pick.gid_index.is_some() && path.ends[host].gid != working.ends[host].gid
            })?;
            let gid = &path.ends.local.gid;
            let why = match (gid.gid_type, path.ends.any(|end| is_link_local(end.gid.gid.ip()))) {
                (GidType::RoceV1, _) => "is RoCE v1, which crosses no router",
                (_, true) => "is link-local, which crosses no router",
                _ => "is on a network where RoCE does not reach the peer",
            };
            GID_WRONG_KIND.error(side, format!("the GID that was asked for {why}"))
        };
        Some(
            finding
                .all_evidence(evidence)
                .fix(format!("leave the choice to the route, or use {}", flags_for(working))),
        )
    }

    /// Whether the hosts' own settings say that these ports belong together. Naming one then tests that
    /// rail, and its failure is the rail's, whatever the others do.
    fn meant_to_meet(&self) -> bool {
        let Pair { local, remote } = &self.path().ends;
        let (from, to) = (local.gid.gid.ip(), remote.gid.gid.ip());
        match local.port.link_layer {
            LinkLayer::Infiniband => local.port.sm_lid == remote.port.sm_lid,
            _ => {
                self.views.local.routes.get(&to) == Some(&from)
                    || !is_link_local(to)
                        && local.gid.prefix_len.is_some_and(|len| same_subnet(from, to, len))
            }
        }
    }

    fn unconnected(&self) -> Option<Finding> {
        let (host, errno, fault) = self.small.unconnected()?;
        let (end, peer) = (&self.path().ends[host], self.path().ends[host.other()].gid.gid.ip());
        let (name, interface) = (&end.host, end.gid.netdev.as_ref().unwrap_or(&end.port.device));
        let routed = self.views[host].routes.contains_key(&peer) || is_link_local(peer);
        let finding = match errno {
            libc::ENETUNREACH => self.no_route(host),
            libc::ETIMEDOUT | libc::EHOSTUNREACH if !routed => self.no_route(host),
            libc::ETIMEDOUT | libc::EHOSTUNREACH => NEIGHBOUR_UNRESOLVED
                .error(
                    Side::Path,
                    format!(
                        "{name} gets no ARP or neighbour reply on {interface} for {peer} or its gateway: \
                         the ports are on different networks or VLANs, or the route leads elsewhere"
                    ),
                )
                .fix(format!(
                    "on {name}, see `ip route get {peer} oif {interface}` and `ip neigh show dev \
                     {interface}`; then compare the two switch ports' VLANs"
                )),
            libc::ENODATA => super::run::fault(self.path(), host, &Fault::GidGone),
            _ => super::run::fault(self.path(), host, fault),
        };
        Some(
            finding
                .all_evidence((self.fault.1 != fault).then(|| format!("on {name}: {fault}")))
                .all_evidence(self.alternative()),
        )
    }

    fn no_route(&self, host: Host) -> Finding {
        let (end, peer) = (&self.path().ends[host], self.path().ends[host.other()].gid.gid.ip());
        let interface = end.gid.netdev.as_ref().unwrap_or(&end.port.device);
        ROUTE_MISSING
            .error(host, format!("{} has no route to {peer} that leaves by {interface}", end.host))
            .fix(format!("on {}: `ip route add {peer} via GATEWAY dev {interface}`", end.host))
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
        // Connecting has resolved the peer's MAC address, which shows a common wire. Soft leaves that to the
        // kernel.
        let neighbours = !path.ends.local.port.kind.eq(&DeviceKind::Soft)
            && path.ends.local.gid.prefix_len.is_some_and(|len| same_subnet(ips.local, ips.remote, len));
        let infiniband = path.ends.local.port.link_layer == LinkLayer::Infiniband;
        let finding = if result.local.arrived && result.remote.arrived {
            return self.passing_fault();
        } else if infiniband && result.any(|fate| fate.arrived) {
            let from = if result.local.arrived { Host::Remote } else { Host::Local };
            let [from, to] = [from, from.other()].map(|host| path.ends[host].port.lid.0);
            DATA_PATH_FILTERED
                .error(
                    Side::Path,
                    format!(
                        "packets are dropped {}, and arrive the other way: the ports share a fabric, but \
                         that route is broken or a switch enforces another partition",
                        self.small.direction()
                    ),
                )
                .fix(format!(
                    "follow the route with `ibtracert {from} {to}`, and read the subnet manager's log"
                ))
        } else if infiniband {
            RAILS_NOT_CONNECTED
                .error(
                    Side::Path,
                    "no packet passes between these InfiniBand ports: they are on separate fabrics, or the \
                     subnet manager has no route or enforces another partition",
                )
                .all_evidence(
                    path.ends
                        .each()
                        .map(|(_, end)| format!("{end} has its subnet manager at LID {}", end.port.sm_lid.0)),
                )
                .fix(format!(
                    "to tell: run `sminfo` on both hosts, whose GUIDs differ on separate fabrics, then \
                     `ibtracert {} {}`",
                    path.ends.local.port.lid.0, path.ends.remote.port.lid.0
                ))
        } else if tcp_passes || neighbours || result.any(|fate| fate.arrived) {
            self.filtered().all_evidence(tcp_passes.then(|| "TCP passes between the same addresses".into()))
        } else if let Some((host, _)) = ips
            .each()
            .into_iter()
            .find(|(host, _)| !self.views[*host].routes.contains_key(&ips[host.other()]))
        {
            self.no_route(host)
        } else {
            RAILS_NOT_CONNECTED
                .error(
                    Side::Path,
                    format!(
                        "no RoCE packet passes between {} and {}: their networks are not connected, or a \
                         filter drops RoCE",
                        ips.local, ips.remote
                    ),
                )
                .fix(format!(
                    "to tell: if `ping -I {} {}` works, allow UDP port 4791 on the path; if not, route \
                     between the networks",
                    ips.local, ips.remote
                ))
        };
        let tallies = [Host::Local, Host::Remote]
            .into_iter()
            .filter(|&host| self.traffic.packet_counts(host).is_some_and(|(sent, _)| sent > 0));
        finding
            .evidence(self.small.arrivals())
            .all_evidence(tallies.filter_map(|host| self.traffic.describe_packet_counts(host)))
            .all_evidence(self.alternative())
    }

    fn filtered(&self) -> Finding {
        let (path, result) = (self.path(), &self.small.result);
        let summary = format!("RoCE packets are dropped {}", self.small.direction());
        if path.ends.local.gid.gid_type == GidType::RoceV1 {
            return DATA_PATH_FILTERED
                .error(Side::Path, summary)
                .fix("allow Ethertype 0x8915 on the switches, or use RoCE v2");
        }
        let blocked = result
            .each()
            .into_iter()
            .filter(|(_, fate)| !fate.arrived)
            .map(|(from, _)| (&path.ends[from], &path.ends[from.other()]));
        let (flows, firewalls): (Vec<_>, Vec<_>) = blocked
            .map(|(from, to)| {
                (
                    format!("from {} to {}", from.gid.gid.ip(), to.gid.gid.ip()),
                    (to.port.kind != DeviceKind::Adapter).then(|| to.host.to_string()),
                )
            })
            .unzip();
        let both_soft = !path.ends.any(|end| end.port.kind != DeviceKind::Soft);
        let port = if both_soft { "UDP (two soft devices use free ports)" } else { "UDP port 4791" };
        // An adapter's packets never meet its host's firewall.
        let places = match firewalls.into_iter().flatten().collect::<Vec<_>>().join(" and ") {
            hosts if hosts.is_empty() => "in the switches' ACLs or the cloud's security group".to_owned(),
            hosts => format!("in the firewall of {hosts}, and in any filter on the way"),
        };
        let allow = format!("allow {port} {}, {places}", flows.join(" and "));
        // TCP does not mind which of a host's ports it arrives on.
        let answers_any_arp = |host: Host| {
            self.audits.iter().any(|finding| *finding.kind == SAME_SUBNET_ARP && finding.side == host.into())
        };
        match [Host::Local, Host::Remote]
            .into_iter()
            .find(|&to| !result[to.other()].arrived && answers_any_arp(to))
        {
            None => DATA_PATH_FILTERED.error(Side::Path, summary).fix(allow),
            Some(to) => {
                let (to, from) = (&path.ends[to], &path.ends[to.other()].host);
                let interface = to.gid.netdev.as_ref().unwrap_or(&to.port.device);
                DATA_PATH_FILTERED
                    .error(
                        Side::Path,
                        format!(
                            "{summary}: they reach another port of {} that answered ARP, or a filter drops \
                             them",
                            to.host
                        ),
                    )
                    .fix(format!(
                        "to tell: if `ip neigh show {}` on {from} or its gateway is not the MAC address of \
                         {interface} on {}, mend same-subnet-arp; if it is, {allow}",
                        to.gid.gid.ip(),
                        to.host
                    ))
            }
        }
    }

    /// The path works now, or nearly.
    fn passing_fault(&self) -> Finding {
        let state = if self.small.passed() {
            "probes of every size pass now"
        } else if self.flows.iter().any(ProbedPath::passed) {
            "probes pass now"
        } else {
            "probes arrive, but their acknowledgements do not"
        };
        TRANSFER_FAILED
            .error(
                Side::Path,
                format!(
                    "requests failed, but {state}: the path loses packets under load, or a link or switch \
                     was briefly out"
                ),
            )
            .fix(
                "to tell: run it again; loss under load fails each time and shows as drops on a switch \
                 port, and an outage shows in the switches' logs",
            )
    }
}

#[cfg(test)]
mod tests;
