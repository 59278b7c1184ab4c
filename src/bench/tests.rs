//! Tests of the runners, with both ends in this process on the soft device.

use super::*;
use crate::model::*;
use crate::name::Name;
use rdmakit_verbs::{GidType, Mtu, QpNumber};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

struct KeepGoing;

impl RunControl for KeepGoing {
    fn check(&mut self, _: u64, _: Duration) -> Flow {
        Flow::Continue
    }
}

const PARAMS: ConnectionParams = ConnectionParams {
    mtu: Mtu::B1024,
    traffic_class: 0,
    service_level: 0,
    global: true,
    ack_timeout: 18,
    flow_label: None,
};

fn plan(settings: Settings) -> Plan {
    settings.plan(crate::path::fixtures::roce("a", 1, &[]).limits, true).unwrap()
}

fn reads(mode: Mode) -> Settings {
    Settings { qps: 4, ..Settings::new(mode, Op::Read, 64, Limit::count(25)) }
}

/// A server's runner if there is a `client`.
fn runner(plan: &Plan, client: Option<&Address>) -> Result<Box<dyn Runner>, Fault> {
    let at = PortSelection {
        device: Name::new("soft"),
        port: 1,
        gid: IpAddr::from(Ipv4Addr::LOCALHOST).into(),
        gid_type: GidType::RoceV2,
        gid_index: 0,
        pkey_index: 0,
        peer_is_soft: true,
    };
    new_runner(Adapters::default().attach(&at)?, plan, &PARAMS, client)
}

#[test]
fn every_loop_reports_each_queue_pairs_number_label_and_count() {
    let paced = Features { rate: Some(1e6), ..Features::default() };
    for settings in [
        reads(Mode::Bandwidth),
        reads(Mode::Latency),
        Settings { verify: true, ..reads(Mode::Bandwidth) },
        Settings { features: paced, ..reads(Mode::Bandwidth) },
        Settings { threads: 2, ..reads(Mode::Bandwidth) },
    ] {
        let plan = plan(settings);
        let mut client = runner(&plan, None).unwrap();
        let address = client.address();
        let mut server = runner(&plan, Some(&address)).unwrap();
        server.connect(&address, &PARAMS).unwrap();
        client.connect(&server.address(), &ConnectionParams { flow_label: Some(77), ..PARAMS }).unwrap();
        let stats = client.initiate(&mut KeepGoing).unwrap().unwrap();

        let numbers = [&address].into_iter().chain(&address.threads).flat_map(|thread| &thread.qps);
        let expected: Vec<_> =
            numbers.map(|&(number, _)| QpStats { number, flow_label: Some(77), completed: 25 }).collect();
        let reversed = Plan { direction: Direction::Reverse, ..plan.clone() };
        assert_eq!(Measurement::new(reversed, stats.clone(), None).qps.remote, expected);
        assert_eq!((Measurement::new(plan, stats, None).qps.local, 4), (expected.clone(), expected.len()));
    }
}

#[test]
fn the_most_queue_pairs_fit_a_control_message_of_4_mib() {
    let longest =
        QpStats { number: QpNumber::new(u32::MAX), flow_label: Some(u32::MAX), completed: u64::MAX };
    let stats = InitiatorStats { qps: vec![longest; MAX_QPS as usize], ..InitiatorStats::default() };
    assert!(serde_json::to_vec(&stats).unwrap().len() < 2 << 20);
}

#[test]
fn each_end_takes_its_own_kind_of_memory() {
    let with = |server| Features { memory: MemoryKinds::new(Memory::Pinned, server), ..Features::default() };
    let sent = serde_json::to_string(&with(Memory::OnDemand)).unwrap();
    assert!(sent.contains(r#""memory":"pinned","server_memory":"on-demand""#), "{sent}");
    let plan = plan(Settings { features: serde_json::from_str(&sent).unwrap(), ..reads(Mode::Bandwidth) });
    assert!(plan.features.memory_differs() && !with(Memory::Pinned).memory_differs());
    // Soft has no on-demand paging, so only the server fails.
    let refusal = runner(&plan, Some(&runner(&plan, None).unwrap().address())).err().unwrap();
    assert!(refusal.to_string().contains("on-demand paging"), "{refusal}");
    assert!(Plan { features: with(Memory::Device), ..plan }.check().is_err());
}
