//! `rdmakit serve`: the server that is the other end of the tests.

use super::Usage;
use super::governor::Governor;
use super::listening::{KeyedListener, fail, log};
use super::options::{Credentials, LocalPort};
use crate::diagnose::kinds::CONTROL_CHANNEL_BLOCKED;
use crate::model::run::SCHEMA;
use crate::model::{IpAndPort, Side};
use crate::peer::listener::{self, Config};
use crate::peer::{self, Caps};
use crate::report::{self, Log, Report, Style, print};
use crate::{host, units};
use clap::{Args, value_parser};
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
    governor: Governor,

    /// Clients at once
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u16).range(1..))]
    #[arg(help_heading = "Limits")]
    max_clients: u16,
    /// Memory for each client
    #[arg(long, value_name = "BYTES", default_value = "1G", value_parser = units::parse_bytes)]
    #[arg(help_heading = "Limits")]
    max_memory: u64,
    /// Queue pairs for each client
    #[arg(long, value_name = "N", default_value_t = 1024, help_heading = "Limits")]
    max_qps: u32,
    /// Time for each client
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = units::parse_duration)]
    #[arg(help_heading = "Limits")]
    max_time: Duration,

    /// Serve one client on standard input and output, as --ssh does
    #[arg(long, hide = true, exclusive = true)]
    stdio: bool,
}

impl Serve {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        if self.stdio {
            return peer::serve_stdio()
                .map_or_else(|error| fail(&error.to_string()), |()| Ok(ExitCode::SUCCESS));
        }
        let server = match KeyedListener::open(&self.credentials, self.bind, self.port)? {
            Ok(server) => server,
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
        let (address, port, key) = (server.address.ip(), server.address.port(), server.new_key());
        let json = serde_json::json!({ "schema": SCHEMA, "address": address, "port": port, "key": key });
        host::process::raise_descriptor_limit();
        let free = host::resources::free();
        print(&if self.json { format!("{json}\n") } else { server.announcement("check") });
        let caps = Some(Caps { memory: self.max_memory, qps: self.max_qps, time: self.max_time });
        let config = Config {
            key: server.key,
            caps,
            max_clients: self.max_clients.into(),
            free,
            pick: self.local.filter(),
            sink: None,
            agent: Some(|connection, caps| crate::fleet::agent::serve(connection, None, caps)),
        };
        let log_for_events = lines.clone();
        listener::run(&server.socket, config, move |event| log(&log_for_events, event));
        lines.flush();
        Ok(report::done())
    }
}
