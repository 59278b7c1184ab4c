//! Turns a live path and a live measurement into the records that a [`Run`](crate::model::run::Run) keeps.

use super::tables::json_name;
use crate::diagnose::speed::JudgedMeasurement;
use crate::model::gpu::{Gpu, MemoryName};
use crate::model::run::{EndRecord, Fields, GpuRecord, MemoryRecord, PathRecord, ResultRecord};
use crate::model::{Memory, MemoryKinds, Role};
use crate::path::{End, Path};

pub(super) fn path(path: &Path) -> PathRecord {
    let end = |End { host, port, gid, gpu, .. }: &End| EndRecord {
        host: Some(host.clone()),
        device: Some(port.device.clone()),
        port: Some(port.number),
        gid_index: Some(gid.index),
        gid: Some(gid.gid),
        lid: Some(port.lid),
        netdev: Some(gid.netdev.clone()),
        gpu: gpu.as_ref().map(gpu_record),
        unknown: Fields::new(),
    };
    PathRecord {
        mtu: Some(path.mtu),
        protocol: Some(if path.is_iwarp() {
            "iwarp".into()
        } else if path.is_efa() {
            "efa".into()
        } else {
            json_name(path.ends.local.gid.gid_type)
        }),
        rdma_cm: Some(path.cm),
        data_gbps: Some(path.rate_gbps()),
        software: Some(path.is_software()),
        traffic_class: Some(path.traffic_class),
        lossless: path.is_lossless().then_some(true),
        service_level: Some(path.service_level),
        local: Some(end(&path.ends.local)),
        remote: Some(end(&path.ends.remote)),
        ..PathRecord::default()
    }
}

fn gpu_record(Gpu { id, registration, placement, .. }: &Gpu) -> GpuRecord {
    GpuRecord {
        api: Some(json_name(id.api)),
        ordinal: Some(id.ordinal),
        bus_id: id.bus_id.map(Into::into),
        model: id.model.clone(),
        registration: Some(json_name(registration)),
        distance: placement.distance.map(json_name),
        unknown: Fields::new(),
    }
}

pub(super) fn memory(kinds: MemoryKinds) -> MemoryRecord {
    let [local, remote] = [Role::Client, Role::Server].map(|role| match kinds.of(role) {
        Memory::Gpu(gpu) => Some(json_name(gpu.api)),
        _ => Some(json_name(MemoryName::Host)),
    });
    MemoryRecord { local, remote, unknown: Fields::new() }
}

/// `op` is the operation's name, or `ping`.
pub(super) fn result(op: impl ToString, judged: &JudgedMeasurement) -> ResultRecord {
    let (measurement, plan) = (&judged.measurement, &judged.measurement.plan);
    let figures = match measurement.latency {
        Some(latency) => ResultRecord {
            min_us: Some(latency.min_us),
            mean_us: Some(latency.mean_us),
            p50_us: Some(latency.p50_us),
            p99_us: Some(latency.p99_us),
            p999_us: Some(latency.p999_us),
            max_us: Some(latency.max_us),
            ..ResultRecord::default()
        },
        None => ResultRecord {
            gbps: Some(measurement.gbps()),
            mpps: Some(measurement.mpps()),
            ceiling_gbps: Some(judged.ceiling_gbps),
            depth: Some(plan.depth),
            outstanding_reads: measurement.outstanding_reads,
            post_list: Some(plan.post_list),
            signal_every: Some(plan.signal_every),
            ..ResultRecord::default()
        },
    };
    ResultRecord {
        op: Some(op.to_string()),
        size: Some(plan.size.into()),
        messages: Some(measurement.span.messages),
        seconds: Some(measurement.span.elapsed.as_secs_f64()),
        direction: Some(plan.direction),
        qps: Some(plan.qps),
        inline: Some(measurement.inline),
        events: Some(plan.events),
        verified: Some(plan.verify.is_some()),
        steady: Some(measurement.steady),
        partial: Some(measurement.partial),
        lost: plan.features.service.can_lose().then_some(measurement.lost),
        memory: Some(memory(plan.features.memory)),
        ..figures
    }
}
