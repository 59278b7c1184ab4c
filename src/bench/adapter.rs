//! Opens the device, port and GID that a path starts from, and checks the port's health during a run.

use super::memory::OpenGpus;
use crate::host::counters::{Sample, SampledPort, Sampler};
use crate::host::inventory::SOFT;
use crate::host::priorities::Priorities;
use crate::host::tree::Node;
use crate::host::{self, DeviceKind, Disclosure, net, process};
use crate::model::gpu::{Gpu, GpuChoice};
use crate::model::{Fault, Host, Op, Plan, Service};
use crate::name::Name;
use crate::path::Path;
use parking_lot::Mutex;
use rdmakit_verbs::{
    Access, AsyncEvent, Context, Device, Gid, GidType, PortAttr, PortState, ProtectionDomain, ROCE_V2_PORT,
    SoftConfig, Transport,
};
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

/// An environment variable. Any value makes the soft device send each packet by itself.
const NO_OFFLOAD_VARIABLE: &str = "RDMAKIT_NO_GSO";

/// The UDP port that the soft device listens on for a soft peer, unless that is taken.
const SOFT_PORT: u16 = 18_520;

/// The most devices that one session may open. Each address of the soft device counts, and has a thread.
const MAX_OPEN: usize = 64;

const WENT_DOWN: Fault = Fault::PortDown { at_start: false };

/// The device, port, GID and partition that one end of a path uses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortSelection {
    pub device: Name,
    pub port: u8,
    pub gid: Gid,
    pub gid_type: GidType,
    pub gid_index: u8,
    pub pkey_index: u16,
    /// Whether the peer is a soft device. If not, a soft device here must listen on RoCE's own UDP port.
    pub peer_is_soft: bool,
}

impl PortSelection {
    pub fn of(path: &Path, host: Host) -> Self {
        let end = &path.ends[host];
        Self {
            device: end.port.device.clone(),
            port: end.port.number,
            gid: end.gid.gid,
            gid_type: end.gid.gid_type,
            gid_index: end.gid.index,
            pkey_index: end.pkey_index,
            peer_is_soft: path.ends[host.other()].port.kind == DeviceKind::Soft,
        }
    }
}

/// An open, active port that is ready for queue pairs.
#[derive(Clone)]
pub struct Adapter {
    pub(super) context: Context,
    pub(super) pd: ProtectionDomain,
    pub(super) kind: DeviceKind,
    pub(super) attr: PortAttr,
    pub(super) netdev: Option<Name>,
    /// The port's selection, updated with the index that its GID has now.
    pub(super) at: PortSelection,
}

/// The devices that one session has opened, each with a protection domain of the session's own.
#[derive(Default)]
pub struct Adapters {
    open: HashMap<(Name, Option<SocketAddr>), (Context, ProtectionDomain)>,
    /// The ports and GIDs that this session has seen working.
    were_active: HashSet<(Name, u8, Gid)>,
    disclosure: Disclosure,
    gpus: OpenGpus,
    shared: Option<SharedContexts>,
    leaves_soft_port: bool,
}

/// Devices that many sessions use through one context each, since a context takes descriptors and a part of
/// the adapter. The soft device is left out, as its one socket would overflow.
#[derive(Clone, Default)]
pub struct SharedContexts(Arc<Mutex<HashMap<Name, Context>>>);

impl SharedContexts {
    fn open(&self, name: &Name) -> Result<Context, Fault> {
        let mut contexts = self.0.lock();
        let context = contexts.get(name).cloned().map_or_else(|| open(name, None, false), Ok)?;
        Ok(contexts.entry(name.clone()).or_insert(context).clone())
    }
}

impl Adapters {
    pub fn sharing(self, shared: Option<SharedContexts>) -> Self {
        Self { shared, ..self }
    }

    /// For traffic beside a test, which must leave the soft device's usual UDP port to that test.
    pub fn on_any_udp_port() -> Self {
        Self { leaves_soft_port: true, ..Self::default() }
    }

    /// For a server's session, whose client may use only what it is allowed to see.
    pub fn limited_to(disclosure: Disclosure) -> Self {
        Self { disclosure, ..Self::default() }
    }

    /// Opens a GPU for the rest of the session, and finds how the port `at` can register its memory.
    pub fn open_gpu(&mut self, at: &PortSelection, choice: GpuChoice) -> Result<Gpu, Fault> {
        let adapter = self.attach(at)?;
        self.gpus.open(&adapter, choice.into())
    }

    /// Opens the device unless it is open, and checks that the port is active and still has the GID.
    pub fn attach(&mut self, at: &PortSelection) -> Result<Adapter, Fault> {
        let udp_port = if at.peer_is_soft { 0 } else { ROCE_V2_PORT };
        let soft = (at.device.as_str() == SOFT).then(|| SocketAddr::new(at.gid.ip(), udp_port));
        let key = (at.device.clone(), soft);
        if !self.open.contains_key(&key) {
            let refused = |why| Err(Fault::Refused { why });
            if self.open.len() >= MAX_OPEN {
                return refused(format!("one session may open at most {MAX_OPEN} devices"));
            } else if soft.is_some_and(|address| !self.disclosure.offers_soft_on(address.ip())) {
                return refused(format!("the open server does not offer soft on {}", at.gid.ip()));
            }
            let shared = self.shared.as_ref().filter(|_| soft.is_none());
            let context = shared.map_or_else(
                || open(&at.device, soft, self.leaves_soft_port),
                |shared| shared.open(&at.device),
            )?;
            let pd = context.alloc_pd()?;
            self.open.insert(key.clone(), (context, pd));
        }
        let (context, pd) = self.open[&key].clone();
        // Discard earlier events, which do not concern the run that is about to start.
        while context.poll_event()?.is_some() {}
        let attr = context.query_port(at.port)?;
        let identity = (at.device.clone(), at.port, at.gid);
        if attr.state != PortState::Active {
            return Err(Fault::PortDown { at_start: !self.were_active.contains(&identity) });
        }
        // An address can come back in another slot after a link flap.
        let mut table = context.gid_table(at.port)?;
        table.retain(|entry| entry.gid == at.gid && entry.gid_type == at.gid_type);
        let entry = table.iter().min_by_key(|entry| entry.index != at.gid_index).ok_or(Fault::GidGone)?;
        self.were_active.insert(identity);
        let at = PortSelection { gid_index: entry.index, ..at.clone() };
        let netdev = entry.ifindex.and_then(net::interface_name);
        Ok(Adapter { kind: host::kind_of(&context), context, pd, attr, netdev, at })
    }
}

