//! The width and speed of a PCIe link, and the payload rate that they allow.

use crate::name::Name;
use serde::{Deserialize, Serialize};

/// One link, as the function at one of its ends reports it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PcieLink {
    pub function: Name,
    pub lanes: u8,
    /// Gigatransfers a second on each lane.
    pub speed: f64,
}

impl PcieLink {
    /// The rate left for payload in packets of 256 bytes, the usual largest.
    pub fn payload_gbps(&self) -> f64 {
        self.payload_gbps_in(256.0)
    }

    /// The rate left for payload in packets of `bytes`, each of which takes 24 more for framing and header.
    pub fn payload_gbps_in(&self, bytes: f64) -> f64 {
        let coding = match self.speed {
            ..6.0 => 8.0 / 10.0,
            ..33.0 => 128.0 / 130.0,
            // From generation 6, flits of 256 bytes carry 242.
            _ => 242.0 / 256.0,
        };
        f64::from(self.lanes) * self.speed * coding * bytes / (bytes + 24.0)
    }
}

/// Why a link is no faster than it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PcieCause {
    /// The link has trained below what both of its ends can do.
    Degraded,
    /// The card could do more in a better slot.
    Slot,
    /// The card can do no more, or the slot is as good as hosts have.
    Design,
    #[default]
    #[serde(other)]
    Unknown,
}

impl PcieCause {
    /// `card` and `slot` are the best that the link's lower and upper ends can do.
    pub fn of(link: &PcieLink, card: Option<&PcieLink>, slot: Option<&PcieLink>) -> Self {
        let reaches = |lanes: u8, speed: f64| link.lanes >= lanes && link.speed >= speed;
        match (card, slot) {
            (Some(card), _) if reaches(card.lanes, card.speed) => Self::Design,
            (Some(card), Some(slot)) if !reaches(card.lanes.min(slot.lanes), card.speed.min(slot.speed)) => {
                Self::Degraded
            }
            // A host whose slot has 16 lanes of generation 5 or later has no better one.
            (Some(_), Some(_)) if reaches(16, 32.0) => Self::Design,
            (Some(_), Some(_)) => Self::Slot,
            _ => Self::Unknown,
        }
    }

    pub fn is_unknown(&self) -> bool {
        *self == Self::Unknown
    }
}

impl std::fmt::Display for PcieLink {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "x{} at {} GT/s", self.lanes, self.speed)
    }
}
