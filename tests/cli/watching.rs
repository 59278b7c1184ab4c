//! Tests of `watch` with peers to probe. Those of its sampling are in `tests/doctor/`.

use crate::harness::*;
use crate::rails::host;
use serde_json::{Value, json};

fn lines(ended: &Ended) -> Vec<Value> {
    ended.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn every_rail_is_probed_and_each_fault_is_reported_once() {
    let _machine = together();
    let here = host(3);
    let there = here.clone().host(2).set("dead-rail", 0).set("down-rail", 2);
    let (_server, peer) = serve(on(&there, "serve"), "127.99.0.2");
    let ended = run(&mut on(&here, &format!("watch {peer} --json --interval 10ms -c 3")));
    let lines = lines(&ended);
    let found = lines.iter().flat_map(|line| line["findings"].as_array().unwrap());
    let found: Vec<_> = found.map(|finding| json!([finding["id"], finding["subject"]["rail"]])).collect();
    assert_eq!(
        found,
        [json!(["data-path-filtered", "mlx5_0"]), json!(["port-down", "mlx5_2"])],
        "{ended:#?}"
    );
    let working = json!({ "name": "mlx5_1", "verdict": "pass" });
    assert_eq!((ended.status, &lines[2]["peers"][0]["rails"][1]), (Some(1), &working));
}

#[test]
fn it_goes_on_through_a_peers_outage() {
    let _machine = together();
    let (server, peer) = serve(rdmakit("serve"), "127.0.0.1");
    let mut watch = start(&mut rdmakit(&format!("watch {peer} -d soft --interval 100ms")));
    watch.await_line("answers on 1 of 1 rails");
    server.stop();
    watch.await_line("error control-channel-blocked");
    let _server = start(&mut rdmakit(&format!("serve --bind {peer}")));
    watch.await_line("ended control-channel-blocked");
    let ended = watch.stop();
    assert_eq!(
        (ended.status, ended.stdout.matches("error control-channel").count()),
        (Some(0), 1),
        "{ended:#?}"
    );
}

#[test]
fn a_peer_that_was_never_probed_is_no_pass() {
    let _machine = together();
    let (_server, peer) = serve(rdmakit("serve"), "127.0.0.1");
    let ended = run(&mut rdmakit(&format!("watch {peer} -d soft --open --json --interval 1ms -c 1")));
    assert_eq!((ended.status, &lines(&ended)[0]["findings"][0]["id"]), (Some(3), &json!("wrong-key")));
}
