//! Tests of set-up: listeners, refusals, time-outs and settings.

use crate::assert_fails;
use crate::fixture::*;
use rdmakit_channel::*;
use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};

#[test]
fn soft_is_never_chosen_unasked() {
    let listener = listen("127.0.0.1:0", &config());
    let named = adjusted(|config| config.device = DeviceChoice::Named("soft".into()));
    for config in [named, adjusted(|config| config.device = DeviceChoice::Auto)] {
        std::thread::scope(|scope| {
            // Which error depends on the machine's adapters, but none of them can reach this soft peer.
            scope.spawn(|| assert!(listener.accept().is_err()));
            assert!(Channel::connect(listener.local_addr().unwrap(), &config).is_err());
        });
    }
}

#[test]
fn a_listener_survives_clients_that_are_not_channels() {
    let listener = listen("127.0.0.1:0", &config());
    let address = listener.local_addr().unwrap();
    let client = |bytes: &[u8]| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    };
    let bad: [&[u8]; 4] = [
        b"GET / HTTP/1.1\r\n",
        b"RKCH\xff\xff",
        b"RKCH\0\x02\x01\x09",
        b"RKCH\0\x04\x01\x01\xff\xff\0\x04RKCH",
    ];
    for bytes in bad {
        let _client = client(bytes);
        assert_fails!(listener.accept(), Error::Protocol(_));
    }
    drop(client(b""));
    assert_fails!(listener.accept(), Error::PeerLost);

    std::thread::scope(|scope| {
        scope.spawn(|| Channel::connect(address, &config()).unwrap().close().unwrap());
        listener.accept().unwrap().0.close().unwrap();
    });
}

#[test]
fn a_client_that_cannot_be_set_up_tells_the_server_why() {
    let unfit = adjusted(|config| config.device = DeviceChoice::Named("no such device".into()));
    let listener = listen("127.0.0.1:0", &config());
    let [told, cause] = std::thread::scope(|scope| {
        let accepting = scope.spawn(|| listener.accept().unwrap_err());
        let connecting = Channel::connect(listener.local_addr().unwrap(), &unfit).unwrap_err();
        [accepting.join().unwrap(), connecting]
    });
    assert!(matches!(&told, Error::Refused { reason, .. } if *reason == cause.to_string()), "{told}");
}

#[test]
fn a_refusal_may_have_any_code_and_its_text_is_made_printable() {
    let listener = listen("127.0.0.1:0", &config());
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    client.write_all(b"RKCH\x80\x08\x07no\x1b[2J\n").unwrap();
    let error = listener.accept().unwrap_err();
    assert!(matches!(&error, Error::Refused { reason, .. } if reason == "no?[2J?"), "{error}");
}

#[test]
fn a_silent_client_is_given_up() {
    let listener = listen("127.0.0.1:0", &adjusted(|config| config.setup_timeout = QUIET));
    let _silent = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    assert_fails!(listener.accept(), Error::TimedOut);
}

#[test]
fn accepting_keeps_to_its_own_time_out() {
    let mut listener = listen("127.0.0.1:0", &adjusted(|config| config.timeout = Some(Duration::ZERO)));
    listener.set_timeout(Some(QUIET));
    let start = Instant::now();
    assert_fails!(listener.accept(), Error::TimedOut);
    assert!(start.elapsed() >= QUIET);
}

#[test]
fn impossible_settings_are_refused() {
    let changes: [fn(&mut Config); 5] = [
        |config| config.depth = 3,
        |config| config.depth = u32::MAX,
        |config| config.buffer_size = usize::MAX,
        |config| config.max_message = 0,
        |config| config.service_level = 16,
    ];
    for config in changes.map(adjusted) {
        assert_fails!(Endpoint::new(&soft(), Route::new(1, 0), &config), Error::Invalid(_));
        assert!(config.locked_memory() > 0 && config.receive_memory() > 0);
    }
    assert_fails!(Endpoint::new(&soft(), Route::new(1, 9), &config()), Error::Invalid(_));
}

#[test]
fn memory_follows_from_the_settings() {
    let config = Config::default();
    assert_eq!(config.receive_memory(), (32 << 16) + (16 << 20));
    assert_eq!(config.locked_memory(), ((32 + 29) << 16) + (288 << 10));
}

#[test]
fn the_manual_shows_the_examples_that_are_compiled() {
    let read =
        |path: &str| std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let manual = read("../../docs/channel.md");
    for example in ["examples/echo_server.rs", "examples/echo_client.rs"] {
        assert!(manual.contains(&read(example)), "{example} differs from the manual");
    }
}

#[test]
fn the_channels_users_get_none_of_the_verbs_librarys_unstable_items() {
    let tree = std::process::Command::new(env!("CARGO"))
        .args(["tree", "--frozen", "--package", "rdmakit-channel", "--all-features", "--edges", "normal"])
        .args(["--depth", "1", "--format", "{lib} [{f}]"])
        .output()
        .unwrap();
    let listing = String::from_utf8_lossy(&tree.stdout);
    assert!(listing.contains("rdmakit_verbs [internal-channel]"), "{tree:?}");
}
