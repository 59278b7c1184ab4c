//! Findings about connections through librdmacm, which `-R` asks for.

use super::kinds::*;
use crate::host::DeviceKind;
use crate::model::{Fault, Finding, Host, Side};
use crate::path::Path;
use rdmakit_verbs::LinkLayer;

/// For a path that librdmacm is to connect, a reason why it cannot that shows without trying.
pub fn obstacle(path: &Path) -> Option<Finding> {
    let of = |(host, end): (Host, &crate::path::End)| {
        let (name, port) = (&end.host, &end.port);
        if port.kind == DeviceKind::Soft {
            let summary = format!("unsupported: librdmacm does not know the soft device on {name}");
            return Some(UNSUPPORTED.error(host, summary).fix("leave out -R"));
        }
        if port.is_efa() {
            let summary = format!("unsupported: librdmacm does not know EFA, which {port} on {name} is");
            return Some(UNSUPPORTED.error(host, summary).fix("leave out -R"));
        }
        let fix = match port.link_layer {
            LinkLayer::Infiniband => "`modprobe ib_ipoib`, and give the new interface an address",
            _ => "give its interface an address that is not link-local",
        };
        let summary = format!("{port} on {name} has no IP address, which librdmacm needs");
        end.address.is_none().then(|| CM_ADDRESS_NOT_RDMA.error(host, summary).fix(fix))
    };
    path.ends.each().into_iter().filter(|_| path.cm).find_map(of).map(|finding| path.set_subject(finding))
}

pub(super) fn module_missing(path: &Path, host: Host) -> Finding {
    ACCESS_MODULES_MISSING
        .error(host, format!("librdmacm cannot start on {}", path.ends[host].host))
        .evidence(Fault::NoCm.to_string())
        .fix(
            "`modprobe rdma_ucm`, and name it in a file in /etc/modules-load.d; a container needs that \
             device too",
        )
}

fn no_connection(path: &Path, host: Host, fault: &Fault, although: &str) -> Finding {
    let ends = path.ends.map(|end| end.address.map(|address| address.to_string()).unwrap_or_default());
    let summary = format!("librdmacm made no connection from {} to {}{although}", ends.local, ends.remote);
    CM_CONNECT_FAILED.error(Side::Path, summary).evidence(format!("on {}: {fault}", path.ends[host].host))
}

pub(super) fn failed(path: &Path, host: Host, fault: &Fault) -> Finding {
    no_connection(path, host, fault, "").fix(
        "see that `ping` passes between those addresses; iWARP also needs TCP to pass, to a port that the \
         server picks for each run",
    )
}

/// librdmacm failed, although a queue pair that was connected without it has passed on the same path.
pub fn failed_alone(path: &Path, host: Host, fault: &Fault) -> Finding {
    let fix = match path.ends.local.port.link_layer {
        LinkLayer::Infiniband => {
            "see that `ping` passes between those addresses, and that `saquery -p` gets path records from \
             the subnet manager"
        }
        _ => {
            "compare default_roce_mode and default_roce_tos under /sys/kernel/config/rdma_cm on both hosts, \
             see that the route between those addresses uses the RDMA interfaces, and look for a filter that \
             drops queue pair 1's packets"
        }
    };
    no_connection(path, host, fault, ", although RDMA passes without it").fix(fix)
}

pub fn sends_left_out() -> Finding {
    let summary = "the bandwidth of sends is not measured on iWARP, where one that finds no receive ends \
                   the connection";
    UNSUPPORTED.note(Side::Both, summary).fix("none needed; the ping has shown that sends work")
}
