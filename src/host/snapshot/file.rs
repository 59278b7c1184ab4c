//! A snapshot in a file.

use super::{Snapshot, VERSION};
use crate::host::whole_file;
use serde::Deserialize;
use std::io::{self, Read};
use std::path::Path;

const LONGEST: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Read(#[from] io::Error),
    #[error("it is over {} MiB, which no snapshot is", LONGEST >> 20)]
    TooLong,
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
        let mut bytes = Vec::new();
        whole_file::open(path)?.take(LONGEST + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > LONGEST {
            return Err(LoadError::TooLong);
        }
        match serde_json::from_slice::<Heading>(&bytes)?.rdmakit_snapshot {
            ..=VERSION => Ok(serde_json::from_slice(&bytes)?),
            newer => Err(LoadError::Newer(newer)),
        }
    }
}
