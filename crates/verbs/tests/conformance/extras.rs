//! Cases for features that only some devices have. Each feature either works or is refused as unsupported.

use crate::fixture::*;
use rdmakit_verbs::*;
use std::net::SocketAddr;

crate::cases![
    kernel_uc_carries_sends_and_no_reads,
    kernel_ud_leaves_room_for_a_header,
    kernel_shared_receives_outlive_their_handle,
    kernel_librdmacm_connects_and_tells_of_the_end,
    on_demand_memory_carries_messages,
    the_processor_is_never_given_a_device_memory_offset,
    timestamps_do_not_go_back,
];

type Outcome = std::result::Result<(), Skip>;

/// `None` if the device lacks the feature. In the lab, which sets `RDMAKIT_KERNEL_DEVICE`, that fails.
fn offered<T>(result: Result<T>) -> Option<T> {
    let may_lack = std::env::var_os("RDMAKIT_KERNEL_DEVICE").is_none();
    let refusal = |error: Error| assert!(may_lack && matches!(error, Error::Unsupported { .. }), "{error}");
    result.map_err(refusal).ok()
}

fn remake(end: &mut End, kind: QpType, shared: Option<&SharedReceiveQueue>) -> Option<()> {
    let mut config = QpConfig::new(&end.send_cq, &end.recv_cq);
    (config.port, config.kind, config.shared_receives) = (end.port, kind, shared);
    (config.capacity.send_depth, config.capacity.recv_depth) = (4, 4);
    end.qp = offered(end.pd.create_qp(&config))?;
    Some(())
}

fn ends(target: &Target) -> std::result::Result<(End, End), Skip> {
    Ok((target.end(&Setup::default())?, target.end(&Setup::default())?))
}

fn join(a: &mut End, b: &mut End) {
    a.connect(b, (Psn::new(1), Psn::new(2)), &Setup::default());
    b.connect(a, (Psn::new(2), Psn::new(1)), &Setup::default());
}

/// Sends 100 bytes from `a` to `b`, whose receive starts its region. The payload follows `header` bytes.
fn deliver(a: &mut End, b: &mut End, header: usize) {
    let data = a.fill(0..100, 1);
    a.post(0..100, |source| SendRequest::send(source).signalled(1));
    assert_done(a.sent(), 1, CompletionKind::Send);
    assert_eq!(b.received().received_bytes(), Some(100 + header as u32));
    assert_eq!(b.bytes(header..header + 100), data);
}

fn unreliable(target: &Target, kind: QpType, header: usize) -> Outcome {
    let (mut a, mut b) = ends(target)?;
    if remake(&mut a, kind, None).and(remake(&mut b, kind, None)).is_some() {
        join(&mut a, &mut b);
        b.post_recv(2, 0..200);
        deliver(&mut a, &mut b, header);
        let remote = b.at(0);
        assert!(matches!(a.try_post(0..8, |sink| SendRequest::read(sink, remote)), Err(Error::Invalid(_))));
    }
    Ok(())
}

fn kernel_uc_carries_sends_and_no_reads(target: &Target) -> Outcome {
    unreliable(target, QpType::Uc, 0)
}

fn kernel_ud_leaves_room_for_a_header(target: &Target) -> Outcome {
    unreliable(target, QpType::Ud { qkey: 7 }, 40)
}

fn kernel_shared_receives_outlive_their_handle(target: &Target) -> Outcome {
    let (mut a, mut b) = ends(target)?;
    let Some(mut shared) = offered(b.pd.create_srq(4)) else { return Ok(()) };
    remake(&mut b, QpType::Rc, Some(&shared)).unwrap();
    shared.post_recv(2, b.region.slice(0..200).unwrap()).unwrap();
    assert!(shared.post_recv(3, a.region.slice(0..200).unwrap()).is_err());
    assert!(b.qp.post_recv(4, Slice::EMPTY).is_err());
    drop(shared);
    join(&mut a, &mut b);
    deliver(&mut a, &mut b, 0);
    Ok(())
}

