//! The rule tests' fixture: queue pairs made with the C functions, with nothing in between to prevent a
//! mistake.
//!
//! A case is a short process, so nothing is ever freed and every pointer stays valid.

#![allow(unsafe_code)]

pub use libc::{EBUSY, EFAULT, EINVAL, ENODATA, ENOMEM, EOPNOTSUPP};
pub use rdmakit_test_adapter::abi::*;
pub use rdmakit_test_adapter::exports::*;
use std::ffi::c_int;
pub use std::ptr::null_mut;
use std::time::{Duration, Instant};

pub const SIZE: usize = 16 << 10;
pub const DEPTH: u32 = 4;
pub const ALL_ACCESS: u32 =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
pub const TO_INIT: c_int = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
pub const TO_RTR: c_int = IBV_QP_STATE
    | IBV_QP_AV
    | IBV_QP_PATH_MTU
    | IBV_QP_DEST_QPN
    | IBV_QP_RQ_PSN
    | IBV_QP_MAX_DEST_RD_ATOMIC
    | IBV_QP_MIN_RNR_TIMER;
pub const TO_RTS: c_int = IBV_QP_STATE
    | IBV_QP_SQ_PSN
    | IBV_QP_TIMEOUT
    | IBV_QP_RETRY_CNT
    | IBV_QP_RNR_RETRY
    | IBV_QP_MAX_QP_RD_ATOMIC;

/// The object, or the `errno` that came with null.
pub fn made<T>(pointer: *mut T) -> Result<*mut T, c_int> {
    if pointer.is_null() { Err(std::io::Error::last_os_error().raw_os_error().unwrap()) } else { Ok(pointer) }
}

pub fn read<T: Copy>(pointer: *mut T) -> T {
    // SAFETY: the cases pass only what the adapter has made and they have not destroyed.
    unsafe { *pointer }
}

pub fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// An open context with a protection domain, a completion channel and a completion queue.
pub struct Device {
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
    pub channel: *mut ibv_comp_channel,
    pub cq: *mut ibv_cq,
}

impl Device {
    pub fn open(index: usize) -> Self {
        // SAFETY: the cases name only devices that their profiles have.
        let context = ibv_open_device(unsafe { *ibv_get_device_list(null_mut()).add(index) });
        let channel = ibv_create_comp_channel(context);
        Self {
            context,
            pd: ibv_alloc_pd(context),
            channel,
            cq: ibv_create_cq(context, 64, null_mut(), channel, 0),
        }
    }

    pub fn register(&self, access: u32) -> Result<*mut ibv_mr, c_int> {
        // SAFETY: the memory is never freed.
        made(unsafe { ibv_reg_mr(self.pd, vec![0u64; SIZE / 8].leak().as_mut_ptr().cast(), SIZE, access) })
    }

    pub fn create_qp(&self, adjust: impl FnOnce(&mut ibv_qp_init_attr)) -> Result<*mut ibv_qp, c_int> {
        let cap =
            ibv_qp_cap { max_send_wr: DEPTH, max_recv_wr: DEPTH, max_inline_data: 16, ..Default::default() };
        let mut attr = ibv_qp_init_attr {
            send_cq: self.cq,
            recv_cq: self.cq,
            cap,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        adjust(&mut attr);
        // SAFETY: `attr` is ours.
        made(unsafe { ibv_create_qp(self.pd, &mut attr) })
    }

    pub fn extended(&self) -> verbs_context {
        assert_eq!(read(self.context).abi_compat, usize::MAX);
        read(self.context.wrapping_byte_sub(std::mem::offset_of!(verbs_context, context)).cast())
    }

    pub fn port(&self) -> ibv_port_attr {
        let mut attr = ibv_port_attr::default();
        // SAFETY: `attr` is ours.
        assert_eq!(unsafe { ibv_query_port(self.context, 1, &mut attr) }, 0);
        attr
    }

    pub fn gids(&self) -> Vec<ibv_gid_entry> {
        let mut table = [ibv_gid_entry::default(); 8];
        // SAFETY: the sizes are the table's.
        let count = unsafe {
            _ibv_query_gid_table(self.context, table.as_mut_ptr(), 8, 0, size_of::<ibv_gid_entry>())
        };
        table[..count.try_into().unwrap()].to_vec()
    }

    /// What `ibv_poll_cq` returns for one entry, and that entry.
    pub fn try_poll(&self) -> (c_int, ibv_wc) {
        let mut wc = ibv_wc::default();
        // SAFETY: `wc` has room for one completion.
        (unsafe { read(self.context).ops__poll_cq.unwrap()(self.cq, 1, &mut wc) }, wc)
    }

    pub fn poll(&self) -> ibv_wc {
        eventually(|| Some(self.try_poll()).filter(|&(count, _)| count == 1)).1
    }

    pub fn arm(&self) {
        // SAFETY: the call takes no memory.
        assert_eq!(unsafe { read(self.context).ops__req_notify_cq.unwrap()(self.cq, 0) }, 0);
    }

    /// Takes an event from the channel, and does not acknowledge it.
    pub fn cq_event(&self) {
        await_readable(read(self.channel).fd);
        let mut cq = null_mut();
        // SAFETY: both places are ours.
        assert_eq!((unsafe { ibv_get_cq_event(self.channel, &mut cq, &mut null_mut()) }, cq), (0, self.cq));
    }

    /// Takes an asynchronous event, and does not acknowledge it.
    pub fn async_event(&self) -> ibv_async_event {
        await_readable(read(self.context).async_fd);
        let mut event = ibv_async_event::default();
        // SAFETY: `event` is ours.
        assert_eq!(unsafe { ibv_get_async_event(self.context, &mut event) }, 0);
        event
    }
}

fn await_readable(fd: c_int) {
    let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: the one entry is ours.
    assert_eq!(unsafe { libc::poll(&mut entry, 1, 30_000) }, 1);
}

pub struct End {
    pub device: Device,
    pub qp: *mut ibv_qp,
    pub mr: *mut ibv_mr,
    /// The attributes that the next transitions will pass.
    pub attr: ibv_qp_attr,
}

impl End {
    pub fn new(device: Device) -> Self {
        let (qp, mr) = (device.create_qp(|_| {}).unwrap(), device.register(ALL_ACCESS).unwrap());
        Self { device, qp, mr, attr: Default::default() }
    }

