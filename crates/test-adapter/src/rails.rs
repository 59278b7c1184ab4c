//! The settings that give a host of the test adapter several rails, and plant faults on them.

use crate::settings::within;

/// Rails are numbered from 0, as their devices are.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rails {
    /// `None` leaves the host with its profile's devices.
    pub(crate) count: Option<usize>,
    pub(crate) dead: Option<usize>,
    pub(crate) down: Option<usize>,
    pub(crate) slow: Option<usize>,
    pub(crate) share_one_link: bool,
    share_one_switch: bool,
    swapped: Option<(u8, u8)>,
    name_prefix: Option<String>,
}

impl Rails {
    pub(crate) fn set(&mut self, key: &str, value: &str) -> Option<()> {
        match key {
            "rails" => self.count = Some(within(value, 1..=16)?),
            "dead-rail" => self.dead = Some(within(value, 0..=15)?),
            "down-rail" => self.down = Some(within(value, 0..=15)?),
            "slow-rail" => self.slow = Some(within(value, 0..=15)?),
            "one-link" => self.share_one_link = value.parse().ok()?,
            "one-switch" => self.share_one_switch = value.parse().ok()?,
            "rail-names" => self.name_prefix = Some(value.into()),
            "swap" => {
                let (first, second) = value.split_once(',')?;
                self.swapped = Some((within(first, 0..=15)?, within(second, 0..=15)?));
            }
            _ => return None,
        }
        Some(())
    }

    pub(crate) fn device_name(&self, rail: usize) -> Option<String> {
        self.count.map(|_| format!("{}{rail}", self.name_prefix.as_deref().unwrap_or("mlx5_")))
    }

    /// The number of the switch that the rail's cable leads to.
    pub(crate) fn switch_of(&self, rail: u8) -> u8 {
        match self.swapped {
            _ if self.share_one_switch => 0,
            Some((first, second)) if rail == first => second,
            Some((first, second)) if rail == second => first,
            _ => rail,
        }
    }
}
