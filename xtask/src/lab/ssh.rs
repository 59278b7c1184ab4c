//! Runs a real sshd in one lab guest, with keys that let the other guest log in without a prompt.

use anyhow::{Result, bail};

use super::config::Role;
use super::job::Background;
use super::node::{Lab, Node, quote};

const KEYS: &str = "/run/lab/ssh";

impl Lab {
    /// Runs sshd on port 22 of a guest until the result is dropped.
    pub fn sshd(&self, server: &Node) -> Result<Background> {
        let client = match server.role {
            Role::A => &self.b,
            Role::B => &self.a,
            Role::Host => bail!("sshd runs only in guests, whose files are thrown away"),
        };
        let client_key = prepare(client)?.user;
        let host_key = prepare(server)?.host;
        client.run(format!("echo '*' {} >/root/.ssh/known_hosts", quote(&host_key)))?.ok()?;
        let config = format!(
            "HostKey {KEYS}/host\n\
             AuthorizedKeysFile {KEYS}/authorized\n\
             AuthenticationMethods publickey\n\
             PidFile none\n\
             Subsystem sftp internal-sftp"
        );
        let (key, config) = (quote(&client_key), quote(&config));
        server.run(format!("echo {key} >{KEYS}/authorized && echo {config} >{KEYS}/sshd_config"))?.ok()?;
        let mut sshd = server.spawn(format!("/usr/sbin/sshd -D -e -f {KEYS}/sshd_config"))?;
        sshd.wait_for_line("Server listening on 0.0.0.0")?;
        Ok(sshd)
    }
}

struct PublicKeys {
    user: String,
    host: String,
}

/// Gives a guest its keys, once a boot. The mount hides this machine's own keys and settings, and
/// the edit of /etc/shadow is because sshd turns a locked account away even with a key.
fn prepare(guest: &Node) -> Result<PublicKeys> {
    let script = format!(
        "set -e
        if [[ ! -f {KEYS}/host.pub ]]; then
            mkdir -p {KEYS} /run/sshd /root/.ssh
            mount -t tmpfs -o mode=700 ssh /root/.ssh
            sed -i 's/^root:[^:]*:/root:*:/' /etc/shadow
            echo 'KexAlgorithms curve25519-sha256' >/root/.ssh/config
            ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519
            ssh-keygen -q -t ed25519 -N '' -f {KEYS}/host
        fi
        cat /root/.ssh/id_ed25519.pub {KEYS}/host.pub"
    );
    let output = guest.run(script)?.ok()?;
    match output.stdout.lines().collect::<Vec<_>>()[..] {
        [user, host] => Ok(PublicKeys { user: user.to_owned(), host: host.to_owned() }),
        _ => bail!("expected two keys from {output}"),
    }
}
