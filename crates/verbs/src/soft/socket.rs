//! The soft device's UDP socket, which sends and receives in batches.
//!
//! The socket is never connected, and has path MTU discovery set to "do". Only then does Linux give an IPv4
//! datagram the identification 0, and the segments of a batch 0, 1, 2..., as the ICRCs assume.

#![allow(unsafe_code)]

use super::outbox::{Batch, Outbox};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrLike, SockaddrStorage, sockopt};
use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr;

/// How many sends, or receives, one system call makes.
const MESSAGES_PER_CALL: usize = 16;
/// The most that the kernel joins into one receive.
const RECEIVE_LEN: usize = 1 << 16;
/// The socket buffer size that is asked for. The kernel grants no more than its limit.
const REQUESTED_BUFFER: c_int = 4 << 20;
const DEFAULT_HOP_LIMIT: u8 = 64;

// From linux/udp.h, which the libc crate has for only some targets.
const UDP_NO_CHECK6_RX: c_int = 102;
const UDP_SEGMENT: c_int = 103;
const UDP_GRO: c_int = 104;

pub(crate) struct Socket {
    udp: UdpSocket,
    pub(crate) local: SocketAddr,
    pub(crate) receive_buffer: u32,
    /// Whether the kernel knows UDP segmentation. The interface may still refuse it.
    pub(crate) segments: bool,
}

impl Socket {
    pub(crate) fn bind(address: SocketAddr, offload: bool) -> io::Result<Self> {
        Self::configure(UdpSocket::bind(address)?, address, offload)
    }

