//! Audit rules for the errors that an adapter has logged: those of its firmware, and those of the PCIe links
//! between it and the CPU.

use super::{Audit, DevicePort, list};
use crate::diagnose::kinds::ADAPTER_FAULT;
use crate::diagnose::wording::RESET_ADAPTER;
use crate::host::{Function, HealthReporter, PcieErrors};
use crate::model::{Finding, Severity};

/// A sound link corrects an error now and then. A count says nothing of when, so only a large one is shown.
const MANY_CORRECTED: u64 = 1000;

fn reporters(function: &Function) -> impl Iterator<Item = &HealthReporter> {
    function.devlink.iter().flat_map(|devlink| &devlink.reporters).filter(|one| one.failed || one.errors > 0)
}

fn describe(reporter: &HealthReporter) -> String {
    let state = if reporter.failed { "is in the error state" } else { "is healthy now" };
    format!("devlink's reporter {} {state}, and counts {} errors", reporter.name, reporter.errors)
}

/// The firmware has stopped and has not recovered, which explains whatever else the adapter lacks.
pub(super) fn firmware_stopped(audit: &Audit, function: &Function) -> Option<Finding> {
    let fatal = reporters(function).find(|one| one.failed && one.name.as_str() == "fw_fatal")?;
    let summary = format!("the firmware of the adapter at {} on {} has failed", function.address, audit.host);
    Some(ADAPTER_FAULT.error(audit.side, summary).evidence(describe(fatal)).fix(RESET_ADAPTER))
}

pub(super) fn firmware_errors(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let function = target.function()?;
    reporters(function).next()?;
    // An error that the adapter has recovered from may be months old.
    let severity = if reporters(function).any(|one| one.failed) { Severity::Warning } else { Severity::Note };
    let (address, host) = (&function.address, audit.host);
    let summary = format!("the firmware of the adapter at {address} on {host} has reported errors");
    let fix = format!(
        "read `dmesg | grep {address}` and `devlink health show pci/{address}`; if the errors go on, update \
         the firmware, which interrupts all traffic on the card"
    );
    Some(
        ADAPTER_FAULT
            .at(severity, audit.side, summary)
            .all_evidence(reporters(function).map(describe))
            .fix(fix),
    )
}

/// Each end of a link counts the errors in what it receives, so the bridges' counts matter as the card's do.
pub(super) fn pcie_errors(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let function = target.function()?;
    let mut counts: Vec<_> =
        function.hops.iter().filter_map(|hop| Some((&hop.address, hop.errors?))).collect();
    // A snapshot from an earlier release has only this count.
    if let Some(fatal) = function.fatal_errors.filter(|_| counts.is_empty()) {
        counts.push((&function.address, PcieErrors { fatal, ..PcieErrors::default() }));
    }
    counts
        .retain(|(_, errors)| errors.fatal > 0 || errors.nonfatal > 0 || errors.corrected >= MANY_CORRECTED);
    let (first, _) = counts.first()?;
    let whose = format!("the PCIe path of the adapter at {} on {}", function.address, audit.host);
    let finding = if counts.iter().any(|(_, errors)| errors.fatal > 0) {
        ADAPTER_FAULT
            .warning(audit.side, format!("{whose} has had fatal errors since boot"))
            .fix(RESET_ADAPTER)
    } else {
        ADAPTER_FAULT.note(audit.side, format!("{whose} has had errors since boot, none of them fatal")).fix(
            format!(
                "see whether `grep TOTAL /sys/bus/pci/devices/{first}/aer_dev_*` grows under load; only if \
                 it does, reseat the card and its riser, which interrupts all work on the host"
            ),
        )
    };
    let describe = |(address, errors): &(_, PcieErrors)| {
        let kinds =
            [(errors.fatal, "fatal"), (errors.nonfatal, "non-fatal"), (errors.corrected, "corrected")];
        let seen =
            kinds.iter().filter(|(count, _)| *count > 0).map(|(count, kind)| format!("{count} {kind}"));
        format!("{address} counts {}", list(seen))
    };
    Some(finding.all_evidence(counts.iter().map(describe)))
}
