//! The test adapter's devices and contexts, and its answers to queries about devices, ports and GIDs.

use super::events::Events;
use super::{Handle, Nic, Owned};
use crate::abi::*;
use crate::port::Port;
use crate::profile::{Fabric, Profile};
use crate::rule::{Rule, Verb};
use crate::settings::{PortState, Settings};
use nix::errno::Errno;
use std::mem::offset_of;

pub(super) const DEVICE_MEMORY: usize = 128 << 10;
pub(super) const CLOCK_KHZ: u64 = 156_250;
/// The capacity of the engine's tables.
const MAX_OBJECTS: u32 = 1 << 16;

pub(super) struct Context {
    _raw: Owned<verbs_context>,
    pub(super) device: usize,
    pub(super) events: Events<ibv_async_event>,
}

fn text<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().filter(|_| index < N - 1).unwrap_or(0))
}

pub(super) fn mtu_code(bytes: u32) -> u32 {
    bytes.ilog2() - 7
}

/// The `ibv_device` of a profile's device. Its sysfs paths are empty, so no real device's files are read.
pub(super) fn describe(Settings { profile, rails, .. }: &Settings, index: usize) -> ibv_device {
    let (node_type, transport_type) = match profile.fabric {
        Fabric::Efa => (IBV_NODE_UNSPECIFIED, IBV_TRANSPORT_UNSPECIFIED),
        _ => (IBV_NODE_CA, IBV_TRANSPORT_IB),
    };
    let name = rails.device_name(index).unwrap_or_else(|| profile.devices[index].name.into());
    let (name, dev_name) = (text(&name), text(&format!("uverbs{index}")));
    ibv_device { node_type, transport_type, name, dev_name, ..Default::default() }
}

