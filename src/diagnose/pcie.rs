//! Words the finding for a PCIe link that carries less than its port. The advice depends on why it does.

use super::kinds::PCIE_LINK_LIMITED;
use crate::model::{Finding, Host, PcieCause, PcieLink, Severity};
use crate::name::Name;
use crate::units::figure;
use std::fmt::Display;

/// A link that the hardware cannot better is no fault.
pub fn severity(cause: PcieCause) -> Severity {
    if cause == PcieCause::Design { Severity::Note } else { Severity::Warning }
}

/// `link_gbps` is the payload that the cable could carry.
pub fn limited(
    (host, name): (Host, &Name),
    port: impl Display,
    (link, cause): (&PcieLink, PcieCause),
    link_gbps: f64,
) -> Finding {
    const RESEAT: &str = "reseat the card and its riser, or correct the slot's BIOS setting; either \
                          interrupts all work on the host";
    let (held, free, function) = (figure(link.payload_gbps()), figure(link_gbps), &link.function);
    let (why, fix) = match cause {
        PcieCause::Degraded => (", which is less than both ends of that link can do", RESEAT.into()),
        PcieCause::Slot => (
            ", which is the best that its slot can do",
            format!(
                "if the host has a faster or wider slot (`dmidecode -t slot`), move {function} there, or \
                 undo the slot's bifurcation in the BIOS; either interrupts all work on the host"
            ),
        ),
        PcieCause::Design => (
            ", which is the best that this hardware can do",
            format!("none needed; expect {held} Gb/s from host memory through this device"),
        ),
        PcieCause::Unknown => (
            "",
            format!(
                "see `lspci -vvs {function}`, and the same for the other end of its link; only if LnkSta is \
                 below both LnkCap, {RESEAT}"
            ),
        ),
    };
    let summary =
        format!("PCIe holds {port} on {name} to {held} Gb/s, of the {free} that the link could carry");
    PCIE_LINK_LIMITED
        .at(severity(cause), host, summary)
        .evidence(format!("{function} runs at {link}{why}"))
        .fix(fix)
}
