//! A snapshot in a file.

use super::{Snapshot, VERSION};
use crate::host::input::{self, Input};
use crate::host::whole_file;
use serde::Deserialize;
use std::io;
use std::path::Path;

const LONGEST: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Read(#[from] io::Error),
    #[error("it is not a whole snapshot from `rdmakit doctor --record`: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("it has version {0}, and this rdmakit reads up to {VERSION}; use a newer one")]
    Newer(u32),
}

impl Snapshot {
    pub fn save(&self, path: &Path) -> io::Result<()> {
        whole_file::write(path, (serde_json::to_string_pretty(self)? + "\n").as_bytes())
    }

    pub fn load(path: &Path) -> Result<Self, LoadError> {
        #[derive(Deserialize)]
        struct Heading {
            rdmakit_snapshot: u32,
        }
        let text = input::text(Input::open(path)?, LONGEST)?;
        match serde_json::from_str::<Heading>(&text)?.rdmakit_snapshot {
            ..=VERSION => Ok(serde_json::from_str(&text)?),
            newer => Err(LoadError::Newer(newer)),
        }
    }
}
