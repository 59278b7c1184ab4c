//! `PortWatch`: notices that a channel's port has gone down, or that its device has failed.

use crate::{Error, Result};
use rdmakit_verbs::{AsyncEvent, Context, PortState};
use std::os::fd::BorrowedFd;

/// Takes every asynchronous event of its context, so no other channel may share that context.
pub(crate) struct PortWatch {
    context: Context,
    port: u8,
}

impl PortWatch {
    /// `None` for the soft device, whose port never goes down.
    pub(crate) fn new(context: &Context, port: u8) -> Option<Self> {
        context.event_descriptor().map(|_| Self { context: context.clone(), port })
    }

    /// Readable while the device has an event to report.
    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.context.event_descriptor()
    }

    /// Takes the waiting events, and fails if the device has failed or the port is not active.
    #[cold]
    pub(crate) fn check(&self) -> Result<()> {
        let device = || self.context.name().to_owned();
        while let Some(event) = self.context.poll_event()? {
            if event == AsyncEvent::DeviceFatal {
                return Err(Error::DeviceFatal { device: device() });
            }
        }
        // The port's state decides, and not its event: a connection outlives a flap that is already over.
        match self.context.query_port(self.port)?.state {
            PortState::Active => Ok(()),
            _ => Err(Error::PortDown { device: device(), port: self.port }),
        }
    }
}
