//! Connects a run's queue pairs through librdmacm, as most applications do and as iWARP must.
//!
//! The client connects one queue pair after another, so the server's are paired with them in order.

use super::Adapter;
use crate::model::Fault;
use crate::path::Path;
use rdmakit_verbs::{CmConnection, CmListener, QueuePair};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
/// Longer than the client can take over one queue pair, so that the client fails first and reports why.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const LOCAL_ERRNOS: [i32; 6] =
    [libc::EACCES, libc::EPERM, libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::EOPNOTSUPP];

/// The IP addresses of a path's two ports.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CmEnds {
    pub client: IpAddr,
    pub server: IpAddr,
    pub traffic_class: u8,
}

impl CmEnds {
    pub fn of(path: &Path) -> Option<Self> {
        let (client, server) = path.ends.local.address.zip(path.ends.remote.address).filter(|_| path.cm)?;
        Some(Self { client, server, traffic_class: path.traffic_class })
    }

    /// The type of service to ask for. Without one, librdmacm takes the class that the host has configured.
    fn tos(&self) -> Option<u8> {
        Some(self.traffic_class).filter(|&class| class != 0)
    }
}

/// One connection for each queue pair. Dropping them disconnects the queue pairs.
pub type Routes = Vec<CmConnection>;

fn failed(error: rdmakit_verbs::Error) -> Fault {
    match error {
        rdmakit_verbs::Error::LoadCm(_) => {
            Fault::Unsupported { what: format!("-R needs the package librdmacm; {error}") }
        }
        rdmakit_verbs::Error::NoCm => Fault::NoCm,
        // An error within this host says nothing about the path to the other.
        _ if error.raw_os_error().is_none_or(|errno| LOCAL_ERRNOS.contains(&errno)) => error.into(),
        _ => Fault::Cm { refused: error.raw_os_error() == Some(libc::ECONNREFUSED), text: error.to_string() },
    }
}

/// Connects `qp`, unless librdmacm chose another port than the one that the report will name.
fn connect_qp(mut route: CmConnection, qp: &mut QueuePair, adapter: &Adapter) -> Result<CmConnection, Fault> {
    let at = &adapter.at;
    if (route.device(), route.port()) != (at.device.as_str(), at.port) {
        let (device, port) = (crate::name::Name::new(route.device()), route.port());
        let text = format!("librdmacm goes through {device}/{port} rather than {}/{}", at.device, at.port);
        return Err(Fault::Cm { text, refused: false });
    }
    // The number of outstanding reads is lowered to what both ends allow.
    route.connect(qp, u8::MAX, CONNECT_TIMEOUT).map_err(failed)?;
    Ok(route)
}

/// Resolves the route to `to`, in up to `attempts` tries. The kernel may give up on a neighbour that has not
/// answered yet long before `timeout`.
pub fn resolve(
    from: Option<IpAddr>,
    to: SocketAddr,
    tos: Option<u8>,
    timeout: Duration,
    attempts: u32,
    datagrams: bool,
) -> rdmakit_verbs::Result<CmConnection> {
    match CmConnection::resolve_for(from, to, tos, timeout, datagrams) {
        Err(error) if attempts > 1 && error.raw_os_error() == Some(libc::ETIMEDOUT) => {
            std::thread::sleep(POLL_INTERVAL);
            resolve(from, to, tos, timeout, attempts - 1, datagrams)
        }
        outcome => outcome,
    }
}

/// Connects the client's queue pairs to the server's listener on `port`.
pub fn dial(qps: &mut [QueuePair], adapter: &Adapter, ends: &CmEnds, port: u16) -> Result<Routes, Fault> {
    let one = |qp| {
        let server = SocketAddr::new(ends.server, port);
        let route = resolve(Some(ends.client), server, ends.tos(), RESOLVE_TIMEOUT, 3, false);
        if crate::interrupt::requested() {
            return Err(Fault::Abandoned);
        }
        connect_qp(route.map_err(failed)?, qp, adapter)
    };
    qps.iter_mut().map(one).collect()
}

/// The server's librdmacm listener for one run.
pub struct CmAcceptor {
    listener: CmListener,
    client: IpAddr,
}

impl CmAcceptor {
    pub fn new(ends: &CmEnds) -> Result<Self, Fault> {
        let listener = CmListener::bind(SocketAddr::new(ends.server, 0), ends.tos()).map_err(failed)?;
        Ok(Self { listener, client: ends.client })
    }

    pub fn port(&self) -> u16 {
        self.listener.local_addr().port()
    }

    /// Connects the server's queue pairs. Requests from any address but the client's are refused. Stops once
    /// `given_up` says that the client has.
    pub fn accept(
        mut self,
        qps: &mut [QueuePair],
        adapter: &Adapter,
        mut given_up: impl FnMut() -> bool,
    ) -> Result<Routes, Fault> {
        let one = |qp| {
            let started = Instant::now();
            while started.elapsed() < ACCEPT_TIMEOUT {
                let request = self.listener.next_request(POLL_INTERVAL).map_err(failed)?;
                match request.filter(|request| request.peer() == Some(self.client)) {
                    Some(request) => return connect_qp(request, qp, adapter),
                    None if given_up() => return Err(Fault::Abandoned),
                    None => {}
                }
            }
            Err(Fault::Cm { text: "no connection request arrived".into(), refused: false })
        };
        qps.iter_mut().map(one).collect()
    }
}
