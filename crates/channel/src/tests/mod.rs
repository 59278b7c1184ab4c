//! Tests of the channel's real engine on a simulated queue pair.

mod fuzz;
mod model;
mod schedules;
mod sim;
mod threads;
