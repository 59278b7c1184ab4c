//! Connecting through librdmacm, which supplies the attributes for queue pairs that this library makes.

use super::abi::*;
use super::ece::{self, EceCalls};
use super::library::CmLibrary;
use super::{Qp, Raw, check, set_nonblocking, text};
use crate::error::require;
use crate::{Error, Gid, QpNumber, QpType, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::ptr;
use std::time::{Duration, Instant};

/// The code for 0.64 ms. librdmacm's own choice is 655 ms.
const MIN_RNR_TIMER: u8 = 12;

struct Channel {
    raw: Raw<rdma_event_channel>,
    library: &'static CmLibrary,
}

impl Channel {
    fn new() -> Result<Self> {
        let library = CmLibrary::get()?;
        // SAFETY: the call has no preconditions.
        let raw = Raw::new("rdma_create_event_channel", unsafe { (library.rdma_create_event_channel)() });
        let raw = raw.map_err(|error| match error.raw_os_error() {
            Some(libc::ENODEV | libc::ENOENT) => Error::NoCm,
            _ => error,
        })?;
        let channel = Self { raw, library };
        set_nonblocking(channel.fd())?;
        Ok(channel)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its one identifier has been destroyed.
        unsafe { (self.library.rdma_destroy_event_channel)(self.raw.get()) };
    }
}

/// A copy of a librdmacm event that has already been acknowledged.
struct Event {
    kind: u32,
    status: c_int,
    id: *mut rdma_cm_id,
    /// The initiator depth and the responder resources that the peer can match.
    reads: (u8, u8),
    /// Where the peer's UD queue pair is, in the answer to a request for one.
    datagram_peer: rdma_ud_param,
}

/// An `rdma_cm_id`. Each has an event channel of its own, so that its events never wait behind another's.
pub(crate) struct Id {
    raw: Raw<rdma_cm_id>,
    channel: Channel,
    /// The read depths in the peer's request, if the peer started this connection.
    requested: Option<(u8, u8)>,
    /// Whether the identifier is for a UD queue pair, and so in librdmacm's UDP port space.
    datagrams: bool,
    /// How often the connection's packets are sent again.
    pub(crate) retries: u8,
}

impl Id {
    fn new(datagrams: bool) -> Result<Self> {
        let port_space = if datagrams { RDMA_PS_UDP } else { RDMA_PS_TCP };
        let (channel, mut raw) = (Channel::new()?, ptr::null_mut());
        // SAFETY: the channel is open, and the call writes only the pointer.
        let code = unsafe {
            (channel.library.rdma_create_id)(channel.raw.get(), &mut raw, ptr::null_mut(), port_space)
        };
        check("rdma_create_id", code)?;
        Ok(Self { raw: Raw::new("rdma_create_id", raw)?, channel, requested: None, datagrams, retries: 7 })
    }

    fn set_tos(&mut self, tos: Option<u8>) -> Result<()> {
        let Some(mut tos) = tos else { return Ok(()) };
        let (set, value) = (self.channel.library.rdma_set_option, (&raw mut tos).cast());
        // SAFETY: the call reads the one byte.
        check("rdma_set_option", unsafe { set(self.raw.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, value, 1) })
    }

    pub(crate) fn listen(address: SocketAddr, tos: Option<u8>, datagrams: bool) -> Result<Self> {
        let mut id = Self::new(datagrams)?;
        id.set_tos(tos)?;
        let (library, address) = (id.channel.library, SockaddrStorage::from(address));
        // SAFETY: the identifier is alive, and the address is whole.
        unsafe {
            check("rdma_bind_addr", (library.rdma_bind_addr)(id.raw.get(), address.as_ptr()))?;
            check("rdma_listen", (library.rdma_listen)(id.raw.get(), 1024))?;
        }
        Ok(id)
    }

    pub(crate) fn next_request(&mut self, timeout: Duration) -> Result<Option<Self>> {
        let channel = Channel::new()?;
        let migrate = channel.library.rdma_migrate_id.ok_or(Error::unsupported("rdma_migrate_id"))?;
        let Some(event) = await_request(timeout, |left| self.next_event(left))? else { return Ok(None) };
        let (raw, datagrams) = (Raw::new("rdma_get_cm_event", event.id)?, self.datagrams);
        let id = Self { raw, channel, requested: Some(event.reads), datagrams, retries: 7 };
        // SAFETY: a request brings a new identifier, which is ours, and whose one event is acknowledged.
        check("rdma_migrate_id", unsafe { migrate(id.raw.get(), id.channel.raw.get()) })?;
        Ok(Some(id))
    }

    pub(crate) fn resolve(
        from: Option<IpAddr>,
        to: SocketAddr,
        tos: Option<u8>,
        timeout: Duration,
        datagrams: bool,
    ) -> Result<Self> {
        let mut id = Self::new(datagrams)?;
        id.set_tos(tos)?;
        let (from, to) =
            (from.map(|ip| SockaddrStorage::from(SocketAddr::new(ip, 0))), SockaddrStorage::from(to));
        let from = from.as_ref().map_or(ptr::null(), SockaddrLike::as_ptr);
        let (library, millis) =
            (id.channel.library, c_int::try_from(timeout.as_millis()).unwrap_or(c_int::MAX));
        // SAFETY: the identifier is alive, and the addresses are whole.
        check("rdma_resolve_addr", unsafe {
            (library.rdma_resolve_addr)(id.raw.get(), from, to.as_ptr(), millis)
        })?;
        id.expect("rdma_resolve_addr", &[RDMA_CM_EVENT_ADDR_RESOLVED], timeout)?;
        // SAFETY: the identifier is alive.
        check("rdma_resolve_route", unsafe { (library.rdma_resolve_route)(id.raw.get(), millis) })?;
        id.expect("rdma_resolve_route", &[RDMA_CM_EVENT_ROUTE_RESOLVED], timeout)?;
        Ok(id)
    }

    /// The device's name, its port and our GID.
    pub(crate) fn local_end(&self) -> (String, u8, Gid) {
        // SAFETY: the identifier is alive, and librdmacm keeps its device open.
        unsafe {
            let id = self.raw.get();
            let name = (*id).verbs.as_ref().map(|context| text(&(*context.device).name));
            (name.unwrap_or_default(), (*id).port_num, super::port::gid((*id).sgid))
        }
    }

    pub(crate) fn peer(&self) -> Option<IpAddr> {
        // SAFETY: the identifier is alive, and the storage holds an address of any family.
        let address =
            unsafe { SockaddrStorage::from_raw((&raw const (*self.raw.get()).destination).cast(), None) }?;
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
        v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().to_canonical()))
    }

    pub(crate) fn bound_port(&self) -> u16 {
        // SAFETY: the identifier is alive, and both address families keep the port in the same place.
        u16::from_be(unsafe { (*(&raw const (*self.raw.get()).source).cast::<libc::sockaddr_in>()).sin_port })
    }

    pub(crate) fn connect(&mut self, qp: &mut Qp, reads: u8, timeout: Duration) -> Result<()> {
        let fits = if self.datagrams { matches!(qp.kind, QpType::Ud { .. }) } else { qp.kind == QpType::Rc };
        require(fits, "librdmacm connects only RC queue pairs here")?;
        require(
            qp.pd.context.name() == self.local_end().0,
            "the queue pair is on another device than the route",
        )?;
        let (library, attr) = (self.channel.library, qp.pd.context.attr());
        let most = self.requested.unwrap_or((u8::MAX, u8::MAX));
        let mut params = rdma_conn_param {
            initiator_depth: reads.min(attr.max_initiator_depth).min(most.0),
            responder_resources: reads.min(attr.max_responder_resources).min(most.1),
            retry_count: self.retries,
            rnr_retry_count: 7,
            // SAFETY: the queue pair is alive.
            srq: unsafe { !(*qp.raw.get()).srq.is_null() }.into(),
            qp_num: qp.number().get(),
            ..Default::default()
        };
        let qkey = self.move_to(IBV_QPS_INIT, qp, &params)?.qkey;
        if self.datagrams {
            return self.introduce(qp, qkey, params, timeout);
        }
        if self.requested.is_some() {
            self.make_ready(qp, &params)?;
            // SAFETY: the identifier is alive, and the parameters hold no pointer.
            check("rdma_accept", unsafe { (library.rdma_accept)(self.raw.get(), &mut params) })?;
            return self.expect("rdma_accept", &[RDMA_CM_EVENT_ESTABLISHED], timeout).map(drop);
        }
        let establish = library.rdma_establish.ok_or(Error::unsupported("rdma_establish"))?;
        ece::propose(&mut Connecting { id: self, qp, params: &params })?;
        // SAFETY: the identifier is alive, and the parameters hold no pointer.
        check("rdma_connect", unsafe { (library.rdma_connect)(self.raw.get(), &mut params) })?;
        let answer = self.expect(
            "rdma_connect",
            &[RDMA_CM_EVENT_CONNECT_RESPONSE, RDMA_CM_EVENT_ESTABLISHED],
            timeout,
        )?;
        // On iWARP the kernel has moved the queue pair itself.
        if answer.kind == RDMA_CM_EVENT_ESTABLISHED {
            return Ok(());
        }
        params.initiator_depth = params.initiator_depth.min(answer.reads.0);
        self.make_ready(qp, &params)?;
        // SAFETY: the identifier is alive.
        check("rdma_establish", unsafe { establish(self.raw.get()) })
    }

    /// For a UD queue pair with librdmacm's `qkey`: tells the client where it is, or asks the server where
    /// its own is. There is no connection, so the server learns nothing of the client.
    fn introduce(
        &mut self,
        qp: &mut Qp,
        qkey: u32,
        mut params: rdma_conn_param,
        timeout: Duration,
    ) -> Result<()> {
        let (library, state) =
            (self.channel.library, |qp_state| ibv_qp_attr { qp_state, ..Default::default() });
        qp.kind = QpType::Ud { qkey };
        // A client that was refused tries again with the same queue pair, which must still be in INIT then.
        let peer = match self.requested {
            Some(_) => None,
            None => {
                // SAFETY: the identifier is alive, and the parameters hold no pointer.
                check("rdma_connect", unsafe { (library.rdma_connect)(self.raw.get(), &mut params) })?;
                Some(self.expect("rdma_connect", &[RDMA_CM_EVENT_ESTABLISHED], timeout)?.datagram_peer)
            }
        };
        qp.modify("ibv_modify_qp to RTR", state(IBV_QPS_RTR), 0)?;
        qp.modify("ibv_modify_qp to RTS", state(IBV_QPS_RTS), IBV_QP_SQ_PSN)?;
        let Some(peer) = peer else {
            // SAFETY: as above.
            return check("rdma_accept", unsafe { (library.rdma_accept)(self.raw.get(), &mut params) });
        };
        qp.kind = QpType::Ud { qkey: peer.qkey };
        qp.aim(peer.ah_attr, QpNumber::new(peer.qp_num))
    }

    /// Moves the queue pair to RTS, once the peer's request or reply has arrived.
    fn make_ready(&mut self, qp: &mut Qp, params: &rdma_conn_param) -> Result<()> {
        let accepting = self.requested.is_some();
        ece::agree_and_move_to_rtr(&mut Connecting { id: self, qp, params }, accepting)?;
        self.move_to(IBV_QPS_RTS, qp, params).map(drop)
    }

    /// Moves the queue pair with the attributes that librdmacm supplies, and returns those.
    fn move_to(&mut self, qp_state: u32, qp: &mut Qp, params: &rdma_conn_param) -> Result<ibv_qp_attr> {
        let init_qp_attr =
            self.channel.library.rdma_init_qp_attr.ok_or(Error::unsupported("rdma_init_qp_attr"))?;
        let (mut attr, mut mask) = (ibv_qp_attr { qp_state, ..Default::default() }, 0);
        // SAFETY: the identifier is alive, and the call writes only the attributes and their mask.
        check("rdma_init_qp_attr", unsafe { init_qp_attr(self.raw.get(), &mut attr, &mut mask) })?;
        (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (params.initiator_depth, params.responder_resources);
        attr.min_rnr_timer = MIN_RNR_TIMER;
        // The access flags are left out, so the peer keeps the rights that the queue pair was made with.
        qp.set("ibv_modify_qp for librdmacm", attr, mask & !IBV_QP_ACCESS_FLAGS).map(|()| attr)
    }

    pub(crate) fn saw_disconnect(&mut self) -> Result<bool> {
        let ends =
            |event: Event| [RDMA_CM_EVENT_DISCONNECTED, RDMA_CM_EVENT_DEVICE_REMOVAL].contains(&event.kind);
        Ok(self.next_event(Duration::ZERO)?.is_some_and(ends))
    }

    fn expect(&mut self, verb: &'static str, kinds: &[u32], timeout: Duration) -> Result<Event> {
        let errno = match self.next_event(timeout)? {
            Some(event) if kinds.contains(&event.kind) => return Ok(event),
            Some(Event { kind: RDMA_CM_EVENT_REJECTED, .. }) => libc::ECONNREFUSED,
            // A request for a UD queue pair is refused with a status of the protocol's own.
            Some(Event { kind: RDMA_CM_EVENT_UNREACHABLE, status: 0.., .. }) => libc::ECONNREFUSED,
            Some(Event { status: status @ ..0, .. }) => status.saturating_abs(),
            Some(_) => libc::ECONNABORTED,
            None => libc::ETIMEDOUT,
        };
        Err(Error::errno(verb, errno))
    }

    fn next_event(&mut self, timeout: Duration) -> Result<Option<Event>> {
        let (library, started) = (self.channel.library, Instant::now());
        loop {
            let mut raw = ptr::null_mut();
            // SAFETY: the channel is open. The event is valid until it is acknowledged, which is done last.
            // Its parameters are a union of plain data, with room for either form.
            unsafe {
                match check(
                    "rdma_get_cm_event",
                    (library.rdma_get_cm_event)(self.channel.raw.get(), &mut raw),
                ) {
                    Err(error) if error.raw_os_error() == Some(libc::EAGAIN) => {}
                    Err(error) => return Err(error),
                    Ok(()) => {
                        let reads = ((*raw).conn.initiator_depth, (*raw).conn.responder_resources);
                        let datagram_peer = (&raw const (*raw).conn).cast::<rdma_ud_param>().read();
                        let (kind, status, id) = ((*raw).event, (*raw).status, (*raw).id);
                        let event = Event { kind, status, id, reads, datagram_peer };
                        (library.rdma_ack_cm_event)(raw);
                        return Ok(Some(event));
                    }
                }
            }
            let left = timeout.saturating_sub(started.elapsed()).min(Duration::from_secs(3600));
            if left.is_zero() {
                return Ok(None);
            }
            match ppoll(&mut [PollFd::new(self.channel.fd(), PollFlags::POLLIN)], Some(left.into()), None) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(Error::os("ppoll", errno)),
            }
        }
    }
}

