//! Opening the soft device, and answering queries about it and its one port.

use super::driver::Driver;
use super::engine::{MAX_MESSAGE, MAX_OBJECTS, MAX_READS};
use super::interface::Interface;
use super::socket::{Socket, interface_mtu};
use super::wire::MAX_OVERHEAD;
use crate::error::require;
use crate::{
    AsyncEvent, DeviceAttr, Error, Gid, GidEntry, GidType, Lid, LinkLayer, Mtu, PkeyEntry, PortAttr,
    PortState, Result, SoftEndpoint, Transport,
};
use parking_lot::Mutex;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

/// How to open the built-in device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SoftConfig {
    /// One of this host's addresses. A peer that is not soft needs the port to be
    /// [`ROCE_V2_PORT`](crate::ROCE_V2_PORT); for a soft one, 0 picks a free port.
    pub address: SocketAddr,
    /// Send and receive in batches (GSO and GRO) where the kernel can. Turn this off for an interface
    /// that segments UDP in hardware and numbers the segments in its own way, which breaks their ICRCs.
    pub offload: bool,
}

impl SoftConfig {
    /// The settings for a device on `address`, with offload on.
    pub fn new(address: SocketAddr) -> Self {
        Self { address, offload: true }
    }
}

pub(crate) struct Device {
    pub(super) driver: Arc<Driver>,
    attr: DeviceAttr,
    thread: Option<JoinHandle<()>>,
}

/// The open devices. There is only one port 4791 on an address, so its users must share.
static OPEN: Mutex<Vec<(SocketAddr, Weak<Device>)>> = Mutex::new(Vec::new());

impl Device {
    pub(crate) fn open(config: &SoftConfig) -> Result<Arc<Self>> {
        let interface = Interface::with_address(config.address);
        let address = interface.ok_or(Error::errno("opening the soft device", libc::EADDRNOTAVAIL))?.address;
        let mut open = OPEN.lock();
        let earlier = open.iter().find(|(bound, _)| *bound == address);
        if let Some(device) = earlier.and_then(|(_, device)| device.upgrade()) {
            return Ok(device);
        }
        // Another thread may be dropping the earlier device, and about to close its socket.
        let mut socket = Socket::bind(address, config.offload);
        for _ in 0..if earlier.is_some() { 100 } else { 0 } {
            socket = socket.or_else(|_| {
                std::thread::sleep(Duration::from_millis(5));
                Socket::bind(address, config.offload)
            });
        }
        let socket = socket.map_err(|error| Error::os("binding the soft device's UDP port", error))?;
        let device =
            Arc::new(Self::start(socket).map_err(|error| Error::os("starting the soft device", error))?);
        let bound = device.driver.socket.local;
        open.retain(|(address, device)| {
            *address != bound && (device.strong_count() > 0 || address.port() == super::ROCE_V2_PORT)
        });
        open.push((bound, Arc::downgrade(&device)));
        Ok(device)
    }

    fn start(socket: Socket) -> std::io::Result<Self> {
        let id = u128::from_be_bytes(Gid::from(socket.local.ip()).octets()) as u64;
        let attr = DeviceAttr {
            transport: Transport::Infiniband,
            firmware: env!("CARGO_PKG_VERSION").into(),
            node_guid: id << 16 | u64::from(socket.local.port()),
            vendor_id: 0,
            vendor_part_id: 0,
            ports: 1,
            max_qps: MAX_OBJECTS,
            max_queue_depth: 1 << 15,
            max_cq_entries: 1 << 22,
            max_initiator_depth: MAX_READS,
            max_responder_resources: MAX_READS,
            atomics: true,
        };
        let driver = Arc::new(Driver::new(socket)?);
        let shared = Arc::clone(&driver);
        let thread = std::thread::Builder::new().name("soft-rdma".into()).spawn(move || shared.run())?;
        Ok(Self { driver, attr, thread: Some(thread) })
    }

    pub(crate) fn name(&self) -> &str {
        "soft"
    }

    pub(crate) fn attr(&self) -> &DeviceAttr {
        &self.attr
    }

    /// The interface that has the device's address, or `None` once the address has been removed.
    fn interface(&self, port: u8) -> Result<Option<Interface>> {
        check_port(port)?;
        Ok(Interface::with_address(self.driver.socket.local))
    }

    pub(crate) fn query_port(&self, port: u8) -> Result<PortAttr> {
        let (interface, socket) = (self.interface(port)?, &self.driver.socket);
        let mtu = interface.as_ref().and_then(|interface| interface_mtu(socket.as_fd(), &interface.name));
        let headers = if socket.local.is_ipv4() { 20 } else { 40 } + 8 + MAX_OVERHEAD as u32;
        Ok(PortAttr {
            state: if interface.is_some_and(|interface| interface.running) {
                PortState::Active
            } else {
                PortState::Down
            },
            link_layer: LinkLayer::Ethernet,
            active_mtu: Mtu::at_most(mtu.unwrap_or(1280).saturating_sub(headers)),
            max_mtu: Mtu::B4096,
            max_message_size: MAX_MESSAGE,
            lid: Lid(0),
            sm_lid: Lid(0),
            global_route_required: true,
            rate_gbps: None,
            total_gbps: None,
        })
    }

    pub(crate) fn gid_table(&self, port: u8) -> Result<Vec<GidEntry>> {
        let entry = |interface: Interface| GidEntry {
            index: 0,
            gid: interface.address.ip().into(),
            gid_type: GidType::RoceV2,
            ifindex: interface.index,
        };
        Ok(self.interface(port)?.map(entry).into_iter().collect())
    }

    pub(crate) fn pkey_table(&self, port: u8) -> Result<Vec<PkeyEntry>> {
        check_port(port).map(|()| vec![PkeyEntry { index: 0, pkey: 0xffff }])
    }

    pub(crate) fn poll_event(&self) -> Result<Option<AsyncEvent>> {
        Ok(self.driver.lock().engine.poll_event())
    }

    pub(crate) fn endpoint(&self) -> SoftEndpoint {
        let Socket { local, receive_buffer, .. } = self.driver.socket;
        SoftEndpoint { any_source_port: true, ..SoftEndpoint::new(local.port(), receive_buffer) }
    }

    pub(crate) fn counters(&self) -> Vec<(&'static str, u64)> {
        let mut counters = self.driver.lock().engine.shared.counters.clone();
        counters.socket_overruns = self.driver.socket.drops();
        counters.named()
    }
}

pub(super) fn check_port(port: u8) -> Result<()> {
    require(port == 1, "the soft device has only port 1")
}

impl Drop for Device {
    fn drop(&mut self) {
        self.driver.stop();
        // A panic in the thread has been printed already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
