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
    /// The rate left for payload. A 256-byte packet, the usual largest, takes 24 bytes of framing and header.
    pub fn payload_gbps(&self) -> f64 {
        let coding = match self.speed {
            ..6.0 => 8.0 / 10.0,
            ..33.0 => 128.0 / 130.0,
            // From generation 6, flits of 256 bytes carry 242.
            _ => 242.0 / 256.0,
        };
        f64::from(self.lanes) * self.speed * coding * 256.0 / 280.0
    }
}

impl std::fmt::Display for PcieLink {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "x{} at {} GT/s", self.lanes, self.speed)
    }
}
