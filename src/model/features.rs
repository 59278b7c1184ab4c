//! The options of a plan beyond a reliable connection over ordinary memory: UC, UD and SRD, shared
//! receives, a rate limit, other kinds of memory, and librdmacm.

use super::gpu::GpuMemory;
use super::{Inline, Mode, Op, Plan, Role};
use rdmakit_verbs::QpType;
use serde::{Deserialize, Serialize};

/// The Q_Key that perftest uses, so that each program accepts the other's datagrams.
const QKEY: u32 = 0x1111_1111;
/// Each receive of a datagram starts with room for a routing header.
const DATAGRAM_HEADER: usize = 40;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Service {
    #[default]
    Rc,
    Uc,
    Ud,
    Srd,
}

impl Service {
    pub fn name(self) -> &'static str {
        ["RC", "UC", "UD", "SRD"][self as usize]
    }

    pub fn can_lose(self) -> bool {
        matches!(self, Self::Uc | Self::Ud)
    }

    pub fn qp_type(self) -> QpType {
        [QpType::Rc, QpType::Uc, QpType::Ud { qkey: QKEY }, QpType::Srd { qkey: QKEY }][self as usize]
    }

    pub fn receive_header(self) -> usize {
        if self == Self::Ud { DATAGRAM_HEADER } else { 0 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Memory {
    #[default]
    Pinned,
    HugePages,
    OnDemand,
    ImplicitOnDemand,
    Device,
    Gpu(GpuMemory),
}

impl Memory {
    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Gpu(_))
    }

    pub fn is_cpu_reachable(self) -> bool {
        !matches!(self, Self::Device | Self::Gpu(_))
    }
}

/// The kind of memory at each end of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryKinds {
    #[serde(rename = "memory")]
    client: Memory,
    /// `None` if the server's kind is the client's, so that such a plan reads the same to every version.
    #[serde(rename = "server_memory", skip_serializing_if = "Option::is_none")]
    server: Option<Memory>,
}

impl MemoryKinds {
    pub fn new(client: Memory, server: Memory) -> Self {
        Self { client, server: Some(server).filter(|&server| server != client) }
    }

    pub fn both(kind: Memory) -> Self {
        Self::new(kind, kind)
    }

    pub fn any(self, holds: impl Fn(Memory) -> bool) -> bool {
        holds(self.client) || self.server.is_some_and(holds)
    }

    pub fn any_gpu(self) -> bool {
        self.any(Memory::is_gpu)
    }

    /// What the server is told. It need not know of the client's GPU, so any version can be the host's end.
    pub fn for_server(self) -> Self {
        if self.client.is_gpu() { Self::both(self.of(Role::Server)) } else { self }
    }

