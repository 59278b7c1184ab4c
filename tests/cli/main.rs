//! End-to-end tests that run the rdmakit program, on the soft device and on the test adapter's profiles.

mod adapter;
mod compat;
mod compat_flags;
mod connectx;
mod efa;
mod explain;
mod fuzz;
mod gpu;
mod harness;
mod inputs;
mod installing;
mod load;
mod makers;
mod manual;
mod measuring;
mod modelled;
mod namespaces;
mod outputs;
mod pipe;
mod rails;
mod rates;
mod released;
mod serving;
mod source;
mod ssh;
mod verdicts;
