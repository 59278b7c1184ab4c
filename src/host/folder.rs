//! An open directory of sysfs, for reading many short files often. A [`Node`] walks its whole path for each
//! file, and in a recorded tree checks every link on the way.

use super::tree::Node;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, open, openat};
use nix::sys::stat::{Mode, fstatat};
use std::os::fd::{AsRawFd, OwnedFd};

const DIRECTORY: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_PATH).union(OFlag::O_CLOEXEC);
const FILE: OFlag = OFlag::O_NOFOLLOW.union(OFlag::O_NONBLOCK).union(OFlag::O_CLOEXEC);
/// More entries than any directory of counters or ports has.
const MOST_ENTRIES: usize = 4096;

pub(super) struct Folder {
    node: Node,
    fd: OwnedFd,
    /// The entries that a listing has shown to be ordinary files.
    files: Vec<String>,
}

impl Folder {
    pub(super) fn open(node: &Node) -> Option<Self> {
        // The kernel tells where the links have led in one call, where following them takes one for each
        // part.
        let is_inside = |folder: &Self| {
            let place = std::fs::read_link(format!("/proc/self/fd/{}", folder.fd.as_raw_fd()));
            place.is_ok_and(|place| node.tree_holds(&place))
        };
        Self::open_resolved(node).filter(|folder| node.is_this_machine() || is_inside(folder))
    }

    /// Opens a node whose path has no links, as [`Node::ancestry`] gives it.
    pub(super) fn open_resolved(node: &Node) -> Option<Self> {
        Some(Self::new(node.clone(), open(node.path(), DIRECTORY, Mode::empty()).ok()?))
    }

    fn new(node: Node, fd: OwnedFd) -> Self {
        Self { node, fd, files: Vec::new() }
    }

    pub(super) fn folder(&self, name: &str) -> Option<Self> {
        match openat(&self.fd, name, DIRECTORY | OFlag::O_NOFOLLOW, Mode::empty()) {
            Ok(fd) => Some(Self::new(self.node.at(name), fd)),
            Err(Errno::ENOTDIR | Errno::ELOOP) => Self::open(&self.node.at(name)),
            Err(_) => None,
        }
    }

    /// The names of the entries, in no order.
    pub(super) fn names(&mut self) -> Vec<String> {
        let entries = self.node.path().read_dir().into_iter().flatten().take(MOST_ENTRIES).flatten();
        let name = |entry: std::fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            self.files.extend(entry.file_type().is_ok_and(|kind| kind.is_file()).then(|| name.clone()));
            Some(name)
        };
        entries.filter_map(name).collect()
    }

    /// The type of an entry. Only a recorded tree can have a pipe or a device in an attribute's place.
    fn kind(&self, name: &str) -> Result<libc::mode_t, Errno> {
        if self.node.is_this_machine() || self.files.iter().any(|file| file == name) {
            return Ok(libc::S_IFREG);
        }
        Ok(fstatat(&self.fd, name, AtFlags::AT_SYMLINK_NOFOLLOW)?.st_mode & libc::S_IFMT)
    }

    /// The start of an ordinary file, without the white space around it.
    pub(super) fn read(&self, name: &str) -> Result<String, Errno> {
        match self.kind(name)? {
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
