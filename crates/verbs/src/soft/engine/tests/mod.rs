//! Two engines on a virtual clock, joined by a link that misbehaves to order.

mod faults;
mod fuzz;
mod network;
mod protocol;
