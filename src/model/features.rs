//! What a plan may ask for beyond a reliable connection over ordinary memory.

use super::{Mode, Op, Plan};
use rdmakit_verbs::{Backing, QpType};
use serde::{Deserialize, Serialize};

/// perftest's, so that its datagrams and ours pass.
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
}

impl Service {
    pub fn name(self) -> &'static str {
        ["RC", "UC", "UD"][self as usize]
    }

    pub fn can_lose(self) -> bool {
        self != Self::Rc
    }

    pub fn qp_type(self) -> QpType {
        [QpType::Rc, QpType::Uc, QpType::Ud { qkey: QKEY }][self as usize]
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
}

impl Memory {
    pub fn backing(self) -> Backing {
        match self {
            Self::Pinned => Backing::Pinned,
            Self::HugePages => Backing::HugePages,
            Self::OnDemand => Backing::OnDemand,
            Self::ImplicitOnDemand => Backing::ImplicitOnDemand,
            Self::Device => Backing::Device,
        }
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
    pub memory: Memory,
    /// librdmacm connects the queue pairs.
    pub cm: bool,
    /// Only the compatible commands set the rest, so no peer can.
    #[serde(skip)]
    pub classic_post: bool,
    /// Record the device's clock at each receive.
    #[serde(skip)]
    pub timestamps: bool,
    /// Reads and atomics outstanding on each queue pair, in place of the usual number.
    #[serde(skip)]
    pub reads: Option<u8>,
}

impl Features {
    pub fn check(&self, plan: &Plan) -> Result<(), &'static str> {
        let rule = |holds: bool, text| if holds { Ok(()) } else { Err(text) };
        rule(self.service != Service::Ud || plan.op == Op::Send, "UD carries only sends")?;
        rule(self.service != Service::Uc || !plan.op.fetches(), "UC carries only sends and writes")?;
        rule(!self.cm || self.service == Service::Rc, "-R connects only RC")?;
        rule(
            !self.shared_receives || plan.op.is_two_sided(),
            "only sends and writes with an immediate value use a shared receive queue",
        )?;
        rule(
            !matches!(self.memory, Memory::Device | Memory::ImplicitOnDemand),
            "device memory and implicit on-demand paging are for ibv_rc_pingpong alone",
        )?;
        let in_order = !self.service.can_lose() && !self.shared_receives;
        rule(
            plan.verify.is_none() || in_order,
            "payloads are checked only on RC, without a shared receive queue",
        )?;
        rule(
            self.rate.is_none_or(|rate| {
                (0.01..=1e12).contains(&rate) && plan.mode == Mode::Bandwidth && plan.verify.is_none()
            }),
            "a rate limit is for an unchecked bandwidth test, and allows at least one message in 100 s",
        )?;
        rule(
            *self == Self::default() || plan.op != Op::Channel && plan.threads == 1,
            "the channel and several threads run only on RC, with no -R, shared receive queue, huge pages \
             or rate limit",
        )
    }
}