impl Nic {
    pub(crate) fn profile(&self) -> &'static Profile {
        self.settings.profile
    }

    pub(crate) fn devices(&self) -> impl Iterator<Item = *mut ibv_device> {
        self.devices.iter().map(Owned::get)
    }

    fn device_index(&self, device: Handle) -> Verb<usize> {
        let index = self.devices().position(|known| device == known.into());
        index.ok_or_else(|| Rule::Handle.refuse(Errno::EINVAL, "not a listed device"))
    }

    pub(crate) fn guid(&self, device: Handle) -> Verb<u64> {
        Ok(self.ports[self.device_index(device)?].guid().to_be())
    }

    /// Opens a device. `raw` holds the functions.
    pub(crate) fn open(&mut self, device: Handle, mut raw: verbs_context) -> Verb<*mut ibv_context> {
        let (index, events) = (self.device_index(device)?, Events::new()?);
        let context = &mut raw.context;
        (context.device, context.cmd_fd, context.async_fd) = (device.pointer(), -1, events.fd());
        context.num_comp_vectors = 1;
        let raw = Owned::new(raw);
        let pointer = raw.get().wrapping_byte_add(offset_of!(verbs_context, context)).cast();
        Ok(self.contexts.insert(pointer, Context { _raw: raw, device: index, events }))
    }

    /// Closes a context. Objects left on it stop working and their structs leak, as with libibverbs.
    pub(crate) fn close(&mut self, context: Handle) -> Verb {
        while let Some(qp) = self.qps.find(|qp| qp.context == context) {
            self.remove_qp(qp)?;
        }
        while let Some(region) = self.regions.find(|region| region.context == context) {
            self.deregister(region)?;
        }
        self.contexts.remove(context).map(drop)
    }

    pub(crate) fn port(&mut self, context: Handle, number: u32) -> Verb<&Port> {
        let device = self.contexts.get(context)?.device;
        if number == 1 { Ok(&self.ports[device]) } else { Err(Errno::EINVAL) }
    }

    pub(crate) fn device_attr(&mut self, context: Handle) -> Verb<ibv_device_attr_ex> {
        let (profile, guid) = (self.profile(), self.port(context, 1)?.guid().to_be());
        let orig_attr = ibv_device_attr {
            fw_ver: text("test-adapter"),
            node_guid: guid,
            sys_image_guid: guid,
            max_mr_size: u64::MAX,
            page_size_cap: !0xfff,
            vendor_id: profile.vendor,
            vendor_part_id: profile.part,
            max_qp: profile.max_qps,
            max_qp_wr: profile.max_depth,
            max_sge: 1,
            max_sge_rd: 1,
            max_cq: MAX_OBJECTS,
            max_cqe: profile.max_cq_entries,
            max_mr: MAX_OBJECTS,
            max_pd: MAX_OBJECTS,
            max_qp_rd_atom: profile.responder_resources.into(),
            max_res_rd_atom: profile.max_qps * u32::from(profile.responder_resources),
            max_qp_init_rd_atom: profile.initiator_depth.into(),
            atomic_cap: if profile.atomics { IBV_ATOMIC_HCA } else { IBV_ATOMIC_NONE },
            max_pkeys: profile.pkey_slots,
            phys_port_cnt: 1,
            ..Default::default()
        };
        // Only a profile that has all these features offers the extended query.
        Ok(ibv_device_attr_ex {
            orig_attr,
            odp_caps__general_caps: IBV_ODP_SUPPORT,
            odp_caps__per_transport_caps__rc_odp_caps: IBV_ODP_SUPPORT_SEND
                | IBV_ODP_SUPPORT_RECV
                | IBV_ODP_SUPPORT_WRITE
                | IBV_ODP_SUPPORT_READ
                | IBV_ODP_SUPPORT_ATOMIC,
            completion_timestamp_mask: u64::MAX >> 1,
            hca_core_clock: CLOCK_KHZ,
            max_dm_size: DEVICE_MEMORY as u64,
            phys_port_cnt_ex: 1,
            ..Default::default()
        })
    }

    pub(crate) fn port_attr(&mut self, context: Handle, number: u8) -> Verb<ibv_port_attr> {
        const POLLING: u8 = 2;
        const DISABLED: u8 = 3;
        const LINK_UP: u8 = 5;
        let (settings, profile) = (self.settings, self.profile());
        let port = self.port(context, number.into())?;
        let (state, phys_state) = match port.state {
            PortState::Down => (IBV_PORT_DOWN, if port.is_infiniband() { POLLING } else { DISABLED }),
            PortState::Init => (IBV_PORT_INIT, LINK_UP),
            PortState::Active => (IBV_PORT_ACTIVE, LINK_UP),
        };
        let roce = profile.fabric == Fabric::Roce;
        Ok(ibv_port_attr {
            state,
            phys_state,
            max_mtu: IBV_MTU_4096,
            active_mtu: mtu_code(settings.mtu),
            gid_tbl_len: profile.gid_slots.into(),
            port_cap_flags: if roce { IBV_PORT_IP_BASED_GIDS } else { 0 },
            max_msg_sz: if profile.reports_max_message { profile.max_message } else { 0 },
            pkey_tbl_len: profile.pkey_slots,
            lid: port.lid(),
            // The subnet manager is on host 255.
            sm_lid: if port.lid() == 0 { 0 } else { port.lid() | 0xff },
            max_vl_num: 1,
            // 1X SDR, or 4X EDR.
            active_width: if profile.moves_data { 1 } else { 2 },
            active_speed: if profile.moves_data { 1 } else { 32 },
            link_layer: match profile.fabric {
                Fabric::Roce => IBV_LINK_LAYER_ETHERNET,
                Fabric::Infiniband => IBV_LINK_LAYER_INFINIBAND,
                Fabric::Efa => IBV_LINK_LAYER_UNSPECIFIED,
            },
            flags: if roce || settings.grh_required { IBV_QPF_GRH_REQUIRED } else { 0 },
            ..Default::default()
        })
    }

    /// The true rate of all the port's links before line coding, in units of 100 Mb/s.
    pub(crate) fn port_speed(&mut self, context: Handle, number: u32) -> Verb<u64> {
        const SDR: f64 = 25.0;
        let (settings, profile) = (self.settings, self.profile());
        self.port(context, number)?;
        // Of the drivers that the profiles stand for, only mlx5 has the call.
        if profile.vendor != Profile::CONNECTX_ROCE.vendor {
            return Err(Errno::EOPNOTSUPP);
        }
        Ok((SDR * f64::from(settings.bond) * 100.0 / settings.reports).round() as u64)
    }

    /// An empty slot is `ENODATA` on RoCE, and elsewhere holds the subnet prefix alone.
    pub(crate) fn gid_entry(&mut self, context: Handle, number: u32, index: u32) -> Verb<ibv_gid_entry> {
        let profile = self.profile();
        let (port, roce) = (self.port(context, number)?, profile.fabric == Fabric::Roce);
        let mut entry = ibv_gid_entry { gid_index: index, port_num: number, ..Default::default() };
        match port.gid(index) {
            Some((gid, gid_type)) => (entry.gid.raw, entry.gid_type) = (gid.octets(), gid_type as u32),
            None if index >= profile.gid_slots.into() => return Err(Errno::EINVAL),
            None if roce => return Err(Errno::ENODATA),
            None => entry.gid.raw[..8].copy_from_slice(&port.subnet_prefix().to_be_bytes()),
        }
        if roce {
            entry.ndev_ifindex = nix::net::if_::if_nametoindex("lo").unwrap_or(0);
        }
        Ok(entry)
    }
}
