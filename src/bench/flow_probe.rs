//! `FlowProbe`: counts the packets that arrive on each of many flows, with one queue pair for each.
//!
//! A reliable connection hides loss by sending again. These queue pairs have no ACK time-out and one packet
//! outstanding, so they never do: a flow stops at its first loss. Each packet writes its number to the peer,
//! whose memory then tells a lost packet from a lost acknowledgement, and so the direction.

use super::adapter::Adapter;
use super::endpoint::{Endpoint, QueueSpec, WrId};
use super::{Address, ConnectionParams};
use crate::model::flows::{FLOWS_PER_ROUND, FlowLoad, FlowTry};
use crate::model::{Fault, Features};
use rdmakit_verbs::{Access, Completion, MemoryRegion, RemoteAddress, SendRequest, udp_source_port};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Each flow's room at the receiver: one packet at the largest MTU, which ends with its number.
const SLOT: usize = 4096;
const NUMBER: usize = size_of::<u64>();
const MOST_PACKETS: u32 = 1024;
/// Full packets on the wire at once. So few fit any queue, and the probe causes no loss of its own.
const WINDOW: usize = 8;
/// While nothing is acknowledged, one more packet leaves this often, in case all of the window was lost.
const SILENCE: Duration = Duration::from_millis(10);
/// The wait for a first acknowledgement, which may have to resolve a neighbour at each hop.
const FIRST_ANSWER: Duration = Duration::from_millis(800);
const LONGEST: Duration = Duration::from_secs(10);

pub struct FlowProbe {
    endpoint: Endpoint,
    load: FlowLoad,
    /// Padding, and then the numbers from 1. A packet is the bytes that end with its number.
    numbers: MemoryRegion,
    slots: MemoryRegion,
    target: Option<RemoteAddress>,
}

impl FlowProbe {
    fn queues(flows: usize) -> QueueSpec {
        QueueSpec {
            qps: flows as u32,
            send_depth: 1,
            is_measured: false,
            recv_depth: 1,
            inline: 0,
            remote_access: Access::REMOTE_WRITE,
            events: false,
            features: Features::default(),
        }
    }

    /// About how many bytes a probe of so many flows pins.
    pub fn memory(flows: usize) -> u64 {
        Self::queues(flows).memory() + ((flows + 3) * SLOT) as u64
    }

    pub fn new(adapter: Adapter, mut load: FlowLoad) -> Result<Self, Fault> {
        let flows = load.labels.len();
        if !(1..=FLOWS_PER_ROUND).contains(&flows) {
            return Err(Fault::Refused { why: format!("a round has from 1 to {FLOWS_PER_ROUND} flows") });
        }
        load.packets = load.packets.min(MOST_PACKETS);
        load.size = load.size.clamp(NUMBER as u32, SLOT as u32);
        let build = || {
            let table: Vec<_> = (1..=u64::from(MOST_PACKETS)).map(u64::to_be_bytes).collect();
            let mut numbers = adapter.pd.register(SLOT + table.len() * NUMBER, Access::NONE)?;
            numbers.write_at(SLOT, table.as_flattened())?;
            let slots = adapter.pd.register(flows * SLOT, Access::REMOTE_WRITE)?;
            let endpoint = Endpoint::new(adapter.clone(), &Self::queues(flows))?;
            Ok(Self { endpoint, load, numbers, slots, target: None })
        };
        build().map_err(|fault| adapter.or_memlock(fault, Self::memory(flows)))
    }

    pub fn address(&self) -> Address {
        self.endpoint.address(Some(self.slots.remote_address()))
    }

    pub fn connect(&mut self, peer: &Address, params: &ConnectionParams) -> Result<(), Fault> {
        self.target = peer.target;
        let params = ConnectionParams { ack_timeout: 0, ..*params };
        self.endpoint.connect_with_labels(peer, &params, &self.load.labels)
    }

    /// Whether the device is known to choose its UDP source ports itself. Broadcom's firmware does.
    pub fn ignores_labels(&self) -> bool {
        self.endpoint.adapter.context.attr().vendor_id == 0x14e4
    }

