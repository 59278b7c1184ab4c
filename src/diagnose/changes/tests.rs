//! Tests of the rules of `diff` on made-up runs.

use super::*;
use serde_json::json;

fn run(document: Value) -> Run {
    let Value::Object(mut fields) = document else { unreachable!() };
    fields.entry("verdict").or_insert("pass".into());
    fields.insert("schema".into(), 1.into());
    Run::from_fields(fields, None).unwrap()
}

fn changes(old: Value, new: Value) -> Vec<(String, Effect)> {
    of_runs(&run(old), &run(new)).into_iter().map(|change| (change.what, change.effect)).collect()
}

fn rail(device: &str, gbps: f64, p50_us: f64) -> Value {
    let results =
        json!([{"op": "ping", "size": 32, "p50_us": p50_us}, {"op": "write", "size": 65536, "gbps": gbps}]);
    json!({"name": device, "path": {"mtu": 4096, "local": {"device": device, "port": 1}}, "results": results})
}

#[test]
fn a_figure_changes_only_beyond_its_noise() {
    let between = |old, new| changes(rail("mlx5_0", 390.0, old), rail("mlx5_0", new, 3.4));
    assert_eq!(between(3.0, 381.0), []);
    assert_eq!(between(3.0, 350.0), [("write 64 KiB, Gb/s".into(), Effect::Worse)]);
    let mixed = [("write 64 KiB, Gb/s".into(), Effect::Worse), ("ping 32 B, p50 us".into(), Effect::Better)];
    assert_eq!(between(9.0, 100.0), mixed);
}

#[test]
fn a_rail_that_has_gone_is_worse_and_a_new_one_is_not() {
    let rails = |names: &[&str]| {
        let rails: Vec<_> = names.iter().map(|name| rail(name, 390.0, 3.0)).collect();
        json!({"rails": rails})
    };
    let (two, three) = (rails(&["mlx5_0", "mlx5_1"]), rails(&["mlx5_0", "mlx5_1", "mlx5_2"]));
    assert_eq!(changes(three.clone(), two.clone())[0], ("rail mlx5_2".into(), Effect::Worse));
    assert!(changes(two.clone(), three).iter().all(|(_, effect)| *effect == Effect::Different));
    // A run that has no `rails` is compared with the rail of its device.
    assert_eq!(changes(rail("mlx5_1", 100.0, 3.0), two).last().unwrap().0, "mlx5_1 write 64 KiB, Gb/s");
}

#[test]
fn a_finding_is_new_by_its_device_only_if_both_files_name_one() {
    let with = |devices: &[Option<&str>]| {
        let finding = |device: &Option<&str>| {
            let subject = device.map(|device| json!({"device": device}));
            json!({"id": "port-down", "severity": "error", "side": "local", "subject": subject})
        };
        json!({"findings": devices.iter().map(finding).collect::<Vec<_>>()})
    };
    assert_eq!(changes(with(&[None]), with(&[Some("mlx5_0")])), []);
    assert_eq!(changes(with(&[]), with(&[None])), [("finding port-down".into(), Effect::Worse)]);
    let moved = [
        ("finding port-down on mlx5_1".into(), Effect::Worse),
        ("finding port-down on mlx5_0".into(), Effect::Better),
    ];
    assert_eq!(changes(with(&[Some("mlx5_0")]), with(&[Some("mlx5_1")])), moved);
}
