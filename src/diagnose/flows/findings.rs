//! The findings about a sweep of flows: what fails, in which direction, on which UDP source ports, and the
//! hop that those flows share.

use super::hops::{self, Hop};
use super::{Flow, FlowState, OneWay, Sweep, loss};
use crate::diagnose::kinds::*;
use crate::diagnose::wording::interface_mtu;
use crate::model::{Finding, Host, Severity, Side};
use crate::path::Path;
use crate::units::figure;
use rdmakit_verbs::{GidType, LinkLayer, udp_source_port};

/// The most ports that one line lists.
const MOST_LISTED: usize = 64;

/// The UDP source ports of `labels` in order, as a line of evidence for whoever runs the switches.
pub fn source_ports(labels: impl IntoIterator<Item = u32>) -> String {
    let mut ports: Vec<_> = labels.into_iter().map(udp_source_port).collect();
    ports.sort_unstable();
    let listed: Vec<_> = ports.iter().take(MOST_LISTED).map(u16::to_string).collect();
    let more =
        Some(ports.len() - listed.len()).filter(|&more| more > 0).map(|more| format!(" and {more} more"));
    let plural = if ports.len() == 1 { "" } else { "s" };
    format!("UDP source port{plural} {}{}", listed.join(", "), more.unwrap_or_default())
}

/// The command that traces the flows of exactly this path, however its ports, GIDs and class were chosen.
pub fn paths_command(path: &Path, host_arguments: &str) -> String {
    let level = (path.service_level != 0).then(|| format!(" --sl {}", path.service_level));
    let (ports, class) = (crate::diagnose::choice::flags_for(path), path.traffic_class);
    format!("rdmakit paths{host_arguments} {ports} --tclass {class}{}", level.unwrap_or_default())
}

/// The flows that one host sends, and what is needed to word a finding about them.
struct Sender<'a> {
    path: &'a Path,
    from: Host,
    way: &'a OneWay,
    suspects: Vec<Hop>,
    /// The command that traces the flows, unless this is it.
    paths_command: Option<&'a str>,
}

/// The findings about the flows that differ from the rest. A direction that is blocked has none.
pub fn of_some_flows(path: &Path, sweep: &Sweep, paths_command: Option<&str>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for state in [FlowState::Dead, FlowState::MtuLimited, FlowState::Lossy, FlowState::Slow] {
        for (from, way) in sweep.each().into_iter().filter(|(_, way)| !way.is_blocked()) {
            let sender = Sender { path, from, way, suspects: hops::suspects(way), paths_command };
            findings
                .extend(sender.in_state(state).filter(|_| state != FlowState::Lossy || !way.loses_evenly));
        }
    }
    findings
}

/// The findings about directions that lose packets on all flows alike.
pub fn of_even_loss(path: &Path, sweep: &Sweep, severity: Severity) -> Vec<Finding> {
    let finding = |(from, way): (Host, &OneWay)| {
        let sender = Sender { path, from, way, suspects: hops::suspects(way), paths_command: None };
        let carrying =
            || way.flows.iter().filter(|flow| matches!(flow.state, FlowState::Good | FlowState::Lossy));
        let summary = format!(
            "{}% of the packets {} are lost, and no flow stands out",
            figure(100.0 * loss(carrying())),
            sender.direction()
        );
        LOSSY_FABRIC
            .at(severity, Side::Path, summary)
            .evidence(counts(carrying()))
            .all_evidence(sender.ranking())
            .fix(
                "look for drops and CRC errors on what all flows share: the two ports, their cables and \
                 their leaf switches",
            )
    };
    sweep.each().into_iter().filter(|(_, way)| way.loses_evenly).map(finding).collect()
}

/// The note that the flows were not probed, or not all of them, and `why`.
pub fn not_probed(why: &str, fix: impl Into<String>) -> Finding {
    let summary = format!("a fault on only some of the switches' paths could go unseen: {why}");
    FLOWS_NOT_PROBED.note(Side::Path, summary).fix(fix)
}

/// The note for each adapter whose flows cannot be chosen.
pub fn labels_ignored(path: &Path, sweep: &Sweep) -> Vec<Finding> {
    let note = |(host, _): (Host, _)| {
        let end = &path.ends[host];
        let summary = format!(
            "{} on {} ignores flow labels and chooses its own UDP source ports, so a flow can be neither \
             named, repeated nor traced",
            end.port, end.host
        );
        let finding = FLOW_LABELS_IGNORED
            .note(host, summary)
            .evidence("each fresh queue pair still draws a path, so a dead one shows");
        path.set_subject(
            finding.fix("where flows fail, compare the drop counters of the parallel links on the switches"),
        )
    };
    sweep.each().into_iter().filter(|(_, way)| way.ignores_labels).map(note).collect()
}

