//! Reads files of sysfs and procfs, on this machine or in a recorded copy. Any of them may be missing, empty
//! or unreadable, which gives `None`.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

/// The most bytes read from one file. No real attribute is longer, but a recorded tree could hold anything.
const LONGEST: u64 = 1 << 20;
const MOST_ENTRIES: usize = 1 << 16;

/// A file or directory in a tree that holds `sys` and `proc`: this machine's, or a recorded one.
#[derive(Clone, Debug)]
pub struct Node {
    path: PathBuf,
    /// A recorded tree's top directory. A link that leads out of it would show this machine, so is ignored.
    top: Option<Arc<Path>>,
    /// A directory within the tree has listed this as an ordinary file. That spares following each part of
    /// its path, which counts in GID tables of 255 files a port.
    is_listed_file: bool,
}

impl Node {
    pub fn this_machine() -> Self {
        Self { path: "/".into(), top: None, is_listed_file: false }
    }

    /// The top of a recorded tree.
    pub fn root(directory: impl Into<PathBuf>) -> Self {
        let directory = directory.into();
        let path = directory.canonicalize().unwrap_or(directory);
        Self { top: Some(path.as_path().into()), path, is_listed_file: false }
    }

    pub fn is_this_machine(&self) -> bool {
        self.top.is_none()
    }

    /// The node at the relative `path` below this one.
    pub fn at(&self, path: impl AsRef<Path>) -> Self {
        self.with(self.path.join(path))
    }

    fn with(&self, path: PathBuf) -> Self {
        Self { path, top: self.top.clone(), is_listed_file: false }
    }

    fn is_inside(&self) -> bool {
        self.top.is_none() || self.path.canonicalize().is_ok_and(|path| self.tree_holds(&path))
    }

    /// Whether a path without links lies in this node's tree.
    pub(super) fn tree_holds(&self, resolved: &Path) -> bool {
        self.top.as_ref().is_none_or(|top| resolved.starts_with(top))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn exists(&self) -> bool {
        self.is_inside() && self.path.exists()
    }

    pub fn name(&self) -> &str {
        self.path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// The last part of a link's target, which need not exist.
    pub fn link_name(&self) -> Option<String> {
        let parent = self.with(self.path.parent()?.into());
        let target = self.path.read_link().ok().filter(|_| parent.is_inside())?;
        Some(target.file_name()?.to_string_lossy().into_owned())
    }

    /// The first bytes of an ordinary file. A pipe or a device in its place could block for ever.
    pub fn bytes(&self, most: u64) -> Option<Vec<u8>> {
        if !(self.is_listed_file || self.is_inside() && self.path.is_file()) {
            return None;
        }
        let file =
            std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&self.path).ok()?;
        let mut bytes = Vec::with_capacity(128);
        file.take(most).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }

    /// The contents without the white space around them, unless that leaves nothing.
    pub fn text(&self) -> Option<String> {
        Some(String::from_utf8_lossy(&self.bytes(LONGEST)?).trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// The first line of a short attribute, such as a model's name.
    pub fn first_line(&self) -> Option<String> {
        Some(self.text()?.lines().next()?.chars().take(200).collect())
    }

    /// The first word as a number, as in `8.0 GT/s PCIe` and `4: ACTIVE`.
    pub fn number<T: FromStr>(&self) -> Option<T> {
        self.text()?.split([' ', ':', '\n']).next()?.parse().ok()
    }

    /// A number written as `0x15b3`, or else in decimal.
    pub fn hex<T: TryFrom<u64>>(&self) -> Option<T> {
        let text = self.text()?;
        let value = text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16));
        value.ok()?.try_into().ok()
    }

    /// The entries of this directory, in order of name.
    pub fn children(&self) -> Vec<Self> {
        let entries = self.is_inside().then(|| self.path.read_dir().ok()).flatten().into_iter().flatten();
        let node = |entry: std::fs::DirEntry| Self {
            is_listed_file: entry.file_type().is_ok_and(|kind| kind.is_file()),
            ..self.with(entry.path())
        };
        let mut nodes: Vec<_> = entries.take(MOST_ENTRIES).flatten().map(node).collect();
        nodes.sort_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
        nodes
    }

    /// The entries of this directory, without plain files and dangling links.
    pub fn directories(&self) -> Vec<Self> {
        self.children().into_iter().filter(|entry| entry.exists() && !entry.path.is_file()).collect()
    }

    /// The directory that this node leads to once links are followed, and each one above it.
    pub fn ancestry(&self) -> Vec<Self> {
        let real = self.path.canonicalize().ok().filter(|_| self.is_inside());
        let all = real.iter().flat_map(|path| path.ancestors()).map(|path| self.with(path.into()));
        all.take_while(Self::is_inside).collect()
    }
}
