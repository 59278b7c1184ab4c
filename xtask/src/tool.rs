//! Runs programs on this machine, each under a deadline.

use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use crate::wait::Limit;

const QUICK: Limit = Limit::firm(Duration::from_secs(60));
const SLOW: Limit = Limit::new(Duration::from_secs(30 * 60));

/// Both methods return standard output, and fail unless the status is 0.
pub trait Tool {
    /// For a step of a second or so, which Ctrl-C lets finish.
    fn quick(&mut self) -> Result<String>;
    /// For a build or a download.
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

fn run(command: &mut Command, limit: Limit) -> Result<String> {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let reader = read_in_background(child.stdout.take().context("no standard output")?);
    let status = limit.poll(|| Ok(child.try_wait()?)).inspect_err(|_| {
        let _ = child.kill();
        let _ = child.wait();
    })?;
    // A process that the program left behind may hold the pipe open.
    QUICK.until(|| reader.is_finished())?;
    let stdout = reader.join().map_err(|_| anyhow!("the reader panicked"))??;
    ensure!(status.success(), "{status}\n{stdout}");
    Ok(stdout)
}

fn read_in_background(mut pipe: impl Read + Send + 'static) -> JoinHandle<io::Result<String>> {
    thread::spawn(move || {
        let mut bytes = Vec::new();
        pipe.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    })
}
