//! What a fault on one end says by itself.

use super::choice;
use super::kinds::*;
use crate::host::inventory::UsablePort;
use crate::model::{Fault, Finding, Host, Side};
use crate::path::Path;
use crate::units::bytes;
use rdmakit_verbs::PortState;

pub(super) const LOSS_FIX: &str = "UC and UD resend nothing, and a receiver that falls behind drops \
                                   messages too; lower the rate to see whether the loss goes, and run \
                                   `rdmakit check` to test the path";

pub fn fault(path: &Path, host: Host, fault: &Fault) -> Finding {
    let end = &path.ends[host];
    let (name, port) = (&end.host, &end.port);
    match fault {
        Fault::Unsupported { .. } => UNSUPPORTED
            .error(host, format!("unsupported: {fault}"))
            .fix("ask for less, or use another device"),
        Fault::Refused { .. } => SERVER_LIMIT
            .error(host, fault.to_string())
            .fix("ask for what the server allows, or start it with other options"),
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
            .fix(super::wording::RAISE_MEMLOCK),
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
            .fix(
                "read the driver's messages in `dmesg`; if nobody unloaded it, power-cycle the host and \
                 update the firmware",
            ),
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
        Fault::PortDown => {
            let down = choice::inactive(host, name, &UsablePort { state: PortState::Down, ..port.clone() });
            Finding { summary: format!("{port} on {name} went down during the test"), ..down }
        }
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
    }
}

pub(super) fn vendor_code(fault: &Fault) -> Option<String> {
    match fault {
        Fault::Completion { vendor: code @ 1.., .. } => Some(format!("the adapter's own code is {code:#x}")),
        _ => None,
    }
}
