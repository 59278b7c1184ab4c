//! What `serve` and `pipe --listen` share: the listening socket with its key, and the lines that they print.

use super::Usage;
use super::options::Credentials;
use crate::host;
use crate::model::secret::KEY_VARIABLE;
use crate::model::{IpAndPort, Outcome};
use crate::peer::key::Key;
use crate::peer::listener::{self, Event};
use crate::peer::{Auth, DEFAULT_PORT};
use crate::report::{Log, escape, print_error};
use std::net::{SocketAddr, TcpListener};
use std::process::ExitCode;

/// A listening socket, and the key that its clients need unless it is open.
pub(super) struct KeyedListener {
    pub(super) socket: TcpListener,
    pub(super) key: Option<Key>,
    pub(super) address: SocketAddr,
    key_is_new: bool,
}

impl KeyedListener {
    /// Makes a key if none is given. The inner error says why the TCP port cannot be had.
    pub(super) fn open(
        credentials: &Credentials,
        bind: Option<IpAndPort>,
        port: Option<u16>,
    ) -> Result<Result<Self, String>, Usage> {
        let (bind, port) = IpAndPort::with_port(bind, port).map_err(Usage)?;
        let port = port.unwrap_or(DEFAULT_PORT);
        let (key, key_is_new) = match credentials.auth()? {
            Auth::Key(key) => (Some(key), false),
            Auth::Open => (None, false),
            Auth::Unset => (Some(Key::generate()?), true),
        };
        let server = listener::bind(bind, port)
            .and_then(|socket| Ok(Self { address: socket.local_addr()?, socket, key, key_is_new }));
        Ok(server.map_err(|error| format!("cannot listen on TCP port {port}: {error}")))
    }

    /// The key, if it was made just now. A key that the user gave is never shown.
    pub(super) fn new_key(&self) -> Option<String> {
        self.key.as_ref().filter(|_| self.key_is_new).map(Key::reveal)
    }

    /// Where the server listens, and the `command` line with which a client reaches it.
    pub(super) fn announcement(&self, command: &str) -> String {
        let address = self.address;
        let target =
            if address.ip().is_unspecified() { host::name().to_string() } else { address.ip().to_string() };
        let port =
            if address.port() == DEFAULT_PORT { String::new() } else { format!(" -p {}", address.port()) };
        let command = match (&self.key, self.new_key()) {
            (_, Some(key)) => format!("{KEY_VARIABLE}={key} rdmakit {command} {target}{port}"),
            (Some(_), _) => format!("rdmakit {command} {target}{port} --key-file FILE"),
            (None, _) => format!("rdmakit {command} {target}{port} --open"),
        };
        let who = if self.key.is_some() { "" } else { ", open to anybody who can reach it" };
        format!("listening on {address}{who}\non the client, run:\n  {command}\n")
    }
}

pub(super) fn log(lines: &Log, event: Event) {
    let line = match event {
        Event::TurnedAway(peer, why) => format!("{peer} turned away: {why}"),
        Event::Full(peer) => format!("{peer} turned away: too many clients"),
        Event::Arrived(peer) => format!("{peer} connected"),
        Event::Left(peer, Ok(runs)) => {
            format!("{peer} left after {}", crate::units::counted(runs as usize, "run"))
        }
        Event::Left(peer, Err(why)) => format!("{peer} lost: {why}"),
        Event::Trouble(error) => format!("cannot take a connection: {error}"),
    };
    lines.line(&line);
}

/// Prints an error, and gives the status for "could not test".
pub(super) fn fail(why: &str) -> Result<ExitCode, Usage> {
    print_error(&format!("error: {}\n", escape(why)));
    Ok(ExitCode::from(Outcome::Untested as u8))
}
