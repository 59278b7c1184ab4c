//! A reliable, ordered message channel over RDMA that cannot overflow a queue.
//!
//! [`Listener`] and [`Channel::connect`] set one up by address, and need no knowledge of verbs.
//! [`Endpoint`] does it over a connection of the caller's own. A [`Channel`] carries whole messages, or
//! a byte stream, and splits into a [`Sender`] and a [`Receiver`] for two threads.
//!
//! Neither the payloads nor the set-up connection are encrypted or authenticated.
//!
//! ```
//! use rdmakit_channel::{Channel, Config, DeviceChoice, Error, Listener};
//!
//! let mut config = Config::default();
//! config.device = DeviceChoice::Soft; // leave this out to use an adapter
//! let listener = Listener::bind("127.0.0.1:0", &config)?;
//! let address = listener.local_addr()?;
//! let server = std::thread::spawn(move || -> Result<(), Error> {
//!     let (mut channel, _) = listener.accept()?;
//!     let (sender, receiver) = channel.halves();
//!     while let Some(message) = receiver.recv()? {
//!         sender.send(message)?;
//!     }
//!     channel.close()
//! });
//!
//! let mut channel = Channel::connect(address, &config)?;
//! channel.send(b"hello")?;
//! assert_eq!(channel.recv()?, Some(&b"hello"[..]));
//! channel.close()?;
//! # server.join().unwrap()?;
//! # Ok::<(), Error>(())
//! ```

#![deny(missing_docs)]
#![forbid(unsafe_code)]

#[cfg(feature = "tokio")]
mod asynchronous;
mod channel;
mod config;
mod device;
mod engine;
mod error;
mod flow;
mod header;
mod receiver;
mod sender;
mod setup;
mod stats;
#[cfg(test)]
mod tests;
mod wait;
mod wire;

/// Has the examples of the README and of the manual compiled.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../../../docs/channel.md")]
struct Manual;

#[cfg(feature = "tokio")]
pub use asynchronous::AsyncChannel;
pub use channel::{Channel, Monitor};
pub use config::{Config, DeviceChoice, Mode};
pub use error::{Error, Result};
pub use receiver::Receiver;
pub use sender::Sender;
pub use setup::{Endpoint, Listener, Route};
pub use stats::Stats;
