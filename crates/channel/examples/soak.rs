//! Exercises a channel between two hosts, in event mode at depth 16. The lab's scenarios run it.
//!
//! `soak listen|connect ADDRESS:PORT COUNT [--soft] [--idle]` sends COUNT messages of mixed sizes each
//! way at once and checks every byte. With `--idle` it then waits, rather than closing, until the peer dies.

use rdmakit_channel::{Channel, Config, DeviceChoice, Error, Listener, Receiver, Sender};
use std::time::Duration;

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

const USAGE: &str = "usage: soak listen|connect ADDRESS:PORT COUNT [--soft] [--idle]";
const BUFFER: usize = 4096;

/// Messages from empty to longer than the window. One seed gives the same messages on both hosts.
fn messages(seed: u64, count: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(move |index| {
        let len = match index % 50 {
            0 => 0,
            1 => 20 * BUFFER + 1,
            2..=5 => BUFFER - 3 + index % 50,
            6..=15 => random.usize(..3 * BUFFER),
            _ => random.usize(..300),
        };
        let mut message = vec![0; len];
        random.fill(&mut message);
        message
    })
}

fn send(sender: &mut Sender, seed: u64, count: usize) -> Outcome<()> {
    Ok(messages(seed, count).try_for_each(|message| sender.send(&message))?)
}

fn check(receiver: &mut Receiver, seed: u64, count: usize) -> Outcome<usize> {
    messages(seed, count).enumerate().try_fold(0, |bytes, (index, expected)| match receiver.recv()? {
        Some(message) if message == expected => Ok(bytes + message.len()),
        _ => Err(format!("message {index} differs").into()),
    })
}

fn main() -> Outcome<()> {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let [role, address, count, flags @ ..] = &words[..] else { return Err(USAGE.into()) };
    let (count, has) = (count.parse()?, |flag| flags.iter().any(|word| word == flag));
    let mut config = Config::default();
    (config.depth, config.buffer_size, config.keepalive) = (16, BUFFER, Duration::from_secs(4));
    if has("--soft") {
        config.device = DeviceChoice::Soft;
    }
    let (mut channel, ours, theirs) = match role.as_str() {
        "listen" => (Listener::bind(address, &config)?.accept()?.0, 1, 2),
        "connect" => (Channel::connect(address, &config)?, 2, 1),
        _ => return Err(USAGE.into()),
    };

    let (sender, receiver) = channel.halves();
    let bytes = std::thread::scope(|scope| {
        let sending = scope.spawn(|| send(sender, ours, count));
        let checked = check(receiver, theirs, count);
        sending.join().map_err(|_| "the sender panicked")?.and(checked)
    })?;
    println!("{count} messages of {bytes} bytes in all are equal; {:?}", channel.stats());
    if !has("--idle") {
        return Ok(channel.close()?);
    }
    match channel.recv() {
        Err(error @ Error::PeerLost) => println!("{error}"),
        other => return Err(format!("an idle channel gave {other:?}").into()),
    }
    Ok(())
}
