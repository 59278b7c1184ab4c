//! Helpers for the end-to-end tests: start rdmakit, wait for it, and check its report.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rdmakit_test_adapter::{Adapter, broken_rules};
use serde_json::Value;
use std::fs::File;
use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};
use tempfile::NamedTempFile;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_rdmakit");
pub const KEY: &str = "rk1-0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
pub const OPS: [&str; 7] = ["write", "read", "send", "write-imm", "fetch-add", "compare-swap", "channel"];
/// The longest wait for anything. A passing test never reaches it.
const TIMEOUT: Duration = Duration::from_secs(120);

static MACHINE: RwLock<()> = RwLock::new(());

/// Takes a shared lock on the machine. A test that judges speed takes [`alone`] instead.
pub fn together() -> RwLockReadGuard<'static, ()> {
    MACHINE.read().unwrap_or_else(|poisoned| poisoned.into_inner())
}

pub fn alone() -> RwLockWriteGuard<'static, ()> {
    MACHINE.write().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// Says aloud that a test cannot run here, and fails where every test must.
#[track_caller]
pub fn skip(why: &str) {
    assert!(std::env::var_os("RDMAKIT_NO_SKIP").is_none(), "{why}");
    // Unlike `eprintln!`, this is not captured by the test runner.
    std::io::stderr().write_all(format!("SKIPPED: {why}\n").as_bytes()).unwrap();
}

/// The program with these words as arguments, and the tests' key.
pub fn rdmakit(words: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(words.split_whitespace()).env("RDMAKIT_KEY", KEY).stdin(Stdio::null());
    command
}

/// A client of the server at `host`, on the soft device, that reports in JSON.
pub fn client(host: &str, words: &str) -> Command {
    rdmakit(&format!("{words} {host} -d soft --json"))
}

/// Like [`rdmakit`], under a hard `ulimit -n`.
pub fn with_descriptor_limit(limit: u32, words: &str) -> Command {
    let mut command = Command::new("prlimit");
    command.arg(format!("--nofile={limit}")).arg(PROGRAM).args(words.split_whitespace());
    command.env("RDMAKIT_KEY", KEY).stdin(Stdio::null());
    command
}

pub fn on(adapter: &Adapter, words: &str) -> Command {
    let mut command = rdmakit(words);
    command.envs(adapter.env().unwrap());
    command
}

#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A running program, which is killed when this is dropped.
pub struct Running {
    pub child: Child,
    outputs: [NamedTempFile; 2],
}

#[derive(Debug)]
pub struct Ended {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn start(command: &mut Command) -> Running {
    start_with_output(command, None)
}

/// Like [`start`], but standard output goes to `stdout` if given, rather than to a temporary file.
pub fn start_with_output(command: &mut Command, stdout: Option<Stdio>) -> Running {
    let outputs = [(); 2].map(|()| NamedTempFile::new().unwrap());
    let [out, err] = outputs.each_ref().map(|file| File::create(file).unwrap());
    Running { child: command.stdout(stdout.unwrap_or(out.into())).stderr(err).spawn().unwrap(), outputs }
}

pub fn run(command: &mut Command) -> Ended {
    start(command).wait()
}

impl Running {
    fn output(&self, index: usize) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.outputs[index]).unwrap()).into_owned()
    }

    /// Waits for a whole line that has `text`, on either stream, and returns what follows `text`.
    #[track_caller]
    pub fn await_line(&mut self, text: &str) -> String {
        eventually(text, || {
            let ended = self.child.try_wait().unwrap().is_some();
            let said = self.output(0) + &self.output(1);
            let found = said.split_once(text).and_then(|(_, rest)| Some(rest.split_once('\n')?.0.to_owned()));
            assert!(found.is_some() || !ended, "it ended without saying {text:?}: {said}");
            found
        })
    }

    /// The port that a server was given for `-p 0`.
    pub fn port(&mut self) -> u16 {
        let address = self.await_line("listening on ");
        address.split(',').next().unwrap().rsplit(':').next().unwrap().parse().unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// The process's numbers of threads and of open descriptors.
    pub fn threads_and_fds(&self) -> [usize; 2] {
        ["task", "fd"]
            .map(|what| std::fs::read_dir(format!("/proc/{}/{what}", self.child.id())).unwrap().count())
    }

    #[track_caller]
    pub fn wait(mut self) -> Ended {
        let status = eventually("the program to end", || self.child.try_wait().unwrap());
        let ended = Ended { status: status.code(), stdout: self.output(0), stderr: self.output(1) };
        let stderr = &ended.stderr;
        assert!(broken_rules(stderr).is_empty() && !stderr.contains("panicked"), "{stderr}");
        ended
    }

    #[track_caller]
    pub fn stop(self) -> Ended {
        self.signal(Signal::SIGTERM);
        self.wait()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Starts a server on a free port of loopback, and gives `HOST:PORT` for its clients.
pub fn serve(mut command: Command, address: &str) -> (Running, String) {
    let mut server = start(command.args(["-p", "0", "--bind", address]));
    let port = server.port();
    (server, format!("[{address}]:{port}"))
}

/// Runs a client on `here` against a server on `there`, which is host 2.
#[track_caller]
pub fn between(here: &Adapter, there: &Adapter, words: &str) -> Ended {
    let (server, host) = serve(on(&there.clone().host(2), "serve"), "127.0.0.2");
    let ended = run(&mut on(here, &format!("{words} {host}")));
    assert_eq!(server.stop().status, Some(0));
    ended
}

impl Ended {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }

    /// Returns the JSON report, after asserting the status and that the first finding is `id`. With no `id`,
    /// the first finding may be a note at most.
    #[track_caller]
    pub fn reports(&self, status: i32, id: Option<&str>) -> Value {
        let report = self.json();
        let first = &report["findings"][0];
        let expected = id.map_or(first.is_null() || first["severity"] == "note", |id| first["id"] == id);
        let is_right = self.status == Some(status) && expected && report["schema"] == 1;
        assert!(is_right, "{}\n{}", self.stdout, self.stderr);
        report
    }

    #[track_caller]
    pub fn passes(&self) -> Value {
        let report = self.reports(0, None);
        assert_eq!(report["verdict"], "pass");
        report
    }

    /// Asserts that `check` measured everything, and found nothing wrong but for its speed.
    #[track_caller]
    pub fn checks_at_any_speed(&self) -> Value {
        let report = self.json();
        let ops: Vec<_> = results(&report).iter().map(|result| &result["op"]).collect();
        let is_harmless = |finding: &Value| finding["severity"] == "note" || finding["id"] == "bandwidth-low";
        let works = report["findings"].as_array().unwrap().iter().all(is_harmless);
        assert!(works && ops == ["ping", "write", "read", "send"], "{report:#}");
        report
    }
}

pub fn has_finding(report: &Value, id: &str) -> bool {
    report["findings"].as_array().unwrap().iter().any(|finding| finding["id"] == id)
}

pub fn results(report: &Value) -> &[Value] {
    report["results"].as_array().unwrap()
}
