//! Tests on the strict test adapter: choosing a device by address, and keeping the rules of real adapters.
//!
//! The adapter replaces libibverbs for a whole process, so each test runs itself again for each host.

use crate::assert_fails;
use crate::fixture::*;
use rdmakit_channel::*;
use rdmakit_test_adapter::{Adapter, Process, Profile, broken_rules, free_port};

const ROLE: &str = "RDMAKIT_CHANNEL_TEST_ROLE";

fn on_two_hosts(test: &str, hosts: [Adapter; 2], device: DeviceChoice, each_end: fn(Result<Channel>)) {
    on_two_hosts_with(test, hosts, choosing(device), each_end);
}

fn on_two_hosts_with(
    test: &str,
    [client, server]: [Adapter; 2],
    config: Config,
    each_end: fn(Result<Channel>),
) {
    if let Ok(role) = std::env::var(ROLE) {
        return each_end(match role.split_once(' ').unwrap() {
            ("listen", address) => listen(address, &config).accept().map(|(channel, _)| channel),
            (_, address) => Channel::connect(address, &config),
        });
    }
    let (server, port) = (server.host(2), free_port().unwrap());
    let start = |host, role: &str| start_again(test, host, &format!("{role} {}:{port}", server.address()));
    let mut listening = start(&server, "listen");
    listening.await_listener(port).unwrap();
    [start(&client, "connect"), listening].into_iter().for_each(assert_passes);
}