    pub fn of(self, role: Role) -> Memory {
        self.server.filter(|_| role == Role::Server).unwrap_or(self.client)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Features {
    pub service: Service,
    /// One receive queue, of the plan's receive depth, for all queue pairs.
    pub shared_receives: bool,
    /// The most messages a second that an end sends, over all its queue pairs.
    pub rate: Option<f64>,
    #[serde(flatten)]
    pub memory: MemoryKinds,
    /// Whether librdmacm connects the queue pairs.
    pub cm: bool,
    /// Post with `ibv_post_send`. This field and those below are never sent, so only the perftest and
    /// `ibv_rc_pingpong` commands can set them.
    #[serde(skip)]
    pub classic_post: bool,
    /// Post with the `ibv_wr_*` calls on any device that offers them. Only for one request at a time.
    #[serde(skip)]
    pub force_extended_post: bool,
    /// Record the device's clock at each receive.
    #[serde(skip)]
    pub timestamps: bool,
    /// Reads and atomics outstanding on each queue pair, in place of the devices' limit.
    #[serde(skip)]
    pub reads: Option<u8>,
    /// How often a packet is sent again, in place of 7.
    #[serde(skip)]
    pub retries: Option<u8>,
    /// How many receives are posted with one call, in place of 1.
    #[serde(skip)]
    pub recv_list: Option<u32>,
    /// Register a memory region for each queue pair, rather than one for all.
    #[serde(skip)]
    pub region_per_qp: bool,
    /// Never ask for relaxed ordering on PCIe.
    #[serde(skip)]
    pub strict_ordering: bool,
}

impl Features {
    /// Whether the server is told of two kinds of memory, of which an older one would silently ignore one.
    pub fn memory_differs(&self) -> bool {
        self.memory.for_server().server.is_some()
    }

    fn check_gpu(&self, plan: &Plan) -> Result<(), &'static str> {
        let sends_from_gpu = |role| plan.posts(role) && self.memory.of(role).is_gpu();
        if plan.op == Op::Channel {
            Err("the channel's messages are read and written by the CPU, so it cannot use GPU memory")
        } else if plan.inline == Inline::Required
            && [Role::Client, Role::Server].into_iter().any(sends_from_gpu)
        {
            Err("inline data is copied by the CPU, which cannot read GPU memory; leave out -I")
        } else if (plan.mode, plan.op) == (Mode::Latency, Op::Write) {
            Err("the CPU cannot watch GPU memory for a plain write")
        } else if self.shared_receives {
            Err("a shared receive queue works only in host memory")
        } else {
            Ok(())
        }
    }

    pub fn check(&self, plan: &Plan) -> Result<(), &'static str> {
        let rule = |holds: bool, text| if holds { Ok(()) } else { Err(text) };
        rule(self.service != Service::Ud || plan.op == Op::Send, "UD carries only sends")?;
        rule(self.service != Service::Uc || !plan.op.fetches(), "UC carries only sends and writes")?;
        rule(!self.cm || self.service == Service::Rc, "-R connects only RC")?;
        if self.service == Service::Srd {
            rule(!plan.op.is_atomic(), "SRD has no atomics")?;
            rule(plan.op != Op::Channel, "the channel needs messages in order, and SRD keeps none")?;
            rule(!self.shared_receives, "SRD has no shared receive queue")?;
            rule(plan.signal_every == 1, "SRD reports every completion, so -Q can only be 1")?;
            rule(plan.op == Op::Send || plan.inline == Inline::No, "on SRD only sends can be inline")?;
            rule(
                plan.verify.is_none() || plan.recv_depth <= plan.depth,
                "checked receives need two slots each",
            )?;
        }
        rule(
            self.recv_list.is_none_or(|list| list <= plan.recv_depth),
            "a list of receives can be no longer than the receive depth",
        )?;
        rule(
            !self.shared_receives || plan.op.is_two_sided(),
            "only sends and writes with an immediate value use a shared receive queue",
        )?;
        let pingpong_only = |role| matches!(self.memory.of(role), Memory::Device | Memory::ImplicitOnDemand);
        rule(
            !pingpong_only(Role::Client) && !pingpong_only(Role::Server),
            "device memory and implicit on-demand paging are for ibv_rc_pingpong alone",
        )?;
        if self.memory.any_gpu() {
            self.check_gpu(plan)?;
        }
        let has_special_pages = self.memory.any(|kind| kind != Memory::Pinned && !kind.is_gpu());
        let others = Self { service: Service::Rc, memory: MemoryKinds::default(), ..*self };
        rule(
            plan.verify.is_none() || !self.service.can_lose() && !self.shared_receives,
            "payloads are checked only on RC and SRD, without a shared receive queue",
        )?;
        rule(
            self.rate.is_none_or(|rate| {
                (0.01..=1e12).contains(&rate) && plan.mode == Mode::Bandwidth && plan.verify.is_none()
            }),
            "a rate limit is for an unchecked bandwidth test, and allows at least one message in 100 s",
        )?;
        rule(
            !self.service.can_lose() && !has_special_pages && others == Self::default()
                || plan.op != Op::Channel && plan.threads == 1,
            "the channel and several threads run only on RC, with no -R, shared receive queue, huge pages \
             or rate limit",
        )
    }
}
