//! `doctor` and `devices`, on trees that the tests build and on the test adapter.

mod chain;
mod devices;
mod files;
mod fuzz;
mod limits;
mod tree;
