//! A child process that a test never waits for without a deadline, and never leaves behind.

use std::io::{self, ErrorKind, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Long enough for a machine under load. A passing test never reaches it.
const TIMEOUT: Duration = Duration::from_secs(120);

/// A child process with its output captured. It is killed when dropped.
pub struct Process {
    child: Child,
    readers: Vec<JoinHandle<String>>,
}

/// How a process ended, and what it printed.
#[derive(Debug)]
pub struct Ended {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

fn read_all(mut pipe: impl Read + Send + 'static) -> JoinHandle<String> {
    thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = pipe.read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    })
}

impl Process {
    /// Starts `command` with its output captured.
    pub fn start(command: &mut Command) -> io::Result<Self> {
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let readers = [child.stdout.take().map(read_all), child.stderr.take().map(read_all)];
        Ok(Self { child, readers: readers.into_iter().flatten().collect() })
    }

    /// Waits until something listens on TCP `port`, or the process ends. This reads /proc rather than
    /// connecting, since stock servers accept only once.
    pub fn await_listener(&mut self, port: u16) -> io::Result<()> {
        const LISTEN: &str = "0A";
        let suffix = format!(":{port:04X}");
        let listens = |line: &str| {
            let fields: Vec<_> = line.split_whitespace().take(4).collect();
            matches!(fields[..], [_, local, _, LISTEN] if local.ends_with(&suffix))
        };
        until(|| {
            let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(std::fs::read_to_string);
            Ok(tables.iter().flatten().any(|table| table.lines().any(listens))
                || self.child.try_wait()?.is_some())
        })
    }

    /// Waits for the process to end. One that takes too long is killed, which its status then shows.
    pub fn wait(mut self) -> io::Result<Ended> {
        if until(|| Ok(self.child.try_wait()?.is_some())).is_err() {
            self.child.kill()?;
        }
        let status = self.child.wait()?;
        until(|| Ok(self.readers.iter().all(JoinHandle::is_finished)))?;
        let mut texts = self.readers.drain(..).map(|reader| reader.join().unwrap_or_default());
        Ok(Ended {
            status,
            stdout: texts.next().unwrap_or_default(),
            stderr: texts.next().unwrap_or_default(),
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn until(mut done: impl FnMut() -> io::Result<bool>) -> io::Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    while !done()? {
        if Instant::now() > deadline {
            return Err(ErrorKind::TimedOut.into());
        }
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
