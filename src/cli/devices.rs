//! `rdmakit devices`: lists the RDMA devices, ports and GIDs, or the one GID that reaches an address.

use super::Usage;
use super::as_library::{self, AsLibrary};
use super::doctor::HostSource;
use crate::diagnose::audit::{self, KernelRoutes, audit_pick};
use crate::diagnose::kinds::ROUTE_MISSING;
use crate::host::routing::{self, UnboundRoute};
use crate::host::settings::Surroundings;
use crate::model::{IpAndPort, Severity};
use crate::path::PortFilter;
use crate::report::{Report, Style};
use clap::Args;
use std::net::IpAddr;
use std::process::ExitCode;

/// List devices, ports, interfaces and GIDs
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit devices                   all of them, with the GID that a test would choose
  rdmakit devices --for 10.0.0.2    the device, port and GID index that reach this address
  rdmakit devices --as nccl         what NCCL would choose, and the setting behind each part")]
pub struct Devices {
    /// Only the port and GID that reach this IP address
    #[arg(long = "for", value_name = "ADDRESS", value_parser = address, conflicts_with = "library")]
    towards: Option<IpAddr>,
    #[command(flatten)]
    job: AsLibrary,
    /// Print one JSON document, on failure too
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: HostSource,
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    text.parse().map(|IpAndPort { ip, .. }| ip.to_canonical())
}

impl Devices {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        let snapshot = self.source.snapshot()?;
        let mut report = Report::new("devices", Style { json: self.json, strict: false });
        let errors = |pick| {
            audit_pick(&snapshot, &pick).into_iter().filter(|finding| finding.severity == Severity::Error)
        };
        match self.towards {
            None => {
                report.devices(&snapshot);
                if let Some(library) = self.job.library {
                    let settings = Surroundings::own(self.source.root().as_ref()).settings(library);
                    report.selection(&as_library::select(library, settings, &snapshot));
                }
                // A listing judges nothing, but an empty one needs a reason.
                if snapshot.devices.is_empty() {
                    report.add(errors(PortFilter::default()));
                }
            }
            Some(address) => {
                let asked = self.source.is_this_machine().then(|| KernelRoutes {
                    unbound: UnboundRoute::towards(address),
                    by_gid: routing::look_up(&audit::egress_sources(&snapshot), &[address]),
                });
                match audit::egress_to(&snapshot, address, asked.as_ref()) {
                    Ok(egress) => {
                        report.egress(&snapshot, address, &egress);
                        report.add(
                            errors(PortFilter {
                                device: Some(egress.device.name.clone()),
                                port: Some(egress.port.number),
                                gid_index: None,
                            })
                            .filter(|finding| *finding.kind != ROUTE_MISSING),
                        );
                    }
                    Err(finding) => {
                        report.devices(&snapshot);
                        // With no device at all, advice about routes would mislead.
                        let explained =
                            snapshot.devices.is_empty() && errors(PortFilter::default()).count() > 0;
                        let others =
                            errors(PortFilter::default()).filter(|other| *other.kind != ROUTE_MISSING);
                        report.add(others.chain((!explained).then_some(*finding)));
                    }
                }
            }
        }
        Ok(report.finish_listing())
    }
}
