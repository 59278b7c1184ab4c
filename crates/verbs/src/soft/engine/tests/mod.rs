//! Tests of the soft engine: two engines on a virtual clock, joined by a link with injected faults.

mod faults;
mod fuzz;
mod network;
mod protocol;
