use super::Usage;
use super::options::{Credentials, LocalPort};
use crate::diagnose::Outcome;
use crate::peer::key::{self, Key};
use crate::peer::listener::{self, Config, Event};
use crate::peer::{self, Auth, Caps, DEFAULT_PORT};
use crate::report::{self, escape, print, print_error};
use crate::{host, units};
use clap::{Args, value_parser};
use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

/// Answer the other commands, for many clients, until stopped
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit serve                           makes a key, and prints the client's command
  rdmakit serve --key-file rdmakit.key    with a key from `rdmakit key`")]
pub struct Serve {
    /// The TCP port to listen on; 0 picks a free one
    #[arg(short, long, default_value_t = DEFAULT_PORT, help_heading = "Control connection")]
    port: u16,
    /// The address to listen on [default: all]
    #[arg(long, value_name = "ADDRESS", value_parser = address, help_heading = "Control connection")]
    bind: Option<IpAddr>,
    /// Say where it listens as one JSON document
    #[arg(long, help_heading = "Control connection")]
    json: bool,
    #[command(flatten)]
    credentials: Credentials,
    #[command(flatten)]
    local: LocalPort,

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

fn address(text: &str) -> Result<IpAddr, String> {
    text.trim_start_matches('[')
        .trim_end_matches(']')
        .parse()
        .map_err(|_| "expected an IP address; the port goes in -p".into())
}

fn fail(why: &str) -> Result<ExitCode, Usage> {
    print_error(&format!("error: {}\n", escape(why)));
    Ok(ExitCode::from(Outcome::Untested as u8))
}

impl Serve {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        if self.stdio {
            return peer::serve_stdio()
                .map_or_else(|error| fail(&error.to_string()), |()| Ok(ExitCode::SUCCESS));
        }
        let (key, made_here) = match self.credentials.auth()? {
            Auth::Key(key) => (Some(key), false),
            Auth::Open => (None, false),
            Auth::Unset => (Some(Key::generate()?), true),
        };
        let (socket, address) = match listener::bind(self.bind, self.port)
            .and_then(|socket| Ok((socket.local_addr()?, socket)))
        {
            Ok((address, socket)) => (socket, address),
            Err(error) if self.json => {
                return Err(Usage(format!("cannot listen on TCP port {}: {error}", self.port)));
            }
            Err(error) => return fail(&format!("cannot listen on TCP port {}: {error}", self.port)),
        };
        print(&self.announcement(address, key.as_ref(), made_here));
        host::process::raise_descriptor_limit();
        let caps = Caps { memory: self.max_memory, qps: self.max_qps, time: self.max_time };
        listener::run(
            &socket,
            Config { key, caps, max_clients: self.max_clients.into(), pick: self.local.pick() },
            log,
        );
        Ok(report::done())
    }

    /// A key is shown only if nobody else has it yet.
    fn announcement(&self, address: SocketAddr, key: Option<&Key>, made_here: bool) -> String {
        let new_key = key.filter(|_| made_here).map(Key::reveal);
        if self.json {
            return format!(
                "{}\n",
                serde_json::json!({ "schema": 1, "address": address.ip(), "port": address.port(), "key": new_key })
            );
        }
        let target = self
            .bind
            .filter(|ip| !ip.is_unspecified())
            .map_or_else(|| host::name().to_string(), |ip| ip.to_string());
        let port =
            if address.port() == DEFAULT_PORT { String::new() } else { format!(" -p {}", address.port()) };
        let command = match (key, new_key) {
            (_, Some(key)) => format!("{}={key} rdmakit check {target}{port}", key::VARIABLE),
            (Some(_), _) => format!("rdmakit check {target}{port} --key-file FILE"),
            (None, _) => format!("rdmakit check {target}{port} --open"),
        };
        let who = if key.is_some() { "" } else { ", open to anybody who can reach it" };
        format!("listening on {address}{who}\non the client, run:\n  {command}\n")
    }
}

fn log(event: Event) {
    let line = match event {
        Event::TurnedAway(peer, why) => format!("{peer} turned away: {why}"),
        Event::Full(peer) => format!("{peer} turned away: too many clients"),
        Event::Arrived(peer) => format!("{peer} connected"),
        Event::Left(peer, Ok(runs)) => format!("{peer} left after {runs} runs"),
        Event::Left(peer, Err(why)) => format!("{peer} lost: {why}"),
        Event::Trouble(error) => format!("cannot take a connection: {error}"),
    };
    print_error(&format!("{}\n", escape(&line)));
}
