//! What `--as` records in a run: the library, and the ports that it would use. See docs/json.md.

use super::library::Setting;
use crate::name::Name;
use rdmakit_verbs::Gid;
use serde::{Deserialize, Serialize};

#[derive(Serialize)]
pub struct SelectionRecord {
    pub library: LibraryRecord,
    pub selection: Vec<ChoiceRecord>,
    /// The peer's, from `check`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote_selection: Option<Vec<ChoiceRecord>>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LibraryRecord {
    pub name: String,
    pub version: String,
    /// No version was given, so the newest was taken.
    pub version_assumed: bool,
    /// This host's definitions that hold.
    pub settings: Vec<Setting>,
}

#[derive(Serialize, Deserialize)]
pub struct ChoiceRecord {
    pub device: Name,
    pub port: u8,
    pub gid_index: u8,
    pub gid: Option<Gid>,
    pub pkey_index: u16,
    pub traffic_class: u8,
    pub service_level: u8,
    /// The exponent in 4.096 us times 2^N. 0 waits for ever.
    pub timeout: u8,
}
