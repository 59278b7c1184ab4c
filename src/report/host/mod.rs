//! Adds a host to the report, for `doctor` and `devices`.

mod gpus;
mod record;
pub(super) mod table;

use super::Report;
use crate::diagnose::audit::Egress;
use crate::host::snapshot::Snapshot;
use crate::model::host_record::HostRecord;
use std::net::IpAddr;
use std::process::ExitCode;

impl Report {
    /// Shows the host's settings and ports.
    pub fn host(&mut self, snapshot: &Snapshot) {
        self.run.host = Some(HostRecord::new(snapshot));
        self.show(|| table::sections([table::settings(snapshot), table::ports(snapshot)]));
    }

    /// Shows the host's ports and their GIDs.
    pub fn devices(&mut self, snapshot: &Snapshot) {
        self.run.host = Some(HostRecord::new(snapshot));
        if !snapshot.devices.is_empty() {
            self.show(|| {
                table::sections([
                    table::ports(snapshot),
                    table::gids(snapshot),
                    table::pkeys(snapshot),
                    gpus::table(snapshot),
                ])
            });
        }
    }

    pub fn egress(&mut self, snapshot: &Snapshot, address: IpAddr, egress: &Egress) {
        self.run.host = Some(HostRecord::of_egress(snapshot, egress));
        self.run.path = Some(record::path(egress));
        self.show(|| table::egress(address, egress));
    }

    /// A listing tests nothing, so people are shown no verdict unless something is wrong.
    pub fn finish_listing(self) -> ExitCode {
        if self.style.json || !self.findings.is_empty() { self.finish() } else { super::done() }
    }
}
