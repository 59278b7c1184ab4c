//! `rdmakit pipe`: carries standard input to a listener's standard output.

use super::options::TestOptions;
use super::{Usage, listening};
use crate::host::closed_streams::was_closed;
use crate::model::IpAndPort;
use crate::peer::Sink;
use crate::peer::listener::{self, Config, Event};
use crate::report::{self, Log, print_error};
use crate::units::figure;
use clap::Args;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

/// Carry standard input to a listener's standard output over RDMA, unencrypted
#[derive(Args)]
#[command(mut_arg("gpu", |arg| arg.hide(true)), mut_arg("remote_gpu", |arg| arg.hide(true)))]
#[command(after_help = "\
Examples:
  rdmakit pipe --listen --key-file rdmakit.key > image.raw
  rdmakit pipe node2 --key-file rdmakit.key < image.raw

Both ends exit with 0 only once the listener has written every byte.")]
pub struct Pipe {
    /// Wait for one stream, and write it to standard output
    #[arg(short, long, required_unless_present = "host", help_heading = "Control connection")]
    #[arg(conflicts_with_all = ["host", "json", "remote_device", "remote_gid_index", "mtu", "tclass", "sl"])]
    #[arg(conflicts_with_all = ["flow_label", "governor", "strict", "html", "csv", "prometheus"])]
    #[arg(conflicts_with_all = ["dscp", "ignore", "brief"])]
    listen: bool,
    /// With --listen, the address to listen on [default: all]
    #[arg(long, value_name = "ADDRESS", conflicts_with = "host", help_heading = "Control connection")]
    bind: Option<IpAndPort>,
    #[command(flatten)]
    test: TestOptions,
}

impl Pipe {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        if self.test.ssh {
            return Err(Usage(
                "pipe needs `rdmakit pipe --listen` at the other end, and cannot start that through --ssh"
                    .into(),
            ));
        } else if self.test.rdma_cm {
            return Err(Usage("pipe's channel does not connect through librdmacm, so it takes no -R".into()));
        } else if self.test.gpu.is_given() {
            return Err(Usage("pipe's stream is read and written by the CPU, so it takes no --gpu".into()));
        } else if self.listen {
            return self.listen();
        }
        let mut input = open_stream(std::io::stdin(), "input")?;
        self.test.run("pipe", |job, report| {
            let started = Instant::now();
            match job.pipe(&mut input) {
                Ok(bytes) => {
                    let seconds = started.elapsed().as_secs_f64();
                    let gbps = figure(8e-9 * bytes as f64 / seconds);
                    print_error(&format!(
                        "the listener has all {bytes} bytes, after {} s ({gbps} Gb/s)\n",
                        figure(seconds)
                    ));
                }
                Err(findings) => report.add(findings),
            }
        })
    }

    /// The listener's end. Standard output carries the stream, so all messages go to standard error.
    fn listen(&self) -> Result<ExitCode, Usage> {
        let sink = Arc::new(Sink::new(open_stream(std::io::stdout(), "output")?));
        let server = match listening::KeyedListener::open(&self.test.credentials, self.bind, self.test.port)?
        {
            Ok(server) => server,
            Err(why) => return listening::fail(&why),
        };
        print_error(&server.announcement("pipe"));
        let config = Config {
            key: server.key,
            caps: None,
            max_clients: 16,
            free: crate::host::resources::free(),
            pick: self.test.local.filter(),
            sink: Some(Arc::clone(&sink)),
            agent: None,
        };
        let lines = Log::start()?;
        let log_for_events = lines.clone();
        listener::run(&server.socket, config, move |event| {
            if matches!(event, Event::TurnedAway(..) | Event::Trouble(_)) {
                listening::log(&log_for_events, event);
            }
        });
        lines.flush();
        match sink.ended.get() {
            Some((_, None)) => Ok(report::done()),
            Some((bytes, Some(why))) => {
                listening::fail(&format!("the stream is incomplete after {bytes} bytes: {why}"))
            }
            None => listening::fail("stopped before a whole stream had come"),
        }
    }
}

/// A closed stream would read as empty or swallow the data, and both ends would report success.
fn open_stream(stream: impl AsFd + AsRawFd, name: &str) -> Result<File, Usage> {
    if was_closed(&stream) {
        return Err(Usage(format!("standard {name} is closed; redirect it to a file or a pipe")));
    }
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}
