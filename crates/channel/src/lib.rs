//! A reliable, ordered message channel over RDMA that cannot overflow a queue.
//!
//! [`Listener`] and [`Channel::connect`] set one up by address, and need no knowledge of verbs.
//! A [`Channel`] carries whole messages, or a byte stream, and splits into a [`Sender`] and a
//! [`Receiver`] for two threads.
//!
//! Neither the payloads nor the set-up connection are encrypted or authenticated.
//!
//! Later releases keep what this documentation shows. That excludes the wording of errors, and the
//! hidden items of the `internal-unstable` feature, which is for the rdmakit program.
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
#[cfg(feature = "internal-unstable")]
mod monitor;
mod port_watch;
mod receiver;
mod sender;
mod setup;
mod stats;
#[cfg(test)]
mod tests;
mod wait;
mod wire;

/// Makes the examples in the README and in the manual doctests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../../../docs/channel.md")]
struct Manual;

#[cfg(feature = "tokio")]
pub use asynchronous::AsyncChannel;
pub use channel::Channel;
pub use config::{Config, DeviceChoice, Mode};
pub use error::{Error, Result};
/// The library whose errors and statuses an [`Error`] may hold.
pub use rdmakit_verbs as verbs;
pub use receiver::Receiver;
pub use sender::Sender;
pub use setup::Listener;
pub use stats::Stats;

#[cfg(feature = "internal-unstable")]
#[doc(hidden)]
pub use {
    monitor::Monitor,
    setup::{Endpoint, Route},
};

/// Checks at compile time that the public types keep these traits, which a private field could take away.
const _: () = {
    const fn shareable<T: Send + Sync + Unpin + std::fmt::Debug>() {}
    shareable::<(Channel, Sender, Receiver, Listener, Config, Stats, Error)>();
    #[cfg(feature = "tokio")]
    shareable::<AsyncChannel>();
};
