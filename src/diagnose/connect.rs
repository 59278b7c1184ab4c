//! The findings for a control connection that could not be made, or was lost.

use super::kinds::*;
use crate::model::{ConnectError, ControlError, Finding, HandshakeError, ProcessLimit, Side, Target};
use crate::name::Name;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

const NO_SERVER: &str = "no `rdmakit serve` listens there";
/// How the summaries of `ssh-failed` start where the host itself may be at fault.
const NO_LOGIN: &str = "ssh could not log in to";
const NO_ANSWER: &str = "nothing answered through ssh on";

/// The finding for a limit on open files or threads. `what` names the limit, and says how it showed.
pub fn over_limit(side: Side, what: &str) -> Finding {
    PROCESS_LIMIT.error(side, what).fix(
        "raise that limit before starting rdmakit: `ulimit -n 65536` for files, `ulimit -u 65536` for \
         threads; above the hard limit, set nofile or nproc in /etc/security/limits.conf and log in again; \
         for a service, LimitNOFILE or TasksMax",
    )
}

/// The finding for an error that shows this process to be out of descriptors or threads.
pub fn limit_reached(error: &io::Error) -> Option<Finding> {
    let limit = ProcessLimit::behind(error)?;
    Some(over_limit(Side::Local, &limit.reached()).evidence(error.to_string()))
}

/// Finds such a limit in ssh's output, since ssh and the shell that starts it report one only in words.
fn limit_in_ssh_output(said: &[String]) -> Option<Finding> {
    let limits = [
        ("too many open files", ProcessLimit::OpenFiles),
        ("resource temporarily unavailable", ProcessLimit::Threads),
        ("cannot fork", ProcessLimit::Threads),
    ];
    let text = said.join("\n").to_lowercase();
    let (_, limit) = limits.into_iter().find(|(words, _)| text.contains(words))?;
    let what = format!("ssh, or the login that it started, has reached its {limit}");
    Some(over_limit(Side::Both, &what).all_evidence(said.iter().cloned()))
}

pub fn unreached(error: &ConnectError) -> Finding {
    let our_limit = match error {
        ConnectError::Resolve { error, .. } | ConnectError::Connect { error, .. } => limit_reached(error),
        ConnectError::Rejected { rejection: HandshakeError::Control(ControlError::Io(error)), .. }
        | ConnectError::Ssh { rejection: HandshakeError::Control(ControlError::Io(error)), .. } => {
            limit_reached(error)
        }
        ConnectError::Ssh { said, .. } => limit_in_ssh_output(said),
        _ => None,
    };
    if let Some(finding) = our_limit {
        return finding;
    }
    match error {
        ConnectError::Resolve { host, error } => HOST_UNKNOWN
            .error(Side::Local, format!("the name {host} does not resolve"))
            .evidence(error.to_string())
            .fix("check the spelling, or give the host's IP address"),
        ConnectError::Connect { address, error } => not_connected(*address, error),
        ConnectError::Rejected { address, rejection } => rejected(*address, rejection),
        ConnectError::Ssh { said, .. } if said.iter().any(|line| line.contains("exec: ssh: not found")) => {
            SSH_FAILED
                .error(Side::Local, "there is no ssh on this host's PATH")
                .fix("install an ssh client, or start `rdmakit serve` on the other host and leave out --ssh")
        }
        ConnectError::Ssh { target, copy, status, said, rejection } => ssh_failed(target, *copy, *status)
            .all_evidence(said.iter().cloned().chain(said.is_empty().then(|| rejection.to_string()))),
        ConnectError::Declined(fault) => SERVER_LIMIT
            .error(Side::Remote, fault.to_string())
            .fix("try again once a client has finished, or raise that limit and start `serve` again"),
        ConnectError::Control(error) => lost(error),
    }
}

pub fn lost(error: &ControlError) -> Finding {
    if let ControlError::Io(error) = error
        && let Some(finding) = limit_reached(error)
    {
        return finding;
    }
    let finding = |summary: &str| PEER_LOST.error(Side::Remote, summary);
    match error {
        ControlError::Interrupted => interrupted(),
        ControlError::Closed => {
            finding("the other end closed the control connection: it was stopped or it crashed").fix(
                "look at its output and at the host's log (`dmesg` shows a kill for memory), then start it \
                 again",
            )
        }
        ControlError::Silent => finding(
            "the other end fell silent: its process is stopped, its host is down, or the control \
             connection's network failed",
        )
        .fix(
            "see whether the host answers `ping`; if not, look at its link; if so, at the process, and try \
             `ping -M do -s 4000` for an MTU black hole",
        ),
        ControlError::Io(_) | ControlError::Protocol(_) => finding("the control connection failed")
            .evidence(error.to_string())
            .fix("look at the other end's output, then try again"),
    }
}

/// The finding for a server that would silently run another test than the one asked for.
pub fn outdated(host: &Name, capability: &str) -> Finding {
    UNSUPPORTED
        .error(Side::Remote, format!("rdmakit on {host} is too old for this test: it lacks `{capability}`"))
        .fix(format!("upgrade rdmakit on {host}, or use --ssh --copy, which brings this version along"))
}