fn kernel_librdmacm_connects_and_tells_of_the_end(target: &Target) -> Outcome {
    let (mut a, mut b) = ends(target)?;
    let entry = best_gid(&b.context, b.port);
    if b.context.soft_endpoint().is_some() || entry.gid_type != GidType::RoceV2 {
        return Ok(());
    }
    let Some(mut listener) = offered(CmListener::bind(SocketAddr::new(entry.gid.ip(), 0), None)) else {
        return Ok(());
    };
    let mut route = CmConnection::resolve(None, listener.local_addr(), None, TIMEOUT).unwrap();
    assert_eq!((route.device(), route.port(), route.gid()), (a.context.name(), a.port, entry.gid));
    b.post_recv(2, 0..200);
    let mut accepted = std::thread::scope(|scope| {
        scope.spawn(|| route.connect(&mut a.qp, 1, TIMEOUT).unwrap());
        let mut request = listener.next_request(TIMEOUT).unwrap().unwrap();
        request.connect(&mut b.qp, 1, TIMEOUT).map(|()| request).unwrap()
    });
    deliver(&mut a, &mut b, 0);
    assert!(!accepted.has_ended().unwrap());
    drop(route);
    assert!(eventually(TIMEOUT, || accepted.has_ended().unwrap().then_some(())).is_some());
    Ok(())
}

fn on_demand_memory_carries_messages(target: &Target) -> Outcome {
    let (mut a, mut b) = target.pair()?;
    let register = |end: &End| offered(end.pd.register_backed(256, Access::LOCAL_WRITE, Backing::OnDemand));
    let (Some(source), Some(sink)) = (register(&a), register(&b)) else { return Ok(()) };
    (a.region, b.region) = (source, sink);
    b.post_recv(2, 0..200);
    deliver(&mut a, &mut b, 0);
    assert!(a.pd.register_backed(256, Access::REMOTE_READ, Backing::ImplicitOnDemand).is_err());
    Ok(())
}

fn the_processor_is_never_given_a_device_memory_offset(target: &Target) -> Outcome {
    let (mut a, mut b) = target.pair_with(Setup { max_inline: 32, ..Setup::default() })?;
    let register = |end: &End| offered(end.pd.register_backed(256, Access::LOCAL_WRITE, Backing::Device));
    let Some(source) = register(&a) else { return Ok(()) };
    let sink = register(&b).unwrap();
    let refused = |outcome: Result<()>| matches!(outcome, Err(Error::Invalid(_)));
    let (word, remote) = (source.slice(0..8).unwrap(), b.at(0));
    assert!(refused(a.qp.post_send(&SendRequest::send(word).inline())));
    if let Some(mut shared) = offered(a.pd.create_srq(4)) {
        assert!(refused(shared.post_recv(1, word)));
    }
    if std::env::var_os("MLX5_SCATTER_TO_CQE").is_some_and(|value| value == "0") {
        b.region = sink;
    } else {
        assert!(refused(b.qp.post_recv(1, sink.slice(0..200).unwrap())));
        for request in [
            SendRequest::read(word, remote),
            SendRequest::fetch_add(word, remote, 1),
            SendRequest::compare_swap(word, remote, 0, 1),
        ] {
            assert!(refused(a.qp.post_send(&request)) && refused(a.qp.prepare(&[request]).map(drop)));
        }
    }
    a.region = source;
    b.post_recv(2, 0..200);
    deliver(&mut a, &mut b, 0);
    Ok(())
}

fn timestamps_do_not_go_back(target: &Target) -> Outcome {
    let (mut a, mut b) = ends(target)?;
    assert!(b.recv_cq.poll_timestamped().is_err());
    let Some(cq) = offered(b.context.create_timestamped_cq(16, None)) else { return Ok(()) };
    b.recv_cq = cq;
    remake(&mut b, QpType::Rc, None).unwrap();
    join(&mut a, &mut b);
    let [first, second] = [5, 6].map(|id| {
        b.post_recv(id, 0..8);
        a.post(0..8, |source| SendRequest::send(source).signalled(id));
        let (completion, ticks) = eventually(TIMEOUT, || b.recv_cq.poll_timestamped().unwrap()).unwrap();
        assert_done(completion, id, CompletionKind::Receive);
        ticks
    });
    assert!(0 < first && first <= second);
    Ok(())
}
