//! Runs unmodified rdma-core and perftest programs on the test adapter. They were built against the real
//! library, so they show that the adapter's ABI is the real one.

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use rdmakit_test_adapter::{Adapter, Ended, Process, Profile, broken_rules, free_port, notes};
use std::env;

/// Runs a server on `there` and a client on `here`. `then` gets the server if the client succeeded.
fn pair(here: &Adapter, there: &Adapter, line: &str, then: impl FnOnce(Process)) -> Result<Ended, Failed> {
    let port = free_port()?;
    let command = |adapter: &Adapter| {
        let mut words = line.split_whitespace();
        let mut command = adapter.command(words.next().unwrap());
        command.args(words).args(["-p", &port.to_string()]);
        command
    };
    let mut server = Process::start(&mut command(there))?;
    server.await_listener(port)?;
    let client = Process::start(command(here).arg(there.address().to_string()))?.wait()?;
    if client.status.success() {
        then(server);
    }
    Ok(client)
}

fn works(profile: &Profile, line: &str, result: &str) -> Result<(), Failed> {
    let check = |ended: &Ended| {
        // ibv_rc_pingpong really does use a hop limit of 1.
        let excused = |rule: &&str| *rule == "hop-limit" && line.starts_with("ibv_rc_pingpong");
        assert!(ended.status.success() && broken_rules(&ended.stderr).iter().all(excused), "{ended:#?}");
        assert!(!ended.stdout.contains("invalid data"), "{ended:#?}");
    };
    let here = Adapter::new(profile);
    let client = pair(&here, &here.clone().host(2), line, |server| check(&server.wait().unwrap()))?;
    check(&client);
    let words = client.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words.contains(result), "{client:#?}");
    Ok(())
}

/// Checks that the two connect, but the client's retries run out.
fn is_cut_off(here: &Adapter, there: &Adapter, line: &str) -> Result<(), Failed> {
    let client = pair(here, there, line, drop)?;
    assert!(!client.status.success() && notes(&client.stderr).contains(&"retries"), "{client:#?}");
    Ok(())
}

fn trial(
    name: String,
    line: String,
    test: impl FnOnce(&str) -> Result<(), Failed> + Send + 'static,
) -> Trial {
    Trial::ignorable_test(name, move || {
        let program = line.split(' ').next().unwrap();
        if env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .any(|folder| folder.join(program).exists())
        {
            return test(&line).map(|()| Completion::Completed);
        }
        assert!(env::var_os("RDMAKIT_NO_SKIP").is_none(), "needs {program}");
        Ok(Completion::ignored_with(format!("SKIPPED: needs {program}")))
    })
}

fn main() {
    let mut trials = Vec::new();
    for (profile, device, gid) in
        [(&Profile::CONNECTX_ROCE, "mlx5_bond_0", "-g 5"), (&Profile::CONNECTX_IB, "mlx5_1", "")]
    {
        let mut add = |name: String, options: String, result: &'static str| {
            let line = format!("{name} -d {device} {options}");
            trials.push(trial(format!("{}::{name}", profile.name), line, move |line| {
                works(profile, line, result)
            }));
        };
        add("ibv_rc_pingpong -c".into(), format!("{gid} -s 9000 -n 100"), "100 iters in");
        for (flag, result) in [
            ("-e", "100 iters in"),
            ("-N", "100 iters in"),
            ("-o", "100 iters in"),
            ("-t", "Average receive completion clock cycles"),
            ("-j", "100 iters in"),
        ] {
            add(format!("ibv_rc_pingpong -c {flag}"), format!("{gid} -n 100"), result);
        }
        for name in ["ib_write_bw", "ib_write_bw --use_old_post_send", "ib_read_bw", "ib_send_bw"] {
            add(name.into(), "-F -n 300".into(), "65536 300");
        }
        add("ib_send_lat".into(), "-F -n 300".into(), "2 300");
        add("ib_atomic_bw".into(), "-F -n 300".into(), "8 300");
    }

    let (roce, infiniband) =
        (|| Adapter::new(&Profile::CONNECTX_ROCE), || Adapter::new(&Profile::CONNECTX_IB));
    let same: fn(Adapter) -> Adapter = |there| there;
    for (name, here, change, options) in [
        ("the_uncabled_pair", infiniband(), same, "-d mlx5_0"),
        ("another_partition", infiniband(), |there| there.pkeys(&[0x8001]), "-d mlx5_1"),
        ("another_subnet", infiniband(), |there| there.set("subnet", 1), "-d mlx5_1"),
        ("another_fabric", roce(), |there| there.set("fabric", "elsewhere"), ""),
        ("a_black_hole_at_the_peer", roce(), |there| there.black_hole_above(2048), ""),
        ("the_peers_port_going_down", roce(), |there| there.down_after_bytes(1 << 20), ""),
    ] {
        let (there, line) = (change(here.clone().host(2)), format!("ib_write_bw -F -n 300 {options}"));
        trials.push(trial(format!("cut_off_by::{name}"), line, move |line| is_cut_off(&here, &there, line)));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
