//! The fix for a finding that another host made, as `mesh`'s coordinator words it.
//!
//! A fix may be pasted into a shell, so that host's own text is never used. The fix is built here, from the
//! finding's id and from validated names.

use super::kinds::*;
use super::wording::{CHECK_CABLING, RAISE_MEMLOCK, WHEN_IDLE, subnet_manager_fix};
use crate::model::fleet::Fleet;
use crate::model::{Kind, Subject, hostlist};
use crate::name::Name;

/// The fix for a finding that is about how a test was started, and says nothing against the hardware.
pub fn setup_fix(id: &str) -> Option<&'static str> {
    let fixes = [
        (&MEMLOCK_LIMIT, RAISE_MEMLOCK),
        (&PORT_SHARED, WHEN_IDLE),
        (
            &SOCKET_FALLBACK,
            "on that host, `rdmakit doctor --as nccl` or `--as ucx` shows what hides its ports",
        ),
        (&GID_INDEX_EMPTY, "leave out -x, so that each host chooses its GID"),
        (&GID_INDEX_DIFFERS, "leave out -x, so that each host chooses its GID"),
        (&UNSUPPORTED, "ask for less, or use another device"),
        (&GPU_MEMORY_FULL, "run it again when no job fills the GPU"),
    ];
    fixes.into_iter().find_map(|(kind, fix)| (kind.id == id).then_some(fix))
}

/// The hosts to take out of service, folded. A pair or a split blames no host, and neither does a setting.
pub fn hosts_to_pull(fleet: &Fleet) -> String {
    let blamed = fleet
        .culprits
        .iter()
        .filter(|culprit| culprit.peer.is_none() && setup_fix(&culprit.finding).is_none());
    let names: Vec<_> = blamed.map(|culprit| Name::new(&culprit.host)).collect();
    hostlist::fold(names.iter().map(Name::as_str))
}

/// The fix for `kind`, or `None` where the id names only a symptom.
pub fn fix_for(kind: &Kind, subject: &Subject) -> Option<String> {
    let is = |kinds: &[&Kind]| kinds.contains(&kind);
    let on = subject.host.as_ref().map_or("on both hosts".into(), |host| format!("on {host}"));
    let interface = subject.interface.as_ref().map_or("INTERFACE", Name::as_str);
    let port = subject.device.as_ref().map_or("the port".into(), Name::to_string);
    let fix = if is(&[&PORT_DOWN]) {
        let bring_up = match &subject.interface {
            Some(_) => format!("`ip link set {interface} up`"),
            None => {
                format!("bring up {port} (`rdmakit devices` shows its interface, for `ip link set ... up`)")
            }
        };
        format!("{on}: {bring_up}; if it is up already, {CHECK_CABLING}")
    } else if is(&[&NO_IP_ADDRESS]) {
        format!(
            "{on}: give {port} its address again, as with `ip address add ADDRESS/LENGTH dev {interface}`"
        )
    } else if is(&[&ROUTE_MISSING]) {
        format!(
            "{on}: add a route to the other host's RDMA address that leaves by the interface of {port}, in \
             that interface's VRF or its rule's table (`ip rule`) if it has one"
        )
    } else if is(&[&NO_SUBNET_MANAGER]) {
        subnet_manager_fix(false).into()
    } else if is(&[&NEIGHBOUR_UNRESOLVED, &RAILS_NOT_CONNECTED]) {
        format!(
            "{on}: see that {port} is cabled to its rail's switch, in the right VLAN, with that rail's \
             address; if two rails fail, `rdmakit check` without -d tells whether they are swapped"
        )
    } else if is(&[&DATA_PATH_FILTERED]) {
        "allow UDP port 4791 both ways, in the hosts' firewalls (`nft list ruleset`) and the switches' ACLs"
            .into()
    } else if is(&[&PATH_MTU_BLACKHOLE]) {
        "raise the MTU of every switch port on the way to that of the hosts' interfaces; -m 1024 avoids it"
            .into()
    } else if is(&[&TRAFFIC_CLASS_MISMATCH]) {
        "have the switches carry this traffic class and service level, or test the one that jobs use".into()
    } else if is(&[&SOME_FLOWS_DROPPED, &BOND_FAILOVER, &BOND_DEGRADED]) {
        "look for a dead member in the hosts' bonds (`cat /proc/net/bonding/*`) and the switches' uplinks"
            .into()
    } else if is(&[&BOND_NOT_FILLED]) {
        super::wording::SPREAD_OVER_BOND.into()
    } else if is(&[&PACKET_CORRUPTION, &LINK_FLAP_ERRORS, &LINK_RATE_LOW]) {
        format!("{on}, for {port}: {CHECK_CABLING}")
    } else if is(&[&LOSSY_FABRIC, &FABRIC_PATH_COLLISION]) {
        "look for drops on the switch ports on the way, and at PFC and ECN for this traffic class".into()
    } else if is(&[&SENDER_PAUSED]) {
        "follow the pause counters from the sender's switch port to the port where they start".into()
    } else if is(&[&RECEIVER_PAUSING, &RECEIVER_DISCARDING]) {
        format!(
            "{on}: run `rdmakit doctor` and `rdmakit check`, which show what limits {port} within the host"
        )
    } else if is(&[&OUTSIDE_LOSSLESS_CLASS]) {
        format!("{on}: `rdmakit doctor` shows the lossless class; test it with --tclass")
    } else if is(&[&COUNTERS_UNREAD]) {
        "compare the switch ports' counters before and after a test".into()
    } else if is(&[&PKEY_MISMATCH]) {
        "if the hosts are meant to talk, have the subnet manager add both ports to one partition, at least \
         one as a full member"
            .into()
    } else if is(&[&GID_WRONG_KIND, &GID_INDEX_DRIFT]) {
        format!("leave out -x, so that each host chooses its GID; {on}, `rdmakit devices` lists the GIDs")
    } else if is(&[&LINK_LAYER_MISMATCH, &IWARP_VS_ROCE, &WRONG_DEVICE_CHOSEN, &NO_SUCH_DEVICE]) {
        "compare `rdmakit devices` on the two hosts, and pair like ports with -d or --rail".into()
    } else if is(&[
        &GPU_DRIVER_UNUSABLE,
        &GPU_MEMORY_UNREGISTRABLE,
        &GPU_BAR_SMALL,
        &ACS_IOMMU,
        &GPU_NIC_DISTANCE,
    ]) {
        format!(
            "{on}: run `rdmakit check --gpu nearest -d {}`, which gives the command for {}",
            subject.device.as_ref().map_or("DEVICE", Name::as_str),
            kind.id
        )
    } else if is_about_one_host(kind) {
        format!("{on}: run `rdmakit doctor`, which gives the command for {}", kind.id)
    } else {
        return None;
    };
    Some(fix)
}
