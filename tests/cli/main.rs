//! The program as its users run it: on the soft device, and on the test adapter's profiles.

mod adapter;
mod compat;
mod harness;
mod installing;
mod manual;
mod measuring;
mod modelled;
mod pipe;
mod serving;
mod ssh;
mod verdicts;
