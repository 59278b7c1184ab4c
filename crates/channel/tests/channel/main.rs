//! The public API, on the soft device over loopback.

mod asynchronous;
mod closing;
mod fixture;
mod messages;
mod setup;
mod streams;
mod waiting;
