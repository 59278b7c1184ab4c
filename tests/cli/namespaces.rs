//! Tests that need interfaces of their own. Each runs again inside a new user and network namespace.

use crate::harness::*;
use rdmakit_test_adapter::{Adapter, Profile};
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

const INSIDE: &str = "RDMAKIT_TEST_IN_NAMESPACE";
/// `private0` has a carrier and a route, and `dark0` has no carrier.
const NETWORK: &str = "ip link set lo up
    ip link add private0 type veth peer name private1
    ip link set private0 up; ip link set private1 up
    ip addr add 198.51.100.7/24 dev private0; ip route add 203.0.113.0/24 via 198.51.100.1
    ip link add dark0 type veth peer name dark1
    ip link set dark0 up; ip addr add 192.0.2.7/24 dev dark0";

/// True inside the namespace. Outside, this runs the calling test there and returns false.
fn inside_namespace() -> bool {
    if std::env::var_os(INSIDE).is_some() {
        return true;
    }
    let _machine = together();
    let unshare = |then: &str| {
        let mut command = Command::new("unshare");
        command.args(["-rn", "sh", "-ec", &format!("{NETWORK}\n{then}")]);
        command
    };
    if !unshare("").output().is_ok_and(|output| output.status.success()) {
        skip("`unshare -rn` and `ip link add ... type veth` do not work here");
        return false;
    }
    let (tests, thread) = (std::env::current_exe().unwrap(), std::thread::current());
    let ended =
        run(unshare(r#"exec "$0" --exact "$1""#).arg(tests).arg(thread.name().unwrap()).env(INSIDE, "1"));
    assert!(ended.stdout.contains(" 1 passed"), "{}\n{}", ended.stdout, ended.stderr);
    false
}

#[test]
fn an_interface_without_carrier_is_named_and_said_to_have_been_down() {
    if !inside_namespace() {
        return;
    }
    let (_server, host) = serve(rdmakit("serve -d soft"), "192.0.2.7");
    // GID 0 is loopback's, so with it only the server's end is down.
    for (words, side) in [("check", "local"), ("ping", "local"), ("ping -x 0 --remote-gid-index 2", "remote")]
    {
        let report =
            run(&mut rdmakit(&format!("{words} {host} -d soft --json"))).reports(1, Some("port-down"));
        let finding = &report["findings"][0];
        let (summary, fix) = (finding["summary"].as_str().unwrap(), finding["fix"].as_str().unwrap());
        assert!(summary.starts_with("dark0 ") && summary.contains("was down before"), "{summary}");
        assert!(fix.contains("`ip link set dark0 up`"), "{fix}");
        assert_eq!([&finding["side"], &finding["subject"]["interface"]], [side, "dark0"]);
    }
}

/// The replies of the server at `host` to `requests`. The program's own client would not show them whole.
pub fn replies(host: &str, key: Option<[u8; 32]>, requests: &[Value]) -> Vec<Value> {
    fn send(mut stream: &TcpStream, frame: &[u8]) {
        stream.write_all(&[&(frame.len() as u16).to_be_bytes(), frame].concat()).unwrap();
    }
    fn receive(mut stream: &TcpStream) -> Vec<u8> {
        let mut len = [0; 2];
        stream.read_exact(&mut len).unwrap();
        let mut frame = vec![0; u16::from_be_bytes(len).into()];
        stream.read_exact(&mut frame).unwrap();
        frame
    }
    let mut stream = TcpStream::connect(host.replace(['[', ']'], "")).unwrap();
    stream.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let (mut preamble, mut buffer) = ([0; 10], vec![0; 1 << 16]);
    stream.read_exact(&mut preamble).unwrap();
    stream.write_all(&preamble).unwrap();
    let prologue = [preamble, preamble].concat();
    let builder =
        |pattern| snow::Builder::new(format!("Noise_{pattern}_25519_ChaChaPoly_BLAKE2s").parse().unwrap());
    let builder = key.as_ref().map_or_else(|| builder("NN"), |key| builder("NNpsk0").psk(0, key).unwrap());
    let mut noise = builder.prologue(&prologue).unwrap().build_initiator().unwrap();
    let len = noise.write_message(&[], &mut buffer).unwrap();
    send(&stream, &buffer[..len]);
    noise.read_message(&receive(&stream), &mut buffer).unwrap();
    let mut noise = noise.into_transport_mode().unwrap();
    let ask = |request: &Value| {
        // A record that starts with 1 ends a message. Any other here is a heartbeat.
        let len = noise.write_message(format!("\x01{request}").as_bytes(), &mut buffer).unwrap();
        send(&stream, &buffer[..len]);
        loop {
            let len = noise.read_message(&receive(&stream), &mut buffer).unwrap();
            if let [1, message @ ..] = &buffer[..len] {
                return serde_json::from_slice(message).unwrap();
            }
        }
    };
    requests.iter().map(ask).collect()
}

#[test]
fn an_open_server_shows_only_its_rdma_ports() {
    if !inside_namespace() {
        return;
    }
    let soft_on = |request, ip| {
        let at = json!({
            "device": "soft", "port": 1, "gid": format!("::ffff:{ip}"), "gid_type": "roce-v2", "gid_index": 0,
            "pkey_index": 0, "peer_is_soft": true,
        });
        json!({ "request": request, "at": at })
    };
    let requests = [
        json!({ "request": "hello", "program": "a test" }),
        json!({ "request": "snapshot" }),
        json!({ "request": "survey", "device": "soft", "soft_if_none": false }),
        json!({ "request": "routes", "to": ["203.0.113.9", "198.18.0.1"] }),
        soft_on("counters", "127.0.0.1"),
        json!({ "request": "survey", "device": null, "soft_if_none": false }),
        soft_on("attach", "198.51.100.7"),
        soft_on("attach", "198.51.100.8"),
    ];
    let adapter = Adapter::new(&Profile::CONNECTX_ROCE).host(2);
    let ask = |words, key| {
        let (_server, host) = serve(on(&adapter, words), "127.0.0.2");
        replies(&host, key, &requests)
    };
    let key = std::array::from_fn(|at| u8::from_str_radix(&KEY[4 + 2 * at..][..2], 16).unwrap());
    let (open, keyed) = (ask("serve --open", None), ask("serve", Some(key)));
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    for (reply, secret) in [
        (1, kernel.trim()),
        (1, "203.0.113.0"),
        (2, "private0"),
        (2, "192.0.2.7"),
        (3, "198.51.100.7"),
        (4, "udp_in_datagrams"),
    ] {
        assert!(keyed[reply].to_string().contains(secret), "no {secret} in {}", keyed[reply]);
        assert!(!json!(open[..6]).to_string().contains(secret), "{secret} in {}", json!(open));
    }
    let interfaces = open[1]["snapshot"]["interfaces"].as_array().unwrap();
    assert!(interfaces.iter().all(|interface| interface["name"] == "lo"), "{interfaces:?}");
    assert_eq!(open[5], keyed[5], "the adapter's ports are shown whole");
    // An open server's answers do not tell a route or an address that it has from one that it lacks.
    assert_eq!(open[3]["routes"], json!([["203.0.113.9", "0.0.0.0"], ["198.18.0.1", "0.0.0.0"]]));
    assert_eq!([&open[6]["fault"]["fault"], &open[7]["fault"]["fault"]], ["refused"; 2]);
    assert_eq!(keyed[6]["reply"], "attached");
}

#[test]
fn a_gid_that_an_open_server_withholds_is_not_called_empty() {
    if !inside_namespace() {
        return;
    }
    let ping = |server, options| {
        let (_server, host) = serve(rdmakit(&format!("serve -d soft --open {server}")), "127.0.0.1");
        run(&mut rdmakit(&format!("ping {host} -c 3 -d soft --open --json {options}")))
    };
    ping("", "").passes();
    ping("", "-x 1 --remote-gid-index 1").reports(3, Some("server-limit"));
    assert_eq!(ping("-x 1", "-x 1").passes()["path"]["remote"]["gid"], "::ffff:198.51.100.7");
}

#[test]
fn the_control_connection_leaves_by_the_gid_that_has_a_route() {
    if !inside_namespace() {
        return;
    }
    let far_end = format!(
        "ip link add far0 up type veth peer name rail0 netns {}
        ip addr add 10.2.0.2/8 dev far0; exec \"$0\" \"$@\"",
        std::process::id()
    );
    let mut server = Command::new("unshare");
    server.args(["-n", "sh", "-ec", &far_end, PROGRAM, "serve", "-d", "soft", "-p", "0"]);
    let mut server = start(server.env("RDMAKIT_KEY", KEY));
    let host = format!("10.2.0.2 -p {}", server.port());
    let rail = "ip link set rail0 up; ip addr add 10.1.0.2/24 dev rail0
        ip route add 10.0.0.0/8 dev rail0 table 101; ip rule add from 10.1.0.2 table 101";
    assert!(Command::new("sh").args(["-ec", rail]).status().unwrap().success());
    // First the main table has no route, and then one that leads nowhere.
    for (main_table, options) in [("true", ""), ("ip route add default via 198.51.100.1", "-x 3")] {
        assert!(Command::new("sh").args(["-ec", main_table]).status().unwrap().success());
        let report = run(&mut client(&host, &format!("ping -c 3 {options}"))).passes();
        assert_eq!(report["path"]["local"]["gid"], "::ffff:10.1.0.2");
    }
}
