//! The `rdmakit bw` and perftest command lines that repeat the best result of `tune`.

use crate::host::DeviceKind;
use crate::model::Op;
use crate::model::gpu::{GpuApi, GpuMemory, Registration};
use crate::model::tuning::Point;
use crate::path::Path;

/// `peer_arguments` reach the same peer by the same path, and start with a space.
pub fn bw(op: Op, point: &Point, path: &Path, peer_arguments: &str) -> String {
    format!("rdmakit bw{peer_arguments} --op {op} {}", shared_flags(point, point.signal_every, path.cm))
}

/// The flags that both programs spell alike. With librdmacm (`cm`), the MTU is not ours to set.
fn shared_flags(point: &Point, signal_every: u32, cm: bool) -> String {
    let Point { size, qps, depth, post_list, mtu, .. } = point;
    let inline = if point.inline { format!(" -I {size}") } else { String::new() };
    let mtu = if cm { String::new() } else { format!(" -m {mtu}") };
    format!("-s {size} -t {depth} -Q {signal_every} -l {post_list} -q {qps}{mtu}{inline}")
}

/// The command for this host's port. The other host names its own, and the client adds the server's name.
pub fn perftest(op: Op, point: &Point, path: &Path) -> String {
    let program = match op {
        Op::Write => "ib_write_bw",
        Op::WriteImm => "ib_write_bw --write_with_imm",
        Op::Read => "ib_read_bw",
        Op::Send | Op::Channel => "ib_send_bw",
        Op::FetchAdd => "ib_atomic_bw -A FETCH_AND_ADD",
        Op::CompareSwap => "ib_atomic_bw -A CMP_AND_SWAP",
    };
    let end = &path.ends.local;
    let gid = if path.cm {
        " -R".into()
    } else if path.global && end.port.kind != DeviceKind::Soft {
        format!(" -x {}", end.gid.index)
    } else {
        String::new()
    };
    let class = [(if path.cm { "-T" } else { "--tclass" }, path.traffic_class), ("-S", path.service_level)];
    let class: String = class
        .iter()
        .filter(|(_, value)| *value != 0)
        .map(|(flag, value)| format!(" {flag} {value}"))
        .collect();
    // perftest's signalling interval must divide its list.
    let uneven = point.post_list > 1 && !point.post_list.is_multiple_of(point.signal_every);
    let flags = shared_flags(point, if uneven { point.post_list } else { point.signal_every }, path.cm);
    let flags = if op.is_atomic() { flags.replace("-s 8 ", "") } else { flags };
    let gpu = end.gpu.as_ref().map(|gpu| gpu_flags(gpu.memory())).unwrap_or_default();
    format!(
        "{program} -d {} -i {}{gid}{class}{gpu} {flags} -D 5 --report_gbits",
        end.port.device, end.port.number
    )
}

fn gpu_flags(GpuMemory { api, ordinal, registration }: GpuMemory) -> String {
    let flag = if api == GpuApi::Cuda { "--use_cuda" } else { "--use_rocm" };
    match registration {
        Registration::PeerMemory => format!(" {flag}={ordinal}"),
        Registration::DmaBuf => format!(" {flag}={ordinal} {flag}_dmabuf"),
        Registration::DmaBufPcie => format!(" {flag}={ordinal} {flag}_dmabuf {flag}_pcie_mapping"),
        Registration::DataDirect => format!(" {flag}={ordinal} {flag}_dmabuf --use_data_direct"),
    }
}
