//! Cases for the rules on making and destroying objects, their limits, and their events.

#![allow(unsafe_code)]

use crate::fixture::*;

crate::cases! {
    a_destroyed_object_is_gone on "minimal" => [Handle];
    contexts_do_not_mix on "minimal" => [Handle];
    children_are_destroyed_first on "minimal" => [DestroyOrder];
    completion_events_must_be_acknowledged on "minimal" => [EventAck];
    asynchronous_events_must_be_acknowledged on "minimal" => [EventAck, RemoteKey];
    the_devices_limits_hold on "minimal" => [DeviceLimit];
    the_inline_limit_is_found_by_trying on "connectx-roce" => [InlineLimit];
    efa_has_no_reliable_connections on "efa" => [Unsupported];
    minimal_has_only_the_classic_verbs on "minimal" => [Unsupported];
    remote_write_needs_local_write on "minimal" => [Registration];
    only_mapped_memory_registers on "minimal" => [Registration];
    device_memory_is_zero_based_and_bounded on "connectx-roce" => [Registration];
    a_flush_overruns_a_small_completion_queue on "minimal" => [CqOverrun, Flush];
}

fn a_destroyed_object_is_gone() {
    let device = Device::open(0);
    assert_eq!([ibv_dealloc_pd(device.pd), ibv_dealloc_pd(device.pd)], [0, EINVAL]);
}

fn contexts_do_not_mix() {
    let (one, other) = (Device::open(0), Device::open(0));
    assert_eq!(one.create_qp(|attr| attr.recv_cq = other.cq), Err(EINVAL));
}

fn children_are_destroyed_first() {
    let End { device, qp, mr, .. } = End::new(Device::open(0));
    let parents =
        || [ibv_destroy_cq(device.cq), ibv_destroy_comp_channel(device.channel), ibv_dealloc_pd(device.pd)];
    assert_eq!(parents(), [EBUSY; 3]);
    assert_eq!(([ibv_destroy_qp(qp), ibv_dereg_mr(mr)], parents()), ([0; 2], [0; 3]));
}

fn completion_events_must_be_acknowledged() {
    let (a, b) = pair();
    a.device.arm();
    assert_eq!(a.outcome(a.write(8, &b)), IBV_WC_SUCCESS);
    a.device.cq_event();
    assert_eq!([ibv_destroy_qp(a.qp), ibv_destroy_cq(a.device.cq)], [0, EBUSY]);
    ibv_ack_cq_events(a.device.cq, 1);
    assert_eq!(ibv_destroy_cq(a.device.cq), 0);
}

fn asynchronous_events_must_be_acknowledged() {
    let (a, b) = pair();
    assert_eq!(
        a.outcome(ibv_send_wr { wr__atomic__remote_addr: 0, ..a.write(8, &b) }),
        IBV_WC_REM_ACCESS_ERR
    );
    let mut event = b.device.async_event();
    assert_eq!((event.event_type, event.element), (IBV_EVENT_QP_ACCESS_ERR, b.qp.addr()));
    assert_eq!(ibv_destroy_qp(b.qp), EBUSY);
    // SAFETY: this is the event that was read.
    unsafe { ibv_ack_async_event(&mut event) };
    assert_eq!(ibv_destroy_qp(b.qp), 0);
}

fn the_devices_limits_hold() {
    let (device, mut limits) = (Device::open(0), ibv_device_attr::default());
    // SAFETY: `limits` is ours.
    assert_eq!(unsafe { ibv_query_device(device.context, &mut limits) }, 0);
    let cq = |entries| made(ibv_create_cq(device.context, entries, null_mut(), null_mut(), 0)).map(drop);
    assert_eq!([0, limits.max_cqe, limits.max_cqe + 1].map(cq), [Err(EINVAL), Ok(()), Err(EINVAL)]);
    assert_eq!(device.create_qp(|attr| attr.cap.max_recv_wr = limits.max_qp_wr + 1), Err(EINVAL));
    assert_eq!(device.create_qp(|attr| attr.cap.max_send_sge = limits.max_sge + 1), Err(EINVAL));
    assert!(
        (0..limits.max_qp).all(|_| device.create_qp(|attr| attr.cap.max_send_wr = limits.max_qp_wr).is_ok())
    );
    assert_eq!(device.create_qp(|_| {}), Err(ENOMEM));
}

