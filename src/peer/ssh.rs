//! Starting the other end through ssh, and talking over its standard streams.

use super::pipe::{Deadline, Duplex};
use crate::model::secret::KEY_VARIABLE;
use crate::model::{ControlError, Target};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use std::fs::File;
use std::io::{self, Read};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How much of the end of ssh's standard error is kept, to explain a failure.
const STDERR_TAIL_BYTES: usize = 2048;

/// The arguments for rdmakit on the other host, and whether ssh may ask the user anything first.
#[derive(Clone, Copy)]
pub(super) struct RemoteCommand {
    pub(super) arguments: &'static str,
    pub(super) prompts: bool,
}

/// A running ssh process, which is ended when this is dropped.
pub(super) struct Ssh {
    child: Child,
    stderr_tail: Arc<Mutex<Vec<u8>>>,
    stderr_reader: JoinHandle<()>,
}

/// Whether ssh can ask for a password or about a host key.
pub(super) fn can_prompt() -> bool {
    File::open("/dev/tty").is_ok()
}

/// The remote script for `--copy`. It saves `len` bytes of program in a directory that allows running it,
/// and removes the file before starting it, so that nothing is left behind however it ends. The script has no
/// single quote, newline or `!`, so any login shell passes it on to `sh` whole.
fn install_script(len: usize, arguments: &str) -> String {
    format!(
        "for p in \"${{TMPDIR:-/tmp}}\" \"$HOME\"; do d=$(mktemp -d \"$p/.rdmakit.XXXXXX\") || continue; \
         f=\"$d/rdmakit\"; if touch \"$f\" && chmod 700 \"$f\" && test -x \"$f\"; then head -c {len} \
         >\"$f\"; s=$?; exec 3<\"$f\"; rm -r \"$d\"; test $s = 0 || exit 125; exec /proc/self/fd/3 \
         {arguments}; fi; rm -r \"$d\"; done; echo no directory to run a copy from >&2; exit 125"
    )
}

/// The ssh command that runs `remote` on `target`, from a copy of `copy_len` bytes if that is given.
pub(super) fn command(target: &Target, copy_len: Option<usize>, remote: RemoteCommand) -> Command {
    // Ctrl-C reaches the whole process group, and ssh must outlive it to carry the partial result. It must
    // also outlive the reader of its standard error.
    let mut command = Command::new("/bin/sh");
    command.args(["-c", "trap '' INT PIPE; exec ssh \"$@\"", "rdmakit", "-T", "-o", "ConnectTimeout=10"]);
    command.env_remove(KEY_VARIABLE);
    if !remote.prompts {
        command.args(["-o", "BatchMode=yes"]);
    }
    if let Some(port) = target.port {
        command.args(["-p", &port.to_string()]);
    }
    command.args(["--", &target.to_string()]);
    command.arg(match copy_len {
        Some(len) => format!("sh -c '{}'", install_script(len, remote.arguments)),
        None => format!("rdmakit {}", remote.arguments),
    });
    command
}

/// Adds to the `tail` that is kept of ssh's standard error.
pub(super) fn keep_tail(tail: &mut Vec<u8>, more: &[u8]) {
    tail.extend_from_slice(more);
    tail.drain(..tail.len().saturating_sub(STDERR_TAIL_BYTES));
}

pub(super) fn last_lines(tail: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(tail);
    let lines: Vec<_> =
        text.lines().map(str::trim).filter(|line| !line.is_empty()).map(String::from).collect();
    lines[lines.len().saturating_sub(5)..].to_vec()
}

impl Ssh {
    /// The outer error means that ssh did not start, and the inner one that the program could not be copied.
    pub(super) fn start(
        target: &Target,
        copy: bool,
        remote: RemoteCommand,
        deadline: Deadline,
    ) -> Result<(Self, Result<Duplex, ControlError>), io::Error> {
        let program = if copy { std::fs::read("/proc/self/exe")? } else { Vec::new() };
        let mut command = command(target, copy.then_some(program.len()), remote);
        let ((from, stdout), (stdin, to), (mut errors, stderr)) = (io::pipe()?, io::pipe()?, io::pipe()?);
        let stderr_tail = Arc::new(Mutex::new(Vec::new()));
        let tail = Arc::clone(&stderr_tail);
        let stderr_reader = std::thread::Builder::new().name("ssh-stderr".into()).spawn(move || {
            let mut chunk = [0; 1024];
            while let Ok(count @ 1..) = errors.read(&mut chunk) {
                keep_tail(&mut tail.lock(), &chunk[..count]);
            }
        })?;
        let child = command.stdin(Stdio::from(stdin)).stdout(stdout).stderr(stderr).spawn()?;
        // The command holds the child's ends of the pipes, which would otherwise never read as closed.
        drop(command);
        let ssh = Self { child, stderr_tail, stderr_reader };
        let mut duplex = Duplex::new(from, to)?;
        Ok((ssh, duplex.1.write_all(&program, deadline).map(|()| duplex)))
    }

    /// Waits briefly for ssh to end by itself.
    fn status(&mut self, wait: Duration) -> Option<std::process::ExitStatus> {
        let deadline = Instant::now() + wait;
        loop {
            match self.child.try_wait() {
                Ok(None) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(2)),
                status => return status.ok().flatten(),
            }
        }
    }

    /// ssh's exit status if it has ended, and the last lines that it or the remote shell printed.
    pub(super) fn status_and_stderr(&mut self) -> (Option<i32>, Vec<String>) {
        let status = self.status(Duration::from_millis(500));
        let deadline = Instant::now() + Duration::from_millis(200);
        while status.is_some() && !self.stderr_reader.is_finished() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        (status.and_then(|status| status.code()), last_lines(&self.stderr_tail.lock()))
    }
}

impl Drop for Ssh {
    /// Closing its input ends a healthy ssh. SIGTERM comes before SIGKILL so that it restores the terminal.
    fn drop(&mut self) {
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            if self.status(Duration::from_millis(250)).is_some() {
                return;
            }
            let _ = kill(Pid::from_raw(self.child.id() as i32), signal);
        }
        let _ = self.child.wait();
    }
}
