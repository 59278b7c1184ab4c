//! The kinds of adapter that the test adapter imitates. The figures are plausible, but none was measured.

/// What a port's cable carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fabric {
    Roce,
    Infiniband,
    /// Amazon's EFA, which has SRD in place of reliable connections.
    Efa,
}

/// How packets from a GID are framed, numbered as `ibv_gid_type` is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GidType {
    Infiniband,
    RoceV1,
    RoceV2,
}

/// What a GID is made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Guid,
    Ipv4,
}

/// A device with one port.
#[derive(Debug)]
pub(crate) struct Device {
    pub(crate) name: &'static str,
    /// Whether the port leads to other hosts. One that does not is still active, on a fabric of its own.
    pub(crate) cabled: bool,
}

/// A kind of adapter. A port that moves data is 1X SDR, the slowest rate, so that a busy machine keeps up.
#[derive(Debug)]
pub struct Profile {
    /// The profile's name on the command line.
    pub name: &'static str,
    pub(crate) fabric: Fabric,
    pub(crate) devices: &'static [Device],
    pub(crate) vendor: u32,
    pub(crate) part: u32,
    pub(crate) gids: &'static [(u8, GidType, Origin)],
    pub(crate) gid_slots: u8,
    pub(crate) pkeys: &'static [u16],
    pub(crate) pkey_slots: u16,
    pub(crate) mtu: u32,
    /// The percentage of the port's ceiling that the link delivers.
    pub(crate) delivers: f64,
    /// `ibv_wr_*`, extended completion queues with timestamps, on-demand paging and device memory.
    pub(crate) extended: bool,
    /// Whether a list between `ibv_wr_start` and `ibv_wr_complete` may have more than one request.
    pub(crate) extended_lists: bool,
    pub(crate) solicited_events: bool,
    /// Whether `max_msg_sz` gives `max_message`, rather than 0.
    pub(crate) reports_max_message: bool,
    pub(crate) atomics: bool,
    pub(crate) moves_data: bool,
    /// Whether queues are granted in powers of two, rather than exactly as asked.
    pub(crate) rounds_up: bool,
    pub(crate) max_qps: u32,
    pub(crate) max_depth: u32,
    pub(crate) max_cq_entries: u32,
    pub(crate) max_inline: u32,
    pub(crate) max_message: u32,
    pub(crate) initiator_depth: u8,
    pub(crate) responder_resources: u8,
}

impl Profile {
    pub const ALL: [&Self; 7] = [
        &Self::CONNECTX_ROCE,
        &Self::CONNECTX_IB,
        &Self::BROADCOM,
        &Self::MANA,
        &Self::MINIMAL,
        &Self::EFA,
        &Self::NO_DATA,
    ];

    /// A ConnectX bond on Ethernet, whose GID table has holes where an earlier address was.
    pub const CONNECTX_ROCE: Self = Self {
        name: "connectx-roce",
        fabric: Fabric::Roce,
        devices: &[Device { name: "mlx5_bond_0", cabled: true }],
        vendor: 0x02c9,
        part: 4119,
        gids: &[
            (0, GidType::RoceV1, Origin::Guid),
            (1, GidType::RoceV2, Origin::Guid),
            (4, GidType::RoceV1, Origin::Ipv4),
            (5, GidType::RoceV2, Origin::Ipv4),
        ],
        gid_slots: 255,
        pkeys: &[0xffff],
        pkey_slots: 1,
        mtu: 4096,
        delivers: 97.0,
        extended: true,
        extended_lists: true,
        solicited_events: true,
        reports_max_message: true,
        atomics: true,
        moves_data: true,
        rounds_up: true,
        max_qps: 512,
        max_depth: 1 << 15,
        max_cq_entries: (1 << 22) - 1,
        max_inline: 828,
        max_message: 1 << 30,
        initiator_depth: 16,
        responder_resources: 16,
    };

    /// Two ConnectX ports on InfiniBand with no IPoIB. Only the second leads to other hosts.
    pub const CONNECTX_IB: Self = Self {
        name: "connectx-ib",
        fabric: Fabric::Infiniband,
        devices: &[Device { name: "mlx5_0", cabled: false }, Device { name: "mlx5_1", cabled: true }],
        gids: &[(0, GidType::Infiniband, Origin::Guid)],
        gid_slots: 8,
        pkey_slots: 128,
        ..Self::CONNECTX_ROCE
    };

    /// A Broadcom card: many outstanding reads, and `ibv_wr_*` calls that spoil a list of two.
    pub const BROADCOM: Self = Self {
        name: "broadcom",
        devices: &[Device { name: "bnxt_re0", cabled: true }],
        vendor: 0x14e4,
        part: 0x1750,
        extended_lists: false,
        max_inline: 96,
        initiator_depth: 126,
        responder_resources: 126,
        ..Self::CONNECTX_ROCE
    };

    /// Azure's MANA: no atomics, no solicited events, and a `max_msg_sz` of 0.
    pub const MANA: Self = Self {
        name: "mana",
        devices: &[Device { name: "mana_0", cabled: true }],
        vendor: 0x1414,
        part: 0x00ba,
        solicited_events: false,
        reports_max_message: false,
        max_depth: 4096,
        max_cq_entries: 1 << 16,
        max_message: 16 << 20,
        initiator_depth: 16,
        responder_resources: 16,
        ..Self::MINIMAL
    };

    /// A RoCE v2 device with the classic verbs and little else.
    pub const MINIMAL: Self = Self {
        name: "minimal",
        devices: &[Device { name: "minimal0", cabled: true }],
        vendor: 0x02_0000,
        part: 1,
        gids: &[(0, GidType::RoceV2, Origin::Guid), (1, GidType::RoceV2, Origin::Ipv4)],
        gid_slots: 8,
        mtu: 1024,
        extended: false,
        atomics: false,
        rounds_up: false,
        max_qps: 64,
        max_depth: 64,
        max_cq_entries: 1024,
        max_inline: 32,
        max_message: 8 << 20,
        initiator_depth: 4,
        responder_resources: 2,
        ..Self::CONNECTX_ROCE
    };

    /// Amazon's Elastic Fabric Adapter: SRD, and no reliable connections.
    pub const EFA: Self = Self {
        name: "efa",
        fabric: Fabric::Efa,
        devices: &[Device { name: "efa_0", cabled: true }],
        vendor: 0x1d0f,
        part: 0xefa1,
        gids: &[(0, GidType::Infiniband, Origin::Guid)],
        gid_slots: 1,
        mtu: 4096,
        max_depth: 4096,
        max_cq_entries: 1 << 15,
        max_message: 8928,
        initiator_depth: 0,
        responder_resources: 0,
        ..Self::MINIMAL
    };

    /// A 100 Gb/s RoCE port that moves no data, for measuring a program's own cost.
    pub const NO_DATA: Self = Self {
        name: "no-data",
        devices: &[Device { name: "model0", cabled: true }],
        vendor: 0x02_0000,
        part: 2,
        extended: false,
        moves_data: false,
        rounds_up: false,
        ..Self::CONNECTX_ROCE
    };

    /// The profile called `name`.
    pub fn named(name: &str) -> Option<&'static Self> {
        Self::ALL.into_iter().find(|profile| profile.name == name)
    }

    /// The port's rate after line coding, in bits a second.
    pub(crate) fn data_rate(&self) -> f64 {
        if self.fabric == Fabric::Infiniband { 2e9 } else { 2.5e9 }
    }

    pub(crate) fn grant(&self, wanted: u32) -> u32 {
        if self.rounds_up && wanted > 0 { wanted.next_power_of_two() } else { wanted }
    }
}
