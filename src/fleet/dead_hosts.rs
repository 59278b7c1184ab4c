//! Follows one rail's pairs as they end, to tell early which hosts may be dead.
//!
//! A dead host's pairs take several times as long as the others, and each holds up its round. A host across a
//! split fails with many partners too, so only a failure with the fleet's working majority counts.

/// How many failures in a row put a host in doubt, if it has never worked, and if it has.
const FAILURES: [u32; 2] = [2, 3];
/// A host that was in doubt for nothing needs this many times more failures to be so again.
const BACK_OFF: u32 = 8;

#[derive(Clone, Default)]
struct HostState {
    /// A step towards the host that stands for all those that good pairs connect with this one.
    leader: u32,
    /// For a leader, the number of its hosts.
    size: u32,
    /// The failures since the host last worked, and the latest partners in them.
    failures: u32,
    partners: [u32; 4],
    acquittals: u32,
}

pub(super) struct DeadHostWatch(Vec<HostState>);

impl DeadHostWatch {
    pub(super) fn new(hosts: usize) -> Self {
        Self((0..hosts as u32).map(|leader| HostState { leader, size: 1, ..HostState::default() }).collect())
    }

    /// Groups are joined by size, so the way to a leader is short.
    fn leader(&self, mut host: u32) -> usize {
        while self.0[host as usize].leader != host {
            host = self.0[host as usize].leader;
        }
        host as usize
    }

    pub(super) fn record(&mut self, [a, b]: [u32; 2], is_broken: bool) {
        for (host, partner) in [(a, b), (b, a)] {
            let state = &mut self.0[host as usize];
            state.partners[state.failures as usize % 4] = partner;
            state.failures = if is_broken { state.failures + 1 } else { 0 };
        }
        let [a, b] = [a, b].map(|host| self.leader(host));
        if !is_broken && a != b {
            let (larger, smaller) = if self.0[a].size < self.0[b].size { (b, a) } else { (a, b) };
            self.0[larger].size += self.0[smaller].size;
            self.0[smaller].leader = larger as u32;
        }
    }

    pub(super) fn has_worked(&self, host: u32) -> bool {
        self.0[self.leader(host)].size > 1
    }

    /// Whether the host's latest pair failed.
    pub(super) fn is_failing(&self, host: u32) -> bool {
        self.0[host as usize].failures > 0
    }

    /// Whether the host's next pair will probably fail.
    pub(super) fn expects_failure(&self, host: u32) -> bool {
        self.0[host as usize].failures > u32::from(self.has_worked(host))
    }

    /// Whether the latest pairs of `host` have all failed, with partners from among most of the `hosts`.
    pub(super) fn is_in_doubt(&self, host: u32, hosts: usize) -> bool {
        let HostState { failures, partners, acquittals, .. } = &self.0[host as usize];
        let is_of_majority = |&&host: &&u32| 2 * self.0[self.leader(host)].size as usize > hosts;
        let has_worked = self.has_worked(host);
        *failures >= FAILURES[usize::from(has_worked)].saturating_mul(BACK_OFF.saturating_pow(*acquittals))
            && (!has_worked || is_of_majority(&&host))
            && partners.iter().take(*failures as usize).filter(is_of_majority).count() >= 2
    }

    pub(super) fn acquit(&mut self, host: u32) {
        self.0[host as usize].acquittals += 1;
    }
}
