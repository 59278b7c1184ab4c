//! Cases for the rules on state transitions and paths, and for packets that the fabric drops.

use crate::fixture::*;
use std::net::Ipv4Addr;

crate::cases! {
    a_state_cannot_be_skipped on "minimal" => [Transition];
    a_move_takes_exactly_its_attributes on "minimal" => [Attributes];
    values_must_fit_their_fields on "minimal" => [AttributeRange];
    a_reset_queue_pair_connects_again on "minimal" => [];
    roce_needs_a_global_route on "connectx-roce" => [GlobalRoute];
    a_port_can_demand_a_global_route on "connectx-ib grh-required=true" => [GlobalRoute];
    an_empty_gid_slot_is_no_source on "connectx-roce gid-shift=2" => [GidIndex];
    families_must_match on "connectx-roce" => [GidFamily];
    a_router_drops_a_low_hop_limit on "connectx-roce routers=1" => [HopLimit, Unreachable];
    a_router_drops_roce_v1 on "connectx-roce routers=1 roce=v1" => [Unreachable];
    v1_and_v2_never_meet on "connectx-roce" => [GidType, Retries];
    an_unknown_neighbour_times_out on "connectx-roce" => [Unreachable];
    infiniband_needs_a_lid on "connectx-ib state=init" => [Lid];
    separate_fabrics_never_meet on "connectx-ib" => [Unreachable, Retries];
    the_pkey_slot_must_be_in_use on "connectx-ib" => [PkeyIndex];
    partitions_must_match_with_one_full_member on "connectx-ib pkeys=ffff,8001,0001" => [Partition];
    the_path_mtu_is_at_most_the_ports on "connectx-roce mtu=512" => [PathMtu];
    the_path_mtus_must_agree on "connectx-roce" => [PathMtu];
    a_black_hole_takes_only_large_packets on "connectx-roce black-hole-above=512" => [BlackHole, Retries];
    a_port_that_is_down_has_no_route on "connectx-roce state=down" => [PortDown];
    a_port_goes_down_after_so_many_bytes on "connectx-roce down-after-bytes=20000" => [PortDown, Retries];
    a_port_goes_down_after_so_long on "connectx-ib down-after-ms=30" => [PortDown, Retries];
}

/// Checks that a write never arrives between ends that `adjust` has set up.
fn assert_lost(length: u32, adjust: impl FnOnce(&mut End, &mut End)) {
    let (a, b) = pair_with(|a, b| {
        a.give_up_soon();
        adjust(a, b);
    });
    assert_eq!(a.outcome(a.write(length, &b)), IBV_WC_RETRY_EXC_ERR);
}

fn assert_arrives(length: u32, adjust: impl FnOnce(&mut End, &mut End)) {
    let (a, b) = pair_with(adjust);
    assert_eq!(a.outcome(a.write(length, &b)), IBV_WC_SUCCESS);
}

fn rtr_with(adjust: impl FnOnce(&mut ibv_qp_attr)) -> i32 {
    let (mut a, _) = unconnected();
    adjust(&mut a.attr);
    a.try_rtr()
}

fn a_state_cannot_be_skipped() {
    let (a, _) = unconnected();
    assert_eq!([a.modify(IBV_QPS_RTR, TO_RTR), a.modify(IBV_QPS_ERR, IBV_QP_STATE)], [EINVAL; 2]);
}

fn a_move_takes_exactly_its_attributes() {
    let (a, _) = unconnected();
    for (state, mask) in [(IBV_QPS_INIT, TO_INIT), (IBV_QPS_RTR, TO_RTR), (IBV_QPS_RTS, TO_RTS)] {
        for bit in (1..31).map(|bit| 1 << bit).filter(|bit| mask & bit != 0) {
            assert_eq!(a.modify(state, mask & !bit), EINVAL, "without {bit:#x}");
        }
        assert_eq!([a.modify(state, mask | IBV_QP_QKEY), a.modify(state, mask)], [EINVAL, 0]);
    }
}

fn values_must_fit_their_fields() {
    assert_eq!(rtr_with(|attr| attr.ah_attr.sl = 16), EINVAL);
    assert_eq!(rtr_with(|attr| attr.ah_attr.port_num = 0), EINVAL);
    assert_eq!(rtr_with(|attr| attr.min_rnr_timer = 32), EINVAL);
}

fn a_reset_queue_pair_connects_again() {
    let (a, b) = pair();
    for _ in 0..2 {
        assert_eq!(a.outcome(a.write(8, &b)), IBV_WC_SUCCESS);
        for end in [&a, &b] {
            assert_eq!(end.modify(IBV_QPS_RESET, IBV_QP_STATE), 0);
            end.connect();
        }
    }
}

