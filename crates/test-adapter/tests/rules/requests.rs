//! Cases for the rules on work requests and their completions.

#![allow(unsafe_code)]

use crate::fixture::*;

crate::cases! {
    nothing_is_posted_too_early on "minimal" => [Start];
    the_peer_must_be_in_rtr on "minimal" => [Start, Retries];
    the_peer_must_have_a_receive on "minimal" => [NotReady];
    read_depths_are_at_most_the_devices on "minimal" => [ReadDepth];
    the_initiator_keeps_to_the_responders_depth on "minimal" => [ReadDepth, RemoteRequest];
    atomics_need_the_capability on "minimal" => [AtomicCap];
    atomics_are_aligned on "connectx-roce" => [AtomicAlignment];
    granted_capacities_hold on "minimal" => [Capacity];
    messages_have_a_limit on "minimal" => [MessageSize];
    an_empty_message_has_no_entry on "connectx-roce" => [EmptyEntry];
    a_read_cannot_be_inline on "minimal" => [WorkRequest];
    a_faulty_batch_posts_nothing on "connectx-roce" => [WorkRequest];
    broadcom_takes_no_list_through_the_extended_calls on "broadcom" => [ExtendedList];
    broadcom_allows_126_reads on "broadcom" => [DeepReads];
    a_read_overtakes_an_unpolled_write_unless_fenced on "minimal reorder=true" => [StaleRead];
    strict_ordering_slows_the_link on "minimal strict-delivers=0.1" => [StrictOrdering];
    mana_has_no_solicited_events_and_names_no_message_limit on "mana" => [Unsupported];
    a_slot_is_free_only_once_a_completion_is_polled on "minimal" => [QueueFull];
    a_failure_completes_everything_and_tells_little on "minimal" => [LocalKey, Flush];
    a_read_needs_a_writable_sink on "minimal" => [LocalKey];
    remote_keys_bounds_and_rights_hold on "minimal" => [RemoteKey];
    the_peers_queue_pair_must_allow_it on "minimal" => [RemoteRequest];
    a_receive_must_be_long_enough on "minimal" => [ReceiveLength, RemoteRequest];
}

fn nothing_is_posted_too_early() {
    let (a, b) = unconnected();
    assert_eq!([a.post_recv(8), a.try_rtr(), a.post_recv(8), a.post(a.write(8, &b))], [EINVAL, 0, 0, EINVAL]);
}

fn the_peer_must_be_in_rtr() {
    let (mut a, b) = unconnected();
    a.give_up_soon();
    a.connect();
    assert_eq!(b.modify(IBV_QPS_INIT, TO_INIT), 0);
    assert_eq!(a.outcome(a.write(8, &b)), IBV_WC_RETRY_EXC_ERR);
}

fn the_peer_must_have_a_receive() {
    let (a, b) = pair();
    assert_eq!(a.outcome(a.request(IBV_WR_SEND, 8, &b)), IBV_WC_RNR_RETRY_EXC_ERR);
}

fn read_depths_are_at_most_the_devices() {
    let (mut a, mut b) = unconnected();
    (a.attr.max_dest_rd_atomic, b.attr.max_rd_atomic) = (3, 5);
    assert_eq!([a.try_rtr(), b.try_rtr(), b.modify(IBV_QPS_RTS, TO_RTS)], [EINVAL, 0, EINVAL]);
}

fn the_initiator_keeps_to_the_responders_depth() {
    let (a, b) = pair_with(|a, _| a.attr.max_rd_atomic = 2);
    let mut second = a.request(IBV_WR_RDMA_READ, 8, &b);
    assert_eq!(a.outcome(ibv_send_wr { next: &mut second, ..second }), IBV_WC_SUCCESS);
    assert_eq!(a.device.poll().status, IBV_WC_REM_INV_REQ_ERR);
}

fn atomics_need_the_capability() {
    let (a, b) = pair();
    assert_eq!(a.post(a.request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, &b)), EINVAL);
}

fn atomics_are_aligned() {
    let (a, b) = pair();
    let mut add = a.request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, &b);
    assert_eq!(a.outcome(add), IBV_WC_SUCCESS);
    add.wr__atomic__remote_addr += 4;
    assert_eq!([a.post(add), a.post(a.request(IBV_WR_ATOMIC_CMP_AND_SWP, 4, &b))], [EINVAL; 2]);
}

fn granted_capacities_hold() {
    let (a, b) = pair();
    let inline = |length| a.post(ibv_send_wr { send_flags: IBV_SEND_INLINE, ..a.write(length, &b) });
    assert_eq!([17, 16].map(inline), [EINVAL, 0]);
    let mut two = [read(a.entry(8)); 2];
    assert_eq!(a.post(ibv_send_wr { sg_list: two.as_mut_ptr(), num_sge: 2, ..a.write(8, &b) }), EINVAL);
}

