//! The steps of a `Job` in GPU memory: opening the GPUs, and finding the host at fault by trying each GPU
//! alone against host memory.

use super::{Findings, Job};
use crate::bench::Settings;
use crate::diagnose::gpu::Comparison;
use crate::diagnose::speed::JudgedMeasurement;
use crate::diagnose::{self, run};
use crate::model::gpu::Gpu;
use crate::model::{Fault, Finding, Host, Limit, Memory, MemoryKinds, Pair, Plan, Role};
use crate::path::Path;
use crate::peer::RunError;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

const HOSTS: [Host; 2] = [Host::Local, Host::Remote];

/// Repeats one bandwidth test, in the memory that the job has then.
pub type Repeat<'a> = &'a dyn Fn(&mut Job, &Plan) -> Result<JudgedMeasurement, Findings>;

impl Job {
    /// Opens each end's GPU, whose memory every later run then uses.
    pub fn open_gpus(&mut self) -> Result<(), Findings> {
        let choices = self.gpu_choices;
        if let Some(missing) = self.session.missing_gpu_capability().filter(|_| !choices.remote.is_none()) {
            let finding = diagnose::connect::outdated(&self.path.ends.remote.host, missing);
            return Err(vec![self.path.set_subject(finding)]);
        }
        let (mut gpus, mut failures) = ([None, None], Findings::new());
        for (gpu, host) in gpus.iter_mut().zip(HOSTS).filter(|(_, host)| !choices[*host].is_none()) {
            match self.session.open_gpu(&self.path, host, choices[host]) {
                Ok(opened) => *gpu = Some(opened),
                Err(RunError::Fault(_, fault)) if fault.is_unified_memory() => {
                    self.remarks.push(run::fault(&self.path, host, &fault));
                }
                Err(error) => failures.push(self.describe(&error)),
            }
        }
        // With both ends on one port, each would say the same.
        failures.dedup_by(|a, b| self.path.is_one_port() && a.summary == b.summary);
        let [local, remote] = gpus;
        self.swap_gpus(Pair { local, remote });
        self.remarks.extend(diagnose::gpu::remarks(&self.path));
        if failures.is_empty() { Ok(()) } else { Err(failures) }
    }

    /// Has later runs use the memory of `gpus`, and returns the GPUs that were in use.
    pub fn swap_gpus(&mut self, gpus: Pair<Option<Gpu>>) -> Pair<Option<Gpu>> {
        let ends = &mut self.path.ends;
        Pair {
            local: std::mem::replace(&mut ends.local.gpu, gpus.local),
            remote: std::mem::replace(&mut ends.remote.gpu, gpus.remote),
        }
    }

    /// The note that the hosts have GPUs, for a test that has used none. It goes by their sysfs alone.
    pub fn gpus_untested(&self) -> Option<Finding> {
        let snapshots = self.group.snapshots.get()?.as_ref()?;
        let has_gpus = snapshots.map(|host| host.gpus.iter().any(|gpu| !gpu.has_unified_memory()));
        diagnose::gpu::untested(&self.path, has_gpus)
    }

    /// Does `work` with only the GPU of `host` in use, or with none.
    pub fn with_gpu_of<T>(&mut self, host: Option<Host>, work: impl FnOnce(&mut Self) -> T) -> T {
        let keep = |end: Host| self.path.ends[end].gpu.clone().filter(|_| host == Some(end));
        let usual = self.swap_gpus(Pair { local: keep(Host::Local), remote: keep(Host::Remote) });
        let outcome = work(self);
        self.swap_gpus(usual);
        outcome
    }

    /// `memory`, with each end that has a GPU moved there.
    fn memory_on_gpus(&self, memory: MemoryKinds) -> MemoryKinds {
        let of = |host: Host, role| {
            self.path.ends[host].gpu.as_ref().map_or(memory.of(role), |gpu| Memory::Gpu(gpu.memory()))
        };
        MemoryKinds::new(of(Host::Local, Role::Client), of(Host::Remote, Role::Server))
    }

    /// Moves a run's buffers to the path's GPUs.
    pub fn on_gpus(&self, settings: &Settings) -> Settings {
        settings.clone().in_memory(self.memory_on_gpus(settings.features.memory))
    }

    /// Compares the GPU of `host` with the figures that were taken `on_host` memory. A slow figure counts
    /// only if it is slow again, beside a fresh one of host memory.
    pub fn compare_gpu(
        &mut self,
        host: Host,
        on_host: &[&JudgedMeasurement],
        repeat: Repeat<'_>,
    ) -> Result<(Vec<Comparison>, Option<Finding>), Findings> {
        let mut comparisons = Vec::new();
        for &on_host in on_host {
            let plan = &on_host.measurement.plan;
            let on_gpu = self.with_gpu_of(Some(host), |job| repeat(job, plan))?;
            let mut comparison = Comparison { on_gpu, on_host: on_host.clone() };
            if comparison.slowness().is_some() {
                let on_host = self.with_gpu_of(None, |job| repeat(job, plan))?;
                let on_gpu = self.with_gpu_of(Some(host), |job| repeat(job, plan))?;
                comparison = Comparison { on_gpu, on_host };
            }
            if comparison.on_gpu.measurement.partial {
                return Err(vec![diagnose::connect::interrupted()]);
            }
            comparisons.push(comparison);
        }
        let end = &self.path.ends[host];
        let finding = end.gpu.as_ref().and_then(|gpu| diagnose::gpu::slowness(end, host, gpu, &comparisons));
        Ok((comparisons, finding))
    }

    /// Why `plan` failed, if it passes in host memory and fails with one host's GPU alone, twice in turn. All
    /// of those runs take one flow, or a dead path that only some of them drew would be blamed on a GPU.
    pub(super) fn blame_gpus(&mut self, plan: &Plan, error: &RunError) -> Option<Findings> {
        let label = self.path.has_free_flow_label().then(crate::random::flow_label).or(self.path.flow_label);
        let fault_of = |error: &RunError| match error {
            RunError::Fault(
                _,
                fault @ (Fault::Completion { .. } | Fault::Stalled { .. } | Fault::WrongData { .. }),
            ) => Some(fault.clone()),
            _ => None,
        };
        fault_of(error).filter(|_| plan.features.memory.any_gpu())?;
        let mut try_with = |host| {
            self.with_gpu_of(host, |job| {
                let mut plan = Plan {
                    limit: Limit { count: Some(16), ..Limit::time(Duration::from_secs(1)) },
                    ..plan.clone()
                };
                plan.features.memory = job.memory_on_gpus(MemoryKinds::default());
                job.session.run(&Path { flow_label: label, ..job.path.clone() }, plan, &AtomicU64::new(0))
            })
        };
        let mut fault_with = |host| {
            try_with(None).ok()?;
            fault_of(&try_with(Some(host)).err()?)
        };
        let suspects = HOSTS.into_iter().zip([Role::Client, Role::Server]);
        let suspects = suspects.filter(|&(_, role)| plan.features.memory.of(role).is_gpu());
        let faults: Vec<_> = suspects
            .filter_map(|(host, _)| Some((host, fault_with(host).and_then(|_| fault_with(host))?)))
            .collect();
        let finding = |(host, fault): &(Host, Fault)| {
            let end = &self.path.ends[*host];
            Some(diagnose::gpu::failure(end, *host, end.gpu.as_ref()?, plan, fault))
        };
        Some(faults.iter().filter_map(finding).collect()).filter(|findings: &Findings| !findings.is_empty())
    }
}