fn open(name: &Name, soft: Option<SocketAddr>, leaves_soft_port: bool) -> Result<Context, Fault> {
    if let Some(address) = soft {
        let mut config = SoftConfig::new(address);
        // Switches hash the destination port too, so only on the same one does a label take the same path
        // each time. RoCE's own port will not do, since an adapter keeps what arrives there from the kernel.
        let usual = SocketAddr::new(address.ip(), SOFT_PORT);
        let has_switches = address.port() == 0 && !address.ip().is_loopback();
        if has_switches && !leaves_soft_port && std::net::UdpSocket::bind(usual).is_ok() {
            config.address = usual;
        }
        config.offload = std::env::var_os(NO_OFFLOAD_VARIABLE).is_none();
        let opened = Context::open_soft(&config).or_else(|_| {
            config.address = address;
            Context::open_soft(&config)
        });
        return opened.map_err(|error| match error.raw_os_error() {
            Some(libc::EADDRINUSE) => Fault::Unsupported {
                what: format!(
                    "soft needs UDP {address} to talk to another kind of device, and something else has \
                     that port"
                ),
            },
            _ => error.into(),
        });
    }
    let device = Device::list()?.into_iter().find(|device| Name::new(device.name()) == *name);
    Ok(device.ok_or_else(|| Fault::DeviceGone { device: name.clone() })?.open()?)
}

impl Adapter {
    pub fn active_mtu(&self) -> rdmakit_verbs::Mtu {
        self.attr.active_mtu
    }

    pub fn most_reads(&self) -> u8 {
        self.context.attr().max_responder_resources
    }

    /// Whether NVIDIA (Mellanox) made the device.
    pub fn is_connectx(&self) -> bool {
        [0x02c9, 0x15b3].contains(&self.context.attr().vendor_id)
    }

    /// The reliable service that the device has.
    pub(super) fn reliable_service(&self) -> Service {
        if matches!(self.context.query_srd(), Ok(Some(_))) { Service::Srd } else { Service::Rc }
    }

    pub fn deepest_queue(&self) -> u32 {
        self.context.attr().max_queue_depth
    }

    /// The access for the buffer of this end's own requests. iWARP answers a read with a write into it.
    pub(super) fn sink_access(&self, plan: &Plan) -> Access {
        let reads = plan.op == Op::Read || plan.reads_back();
        if reads && self.context.attr().transport == Transport::Iwarp {
            Access::REMOTE_WRITE
        } else {
            Access::NONE
        }
    }

    /// What is wrong with the port, if anything. Ask this when requests have failed at either end.
    pub fn fault(&self) -> Option<Fault> {
        self.check_health().err()
    }

    /// Replaces `fault` with `Fault::Memlock` if a run that pins `wanted` bytes exceeds the memlock limit.
    pub(super) fn or_memlock(&self, fault: Fault, wanted: u64) -> Fault {
        let needed = (process::pinned_bytes() + wanted).next_multiple_of(1 << 10);
        match (&fault, process::memlock_limit().filter(|_| self.kind != DeviceKind::Soft)) {
            (Fault::Verb { errno: Some(libc::ENOMEM | libc::EPERM), .. }, Some(allowed))
                if needed > allowed =>
            {
                Fault::Memlock { needed, allowed }
            }
            _ => fault,
        }
    }

    /// The PFC and DSCP map of an adapter's interface.
    pub fn priorities(&self) -> Option<Priorities> {
        Priorities::under(self.netdev.as_ref().filter(|_| self.kind == DeviceKind::Adapter)?)
    }

    /// Samples the port's counters, without those that `disclosure` withholds.
    pub fn counters(&self, disclosure: Disclosure) -> Sample {
        let (root, device) = (Node::this_machine(), self.at.device.clone());
        let port = SampledPort { device, number: self.at.port, netdev: self.netdev.clone() };
        let sample = match self.context.soft_counters() {
            Some(own) => Sample::of_soft(&root, &own),
            None => Sampler::new(root, vec![port]).sample().remove(0),
        };
        disclosure.counters(sample, self.kind)
    }

    /// Reads the asynchronous events, and fails if one of them spoils a run on this port.
    pub(super) fn check_events(&self) -> Result<(), Fault> {
        while let Some(event) = self.context.poll_event()? {
            match event {
                AsyncEvent::PortDown(port) if port == self.at.port => return Err(WENT_DOWN),
                AsyncEvent::DeviceFatal => return Err(Fault::DeviceFatal),
                _ => {}
            }
        }
        Ok(())
    }

    /// As `check_events`, but also queries the port, since not every driver raises an event.
    pub(super) fn check_health(&self) -> Result<(), Fault> {
        self.check_events()?;
        let down = self.context.query_port(self.at.port).is_ok_and(|port| port.state != PortState::Active);
        if down { Err(WENT_DOWN) } else { Ok(()) }
    }
}
