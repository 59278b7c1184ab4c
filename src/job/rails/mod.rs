//! Tests two hosts' rails. Each rail is a [`Job`] with a session of its own, and they run side by side.

mod cross;
mod repeated;
mod scope;
mod swaps;

pub use repeated::RailProbes;

use super::path_choice::{self, Survey};
use super::{Findings, Job, JobSpec};
use crate::bench::Settings;
use crate::diagnose;
use crate::host::DeviceKind;
use crate::host::snapshot::Snapshot;
use crate::interrupt;
use crate::model::gpu::GpuChoice;
use crate::model::{Finding, Mode, Pair};
use crate::name::Name;
use crate::path::HostView;
use crate::path::rails::Rail;
use crate::peer::{ClientSession, PeerSpec};
use parking_lot::{Mutex, RwLock};
use std::sync::{Arc, OnceLock};

/// Which rails the user has asked for, beyond the one device of a `PortFilter`.
#[derive(Clone, Default)]
pub struct RailOptions {
    /// This host's devices or interfaces, if `-d` names several.
    pub devices: Vec<Name>,
    /// Every rail, even where one would be taken to be meant.
    pub all: bool,
}

/// What the jobs of one run of several rails have in common.
#[derive(Default)]
pub(super) struct Group {
    /// How many of the jobs run at once. It is 0 for a job that is in no group.
    at_once: usize,
    /// Whether there are too few cores for every job to spin on one.
    sleeps: bool,
    /// Held by a measurement, and exclusively by one of latency.
    turns: RwLock<()>,
    /// How the dead rails are wired, once one of them has asked.
    wiring: OnceLock<diagnose::swapped::Wiring>,
    pub(super) snapshots: OnceLock<Option<Pair<Snapshot>>>,
}

/// Two hosts that are connected and have listed their ports, before any path has been chosen.
pub struct Hosts<'a> {
    spec: &'a JobSpec,
    pub views: Pair<HostView>,
    /// All the rails that the hosts have, whichever of them are tested.
    pub rails: Vec<Rail>,
    /// The warning that soft stands in unasked.
    fallback: Option<Finding>,
    /// The first holds the control connection, which the others share.
    sessions: Vec<ClientSession>,
    /// The number of cores of the host that has fewer.
    cores: usize,
}

/// What is done on each rail: it gets the rail's job, or why there is none.
pub type RailTest<'a, T> = &'a (dyn Fn(&Rail, Result<&mut Job, Findings>) -> T + Sync);

impl<'a> Hosts<'a> {
    pub fn connect(spec: &'a JobSpec) -> Result<Self, Findings> {
        let Survey { session, views, fallback } = path_choice::connect(spec)?;
        let (rails, cores) = (scope::all_rails(spec, &views), crate::host::resources::cores());
        Ok(Self { spec, views, rails, fallback, sessions: vec![session], cores })
    }

    /// How many of `rails` can be measured at once. A software device takes what the CPUs give, so several at
    /// once would each show only a share. So would rails that all use one GPU.
    pub fn most_at_once(&mut self, rails: &[Rail]) -> usize {
        let mut ports = rails.iter().filter_map(Rail::ends);
        let share_gpu =
            self.spec.gpus.any(|choice| matches!(choice, GpuChoice::Ordinal(_) | GpuChoice::BusId(_)));
        if share_gpu || ports.any(|ends| ends.any(|port| port.kind != DeviceKind::Adapter)) {
            return 1;
        }
        let wanted = rails.iter().filter_map(Rail::ends).count();
        if let [first] = &self.sessions[..]
            && wanted > 1
        {
            // Without further sessions the rails take turns on the first, which reports any failure.
            let (more, cores) = first.open_more(wanted - 1).unwrap_or_default();
            let ends_per_host = if matches!(self.spec.peer, PeerSpec::Here) { 2 } else { 1 };
            self.cores = self.cores.min(cores) / ends_per_host;
            self.sessions.extend(more);
        }
        self.sessions.len().min(wanted).max(1)
    }

