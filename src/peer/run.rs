//! The client's side of one measurement: set up both ends, run the plan, and collect both ends' results.

use super::ClientSession;
use super::client::{ANSWER_TIME, unexpected};
use super::control::ControlConnection;
use super::message::{Reply, Request};
use super::pipe::Deadline;
use super::progress::ProgressSampler;
use crate::bench::cm::{self, CmEnds};
use crate::bench::{ConnectionParams, Flow, PortSelection, RunControl, Runner, new_runner};
use crate::interrupt;
use crate::model::timeline::{ProgressEvent, ProgressSample};
use crate::model::{
    ControlError, Direction, Fault, Features, Host, InitiatorStats, Measurement, Op, Pair, Plan, Role,
    Service,
};
use crate::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::Sender;
use std::time::{Duration, SystemTime};

#[derive(Clone, Debug)]
pub enum RunError {
    /// The control connection failed.
    Control(ControlError),
    Fault(Host, Fault),
}

impl From<ControlError> for RunError {
    fn from(error: ControlError) -> Self {
        Self::Control(error)
    }
}

impl RunError {
    /// Of the two ends' faults, the one that is closer to the cause.
    pub fn closest(faults: Pair<Option<Fault>>) -> Option<Self> {
        let present = faults.each().into_iter().filter_map(|(host, fault)| Some((host, fault.clone()?)));
        present.min_by_key(|(_, fault)| fault.distance()).map(|(host, fault)| Self::Fault(host, fault))
    }
}

pub(super) fn ours(fault: Fault) -> RunError {
    RunError::Fault(Host::Local, fault)
}

impl ClientSession {
    /// Runs `plan` on fresh queue pairs. `progress` follows the number of messages that this end has seen
    /// complete.
    pub fn run(&mut self, path: &Path, plan: Plan, progress: &AtomicU64) -> Result<Measurement, RunError> {
        if plan.features.service == Service::Ud && plan.size > path.mtu.bytes() {
            return Err(ours(Fault::Unsupported {
                what: format!("UD carries at most the path's MTU of {}", path.mtu),
            }));
        }
        if let Some(why) = plan.beyond_iwarp().filter(|_| path.is_iwarp()) {
            return Err(ours(Fault::Unsupported { what: why.into() }));
        }
        let adapter = self.adapters.attach(&PortSelection::of(path, Host::Local)).map_err(ours)?;
        let mut params = ConnectionParams::of(path);
        // Under label 0 an adapter deals its queue pairs out to a bond's members, and gives each its own UDP
        // port. Any other label goes through the bond's hash, which by default puts them all on one member.
        if plan.qps > 1 && plan.op != Op::Channel {
            params.flow_label.get_or_insert(0);
        }
        let mut runner = new_runner(adapter.clone(), &plan, &params, None).map_err(ours)?;
        // The channel counts both directions at the client.
        let follows_server =
            plan.initiates(Role::Server) && (plan.op, plan.direction) != (Op::Channel, Direction::Both);
        let events = self.progress.clone().filter(|_| !follows_server || self.missing_progress().is_none());
        let setup = Request::Setup {
            progress: follows_server && events.is_some(),
            at: PortSelection::of(path, Host::Remote),
            params: params.for_server(path),
            plan: Plan {
                features: Features { memory: plan.features.memory.for_server(), ..plan.features },
                ..plan.clone()
            },
            client: runner.address(),
            cm: CmEnds::of(path),
        };
        let (server, cm_port) = match self.ask(&setup)? {
            Reply::Ready { server, cm_port } => (server, cm_port),
            other => return Err(unexpected(other)),
        };
        let mut control_state = ClientRunControl {
            control: self.control(),
            progress,
            events,
            follows_server,
            sampler: ProgressSampler::start(),
            initiating: true,
            stop_sent: false,
            partial: false,
            theirs: None,
            lost: 0,
            end: None,
        };
        // librdmacm's connections must stay open until the server has finished too.
        let routes = runner.connect(&server, &params).and_then(|()| match CmEnds::of(path) {
            Some(ends) => cm::dial(runner.unconnected(), &adapter, &ends, cm_port.unwrap_or(0)),
            None => Ok(Vec::new()),
        });
        let outcome =
            routes.as_ref().map_err(Clone::clone).and_then(|_| control_state.lead(&mut *runner, &plan));
        if outcome.is_err() {
            control_state.tell(ProgressEvent::Failed { after: control_state.sampler.elapsed() });
        }
        let ClientRunControl { theirs, partial, end, lost, .. } = control_state;
        let sent = outcome.as_ref().ok().map(|stats| stats.as_ref().map_or(0, |stats| stats.whole.messages));
        let finished = match end {
            Some(RunError::Control(error)) => Err(error),
            _ => self.finish(sent),
        };
        let local = outcome.clone().err().map(|fault| adapter.fault().unwrap_or(fault));
        let (remote, other_clients) = match (finished, &local) {
            // The control connection may have run over the very port that failed.
            (Err(_), Some(fault)) if fault.distance() == 0 => (None, 0),
            (finished, _) => finished?,
        };
        if routes.is_err() && interrupt::requested() {
            return Err(ControlError::Interrupted.into());
        }
        let lost_there = remote.as_ref().and_then(Fault::partial_loss);
        let (remote, lost) =
            (remote.filter(|_| lost_there.is_none()), lost.saturating_add(lost_there.unwrap_or(0)));
        if let Some(error) = RunError::closest(Pair { local, remote }) {
            return Err(error);
        }
        let mut all_stats = outcome.ok().flatten().into_iter().chain(theirs);
        let first =
            all_stats.next().ok_or_else(|| ControlError::Protocol("the server reported no result".into()))?;
        Ok(Measurement {
            partial,
            other_clients,
            ..Measurement::new(plan, first, all_stats.next()).without_lost(lost)
        })
    }