fn start_again(test: &str, host: &Adapter, role: &str) -> Process {
    let mut command = host.command(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", &format!("adapters::{test}")]);
    Process::start(command.env(ROLE, role)).unwrap()
}

fn assert_passes(process: Process) {
    let ended = process.wait().unwrap();
    assert!(ended.stdout.contains("1 passed") && broken_rules(&ended.stderr).is_empty(), "{ended:#?}");
}

fn on_one_host(test: &str, host: Adapter, body: fn()) {
    if std::env::var_os(ROLE).is_some() { body() } else { assert_passes(start_again(test, &host, "alone")) }
}

fn is_server() -> bool {
    std::env::var(ROLE).unwrap().starts_with("listen")
}

fn choosing(device: DeviceChoice) -> Config {
    adjusted(|config| config.device = device)
}

fn alike(profile: &Profile) -> [Adapter; 2] {
    let adapter = Adapter::new(profile);
    [adapter.clone(), adapter]
}

fn carries_both_ways(channel: Result<Channel>) {
    let mut channel = channel.unwrap();
    let messages = || {
        [0, 1, 200, BUFFER, 20 * BUFFER].into_iter().cycle().zip(0..100).map(|(len, seed)| bytes(len, seed))
    };
    let (sender, receiver) = channel.halves();
    std::thread::scope(|scope| {
        scope.spawn(|| messages().for_each(|message| sender.send(&message).unwrap()));
        messages().for_each(|message| assert!(receiver.recv().unwrap() == Some(&message)));
    });
    channel.close().unwrap();
}

#[test]
fn roce_v2_is_found_in_a_table_with_holes() {
    // The server has no RoCE v1, so a client that preferred it would be refused.
    let [client, server] = alike(&Profile::CONNECTX_ROCE);
    let hosts = [client, server.only_roce(2)];
    on_two_hosts("roce_v2_is_found_in_a_table_with_holes", hosts, DeviceChoice::Auto, carries_both_ways);
}

#[test]
fn a_device_with_exact_depths_is_enough() {
    let hosts = alike(&Profile::MINIMAL);
    on_two_hosts("a_device_with_exact_depths_is_enough", hosts, DeviceChoice::Auto, carries_both_ways);
}

#[test]
fn infiniband_finds_the_shared_partition() {
    let [client, server] = alike(&Profile::CONNECTX_IB);
    let hosts = [client.pkeys(&[0x7fff, 0x8001, 0x8002]), server.pkeys(&[0x7fff, 0x0002, 0x8003])];
    let device = DeviceChoice::Named("mlx5_1".into());
    on_two_hosts("infiniband_finds_the_shared_partition", hosts, device, carries_both_ways);
}

#[test]
fn a_device_without_reliable_sends_is_refused() {
    let refused = |channel| assert_fails!(channel, Error::Unsupported(_));
    on_two_hosts(
        "a_device_without_reliable_sends_is_refused",
        alike(&Profile::EFA),
        DeviceChoice::Auto,
        refused,
    );
}

#[test]
fn a_mistyped_device_is_named() {
    on_one_host("a_mistyped_device_is_named", Adapter::new(&Profile::MINIMAL), || {
        let mistyped = choosing(DeviceChoice::Named("mxl5_0".into()));
        assert_fails!(Listener::bind("127.0.0.1:0", &mistyped), Error::UnknownDevice { .. });
        let listener = listen("127.0.0.1:0", &config());
        std::thread::scope(|scope| {
            scope.spawn(|| assert_fails!(listener.accept(), Error::Refused { .. }));
            let address = listener.local_addr().unwrap();
            assert_fails!(Channel::connect(address, &mistyped), Error::UnknownDevice { .. });
        });
    });
}

#[test]
fn without_a_device_only_soft_can_listen() {
    let host = Adapter::new(&Profile::MINIMAL).set("devices", "none");
    on_one_host("without_a_device_only_soft_can_listen", host, || {
        for device in [DeviceChoice::Auto, DeviceChoice::Named("mlx5_0".into())] {
            let error = Listener::bind("127.0.0.1:0", &choosing(device)).unwrap_err();
            assert!(
                matches!(error, Error::NoAdapter { .. }) && error.to_string().contains("Soft"),
                "{error}"
            );
        }
        let (mut client, mut server) = pair();
        client.send(b"hello").unwrap();
        assert_eq!(server.recv().unwrap(), Some(&b"hello"[..]));
    });
}

#[test]
fn a_server_whose_port_is_down_listens_and_tells_its_client_why() {
    let [client, server] = alike(&Profile::MINIMAL);
    let test = "a_server_whose_port_is_down_listens_and_tells_its_client_why";
    on_two_hosts(test, [client, server.port_down()], DeviceChoice::Auto, |channel| match channel {
        Err(Error::NoDevice { .. }) if is_server() => {}
        Err(Error::Refused { reason, .. }) if reason.starts_with("no usable RDMA port") && !is_server() => {}
        other => panic!("{other:?}"),
    });
}

#[test]
fn mana_carries_a_channel_that_sleeps() {
    let hosts = alike(&Profile::MANA);
    on_two_hosts("mana_carries_a_channel_that_sleeps", hosts, DeviceChoice::Auto, carries_both_ways);
}

/// Two hosts, of which the client's port fails with `event` soon after its first packet.
fn failing_client(event: &str) -> [Adapter; 2] {
    let [client, server] = alike(&Profile::CONNECTX_ROCE);
    [client.set("down-after-ms", 200).set("down-event", event), server]
}

/// The client sends one message and then waits, with nothing outstanding that could fail. Returns its error,
/// or `None` on the server, which only loses its peer.
fn idle_until_failure(channel: Result<Channel>) -> Option<Error> {
    let mut channel = channel.unwrap();
    if is_server() {
        let error = std::iter::repeat_with(|| channel.recv().err()).take(2).flatten().next();
        assert!(matches!(error, Some(Error::PeerLost)), "{error:?}");
        return None;
    }
    channel.send(b"hello").unwrap();
    let error = channel.recv().unwrap_err();
    assert_eq!(channel.send(b"again").unwrap_err().to_string(), error.to_string());
    Some(error)
}

fn reports_its_port(channel: Result<Channel>) {
    match idle_until_failure(channel) {
        Some(Error::PortDown { device, port, .. }) => assert_eq!((device.as_str(), port), ("mlx5_bond_0", 1)),
        other => assert!(other.is_none(), "{other:?}"),
    }
}

#[test]
fn a_port_going_down_wakes_a_sleeping_call() {
    let hosts = failing_client("port");
    on_two_hosts("a_port_going_down_wakes_a_sleeping_call", hosts, DeviceChoice::Auto, reports_its_port);
}

#[test]
fn a_port_going_down_ends_a_spinning_call() {
    let config = adjusted(|config| (config.device, config.mode) = (DeviceChoice::Auto, Mode::BusyPoll));
    let hosts = failing_client("port");
    on_two_hosts_with("a_port_going_down_ends_a_spinning_call", hosts, config, reports_its_port);
}

#[test]
fn a_port_going_down_is_named_in_the_middle_of_a_transfer() {
    let test = "a_port_going_down_is_named_in_the_middle_of_a_transfer";
    on_two_hosts(test, failing_client("port"), DeviceChoice::Auto, |channel| {
        let mut channel = channel.unwrap();
        if is_server() {
            while channel.recv().is_ok_and(|message| message.is_some()) {}
        } else {
            let error = std::iter::repeat_with(|| channel.send(&[0; BUFFER])).find_map(Result::err);
            assert!(matches!(error, Some(Error::PortDown { .. })), "{error:?}");
        }
    });
}

#[test]
fn a_fatal_device_event_ends_the_channel() {
    let hosts = failing_client("fatal");
    on_two_hosts("a_fatal_device_event_ends_the_channel", hosts, DeviceChoice::Auto, |channel| {
        let error = idle_until_failure(channel);
        assert!(matches!(error, None | Some(Error::DeviceFatal { .. })), "{error:?}");
    });
}