/// An identifier and the queue pair that it is connecting.
struct Connecting<'a> {
    id: &'a mut Id,
    qp: &'a mut Qp,
    params: &'a rdma_conn_param,
}

/// Calls one of the four ECE functions, which older libraries lack, and returns what it leaves in `ece`.
fn call_ece<T>(
    verb: &'static str,
    function: Option<unsafe extern "C" fn(*mut T, *mut ibv_ece) -> c_int>,
    object: &Raw<T>,
    mut ece: ibv_ece,
) -> Result<ibv_ece> {
    let function = function.ok_or(Error::unsupported(verb))?;
    // SAFETY: the object is alive, and the call reads or writes only the one struct.
    check(verb, unsafe { function(object.get(), &mut ece) }).map(|()| ece)
}

impl EceCalls for Connecting<'_> {
    fn query(&mut self) -> Result<ibv_ece> {
        call_ece(
            "ibv_query_ece",
            self.qp.pd.context.library().ibv_query_ece,
            &self.qp.raw,
            ibv_ece::default(),
        )
    }

    fn set(&mut self, ece: ibv_ece) -> Result<()> {
        call_ece("ibv_set_ece", self.qp.pd.context.library().ibv_set_ece, &self.qp.raw, ece).map(drop)
    }

    fn offer(&mut self, ece: ibv_ece) -> Result<()> {
        call_ece("rdma_set_local_ece", self.id.channel.library.rdma_set_local_ece, &self.id.raw, ece)
            .map(drop)
    }

    fn remote(&mut self) -> Result<ibv_ece> {
        let function = self.id.channel.library.rdma_get_remote_ece;
        call_ece("rdma_get_remote_ece", function, &self.id.raw, ibv_ece::default())
    }

    fn move_to_rtr(&mut self) -> Result<()> {
        self.id.move_to(IBV_QPS_RTR, self.qp, self.params).map(drop)
    }
}

