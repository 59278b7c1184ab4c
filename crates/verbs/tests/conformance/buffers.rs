//! Cases for `Buffer` and `MessageQueuePair`: buffers move into a queue pair and come back.

use crate::fixture::*;
use rdmakit_verbs::*;

crate::cases![
    buffers_carry_messages_in_place,
    a_send_keeps_its_buffer_until_a_later_completion,
    a_flush_returns_each_buffer_once,
    misuse_of_buffers_is_refused,
    a_buffer_outlives_its_queue_pair,
];

const DEPTH: usize = 20;
const SIZE: usize = 5000;

fn pair(target: &Target) -> std::result::Result<[MessageQueuePair; 2], Skip> {
    let opened = [target.open()?, target.open()?];
    let mut ends = opened.each_ref().map(|(context, port)| {
        let mut config = MessageQpConfig::new(DEPTH as u32);
        (config.port, config.capacity.max_inline) = (*port, 64);
        MessageQueuePair::new(context, &config).unwrap()
    });
    let ports = opened.each_ref().map(|(context, port)| (context, *port));
    for (ours, theirs) in [(0, 1), (1, 0)] {
        let (path, (context, port)) = (path_between(ports[ours], ports[theirs]), ports[theirs]);
        let mtu = context.query_port(port).unwrap().active_mtu;
        let mut connection = Connection::new(path, mtu, ends[theirs].number(), Psn::new(5), Psn::new(5));
        connection.ack_timeout = 18;
        ends[ours].connect(&connection).unwrap();
    }
    Ok(ends)
}

fn message(buffer: Buffer, len: usize, signalled: bool) -> Message {
    let mut message = Message::default();
    (message.payload, message.immediate, message.signalled) =
        (Some((buffer, len)), Some(len as u32), signalled);
    message
}

/// `count` buffers, each filled with its own index.
fn numbered(qp: &MessageQueuePair, count: usize) -> Vec<Buffer> {
    let mut buffers = qp.allocate(count, SIZE).unwrap();
    (0..).zip(&mut buffers).for_each(|(index, buffer)| buffer.fill(index));
    buffers
}

fn post_receives(qp: &mut MessageQueuePair, count: usize) {
    numbered(qp, count).into_iter().for_each(|buffer| qp.post_recv(buffer).unwrap());
}

fn received(qp: &mut MessageQueuePair, count: usize) -> Vec<(Buffer, Completion)> {
    let mut all = Vec::new();
    eventually(TIMEOUT, || {
        qp.poll_recv(|buffer, completion| all.push((buffer, *completion))).unwrap();
        (all.len() >= count).then_some(())
    })
    .expect("too few receives completed");
    all
}

fn retired(qp: &mut MessageQueuePair, count: usize) -> Vec<(Option<u8>, Status)> {
    let mut all = Vec::new();
    eventually(TIMEOUT, || {
        qp.poll_send(|buffer, status| all.push((buffer.map(|buffer| buffer[0]), status))).unwrap();
        (all.len() >= count).then_some(())
    })
    .expect("too few sends were retired");
    all
}

fn buffers_carry_messages_in_place(target: &Target) -> std::result::Result<(), Skip> {
    let [mut a, mut b] = pair(target)?;
    let lengths = [SIZE, 0, 1, 64, 65];
    post_receives(&mut b, lengths.len());
    for (mut buffer, len) in numbered(&a, lengths.len()).into_iter().zip(lengths) {
        buffer.fill(0xa5);
        a.post_send(message(buffer, len, true)).unwrap();
    }
    for (index, (buffer, completion)) in received(&mut b, lengths.len()).into_iter().enumerate() {
        let len = lengths[index];
        assert_eq!(
            (completion.received_bytes(), completion.immediate()),
            (Some(len as u32), Some(len as u32))
        );
        assert!(buffer[..len].iter().all(|&byte| byte == 0xa5));
        assert!(buffer[len..].iter().all(|&byte| usize::from(byte) == index));
    }
    Ok(())
}

fn a_send_keeps_its_buffer_until_a_later_completion(target: &Target) -> std::result::Result<(), Skip> {
    let [mut a, mut b] = pair(target)?;
    post_receives(&mut b, 3);
    numbered(&a, 2).into_iter().for_each(|buffer| a.post_send(message(buffer, SIZE, false)).unwrap());
    received(&mut b, 2);
    a.poll_send(|_, _| panic!("nothing was signalled")).unwrap();

    let mut empty = Message::default();
    empty.signalled = true;
    a.post_send(empty).unwrap();
    assert_eq!(retired(&mut a, 3), [Some(0), Some(1), None].map(|buffer| (buffer, Status::SUCCESS)));
    Ok(())
}

fn a_flush_returns_each_buffer_once(target: &Target) -> std::result::Result<(), Skip> {
    // The peer posts no receive, so both of our queues stay full.
    let [mut a, _b] = pair(target)?;
    post_receives(&mut a, DEPTH);
    numbered(&a, DEPTH).into_iter().for_each(|buffer| a.post_send(message(buffer, 100, false)).unwrap());
    assert!(matches!(a.post_send(Message::default()), Err(Error::QueueFull { .. })));
    a.abort().unwrap();

    let flushed: Vec<_> = (0..DEPTH as u8).map(|index| (Some(index), Status::FLUSHED)).collect();
    assert_eq!(retired(&mut a, DEPTH), flushed);
    let receives = received(&mut a, DEPTH).into_iter().map(|(buffer, done)| (Some(buffer[0]), done.status()));
    assert_eq!(receives.collect::<Vec<_>>(), flushed);
    a.poll_send(|_, _| panic!("a send came back twice")).unwrap();
    a.poll_recv(|_, _| panic!("a receive came back twice")).unwrap();
    Ok(())
}

fn misuse_of_buffers_is_refused(target: &Target) -> std::result::Result<(), Skip> {
    let [mut a, b] = pair(target)?;
    let invalid = |outcome: Result<()>| assert!(matches!(outcome, Err(Error::Invalid(_))), "{outcome:?}");
    // One byte more would reach towards the next buffer, which its owner may be writing.
    invalid(a.post_send(message(numbered(&a, 2).remove(0), SIZE + 1, true)));
    invalid(a.post_send(message(numbered(&b, 1).remove(0), 1, true)));
    invalid(a.post_recv(numbered(&b, 1).remove(0)));
    for (count, len) in [(0, 1), (1, 0), (1, 1 << 31), (1, usize::MAX), (usize::MAX, 1)] {
        invalid(a.allocate(count, len).map(drop));
    }
    Ok(())
}

fn a_buffer_outlives_its_queue_pair(target: &Target) -> std::result::Result<(), Skip> {
    let [mut a, b] = pair(target)?;
    let mut buffers = numbered(&a, 2);
    a.post_recv(buffers.remove(0)).unwrap();
    drop((a, b));
    assert_eq!(*buffers[0], [1; SIZE]);
    Ok(())
}