    /// Sends on all flows in turn, until each has finished or lost a packet. `arrived` is left at 0.
    pub fn send(&mut self) -> Result<Vec<FlowTry>, Fault> {
        let FlowLoad { packets, time, one_by_one, .. } = self.load;
        let flows = self.load.labels.len();
        let has_its_port = |&flow: &usize| {
            let port = self.endpoint.qps[flow].soft_source_port();
            port.is_none_or(|port| port == udp_source_port(self.load.labels[flow]))
        };
        let mut ready: VecDeque<_> = (0..flows).filter(has_its_port).filter(|_| packets > 0).collect();
        let started = Instant::now();
        let (mut tries, mut posted_at) = (vec![FlowTry::default(); flows], vec![started; flows]);
        // The flows whose packets may still be on the wire, oldest first.
        let mut on_the_wire = VecDeque::new();
        let (mut outstanding, mut last_event, mut longest) = (0, started, None::<Duration>);
        let mut room = [Completion::default(); FLOWS_PER_ROUND];
        loop {
            // The time is taken before the poll, so that a pause of this thread is not taken for silence.
            let silence = last_event.elapsed();
            let count = self.endpoint.cq.poll(&mut room)?;
            let now = Instant::now();
            for completion in &room[..count] {
                let flow = WrId::of(completion).qp_index();
                let Some(tried) = tries.get_mut(flow) else { continue };
                (outstanding, last_event) = (outstanding - 1, now);
                // Whatever was sent before this packet has by now arrived or been lost.
                on_the_wire
                    .drain(..on_the_wire.iter().position(|&other| other == flow).map_or(0, |at| at + 1));
                if completion.status().is_success() {
                    let trip = now - posted_at[flow];
                    let us = trip.as_secs_f32() * 1e6;
                    tried.round_trip_us = Some(tried.round_trip_us.map_or(us, |best| best.min(us)));
                    (tried.acknowledged, longest) = (tried.sent, longest.max(Some(trip)));
                    ready.extend((tried.sent < packets).then_some(flow));
                }
            }
            ready.retain(|&flow| tries[flow].sent < 2 || now - started < time);
            let mut is_silent = count == 0 && silence > SILENCE;
            let patience = longest.map_or(FIRST_ANSWER, |trip| 4 * trip).max(self.load.patience);
            let is_over = ready.is_empty() && (outstanding == 0 || count == 0 && silence > patience);
            if is_over || now - started > LONGEST || crate::interrupt::requested() {
                return self.endpoint.adapter.check_health().map(|()| tries);
            }
            while let Some(&flow) = ready.front() {
                let takes_room = one_by_one || tries[flow].sent > 0;
                let is_full = on_the_wire.len() >= if one_by_one { 1 } else { WINDOW };
                if takes_room && is_full && !std::mem::take(&mut is_silent) {
                    break;
                }
                ready.pop_front();
                on_the_wire.extend(takes_room.then_some(flow));
                (outstanding, last_event) = (outstanding + 1, Instant::now());
                (tries[flow].sent, posted_at[flow]) = (tries[flow].sent + 1, last_event);
                self.post(flow, tries[flow].sent)?;
            }
            if count == 0 {
                self.rest(silence);
            }
        }
    }

    /// Leaves the processor to others between polls, as a software device needs at either end. On a busy host
    /// a thread that yields loses a whole time slice, and one that sleeps does not. But a sleep would add
    /// to a round trip that is being timed.
    fn rest(&self, silence: Duration) {
        if self.load.one_by_one && silence < Duration::from_millis(2) {
            std::thread::yield_now();
        } else if silence > Duration::from_micros(30) {
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    fn post(&mut self, flow: usize, number: u32) -> Result<(), Fault> {
        let len = if number == 1 { NUMBER } else { self.load.size as usize };
        let end = SLOT + number as usize * NUMBER;
        let target = self.target.ok_or(Fault::Abandoned)?.offset(((flow + 1) * SLOT - len) as u64);
        let request = SendRequest::write(self.numbers.slice(end - len..end)?, target);
        Ok(self.endpoint.qps[flow].post_send(&request.signalled(WrId::send(flow, 0)))?)
    }

    /// How many of the peer's packets have arrived on each queue pair.
    pub fn arrived(&self) -> Result<Vec<u32>, Fault> {
        let count = |flow: usize| {
            let mut number = [0; NUMBER];
            self.slots.read_at((flow + 1) * SLOT - NUMBER, &mut number)?;
            Ok(u32::try_from(u64::from_be_bytes(number)).unwrap_or(u32::MAX))
        };
        (0..self.load.labels.len()).map(count).collect()
    }
}
