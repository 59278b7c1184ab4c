//! The facts of a `mesh` run: its culprits, and each rail's and each host's bandwidth and port. Single pairs
//! are too noisy and too many, so they count through their hosts' medians and through those that failed.

use super::Facts;
use crate::median::median;
use crate::model::change::Effect;
use crate::model::fleet::Fleet;
use crate::model::{Severity, Verdict};
use std::collections::BTreeMap;

/// The shares by which a median may differ between healthy runs, on adapters and on software devices.
const NOISE: [f64; 2] = [0.1, 0.6];

impl Facts {
    pub(super) fn fleet(&mut self, fleet: &Fleet) {
        for culprit in &fleet.culprits {
            self.fault(format!("culprit {}", culprit.describe()), &culprit.finding, Severity::Error);
        }
        let noise = |name: &str| {
            NOISE[usize::from(fleet.rails.iter().any(|rail| rail.name == name && rail.software))]
        };
        for rail in &fleet.rails {
            self.presence(format!("rail {}", rail.name), ["tested", "missing"], Effect::Worse);
            self.figure(format!("rail {}, median Gb/s", rail.name), rail.median_gbps, noise(&rail.name));
        }
        let (pairs, mut figures, mut failed) =
            (&fleet.pairs, BTreeMap::<_, Vec<f32>>::new(), BTreeMap::<_, i32>::new());
        for cell in &pairs.cells {
            *failed.entry(cell.rail).or_default() += i32::from(cell.verdict == Verdict::Fail);
            for (host, way) in [(cell.from, "sending"), (cell.to, "receiving")] {
                figures.entry((host, cell.rail, way)).or_default().extend(cell.gbps);
            }
        }
        for (rail, failed) in failed {
            self.ranked(format!("rail {}, failed pairs", pairs.rails[usize::from(rail)]), failed, -failed);
        }
        for ((host, rail, way), mut all) in figures {
            let (host, rail) = (&pairs.hosts[host as usize], &pairs.rails[usize::from(rail)]);
            self.figure(format!("{host} {rail} {way}, median Gb/s"), median(&mut all), noise(rail));
        }
        for host in &fleet.hosts {
            // A run of other hosts is no worse for that, but a host that was lost is.
            self.presence(format!("host {}", host.name), ["in the run", "not in the run"], Effect::Different);
            self.ranked(format!("{} lost", host.name), host.lost, u8::from(!host.lost));
            for (rail, port) in &host.ports {
                let name = format!("{} {rail}", host.name);
                self.figure(format!("{name} rate, Gb/s"), port.data_gbps, 0.01);
                self.figure(format!("{name} MTU"), port.active_mtu, 0.0);
                self.pcie(&name, port.pcie.as_ref());
                self.setting(format!("{name} firmware"), &port.firmware);
            }
        }
    }
}