    /// Runs `test` on each of `rails`, up to `at_once` at a time, and returns the outcomes in their order.
    pub fn test_each<T: Send>(&mut self, rails: &[Rail], at_once: usize, test: RailTest<'_, T>) -> Vec<T> {
        let group = Arc::new(Group { at_once, sleeps: at_once > self.cores.max(1), ..Group::default() });
        let idle = Mutex::new(std::mem::take(&mut self.sessions));
        let (waiting, done) = (Mutex::new(rails.iter().enumerate()), Mutex::new(Vec::new()));
        let (spec, views, all) = (self.spec, &self.views, &self.rails);
        let work = || {
            let Some(mut session) = idle.lock().pop() else { return };
            let next = || waiting.lock().next();
            while let Some((place, rail)) = next() {
                let opened = match diagnose::rails::missing(rail, views) {
                    Some(missing) => Err(vec![missing]),
                    None if interrupt::requested() => Err(vec![diagnose::connect::interrupted()]),
                    None => {
                        let views = path_choice::without_devices(views);
                        path_choice::choose(spec, &mut session, views, Some(rail), true)
                    }
                };
                let outcome = match opened {
                    Ok(into_job) => {
                        let mut job = into_job(session);
                        job.group = Arc::clone(&group);
                        job.join_rails(rail, all);
                        job.require_addresses();
                        let outcome = test(rail, Ok(&mut job));
                        session = job.session;
                        outcome
                    }
                    Err(findings) => test(rail, Err(findings)),
                };
                done.lock().push((place, outcome));
            }
            idle.lock().push(session);
        };
        std::thread::scope(|scope| {
            for _ in 1..at_once {
                // If a thread cannot be had, the others take its rails.
                let _ = std::thread::Builder::new().name("rail".into()).spawn_scoped(scope, work);
            }
            work();
        });
        self.sessions = idle.into_inner();
        let mut done = done.into_inner();
        done.sort_by_key(|(place, _)| *place);
        done.into_iter().map(|(_, outcome)| outcome).collect()
    }
}

impl Job {
    /// Tells the job that its path is `rail`, one of `all`.
    fn join_rails(&mut self, rail: &Rail, all: &[Rail]) {
        (self.rail, self.rails) = (Some(rail.clone()), all.into());
        let crossed = self.crossed_names();
        self.remarks.extend(crossed);
    }

    /// Makes it an error that one end of a working rail has lost its address, if the hosts have several. A
    /// job spreads over them all, and cannot get by on link-local GIDs as the test does.
    pub fn require_addresses(&mut self) {
        let applies = self.rails.len() > 1 && self.probe_failure.is_none();
        if let Some(lost) = diagnose::rails::lost_address(&self.path).filter(|_| applies) {
            self.remarks.retain(|remark| remark.kind != lost.kind);
            self.remarks.insert(0, lost);
        }
    }

    /// The name of the job's rail, if other rails are tested in the same run.
    pub fn name_among_rails(&self) -> Option<String> {
        self.rail.as_ref().filter(|_| self.group.at_once > 0).map(Rail::name)
    }

    pub(super) fn runs_beside_others(&self) -> bool {
        self.group.at_once > 1
    }

    /// Runs `measure` once the other rails allow. Bandwidth is measured beside theirs, and latency with
    /// nothing else running, since their load would add to it.
    pub fn in_turn<T>(&mut self, settings: &Settings, measure: impl FnOnce(&mut Self, &Settings) -> T) -> T {
        let group = Arc::clone(&self.group);
        // A dead rail takes seconds to diagnose, for which the others need not wait.
        if self.probe_failure.is_some() {
            measure(self, settings)
        } else if settings.mode == Mode::Latency {
            let _alone = group.turns.write();
            measure(self, settings)
        } else {
            let _together = group.turns.read();
            measure(self, &Settings { events: settings.events || group.sleeps, ..settings.clone() })
        }
    }
}
