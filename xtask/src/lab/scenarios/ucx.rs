//! Compares what `devices --as ucx` predicts with what the real UCX chooses, as its debug log tells.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::lab::node::Lab;

scenarios![chooses_as_predicted];

const SETTINGS: [&str; 8] = [
    "",
    "UCX_IB_GID_INDEX=0",
    "UCX_IB_TRAFFIC_CLASS=40",
    "UCX_IB_SL=3",
    "UCX_NET_DEVICES=rxe1:1",
    "UCX_TLS=ud UCX_IB_SL=3 UCX_UD_SL=2",
    "UCX_CONFIG_DIR=/tmp/ucx",
    "UCX_CONFIG_DIR=/tmp/ucx UCX_IB_TRAFFIC_CLASS=8",
];

fn chooses_as_predicted(lab: &Lab) -> Result<()> {
    // The second device's IPv4 address comes after an IPv6 one, so its GID has another index.
    let _second = lab.a.plant(
        "set -e; ip link add m0 link eth0 up type macvlan; rdma link add rxe1 type rxe netdev m0
         ip address add fd00::1/64 dev m0 nodad; ip address add 10.20.0.1/24 dev m0
         mkdir /tmp/ucx; printf '%s\\n' UCX_IB_TRAFFIC_CLASS=64 UCX_IB_SL=1 >/tmp/ucx/ucx.conf",
        "rdma link del rxe1; ip link del m0; rm -r /tmp/ucx",
    )?;
    let version = lab.a.run(r"ucx_info -v | grep -om1 '[0-9]\+\.[0-9]\+' | head -n 1")?.ok()?.stdout;
    let predict = |settings: &str| -> Result<Value> {
        let command = format!("UCX_TLS=rc,ud {settings} rdmakit devices --json --as ucx@{}", version.trim());
        Ok(lab.a.run(command)?.ok()?.json()?["selection"].take())
    };
    for settings in SETTINGS {
        let predicted = predict(settings)?;
        // UCX logs its choice as it starts to connect, and is ended then.
        let mut ucx = lab.a.spawn(format!(
            "UCX_TLS=rc,ud {settings} UCX_LOG_LEVEL=debug exec stdbuf -oL ucx_info -e -u t"
        ))?;
        let (lane, path) = (ucx.take_line("lane[0]:")?, ucx.take_line("ah_attr")?);
        let is_taken =
            |port: &&Value| port["device"].as_str().is_some_and(|name| lane.contains(&format!("/{name}:1")));
        let ours = predicted.as_array().into_iter().flatten().find(is_taken);
        let ours = ours.with_context(|| format!("{settings}: {lane} is not among {predicted}"))?;
        let field =
            |name| path.split(' ').find_map(|word| word.strip_prefix(name)?.trim().parse::<u8>().ok());
        ensure!(
            json!(["sgid_index=", "traffic_class=", "sl="].map(field))
                == json!([ours["gid_index"], ours["traffic_class"], ours["service_level"]]),
            "{settings}: {path} against {ours}"
        );
    }
    // A name without a port selects nothing before UCX 1.21.
    let bare = "UCX_NET_DEVICES=rxe0";
    let starts =
        lab.a.run(format!("UCX_TLS=rc,ud {bare} ucx_info -p -u t 2>&1"))?.stdout.contains("# UCP context");
    ensure!(starts == (predict(bare)? != json!([])), "{bare}: UCX finds a port: {starts}");
    Ok(())
}