    /// Chooses attributes with which this end would reach `peer`.
    pub fn aim_at(&mut self, peer: &Self) {
        let (ours, theirs) = (self.device.gids().pop().unwrap(), peer.device.gids().pop().unwrap());
        let grh = ibv_global_route {
            dgid: theirs.gid,
            sgid_index: ours.gid_index as u8,
            hop_limit: 64,
            ..Default::default()
        };
        let port = peer.device.port();
        let is_global = (port.link_layer == IBV_LINK_LAYER_ETHERNET).into();
        self.attr = ibv_qp_attr {
            ah_attr: ibv_ah_attr { grh, dlid: port.lid, is_global, port_num: 1, ..Default::default() },
            port_num: 1,
            qp_access_flags: ALL_ACCESS,
            path_mtu: IBV_MTU_1024,
            dest_qp_num: read(peer.qp).qp_num,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 12,
            // Over two seconds in all, so that a busy machine does not use the retries up.
            timeout: 16,
            retry_cnt: 7,
            ..Default::default()
        };
    }

    /// For a case that expects the retries to run out.
    pub fn give_up_soon(&mut self) {
        (self.attr.timeout, self.attr.retry_cnt) = (14, 1);
    }

    pub fn modify(&self, qp_state: u32, mask: c_int) -> c_int {
        // SAFETY: the attributes are ours.
        unsafe { ibv_modify_qp(self.qp, &mut ibv_qp_attr { qp_state, ..self.attr }, mask) }
    }

    /// Moves the queue pair to INIT, and returns the outcome of the move to RTR.
    pub fn try_rtr(&self) -> c_int {
        assert_eq!(self.modify(IBV_QPS_INIT, TO_INIT), 0);
        self.modify(IBV_QPS_RTR, TO_RTR)
    }

    pub fn connect(&self) {
        assert_eq!((self.try_rtr(), self.modify(IBV_QPS_RTS, TO_RTS)), (0, 0));
    }

    pub fn entry(&self, length: u32) -> *mut ibv_sge {
        let mr = read(self.mr);
        Box::leak(Box::new(ibv_sge { addr: mr.addr.expose_provenance() as u64, length, lkey: mr.lkey }))
    }

    /// A signalled request for the first `length` bytes of both ends' regions.
    pub fn request(&self, opcode: u32, length: u32, peer: &Self) -> ibv_send_wr {
        let remote = read(peer.mr);
        ibv_send_wr {
            opcode,
            sg_list: self.entry(length),
            num_sge: 1,
            send_flags: IBV_SEND_SIGNALED,
            wr__atomic__remote_addr: remote.addr.addr() as u64,
            wr__atomic__compare_add: both_halves(remote.rkey),
            wr__atomic__rkey: remote.rkey,
            ..Default::default()
        }
    }

    pub fn write(&self, length: u32, peer: &Self) -> ibv_send_wr {
        self.request(IBV_WR_RDMA_WRITE, length, peer)
    }

    pub fn post(&self, mut wr: ibv_send_wr) -> c_int {
        let mut bad = null_mut();
        // SAFETY: the request's lists and inline data are never freed.
        let code = unsafe { read(self.device.context).ops__post_send.unwrap()(self.qp, &mut wr, &mut bad) };
        assert_eq!(code == 0, bad.is_null());
        code
    }

    pub fn post_recv(&self, length: u32) -> c_int {
        let mut wr = ibv_recv_wr { sg_list: self.entry(length), num_sge: 1, ..Default::default() };
        // SAFETY: the request is ours.
        unsafe { read(self.device.context).ops__post_recv.unwrap()(self.qp, &mut wr, &mut null_mut()) }
    }

    /// Posts a request and gives its completion's status.
    pub fn outcome(&self, wr: ibv_send_wr) -> u32 {
        assert_eq!(self.post(wr), 0);
        self.device.poll().status
    }
}

/// `key` in both halves of a word, so that a read or a write finds it whatever the byte order.
pub fn both_halves(key: u32) -> u64 {
    u64::from(key) << 32 | u64::from(key)
}

/// Two ends in RESET, aimed at each other.
pub fn aimed(mut a: End, mut b: End) -> (End, End) {
    a.aim_at(&b);
    b.aim_at(&a);
    (a, b)
}

pub fn unconnected() -> (End, End) {
    aimed(End::new(Device::open(0)), End::new(Device::open(0)))
}

pub fn pair_with(adjust: impl FnOnce(&mut End, &mut End)) -> (End, End) {
    let (mut a, mut b) = unconnected();
    adjust(&mut a, &mut b);
    a.connect();
    b.connect();
    (a, b)
}

pub fn pair() -> (End, End) {
    pair_with(|_, _| {})
}
