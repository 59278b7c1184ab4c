//! What `doctor` and `devices` show of a host.

mod record;
pub(super) mod table;

pub(super) use record::HostRecord;

use super::Report;
use crate::diagnose::audit::Egress;
use crate::host::snapshot::Snapshot;
use std::net::IpAddr;
use std::process::ExitCode;

impl Report {
    /// Its ports and its settings.
    pub fn host(&mut self, snapshot: &Snapshot) {
        self.document.host = Some(HostRecord::new(snapshot));
        self.show(|| table::sections([table::settings(snapshot), table::ports(snapshot)]));
    }

    /// Its ports and their GIDs.
    pub fn devices(&mut self, snapshot: &Snapshot) {
        self.document.host = Some(HostRecord::new(snapshot));
        if !snapshot.devices.is_empty() {
            self.show(|| table::sections([table::ports(snapshot), table::gids(snapshot)]));
        }
    }

    pub fn egress(&mut self, snapshot: &Snapshot, address: IpAddr, way: &Egress) {
        self.document.host = Some(HostRecord::of_way(snapshot, way));
        self.show(|| table::way(address, way));
    }

    /// A listing tests nothing, so people are shown no verdict unless something is wrong.
    pub fn finish_listing(self) -> ExitCode {
        if self.style.json || !self.document.findings.is_empty() { self.finish() } else { super::done() }
    }
}
