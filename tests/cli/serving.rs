//! Tests of `serve`: its keys, its limits, and peers that misbehave.

use crate::harness::*;
use nix::sys::signal::Signal;
use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

fn server(options: &str) -> (Running, String) {
    serve(rdmakit(&format!("serve -d soft {options}")), "127.0.0.1")
}

/// A client that is in the middle of a long run.
fn busy_client(host: &str, op: &str) -> Running {
    let mut running = start(&mut client(host, &format!("bw --op {op} -e -t 1 -D 100")));
    running.await_line(" s of 100");
    running
}

#[test]
fn a_busy_port_has_one_status_with_and_without_json() {
    let _machine = together();
    let holder = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let words = format!("serve -d soft --bind 127.0.0.1 -p {}", holder.local_addr().unwrap().port());
    assert_eq!(run(&mut rdmakit(&words)).status, Some(3));
    run(rdmakit(&words).arg("--json")).reports(3, Some("control-channel-blocked"));
}

#[test]
fn a_server_with_no_key_makes_one_and_prints_a_command_that_works() {
    let _machine = together();
    let mut server = start(rdmakit("serve -p 0 --bind 127.0.0.1 -d soft").env_remove("RDMAKIT_KEY"));
    let line = server.await_line("RDMAKIT_KEY=");
    let (key, words) = line.split_once(" rdmakit check").unwrap();
    run(client(words, "ping -c 3").env("RDMAKIT_KEY", key)).passes();
    run(&mut client(words, "ping")).reports(3, Some("wrong-key"));
    run(client(words, "ping").env_remove("RDMAKIT_KEY")).reports(3, Some("wrong-key"));
    run(&mut client(words, "ping --open")).reports(3, Some("wrong-key"));
}

#[test]
fn a_key_file_is_made_private_and_refused_if_it_is_not() {
    let _machine = together();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("key");
    start_with_output(&mut rdmakit("key"), Some(std::fs::File::create(&file).unwrap().into())).wait();
    let (_server, host) = server(&format!("--key-file {}", file.display()));
    let ping = || run(rdmakit(&format!("ping {host} -c 3 -d soft --json --key-file")).arg(&file));
    ping().passes();
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o644)).unwrap();
    assert!(ping().reports(2, Some("bad-usage")).to_string().contains("chmod 600"));
}

#[test]
fn open_needs_saying_at_both_ends() {
    let _machine = together();
    let (_server, host) = server("--open");
    run(&mut client(&host, "bw --op read -n 9 --open")).passes();
    run(&mut client(&host, "ping")).reports(3, Some("wrong-key"));
    run(client(&host, "ping").env_remove("RDMAKIT_KEY")).reports(3, Some("wrong-key"));
}

#[test]
fn ipv6_works_and_so_does_sending_packets_one_by_one() {
    let _machine = together();
    if std::net::UdpSocket::bind("[::1]:0").is_err() {
        return skip("no IPv6 loopback");
    }
    let (_server, host) = serve(rdmakit("serve -d soft"), "::1");
    let report = run(client(&host, "bw -b -n 20 --verify").env("RDMAKIT_NO_GSO", "1")).passes();
    assert_eq!(report["path"]["remote"]["gid"], "::1");
}

#[test]
fn no_server_is_told_from_another_program() {
    let _machine = together();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let host = listener.local_addr().unwrap().to_string();
    let asking = start(&mut client(&host, "check"));
    listener.set_nonblocking(true).unwrap();
    let (mut stream, _) = eventually("the client", || listener.accept().ok());
    stream.write_all(b"HTTP/1.1 400 Bad Request\r\n").unwrap();
    assert!(asking.wait().reports(3, Some("control-channel-blocked")).to_string().contains("does not speak"));
    drop(listener);
    let report = run(&mut client(&host, "check")).reports(3, Some("control-channel-blocked"));
    assert!(report.to_string().contains("refused"));
}

#[test]
fn strays_and_killed_clients_leave_nothing_behind() {
    let _machine = together();
    let (server, host) = server("");
    let at_rest = server.threads_and_fds();
    let address = host.replace(['[', ']'], "");
    let idle: Vec<_> = (0..200).map(|_| TcpStream::connect(&address).unwrap()).collect();
    TcpStream::connect(&address).unwrap().write_all(b"hello, is this a web server?\n").unwrap();
    run(&mut client(&host, "ping -c 3")).passes();

    let (killed, frozen) = (busy_client(&host, "send"), busy_client(&host, "read"));
    killed.signal(Signal::SIGKILL);
    frozen.signal(Signal::SIGSTOP);
    eventually("the server to let go of everything", || (server.threads_and_fds() == at_rest).then_some(()));
    run(&mut client(&host, "ping -c 3")).passes();
    drop(idle);
    assert_eq!(server.stop().status, Some(0));
}

#[test]
fn a_server_that_dies_or_freezes_is_a_lost_peer() {
    let _machine = together();
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let (server, host) = server("");
        let running = busy_client(&host, "write");
        server.signal(signal);
        assert_eq!(running.wait().reports(3, Some("peer-lost"))["findings"][0]["side"], "remote");
    }
}

#[test]
fn clients_are_served_side_by_side_and_told_so() {
    let _machine = together();
    let (_server, host) = server("--max-clients 2");
    let first = busy_client(&host, "write");
    assert!(has_finding(&run(&mut client(&host, "bw -n 50")).passes(), "port-shared"));
    let _second = busy_client(&host, "write");
    let report = run(&mut client(&host, "ping")).reports(3, Some("server-limit"));
    assert!(report.to_string().contains("--max-clients"));
    assert!(has_finding(&first.stop().json(), "port-shared"));
}

#[test]
fn each_cap_is_named_when_it_is_hit() {
    let _machine = together();
    let (_server, host) = server("--max-memory 1M --max-qps 2 --max-time 2");
    for (words, cap) in [
        ("-s 2M", "--max-memory"),
        ("-q 3", "--max-qps"),
        ("-D 5", "--max-time"),
        ("-e -n 99999999999", "--max-time"),
    ] {
        let report = run(&mut client(&host, &format!("bw {words}"))).reports(3, Some("server-limit"));
        assert!(report.to_string().contains(cap), "{report}");
    }
}

#[test]
fn clients_beyond_the_servers_descriptors_are_told_so() {
    let _machine = together();
    let (_server, host) = serve(with_descriptor_limit(128, "serve -d soft"), "127.0.0.1");
    // The rate limit keeps every client's run going, and leaves the processors free.
    let words = format!("bw {host} -d soft -e -s 64 -t 1 --rate-limit 0.00001 -D 4 --json");
    let clients: Vec<_> = (0..24).map(|_| start(&mut rdmakit(&words))).collect();
    let (served, refused): (Vec<_>, Vec<_>) =
        clients.into_iter().map(Running::wait).partition(|client| client.status == Some(0));
    assert!(served.len() >= 8 && !refused.is_empty(), "{} served: {refused:#?}", served.len());
    for client in refused {
        let report = client.reports(3, Some("server-limit"));
        assert!(report["findings"][0]["summary"].as_str().unwrap().contains("ulimit -n"), "{report:#}");
    }
}
