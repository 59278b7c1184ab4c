//! A snapshot in a file.

use super::{Snapshot, VERSION};
use crate::host::input::{self, Input};
use crate::host::output;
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
    #[error("it is not a snapshot from `rdmakit doctor --record`, as no line starts a JSON document")]
    NoJson,
    #[error("it has version {0}, and this rdmakit reads up to {VERSION}; use a newer one")]
    Newer(u32),
}

impl Snapshot {
    pub fn save(&self, path: &Path) -> io::Result<()> {
        output::write(path, (serde_json::to_string_pretty(self)? + "\n").as_bytes(), output::PUBLIC)
    }

    pub fn load(path: &Path) -> Result<Self, LoadError> {
        let text = input::text(Input::open(path)?, LONGEST)?;
        // With `2>&1`, other lines surround a snapshot that was recorded to standard output.
        let mut json = text.as_bytes();
        if !input::skip_to_json(&mut json, LONGEST)? {
            return Err(LoadError::NoJson);
        }
        Self::parse(json)
    }

    /// Parses the snapshot at the start of `json`.
    pub fn parse(json: &[u8]) -> Result<Self, LoadError> {
        #[derive(Deserialize)]
        struct Heading {
            rdmakit_snapshot: u32,
        }
        let document = || serde_json::Deserializer::from_slice(json);
        match Heading::deserialize(&mut document())?.rdmakit_snapshot {
            ..=VERSION => Ok(<Self as Deserialize>::deserialize(&mut document())?),
            newer => Err(LoadError::Newer(newer)),
        }
    }
}
