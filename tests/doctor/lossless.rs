//! Tests of the lossless class that `doctor` derives from an interface's PFC mask and DSCP map.

use crate::tree::*;
use serde_json::json;
use std::process::Command;

#[test]
fn doctor_shows_the_class_that_the_dscp_map_makes_lossless() {
    let tree = Tree::roce();
    for (map, class, shown) in [
        (json!([[26, 3], [48, 6]]), json!(106), "PFC on priority 3; likely lossless class 106 (DSCP 26)"),
        (json!([[26, 4]]), json!(null), "PFC on priority 3; no DSCP is known to be lossless"),
    ] {
        let ran = tree.with(|host| {
            host["interfaces"][0]["pfc"] = json!(8);
            host["interfaces"][0]["dscp_map"] = map;
        });
        assert_eq!(ran.finds(&[]).port()["lossless_tclass"], class);
        let mut replay = Command::new(env!("CARGO_BIN_EXE_rdmakit"));
        let text =
            replay.args(["doctor", "--replay"]).arg(tree.path("snapshot.json")).output().unwrap().stdout;
        assert!(String::from_utf8_lossy(&text).contains(shown), "{}", String::from_utf8_lossy(&text));
    }
}

#[test]
fn the_pfc_fix_says_that_it_interrupts_traffic() {
    Tree::roce()
        .with(|host| host["interfaces"][0]["pfc"] = json!(0))
        .finds(&["note flow-control-off"])
        .saying("interrupts all traffic on the port");
}
