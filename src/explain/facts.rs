//! What a log's ordinary lines tell about the job: whose address is whose, and each host's ports and
//! settings. The store has a fixed budget of memory.

use std::collections::HashMap;

/// Enough for 4096 hosts with eight processes each.
const BUDGET: usize = 32 << 20;
/// What the table and the allocator add to an entry's text.
const OVERHEAD: usize = 200;

/// What a fact is about. Each comment gives the key, and then the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    /// An address, a GID, or a launcher's name for a host: the host's own name.
    Owner,
    /// A launcher's label, alone or after its file's number: the host.
    Task,
    /// A file's number and torchrun's label: the host.
    LocalRank,
    /// A communicator's size and a rank in it: the host.
    Rank,
    /// A file's number: the host of all its headers.
    File,
    /// A host and a process id: the index of the device that its channels use.
    Channel,
    /// A host and a process id: nothing.
    Process,
    /// A host: NCCL's list of its ports.
    Ports,
    /// A host and a setting's name: its value.
    Setting,
    /// A GID: its device.
    Device,
    /// A host: the MTU of its connections, as `ibv_mtu` numbers it.
    Mtu,
    /// A host: the GID index of its connections.
    GidIndex,
    /// A host: whether its connections' GIDs are link-local.
    LinkLocal,
    /// A host: NCCL's version.
    Version,
    /// A host: its locked-memory limit in KiB.
    Memlock,
    /// A host and an NVMe controller: the target's address.
    Target,
}

#[derive(Default)]
pub struct Facts {
    /// `None` stands for lines that disagree.
    known: HashMap<(Topic, String), Option<String>>,
    bytes: usize,
}

impl Facts {
    pub fn learn(&mut self, topic: Topic, key: impl ToString, value: &str) {
        let (key, is_full) = ((topic, key.to_string()), self.is_full());
        match self.known.get_mut(&key) {
            Some(known) => drop(known.take_if(|known| known != value)),
            None if is_full => {}
            None => {
                self.bytes += key.1.len() + value.len() + OVERHEAD;
                self.known.insert(key, Some(value.into()));
            }
        }
    }

    /// The value on which all lines agree.
    pub fn get(&self, topic: Topic, key: impl ToString) -> Option<&str> {
        self.known.get(&(topic, key.to_string()))?.as_deref()
    }

    pub fn is_disputed(&self, topic: Topic, key: impl ToString) -> bool {
        self.known.get(&(topic, key.to_string())).is_some_and(Option::is_none)
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= BUDGET
    }
}

/// Stands for the host in the key of a fact that is gathered over the whole log.
pub const ANY_HOST: &str = "*";
