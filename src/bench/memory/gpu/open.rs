//! Opens the GPU that was asked for, and finds by trial how an adapter can register its memory.

use super::allocation::{Allocation, GPU_PAGE};
use super::driver::{self, Context};
use crate::bench::Adapter;
use crate::host::gpu::{self, AdapterSite};
use crate::host::tree::Node;
use crate::host::{DeviceKind, timeout};
use crate::model::gpu::{
    BusId, Distance, Gpu, GpuApi, GpuChoice, GpuFault, GpuId, GpuRequest, Refusal, Registration,
    Unregistrable,
};
use crate::model::{Fault, Service};
use parking_lot::Mutex;
use rdmakit_verbs::Access;
use std::sync::Arc;
use std::time::Duration;

/// Without NVIDIA's persistence daemon, starting the driver takes some seconds for each GPU of the host.
const DRIVER_TIMEOUT: Duration = Duration::from_secs(90);

/// The GPUs that one session has opened. Making a context is slow, so it is kept from one run to the next.
#[derive(Default)]
pub struct OpenGpus(Vec<(GpuId, Arc<dyn Context>)>);

/// The GPUs of all sessions, while a [`KeepGpusOpen`] lives.
static KEPT: Mutex<Option<OpenGpus>> = Mutex::new(None);

/// Keeps GPUs open from one session to the next, for a process that has one short session after another.
pub struct KeepGpusOpen(());

impl KeepGpusOpen {
    pub fn start() -> Self {
        KEPT.lock().get_or_insert_default();
        Self(())
    }
}

impl Drop for KeepGpusOpen {
    fn drop(&mut self) {
        *KEPT.lock() = None;
    }
}

impl OpenGpus {
    pub fn open(&mut self, adapter: &Adapter, request: GpuRequest) -> Result<Gpu, Fault> {
        if adapter.kind == DeviceKind::Soft {
            let what = "soft copies with the CPU, so it cannot reach GPU memory".into();
            return Err(Fault::Unsupported { what });
        }
        let adapter = adapter.clone();
        let opened = timeout::run_one(move || open(&adapter, request), DRIVER_TIMEOUT);
        let (gpu, context) = opened.ok_or(GpuFault::Silent { seconds: DRIVER_TIMEOUT.as_secs() })??;
        let mut kept = KEPT.lock();
        let Self(open) = kept.as_mut().unwrap_or(self);
        if open.iter().all(|(id, _)| *id != gpu.id) {
            open.push((gpu.id.clone(), context));
        }
        Ok(gpu)
    }
}

/// The GPUs of the first driver that has the one asked for. If none has, the fault that says the most.
fn list(request: GpuRequest) -> Result<Vec<GpuId>, GpuFault> {
    let (mut load_errors, mut fault) = (Vec::new(), None);
    for api in
        [GpuApi::Cuda, GpuApi::Rocm].into_iter().filter(|&api| request.api.is_none_or(|only| only == api))
    {
        match super::load(api).and_then(|driver| driver.list()) {
            Ok(gpus) if gpus.iter().any(|gpu| fits(gpu, request.choice)) => return Ok(gpus),
            Ok(present) if !matches!(fault, Some(GpuFault::NoSuchGpu { .. })) => {
                fault = Some(GpuFault::NoSuchGpu {
                    choice: request.choice,
                    present,
                    hidden_by: driver::hidden_by(api),
                });
            }
            Ok(_) => {}
            Err(GpuFault::NoLibrary { errors }) => load_errors.extend(errors),
            Err(other) => fault = fault.or(Some(other)),
        }
    }
    Err(fault.unwrap_or(GpuFault::NoLibrary { errors: load_errors }))
}

fn fits(gpu: &GpuId, choice: GpuChoice) -> bool {
    match choice {
        GpuChoice::None => false,
        GpuChoice::Ordinal(ordinal) => gpu.ordinal == ordinal,
        GpuChoice::BusId(id) => gpu.bus_id == Some(id),
        GpuChoice::Nearest => true,
    }
}