fn the_inline_limit_is_found_by_trying() {
    let create = |bytes| Device::open(0).create_qp(|attr| attr.cap.max_inline_data = bytes).map(drop);
    assert_eq!([829, 828].map(create), [Err(EINVAL), Ok(())]);
}

fn efa_has_no_reliable_connections() {
    let device = Device::open(0);
    assert_eq!(read(read(device.context).device).transport_type, IBV_TRANSPORT_UNSPECIFIED);
    assert_eq!((device.port().state, device.create_qp(|_| {})), (IBV_PORT_ACTIVE, Err(EOPNOTSUPP)));
}

fn minimal_has_only_the_classic_verbs() {
    let end = End::new(Device::open(0));
    assert_eq!((read(end.device.context).abi_compat, ibv_qp_to_qp_ex(end.qp)), (0, null_mut()));
    assert_eq!(end.device.register(IBV_ACCESS_ON_DEMAND), Err(EOPNOTSUPP));
}

fn remote_write_needs_local_write() {
    let register = |access| Device::open(0).register(access).map(drop);
    let rights = [IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_ATOMIC, IBV_ACCESS_REMOTE_READ];
    assert_eq!(rights.map(register), [Err(EINVAL), Err(EINVAL), Ok(())]);
}

fn only_mapped_memory_registers() {
    // SAFETY: nothing is ever mapped at the first page, so the call is refused.
    let mr = unsafe { ibv_reg_mr(Device::open(0).pd, std::ptr::without_provenance_mut(8), 8, 0) };
    assert_eq!(made(mr), Err(EFAULT));
}

fn device_memory_is_zero_based_and_bounded() {
    let (a, mut b) = pair();
    let (verbs, mut landed) = (b.device.extended(), [0u8; 16]);
    // SAFETY: each call is given memory of ours, with its true length.
    unsafe {
        let dm = verbs.alloc_dm.unwrap()(
            b.device.context,
            &mut ibv_alloc_dm_attr { length: 64, ..Default::default() },
        );
        let register =
            |len, access| made(verbs.reg_dm_mr.unwrap()(b.device.pd, dm, 8, len, ALL_ACCESS | access));
        assert_eq!([register(56, 0), register(57, IBV_ACCESS_ZERO_BASED)], [Err(EINVAL), Err(EFAULT)]);
        b.mr = register(56, IBV_ACCESS_ZERO_BASED).unwrap();
        read(a.mr).addr.cast::<u8>().write_bytes(7, 4);
        assert_eq!(a.outcome(ibv_send_wr { wr__atomic__remote_addr: 4, ..a.write(4, &b) }), IBV_WC_SUCCESS);
        assert_eq!(read(dm).memcpy_from_dm.unwrap()(landed.as_mut_ptr().cast(), dm, 0, 16), 0);
    }
    assert_eq!((&landed[..12], &landed[12..]), (&[0; 12][..], &[7; 4][..]));
}

fn a_flush_overruns_a_small_completion_queue() {
    let device = Device::open(0);
    let small = Device { cq: ibv_create_cq(device.context, DEPTH - 1, null_mut(), null_mut(), 0), ..device };
    let (a, _) = aimed(End::new(small), End::new(Device::open(0)));
    a.connect();
    assert!((0..DEPTH).all(|_| a.post_recv(8) == 0));
    assert_eq!(a.modify(IBV_QPS_ERR, IBV_QP_STATE), 0);
    assert_eq!((a.device.try_poll().0, a.device.async_event().event_type), (-1, IBV_EVENT_CQ_ERR));
}