fn roce_needs_a_global_route() {
    assert_eq!(rtr_with(|attr| attr.ah_attr.is_global = 0), EINVAL);
}

fn a_port_can_demand_a_global_route() {
    assert_eq!((Device::open(0).port().flags, rtr_with(|_| {})), (IBV_QPF_GRH_REQUIRED, EINVAL));
    assert_arrives(8, |a, b| (a.attr.ah_attr.is_global, b.attr.ah_attr.is_global) = (1, 1));
}

fn an_empty_gid_slot_is_no_source() {
    assert_eq!(Device::open(0).gids().iter().map(|entry| entry.gid_index).collect::<Vec<_>>(), [0, 1, 6, 7]);
    assert_eq!(rtr_with(|attr| attr.ah_attr.grh.sgid_index = 5), ENODATA);
}

fn families_must_match() {
    assert_eq!(rtr_with(|attr| attr.ah_attr.grh.sgid_index = 1), EINVAL);
}

fn a_router_drops_a_low_hop_limit() {
    assert_arrives(8, |_, _| {});
    assert_lost(8, |a, _| a.attr.ah_attr.grh.hop_limit = 1);
}

fn a_router_drops_roce_v1() {
    assert_lost(8, |_, _| {});
}

fn v1_and_v2_never_meet() {
    assert_arrives(8, |a, b| (a.attr.ah_attr.grh.sgid_index, b.attr.ah_attr.grh.sgid_index) = (4, 4));
    assert_lost(8, |a, _| a.attr.ah_attr.grh.sgid_index = 4);
}

fn an_unknown_neighbour_times_out() {
    let stranger = Ipv4Addr::new(127, 9, 9, 9).to_ipv6_mapped().octets();
    assert_eq!(rtr_with(|attr| attr.ah_attr.grh.dgid.raw = stranger), libc::ETIMEDOUT);
}

fn infiniband_needs_a_lid() {
    let port = Device::open(0).port();
    assert_eq!((port.state, port.lid, port.sm_lid, rtr_with(|_| {})), (IBV_PORT_INIT, 0, 0, EINVAL));
}

fn separate_fabrics_never_meet() {
    assert_lost(8, |a, b| {
        *b = End::new(Device::open(1));
        a.aim_at(b);
        a.give_up_soon();
        b.aim_at(a);
    });
}

fn the_pkey_slot_must_be_in_use() {
    assert_eq!(rtr_with(|attr| attr.pkey_index = 1), EINVAL);
}

fn partitions_must_match_with_one_full_member() {
    let slots = |ours, theirs| {
        move |a: &mut End, b: &mut End| (a.attr.pkey_index, b.attr.pkey_index) = (ours, theirs)
    };
    assert_arrives(8, slots(1, 2));
    assert_lost(8, slots(0, 1));
    assert_lost(8, slots(2, 2));
}

fn the_path_mtu_is_at_most_the_ports() {
    assert_eq!([rtr_with(|_| {}), rtr_with(|attr| attr.path_mtu = IBV_MTU_256)], [EINVAL, 0]);
}

fn the_path_mtus_must_agree() {
    assert_lost(8, |a, _| a.attr.path_mtu = IBV_MTU_4096);
}

fn a_black_hole_takes_only_large_packets() {
    assert_arrives(512, |_, _| {});
    assert_arrives(4096, |a, b| (a.attr.path_mtu, b.attr.path_mtu) = (IBV_MTU_256, IBV_MTU_256));
    assert_lost(1024, |_, _| {});
}

fn a_port_that_is_down_has_no_route() {
    assert_eq!((Device::open(0).port().state, rtr_with(|_| {})), (IBV_PORT_DOWN, libc::ENETUNREACH));
}

fn assert_went_down(end: &End) {
    let event = end.device.async_event();
    assert_eq!(
        (event.event_type, &event.element.to_ne_bytes()[..4]),
        (IBV_EVENT_PORT_ERR, &1u32.to_ne_bytes()[..])
    );
    assert_eq!(end.device.port().state, IBV_PORT_DOWN);
}

fn a_port_goes_down_after_so_many_bytes() {
    let (a, b) = pair();
    assert_eq!(
        [1000, 16_000].map(|length| a.outcome(a.write(length, &b))),
        [IBV_WC_SUCCESS, IBV_WC_RETRY_EXC_ERR]
    );
    [a, b].iter().for_each(assert_went_down);
}

fn a_port_goes_down_after_so_long() {
    let (a, b) = pair_with(|a, _| a.give_up_soon());
    assert_eq!(a.device.port().state, IBV_PORT_ACTIVE);
    let status = eventually(|| Some(a.outcome(a.write(8, &b))).filter(|&status| status != IBV_WC_SUCCESS));
    assert_eq!(status, IBV_WC_RETRY_EXC_ERR);
    assert_went_down(&a);
}
