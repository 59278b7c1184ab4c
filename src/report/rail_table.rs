//! A run's rails as rows of plain text, one for each rail, for the terminal and the HTML page to lay out.

use super::tables::json_name;
use crate::model::hostlist::fold;
use crate::model::rail_name;
use crate::model::run::{EndRecord, PathRecord, RailRun, ResultRecord};
use crate::units::figure;

/// More steps than a command has. A saved run could name any number.
const MOST_STEPS: usize = 8;
/// The column that holds the verdict.
pub(super) const VERDICT: usize = 1;

fn results(rail: &RailRun) -> &[ResultRecord] {
    rail.results.as_deref().unwrap_or_default()
}

fn cell(result: &ResultRecord) -> String {
    let share = result.gbps.zip(result.ceiling_gbps.flatten());
    let share = share.map(|(gbps, ceiling)| format!(" {:.0}%", (100.0 * gbps / ceiling).floor()));
    let text = match (result.gbps, result.p50_us) {
        (Some(gbps), _) => format!("{} Gb/s{}", figure(gbps), share.unwrap_or_default()),
        (_, Some(p50)) => format!("{} us", figure(p50)),
        _ => String::new(),
    };
    if result.partial == Some(true) { text + " (part)" } else { text }
}

/// Each end's GPU, by its number and its distance.
fn gpus(rail: &RailRun) -> String {
    let gpus = rail.path.iter().flat_map(|path| [&path.local, &path.remote]).map(|end| {
        let gpu = end.as_ref()?.gpu.as_ref()?;
        Some(format!("{} {}", json_name(gpu.ordinal), json_name(&gpu.distance)).trim_end().to_owned())
    });
    let gpus: Vec<_> = gpus.collect();
    let names = gpus.iter().map(|gpu| gpu.as_deref().unwrap_or("none"));
    if gpus.iter().any(Option::is_some) { names.collect::<Vec<_>>().join(", ") } else { String::new() }
}

/// How the path's GPUs have their memory registered, if it has any.
fn registrations(path: &PathRecord) -> Option<String> {
    let gpus = [&path.local, &path.remote].into_iter().filter_map(|end| end.as_ref()?.gpu.as_ref());
    let mut ways: Vec<_> = gpus.filter_map(|gpu| gpu.registration.as_deref()).collect();
    ways.dedup();
    (!ways.is_empty()).then(|| format!("GPU memory through {}", ways.join(" and ")))
}

fn port_name(end: &Option<EndRecord>) -> Option<String> {
    let end = end.as_ref()?;
    Some(rail_name(end.device.as_ref()?, end.port.unwrap_or(1)))
}

/// The heading of the column for one of a rail's results. Beside figures in GPU memory only the write in host
/// memory has one, and a run with one of the rail's two GPUs has none.
fn step_name(rail: &RailRun, result: &ResultRecord) -> Option<String> {
    let path = rail.path.as_ref();
    let [local, remote] =
        [path.and_then(|path| path.local.as_ref()), path.and_then(|path| path.remote.as_ref())]
            .map(|end| end.and_then(|end| end.gpu.as_ref()?.api.as_deref()).unwrap_or("host"));
    let op = json_name(&result.op);
    match result.gpu_memory() {
        Some(memory) => (memory == format!("{local}-{remote}")).then(|| format!("GPU {op}")),
        None => (op == "write" || [local, remote] == ["host"; 2]).then_some(op),
    }
}

/// The heading, and then a row for each rail. A column that is empty in every row is left out.
pub(super) fn rows(rails: &[RailRun]) -> Vec<Vec<String>> {
    let mut steps = Vec::new();
    for op in
        rails.iter().flat_map(|rail| results(rail).iter().filter_map(move |result| step_name(rail, result)))
    {
        steps.extend((steps.len() < MOST_STEPS && !steps.contains(&op)).then_some(op));
    }
    let row = |rail: &RailRun| {
        let peer = rail.path.as_ref().and_then(|path| port_name(&path.remote));
        let step = |op: &String| {
            results(rail).iter().find(|result| step_name(rail, result).as_ref() == Some(op)).map(cell)
        };
        let remarks = rail.finding.iter().cloned().chain(rail.alone.map(|_| "measured alone".into()));
        [json_name(&rail.name), json_name(rail.verdict).to_uppercase()]
            .into_iter()
            .chain([peer.filter(|peer| Some(peer) != rail.name.as_ref()).unwrap_or_default()])
            .chain([gpus(rail)])
            .chain(steps.iter().map(|op| step(op).unwrap_or_else(|| "-".into())))
            .chain([rail
                .flows_passed
                .zip(rail.flows_probed)
                .map(|(passed, all)| format!("{passed} of {all}"))
                .unwrap_or_default()])
            .chain([remarks.collect::<Vec<_>>().join(", ")])
            .collect::<Vec<_>>()
    };
    let heading = ["rail", "", "peer's port", "GPUs"].map(String::from).into_iter();
    let heading = heading.chain(steps.iter().map(json_name)).chain(["flows".into(), String::new()]).collect();
    let mut rows: Vec<Vec<_>> = [heading].into_iter().chain(rails.iter().map(row)).collect();
    for column in (VERDICT + 1..rows[0].len()).rev() {
        if rows[1..].iter().all(|row| row[column].is_empty()) {
            rows.iter_mut().for_each(|row| drop(row.remove(column)));
        }
    }
    rows
}

/// The settings of the rails' paths. Rails that differ in them get a line each, which starts with their
/// names.
pub(super) fn settings(rails: &[RailRun]) -> Vec<String> {
    let mut alike = std::collections::BTreeMap::<_, Vec<&str>>::new();
    for (rail, path) in rails.iter().filter_map(|rail| Some((rail, rail.path.as_ref()?))) {
        alike.entry(describe(path)).or_default().extend(rail.name.as_deref());
    }
    let differ = alike.len() > 1;
    let line =
        |(text, names): (String, Vec<&str>)| if differ { format!("{}: {text}", fold(names)) } else { text };
    alike.into_iter().map(line).collect()
}

fn describe(path: &PathRecord) -> String {
    let protocol = path.protocol.as_deref().map(|name| match name {
        "roce-v1" => "RoCE v1",
        "roce-v2" => "RoCE v2",
        "infiniband" => "InfiniBand",
        "iwarp" => "iWARP",
        other => other,
    });
    let facts = [
        protocol.map(String::from),
        path.data_gbps.flatten().map(|rate| format!("{} Gb/s", (rate * 10.0).round() / 10.0)),
        path.mtu.filter(|_| protocol != Some("iWARP")).map(|mtu| format!("MTU {mtu}")),
        (path.rdma_cm == Some(true)).then(|| "through librdmacm".into()),
        path.traffic_class.and_then(|class| super::tables::traffic_class(class, path.lossless == Some(true))),
        path.service_level.filter(|&level| level != 0).map(|level| format!("service level {level}")),
        registrations(path),
    ];
    let caveat = "; a software device, so the figures describe CPUs and not an adapter";
    facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
        + if path.software == Some(true) { caveat } else { "" }
}