    /// Ends a run. Returns the server's fault, if any, and how many other clients loaded its port meanwhile.
    pub(super) fn finish(&self, sent: Option<u64>) -> Result<(Option<Fault>, u32), ControlError> {
        self.control().send(&Request::Finish { sent })?;
        let deadline = Deadline::of(ANSWER_TIME);
        loop {
            if let Reply::Finished { fault, other_clients } = self.control().receive(deadline)? {
                return Ok((fault, other_clients));
            }
        }
    }
}

/// Steers the client's measuring loop by the server's messages and by Ctrl-C.
struct ClientRunControl<'a> {
    control: &'a ControlConnection,
    progress: &'a AtomicU64,
    /// Where the run's progress goes, if anywhere. The server's samples are those of end 0, if it gives any.
    events: Option<Sender<ProgressEvent>>,
    follows_server: bool,
    sampler: ProgressSampler,
    initiating: bool,
    stop_sent: bool,
    partial: bool,
    theirs: Option<InitiatorStats>,
    /// How many of the server's messages never arrived, on UC or UD.
    lost: u64,
    end: Option<RunError>,
}

impl ClientRunControl<'_> {
    fn lead(&mut self, runner: &mut dyn Runner, plan: &Plan) -> Result<Option<InitiatorStats>, Fault> {
        let mut started = self.control.send(&Request::Start);
        // The server must be in its loop before the clock starts. When it initiates, we must be in ours.
        if plan.initiates(Role::Client) {
            started =
                started.and_then(|()| self.control.receive::<Reply>(Deadline::of(ANSWER_TIME)).map(drop));
        }
        if let Err(error) = started {
            self.end = Some(error.into());
            return Err(Fault::Abandoned);
        }
        let ends = usize::from(plan.initiates(Role::Client)) + usize::from(self.follows_server);
        self.tell(ProgressEvent::Started { time: SystemTime::now(), ends, batch: plan.completion_batch() });
        self.sampler = ProgressSampler::start();
        let outcome = runner.initiate(self);
        if plan.initiates(Role::Client) {
            let completed = outcome.iter().flatten().map(|stats| stats.whole.messages).sum();
            self.sampler.finish(completed).for_each(|sample| self.tell_own(sample));
        }
        let stats = outcome?;
        self.initiating = false;
        if plan.initiates(Role::Server) {
            if plan.direction == Direction::Both && plan.limit.steady.is_some() {
                self.stop_server();
            }
            runner.serve(self)?;
            if let Err(fault) =
                runner.verify_count(self.theirs.as_ref().map_or(0, |stats| stats.whole.messages), self)
            {
                self.lost = fault.partial_loss().ok_or(fault)?;
            }
        }
        Ok(stats)
    }

    fn tell(&self, event: ProgressEvent) {
        self.events.iter().for_each(|events| _ = events.send(event));
    }

    fn tell_own(&self, sample: ProgressSample) {
        self.tell(ProgressEvent::Sample { end: usize::from(self.follows_server), sample });
    }

    fn stop_server(&mut self) {
        if !std::mem::replace(&mut self.stop_sent, true) {
            // If this send fails, the next poll of the connection ends the run.
            let _ = self.control.send(&Request::Stop);
        }
    }
}

impl RunControl for ClientRunControl<'_> {
    fn check(&mut self, messages: u64, idle: Duration) -> Flow {
        self.progress.fetch_max(messages, Ordering::Relaxed);
        if self.initiating && self.events.is_some() {
            self.sampler.observe(messages).into_iter().for_each(|sample| self.tell_own(sample));
        }
        match self.control.poll(if self.theirs.is_some() { Duration::ZERO } else { idle }) {
            Ok(None | Some(Reply::Started)) => {}
            Ok(Some(Reply::Progress { sample })) if self.follows_server => {
                // A time far ahead of ours would make up intervals without end.
                if sample.total.elapsed < 2 * self.sampler.elapsed() + ANSWER_TIME {
                    self.tell(ProgressEvent::Sample { end: 0, sample });
                }
            }
            Ok(Some(Reply::Sent { stats })) => self.theirs = Some(stats),
            Ok(Some(other)) => self.end = Some(unexpected(other)),
            Err(error) => self.end = Some(error.into()),
        }
        if interrupt::requested() {
            self.partial = true;
            self.stop_server();
        }
        match self.end {
            Some(_) => Flow::Abandon,
            None if self.initiating && self.partial || !self.initiating && self.theirs.is_some() => {
                Flow::Stop
            }
            None => Flow::Continue,
        }
    }
}
