//! One difference between two saved runs or snapshots, as `diff` records it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Worse,
    /// Neither worse nor better in itself, as another firmware is.
    Different,
    Better,
}

/// All of its text may come from a file, so whoever shows it escapes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub what: String,
    pub old: Value,
    pub new: Value,
    pub effect: Effect,
}
