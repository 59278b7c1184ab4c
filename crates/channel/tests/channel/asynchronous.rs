//! Tests of `AsyncChannel` under tokio.

use crate::assert_fails;
use crate::fixture::*;
use rdmakit_channel::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

#[tokio::test]
async fn one_thread_echoes_a_stream_of_many_windows() {
    let (a, b) = pair();
    let [(mut from_b, mut to_b), (mut from_a, mut to_a)] =
        [a, b].map(|channel| tokio::io::split(AsyncChannel::new(channel).unwrap()));
    let data = bytes(1 << 20, 7);
    let sent = data.clone();
    // Separate tasks, so that one's wake-up cannot cover for another's.
    let writer = tokio::spawn(async move {
        to_b.write_all(&sent).await?;
        to_b.shutdown().await
    });
    let echo = tokio::spawn(async move {
        tokio::io::copy(&mut from_a, &mut to_a).await?;
        to_a.shutdown().await
    });
    let reader = tokio::spawn(async move {
        let mut echoed = Vec::new();
        from_b.read_to_end(&mut echoed).await.map(|_| echoed)
    });
    let all = tokio::time::timeout(TIMEOUT, async { tokio::try_join!(writer, echo, reader) });
    let (written, copied, echoed) = all.await.unwrap().unwrap();
    written.and(copied).unwrap();
    assert!(echoed.unwrap() == data);
}

#[tokio::test]
async fn a_shutdown_does_not_wait_for_a_server_that_answers_first() {
    let (a, b) = pair();
    let [mut client, mut server] = [a, b].map(|channel| AsyncChannel::new(channel).unwrap());
    let (answer, mut got) = (bytes(5 * WINDOW * BUFFER, 8), Vec::new());
    let asking = async {
        client.write_all(b"ask").await?;
        client.shutdown().await?;
        client.read_to_end(&mut got).await?;
        client.finish().await
    };
    let answering = async {
        server.read_exact(&mut [0; 3]).await?;
        server.write_all(&answer).await?;
        server.finish().await
    };
    tokio::time::timeout(TIMEOUT, async { tokio::try_join!(asking, answering) }).await.unwrap().unwrap();
    assert!(got == answer);
}

#[tokio::test]
async fn what_was_shut_down_can_be_read_after_its_writer_has_left() {
    let (a, mut b) = pair();
    let (mut a, data) = (AsyncChannel::new(a).unwrap(), bytes(WINDOW * BUFFER, 9));
    let writing = async {
        a.write_all(&data).await?;
        a.shutdown().await
    };
    tokio::time::timeout(TIMEOUT, writing).await.unwrap().unwrap();
    assert!(tokio::time::timeout(QUIET, a.finish()).await.is_err(), "nothing has been read");
    drop(a);
    let mut got = Vec::new();
    std::io::Read::read_to_end(&mut b, &mut got).unwrap();
    assert!(got == data);
}

#[tokio::test]
async fn a_spinning_channel_is_refused() {
    let (a, _b) = pair_with(&adjusted(|config| config.mode = Mode::BusyPoll), &config());
    assert_fails!(AsyncChannel::new(a), Error::Invalid(_));
}
