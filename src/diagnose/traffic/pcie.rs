//! Reports PCIe errors that were counted during a test. Unlike a count since boot, they show a present fault.

use super::{HOSTS, SEVERAL, Traffic};
use crate::diagnose::kinds::ADAPTER_FAULT;
use crate::host::counters::Meaning::{PcieCorrected, PcieUncorrected};
use crate::model::{Finding, Host, Severity};

/// A corrected error costs only a replay on the link, so it takes this many to warn.
pub(in crate::diagnose) const MANY_CORRECTED: u64 = 100;

impl Traffic<'_> {
    pub fn pcie_errors(&self) -> Vec<Finding> {
        // With one port, both hosts' counters are the same ones.
        let hosts = if self.path.is_one_port() { &HOSTS[..1] } else { &HOSTS };
        hosts.iter().filter_map(|&host| self.pcie_errors_on(host)).collect()
    }

    fn pcie_errors_on(&self, host: Host) -> Option<Finding> {
        let severity = match (self.sum(host, &[PcieUncorrected]), self.sum(host, &[PcieCorrected])) {
            (0, ..SEVERAL) => return None,
            (0, ..MANY_CORRECTED) => Severity::Note,
            _ => Severity::Warning,
        };
        let (device, name) = (&self.path.ends[host].port.device, self.name(host));
        let finding = ADAPTER_FAULT
            .at(severity, host, format!("the PCIe path of {device} on {name} had errors during the test"))
            .evidence(self.grown(host, &[PcieUncorrected, PcieCorrected])?)
            .fix(format!(
                "on {name}, `dmesg | grep AER` names the link; if it recurs, reseat the card and its riser, \
                 which interrupts all work on the host"
            ));
        Some(self.path.set_subject(finding))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Pair, Side};
    use crate::path::fixtures::{best, two_roce_hosts};

    #[test]
    fn a_few_corrected_errors_are_no_warning() {
        let path = &best(&two_roce_hosts());
        let found = |counter, count| {
            let growth = Pair { local: Default::default(), remote: [(counter, count)].into_iter().collect() };
            let findings = Traffic { path, growth, packets: 0, shared: false }.pcie_errors();
            findings.first().map(|finding| (finding.severity, finding.side))
        };
        assert_eq!(found("aer_dev_correctable", 2), None);
        assert_eq!(found("aer_dev_correctable", 9), Some((Severity::Note, Side::Remote)));
        assert_eq!(found("aer_dev_correctable", 900), Some((Severity::Warning, Side::Remote)));
        assert_eq!(found("aer_dev_nonfatal", 1), Some((Severity::Warning, Side::Remote)));
    }
}