/// Why `paths` cannot test `path`, if its packets have no UDP source port.
pub fn no_flows(path: &Path) -> Option<Finding> {
    let (summary, fix) = match path.ends.local.gid.gid_type {
        GidType::RoceV2 if !path.is_iwarp() => return None,
        GidType::Infiniband if path.ends.local.port.link_layer == LinkLayer::Infiniband => (
            "this link is InfiniBand, which routes by LID: flow labels choose no path, and its switches \
             answer no trace"
                .into(),
            format!(
                "`ibtracert {} {}` shows the route, and `ibqueryerrors` its errors",
                path.ends.local.port.lid.0, path.ends.remote.port.lid.0
            ),
        ),
        _ => (
            format!(
                "this path uses {}, whose packets have no UDP source port for a flow label to set",
                path.protocol()
            ),
            "`rdmakit check` tests it; `paths` needs RoCE v2".into(),
        ),
    };
    Some(UNSUPPORTED.error(Side::Both, summary).fix(fix))
}

/// For a path on which no flow carried its probes, and a run then passed.
pub fn passes_now() -> Finding {
    TRANSFER_FAILED
        .error(
            Side::Path,
            "no flow carried its probes, but a message passes now: the path loses most packets, or was \
             briefly out",
        )
        .fix("run it again, and see the switches' logs")
}

/// For each direction in which nothing arrives, a line that says how far its traces got.
pub fn furthest_hops(path: &Path, sweep: &Sweep) -> Vec<String> {
    let line = |(from, way): (Host, &OneWay)| {
        let routes = way
            .flows
            .iter()
            .filter(|flow| flow.state == FlowState::Dead)
            .filter_map(|flow| flow.route.as_ref());
        let hops = routes
            .flat_map(|route| (1..).zip(&route.hops))
            .filter_map(|(distance, hop)| Some((distance, (*hop)?)));
        let hops: std::collections::BTreeSet<(u8, _)> = hops.collect();
        let &(furthest, _) = hops.last()?;
        let last: Vec<_> =
            hops.iter().filter(|hop| hop.0 == furthest).take(8).map(|hop| hop.1.to_string()).collect();
        Some(format!(
            "traces from {} get as far as hop {furthest}: {}",
            path.ends[from].host,
            last.join(", ")
        ))
    };
    sweep.each().into_iter().filter_map(line).collect()
}

fn counts<'a>(flows: impl Iterator<Item = &'a Flow>) -> String {
    let (lost, sent) = flows.fold((0, 0), |sum, flow| (sum.0 + flow.lost(), sum.1 + flow.sent()));
    format!("{lost} of {sent} packets were lost")
}

fn describe(hop: &Hop) -> String {
    match (hop.address, hop.after) {
        (Some(address), _) => address.to_string(),
        (None, Some(after)) => format!("an unknown hop after {after}"),
        (None, None) => "an unknown first hop".into(),
    }
}

