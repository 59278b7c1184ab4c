//! `Nic`: the test adapter's verbs objects in one process, and the checks on their use.
//!
//! Everything is behind one lock. A program's pointers serve only as keys here, so a stale one is reported
//! and never followed.

mod connect;
mod cq;
mod device;
mod driver;
mod events;
mod gpu;
mod lock;
mod memory;
mod post;
mod qp;
mod reorder;
mod srd;
mod table;
mod traffic;

pub(crate) use cq::Entry;
pub(crate) use gpu::{GpuSettings, is_gpu_memory};
pub(crate) use lock::Locked;
pub(crate) use post::{Payload, Request};
pub(crate) use srd::Destination;
pub(crate) use table::{Handle, Owned};

use crate::abi::ibv_device;
use crate::port::Port;
use crate::settings::{Settings, VARIABLE};
use rdmakit_verbs::internal_unstable_engine::Core;
use std::time::Instant;
use table::Table;

pub(crate) struct Nic {
    settings: &'static Settings,
    /// When the adapter's clock read 0.
    epoch: Instant,
    core: Core,
    devices: Vec<Owned<ibv_device>>,
    /// One for each device.
    ports: Vec<Port>,
    contexts: Table<device::Context>,
    domains: Table<memory::Domain>,
    regions: Table<memory::Region>,
    device_memory: Table<memory::DeviceMemory>,
    channels: Table<cq::Channel>,
    cqs: Table<cq::Cq>,
    qps: Table<qp::Qp>,
    address_handles: Table<srd::AddressHandle>,
    next_qp: u32,
    /// The data packets that have arrived, counted for the setting `corrupt`.
    data_packets: u64,
    driver: driver::Driver,
}

impl Nic {
    fn start() -> Result<Self, String> {
        let words = std::env::var(VARIABLE).map_err(|error| format!("{VARIABLE}: {error}"))?;
        let settings: &Settings = Box::leak(Box::new(words.parse()?));
        let count = settings.rails.count.unwrap_or(settings.profile.devices.len());
        let devices = 0..if settings.has_devices { count } else { 0 };
        Ok(Self {
            settings,
            epoch: Instant::now(),
            core: Core::default(),
            devices: devices.clone().map(|index| Owned::new(device::describe(settings, index))).collect(),
            ports: devices.map(|index| Port::new(settings, index)).collect(),
            contexts: Table::new("context"),
            domains: Table::new("protection domain"),
            regions: Table::new("memory region"),
            device_memory: Table::new("piece of device memory"),
            channels: Table::new("completion channel"),
            cqs: Table::new("completion queue"),
            qps: Table::new("queue pair"),
            address_handles: Table::new("address handle"),
            // Each process starts elsewhere, since equal numbers at both ends would hide a mix-up of the two.
            next_qp: std::process::id().wrapping_mul(1021),
            data_packets: 0,
            driver: driver::Driver::start().map_err(|error| format!("cannot start: {error}"))?,
        })
    }
}
