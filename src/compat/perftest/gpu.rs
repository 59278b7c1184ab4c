//! perftest's flags for GPU memory. Each names one way of registering, and no other is used in its place.

use super::options::{Size, Test};
use crate::bench::OpenGpus;
use crate::compat::failure::{Result, require};
use crate::compat::getopt::Args;
use crate::compat::opened_port::OpenedPort;
use crate::compat::print_note;
use crate::diagnose;
use crate::model::gpu::{BusId, GpuApi, GpuChoice, GpuMemory, GpuRequest, Registration};
use crate::model::{Host, Mode, Op};

pub(super) fn read(args: &Args, test: &Test) -> Result<Option<GpuRequest>> {
    let bus_id = args.value("use_cuda_bus_id", "a PCI address such as 0000:18:00.0", BusId::parse)?;
    let cuda =
        bus_id.map(GpuChoice::BusId).or(args.number("use_cuda", 0..=u16::MAX)?.map(GpuChoice::Ordinal));
    let rocm = args.number("use_rocm", 0..=u16::MAX)?.map(GpuChoice::Ordinal);
    args.only(&["use_rocm"], cuda.is_none(), "without the flags for CUDA")?;
    args.only(&["use_cuda_dmabuf"], cuda.is_some(), "with --use_cuda or --use_cuda_bus_id")?;
    args.only(
        &["use_cuda_pcie_mapping", "use_data_direct"],
        args.has("use_cuda_dmabuf"),
        "with --use_cuda_dmabuf",
    )?;
    args.only(&["use_rocm_dmabuf"], rocm.is_some(), "with --use_rocm")?;
    let Some(choice) = cuda.or(rocm) else { return Ok(None) };
    args.only(&["odp", "use_hugepages", "use-srq"], false, "in host memory")?;
    require(
        (test.mode, test.op) != (Mode::Latency, Op::Write),
        "the CPU cannot watch GPU memory for a plain write; give --write_with_imm to both sides",
    )?;
    let smallest = match test.size {
        Size::Given(size) => size,
        Size::Usual if test.mode == Mode::Bandwidth => 65_536,
        Size::Usual | Size::All => 2,
    };
    require(
        args.number("inline_size", 0..=u32::MAX)?.is_none_or(|most| most < smallest),
        "inline data is copied by the CPU, which cannot read GPU memory; leave out -I",
    )?;
    let ways = [
        ("use_data_direct", Registration::DataDirect),
        ("use_cuda_pcie_mapping", Registration::DmaBufPcie),
        ("use_cuda_dmabuf", Registration::DmaBuf),
        ("use_rocm_dmabuf", Registration::DmaBuf),
    ];
    Ok(Some(GpuRequest {
        choice,
        api: Some(if cuda.is_some() { GpuApi::Cuda } else { GpuApi::Rocm }),
        registration: Some(args.first_of(&ways).unwrap_or(Registration::PeerMemory)),
    }))
}

/// Opens the GPU and says which it is. `None`, after saying so, for a GPU that shares the host's memory.
pub(super) fn open(gpus: &mut OpenGpus, port: &OpenedPort, request: GpuRequest) -> Result<Option<GpuMemory>> {
    match gpus.open(&port.adapter, request) {
        Ok(gpu) => {
            print_note(&format!("the buffers are on {}", gpu.describe()));
            Ok(Some(gpu.memory()))
        }
        Err(fault) if fault.is_unified_memory() => {
            crate::report::print_finding_as_error(&diagnose::run::fault(&port.path, Host::Local, &fault));
            Ok(None)
        }
        Err(fault) => Err(fault.into()),
    }
}