fn messages_have_a_limit() {
    let (a, b) = pair();
    assert_eq!(a.post(a.write(a.device.port().max_msg_sz + 1, &b)), EINVAL);
}

fn an_empty_message_has_no_entry() {
    let (a, b) = pair();
    assert_eq!([a.post(a.write(0, &b)), a.post_recv(0)], [EINVAL; 2]);
    assert_eq!(a.outcome(ibv_send_wr { num_sge: 0, ..a.write(0, &b) }), IBV_WC_SUCCESS);
}

fn a_read_cannot_be_inline() {
    let (a, b) = pair();
    assert_eq!(
        a.post(ibv_send_wr { send_flags: IBV_SEND_INLINE, ..a.request(IBV_WR_RDMA_READ, 8, &b) }),
        EINVAL
    );
}

/// A connected pair whose first end takes writes through the `ibv_wr_*` calls.
fn extended_pair() -> (End, End) {
    let mut end = End::new(Device::open(0));
    let mut attr = ibv_qp_init_attr_ex {
        send_cq: end.device.cq,
        recv_cq: end.device.cq,
        cap: ibv_qp_cap { max_send_wr: DEPTH, ..Default::default() },
        qp_type: IBV_QPT_RC,
        comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        pd: end.device.pd,
        send_ops_flags: 1 << IBV_WR_RDMA_WRITE,
        ..Default::default()
    };
    // SAFETY: `attr` is ours.
    end.qp = unsafe { end.device.extended().create_qp_ex.unwrap()(end.device.context, &mut attr) };
    let (a, b) = aimed(end, End::new(Device::open(0)));
    a.connect();
    b.connect();
    (a, b)
}

fn broadcom_takes_no_list_through_the_extended_calls() {
    let (a, b) = extended_pair();
    let (qp, remote) = (ibv_qp_to_qp_ex(a.qp), read(b.mr));
    let calls = read(qp);
    // SAFETY: the queue pair is alive, and none of the calls is given memory.
    let batch = |count| unsafe {
        calls.wr_start.unwrap()(qp);
        for _ in 0..count {
            calls.wr_rdma_write.unwrap()(qp, remote.rkey, remote.addr.addr() as u64);
            calls.wr_set_sge_list.unwrap()(qp, 0, null_mut());
        }
        calls.wr_complete.unwrap()(qp)
    };
    assert_eq!([1, 2].map(batch), [0, EINVAL]);
}

fn broadcom_allows_126_reads() {
    let (a, b) = pair_with(|a, b| (a.attr.max_rd_atomic, b.attr.max_dest_rd_atomic) = (126, 126));
    assert_eq!(a.outcome(a.request(IBV_WR_RDMA_READ, 8, &b)), IBV_WC_SUCCESS);
}

fn a_read_overtakes_an_unpolled_write_unless_fenced() {
    let read_back = |polled: bool, fence: u32| {
        let (a, b) = pair();
        let word = read(a.mr).addr.cast::<u64>();
        // SAFETY: the region is ours, and no request is outstanding.
        unsafe { word.write(7) };
        let write = a.write(8, &b);
        assert_eq!(
            if polled { a.outcome(write) as i32 } else { a.post(ibv_send_wr { send_flags: 0, ..write }) },
            0
        );
        let fetch =
            ibv_send_wr { send_flags: IBV_SEND_SIGNALED | fence, ..a.request(IBV_WR_RDMA_READ, 8, &b) };
        assert_eq!(a.outcome(fetch), IBV_WC_SUCCESS);
        read(word)
    };
    assert_eq!([read_back(false, 0), read_back(false, IBV_SEND_FENCE), read_back(true, 0)], [0, 7, 7]);
}

fn strict_ordering_slows_the_link() {
    let ((a, b), started) = (pair(), std::time::Instant::now());
    assert_eq!(a.outcome(a.write(SIZE as u32, &b)), IBV_WC_SUCCESS);
    assert!(started.elapsed().as_millis() >= 52, "16 KiB at 2.5 Mb/s");
}

fn mana_has_no_solicited_events_and_names_no_message_limit() {
    let device = Device::open(0);
    // SAFETY: the call takes no memory.
    let arm = |solicited| unsafe { read(device.context).ops__req_notify_cq.unwrap()(device.cq, solicited) };
    assert_eq!(([1, 0].map(arm), device.port().max_msg_sz), ([EOPNOTSUPP, 0], 0));
}