impl Sender<'_> {
    fn direction(&self) -> String {
        format!("from {} to {}", self.path.ends[self.from].host, self.path.ends[self.from.other()].host)
    }

    fn in_state(&self, state: FlowState) -> Option<Finding> {
        let flows: Vec<_> = self.way.flows.iter().filter(|flow| flow.state == state).collect();
        let (first, mtu) = (flows.first()?, self.path.mtu);
        if self.way.ignores_labels && state == FlowState::Dead {
            return Some(self.unnamed_flows());
        }
        let good = || self.way.flows.iter().filter(|flow| !flow.is_bad());
        let rounds = flows.iter().map(|flow| flow.lost()).min()?;
        let repeated = format!(
            "each failed {rounds} times, on fresh queue pairs, beside {} flows that work",
            good().count()
        );
        let (kind, what, proof, look) = match state {
            FlowState::Good => return None,
            FlowState::Dead => (
                &SOME_FLOWS_DROPPED,
                "never arrive".into(),
                repeated,
                "drops, a missing route or a filter".into(),
            ),
            FlowState::MtuLimited => (
                &PATH_MTU_BLACKHOLE,
                format!("carry small packets and drop full ones of MTU {mtu}"),
                repeated,
                format!("an MTU below {}", interface_mtu(mtu)),
            ),
            FlowState::Lossy => (
                &LOSSY_FABRIC,
                format!("lose {}% of their packets", figure(100.0 * loss(flows.iter().copied()))),
                format!(
                    "on these flows {}; on the others, {}",
                    counts(flows.iter().copied()),
                    counts(good())
                ),
                "drops and CRC errors".into(),
            ),
            FlowState::Slow => {
                let fastest = |flows: &mut dyn Iterator<Item = &Flow>| {
                    figure(flows.filter_map(|flow| flow.gbps).fold(0.0, f64::max))
                };
                (
                    &SOME_FLOWS_SLOW,
                    format!("reach at most {} Gb/s", fastest(&mut flows.iter().copied())),
                    format!("each was slow three times, and other flows reach {} Gb/s", fastest(&mut good())),
                    "a slower or busy link".into(),
                )
            }
        };
        let ip = |host: Host| self.path.ends[host].gid.gid.ip();
        let ports = source_ports(flows.iter().map(|flow| flow.label));
        let named = [
            format!("{ports}, from {} to {}", ip(self.from), ip(self.from.other())),
            format!("--flow-label {} puts any test on one of them", first.label),
        ];
        let suspects = self.suspects_of(state);
        let summary = format!(
            "{} of {} flows {} {what}{}",
            flows.len(),
            self.way.flows.len(),
            self.direction(),
            self.crossing(&suspects, flows.len())
        );
        let severity = if state == FlowState::Slow { Severity::Warning } else { Severity::Error };
        let finding = kind
            .at(severity, Side::Path, summary)
            .all_evidence(named.into_iter().filter(|_| !self.way.ignores_labels));
        Some(finding.evidence(proof).all_evidence(self.ranking()).fix(self.fix(&suspects, &look)))
    }

    /// The suspects that flows in `state` cross.
    fn suspects_of(&self, state: FlowState) -> Vec<&Hop> {
        self.suspects
            .iter()
            .filter(|hop| hop.failed.iter().any(|&place| self.way.flows[place].state == state))
            .collect()
    }

    /// The end of a summary, which names the suspects.
    fn crossing(&self, suspects: &[&Hop], bad: usize) -> String {
        let names: Vec<_> = suspects.iter().map(|hop| describe(hop)).collect();
        match suspects {
            [] => String::new(),
            [only] if only.failed.len() == bad && only.flows.len() == bad => {
                format!("; all of them, and no others, cross {}", names[0])
            }
            [only] if only.share() < 0.5 => {
                format!("; they share only {}, as do many flows that work", names[0])
            }
            [_] => format!("; the hop that they share is {}", names[0]),
            _ if suspects.iter().all(|hop| !hop.failed.is_disjoint(&suspects[0].failed)) => {
                format!("; it is a tie between {}, which the same flows cross", names.join(" and "))
            }
            _ => format!("; they cross {}", names.join(" or ")),
        }
    }

    fn ranking(&self) -> Vec<String> {
        let line = |hop: &Hop| {
            let tie = if hop.is_tied { " (a tie)" } else { "" };
            format!(
                "hop {}, {}: {} of its {} flows fail{tie}",
                hop.distance,
                describe(hop),
                hop.failed.len(),
                hop.flows.len()
            )
        };
        let mut routes = self.way.bad().filter_map(|flow| flow.route.as_ref()).peekable();
        let has_routes = routes.peek().is_some();
        let why_none = match routes.all(|route| route.hops.is_empty()) {
            true => {
                "no router was found between the hosts, and switches that only bridge do not show in a trace"
            }
            false => "the traces single out no hop",
        };
        let why_none = (has_routes && self.suspects.is_empty()).then(|| why_none.into());
        self.suspects.iter().take(16).map(line).chain(why_none).collect()
    }

    fn fix(&self, suspects: &[&Hop], look: &str) -> String {
        let places = suspects.iter().take(8).map(|hop| match (hop.address, hop.after) {
            (Some(address), _) => format!("the switch with the address {address} and its links"),
            (None, Some(after)) => {
                format!("the next hops that {after} gives these ports, and its links to them")
            }
            (None, None) => "the sender's gateways and its links to them".into(),
        });
        let place = places.reduce(|all, one| all + ", and on " + &one);
        let place = place.unwrap_or_else(|| "the bond member or uplink that these ports hash to".into());
        match self.paths_command {
            Some(command) if suspects.is_empty() => {
                format!("next: `{command}` traces these flows; then look for {look} on {place}")
            }
            Some(command) => format!("look for {look} on {place}; `{command}` shows every flow and hop"),
            None => format!("look for {look} on {place}"),
        }
    }

    fn unnamed_flows(&self) -> Finding {
        let tries = || self.way.flows.iter().flat_map(|flow| &flow.tries);
        let summary = format!(
            "{} of {} fresh queue pairs deliver nothing {}, and the rest work: one of several parallel \
             paths is dead",
            tries().filter(|tried| super::is_dead(tried)).count(),
            tries().count(),
            self.direction()
        );
        SOME_FLOWS_DROPPED
            .error(Side::Path, summary)
            .evidence("their UDP source ports are unknown, since the failures do not follow the flow label")
            .fix("look for drops, a missing route or a filter on each bond member and uplink of the path")
    }
}