fn open(adapter: &Adapter, request: GpuRequest) -> Result<(Gpu, Arc<dyn Context>), Fault> {
    let (root, device) = (Node::this_machine(), &adapter.at.device);
    let mut gpus = list(request)?;
    gpus.retain(|gpu| fits(gpu, request.choice));
    let own = AdapterSite::new(root.clone(), device);
    let direct = adapter.context.data_direct_path().and_then(|path| BusId::parse(path.rsplit('/').next()?));
    let direct = direct.map(|function| AdapterSite::data_direct(root.clone(), device, function));
    let addresses: Vec<_> = gpus.iter().map(|gpu| gpu.bus_id).collect();
    let nearest = direct.iter().chain([&own]).find_map(|site| site.nearest(&addresses));
    let id = gpus.swap_remove(nearest.unwrap_or(0));

    let direct = direct.map(|site| site.placement(id.bus_id)).filter(|placement| {
        // A Data Direct function reaches only the GPUs under its own switch.
        id.api == GpuApi::Cuda && placement.distance.is_none_or(|distance| distance <= Distance::Pxb)
    });
    let usual = direct.iter().map(|_| Registration::DataDirect);
    let usual: Vec<_> = usual.chain([Registration::DmaBuf, Registration::PeerMemory]).collect();
    let placement_for = |registration| match (&direct, registration) {
        (Some(direct), Registration::DataDirect) => direct.clone(),
        (_, _) => {
            let mut placement = own.placement(id.bus_id);
            placement.data_direct_host |= direct.is_some();
            placement.iommu_groups = direct.as_ref().and_then(|direct| direct.iommu_groups);
            placement
        }
    };

    let context = super::load(id.api)?.open(id.ordinal)?;
    let abilities = context.abilities();
    let (is_integrated, offers) =
        (abilities.integrated == Some(true), [abilities.peer_memory, abilities.dma_buf]);
    if is_integrated && !offers.contains(&Some(true)) {
        return Err(GpuFault::Unified { id }.into());
    }
    let ways = request.registration.map_or(usual.clone(), |only| vec![only]);
    let (working, refusals) = first_that_works(&context, adapter, &ways)?;
    if let Some(registration) = working {
        let placement = placement_for(registration);
        let guessed = addresses.len() > 1 && placement.distance.is_none();
        return Ok((Gpu { id, registration, refusals, placement, guessed }, context));
    }
    // If host memory fails too, the GPU is not the cause.
    adapter
        .pd
        .register(GPU_PAGE, Access::LOCAL_WRITE)
        .map_err(|error| adapter.or_memlock(error.into(), GPU_PAGE as u64))?;
    let others: Vec<_> = usual.into_iter().filter(|way| !ways.contains(way)).collect();
    let working = first_that_works(&context, adapter, &others)?.0;
    Err(Fault::from(match working {
        None if is_integrated => GpuFault::Unified { id },
        None if offers[0] == Some(false) && offers[1] != Some(true) => GpuFault::Incapable { id, refusals },
        _ => GpuFault::Unregistrable(Box::new(Unregistrable {
            placement: placement_for(ways[0]),
            id: id.clone(),
            refusals,
            peer_module_loaded: gpu::has_peer_memory_module(&root),
            working,
        })),
    }))
}

/// Registers one page by each of `ways` until one works. Also returns why those before it did not.
fn first_that_works(
    context: &Arc<dyn Context>,
    adapter: &Adapter,
    ways: &[Registration],
) -> Result<(Option<Registration>, Vec<Refusal>), Fault> {
    // An EFA device refuses the rights of operations that it lacks.
    let access = match adapter.reliable_service() {
        Service::Srd => Access::LOCAL_WRITE,
        _ => Access::REMOTE_WRITE | Access::REMOTE_READ,
    };
    let (mut refusals, page) = (Vec::new(), (GPU_PAGE, access));
    for &way in ways {
        match Allocation::registered(context, &adapter.pd, way, page)? {
            Ok(_) => return Ok((Some(way), refusals)),
            Err(refusal) => refusals.push(refusal),
        }
    }
    Ok((None, refusals))
}
