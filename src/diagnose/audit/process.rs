//! Audit rules for the process and its CPUs: locked memory, cgroup limits, NUMA node, governor and clock.

use super::{Audit, DevicePort, list};
use crate::diagnose::kinds::*;
use crate::diagnose::{clock, wording};
use crate::host::numa::parse_cpu_list;
use crate::host::snapshot::Memlock;
use crate::host::{Device, Quota};
use crate::model::{Finding, Severity};
use crate::units::bytes;
use std::collections::BTreeSet;

/// Distributions' defaults are this or less, and many RDMA programs register more at their start.
const LOW_MEMLOCK: u64 = 64 << 20;
const AMPLE_MEMLOCK: u64 = 1 << 30;
const RAISE_SLURM_MEMLOCK: &str = "a Slurm job inherits the limit of the shell that submitted it: use `srun \
                                   --propagate=NONE`, or `PropagateResourceLimitsExcept=MEMLOCK` in \
                                   slurm.conf; if it stays low, give slurmd `LimitMEMLOCK=infinity`";

pub(super) fn cgroup_quota(audit: &Audit, target: DevicePort) -> Option<Finding> {
    Some(exhausted(audit, target.device, target.device.exhausted.as_ref()?, Severity::Warning))
}

pub(super) fn exhausted(audit: &Audit, device: &Device, quota: &Quota, severity: Severity) -> Finding {
    let (name, resource) = (&device.name, &quota.resource);
    let summary = format!("this process's cgroup on {} has used all that it may of {name}", audit.host);
    REGISTRATION_RESOURCES
        .at(severity, audit.side, summary)
        .evidence(format!("rdma.max of {} allows {resource}={}", quota.cgroup, quota.limit))
        .fix(format!(
            "find what holds them with `rdma resource show`, or write `{name} {resource}=max` to that \
             cgroup's rdma.max"
        ))
}

pub(super) fn memlock(audit: &Audit) -> Option<Finding> {
    let Memlock::Bytes(limit @ ..AMPLE_MEMLOCK) = audit.snapshot.system.memlock? else { return None };
    // If the limit stops a test, the test reports that itself.
    let severity = if limit <= LOW_MEMLOCK && !audit.for_test { Severity::Warning } else { Severity::Note };
    let summary = format!(
        "this process may lock {} on {}, so registering more memory than that fails",
        bytes(limit),
        audit.host
    );
    let finding = MEMLOCK_LIMIT
        .at(severity, audit.side, summary)
        .evidence(format!(
            "{limit} bytes allowed (RLIMIT_MEMLOCK); services, jobs and containers each have a limit of \
             their own"
        ))
        .fix(if audit.snapshot.system.slurm_job { RAISE_SLURM_MEMLOCK } else { wording::RAISE_MEMLOCK });
    Some(finding)
}

/// With adapters on several nodes, a process that is near any of them is where it should be.
pub(super) fn numa(audit: &Audit) -> Option<Finding> {
    let allowed_list = audit.snapshot.system.allowed_cpus.as_ref()?;
    let allowed: BTreeSet<_> = parse_cpu_list(allowed_list).into_iter().collect();
    let far = |target: DevicePort<'_>| {
        let function = target.function()?;
        let near = parse_cpu_list(function.local_cpus.as_ref()?);
        function.numa_node.filter(|_| {
            !near.is_empty() && !allowed.is_empty() && !near.iter().any(|cpu| allowed.contains(cpu))
        })
    };
    let target = audit.adapters().next().filter(|_| audit.adapters().all(|target| far(target).is_some()))?;
    let node = far(target)?;
    let summary =
        format!("{target} on {} is on NUMA node {node}, where this process may not run", audit.host);
    let finding = NUMA_REMOTE
        .note(audit.side, summary)
        .evidence(format!("it may use CPUs {allowed_list}"))
        .fix(format!(
            "run under `numactl --cpunodebind={node} --membind={node}`, or give the job CPUs of that node"
        ));
    Some(finding.about(target.subject()))
}

pub(super) fn clock(audit: &Audit) -> Option<Finding> {
    audit.adapters().next()?;
    clock::unfit_source(audit.side, audit.host, audit.snapshot.system.clock_source.as_ref()?)
}

pub(super) fn governor(audit: &Audit) -> Option<Finding> {
    let saving: Vec<_> =
        audit.snapshot.system.governors.iter().filter(|(name, _)| name.as_str() != "performance").collect();
    (!saving.is_empty() && audit.adapters().any(|target| target.device.in_sysfs)).then(|| {
        let summary = format!(
            "CPUs of {} change their clock with the load, which can blur latency figures",
            audit.host
        );
        CPU_POWER_STATE
            .note(audit.side, summary)
            .evidence(list(saving.iter().map(|(name, count)| format!("{count} with the governor {name}"))))
            .fix(
                "for one measurement, `--governor performance` on that host; for good, `cpupower \
                 frequency-set -g performance`",
            )
    })
}
