//! Cases for requests that are refused, and for how the refusal is reported.

use crate::fixture::*;
use rdmakit_verbs::{Access, Error, RemoteAddress, RemoteKey, SendRequest, Status};

crate::cases![
    a_wrong_key_is_refused,
    a_range_past_the_end_is_refused,
    a_region_without_the_right_is_refused,
    a_region_of_another_domain_is_refused,
    a_dropped_region_is_refused,
    a_message_longer_than_its_receive_fails_both_ends,
    no_receive_and_no_rnr_retry_fails,
    a_vanished_peer_uses_up_the_retries,
    misuse_is_caught_before_the_device_sees_it,
];

/// Checks that a write to `place` fails, and that the request after it is flushed.
#[track_caller]
fn assert_refused(a: &mut End, place: RemoteAddress) {
    a.fill(0..64, 1);
    let write = SendRequest::write(a.region.slice(0..64).unwrap(), place);
    let mut list = a.qp.prepare(&[write.signalled(1), write.signalled(2)]).unwrap();
    a.qp.post_list(&mut list, 0..2).unwrap();
    assert_eq!(
        [a.sent(), a.sent()].map(|done| (done.id(), done.status())),
        [(1, Status::REMOTE_ACCESS), (2, Status::FLUSHED)]
    );
}

fn a_wrong_key_is_refused(target: &Target) -> Result<(), Skip> {
    let (mut a, b) = target.pair()?;
    assert_refused(&mut a, RemoteAddress { key: RemoteKey(b.at(0).key.0 ^ 0x55), ..b.at(0) });
    assert_eq!(b.bytes(0..64), [0; 64]);
    Ok(())
}

fn a_range_past_the_end_is_refused(target: &Target) -> Result<(), Skip> {
    let (mut a, b) = target.pair()?;
    assert_refused(&mut a, b.at(REGION - 63));
    assert_eq!(b.bytes(REGION - 63..REGION), [0; 63]);
    Ok(())
}

fn a_region_without_the_right_is_refused(target: &Target) -> Result<(), Skip> {
    let (mut a, mut b) = target.pair()?;
    b.region = b.pd.register(64, Access::REMOTE_READ | Access::LOCAL_WRITE).unwrap();
    assert_refused(&mut a, b.at(0));
    assert_eq!(b.bytes(0..64), [0; 64]);
    Ok(())
}

fn a_region_of_another_domain_is_refused(target: &Target) -> Result<(), Skip> {
    let (mut a, mut b) = target.pair()?;
    b.region = b.context.alloc_pd().unwrap().register(64, Access::REMOTE_WRITE).unwrap();
    assert_refused(&mut a, b.at(0));
    assert_eq!(b.bytes(0..64), [0; 64]);
    Ok(())
}

fn a_dropped_region_is_refused(target: &Target) -> Result<(), Skip> {
    let (mut a, b) = target.pair()?;
    let place = b.pd.register(64, Access::REMOTE_WRITE).unwrap().remote_address();
    assert_refused(&mut a, place);
    Ok(())
}

fn a_message_longer_than_its_receive_fails_both_ends(target: &Target) -> Result<(), Skip> {
    let (mut a, mut b) = target.pair()?;
    a.fill(0..100, 1);
    b.post_recv(1, 0..99);
    a.post(0..100, |slice| SendRequest::send(slice).signalled(2));
    // Kernel Soft-RoCE picks other statuses than the specification's, so only failure is common ground.
    assert!(!a.sent().status().is_success() && !b.received().status().is_success());
    assert_eq!(b.bytes(99..100), [0]);
    Ok(())
}

fn no_receive_and_no_rnr_retry_fails(target: &Target) -> Result<(), Skip> {
    let (mut a, _b) =
        target.pair_with(Setup { adjust: |connection| connection.rnr_retries = 0, ..Setup::default() })?;
    a.post(0..8, |slice| SendRequest::send(slice).signalled(1));
    assert_eq!(a.sent().status(), Status::RNR_RETRY_EXCEEDED);
    Ok(())
}

fn a_vanished_peer_uses_up_the_retries(target: &Target) -> Result<(), Skip> {
    let adjust =
        |connection: &mut rdmakit_verbs::Connection| (connection.ack_timeout, connection.retries) = (12, 2);
    let (mut a, b) = target.pair_with(Setup { adjust, ..Setup::default() })?;
    let (place, _keeps_the_port) = (b.at(0), b.context.clone());
    drop(b);
    // Unsignalled, since a failure completes all the same.
    a.post(0..8, |slice| SendRequest::write(slice, place));
    assert_eq!(a.sent().status(), Status::RETRY_EXCEEDED);
    Ok(())
}

fn misuse_is_caught_before_the_device_sees_it(target: &Target) -> Result<(), Skip> {
    let (mut a, b) = target.pair()?;
    let invalid = |outcome: rdmakit_verbs::Result<()>| matches!(outcome, Err(Error::Invalid(_)));
    assert!(invalid(a.region.slice(1..REGION + 1).map(drop)));
    assert!(invalid(a.region.read_at(usize::MAX, &mut [0; 2])));
    assert!(invalid(a.region.write_at(REGION - 1, &[0; 2])));
    assert!(invalid(a.pd.register(0, Access::NONE).map(drop)));
    assert!(invalid(a.qp.post_send(&SendRequest::send(b.region.slice(0..8).unwrap()))));
    assert!(invalid(a.try_post(0..8, |slice| SendRequest::read(slice, b.at(0)).immediate(1))));
    assert!(invalid(a.send_cq.arm(rdmakit_verbs::Notify::All)));
    assert!(invalid(a.context.create_cq(u32::MAX, None).map(drop)));
    Ok(())
}
