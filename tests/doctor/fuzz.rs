//! Property test: `doctor` reports on a sysfs tree with any attributes damaged, and the report replays.

use crate::devices::bonded;
use crate::files::files_under;
use crate::tree::*;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use std::fs;

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "", "0", "1", "-1", "255", "256", "65535", "4294967295", "18446744073709551615", "0xffffffffffffffff",
    "FFFFFFFF", "1e308", "nan", "inf", "0-65535", "InfiniBand", "Ethernet", "..", "/", "(", "é",
    "\u{1b}]0;$(x)",
];

/// A tree that also has the attributes that only some hosts have.
fn rich() -> Tree {
    let tree = bonded();
    let port = tree.add_device(1, "InfiniBand");
    tree.set(
        &port,
        &[("lid", "0x1a"), ("sm_lid", "0x1"), ("gids/0", "fe80::2"), ("counters/symbol_error", "9")],
    );
    tree.add_function(&format!("{BRIDGE}/0000:81:00.0"), "0x030200", "0x10de");
    tree.modules(&["ib_core (OE)", "mlx5_core", "ib_uverbs", "nvidia"]);
    tree.set(CARD, &[("aer_dev_fatal", "TOTAL_ERR_FATAL 0"), ("uevent", "DRIVER=mlx5_core")]);
    // A list of capabilities, and of extended ones.
    let mut config = [0; 512];
    (config[0x34], config[0x41], config[0x60], config[0x103], config[0x140]) = (0x40, 0x60, 0x10, 0x14, 0x0d);
    tree.write(&format!("{CARD}/config"), config).write(&format!("{BRIDGE}/config"), config);
    let status = "CapEff:\t0\nCpus_allowed_list:\t8-15";
    tree.set(
        "proc/self",
        &[("status", status), ("limits", "Max locked memory 65536 65536 bytes"), ("cgroup", "0::/a")],
    );
    tree.set(
        "sys/fs/cgroup/a",
        &[("rdma.max", "mlx5_1 hca_handle=2"), ("rdma.current", "mlx5_1 hca_handle=1")],
    );
    let zeros = "0".repeat(32);
    tree.set(
        "proc/net",
        &[("ipv6_route", &format!("fe80{} 40 {zeros} 00 {zeros} 00000100 1 0 00000001 bond0", &zeros[4..]))],
    );
    tree
}

/// Replaces one word of a text file with `word`, or a pointer in a configuration space with `byte`.
fn spoilt(good: &[u8], at: Index, word: &str, byte: u8) -> Vec<u8> {
    if good.contains(&0) {
        let mut bytes = good.to_vec();
        bytes[*at.get(&[0x34, 0x40, 0x41, 0x61, 0x68, 0x100, 0x102, 0x103, 0x146])] = byte;
        return bytes;
    }
    let mut words: Vec<_> = good.split_inclusive(|byte| b" \t\n:=".contains(byte)).map(Vec::from).collect();
    if !words.is_empty() {
        let old = at.get_mut(&mut words);
        *old = [word.as_bytes(), &old[old.len() - 1..]].concat();
    }
    words.concat()
}

#[test]
fn any_values_give_a_report_that_replays() {
    let tree = rich();
    let mut files = files_under(&tree.path(""));
    files.sort();
    let good: Vec<_> = files.iter().map(|file| fs::read(file).unwrap()).collect();
    let change = (0..files.len(), any::<Index>(), select(WORDS), any::<u8>());
    proptest!(ProptestConfig::with_cases(24), |(changes in prop::collection::vec(change, 1..30))| {
        files.iter().zip(&good).for_each(|(file, good)| fs::write(file, good).unwrap());
        for (file, at, word, byte) in changes {
            fs::write(&files[file], spoilt(&good[file], at, word, byte)).unwrap();
        }
        let ran = tree.run("doctor --record snapshot.json");
        let findings = ran.report["findings"].as_array().unwrap();
        assert!(ran.status <= 1);
        assert!(!findings.iter().any(|finding| finding["fix"].to_string().contains("$(x)")));
        assert_eq!(tree.replay("snapshot.json").report["findings"], ran.report["findings"]);
    });
}
