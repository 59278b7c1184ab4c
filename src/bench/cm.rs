//! Connecting a run's queue pairs through librdmacm, as most applications do and as iWARP must.
//!
//! The client dials one queue pair after another, so the server's are paired with them in order.

use super::Adapter;
use crate::model::Fault;
use crate::path::Path;
use rdmakit_verbs::{CmConnection, CmListener, QueuePair};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

const RESOLVING: Duration = Duration::from_secs(2);
/// The kernel may give up on a neighbour that has not answered yet long before its time.
const RESOLVE_ATTEMPTS: u32 = 3;
const CONNECTING: Duration = Duration::from_secs(8);
/// Longer than the client can take over one queue pair, so that the failure is the client's to describe.
const AWAITING: Duration = Duration::from_secs(30);
const SLICE: Duration = Duration::from_millis(50);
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

    /// Without one, librdmacm takes the class that the host has configured.
    fn tos(&self) -> Option<u8> {
        Some(self.traffic_class).filter(|&class| class != 0)
    }
}

/// Dropping these disconnects the queue pairs.
pub type Routes = Vec<CmConnection>;

fn failed(error: rdmakit_verbs::Error) -> Fault {
    match error {
        rdmakit_verbs::Error::LoadCm(_) => {
            Fault::Unsupported { what: format!("-R needs the package librdmacm; {error}") }
        }
        rdmakit_verbs::Error::NoCm => Fault::NoCm,
        // What is wrong within this host says nothing of the way to the other.
        _ if error.raw_os_error().is_none_or(|errno| LOCAL_ERRNOS.contains(&errno)) => error.into(),
        _ => Fault::Cm { refused: error.raw_os_error() == Some(libc::ECONNREFUSED), text: error.to_string() },
    }
}

/// The figures must be those of the port that the report names.
fn join(mut route: CmConnection, qp: &mut QueuePair, adapter: &Adapter) -> Result<CmConnection, Fault> {
    let at = &adapter.at;
    if (route.device(), route.port()) != (at.device.as_str(), at.port) {
        let (device, port) = (crate::name::Name::new(route.device()), route.port());
        let text = format!("librdmacm goes through {device}/{port} rather than {}/{}", at.device, at.port);
        return Err(Fault::Cm { text, refused: false });
    }
    route.connect(qp, crate::model::MAX_READS, CONNECTING).map_err(failed)?;
    Ok(route)
}

/// The client's part. `port` is the server's listener's.
pub fn dial(qps: &mut [QueuePair], adapter: &Adapter, ends: &CmEnds, port: u16) -> Result<Routes, Fault> {
    let to = SocketAddr::new(ends.server, port);
    let resolve = || CmConnection::resolve(Some(ends.client), to, ends.tos(), RESOLVING);
    let one = |qp| {
        let mut route = resolve();
        for _ in 1..RESOLVE_ATTEMPTS {
            if route.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ETIMEDOUT)) {
                std::thread::sleep(SLICE);
                route = resolve();
            }
        }
        if crate::interrupt::requested() {
            return Err(Fault::Abandoned);
        }
        join(route.map_err(failed)?, qp, adapter)
    };
    qps.iter_mut().map(one).collect()
}

/// The server's part.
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

    /// Requests from any address but the client's are refused. Gives up once the client has `given_up`.
    pub fn accept(
        mut self,
        qps: &mut [QueuePair],
        adapter: &Adapter,
        mut given_up: impl FnMut() -> bool,
    ) -> Result<Routes, Fault> {
        let one = |qp| {
            let started = Instant::now();
            while started.elapsed() < AWAITING {
                let request = self.listener.next_request(SLICE).map_err(failed)?;
                match request.filter(|request| request.peer() == Some(self.client)) {
                    Some(request) => return join(request, qp, adapter),
                    None if given_up() => return Err(Fault::Abandoned),
                    None => {}
                }
            }
            Err(Fault::Cm { text: "no connection request arrived".into(), refused: false })
        };
        qps.iter_mut().map(one).collect()
    }
}
