//! Tests on the strict test adapter: choosing a device by address, and keeping the rules of real adapters.
//!
//! The adapter replaces libibverbs for a whole process, so each test runs itself again for each host.

use crate::assert_fails;
use crate::fixture::*;
use rdmakit_channel::*;
use rdmakit_test_adapter::{Adapter, Process, Profile, broken_rules, free_port};

const ROLE: &str = "RDMAKIT_CHANNEL_TEST_ROLE";

fn on_two_hosts(
    test: &str,
    [client, server]: [Adapter; 2],
    device: DeviceChoice,
    each_end: fn(Result<Channel>),
) {
    let config = adjusted(|config| config.device = device);
    if let Ok(role) = std::env::var(ROLE) {
        return each_end(match role.split_once(' ').unwrap() {
            ("listen", address) => listen(address, &config).accept().map(|(channel, _)| channel),
            (_, address) => Channel::connect(address, &config),
        });
    }
    let (server, port) = (server.host(2), free_port().unwrap());
    let start = |host: &Adapter, role: &str| {
        let mut command = host.command(std::env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", &format!("adapters::{test}")]);
        Process::start(command.env(ROLE, format!("{role} {}:{port}", server.address()))).unwrap()
    };
    let mut listening = start(&server, "listen");
    listening.await_listener(port).unwrap();
    for ended in [start(&client, "connect"), listening].map(|process| process.wait().unwrap()) {
        assert!(ended.stdout.contains("1 passed") && broken_rules(&ended.stderr).is_empty(), "{ended:#?}");
    }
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
    let unknown = |channel| assert_fails!(channel, Error::UnknownDevice { .. });
    let device = DeviceChoice::Named("mxl5_0".into());
    on_two_hosts("a_mistyped_device_is_named", alike(&Profile::MINIMAL), device, unknown);
}