fn a_faulty_batch_posts_nothing() {
    let (a, b) = extended_pair();
    let (qp, remote) = (ibv_qp_to_qp_ex(a.qp), read(b.mr));
    let calls = read(qp);
    // SAFETY: the queue pair is alive, and none of the calls is given memory.
    let batch = |id, second: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64)>, with_data| unsafe {
        ((*qp).wr_id, (*qp).wr_flags) = (id, IBV_SEND_SIGNALED);
        calls.wr_start.unwrap()(qp);
        for (begin, with_data) in [(calls.wr_rdma_write, true), (second, with_data)] {
            begin.unwrap()(qp, remote.rkey, remote.addr.addr() as u64);
            if with_data {
                calls.wr_set_sge_list.unwrap()(qp, 0, null_mut());
            }
        }
        calls.wr_complete.unwrap()(qp)
    };
    assert_eq!(batch(1, calls.wr_rdma_read, true), EINVAL, "an operation that was not declared");
    assert_eq!(batch(2, calls.wr_rdma_write, false), EINVAL, "a request with no data");
    assert_eq!((batch(3, calls.wr_rdma_write, true), a.device.poll().wr_id), (0, 3));
}

fn a_slot_is_free_only_once_a_completion_is_polled() {
    let (a, b) = pair();
    let unsignalled = ibv_send_wr { send_flags: 0, ..a.write(8, &b) };
    a.device.arm();
    assert!([unsignalled, unsignalled, unsignalled, a.write(8, &b)].iter().all(|&wr| a.post(wr) == 0));
    a.device.cq_event();
    assert_eq!((a.post(unsignalled), a.device.poll().status), (ENOMEM, IBV_WC_SUCCESS));
    assert_eq!([unsignalled; 5].map(|wr| a.post(wr)), [0, 0, 0, 0, ENOMEM]);
    assert_eq!([8; 5].map(|length| a.post_recv(length)), [0, 0, 0, 0, ENOMEM]);
}

fn a_failure_completes_everything_and_tells_little() {
    let (a, b) = pair();
    let mut wrong = ibv_sge { lkey: read(a.mr).rkey, ..read(a.entry(8)) };
    let unsignalled = |wr_id| ibv_send_wr { wr_id, send_flags: 0, ..a.write(8, &b) };
    assert_eq!(
        [a.post(ibv_send_wr { sg_list: &mut wrong, ..unsignalled(1) }), a.post(unsignalled(2))],
        [0; 2]
    );
    for expected in [(1, IBV_WC_LOC_PROT_ERR), (2, IBV_WC_WR_FLUSH_ERR)] {
        let wc = a.device.poll();
        assert_eq!(((wc.wr_id, wc.status), wc.qp_num), (expected, read(a.qp).qp_num));
        assert_ne!(wc.opcode, IBV_WC_RDMA_WRITE);
    }
}

fn a_read_needs_a_writable_sink() {
    let (a, b) = pair_with(|a, _| a.mr = a.device.register(0).unwrap());
    assert_eq!(a.outcome(a.request(IBV_WR_RDMA_READ, 8, &b)), IBV_WC_LOC_PROT_ERR);
}

fn remote_keys_bounds_and_rights_hold() {
    let faults: [fn(&mut ibv_send_wr, &End); 3] = [
        |wr, peer| wr.wr__atomic__compare_add = both_halves(read(peer.mr).lkey),
        |wr, _| wr.wr__atomic__remote_addr += SIZE as u64 - 7,
        |wr, peer| {
            let mr = read(peer.device.register(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ).unwrap());
            (wr.wr__atomic__remote_addr, wr.wr__atomic__compare_add) =
                (mr.addr.addr() as u64, both_halves(mr.rkey));
        },
    ];
    for fault in faults {
        let (a, b) = pair();
        let mut write = a.write(8, &b);
        fault(&mut write, &b);
        assert_eq!(a.outcome(write), IBV_WC_REM_ACCESS_ERR);
    }
}

fn the_peers_queue_pair_must_allow_it() {
    let (a, b) = pair_with(|_, b| b.attr.qp_access_flags = IBV_ACCESS_REMOTE_READ);
    assert_eq!(a.outcome(a.write(8, &b)), IBV_WC_REM_INV_REQ_ERR);
    assert_eq!(b.device.async_event().event_type, IBV_EVENT_QP_REQ_ERR);
}

fn a_receive_must_be_long_enough() {
    let (a, b) = pair();
    assert_eq!(b.post_recv(7), 0);
    assert_eq!(a.outcome(a.request(IBV_WR_SEND, 8, &b)), IBV_WC_REM_INV_REQ_ERR);
    assert_eq!(b.device.poll().status, IBV_WC_LOC_LEN_ERR);
}
