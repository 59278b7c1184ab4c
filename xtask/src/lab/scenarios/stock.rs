//! Lab scenarios that run only stock tools. When one of these fails, the lab is at fault and not rdmakit.

use anyhow::Result;

use crate::lab::node::Lab;

scenarios![rc_pingpong, write_bw, full_ssh];

/// The port on which both pingpong and perftest listen.
const PORT: u16 = 18515;

/// Runs `command` as a server on `b` and as its client on `a`, which must print `expected`.
fn pair(lab: &Lab, command: &str, expected: &str) -> Result<()> {
    let server = lab.b.serve(command, PORT)?;
    lab.a.run(format!("{command} {}", lab.b.address))?.ok()?.says(expected)?;
    server.wait()?.ok().map(drop)
}

fn rc_pingpong(lab: &Lab) -> Result<()> {
    pair(lab, "ibv_rc_pingpong -d rxe0 -g 1 -n 100 -c", "100 iters")
}

fn write_bw(lab: &Lab) -> Result<()> {
    pair(lab, "ib_write_bw -d rxe0 -x 1 -s 4096 -n 200 -F", "BW average")
}

fn full_ssh(lab: &Lab) -> Result<()> {
    for (client, server) in [(&lab.a, &lab.b), (&lab.b, &lab.a)] {
        let _sshd = lab.sshd(server)?;
        let remote = "echo $HOSTNAME $(ulimit -l) $(command -v rdmakit)";
        let expected = format!("{} unlimited /usr/local/bin/rdmakit", server.role);
        client.run(format!("ssh {} '{remote}'", server.address))?.ok()?.says(&expected)?;
    }
    Ok(())
}
