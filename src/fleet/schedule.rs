//! Schedules `mesh`'s pairs into rounds, so that no host is in two pairs at once.

use std::collections::HashSet;

pub(super) const QUICK_ROUNDS: usize = 4;

/// The rounds to run, of the n - 1 that cover all pairs (n for odd n). The quick ones come first, and are
/// spread out, so that a host's partners are not all from one rack.
pub(super) fn rounds(hosts: usize, quick: bool) -> Vec<usize> {
    let all = if hosts < 2 { 0 } else { hosts - 1 + hosts % 2 };
    let count = all.min(QUICK_ROUNDS);
    let first: Vec<_> = (0..count).map(|index| index * all / count).collect();
    let rest = (0..all).filter(|round| !quick && !first.contains(round));
    first.iter().copied().chain(rest).collect()
}

pub(super) fn sorted([a, b]: [u32; 2]) -> [u32; 2] {
    [a.min(b), a.max(b)]
}

/// Takes from `pairs` some that share no host.
pub(super) fn take_round(pairs: &mut Vec<[u32; 2]>) -> Vec<[u32; 2]> {
    let mut busy = HashSet::new();
    let is_free = |&mut [a, b]: &mut [u32; 2]| !busy.contains(&b) && busy.insert(a) && busy.insert(b);
    pairs.extract_if(.., is_free).collect()
}

/// How many of the largest groups [`bridges`] has every other group meet.
pub(super) const HUBS: usize = 3;

/// The pairs of one round, by the circle method: an odd number of hosts form a ring and pair up across the
/// axis through one of them. That one meets the host that is left over, if there is one.
pub(super) fn pairs(hosts: &[u32], round: usize) -> Vec<[u32; 2]> {
    let ring = hosts.len() - 1 + hosts.len() % 2;
    let across =
        (1..=ring / 2).map(|step| [hosts[(round + step) % ring], hosts[(round + ring - step) % ring]]);
    across.chain(hosts.get(ring).map(|&last| [hosts[round], last])).collect()
}

/// One more round after quick ones. `groups` are the hosts that good pairs connect, largest first; each
/// meets the largest few, so that a host is not blamed for having met only bad partners.
pub(super) fn bridges(
    groups: &[Vec<u32>],
    tested: impl Iterator<Item = [u32; 2]>,
    hosts: usize,
) -> Vec<[u32; 2]> {
    const WITNESSES: usize = 2;
    let mut group_of = vec![usize::MAX; hosts];
    for (index, group) in groups.iter().enumerate() {
        group.iter().for_each(|&host| group_of[host as usize] = index);
    }
    let (mut met, mut meetings) = (HashSet::new(), vec![[0; HUBS]; groups.len()]);
    for [a, b] in tested {
        let [x, y] = [a, b].map(|host| group_of[host as usize]);
        if x != y && x.min(y) < HUBS && x.max(y) < groups.len() {
            meetings[x.max(y)][x.min(y)] += 1;
        }
        if x != y {
            met.extend([[a, b], [b, a]]);
        }
    }
    let (mut busy, mut round) = (HashSet::new(), Vec::new());
    for (index, group) in groups.iter().enumerate() {
        for hub in
            (0..index.min(HUBS)).filter(|&hub| groups[hub].len() > 1 && meetings[index][hub] < WITNESSES)
        {
            let idle = |host: &&u32| !busy.contains(*host);
            let mut candidates = group
                .iter()
                .filter(idle)
                .flat_map(|&a| groups[hub].iter().filter(idle).map(move |&b| [a, b]));
            if let Some(pair) = candidates.find(|pair| !met.contains(pair)) {
                busy.extend(pair);
                round.push(pair);
            }
        }
    }
    // Hosts that stand alone may be a group that has not met yet.
    let mut alone: Vec<_> = groups.iter().filter(|group| group.len() == 1).map(|group| group[0]).collect();
    alone.retain(|host| !busy.contains(host) && groups[0].len() > 1);
    while let Some(a) = alone.pop() {
        let partner = alone.iter().rposition(|&b| !met.contains(&[a, b]));
        round.extend(partner.map(|index| [a, alone.remove(index)]));
    }
    round
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_meets_once_and_no_host_is_in_two_places() {
        for count in 2..40 {
            let hosts: Vec<_> = (100..100 + count as u32).collect();
            let (all, mut met) = (rounds(count, false), HashSet::new());
            assert_eq!(all.len(), if count % 2 == 0 { count - 1 } else { count });
            for round in all {
                let pairs = pairs(&hosts, round);
                assert_eq!(pairs.as_flattened().iter().collect::<HashSet<_>>().len(), count / 2 * 2);
                assert!(pairs.iter().all(|&[a, b]| met.insert([a.min(b), a.max(b)])));
            }
            assert_eq!(met.len(), count * (count - 1) / 2);
        }
        assert_eq!(
            (rounds(1, false), rounds(3, true), rounds(101, true)),
            (vec![], vec![0, 1, 2], vec![0, 25, 50, 75])
        );
    }
}
