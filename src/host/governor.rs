//! Sets the CPUs' frequency governors for `--governor performance`, and restores them afterwards. This is the
//! only setting that rdmakit changes.
//!
//! The old governors are saved to a file before any is changed. Every run that wants the change holds a
//! shared lock, which the kernel drops however the run ends. Whoever finds the file with nobody holding that
//! lock restores from it: the last run to end, or the next one after a `kill -9`.

#[cfg(test)]
mod tests;

use super::output;
use super::tree::Node;
use crate::name::Name;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::sync::Arc;
use std::time::{Duration, Instant};

const PERFORMANCE: &str = "performance";
/// Only root can write here, and a reboot clears it along with the governors.
const STATE: &str = "run/rdmakit";
const RECORD: &str = "run/rdmakit/governors.json";
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// Each CPU's governor before the change.
type Record = BTreeMap<u32, Name>;

fn cpus(root: &Node) -> impl Iterator<Item = u32> {
    let entries = root.at("sys/devices/system/cpu").children().into_iter();
    entries.filter_map(|entry| entry.name().strip_prefix("cpu")?.parse().ok())
}

fn file(root: &Node, cpu: u32) -> Node {
    root.at(format!("sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_governor"))
}

/// The governor of each CPU that has one.
pub fn current(root: &Node) -> Record {
    cpus(root).filter_map(|cpu| Some((cpu, Name::from(file(root, cpu).text()?)))).collect()
}

fn set(root: &Node, cpu: u32, governor: &str) -> io::Result<()> {
    let opened = File::options().write(true).truncate(true).open(file(root, cpu).path());
    opened
        .and_then(|mut file| file.write_all(format!("{governor}\n").as_bytes()))
        .map_err(|error| io::Error::new(error.kind(), format!("setting CPU {cpu} to {governor}: {error}")))
}

/// Opens a lock file that no other user may open, since whoever locks it can delay restoring for ever.
fn lock_file(root: &Node, name: &str) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o600).open(root.at(STATE).at(name).path())
}

/// A run holds this lock while it starts or ends, so that it does not restore what another is setting.
fn exclusive_lock(root: &Node) -> io::Result<File> {
    let (file, deadline) = (lock_file(root, "governors.turn")?, Instant::now() + LOCK_TIMEOUT);
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(_) if Instant::now() > deadline => {
                return Err(io::Error::other("another rdmakit is stuck changing them"));
            }
            Err(_) => std::thread::sleep(Duration::from_millis(5)),
        }
    }
}

fn recorded(root: &Node) -> io::Result<Record> {
    let damaged = |error| {
        io::Error::other(format!("/{RECORD} is damaged ({error}); set the governors by hand and remove it"))
    };
    root.at(RECORD).text().map_or(Ok(Record::new()), |text| serde_json::from_str(&text).map_err(damaged))
}

/// Restores the saved governors unless a run still wants them changed, and returns whether it did. The caller
/// must hold `exclusive_lock`.
fn restore_if_unused(root: &Node) -> io::Result<bool> {
    let users = lock_file(root, "governors.users")?;
    match users.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(false),
        other => other?,
    }
    let _ = users.unlock();
    if !root.at(RECORD).exists() {
        return Ok(false);
    }
    // If somebody has set another governor since, their choice stays.
    let ours = |(cpu, _): &(u32, Name)| file(root, *cpu).text().as_deref() == Some(PERFORMANCE);
    let outcomes: Vec<_> =
        recorded(root)?.into_iter().filter(ours).map(|(cpu, old)| set(root, cpu, old.as_str())).collect();
    // After a failure the record stays, for the next run to try again.
    outcomes.into_iter().collect::<io::Result<()>>()?;
    fs::remove_file(root.at(RECORD).path()).map(|()| true)
}

/// Restores what a killed run left behind, and returns whether there was any such thing.
pub fn recover(root: &Node) -> io::Result<bool> {
    if !root.at(RECORD).exists() {
        return Ok(false);
    }
    match exclusive_lock(root) {
        // A user other than root cannot even tell whether the run that saved them is still going.
        Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => {
            Ok(false)
        }
        exclusive_lock => exclusive_lock.and_then(|_lock| restore_if_unused(root)),
    }
}

/// Keeps every CPU at `performance` until it is dropped, or a signal ends the process.
pub struct PerformanceGovernor(Arc<Holder>);

struct Holder {
    root: Node,
    users: Mutex<Option<File>>,
    on_error: fn(&io::Error),
}

impl Holder {
    fn release(&self) {
        let mut users = self.users.lock();
        let Some(lock) = users.take() else { return };
        // A child that is between fork and exec shares the lock, so closing would not be enough.
        let _ = lock.unlock();
        if let Err(error) = exclusive_lock(&self.root).and_then(|_lock| restore_if_unused(&self.root)) {
            (self.on_error)(&error);
        }
    }
}

impl PerformanceGovernor {
    /// Sets the governors. `on_error` is called if they cannot be restored later.
    pub fn start(root: &Node, on_error: fn(&io::Error)) -> io::Result<Self> {
        let governor = Self(Arc::new(Holder { root: root.clone(), users: Mutex::new(None), on_error }));
        let holder = Arc::clone(&governor.0);
        crate::interrupt::before_fatal_signal(move || holder.release())?;
        match governor.raise() {
            // Without root the lock cannot be taken, but that is fine if no governor needs changing.
            Err(error)
                if error.kind() == ErrorKind::PermissionDenied
                    && current(root).values().all(|name| name.as_str() == PERFORMANCE) =>
            {
                Ok(governor)
            }
            raised => raised.map(|()| governor),
        }
    }

    fn raise(&self) -> io::Result<()> {
        let root = &self.0.root;
        // This mutex is held throughout, so that a signal handler restores only after the last CPU is set.
        let mut users = self.0.users.lock();
        fs::DirBuilder::new().recursive(true).mode(0o755).create(root.at(STATE).path())?;
        let _lock = exclusive_lock(root)?;
        let mut record = recorded(root)?;
        users.insert(lock_file(root, "governors.users")?).try_lock_shared()?;
        let mut slow = current(root);
        slow.retain(|_, name| name.as_str() != PERFORMANCE);
        record.extend(slow.clone());
        output::write(root.at(RECORD).path(), &serde_json::to_vec(&record)?, output::PUBLIC)?;
        slow.into_keys().try_for_each(|cpu| set(root, cpu, PERFORMANCE))
    }
}

impl Drop for PerformanceGovernor {
    fn drop(&mut self) {
        self.0.release();
    }
}
