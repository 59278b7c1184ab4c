//! The buffers of a run: where each message lies in registered memory, and the work request that moves it.

use super::Alignment;
use super::greeting::GREETING_LEN;
use super::memory::{self, MemorySource};
use super::pattern::{Pattern, first_difference};
use crate::model::{Fault, Mode, Op, Plan, Role};
use rdmakit_verbs::{Access, MemoryRegion, ProtectionDomain, RemoteAddress, RemoteKey, SendRequest, Slice};

/// The largest cache line of any processor in use.
const CACHE_LINE: usize = 128;
/// Small messages are spread over this many bytes, so that they do not contend for one cache line.
const SMALL_MESSAGE_SPREAD: usize = 4096;
/// Above this total, queue pairs share their memory unless their payloads are read.
const SHARE_ABOVE: usize = 64 << 20;
/// Payloads are made and checked in chunks of this size, which stay in the first-level cache.
const CHUNK: usize = 16 << 10;

/// How a buffer is divided: into an area for each queue pair, and each area into slots of one message. Both
/// ends use the same layout for both their buffers.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) size: usize,
    stride: usize,
    /// The slots in each area.
    pub(super) slots: usize,
    areas: usize,
    /// The bytes from the start of one area to the next.
    pitch: usize,
    /// The bytes that a receive needs beyond `size`.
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
            1 << (SMALL_MESSAGE_SPREAD / stride).max(1).ilog2()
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

    /// perftest's layout, for messages of `size` in buffers made for `largest`. Each queue pair has at least
    /// a page, within which the small messages of a bandwidth test take turns.
    pub(super) fn aligned(largest: &Plan, size: u32, alignment: Alignment) -> Self {
        let (size, header) = (size as usize, largest.features.service.receive_header());
        // A datagram's receive must also hold a greeting, however small the test's messages are.
        let header = if header > 0 { header + GREETING_LEN.saturating_sub(size) } else { 0 };
        let stride = (size + header).next_multiple_of(alignment.line);
        let pitch = (largest.size as usize + header).max(alignment.page).next_multiple_of(alignment.line);
        let slots = if largest.mode == Mode::Bandwidth { (alignment.page / stride).max(1) } else { 1 };
        let sharing = if largest.features.region_per_qp { 1 } else { largest.qps as usize };
        let areas = sharing.min(SHARE_ABOVE / pitch).max(1);
        Self { size, stride, slots, areas, pitch, header }
    }

    pub(super) fn area_len(&self) -> usize {
        self.slots * self.stride
    }

    pub(super) fn len(&self) -> u64 {
        (self.areas as u64).saturating_mul(self.pitch as u64)
    }

    #[inline(always)]
    pub(super) fn offset(&self, qp_index: usize, slot: u64) -> usize {
        qp_index % self.areas * self.pitch + (slot % self.slots as u64) as usize * self.stride
    }
}

/// The index of a queue pair, and the number of a message on it.
type Slot = (usize, u64);

