//! Turns a fault on one end of a path into a finding, where the fault alone names the cause.

use super::kinds::*;
use super::wording;
use crate::host::DeviceKind;
use crate::model::{Fault, Finding, Host, Side};
use crate::name::Name;
use crate::path::{End, Path};
use crate::units::bytes;
use rdmakit_verbs::PortState;

pub(super) const LOSS_FIX: &str = "UC and UD resend nothing, and a receiver that falls behind drops \
                                   messages too; lower the rate to see whether the loss goes, and run \
                                   `rdmakit check` to test the path";

pub fn fault(path: &Path, host: Host, fault: &Fault) -> Finding {
    let end = &path.ends[host];
    let (name, port) = (&end.host, &end.port);
    let finding = match fault {
        Fault::Unsupported { .. } => UNSUPPORTED
            .error(host, format!("unsupported: {fault}"))
            .fix("ask for less, or use another device"),
        Fault::Refused { why } => SERVER_LIMIT.error(host, why.clone()).fix(raise_server_limit(why, name)),
        Fault::Memlock { needed, allowed } => MEMLOCK_LIMIT
            .error(
                host,
                format!(
                    "the test needs about {} of locked memory on {name}, and the process may lock {}",
                    bytes(*needed),
                    bytes(*allowed)
                ),
            )
            .evidence(format!("{needed} bytes needed, {allowed} bytes allowed (RLIMIT_MEMLOCK)"))
            .fix(wording::RAISE_MEMLOCK),
        Fault::Verb { errno: Some(libc::ENOMEM | libc::EAGAIN), .. } => REGISTRATION_RESOURCES
            .error(
                host,
                format!("{name} ran out of memory or of RDMA resources, within its locked-memory limit"),
            )
            .evidence(fault.to_string())
            .fix(
                "see what is in use with `rdma resource show`, and the limits in the cgroup's rdma.max and \
                 memory.max and in vm.max_map_count",
            ),
        Fault::Verb { errno: Some(libc::EOPNOTSUPP | libc::ENOSYS), .. } => UNSUPPORTED
            .error(host, format!("unsupported by {port}: {fault}"))
            .fix("ask for less, or use another device"),
        Fault::DeviceGone { .. } | Fault::DeviceFatal => ADAPTER_FAULT
            .error(host, format!("{} on {name} failed or was removed during the test", port.device))
            .evidence(fault.to_string())
            .fix(wording::RESET_ADAPTER),
        Fault::Gpu { cause } => super::gpu::fault(end, host, cause),
        Fault::NoCm => super::cm::module_missing(path, host),
        Fault::Cm { .. } => super::cm::failed(path, host, fault),
        Fault::Stream { .. } => STREAM_FAILED
            .error(host, format!("on {name}, pipe {fault}"))
            .fix("mend that, and send the stream again"),
        Fault::GidGone => GID_INDEX_DRIFT
            .error(
                host,
                format!("{} left the GID table of {port} on {name} during the test", end.gid.gid.ip()),
            )
            .fix(
                "find what changed the interface's addresses (`journalctl -u NetworkManager -u \
                 systemd-networkd`), then run again",
            ),
        Fault::PortDown { at_start } => port_down(host, end, *at_start),
        Fault::Lost { .. } => MESSAGES_LOST.error(Side::Path, fault.to_string()).fix(LOSS_FIX),
        Fault::WrongData { .. } | Fault::WrongCount { .. } => DATA_CORRUPTION
            .error(Side::Path, format!("on {name}, {fault}, and no device reported an error"))
            .fix(
                "trust no RDMA traffic between these hosts; run `rdmakit bw --verify` on each alone to see \
                 whether it is a host's memory or adapter",
            ),
        _ => TRANSFER_FAILED
            .error(host, format!("on {name}: {fault}"))
            .all_evidence(vendor_code(fault))
            .fix("read the driver's messages in `dmesg` on both hosts"),
    };
    path.set_subject(finding)
}

/// The fix for a server's refusal, whose text names the option that it ran into, if it is one.
fn raise_server_limit(why: &str, server: &Name) -> String {
    let examples = [("--max-time", "2h"), ("--max-memory", "16G"), ("--max-qps", "4096")];
    match examples.into_iter().find(|(option, _)| why.contains(option)) {
        Some((option, value)) => {
            format!(
                "ask for less, or on {server} start the server with more, as in `rdmakit serve {option} \
                 {value}`"
            )
        }
        None => {
            "ask for what the server allows, or use --ssh, to which a server's limits do not apply".into()
        }
    }
}

fn port_down(host: Host, end: &End, at_start: bool) -> Finding {
    let (name, port) = (&end.host, &end.port);
    // The soft device's one port stands for all of a host's interfaces, so only the GID tells which is down.
    let (what, netdev) = match port.kind {
        DeviceKind::Soft => (format!("{} (under {port})", end.interface()), end.gid.netdev.as_ref()),
        _ => (port.to_string(), port.netdev()),
    };
    let when = if at_start { "was down before the test began" } else { "went down during the test" };
    let finding = wording::port_down(host, name, port, PortState::Down, netdev);
    Finding { summary: format!("{what} on {name} {when}"), ..finding }
}

/// A line of evidence with the adapter's own error code, if the completion had one.
pub(super) fn vendor_code(fault: &Fault) -> Option<String> {
    match fault {
        Fault::Completion { vendor: code @ 1.., .. } => Some(format!("the adapter's own code is {code:#x}")),
        _ => None,
    }
}
