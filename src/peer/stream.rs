//! `pipe`: one stream of bytes over the message channel, from the client to a listener.

use super::client::{ANSWER_TIME, unexpected};
use super::control::ControlConnection;
use super::message::{Reply, Request};
use super::pipe::Deadline;
use super::{ClientSession, RunError};
use crate::bench::{Adapter, Address, ChannelEndpoint, ConnectionParams, PortSelection};
use crate::interrupt;
use crate::model::{ControlError, Fault, Host, Pair};
use crate::path::Path;
use nix::poll::{PollFd, PollFlags, poll};
use parking_lot::Mutex;
use rdmakit_channel::{Channel, Config, Error};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::time::Duration;

/// How long to wait for the channel or for input before polling the control connection. The stream itself has
/// no deadline: a slow reader or writer is no fault while its process lives.
const SLICE: Duration = Duration::from_millis(200);

/// Where a listener puts its one stream, and how that ended.
pub struct Sink {
    output: Mutex<Option<File>>,
    /// The number of bytes written, and the reason if the stream is not whole.
    pub ended: OnceLock<(u64, Option<String>)>,
}

impl Sink {
    pub fn new(output: File) -> Self {
        Self { output: Mutex::new(Some(output)), ended: OnceLock::new() }
    }
}

fn config(adapter: &Adapter) -> Config {
    let mut config = Config::default();
    (config.timeout, config.max_message) = (Some(SLICE), config.buffer_size);
    config.depth = config.depth.min(adapter.deepest_queue());
    config
}

