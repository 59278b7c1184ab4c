//! Where each message lies in registered memory, and the request that moves it.

use super::Grid;
use super::memory::{self, MemorySource};
use super::pattern::Pattern;
use crate::model::{Fault, Mode, Op, Plan, Role};
use rdmakit_verbs::{Access, MemoryRegion, ProtectionDomain, RemoteAddress, RemoteKey, SendRequest, Slice};

/// The widest that cache lines come.
const CACHE_LINE: usize = 128;
/// Small messages move across this much, so that they do not all contend for one line.
const CYCLE: usize = 4096;
/// Beyond this, queue pairs whose payloads nobody looks at share their memory.
const SHARE_ABOVE: usize = 64 << 20;
/// Payloads are made and checked this much at a time, which stays in the first-level cache.
const CHUNK: usize = 16 << 10;

/// The same on both ends, and for both regions of an end.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) size: usize,
    stride: usize,
    /// For each queue pair.
    pub(super) slots: usize,
    areas: usize,
    /// From one queue pair's first slot to the next one's.
    pitch: usize,
    /// What a receive takes beyond `size`.
    header: usize,
}

impl Layout {
    pub(super) fn of(plan: &Plan) -> Self {
        let (size, qps) = (plan.size as usize, plan.qps as usize);
        let header = plan.features.service.receive_header();
        let stride = (size + header).next_multiple_of(CACHE_LINE);
        // A checked message keeps its slot until it has been checked.
        let slots = if plan.verify.is_some() {
            2 * plan.depth as usize
        } else {
            1 << (CYCLE / stride).max(1).ilog2()
        };
        let unread = plan.verify.is_none() && plan.mode == Mode::Bandwidth;
        Self {
            size,
            stride,
            slots,
            areas: if unread { qps.min(SHARE_ABOVE / (slots * stride)).max(1) } else { qps },
            pitch: slots * stride,
            header,
        }
    }

    /// For messages of `size` in buffers made for `largest`. Each queue pair has at least a page, across
    /// which the small messages of a bandwidth test move.
    pub(super) fn on_grid(largest: &Plan, size: u32, grid: Grid) -> Self {
        let (size, header) = (size as usize, largest.features.service.receive_header());
        let stride = (size + header).next_multiple_of(grid.line);
        let pitch = (largest.size as usize + header).max(grid.page).next_multiple_of(grid.line);
        let slots = if largest.mode == Mode::Bandwidth { (grid.page / stride).max(1) } else { 1 };
        let areas = (largest.qps as usize).min(SHARE_ABOVE / pitch).max(1);
        Self { size, stride, slots, areas, pitch, header }
    }

    pub(super) fn area_len(&self) -> usize {
        self.slots * self.stride
    }

    pub(super) fn len(&self) -> u64 {
        (self.areas as u64).saturating_mul(self.pitch as u64)
    }

    #[inline]
    pub(super) fn offset(&self, lane: usize, slot: u64) -> usize {
        lane % self.areas * self.pitch + (slot % self.slots as u64) as usize * self.stride
    }
}

/// A region laid out in slots.
pub(super) struct Buffer {
    pub(super) region: MemoryRegion,
    pub(super) layout: Layout,
    source: Box<dyn MemorySource>,
}

impl Buffer {
    /// Allocates and registers the kind of memory that `plan` gives to `role`.
    pub(super) fn new(
        pd: &ProtectionDomain,
        (plan, role): (&Plan, Role),
        layout: Layout,
        access: Access,
    ) -> Result<Self, Fault> {
        // Latency tests and checked runs rely on order: relaxed ordering would let a last byte overtake the
        // rest, and a read overtake the write before it.
        let unordered = plan.mode == Mode::Bandwidth && plan.verify.is_none();
        let access = if unordered { access | Access::RELAXED_ORDERING } else { access };
        let source = memory::source(plan.features.memory.of(role));
        let len = usize::try_from(layout.len()).unwrap_or(usize::MAX);
        Ok(Self { region: source.allocate(pd, len, access | Access::LOCAL_WRITE)?, layout, source })
    }

