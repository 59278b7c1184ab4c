//! `Settings`: what the user asked of a measurement. What was left open is fitted to the devices in a plan.

use crate::host::Limits;
use crate::model::{Direction, Fault, Features, Inline, Limit, MemoryKinds, Mode, Op, Plan, Service};
use crate::units;

const USUAL_DEPTH: u32 = 128;
/// For messages that can fill a link: 128 of 4 KiB last 45 us at 100 Gb/s, which an interrupt can outlast.
const BULK_DEPTH: u32 = 512;
const USUAL_RECV_DEPTH: u32 = 512;
const LOSSY_RECV_DEPTH: u32 = 16_000;
/// With the BlueFlame doorbell of ConnectX adapters, inline data pays up to about here.
const USUAL_INLINE: u32 = 220;
/// Bytes between completions. More would only make the count of finished messages coarse.
const SIGNAL_BYTES: u32 = 256 << 10;

#[derive(Clone, Debug)]
pub struct Settings {
    pub mode: Mode,
    pub op: Op,
    pub size: u32,
    /// Whether `size` is only a default, which gives way to the largest message that the devices carry.
    pub size_may_shrink: bool,
    /// Whether the user named the service. If not, EFA's SRD takes the place of RC.
    pub service_is_named: bool,
    pub direction: Direction,
    pub limit: Limit,
    pub qps: u32,
    pub threads: u32,
    pub depth: Option<u32>,
    /// The most bytes in flight that the default depth may come to.
    pub in_flight: u32,
    pub post_list: u32,
    pub signal_every: Option<u32>,
    /// The largest message to send inline.
    pub inline: Option<u32>,
    pub events: bool,
    pub verify: bool,
    pub features: Features,
}

impl Settings {
    pub fn new(mode: Mode, op: Op, size: u32, limit: Limit) -> Self {
        Self {
            mode,
            op,
            size,
            size_may_shrink: false,
            service_is_named: false,
            direction: Direction::Forward,
            limit,
            qps: 1,
            threads: 1,
            depth: None,
            in_flight: u32::MAX,
            post_list: 1,
            signal_every: None,
            inline: None,
            events: false,
            verify: false,
            features: Features::default(),
        }
    }

    /// Puts the buffers in `memory`. The CPU cannot watch a GPU's for a write, so there one is timed with an
    /// immediate value, which raises a completion.
    pub fn in_memory(mut self, memory: MemoryKinds) -> Self {
        if memory.any_gpu() && (self.mode, self.op) == (Mode::Latency, Op::Write) {
            self.op = Op::WriteImm;
        }
        self.features.memory = memory;
        self
    }

    /// Refuses settings that no device could run, before any is opened.
    pub fn check(&self) -> Result<(), String> {
        let unlimited = Limits {
            queue_depth: u32::MAX,
            cq_entries: u32::MAX,
            message_size: u32::MAX,
            atomics: true,
            srd: None,
        };
        if self.op == Op::Channel && self.signal_every.is_some() {
            return Err("the channel chooses for itself which messages are signalled".into());
        }
        if self.features.service.can_lose() && self.op == Op::Write && self.mode == Mode::Bandwidth {
            return Err("nobody sees a plain write get lost on UC; use --op write-imm or --op send".into());
        }
        self.draft(unlimited, false).check()
    }

    /// The size of the messages on devices that both allow `limits`.
    pub fn size_within(&self, limits: Limits) -> u32 {
        limits.largest(self.op).filter(|_| self.size_may_shrink).map_or(self.size, |most| self.size.min(most))
    }

    /// The plan for devices that both allow `limits`. `software` says that one of them runs on a CPU.
    pub fn plan(&self, limits: Limits, software: bool) -> Result<Plan, Fault> {
        let lacks = |what: String| Err(Fault::Unsupported { what });
        let (op, asked) = (self.op, self.features.service);
        let service = match (limits.srd, asked) {
            (None, Service::Srd) => return lacks("only EFA devices have SRD".into()),
            (None, _) | (Some(_), Service::Srd) => asked,
            (Some(_), _) if !self.service_is_named => Service::Srd,
            (Some(_), _) => {
                return lacks(format!("EFA is tested over SRD, not {}; leave out -c", asked.name()));
            }
        };
        let Some(message_size) = limits.largest(op) else {
            return lacks(format!("not both EFA devices have {op}s; use --op send"));
        };
        let size = self.size_within(limits);
        let features = Features { service, ..self.features };
        let plan = Self { size, features, ..self.clone() }.draft(limits, software);
        let (Limits { queue_depth, cq_entries, atomics, .. }, slots) = (limits, plan.send_slots());
        let receives = if plan.op.is_two_sided() { plan.recv_depth } else { 1 };
        let entries = u64::from(plan.qps) * u64::from(slots + receives);
        if self.op.is_atomic() && !atomics {
            lacks(format!("{} needs atomics, which not both devices have", self.op))
        } else if size > message_size {
            lacks(format!("the devices carry messages of at most {}", units::bytes(message_size.into())))
        } else if slots > queue_depth {
            lacks(format!("this needs send queues of {slots}, and the devices allow {queue_depth}"))
        } else if entries > cq_entries.into() {
            lacks(format!("this needs a completion queue of {entries}, and the devices allow {cq_entries}"))
        } else {
            plan.check().map(|()| plan).or_else(lacks)
        }
    }

