//! Lab scenarios for `top` and `watch`, which run without root beside stock perftest.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::expect::{self, AS_NOBODY, wrapped};
use crate::lab::job::Background;
use crate::lab::node::{Lab, Node};

scenarios![
    top_shows_perftest,
    check_names_the_user_of_a_busy_port,
    a_flap_and_loss_appear_within_two_intervals,
    full_probes_through_an_outage
];

/// Starts perftest's server on `b` and its client on `a`. They run until dropped, or for a minute.
fn perftest(lab: &Lab) -> Result<[Background; 2]> {
    let command = "exec stdbuf -oL ib_write_bw -d rxe0 -x 1 -s 4096 -t 8 -q 2 -D 60 -F";
    let server = lab.b.serve(command, 18515)?;
    let mut client = lab.a.spawn(format!("{command} {}", lab.b.address))?;
    client.wait_for_line("#bytes")?;
    Ok([client, server])
}

fn top_shows_perftest(lab: &Lab) -> Result<()> {
    // The pattern needs a rate above 0 in three intervals, and the process with its two queue pairs.
    let [client, _server] = &perftest(lab)?;
    let (tmux, pid) = ("tmux -u -L top", client.pid());
    let _top = lab.a.plant(
        format!("setsid -w {tmux} new-session -d -x 80 -y 24 '{AS_NOBODY} rdmakit top' >/dev/null 2>&1"),
        format!("{tmux} kill-server"),
    )?;
    let screen = lab.a.run(format!(
        "for _ in $(seq 40); do
             screen=$({tmux} capture-pane -p)
             if grep -Eq '^rxe0/1 +{pid} +2  ib_write_bw' <<<$screen &&
                 LC_ALL=C.UTF-8 grep -Eq '^rxe0/1 +active .*(▄|▅|▆|▇|█){{3}}' <<<$screen; then found=1; \
         break; fi
             sleep 1
         done
         echo \"$screen\"; [[ $found ]]"
    ))?;
    screen.ok()?.says("1 of 1 ports active").map(drop)
}

fn check_names_the_user_of_a_busy_port(lab: &Lab) -> Result<()> {
    let (_server, load) = (expect::serve(&lab.b)?, perftest(lab)?);
    let mut check = lab.a.spawn(format!("{} 2>&1", expect::rdmakit(&format!("check {}", lab.b.address))))?;
    for (host, perftest) in ["a", "b"].into_iter().zip(&load) {
        check.take_line(&format!("rxe0 on {host} already carries"))?;
        check.take_line(&format!("ib_write_bw, pid {}: 2 queue pairs", perftest.pid()))?;
    }
    Ok(())
}

/// The time on the node's clock, in seconds since 1970, at which `command` has ended.
fn ended_at(node: &Node, command: &str) -> Result<f64> {
    Ok(node.run(format!("{command} && echo $EPOCHREALTIME"))?.ok()?.stdout.trim().parse()?)
}

/// Waits for a finding with one of `ids` to start, which must be within two samples of the `planted` time.
fn appears(watch: &mut Background, ids: &[&str], planted: f64) -> Result<()> {
    let mut samples = 0;
    loop {
        let line: Value = serde_json::from_str(&watch.take_line("\"ports\"")?)?;
        if let Some(finding) = line["findings"].get(0) {
            ensure!(
                ids.iter().any(|id| finding["id"] == *id) && finding["subject"]["device"] == "rxe0",
                "{line}"
            );
            return Ok(());
        }
        samples += u32::from(line["time"].as_f64().context("no time")? > planted);
        ensure!(samples < 2, "none of {ids:?} within two intervals: {line}");
    }
}

fn a_flap_and_loss_appear_within_two_intervals(lab: &Lab) -> Result<()> {
    let mut watch = lab.a.spawn(wrapped(AS_NOBODY, "watch"))?;
    let load = perftest(lab)?;
    let healthy = ended_at(&lab.a, "sleep 2")?;
    loop {
        let line: Value = serde_json::from_str(&watch.take_line("\"ports\"")?)?;
        ensure!(line["findings"].get(0).is_none(), "a healthy port has a finding: {line}");
        if line["time"].as_f64() > Some(healthy) {
            break;
        }
    }
    let loss = lab.b.filter_input("udp dport 4791 numgen random mod 100 < 5 drop")?;
    appears(&mut watch, &["lossy-fabric"], ended_at(&lab.a, "true")?)?;
    drop((load, loss));
    watch.take_line("\"ended\"")?;
    let flapped = ended_at(&lab.a, "ip link set eth0 down && ip link set eth0 up")?;
    appears(&mut watch, &["link-flap-errors", "port-down"], flapped)?;
    watch.take_line("\"ended\"").map(drop)
}

fn full_probes_through_an_outage(lab: &Lab) -> Result<()> {
    let server = expect::serve(&lab.b)?;
    let mut watch = lab.a.spawn(wrapped(AS_NOBODY, &format!("watch {}", lab.b.address)))?;
    watch.take_line(r#""verdict":"pass""#)?;
    let fault = lab.b.filter_input("udp dport 4791 drop")?;
    watch.take_line("data-path-filtered")?;
    drop(fault);
    watch.take_line(r#""verdict":"pass""#)?;
    drop(server);
    watch.take_line("control-channel-blocked")?;
    let _server = expect::serve(&lab.b)?;
    watch.take_line(r#""verdict":"pass""#).map(drop)
}