/// Waits for a connection request, ignoring a listener's other events such as a change of address.
fn await_request(
    timeout: Duration,
    mut next_event: impl FnMut(Duration) -> Result<Option<Event>>,
) -> Result<Option<Event>> {
    let started = Instant::now();
    while let Some(event) = next_event(timeout.saturating_sub(started.elapsed()))? {
        match event.kind {
            RDMA_CM_EVENT_CONNECT_REQUEST => return Ok(Some(event)),
            RDMA_CM_EVENT_DEVICE_REMOVAL => return Err(Error::errno("listening", libc::ENODEV)),
            _ => {}
        }
    }
    Ok(None)
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: the identifier is alive, with every event acknowledged. One that is not connected
        // refuses to disconnect, which does no harm.
        unsafe {
            if !(*self.raw.get()).verbs.is_null() {
                (self.channel.library.rdma_disconnect)(self.raw.get());
            }
            (self.channel.library.rdma_destroy_id)(self.raw.get());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_waits_through_other_events_but_not_the_loss_of_its_device() {
        let after = |kinds: &[u32]| {
            let mut events = kinds.iter().map(|&kind| Event {
                kind,
                status: 0,
                id: ptr::null_mut(),
                reads: (0, 0),
                datagram_peer: Default::default(),
            });
            let outcome = await_request(Duration::from_secs(1), |_| Ok(events.next()));
            outcome.map(|request| request.is_some()).map_err(|error| error.raw_os_error())
        };
        assert_eq!(after(&[RDMA_CM_EVENT_DISCONNECTED, RDMA_CM_EVENT_CONNECT_REQUEST]), Ok(true));
        assert_eq!(after(&[RDMA_CM_EVENT_DISCONNECTED]), Ok(false));
        assert_eq!(after(&[RDMA_CM_EVENT_DEVICE_REMOVAL]), Err(Some(libc::ENODEV)));
    }
}
