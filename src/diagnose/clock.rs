//! Warns when a host's clock source is too slow or too coarse to time a round trip.
//!
//! Each latency sample includes the cost of one reading of the clock. That cost varies, so subtracting it
//! would make some samples too short. Reading the cycle counter instead is no better: a kernel that rejects
//! the counter may have seen it jump.

use super::kinds::SLOW_CLOCK;
use crate::host::DeviceKind;
use crate::model::{Finding, Host, Subject};
use crate::name::Name;
use crate::path::End;

/// The finding for round trips that this host timed. A software device's are too long for the clock to
/// matter.
pub fn caveat(local: &End, source: Option<Name>) -> Option<Finding> {
    unfit_source(Host::Local, &local.host, &source.filter(|_| local.port.kind == DeviceKind::Adapter)?)
}

pub(super) fn unfit_source(side: Host, host: &Name, source: &Name) -> Option<Finding> {
    let finding = match source.as_str() {
        "hpet" | "acpi_pm" | "pit" => SLOW_CLOCK.note(
            side,
            format!(
                "{host} reads the time from a slow timer, which can add a microsecond or more to each round \
                 trip that it times"
            ),
        ),
        "jiffies" | "refined-jiffies" => SLOW_CLOCK.warning(
            side,
            format!(
                "the clock of {host} moves in steps of a millisecond or more, so its latency figures mean \
                 nothing"
            ),
        ),
        _ => return None,
    };
    let finding = finding.about(Subject { host: Some(host.clone()), ..Subject::default() });
    Some(finding.evidence(format!("its clock source is {source}")).fix(format!(
        "measure latency from another host; on {host}, `dmesg | grep -iE 'tsc|clocksource'` says why the \
         kernel gave up the cycle counter"
    )))
}
