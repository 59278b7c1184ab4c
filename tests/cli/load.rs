//! Tests that `serve` leaks no threads, descriptors or memory under many clients, good and bad.

use crate::harness::*;
use nix::sys::signal::Signal;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

/// How far resident memory may grow. The allocator keeps some of what was freed, for each of its arenas.
const SLACK_KIB: u64 = 4 << 10;

struct Server {
    running: Running,
    host: String,
    at_rest: [usize; 2],
}

impl Server {
    fn start(command: Command) -> Self {
        let (running, host) = serve(command, "127.0.0.1");
        Self { at_rest: running.threads_and_fds(), running, host: host.replace(['[', ']'], "") }
    }

    fn resident_kib(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.running.child.id())).unwrap();
        status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Asserts that the server still serves a client, and returns to its idle threads and descriptors.
    fn recovers(&self, after: &str) {
        run(&mut client(&self.host, "ping -c 3")).passes();
        eventually("the server to let go", || (self.running.threads_and_fds() == self.at_rest).then_some(()));
        println!("after {after}: {:?} threads and descriptors, {} KiB", self.at_rest, self.resident_kib());
    }

    fn at_once(&self, clients: usize) {
        // The rate limit keeps every client's run going, and leaves the processors free.
        let words = "bw -e -s 64 -t 1 --rate-limit 0.00001 -D 1000";
        let mut running: Vec<_> = (0..clients).map(|_| start(&mut client(&self.host, words))).collect();
        running.iter_mut().for_each(|client| drop(client.await_line(" s of 1000")));
        println!("with {clients} clients: {:?} threads and descriptors", self.running.threads_and_fds());
        run(&mut client(&self.host, "ping -c 3")).passes();
        running.iter().for_each(|client| client.signal(Signal::SIGINT));
        for ended in running.into_iter().map(Running::wait) {
            assert!(results(&ended.json())[0]["messages"].as_u64() > Some(0), "{ended:?}");
        }
    }

    fn in_a_row(&self, runs: usize) {
        for op in OPS.iter().cycle().take(runs) {
            run(&mut client(&self.host, &format!("bw --op {op} -e -n 4"))).passes();
        }
    }

    /// Relays `halves` half-writes of a client to the server, then kills the client. Returns whether that was
    /// before the client had finished.
    fn kill_client_after(&self, words: &str, halves: usize) -> bool {
        let relay = TcpListener::bind("127.0.0.1:0").unwrap();
        relay.set_nonblocking(true).unwrap();
        let killed = start(&mut client(&relay.local_addr().unwrap().to_string(), words));
        let (near, far) = (eventually("the client", || relay.accept().ok()).0, self.connect());
        near.set_read_timeout(far.read_timeout().unwrap()).unwrap();
        [&near, &far].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &far, &mut &near));
            let mut chunk = [0; 4096];
            let cut_short = (0..halves).step_by(2).all(|passed| {
                let len = (&near).read(&mut chunk).unwrap_or(0);
                let part = if passed + 1 == halves { len / 2 } else { len };
                (&far).write_all(&chunk[..part]).is_ok() && len > 0
            });
            drop(killed);
            let _ = far.shutdown(Shutdown::Both);
            cut_short
        })
    }

    fn kill_at_every_stage(&self) -> usize {
        let stages = |words| (0..200).take_while(|&halves| self.kill_client_after(words, halves)).count();
        let counts = ["bw --op send -b -e -n 20", "bw --op channel -e -n 20"].map(stages);
        assert!(counts.iter().all(|&count| count >= 16), "{counts:?}");
        counts.iter().sum()
    }

    fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.host).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        stream
    }

    fn send_garbage(&self, connections: usize) {
        let starts: [&[u8]; 4] =
            [b"GET / HTTP/1.1\r\n\r\n", b"rdmakit\0\x01\x01\xff\xff", b"rdmakit\0\x01\x01\0\x30", b"rdma"];
        for (index, start) in starts.iter().cycle().take(connections).enumerate() {
            let mut stream = self.connect();
            // The server may hang up before it has read it all.
            let _ = stream.write_all(&[start, &[index as u8; 48][..index % 3 * 24]].concat());
            let _ = stream.shutdown(Shutdown::Write);
            let _ = stream.read_to_end(&mut Vec::new());
        }
    }

    fn bad_clients(&self, count: usize) {
        let idle: Vec<_> = (0..count.min(500)).map(|_| self.connect()).collect();
        self.send_garbage(count);
        for _ in 0..count / 20 {
            let mut wrong = client(&self.host, "ping");
            run(wrong.env("RDMAKIT_KEY", KEY.replace('0', "1"))).reports(3, Some("wrong-key"));
        }
        run(&mut client(&self.host, "ping -c 3")).passes();
        drop(idle);
    }
}

/// Loads a server in rounds. Its memory after the first round is the size that later ones must return to.
fn leaks_nothing(rounds: usize, runs: usize, bad_clients: usize) {
    let _machine = alone();
    let mut command = rdmakit("serve -d soft");
    // By default the number of arenas depends on the number of processors.
    command.env("MALLOC_ARENA_MAX", "16");
    let (server, mut first) = (Server::start(command), None);
    for _ in 0..rounds {
        server.at_once(64);
        server.recovers("64 clients at once");
        server.in_a_row(runs);
        server.recovers(&format!("{runs} runs in a row"));
        server.recovers(&format!("{} killed clients", server.kill_at_every_stage()));
        server.bad_clients(bad_clients);
        server.recovers(&format!("{bad_clients} bad clients"));
        let most = *first.get_or_insert(server.resident_kib()) + SLACK_KIB;
        eventually("the server's memory to return", || (server.resident_kib() <= most).then_some(()));
    }
    assert_eq!(server.running.stop().status, Some(0));
}

#[test]
fn a_server_leaks_nothing() {
    leaks_nothing(2, 28, 200);
}

#[test]
#[ignore = "takes minutes; run it with --ignored --nocapture"]
fn a_server_leaks_nothing_at_full_size() {
    leaks_nothing(3, 1000, 2000);
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_client() {
    let _machine = together();
    let (_unread, log) = std::io::pipe().unwrap();
    // The harness takes standard error for itself, so the pipe comes in as standard input.
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec "$0" serve -d soft "$@" 2>&0"#, PROGRAM]).env("RDMAKIT_KEY", KEY).stdin(log);
    let server = Server::start(command);
    server.send_garbage(2500);
    server.recovers("a full log");
    assert_eq!(server.running.stop().status, Some(0));
}