/// A memory region and its layout.
pub(super) struct Buffer {
    pub(super) region: MemoryRegion,
    /// The regions of the queue pairs after the first, if each has its own. No payload in them is checked.
    other_regions: Vec<MemoryRegion>,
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
        let source = memory::source(plan.features.memory.of(role));
        let len = usize::try_from(layout.len()).unwrap_or(usize::MAX);
        let allocate = || source.allocate(pd, len, access | Access::LOCAL_WRITE);
        let others = if plan.features.region_per_qp { 1..plan.qps } else { 0..0 };
        let other_regions = others.map(|_| allocate()).collect::<Result<_, _>>()?;
        Ok(Self { region: allocate()?, other_regions, layout, source })
    }

    #[inline(always)]
    pub(super) fn region_of(&self, qp_index: usize) -> &MemoryRegion {
        self.other_regions.get(qp_index.wrapping_sub(1)).unwrap_or(&self.region)
    }

    /// Reads the start of a slot.
    pub(super) fn read_slot(&self, (qp_index, slot): Slot, out: &mut [u8]) -> Result<(), Fault> {
        self.source.read(self.region_of(qp_index), self.layout.offset(qp_index, slot), out)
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

    #[inline(always)]
    pub(super) fn slot(&self, qp_index: usize, slot: u64) -> Result<Slice<'_>, Fault> {
        let offset = self.layout.offset(qp_index, slot);
        Ok(self.region_of(qp_index).slice(offset..offset + self.layout.size)?)
    }

    /// A slot with room for a datagram's header, as a receive needs it.
    #[inline(always)]
    pub(super) fn receive_slot(&self, qp_index: usize, slot: u64) -> Result<Slice<'_>, Fault> {
        let offset = self.layout.offset(qp_index, slot);
        Ok(self.region_of(qp_index).slice(offset..offset + self.layout.size + self.layout.header)?)
    }

    /// Writes `len` bytes of `pattern` at the start of a slot.
    pub(super) fn fill(&mut self, slot: Slot, len: usize, pattern: Pattern) -> Result<(), Fault> {
        let offset = self.layout.offset(slot.0, slot.1);
        let mut chunk = vec![0; len.min(CHUNK)];
        for at in (0..len).step_by(CHUNK) {
            let chunk = &mut chunk[..CHUNK.min(len - at)];
            pattern.skip(at / 8).fill(chunk);
            self.source.write(&mut self.region, offset + at, chunk)?;
        }
        Ok(())
    }

    /// Checks that a slot starts with `len` bytes of `pattern`. `message` is for the error.
    pub(super) fn check(&self, slot: Slot, len: usize, pattern: Pattern, message: u64) -> Result<(), Fault> {
        let offset = self.layout.offset(slot.0, slot.1);
        let (mut found, mut expected) = (vec![0; len.min(CHUNK)], vec![0; len.min(CHUNK)]);
        for at in (0..len).step_by(CHUNK) {
            let part = CHUNK.min(len - at);
            self.read(offset + at, &mut found[..part])?;
            pattern.skip(at / 8).fill(&mut expected[..part]);
            if let Some(wait) = self.source.late_data_wait().filter(|_| found[..part] != expected[..part]) {
                std::thread::sleep(wait);
                self.read(offset + at, &mut found[..part])?;
            }
            if found[..part] != expected[..part] {
                let wrong = first_difference(&found, &expected);
                return Err(Fault::WrongData { message, offset: (at + wrong) as u64 });
            }
        }
        Ok(())
    }

    /// Whether each word of a slot is either `new`'s or `old`'s, as when a write has only partly been placed.
    /// With no `old` pattern the slot held zeros.
    #[cold]
    pub(super) fn is_partly_old(
        &self,
        slot: Slot,
        new: Pattern,
        old: Option<Pattern>,
    ) -> Result<bool, Fault> {
        let (offset, len) = (self.layout.offset(slot.0, slot.1), self.layout.size);
        for at in (0..len).step_by(8) {
            let [mut found, mut written, mut before] = [[0; 8]; 3];
            let part = 8.min(len - at);
            self.read(offset + at, &mut found[..part])?;
            new.skip(at / 8).fill(&mut written[..part]);
            old.inspect(|old| old.skip(at / 8).fill(&mut before[..part]));
            if found != written && found != before {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// The buffer and the targets of the requests that this end posts.
pub(super) struct Outgoing {
    /// The source of sends and writes, and the sink of reads and atomics.
    pub(super) buffer: Buffer,
    pub(super) op: Op,
    pub(super) inline: bool,
    /// Whether a send carries its message's number.
    numbered: bool,
    /// The peer's buffer, once connected.
    pub(super) target: RemoteAddress,
    /// Used in place of `target` with a peer that names a buffer for each queue pair.
    pub(super) qp_targets: Vec<RemoteAddress>,
}

impl Outgoing {
    pub(super) fn new(buffer: Buffer, plan: &Plan, inline: bool) -> Self {
        let target = RemoteAddress { address: 0, key: RemoteKey(0) };
        Self {
            buffer,
            op: plan.op,
            inline,
            numbered: plan.numbers_messages(),
            target,
            qp_targets: Vec::new(),
        }
    }

    /// The request that moves `local` to or from `remote`. `message` is the immediate value, and the value
    /// that a compare-and-swap expects and increments.
    #[inline(always)]
    pub(super) fn request<'a>(
        &self,
        local: Slice<'a>,
        remote: RemoteAddress,
        message: u64,
    ) -> SendRequest<'a> {
        let request = match self.op {
            Op::Write => SendRequest::write(local, remote),
            Op::WriteImm => SendRequest::write(local, remote).immediate(message as u32),
            Op::Send if self.numbered => SendRequest::send(local).immediate(message as u32),
            Op::Send | Op::Channel => SendRequest::send(local),
            Op::Read => SendRequest::read(local, remote),
            Op::FetchAdd => SendRequest::fetch_add(local, remote, 1),
            Op::CompareSwap => SendRequest::compare_swap(local, remote, message, message + 1),
        };
        if self.inline { request.inline() } else { request }
    }

    /// The request for message number `message`, which uses the same slot at both ends.
    #[inline(always)]
    pub(super) fn plain_request(&self, qp_index: usize, message: u64) -> Result<SendRequest<'_>, Fault> {
        let (target, area) =
            self.qp_targets.get(qp_index).map_or((self.target, qp_index), |&target| (target, 0));
        let remote = target.offset(self.buffer.layout.offset(area, message) as u64);
        Ok(self.request(self.buffer.slot(qp_index, message)?, remote, message))
    }
}

/// The access that the peer's requests need, and no more.
pub(super) fn remote_access(plan: &Plan) -> Access {
    match plan.op {
        Op::Write if plan.reads_back() => Access::REMOTE_WRITE | Access::REMOTE_READ,
        Op::Write | Op::WriteImm => Access::REMOTE_WRITE,
        Op::Read => Access::REMOTE_READ,
        Op::Send | Op::Channel => Access::LOCAL_WRITE,
        Op::FetchAdd | Op::CompareSwap => Access::REMOTE_ATOMIC,
    }
}
