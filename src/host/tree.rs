//! Reading sysfs and procfs, where any attribute may be missing, empty or unreadable.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// No attribute is longer, but a recorded tree could hold anything.
const LONGEST: u64 = 1 << 20;

/// A place in a tree that holds `sys` and `proc`: this machine's, or a recorded one.
#[derive(Clone, Debug)]
pub struct Node(PathBuf);

impl Node {
    pub fn this_machine() -> Self {
        Self::root("/")
    }

    pub fn root(directory: impl Into<PathBuf>) -> Self {
        Self(directory.into())
    }

    /// `path` is relative.
    pub fn at(&self, path: impl AsRef<Path>) -> Self {
        Self(self.0.join(path))
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    pub fn name(&self) -> &str {
        self.0.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// The contents without the white space around them, unless that leaves nothing.
    pub fn text(&self) -> Option<String> {
        let mut bytes = Vec::new();
        std::fs::File::open(&self.0).ok()?.take(LONGEST).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// The first word, as in `8.0 GT/s PCIe` and `4: ACTIVE`.
    pub fn number<T: FromStr>(&self) -> Option<T> {
        self.text()?.split([' ', ':', '\n']).next()?.parse().ok()
    }

    /// The entries of this directory, in order of name.
    pub fn children(&self) -> Vec<Self> {
        let mut paths: Vec<_> =
            self.0.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        paths.sort();
        paths.into_iter().map(Self).collect()
    }

    /// The directory that this leads to once links are followed, and each one above it.
    pub fn ancestry(&self) -> Vec<Self> {
        self.0.canonicalize().iter().flat_map(|path| path.ancestors()).map(Self::root).collect()
    }
}
