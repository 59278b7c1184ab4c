//! Rules from evidence to findings. No I/O.
//!
//! A wrong diagnosis is worse than none: where the evidence fits several causes, a finding lists them.

pub mod audit;
pub mod busy_port;
pub mod changes;
pub mod choice;
pub mod clock;
pub mod cm;
pub mod congestion;
pub mod connect;
pub mod dead_path;
pub mod efa;
pub mod expectation;
pub mod flows;
pub mod gpu;
pub mod history;
pub mod kinds;
pub mod live;
pub mod lossless;
pub mod pcie;
pub mod rails;
pub mod remedy;
pub mod run;
pub mod selection;
pub mod speed;
pub mod swapped;
pub mod traffic;
pub mod wording;

pub use remedy::hosts_to_pull;