    fn draft(&self, limits: Limits, software: bool) -> Plan {
        let (size, qps) = (self.size.max(1), self.qps.max(1));
        // Each queue pair's share of the completion queue is split between its two queues.
        let deepest = limits.queue_depth.min(limits.cq_entries / qps / 2).max(1);
        // Enough in flight to last through a pause of this thread, but not to take long on a slow link.
        let in_flight: u32 = match (self.verify, software) {
            (true, _) => 1 << 20,
            (false, true) => 2 << 20,
            (false, false) => 64 << 20,
        };
        let usual = match (self.mode, self.verify) {
            (Mode::Latency, true) => 2,
            (Mode::Latency, false) => 16,
            (Mode::Bandwidth, _) => (in_flight.min(self.in_flight) / qps / size)
                .clamp(2, if size >= 1 << 10 { BULK_DEPTH } else { USUAL_DEPTH }),
        };
        let implied = self
            .post_list
            .saturating_mul(2)
            .min(deepest)
            .max(self.post_list)
            .max(self.signal_every.unwrap_or(1));
        let depth =
            self.depth.unwrap_or(usual.min(if self.verify { deepest / 2 } else { deepest }).max(implied));
        let is_srd = self.features.service == Service::Srd;
        let signal_every = match self.mode {
            _ if is_srd => 1,
            Mode::Latency => depth / 2,
            // At a limited rate, a run would otherwise end long after its time.
            Mode::Bandwidth if self.features.rate.is_some_and(|rate| rate < 1e4) => self.post_list.min(depth),
            Mode::Bandwidth => (SIGNAL_BYTES / size).min(depth / 4).max(self.post_list.min(depth)),
        };
        Plan {
            mode: self.mode,
            op: self.op,
            size: self.size,
            direction: self.direction,
            limit: self.limit,
            qps: self.qps,
            threads: self.threads,
            depth,
            recv_depth: match (self.verify, self.mode) {
                (true, _) if is_srd => depth,
                (true, _) => depth.saturating_mul(2).saturating_sub(1),
                (false, Mode::Latency) => depth,
                // Nothing slows a UC or UD sender down, so the queue must outlast the receiver's pauses.
                (false, Mode::Bandwidth) if self.features.service.can_lose() => {
                    (LOSSY_RECV_DEPTH / qps).max(depth)
                }
                (false, Mode::Bandwidth) => depth.saturating_mul(2).max(USUAL_RECV_DEPTH),
            }
            .min(deepest),
            post_list: self.post_list,
            signal_every: self.signal_every.unwrap_or(if self.verify { 1 } else { signal_every.max(1) }),
            inline: match self.inline {
                Some(most) if self.size <= most => Inline::Required,
                None if is_srd && self.op != Op::Send => Inline::No,
                None if self.mode == Mode::Latency && !self.op.fetches() && self.size <= USUAL_INLINE => {
                    Inline::IfGranted
                }
                _ => Inline::No,
            },
            events: self.events,
            verify: self.verify.then(crate::random::word),
            features: self.features,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALL: Limits =
        Limits { queue_depth: 32, cq_entries: 256, message_size: 1 << 20, atomics: false, srd: None };

    fn bandwidth(op: Op, size: u32) -> Settings {
        Settings::new(Mode::Bandwidth, op, size, Limit::count(1))
    }

    #[test]
    fn defaults_shrink_to_fit_the_devices() {
        for verify in [false, true] {
            for op in [Op::Write, Op::Send] {
                let plan = Settings { qps: 8, verify, ..bandwidth(op, 64) }.plan(SMALL, false).unwrap();
                assert!(plan.send_slots() <= 16 && plan.recv_depth <= 16, "{plan:?}");
            }
        }
    }

    #[test]
    fn a_peers_message_limit_of_0_leaves_ours() {
        let limits = SMALL.common(Limits { message_size: 0, ..SMALL });
        assert!(bandwidth(Op::Write, 1 << 20).plan(limits, false).is_ok());
        assert!(bandwidth(Op::Write, 2 << 20).plan(limits, false).is_err());
    }

    #[test]
    fn what_was_asked_for_is_never_adjusted() {
        let unsupported =
            |settings: Settings| matches!(settings.plan(SMALL, false), Err(Fault::Unsupported { .. }));
        assert!(unsupported(Settings { depth: Some(33), ..bandwidth(Op::Write, 64) }));
        assert!(unsupported(Settings { depth: Some(32), qps: 8, ..bandwidth(Op::Write, 64) }));
        assert!(unsupported(bandwidth(Op::Write, 2 << 20)));
        assert!(unsupported(bandwidth(Op::FetchAdd, 8)));
    }

    #[test]
    fn the_default_depth_makes_room_for_a_list_or_an_interval() {
        assert_eq!(Settings { post_list: 32, ..bandwidth(Op::Write, 8 << 20) }.check(), Ok(()));
        assert_eq!(Settings { signal_every: Some(1000), ..bandwidth(Op::Write, 8) }.check(), Ok(()));
        assert!(
            Settings { signal_every: Some(100), depth: Some(8), ..bandwidth(Op::Write, 8) }.check().is_err()
        );
        assert!(Settings { post_list: u32::MAX, qps: 0, ..bandwidth(Op::Write, 0) }.check().is_err());
    }
}
