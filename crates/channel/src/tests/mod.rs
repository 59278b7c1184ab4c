//! The shipped engine on a simulated device.

mod fuzz;
mod model;
mod schedules;
mod sim;
mod threads;
