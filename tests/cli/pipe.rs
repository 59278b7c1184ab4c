//! Tests that `rdmakit pipe` exits with 0 only when the listener has everything.

use crate::harness::*;
use nix::sys::signal::Signal;
use std::fs::File;
use std::io::Write;
use std::process::Stdio;

fn listen(output: impl Into<Stdio>, options: &str) -> (Running, String) {
    let command = format!("pipe --listen -p 0 --bind 127.0.0.1 -d soft {options}");
    let mut listener = start_with_output(&mut rdmakit(&command), Some(output.into()));
    let port = listener.port();
    (listener, format!("127.0.0.1:{port} -d soft --json {options}"))
}

fn file_with(data: &[u8]) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, data).unwrap();
    file
}

#[test]
fn a_listener_refuses_the_options_that_it_would_ignore() {
    let _machine = together();
    for option in
        ["--html a", "--csv a.csv", "--prometheus a", "--strict", "--governor performance", "--flow-label 1"]
    {
        let ended = run(&mut rdmakit(&format!("pipe --listen -p 0 --bind 127.0.0.1 -d soft {option}")));
        assert!(ended.status == Some(2) && ended.stderr.contains("cannot be used with"), "{ended:#?}");
    }
}

#[test]
fn a_stream_arrives_whole_after_a_wrong_key_and_a_stray_test() {
    let _machine = together();
    for (words, options) in [(0, ""), (1_250_001, ""), (3, "--open")] {
        let data: Vec<u8> = (0..words)
            .flat_map(|word: u64| word.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes())
            .skip(1)
            .collect();
        let (input, output) = (file_with(&data), file_with(b""));
        let (listener, host) = listen(File::create(&output).unwrap(), options);
        run(&mut rdmakit(&format!("ping {host}"))).reports(3, Some("server-limit"));
        if options.is_empty() {
            run(rdmakit(&format!("pipe {host}")).env("RDMAKIT_KEY", KEY.replace("01", "10")))
                .reports(3, Some("wrong-key"));
        }
        run(rdmakit(&format!("pipe {host}")).stdin(File::open(&input).unwrap())).passes();
        assert!(std::fs::read(&output).unwrap() == data);
        assert_eq!(listener.wait().status, Some(0));
    }
}

#[test]
fn a_full_disk_fails_both_ends() {
    let _machine = together();
    let (listener, host) = listen(File::options().write(true).open("/dev/full").unwrap(), "");
    let report = run(rdmakit(&format!("pipe {host}")).stdin(File::open(file_with(b"x")).unwrap()))
        .reports(3, Some("stream-failed"));
    assert!(report.to_string().contains("No space left"));
    assert_eq!(listener.wait().status, Some(3));
}

#[test]
fn when_one_end_dies_in_a_quiet_stream_the_other_fails() {
    let _machine = together();
    for kill_the_listener in [true, false] {
        let output = file_with(b"");
        let (listener, host) = listen(File::create(&output).unwrap(), "");
        let mut sender = start(rdmakit(&format!("pipe {host}")).stdin(Stdio::piped()));
        sender.child.stdin.as_mut().unwrap().write_all(b"half").unwrap();
        eventually("the first bytes", || (std::fs::read(&output).unwrap() == b"half").then_some(()));
        if kill_the_listener {
            listener.signal(Signal::SIGKILL);
            sender.wait().reports(3, Some("peer-lost"));
        } else {
            sender.signal(Signal::SIGKILL);
            let ended = listener.wait();
            assert!(
                ended.status == Some(3) && ended.stderr.contains("incomplete after 4 bytes"),
                "{ended:?}"
            );
        }
    }
}

#[test]
fn a_closed_stream_is_an_error_and_dev_null_is_not() {
    let (_machine, folder) = (together(), tempfile::tempdir().unwrap());
    // Open both ways, as Python's DEVNULL is, and as Rust's runtime reopens a closed descriptor.
    let null = || File::options().read(true).write(true).open("/dev/null").unwrap();
    let (listener, host) = listen(null(), "");
    for (script, stream) in [
        (format!("rdmakit pipe {host} <&-"), "input"),
        ("timeout 20 rdmakit pipe --listen -p 0 --bind 127.0.0.1 -d soft >&-".into(), "output"),
    ] {
        let ended = crate::outputs::shell(&folder, &script);
        assert!(
            ended.status == Some(2) && ended.stderr.contains(&format!("{stream} is closed")),
            "{ended:?}"
        );
    }
    run(rdmakit(&format!("pipe {host}")).stdin(null())).passes();
    assert_eq!(listener.wait().status, Some(0));
}
