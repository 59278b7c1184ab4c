//! Tells when a test runs outside the traffic class that its hosts keep lossless, or in one that was meant as
//! a DSCP.

use super::kinds::*;
use crate::host::priorities::likely_class;
use crate::model::{Finding, Host, Pair, Side};
use crate::path::{End, Path};

/// `--tclass 26` is DSCP 6, and passes there without testing the class that was meant.
pub fn dscp_as_class(path: &Path) -> Option<Finding> {
    let class = path.traffic_class;
    let is_lossless_dscp = class > 0 && class < 64 && path.lossless_dscps() >> class & 1 == 1;
    let summary =
        format!("--tclass {class} is DSCP {}, since the traffic class is four times the DSCP", path.dscp());
    let finding = OUTSIDE_LOSSLESS_CLASS
        .warning(Side::Both, summary)
        .fix(format!("for DSCP {class}, use --dscp {class}"));
    let has_dscp = path.ends.local.gid.gid_type == rdmakit_verbs::GidType::RoceV2;
    (has_dscp && !path.is_lossless() && (is_lossless_dscp || class == 26)).then_some(finding)
}

/// Many fabrics run RoCE well in a lossy class, and the switches' map is unknown, so this is only a note.
pub fn outside_class(path: &Path) -> Option<Finding> {
    let lossless = path.priorities.map(|known| known.as_ref().map_or(0, |priorities| priorities.lossless()));
    let is_outside = |host: Host| {
        lossless[host] != 0 && path.priority(host).is_some() && lossless[host] >> path.dscp() & 1 == 0
    };
    let outside = Pair { local: is_outside(Host::Local), remote: is_outside(Host::Remote) };
    let side = Side::of(outside).filter(|_| !path.is_one_port())?;
    let describe = |(host, end): (Host, &End)| {
        let (priority, class) = (path.priority(host)?, likely_class(lossless[host])?);
        let has = if outside[host] { "has no" } else { "has" };
        Some(format!(
            "{} on {} puts DSCP {} in priority {priority}, which {has} PFC; class {class} is lossless there",
            end.interface(),
            end.host,
            path.dscp()
        ))
    };
    let shared =
        [lossless.local, lossless.remote].into_iter().filter(|&set| set != 0).reduce(|a, b| a & b)?;
    let fix = match likely_class(shared) {
        Some(class) => format!(
            "if jobs use the lossless class, test it with `--tclass {class}` (DSCP {}); that is the likely \
             one by the hosts' settings, and the switches must agree",
            class >> 2
        ),
        None => "the hosts have no lossless DSCP in common: compare `rdmakit doctor` on both with the \
                 switches' settings"
            .into(),
    };
    let summary =
        format!("the test runs in traffic class {}, outside the lossless class", path.traffic_class);
    let evidence = path.ends.each().into_iter().filter_map(describe);
    Some(path.set_subject(OUTSIDE_LOSSLESS_CLASS.note(side, summary).all_evidence(evidence).fix(fix)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::path::fixtures::{best, pfc_on, two_roce_hosts};

    fn path(traffic_class: u8, [local, remote]: [Option<u8>; 2]) -> Path {
        let priorities = Pair { local: local.map(pfc_on), remote: remote.map(pfc_on) };
        Path { traffic_class, priorities, ..best(&two_roce_hosts()) }
    }

    #[test]
    fn a_test_outside_the_lossless_class_is_told_which_to_use() {
        let found = outside_class(&path(0, [Some(3), Some(3)])).unwrap();
        assert!(found.side == Side::Both && found.fix.contains("`--tclass 106`"), "{found:?}");
        let found = outside_class(&path(0, [None, Some(5)])).unwrap();
        assert!(found.fix.contains("`--tclass 162`"), "{found:?}");
        assert_eq!(found.subject.unwrap().host.unwrap().as_str(), "node2");
        let found = outside_class(&path(104, [Some(3), Some(5)])).unwrap();
        assert!(found.side == Side::Remote && found.fix.contains("no lossless DSCP in common"), "{found:?}");
    }

    #[test]
    fn the_default_class_is_one_that_both_hosts_keep_lossless() {
        let hosts = [[Some(3); 2], [Some(5); 2], [Some(3), Some(5)], [Some(3), None], [None; 2]];
        assert_eq!(hosts.map(|pfc| path(0, pfc).default_class()), [106, 162, 0, 0, 0]);
        assert!(path(104, [Some(3); 2]).is_lossless() && !path(104, [Some(3), None]).is_lossless());
    }

    #[test]
    fn a_dscp_that_was_given_as_the_class_is_pointed_out() {
        let paths =
            [path(26, [None; 2]), path(40, [Some(5); 2]), path(40, [None; 2]), path(26, [Some(0); 2])];
        assert_eq!(paths.map(|path| dscp_as_class(&path).is_some()), [true, true, false, false]);
    }

    #[test]
    fn nothing_is_said_inside_the_class_or_where_the_priority_is_unknown() {
        // librdmacm replaces class 0 with a default of the host's own.
        let through_cm = Path { cm: true, ..path(0, [Some(3); 2]) };
        for path in [path(104, [Some(3), None]), path(0, [Some(0); 2]), path(0, [None; 2]), through_cm] {
            assert_eq!(outside_class(&path), None);
        }
    }
}
