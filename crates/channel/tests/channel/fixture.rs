//! Helpers that make connected channels on the soft device.

use nix::poll::{PollFd, PollFlags, ppoll};
use rdmakit_channel::*;
use rdmakit_verbs::{Context, SoftConfig};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// A time-out that a passing test never reaches.
pub const TIMEOUT: Duration = Duration::from_secs(30);
/// How long to watch for something that must not happen.
pub const QUIET: Duration = Duration::from_millis(100);
pub const BUFFER: usize = 1024;
pub const WINDOW: usize = 13;

/// Depth 16 and small buffers, so that little data fills a window.
pub fn config() -> Config {
    let mut config = Config::default();
    (config.device, config.timeout) = (DeviceChoice::Soft, Some(TIMEOUT));
    (config.depth, config.buffer_size) = (16, BUFFER);
    config
}

pub fn adjusted(adjust: impl FnOnce(&mut Config)) -> Config {
    let mut config = config();
    adjust(&mut config);
    config
}

pub fn listen(address: &str, config: &Config) -> Listener {
    let mut listener = Listener::bind(address, config).unwrap();
    listener.set_timeout(Some(TIMEOUT));
    listener
}

pub fn pair_with(client: &Config, server: &Config) -> (Channel, Channel) {
    let listener = listen("127.0.0.1:0", server);
    std::thread::scope(|scope| {
        let server = scope.spawn(|| listener.accept().unwrap().0);
        (Channel::connect(listener.local_addr().unwrap(), client).unwrap(), server.join().unwrap())
    })
}

pub fn pair() -> (Channel, Channel) {
    pair_with(&config(), &config())
}

pub fn soft() -> Context {
    Context::open_soft(&SoftConfig::new("127.0.0.1:0".parse().unwrap())).unwrap()
}

/// Two ends set up with `Endpoint`, so with no TCP connection to reveal a dead peer.
pub fn bare_pair(contexts: [&Context; 2], config: &Config) -> (Channel, Channel) {
    let [a, b] = contexts.map(|context| Endpoint::new(context, Route::new(1, 0), config).unwrap());
    let (hello_a, hello_b) = (a.hello(), b.hello());
    (a.connect(&hello_b).unwrap(), b.connect(&hello_a).unwrap())
}

pub fn bytes(len: usize, seed: u64) -> Vec<u8> {
    let mut data = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

pub fn readable(fd: &impl AsFd, within: Duration) -> bool {
    ppoll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], Some(within.into()), None).unwrap() == 1
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT);
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[macro_export]
macro_rules! assert_fails {
    ($call:expr, $error:pat) => {
        match $call {
            Err($error) => {}
            other => panic!("expected {}, got {other:?}", stringify!($error)),
        }
    };
}
