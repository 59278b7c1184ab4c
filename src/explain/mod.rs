//! `explain`: finds the first real RDMA fault in the logs of a job.
//!
//! `read` streams the logs into a [`Log`] of bounded size: the events that the lines report, and the facts
//! that place them. `judge` tells causes from echoes and words the findings, and does no I/O.

#[cfg(test)]
mod cases;
mod event;
mod facts;
#[cfg(test)]
mod fuzz;
mod judge;
mod log;
mod read;
#[cfg(test)]
mod tests;
mod time;

pub use judge::judge;
pub use read::{Reader, decode};
