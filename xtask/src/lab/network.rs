//! Makes, enters and removes the lab's network namespace, which has two bridges and no route out.

use std::fs::File;
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::sched::{CloneFlags, setns};

use super::config::{Net, Role};
use crate::tool::Tool;

const CONNECT_TIME: Duration = Duration::from_secs(5);

fn handle(namespace: &str) -> PathBuf {
    Path::new("/run/netns").join(namespace)
}

pub fn exists(namespace: &str) -> bool {
    handle(namespace).exists()
}

pub fn create(namespace: &str) -> Result<()> {
    Command::new("ip").args(["netns", "add", namespace]).quick()?;
    let ip = |args: &str| Command::new("ip").args(["-netns", namespace]).args(args.split(' ')).quick();
    ip("link set lo up")?;
    for net in Net::ALL {
        let bridge = net.bridge();
        ip(&format!("link add {bridge} up type bridge"))?;
        ip(&format!("address add {}/24 dev {bridge}", Role::Host.address(net)))?;
        for port in Role::GUESTS.map(|guest| net.port(guest)) {
            ip(&format!("tuntap add {port} mode tap"))?;
            ip(&format!("link set {port} up mtu 9000 master {bridge}"))?;
        }
    }
    Ok(())
}

pub fn remove(namespace: &str) -> Result<()> {
    if exists(namespace) {
        Command::new("ip").args(["netns", "delete", namespace]).quick()?;
    }
    Ok(())
}

/// Runs `program` in the namespace. `ip` replaces itself with it, so the child's id is the program's.
pub fn command(namespace: &str, program: impl AsRef<Path>) -> Command {
    let mut command = Command::new("ip");
    command.args(["netns", "exec", namespace]).arg(program.as_ref());
    command
}

pub fn connect(namespace: &str, address: SocketAddr) -> Result<TcpStream> {
    let namespace = File::open(handle(namespace))?;
    // A socket stays in the namespace that it was made in, so only a short-lived thread enters. The caller
    // stays outside, where cargo can download.
    let connector = thread::spawn(move || {
        setns(namespace, CloneFlags::CLONE_NEWNET)?;
        Ok(TcpStream::connect_timeout(&address, CONNECT_TIME)?)
    });
    connector.join().map_err(|_| anyhow!("the connecting thread panicked"))?
}
