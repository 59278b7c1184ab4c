//! Tests of the channel's public API over loopback: on the soft device, and on the strict test adapter.

mod adapters;
mod asynchronous;
mod closing;
mod fixture;
mod messages;
mod setup;
mod streams;
mod waiting;
