//! Rules from evidence to findings. No I/O.
//!
//! A wrong diagnosis is worse than none: where the evidence fits several causes, a finding lists them.

pub mod audit;
pub mod choice;
pub mod clock;
pub mod cm;
pub mod dead_path;
mod finding;
pub mod kinds;
pub mod reach;
pub mod run;
pub mod speed;
mod told;
pub mod traffic;
mod wording;

pub use finding::{Finding, Kind, Outcome, Severity, Side, Verdict};
pub use told::Told;
pub use wording::setup_fix;