    pub(super) fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), Fault> {
        self.source.read(&self.region, offset, out)
    }

    /// Fills the whole buffer with copies of `data`.
    pub(super) fn fill_repeating(&mut self, data: &[u8]) -> Result<(), Fault> {
        let size = self.region.size();
        (0..size)
            .step_by(data.len())
            .try_for_each(|at| self.source.write(&mut self.region, at, &data[..data.len().min(size - at)]))
    }

    #[inline]
    pub(super) fn slot(&self, lane: usize, slot: u64) -> Result<Slice<'_>, Fault> {
        let offset = self.layout.offset(lane, slot);
        Ok(self.region.slice(offset..offset + self.layout.size)?)
    }

    /// The slot as a receive needs it.
    #[inline]
    pub(super) fn landing(&self, lane: usize, slot: u64) -> Result<Slice<'_>, Fault> {
        let offset = self.layout.offset(lane, slot);
        Ok(self.region.slice(offset..offset + self.layout.size + self.layout.header)?)
    }

    pub(super) fn fill(&mut self, offset: usize, len: usize, pattern: Pattern) -> Result<(), Fault> {
        let mut chunk = vec![0; len.min(CHUNK)];
        for at in (0..len).step_by(CHUNK) {
            let chunk = &mut chunk[..CHUNK.min(len - at)];
            pattern.skip(at / 8).fill(chunk);
            self.source.write(&mut self.region, offset + at, chunk)?;
        }
        Ok(())
    }

    pub(super) fn check(
        &self,
        offset: usize,
        len: usize,
        pattern: Pattern,
        message: u64,
    ) -> Result<(), Fault> {
        let (mut found, mut expected) = (vec![0; len.min(CHUNK)], vec![0; len.min(CHUNK)]);
        for at in (0..len).step_by(CHUNK) {
            let part = CHUNK.min(len - at);
            self.read(offset + at, &mut found[..part])?;
            pattern.skip(at / 8).fill(&mut expected[..part]);
            if found[..part] != expected[..part] {
                let wrong =
                    found.iter().zip(&expected).take_while(|(found, expected)| found == expected).count();
                return Err(Fault::WrongData { message, offset: (at + wrong) as u64 });
            }
        }
        Ok(())
    }
}

/// What an end's own requests use.
pub(super) struct Outgoing {
    /// The source of sends and writes, and the sink of reads and atomics.
    pub(super) buffer: Buffer,
    pub(super) op: Op,
    pub(super) inline: bool,
    /// The peer's buffer, once connected.
    pub(super) target: RemoteAddress,
    /// In its place, from a peer that names a buffer for each queue pair.
    pub(super) lane_targets: Vec<RemoteAddress>,
}

impl Outgoing {
    pub(super) fn new(buffer: Buffer, op: Op, inline: bool) -> Self {
        let target = RemoteAddress { address: 0, key: RemoteKey(0) };
        Self { buffer, op, inline, target, lane_targets: Vec::new() }
    }

    /// The request that moves `local` to or from `remote_offset`. A compare-and-swap moves its
    /// target on from `message`, which is also the immediate value.
    #[inline]
    pub(super) fn request<'a>(
        &self,
        local: Slice<'a>,
        remote_offset: usize,
        message: u64,
    ) -> SendRequest<'a> {
        self.request_at(local, self.target.offset(remote_offset as u64), message)
    }

    #[inline]
    fn request_at<'a>(&self, local: Slice<'a>, remote: RemoteAddress, message: u64) -> SendRequest<'a> {
        let request = match self.op {
            Op::Write => SendRequest::write(local, remote),
            Op::WriteImm => SendRequest::write(local, remote).immediate(message as u32),
            Op::Send | Op::Channel => SendRequest::send(local),
            Op::Read => SendRequest::read(local, remote),
            Op::FetchAdd => SendRequest::fetch_add(local, remote, 1),
            Op::CompareSwap => SendRequest::compare_swap(local, remote, message, message + 1),
        };
        if self.inline { request.inline() } else { request }
    }

    /// Message `message` from and to its own slot.
    #[inline]
    pub(super) fn plain_request(&self, lane: usize, message: u64) -> Result<SendRequest<'_>, Fault> {
        let (target, area) = self.lane_targets.get(lane).map_or((self.target, lane), |&target| (target, 0));
        let remote = target.offset(self.buffer.layout.offset(area, message) as u64);
        Ok(self.request_at(self.buffer.slot(lane, message)?, remote, message))
    }
}

/// The rights that the peer's requests need, and no others.
pub(super) fn remote_access(plan: &Plan) -> Access {
    match plan.op {
        Op::Write if plan.reads_back() => Access::REMOTE_WRITE | Access::REMOTE_READ,
        Op::Write | Op::WriteImm => Access::REMOTE_WRITE,
        Op::Read => Access::REMOTE_READ,
        Op::Send | Op::Channel => Access::LOCAL_WRITE,
        Op::FetchAdd | Op::CompareSwap => Access::REMOTE_ATOMIC,
    }
}
