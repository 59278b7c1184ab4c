//! `cargo xtask udp-limit`: measures bare UDP on loopback, an upper bound for the soft device. Two spinning
//! processes send batches of packets under a window of credits, with no CRC, parsing or copy into place.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};

use crate::bench::Child;
use crate::wait::Timeout;

const PAYLOAD: usize = 4096;
/// The payload with RoCE's base transport header and ICRC.
const PACKET: usize = PAYLOAD + 16;
/// As many packets as one datagram of 64 KiB holds.
const BATCH: usize = 15;
/// As many batches as fit the receive buffer that Linux allows by default.
const WINDOW: u32 = 3;
/// The length of a packet with an 8-byte payload. A credit has this length too.
const SMALL: usize = 8 + 16;
const MAX_ROUNDS: u32 = 1_000_000;
const WARM_UP: Duration = Duration::from_millis(30);
const PHASE: Duration = Duration::from_millis(300);
/// The longest wait for a datagram. Nothing is retransmitted, so a lost datagram ends the run.
const RECEIVE_TIMEOUT: Timeout = Timeout::new(Duration::from_secs(5));

#[derive(clap::Args)]
pub struct Args {
    /// Be the other end, for the one at this port of loopback
    #[arg(long, hide = true)]
    answer: Option<u16>,
}

struct Endpoint {
    socket: UdpSocket,
    buffer: Vec<u8>,
}

impl Endpoint {
    fn open() -> Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket.set_nonblocking(true)?;
        setsockopt(&socket, sockopt::UdpGsoSegment, &(PACKET as i32)).context("turning on UDP_SEGMENT")?;
        setsockopt(&socket, sockopt::UdpGroSegment, &true).context("turning on UDP_GRO")?;
        setsockopt(&socket, sockopt::RcvBuf, &(4 << 20))?;
        Ok(Self { socket, buffer: vec![0; 1 << 16] })
    }

    fn send(&self, length: usize, to: SocketAddr) -> Result<()> {
        self.socket.send_to(&self.buffer[..length], to).map(drop).context("sending")
    }

    /// Spins until a datagram arrives. The clock is read too seldom to affect the figures.
    fn receive(&mut self) -> Result<(usize, SocketAddr)> {
        let mut since = None;
        loop {
            for _ in 0..1024 {
                match self.socket.recv_from(&mut self.buffer) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    received => return Ok(received?),
                }
            }
            RECEIVE_TIMEOUT
                .check(*since.get_or_insert_with(Instant::now))
                .context("waiting for a datagram")?;
        }
    }

    /// Sends datagrams of `length` for `time`, `window` at once, and returns the mean seconds for each.
    fn exchange(&mut self, peer: SocketAddr, length: usize, window: u32, time: Duration) -> Result<f64> {
        let (start, mut sent, mut answered, mut total) = (Instant::now(), 0, 0, MAX_ROUNDS);
        while answered < total {
            while sent < total && sent - answered < window {
                self.send(length, peer)?;
                sent += 1;
            }
            ensure!(self.receive()? == (SMALL, peer), "a stray datagram arrived");
            answered += 1;
            if answered % 16 == 0 && start.elapsed() > time {
                total = sent;
            }
        }
        Ok(start.elapsed().as_secs_f64() / f64::from(answered))
    }

    /// Answers each datagram with a credit, until an empty one comes.
    fn answer(&mut self, peer: SocketAddr) -> Result<()> {
        loop {
            self.send(SMALL, peer)?;
            let (length, from) = self.receive()?;
            if length == 0 {
                return Ok(());
            }
            // A credit for part of a batch would count bytes that have not arrived.
            ensure!(
                from == peer && [SMALL, BATCH * PACKET].contains(&length),
                "got {length} bytes from {from}"
            );
        }
    }
}

pub fn main(args: Args) -> Result<ExitCode> {
    let mut end = Endpoint::open()?;
    if let Some(port) = args.answer {
        end.answer((Ipv4Addr::LOCALHOST, port).into())?;
        return Ok(ExitCode::SUCCESS);
    }
    let port = end.socket.local_addr()?.port().to_string();
    let other = Child::start(Command::new(std::env::current_exe()?).args(["udp-limit", "--answer", &port]))?;
    let figures = measure(&mut end);
    // If the other end failed, its error is the cause.
    other.wait()?;
    let (round_trip_us, gbps) = figures?;
    println!("round_trip_us {round_trip_us:.2}\ngbps {gbps:.2}");
    Ok(ExitCode::SUCCESS)
}

fn measure(end: &mut Endpoint) -> Result<(f64, f64)> {
    let (_, peer) = end.receive()?;
    end.exchange(peer, SMALL, 1, WARM_UP)?;
    let round_trip = end.exchange(peer, SMALL, 1, PHASE)?;
    let batch = end.exchange(peer, BATCH * PACKET, WINDOW, PHASE)?;
    end.send(0, peer)?;
    Ok((round_trip * 1e6, (8 * BATCH * PAYLOAD) as f64 / batch / 1e9))
}