/// Whether a host's absence comes from how the run was set up, and shows no fault in that host: a limit, a
/// missing or different rdmakit or key, or a login that failed in the coordinator's resolver, keys or jump
/// host, or that its user is not allowed.
pub fn is_about_setup(why: &Finding) -> bool {
    const SSH_WORDS: [&str; 5] = [
        "Could not resolve hostname",
        "Host key verification failed",
        "kex_exchange_identification",
        "Permission denied",
        "Access denied",
    ];
    let ssh_said_so = why.evidence.iter().any(|line| SSH_WORDS.iter().any(|words| line.contains(words)));
    let has_logged_in = ![NO_LOGIN, NO_ANSWER].iter().any(|words| why.summary.starts_with(words));
    let has_no_server =
        *why.kind == CONTROL_CHANNEL_BLOCKED && (why.side == Side::Local || why.summary.contains(NO_SERVER));
    [&UNSUPPORTED, &PROCESS_LIMIT, &SERVER_LIMIT, &WRONG_KEY, &HOST_UNKNOWN].contains(&why.kind)
        || has_no_server
        || *why.kind == SSH_FAILED && (ssh_said_so || has_logged_in)
}

/// The finding for a test that was stopped before it had an answer.
pub fn interrupted() -> Finding {
    INTERRUPTED.error(Side::Local, "stopped before the test was complete").fix("run it again")
}

fn not_connected(address: SocketAddr, error: &io::Error) -> Finding {
    let (ip, port) = (address.ip(), address.port());
    let open = format!(
        "allow TCP port {port} to {ip}, for example with `firewall-cmd --add-port={port}/tcp`; or use \
         --ssh, which needs no open port"
    );
    let (side, summary, fix) = match error.kind() {
        ErrorKind::ConnectionRefused => (
            Side::Remote,
            format!("{address} refused the connection: {NO_SERVER}, or a firewall rejects the port"),
            format!("start `rdmakit serve` there; if `ss -ltn sport = :{port}` shows that it runs, {open}"),
        ),
        ErrorKind::TimedOut => (
            Side::Remote,
            format!("connecting to {address} timed out: a firewall drops the packets, or the host is down"),
            format!(
                "if `ping {ip}` works, {open}. If that is an RDMA address, name the host by its management \
                 address, and the test can tell what is wrong with that network"
            ),
        ),
        ErrorKind::HostUnreachable => (
            Side::Remote,
            format!(
                "{address} is unreachable: a firewall rejects the port as prohibited, or nothing answers at \
                 that address"
            ),
            format!("if `ping {ip}` works, {open}"),
        ),
        ErrorKind::NetworkUnreachable => (
            Side::Local,
            format!("this host has no route to {ip}"),
            format!("see `ip route get {ip}`, and whether the interface is up"),
        ),
        _ => (
            Side::Local,
            format!("cannot connect to {address}"),
            format!("see `ip route get {ip}` and this host's firewall"),
        ),
    };
    CONTROL_CHANNEL_BLOCKED.error(side, summary).evidence(format!("connect: {error}")).fix(fix)
}

fn rejected(address: SocketAddr, rejection: &HandshakeError) -> Finding {
    let give_key = "give the server's key in RDMAKIT_KEY or with --key-file; a server that made its own \
                    printed it when it started";
    match rejection {
        HandshakeError::WrongKey => {
            WRONG_KEY.error(Side::Both, format!("the server at {address} has another key")).fix(give_key)
        }
        HandshakeError::KeyNeeded => {
            WRONG_KEY.error(Side::Local, format!("the server at {address} needs a key")).fix(give_key)
        }
        HandshakeError::ServerIsOpen => WRONG_KEY
            .error(Side::Both, format!("the server at {address} was started with --open, and has no key"))
            .fix("give --open here too, or start the server with a key"),
        HandshakeError::Stranger | HandshakeError::Control(_) => CONTROL_CHANNEL_BLOCKED
            .error(
                Side::Remote,
                format!("{address} took the connection, but did not answer as `rdmakit serve` does"),
            )
            .evidence(rejection.to_string())
            .fix(format!(
                "see what listens there with `ss -ltnp sport = :{}`, or give serve's port with -p",
                address.port()
            )),
    }
}

fn ssh_failed(target: &Target, copy: bool, status: Option<i32>) -> Finding {
    let (summary, fix) = match status {
        Some(127) if !copy => (
            format!("rdmakit is not on the PATH of {target}"),
            "add --copy, which brings this program along".to_owned(),
        ),
        Some(255) => (format!("{NO_LOGIN} {target}"), format!("make `ssh {target} true` work")),
        Some(_) if copy => (
            format!("the copy of this program did not run on {target}"),
            "if that host has another architecture or an older C library, install rdmakit there and leave \
             out --copy"
                .to_owned(),
        ),
        Some(_) => (
            format!("rdmakit did not start on {target}"),
            format!("make `ssh {target} rdmakit --version` work, or add --copy"),
        ),
        None => (
            format!("{NO_ANSWER} {target}"),
            format!("see whether `ssh {target} true` hangs, as it does on a home directory that is stuck"),
        ),
    };
    SSH_FAILED.error(Side::Remote, summary).fix(fix)
}

/// The finding for a login that has not answered while its copy may still be on the way, if only in ssh's
/// buffers.
pub fn late_copy(target: &Target) -> Finding {
    SSH_FAILED
        .error(Side::Remote, format!("the copy of this program did not start in time on {target}"))
        .fix("on a slow link, raise --timeout, or install rdmakit on the hosts and leave out --copy")
}

#[test]
fn a_login_that_worked_is_no_fault_of_its_host_whatever_the_shell_says() {
    let target = "n1".parse().unwrap();
    let is_setup = |copy, status| is_about_setup(&ssh_failed(&target, copy, status));
    for copy in [false, true] {
        let statuses = [Some(127), Some(1), Some(126), Some(255), None];
        assert_eq!(statuses.map(|status| is_setup(copy, status)), [true, true, true, false, false]);
    }
    assert!(is_about_setup(&late_copy(&target)));
}
