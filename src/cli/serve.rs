use super::Usage;
use super::options::{Credentials, LocalPort};
use crate::diagnose::kinds::CONTROL_CHANNEL_BLOCKED;
use crate::model::secret::KEY_VARIABLE;
use crate::model::{IpAndPort, Outcome, Side};
use crate::peer::key::Key;
use crate::peer::listener::{self, Config, Event};
use crate::peer::{self, Auth, Caps, DEFAULT_PORT};
use crate::report::{self, Log, Report, Style, escape, print, print_error};
use crate::{host, units};
use clap::{Args, value_parser};
use std::net::{SocketAddr, TcpListener};
use std::process::ExitCode;
use std::time::Duration;

/// Answer the other commands, for many clients, until stopped
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit serve                           makes a key, and prints the client's command
  rdmakit serve --key-file rdmakit.key    with a key from `rdmakit key`")]
pub struct Serve {
    /// The TCP port to listen on; 0 picks a free one [default: 18520]
    #[arg(short, long, help_heading = "Control connection")]
    port: Option<u16>,
    /// The address to listen on [default: all]
    #[arg(long, value_name = "ADDRESS", help_heading = "Control connection")]
    bind: Option<IpAndPort>,
    /// Say where it listens as one JSON document
    #[arg(long, help_heading = "Control connection")]
    json: bool,
    #[command(flatten)]
    credentials: Credentials,
    #[command(flatten)]
    local: LocalPort,
    #[command(flatten)]
    governor: super::governor::Governor,

    /// Clients at once
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u16).range(1..), help_heading = "Limits")]
    max_clients: u16,
    /// Memory for each client
    #[arg(long, value_name = "BYTES", default_value = "1G", value_parser = units::parse_bytes, help_heading = "Limits")]
    max_memory: u64,
    /// Queue pairs for each client
    #[arg(long, value_name = "N", default_value_t = 1024, help_heading = "Limits")]
    max_qps: u32,
    /// Time for each client
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = units::parse_duration, help_heading = "Limits")]
    max_time: Duration,

    /// Serve one client on standard input and output, as --ssh does
    #[arg(long, hide = true, exclusive = true)]
    stdio: bool,
}

pub(super) fn fail(why: &str) -> Result<ExitCode, Usage> {
    print_error(&format!("error: {}\n", escape(why)));
    Ok(ExitCode::from(Outcome::Untested as u8))
}

impl Serve {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        if self.stdio {
            return peer::serve_stdio()
                .map_or_else(|error| fail(&error.to_string()), |()| Ok(ExitCode::SUCCESS));
        }
        let door = match KeyedListener::open(&self.credentials, self.bind, self.port)? {
            Ok(door) => door,
            Err(why) if self.json => {
                let mut report = Report::new("serve", Style { json: true, strict: false });
                report.add([CONTROL_CHANNEL_BLOCKED
                    .error(Side::Local, why)
                    .fix("give another port with -p, or another address with --bind")]);
                return Ok(report.finish());
            }
            Err(why) => return fail(&why),
        };
        host::heap::unmap_large_blocks();
        let (_boost, lines) = (self.governor.apply()?, Log::start()?);
        let json = serde_json::json!({ "schema": 1, "address": door.address.ip(), "port": door.address.port(), "key": door.new_key() });
        print(&if self.json { format!("{json}\n") } else { door.announcement("check") });
        host::process::raise_descriptor_limit();
        let caps = Some(Caps { memory: self.max_memory, qps: self.max_qps, time: self.max_time });
        let config = Config {
            key: door.key,
            caps,
            max_clients: self.max_clients.into(),
            pick: self.local.pick(),
            sink: None,
        };
        let theirs = lines.clone();
        listener::run(&door.socket, config, move |event| log(&theirs, event));
        lines.flush();
        Ok(report::done())
    }
}

/// A listening socket, and the key to it.
pub(super) struct KeyedListener {
    pub(super) socket: TcpListener,
    pub(super) key: Option<Key>,
    address: SocketAddr,
    key_is_new: bool,
}

impl KeyedListener {
    /// The inner error says why the port cannot be had.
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
        let door = listener::bind(bind, port)
            .and_then(|socket| Ok(Self { address: socket.local_addr()?, socket, key, key_is_new }));
        Ok(door.map_err(|error| format!("cannot listen on TCP port {port}: {error}")))
    }

    /// A key is shown only if nobody else has it yet.
    fn new_key(&self) -> Option<String> {
        self.key.as_ref().filter(|_| self.key_is_new).map(Key::reveal)
    }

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
        Event::Left(peer, Ok(runs)) => format!("{peer} left after {runs} runs"),
        Event::Left(peer, Err(why)) => format!("{peer} lost: {why}"),
        Event::Trouble(error) => format!("cannot take a connection: {error}"),
    };
    lines.line(&line);
}
