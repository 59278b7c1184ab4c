//! The findings about bandwidth through a bond, where one queue pair rides one member and many share them
//! all.

use super::JudgedMeasurement;
use crate::diagnose::kinds::*;
use crate::model::{Finding, Side};
use crate::path::{Ceiling, Path};
use crate::units::figure;

/// The ends whose ports have more than one link. The driver may say so of a bond that this host cannot see.
fn bonded_ends(path: &Path) -> Option<Side> {
    Side::of(path.ends.map(|end| end.port.total_gbps > end.port.data_gbps))
}

/// For a run whose ceiling was that of only some of a bond's members.
pub fn part_of_bond(path: &Path, judged: &JudgedMeasurement) -> Option<Finding> {
    let whole = Ceiling::of(path, judged.measurement.plan.size).filter(|_| judged.is_held_to_member())?;
    let summary =
        format!("one queue pair rides one member of the bond; several can carry {} Gb/s", figure(whole.gbps));
    let finding = BOND_SINGLE_FLOW
        .note(bonded_ends(path)?, summary)
        .evidence(judged.against_ceiling())
        .fix("use several queue pairs, as with `rdmakit bw -q 16` or NCCL_IB_QPS_PER_CONNECTION");
    Some(path.set_subject(finding))
}

/// Compares `one` queue pair, which filled its member, with `many`, which should have filled them all.
pub fn across_members(path: &Path, one: &JudgedMeasurement, many: &JudgedMeasurement) -> Option<Finding> {
    if many.slowness().is_none() {
        return Some(part_of_bond(path, one)?.evidence(many.against_ceiling()));
    }
    let is_excused = many.is_crowded_out()
        || many.measurement.other_clients > 0
        || many.was_starved()
        || many.long_trip_us.is_some()
        // Behind a narrow PCIe link, one member may be nearly all that the path can carry.
        || one.clone().against_whole_path().slowness().is_none();
    let side = bonded_ends(path).filter(|_| !is_excused)?;
    let counts = || many.measurement.qps.each().into_iter().flat_map(|(_, qps)| qps).map(|qp| qp.completed);
    // Even counts point to one shared link, and uneven ones to a slow member.
    let spread = counts().min().zip(counts().max());
    let finding = BOND_NOT_FILLED
        .at(
            many.slowness()?,
            side,
            "one queue pair fills a member of the bond, but many do not fill the bond",
        )
        .all_evidence([one, many].map(JudgedMeasurement::against_ceiling))
        .all_evidence(spread.map(|(least, most)| format!("each of them carried {least} to {most} messages")))
        .fix(crate::diagnose::wording::SPREAD_OVER_BOND);
    Some(path.set_subject(finding))
}
