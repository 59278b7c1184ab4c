//! `doctor` and `devices`, on trees that the tests build and on the test adapter.

mod adapters;
mod chain;
mod devices;
mod files;
mod fuzz;
mod gpus;
mod libraries;
mod limits;
mod lossless;
mod node_check;
mod rates;
mod routes;
mod sysfs;
mod top;
mod tree;
mod watch;
