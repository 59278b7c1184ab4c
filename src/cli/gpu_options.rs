//! `--gpu` and `--remote-gpu`, which put a test's buffers in GPU memory.

use super::Usage;
use crate::bench::Settings;
use crate::model::gpu::{GpuApi, GpuChoice, GpuMemory, Registration};
use crate::model::{Memory, MemoryKinds, Pair, Role};
use clap::Args;

#[derive(Args)]
#[command(next_help_heading = "Memory")]
pub struct GpuOptions {
    /// Put the buffers in this GPU's memory, at both ends: its number, its bus id, `nearest` to the adapter,
    /// or `none` [default: host memory]
    #[arg(long, value_name = "GPU")]
    gpu: Option<GpuChoice>,
    /// The same for the other end alone [default: as --gpu]
    #[arg(long, value_name = "GPU")]
    remote_gpu: Option<GpuChoice>,
}

impl GpuOptions {
    pub fn choices(&self) -> Pair<GpuChoice> {
        Pair { local: self.gpu.unwrap_or_default(), remote: self.remote_gpu.or(self.gpu).unwrap_or_default() }
    }

    /// Whether the user has said anything about GPUs, if only `none`.
    pub fn is_given(&self) -> bool {
        self.gpu.or(self.remote_gpu).is_some()
    }

    /// Refuses settings that no GPU could run, before any is opened.
    pub fn admit(&self, settings: &Settings) -> Result<(), Usage> {
        let any = GpuMemory { api: GpuApi::Cuda, ordinal: 0, registration: Registration::DmaBuf };
        let (choices, usual) = (self.choices(), settings.features.memory.of(Role::Client));
        if !choices.any(|choice| choice.is_none()) && usual == Memory::HugePages {
            return Err(Usage("--use-hugepages is for host memory, and both ends are to use a GPU's".into()));
        }
        let Pair { local, remote } =
            choices.map(|choice| if choice.is_none() { usual } else { Memory::Gpu(any) });
        settings.clone().in_memory(MemoryKinds::new(local, remote)).check().map_err(Usage)
    }
}
