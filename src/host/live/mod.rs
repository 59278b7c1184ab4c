//! Samples every port of a host again and again, for `top` and `watch`, while devices come and go. No device
//! is opened. Each has a thread, so one with stuck firmware holds up no other.

mod device;

pub use device::{PortFacts, PortSample};

use super::bounded::MOST_DEVICES;
use super::timeout::DEVICE_TIMEOUT;
use super::tree::Node;
use crate::model::hostlist;
use crate::name::Name;
use device::DeviceReader;
use parking_lot::Mutex;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

/// How long a sample waits for a device. A later answer goes into a later sample.
const WAIT: Duration = Duration::from_secs(1);

pub struct DeviceSample {
    pub name: Name,
    /// `None` while the driver has not answered.
    pub ports: Option<Vec<PortSample>>,
    /// How long the driver has been silent, once that is longer than any healthy one takes.
    pub stuck_for: Option<Duration>,
}

pub struct HostSampler {
    root: Node,
    /// In the order of their names.
    workers: Vec<Worker>,
    has_sampled: bool,
}

struct Worker {
    entry: PathBuf,
    name: Name,
    /// Has the device read. The thread ends when this is dropped.
    ask: Box<dyn Fn() + Send>,
    answers: Receiver<Vec<PortSample>>,
    asked_at: Option<Instant>,
}

impl HostSampler {
    pub fn new(root: Node) -> Self {
        Self { root, workers: Vec::new(), has_sampled: false }
    }

    pub fn sample(&mut self) -> Vec<DeviceSample> {
        self.follow_devices();
        let now = Instant::now();
        for worker in self.workers.iter_mut().filter(|worker| worker.asked_at.is_none()) {
            (worker.ask)();
            worker.asked_at = Some(now);
        }
        let collect = |worker: &mut Worker| {
            let waited = worker.asked_at.map_or(WAIT, |asked| asked.elapsed());
            let ports = worker.answers.recv_timeout(WAIT.saturating_sub(waited)).ok();
            worker.asked_at.take_if(|_| ports.is_some());
            let stuck_for = Some(waited).filter(|&waited| ports.is_none() && waited >= DEVICE_TIMEOUT);
            DeviceSample { name: worker.name.clone(), ports, stuck_for }
        };
        self.workers.iter_mut().map(collect).collect()
    }

    fn follow_devices(&mut self) {
        let mut entries = self.root.at("sys/class/infiniband").children();
        entries.truncate(MOST_DEVICES);
        let is_at = |worker: &Worker, entry: &Node| worker.entry.as_os_str() == entry.path().as_os_str();
        self.workers.retain(|worker| entries.iter().any(|entry| is_at(worker, entry)));
        entries.retain(|entry| !self.workers.iter().any(|worker| is_at(worker, entry)));
        // Two odd names can have one safe form, so a name that is safe already gets it first.
        entries.sort_by_key(|entry| Name::new(entry.name()).as_str() != entry.name());
        for entry in &entries {
            let safe = Name::new(entry.name());
            let others = (2..).map(|n| Name::new(&format!("{:.240}-{n}", safe.as_str())));
            let is_free = |name: &Name| self.workers.iter().all(|worker| worker.name != *name);
            let name = [safe.clone()].into_iter().chain(others).find(is_free).unwrap_or(safe.clone());
            let reader = DeviceReader::new(&self.root, entry, name.clone(), self.has_sampled);
            self.workers.push(Worker::start(entry, name, reader));
        }
        if !entries.is_empty() {
            self.workers.sort_by_cached_key(|worker| hostlist::natural(worker.name.as_str()));
        }
        self.has_sampled = true;
    }
}

impl Worker {
    fn start(entry: &Node, name: Name, reader: DeviceReader) -> Self {
        let ((ask, requests), (answer, answers)): ((Sender<()>, _), _) = (mpsc::channel(), mpsc::channel());
        let reader = Arc::new(Mutex::new(reader));
        let read = move || drop(answer.send(reader.lock().sample()));
        let on_thread = read.clone();
        let thread = std::thread::Builder::new().name("sampler".into());
        // If no thread can start, the device is read here: a late answer is better than blaming it.
        let ask: Box<dyn Fn() + Send> = match thread.spawn(move || requests.iter().for_each(|()| on_thread()))
        {
            Ok(_) => Box::new(move || ask.send(()).unwrap_or_default()),
            Err(_) => Box::new(read),
        };
        Self { entry: entry.path().into(), name, ask, answers, asked_at: None }
    }
}