/// Turns the channel's time-out into `None`.
fn in_time<T>(outcome: rdmakit_channel::Result<T>) -> Result<Option<T>, Fault> {
    match outcome {
        Err(Error::TimedOut) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

fn stream_fault(action: &str, error: &io::Error) -> Fault {
    Fault::Stream { text: format!("{action}: {error}") }
}

impl ClientSession {
    /// Sends all of `input`, and returns how many bytes that was once the listener has written them all.
    pub fn pipe(&mut self, path: &Path, input: &mut File) -> Result<u64, RunError> {
        let ours = |fault| RunError::Fault(Host::Local, fault);
        let (adapter, params) = (
            self.adapters.attach(&PortSelection::of(path, Host::Local)).map_err(ours)?,
            ConnectionParams::of(path),
        );
        let mut conduit =
            ChannelEndpoint::new(adapter.clone(), config(&adapter), &params, None).map_err(ours)?;
        let server = match self.ask(&Request::Pipe {
            at: PortSelection::of(path, Host::Remote),
            params,
            client: conduit.address(),
        })? {
            Reply::Ready { server, .. } => server,
            other => return Err(unexpected(other)),
        };
        let outcome =
            conduit.connect(&server).map_err(ours).and_then(|channel| send(self.control(), channel, input));
        let local = match &outcome {
            Err(RunError::Control(error)) => return Err(error.clone().into()),
            Err(RunError::Fault(Host::Local, fault)) => Some(adapter.fault().unwrap_or(fault.clone())),
            _ => None,
        };
        let (remote, _) = self.finish(outcome.as_ref().ok().copied())?;
        RunError::closest(Pair { local, remote }).map_or(outcome, Err)
    }
}

fn send(control: &ControlConnection, channel: &mut Channel, input: &mut File) -> Result<u64, RunError> {
    let ours = |fault| RunError::Fault(Host::Local, fault);
    let (sender, mut total, mut ended) = (channel.halves().0, 0, false);
    loop {
        if let Some(reply) = control.poll(Duration::ZERO)? {
            return Err(unexpected(reply));
        } else if interrupt::requested() {
            return Err(ControlError::Interrupted.into());
        }
        if ended {
            match in_time(sender.finish()).map_err(ours)? {
                Some(()) => return Ok(total),
                None => continue,
            }
        }
        let Some(buffer) = in_time(sender.reserve()).map_err(ours)? else { continue };
        if poll(&mut [PollFd::new(input.as_fd(), PollFlags::POLLIN)], SLICE.as_millis() as u16).unwrap_or(0)
            == 0
        {
            continue;
        }
        match input.read(buffer) {
            Ok(0) => ended = true,
            Ok(len) => {
                total += sender.commit(len).map(|()| len as u64).map_err(|error| ours(error.into()))?
            }
            Err(error) if [io::ErrorKind::Interrupted, io::ErrorKind::WouldBlock].contains(&error.kind()) => {
            }
            Err(error) => return Err(ours(stream_fault("cannot read standard input", &error))),
        }
    }
}

/// The listener's side, from the request to the answer to `Finish`. An inner error is a refusal, and
/// leaves the sink unused.
pub(super) fn receive(
    control: &ControlConnection,
    sink: &Sink,
    adapter: Adapter,
    params: &ConnectionParams,
    client: &Address,
) -> Result<Result<Reply, Fault>, ControlError> {
    let set_up = || {
        let mut conduit = ChannelEndpoint::new(adapter.clone(), config(&adapter), params, Some(client))?;
        conduit.connect(client)?;
        let output = sink
            .output
            .lock()
            .take()
            .ok_or_else(|| Fault::Refused { why: "the listener has its one stream already".into() })?;
        Ok((conduit, output))
    };
    let (mut conduit, mut output) = match set_up() {
        Ok(parts) => parts,
        Err(fault) => return Ok(Err(fault)),
    };
    let mut total = 0;
    let outcome = control
        .send(&Reply::Ready { server: conduit.address(), cm_port: None })
        .map_err(RunError::from)
        .and_then(|()| {
            let channel = conduit.channel().map_err(|fault| RunError::Fault(Host::Local, fault))?;
            write_out(control, channel, &mut output, &mut total)
        });
    let (why, fault) = match outcome {
        Ok(true) => (None, Ok(None)),
        Ok(false) => (Some("the sender gave up".to_owned()), Ok(adapter.fault())),
        Err(RunError::Control(error)) => (Some(format!("the sender was lost: {error}")), Err(error)),
        Err(RunError::Fault(_, fault)) => {
            let told = control
                .send(&Reply::Failed { fault: fault.clone() })
                .and_then(|()| control.receive::<Request>(Deadline::of(ANSWER_TIME)));
            (Some(fault.to_string()), told.map(|_| Some(fault)))
        }
    };
    sink.ended.get_or_init(|| (total, why));
    fault.map(|fault| Ok(Reply::Finished { fault, other_clients: 0 }))
}

/// Writes the stream to `output`. Once the client has sent `Finish`, returns whether the stream was whole.
fn write_out(
    control: &ControlConnection,
    channel: &mut Channel,
    output: &mut File,
    total: &mut u64,
) -> Result<bool, RunError> {
    let ours = |fault| RunError::Fault(Host::Local, fault);
    let mut ended = false;
    loop {
        // Each message is written before the next call, which is what lets the channel's receipt leave.
        match in_time(channel.recv()).map_err(ours)? {
            Some(Some(message)) => {
                write_fully(output, message)
                    .map_err(|error| ours(stream_fault("cannot write to standard output", &error)))?;
                *total += message.len() as u64;
            }
            Some(None) => ended = true,
            None => {}
        }
        match control.poll(if ended { Duration::from_millis(2) } else { Duration::ZERO })? {
            Some(Request::Finish { sent }) => return Ok(ended && sent == Some(*total)),
            Some(_) => return Err(ControlError::Protocol("a request out of turn".into()).into()),
            None => {}
        }
    }
}

/// Writes all of `data`, even if another process that shares the descriptor has made it non-blocking.
fn write_fully(output: &mut File, mut data: &[u8]) -> io::Result<()> {
    while !data.is_empty() {
        match output.write(data) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => data = &data[count..],
            Err(error) if [io::ErrorKind::Interrupted, io::ErrorKind::WouldBlock].contains(&error.kind()) => {
                // The result of poll is not needed, since the next write reports any error.
                let _ =
                    poll(&mut [PollFd::new(output.as_fd(), PollFlags::POLLOUT)], SLICE.as_millis() as u16);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
