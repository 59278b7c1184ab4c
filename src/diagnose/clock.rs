//! Whether a host's clock can time a round trip.
//!
//! A sample holds the cost of one reading. That is said and not subtracted: the cost varies, so taking it off
//! would make some samples too short. Nor is the cycle counter read instead, since a kernel that passes over
//! it may have seen it leap.

use super::kinds::SLOW_CLOCK;
use crate::host::DeviceKind;
use crate::model::{Finding, Host};
use crate::name::Name;
use crate::path::End;

/// For round trips that this host timed. A software device's are too long for it to matter.
pub fn caveat(local: &End, source: Option<Name>) -> Option<Finding> {
    unfit(Host::Local, &local.host, &source.filter(|_| local.port.kind == DeviceKind::Adapter)?)
}

pub(super) fn unfit(side: Host, host: &Name, source: &Name) -> Option<Finding> {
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
    Some(finding.evidence(format!("its clock source is {source}")).fix(format!(
        "measure latency from another host; on {host}, `dmesg | grep -iE 'tsc|clocksource'` says why the \
         kernel gave up the cycle counter"
    )))
}
