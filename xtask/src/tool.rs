//! Runs a helper program such as `ip` or `cargo` on this machine, under a timeout.

use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use crate::wait::Timeout;

const QUICK: Timeout = Timeout::uninterruptible(Duration::from_secs(60));
const SLOW: Timeout = Timeout::new(Duration::from_secs(30 * 60));

/// Runs a command to its end. Both methods return standard output, and fail unless the status is 0.
pub trait Tool {
    /// Runs a step of a second or so. Ctrl-C lets it finish.
    fn quick(&mut self) -> Result<String>;
    /// Runs a build or a download. Ctrl-C kills it.
    fn slow(&mut self) -> Result<String>;
}

impl Tool for Command {
    fn quick(&mut self) -> Result<String> {
        run(self, QUICK).with_context(|| format!("running {self:?}"))
    }

    fn slow(&mut self) -> Result<String> {
        run(self, SLOW).with_context(|| format!("running {self:?}"))
    }
}

fn run(command: &mut Command, limit: Timeout) -> Result<String> {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let reader = read_in_background(child.stdout.take().context("no standard output")?);
    let status = limit.poll(|| Ok(child.try_wait()?)).inspect_err(|_| {
        let _ = child.kill();
        let _ = child.wait();
    })?;
    // A process that the program left behind may hold the pipe open.
    QUICK.until(|| reader.is_finished())?;
    let (stdout, _) = reader.join().map_err(|_| anyhow!("the reader panicked"))??;
    ensure!(status.success(), "{status}\n{stdout}");
    Ok(stdout)
}

/// A thread that reads a pipe, and returns its text and the time at which it closed.
pub type Reader = JoinHandle<io::Result<(String, Instant)>>;

pub fn read_in_background(mut pipe: impl Read + Send + 'static) -> Reader {
    thread::spawn(move || {
        let mut bytes = Vec::new();
        pipe.read_to_end(&mut bytes)?;
        Ok((String::from_utf8_lossy(&bytes).into_owned(), Instant::now()))
    })
}