    /// A socket that only sends. Others like it may share its port, as two ends on one address must.
    pub(crate) fn bind_sender(address: SocketAddr) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let fd = socket::socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
        socket::setsockopt(&fd, sockopt::ReuseAddr, &true)?;
        socket::bind(fd.as_raw_fd(), &SockaddrStorage::from(address))?;
        let sender = Self::configure(fd.into(), address, false)?;
        // Nothing reads it, so whatever strays here gets the least memory that the kernel allows.
        sender.set(libc::SOL_SOCKET, libc::SO_RCVBUF, 0).map(|()| sender)
    }

    fn configure(udp: UdpSocket, address: SocketAddr, offload: bool) -> io::Result<Self> {
        udp.set_nonblocking(true)?;
        let mut socket = Self { local: udp.local_addr()?, udp, receive_buffer: 0, segments: false };
        if address.is_ipv4() {
            socket.set(libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
            socket.set(libc::IPPROTO_IP, libc::IP_TTL, DEFAULT_HOP_LIMIT.into())?;
        } else {
            socket.set(libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO)?;
            socket.set(libc::IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS, DEFAULT_HOP_LIMIT.into())?;
            // Adapters leave the UDP checksum 0, which IPv6 otherwise drops.
            socket.set(libc::IPPROTO_UDP, UDP_NO_CHECK6_RX, 1)?;
        }
        socket.set(libc::SOL_SOCKET, libc::SO_RCVBUF, REQUESTED_BUFFER)?;
        socket.set(libc::SOL_SOCKET, libc::SO_SNDBUF, REQUESTED_BUFFER)?;
        [socket.receive_buffer] = socket.get(libc::SO_RCVBUF)?;
        if offload {
            socket.segments = socket.set(libc::IPPROTO_UDP, UDP_SEGMENT, 0).is_ok();
            // A kernel without GRO delivers datagrams one by one, which works too.
            let _ = socket.set(libc::IPPROTO_UDP, UDP_GRO, 1);
        }
        Ok(socket)
    }

    fn set(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        let len = size_of::<c_int>() as libc::socklen_t;
        // SAFETY: the pointer and length describe `value`.
        match unsafe { libc::setsockopt(self.udp.as_raw_fd(), level, name, (&raw const value).cast(), len) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn get<const N: usize>(&self, name: c_int) -> io::Result<[u32; N]> {
        let mut words = [0; N];
        let mut len = size_of_val(&words) as libc::socklen_t;
        // SAFETY: the pointer and length describe `words`.
        match unsafe {
            libc::getsockopt(
                self.udp.as_raw_fd(),
                libc::SOL_SOCKET,
                name,
                words.as_mut_ptr().cast(),
                &mut len,
            )
        } {
            0 => Ok(words),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// How many receives the kernel has dropped for want of room.
    pub(crate) fn drops(&self) -> u64 {
        const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
        self.get::<{ DROPS + 1 }>(libc::SO_MEMINFO).map_or(0, |info| info[DROPS].into())
    }

    /// Sends the oldest batches that have one source port, with one system call. Returns how many packets
    /// were refused and lost, or `None` if the socket is full.
    pub(crate) fn send(&self, outbox: &mut Outbox) -> Option<u64> {
        let segments = outbox.oldest().map_or(0, |batch| batch.segments);
        match self.send_some(outbox) {
            Ok(sent) => outbox.discard(sent),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            // An interface or a tunnel that cannot segment gives one of these errors.
            Err(error) if segments > 1 && matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL)) => {
                outbox.stop_batching();
            }
            Err(_) => {
                outbox.discard(1);
                return Some(segments.into());
            }
        }
        Some(0)
    }

    fn send_some(&self, outbox: &Outbox) -> io::Result<usize> {
        let port = outbox.oldest().and_then(|batch| batch.to.source_port);
        let batches = outbox.batches().take_while(|(batch, _)| batch.to.source_port == port);
        let mut parts = [const { MaybeUninit::<MessageParts>::uninit() }; MESSAGES_PER_CALL];
        let mut messages = [const { MaybeUninit::<libc::mmsghdr>::uninit() }; MESSAGES_PER_CALL];
        let mut count = 0;
        for ((batch, bytes), (part, message)) in batches.zip(parts.iter_mut().zip(&mut messages)) {
            let data = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
            let part = part.write(MessageParts {
                address: batch.to.address.into(),
                data,
                control: Control::default(),
            });
            let control_len = part.control.describe(batch);
            message.write(part.header(part.address.len(), control_len));
            count += 1;
        }
        // SAFETY: the first `count` messages are filled in, and point into `parts` and the outbox.
        let sent = unsafe { libc::sendmmsg(self.udp.as_raw_fd(), messages.as_mut_ptr().cast(), count, 0) };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    /// Gives `deliver` each waiting datagram, its sender and its place in its batch. True once none is left.
    pub(crate) fn receive(&self, inbox: &mut Inbox, mut deliver: impl FnMut(SocketAddr, u16, &[u8])) -> bool {
        let Inbox { bytes, parts, wanted } = inbox;
        let mut messages = [const { MaybeUninit::<libc::mmsghdr>::uninit() }; MESSAGES_PER_CALL];
        let places = parts.iter_mut().zip(bytes.chunks_exact_mut(RECEIVE_LEN)).zip(&mut messages);
        for ((part, buffer), message) in places.take(*wanted) {
            part.data = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
            message.write(part.header(SockaddrStorage::size(), size_of::<Control>()));
        }
        // SAFETY: the first `wanted` messages are filled in, each with its own part and buffer and their
        // true lengths, and the kernel reports no more than those.
        let messages: &[libc::mmsghdr] = unsafe {
            let messages = messages.as_mut_ptr().cast();
            let count = libc::recvmmsg(self.udp.as_raw_fd(), messages, *wanted as _, 0, ptr::null_mut());
            std::slice::from_raw_parts(messages, usize::try_from(count).unwrap_or(0))
        };
        let emptied = messages.len() < *wanted;
        *wanted = (4 * messages.len()).clamp(1, MESSAGES_PER_CALL);
        for ((message, part), buffer) in
            messages.iter().zip(parts.iter()).zip(bytes.chunks_exact(RECEIVE_LEN))
        {
            let Some(from) = socket_address(&part.address) else { continue };
            let received = &buffer[..(message.msg_len as usize).min(RECEIVE_LEN)];
            let segment_len =
                part.control.segment_len(message.msg_hdr.msg_controllen as _).unwrap_or(RECEIVE_LEN);
            for (index, datagram) in received.chunks(segment_len).enumerate() {
                deliver(from, index as u16, datagram);
            }
        }
        emptied
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.udp.as_fd()
    }
}

pub(super) fn socket_address(address: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|&v4| v4.into());
    v4.or_else(|| address.as_sockaddr_in6().map(|&v6| v6.into()))
}

/// Room for what one system call can receive.
pub(crate) struct Inbox {
    bytes: Vec<u8>,
    parts: Box<[MessageParts; MESSAGES_PER_CALL]>,
    /// How many messages the next call asks for, from 1 to `MESSAGES_PER_CALL`. After a silence it is one,
    /// since the kernel would otherwise look for a second before it returns the first.
    wanted: usize,
}

// SAFETY: the pointers in `parts` are set anew before each use, and lead only into `bytes`.
unsafe impl Send for Inbox {}

impl Inbox {
    pub(crate) fn new() -> Self {
        // An IPv6 address, so that the storage's own idea of its length suits both families.
        let address = SocketAddr::from(([0; 16], 0)).into();
        let part = |_| MessageParts {
            address,
            data: libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 },
            control: Control::default(),
        };
        Self {
            bytes: vec![0; MESSAGES_PER_CALL * RECEIVE_LEN],
            parts: Box::new(std::array::from_fn(part)),
            wanted: 1,
        }
    }
}

/// The address, data and control messages that one `mmsghdr` points to.
struct MessageParts {
    address: SockaddrStorage,
    data: libc::iovec,
    control: Control,
}

impl MessageParts {
    fn header(&mut self, address_len: libc::socklen_t, control_len: usize) -> libc::mmsghdr {
        // SAFETY: all zeros is a valid header, with nothing in it.
        let mut message: libc::mmsghdr = unsafe { std::mem::zeroed() };
        message.msg_hdr.msg_name = (&raw mut self.address).cast();
        message.msg_hdr.msg_namelen = address_len;
        message.msg_hdr.msg_iov = &mut self.data;
        message.msg_hdr.msg_iovlen = 1;
        message.msg_hdr.msg_control = (&raw mut self.control).cast();
        message.msg_hdr.msg_controllen = control_len as _;
        message
    }
}

/// A control message that holds one number, in the kernel's layout.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct ControlMessage {
    len: usize,
    level: c_int,
    name: c_int,
    value: [u8; 4],
}

