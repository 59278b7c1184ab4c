//! An open directory of sysfs, for reading many short files often. A [`Node`] walks its whole path for each
//! file, and in a recorded tree checks every link on the way.

use super::tree::Node;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, open, openat};
use nix::sys::stat::{Mode, fstatat};
use std::os::fd::OwnedFd;

const DIRECTORY: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_PATH).union(OFlag::O_CLOEXEC);
const FILE: OFlag = OFlag::O_NOFOLLOW.union(OFlag::O_NONBLOCK).union(OFlag::O_CLOEXEC);
/// More entries than any directory of counters or ports has.
const MOST_ENTRIES: usize = 4096;

pub(super) struct Folder {
    node: Node,
    fd: OwnedFd,
}

impl Folder {
    pub(super) fn open(node: &Node) -> Option<Self> {
        node.exists().then(|| Self::open_resolved(node)).flatten()
    }

    /// Opens a node whose path has no links, as [`Node::ancestry`] gives it.
    pub(super) fn open_resolved(node: &Node) -> Option<Self> {
        Some(Self { fd: open(node.path(), DIRECTORY, Mode::empty()).ok()?, node: node.clone() })
    }

    pub(super) fn folder(&self, name: &str) -> Option<Self> {
        match openat(&self.fd, name, DIRECTORY | OFlag::O_NOFOLLOW, Mode::empty()) {
            Ok(fd) => Some(Self { node: self.node.at(name), fd }),
            Err(Errno::ENOTDIR | Errno::ELOOP) => Self::open(&self.node.at(name)),
            Err(_) => None,
        }
    }

    /// The names of the entries, in no order.
    pub(super) fn names(&self) -> Vec<String> {
        let entries = self.node.path().read_dir().into_iter().flatten().take(MOST_ENTRIES).flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    /// The start of an ordinary file, without the white space around it.
    pub(super) fn read(&self, name: &str) -> Result<String, Errno> {
        match fstatat(&self.fd, name, AtFlags::AT_SYMLINK_NOFOLLOW)?.st_mode & libc::S_IFMT {
            libc::S_IFREG => {
                let mut bytes = [0; 1024];
                let len = nix::unistd::read(openat(&self.fd, name, FILE, Mode::empty())?, &mut bytes)?;
                Ok(String::from_utf8_lossy(&bytes[..len]).trim().to_owned())
            }
            libc::S_IFLNK => self.node.at(name).text().ok_or(Errno::ENOENT),
            _ => Err(Errno::ENOENT),
        }
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        self.read(name).ok().filter(|text| !text.is_empty())
    }

    pub(super) fn number(&self, name: &str) -> Option<u64> {
        self.read(name).ok()?.parse().ok()
    }
}
