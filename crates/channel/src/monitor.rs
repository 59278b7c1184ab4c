//! `Monitor`: reads a channel's counters, or declares its peer dead, from a thread that owns neither half.

use crate::device::Shared;
use crate::engine::Engine;
use crate::wait::EngineLock;
use crate::{Channel, Stats};
use std::sync::{Arc, Weak};

impl Channel {
    /// A way to watch the channel, and to declare its peer dead, from any thread.
    #[doc(hidden)]
    pub fn monitor(&self) -> Monitor {
        Monitor(Arc::downgrade(&self.sender.shared))
    }
}

/// A handle on a [`Channel`] that does not keep it open.
#[derive(Clone, Debug)]
pub struct Monitor(Weak<Shared>);

impl Monitor {
    /// Makes blocked and later calls fail with [`Error::PeerLost`](crate::Error::PeerLost).
    ///
    /// What has arrived, an orderly end or a receipt included, is still delivered first. So it is safe
    /// to call this whenever the peer's control connection closes.
    pub fn peer_lost(&self) {
        if let Some(shared) = self.0.upgrade() {
            shared.with(Engine::peer_lost);
        }
    }

    /// The counters, unless the channel has been dropped.
    pub fn stats(&self) -> Option<Stats> {
        self.0.upgrade().map(|shared| shared.lock(|engine| engine.stats))
    }
}
