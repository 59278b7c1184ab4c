//! The shipped engine on a simulated device.

mod model;
mod schedules;
mod sim;
mod threads;
