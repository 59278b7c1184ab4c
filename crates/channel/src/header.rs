//! The header of each send, which travels as its immediate value. Payloads have no header of their own.
//!
//! The top 4 bits are the kind and the low 16 the credits returned. The rest, and the unused kinds, may be
//! used only towards a peer whose hello has offered a feature that defines them.

use crate::{Error, Result};

const KIND_SHIFT: u32 = 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    /// Nothing but credits.
    Credits = 0,
    /// A piece of a message that goes on.
    Part = 1,
    /// A whole message, or its last piece.
    Last = 2,
    /// No more data follows.
    End = 3,
    /// The application has read everything before the peer's `End`.
    Receipt = 4,
    /// In place of `End`: no more data follows, and what came may be incomplete. It gets no receipt.
    Abandon = 5,
}

impl Kind {
    pub(crate) fn is_data(self) -> bool {
        matches!(self, Self::Part | Self::Last)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    pub(crate) credits: u16,
}

impl Header {
    /// The commonest header goes as no immediate value at all. That keeps a message's last packet
    /// as short as the others, so that a software device can send them in one batch.
    const PLAIN: Self = Self { kind: Kind::Last, credits: 0 };

    pub(crate) fn encode(self) -> Option<u32> {
        (self != Self::PLAIN).then(|| self.bits())
    }

    fn bits(self) -> u32 {
        (self.kind as u32) << KIND_SHIFT | u32::from(self.credits)
    }

    pub(crate) fn decode(immediate: Option<u32>) -> Result<Self> {
        let Some(value) = immediate else { return Ok(Self::PLAIN) };
        let kinds = [Kind::Credits, Kind::Part, Kind::Last, Kind::End, Kind::Receipt, Kind::Abandon];
        match kinds.get((value >> KIND_SHIFT) as usize).map(|&kind| Self { kind, credits: value as u16 }) {
            Some(header) if header.bits() == value => Ok(header),
            _ => Err(Error::Protocol("a send is of an unknown kind")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_is_fixed_and_the_rest_is_refused() {
        let header = Header { kind: Kind::Last, credits: 0x1234 };
        assert_eq!(header.encode(), Some(0x2000_1234));
        assert_eq!((Header::PLAIN.encode(), Header::decode(None).unwrap()), (None, Header::PLAIN));
        assert_eq!(Header::decode(Some(0x2000_1234)).unwrap(), header);
        for unknown in [Some(0x6000_0000), Some(0x2001_0000), Some(u32::MAX)] {
            assert!(matches!(Header::decode(unknown), Err(Error::Protocol(_))));
        }
    }
}