#[derive(Default)]
#[repr(C)]
struct Control([ControlMessage; 3]);

impl Control {
    /// Adds control messages where `batch` differs from the socket's defaults, and returns their length.
    fn describe(&mut self, batch: &Batch) -> usize {
        let (level, class, hops) = match batch.to.address {
            SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_TOS, libc::IP_TTL),
            SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT),
        };
        let mut used = 0;
        let mut add = |level, name, value: &[u8]| {
            let message = &mut self.0[used];
            *message = ControlMessage {
                len: std::mem::offset_of!(ControlMessage, value) + value.len(),
                level,
                name,
                value: [0; 4],
            };
            message.value[..value.len()].copy_from_slice(value);
            used += 1;
        };
        if batch.segments > 1 {
            add(libc::IPPROTO_UDP, UDP_SEGMENT, &(batch.segment_len as u16).to_ne_bytes());
        }
        if batch.to.traffic_class != 0 {
            add(level, class, &c_int::from(batch.to.traffic_class).to_ne_bytes());
        }
        if batch.to.hop_limit != DEFAULT_HOP_LIMIT {
            add(level, hops, &c_int::from(batch.to.hop_limit).to_ne_bytes());
        }
        used * size_of::<ControlMessage>()
    }

    /// The length of the datagrams that GRO joined, which is the only control message asked for.
    fn segment_len(&self, control_len: usize) -> Option<usize> {
        let message = &self.0[0];
        let joined = control_len > 0 && (message.level, message.name) == (libc::IPPROTO_UDP, UDP_GRO);
        usize::try_from(c_int::from_ne_bytes(message.value)).ok().filter(|&len| joined && len > 0)
    }
}

/// The MTU of interface `name`, read through a socket since sysfs may show another network namespace.
pub(super) fn interface_mtu(socket: BorrowedFd<'_>, name: &str) -> Option<u32> {
    // SAFETY: all zeros is a valid request.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (place, byte) in request.ifr_name.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1)) {
        *place = byte as _;
    }
    // SAFETY: this request reads the name and, on success, writes the union's MTU.
    unsafe {
        let known = libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &mut request) == 0;
        u32::try_from(request.ifr_ifru.ifru_mtu).ok().filter(|_| known)
    }
}
