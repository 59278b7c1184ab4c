//! Tests of setting and restoring the governors, on a made-up sysfs tree.

use super::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

const OLD: [&str; 3] = ["powersave", "schedutil", PERFORMANCE];
const TREE: &str = "RDMAKIT_TEST_GOVERNOR_TREE";

fn tree() -> (tempfile::TempDir, Node) {
    let directory = tempfile::tempdir().unwrap();
    let root = Node::root(directory.path());
    for (cpu, governor) in (0..).zip(OLD) {
        fs::create_dir_all(file(&root, cpu).path().parent().unwrap()).unwrap();
        fs::write(file(&root, cpu).path(), governor).unwrap();
    }
    (directory, root)
}

fn governors(root: &Node) -> Vec<String> {
    current(root).values().map(Name::to_string).collect()
}

fn start(root: &Node) -> io::Result<PerformanceGovernor> {
    PerformanceGovernor::start(root, |error| panic!("{error}"))
}

fn until(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn the_last_of_two_runs_restores() {
    let (_directory, root) = tree();
    let (first, second) = (start(&root).unwrap(), start(&root).unwrap());
    drop(first);
    assert!(!recover(&root).unwrap());
    assert_eq!(governors(&root), [PERFORMANCE; 3]);
    drop(second);
    assert_eq!(governors(&root), OLD);
    assert!(!root.at(RECORD).exists());
}

#[test]
fn runs_that_come_and_go_never_lower_one_another() {
    let (_directory, root) = tree();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..5 {
                    let _governor = start(&root).unwrap();
                    assert_eq!(governors(&root), [PERFORMANCE; 3]);
                }
            });
        }
    });
    assert_eq!(governors(&root), OLD);
}

#[test]
fn a_governor_chosen_meanwhile_stays() {
    let (_directory, root) = tree();
    let governor = start(&root).unwrap();
    set(&root, 0, "ondemand").unwrap();
    drop(governor);
    assert_eq!(governors(&root), ["ondemand", "schedutil", PERFORMANCE]);
}

#[test]
fn nothing_changes_unless_it_can_be_recorded() {
    let (_directory, root) = tree();
    fs::create_dir_all(root.at(STATE).path()).unwrap();
    fs::write(root.at(RECORD).path(), "{\"0\":").unwrap();
    assert!(start(&root).is_err() && recover(&root).is_err());
    assert_eq!(governors(&root), OLD);
}

/// A run that is too stuck to stop in order, in a process of its own.
struct StuckRun(Child);

impl StuckRun {
    fn start(root: &Node) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "host::governor::tests::signals_restore_and_a_kill_is_made_good"]);
        let run = Self(command.env(TREE, root.path()).stdout(Stdio::null()).spawn().unwrap());
        until(|| governors(root) == [PERFORMANCE; 3]);
        run
    }

    fn end_with(mut self, signal: Signal) {
        until(|| {
            kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
            self.0.try_wait().unwrap().is_some()
        });
        assert_eq!(self.0.wait().unwrap().signal(), Some(signal as i32));
    }
}

impl Drop for StuckRun {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn signals_restore_and_a_kill_is_made_good() {
    if let Some(directory) = std::env::var_os(TREE) {
        crate::interrupt::install();
        let _governor = start(&Node::root(directory)).unwrap();
        return std::thread::sleep(Duration::from_secs(120));
    }
    let (_directory, root) = tree();
    for signal in [Signal::SIGINT, Signal::SIGUSR1, Signal::SIGALRM] {
        StuckRun::start(&root).end_with(signal);
        assert_eq!(governors(&root), OLD, "{signal}");
    }
    StuckRun::start(&root).end_with(Signal::SIGKILL);
    assert_eq!(governors(&root), [PERFORMANCE; 3]);
    assert!(recover(&root).unwrap());
    assert_eq!(governors(&root), OLD);

    // A run that asks for the same must not take the killed one's setting for the original.
    StuckRun::start(&root).end_with(Signal::SIGKILL);
    drop(start(&root).unwrap());
    assert_eq!(governors(&root), OLD);
}
