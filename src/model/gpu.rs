//! GPU memory: which GPU the user asks for, the one that a host has opened, and why none could be used.

use super::{Pair, PcieCause, PcieLink};
use crate::name::Name;
use crate::units::bytes;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// A PCI address. Drivers and sysfs differ in its case and in the width of its domain, so it is parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct BusId {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl BusId {
    /// Takes `DOMAIN:BUS:DEVICE.FUNCTION` in hexadecimal. The domain and the function may be left out.
    pub fn parse(text: &str) -> Option<Self> {
        let hex = |part: &str, most: u32| {
            u32::from_str_radix(part, 16).ok().filter(|&value| value <= most && !part.starts_with('+'))
        };
        let (rest, function) = text.trim().split_once('.').unwrap_or((text.trim(), "0"));
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        Some(Self {
            domain: hex(domain, u32::MAX)?,
            bus: hex(bus, 0xff)? as u8,
            device: hex(device, 0x1f)? as u8,
            function: hex(function, 7)? as u8,
        })
    }
}

/// As sysfs writes it.
impl fmt::Display for BusId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.device, self.function)
    }
}

impl From<BusId> for String {
    fn from(id: BusId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for BusId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("expected a PCI address")
    }
}

/// The value of `--gpu`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GpuChoice {
    #[default]
    None,
    Ordinal(u16),
    BusId(BusId),
    Nearest,
}

impl GpuChoice {
    pub fn is_none(&self) -> bool {
        *self == Self::None
    }

    /// The arguments that make these choices, each after a space.
    pub fn arguments(Pair { local, remote }: Pair<Self>) -> String {
        let gpu = (!local.is_none()).then(|| format!(" --gpu {local}"));
        gpu.into_iter().chain((remote != local).then(|| format!(" --remote-gpu {remote}"))).collect()
    }
}

impl FromStr for GpuChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "none" => Ok(Self::None),
            "nearest" => Ok(Self::Nearest),
            text => (text.parse().ok().map(Self::Ordinal).or(BusId::parse(text).map(Self::BusId)))
                .ok_or("expected one GPU's number, a bus id such as 0000:18:00.0, `nearest` or `none`"),
        }
    }
}

impl fmt::Display for GpuChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Ordinal(ordinal) => ordinal.fmt(f),
            Self::BusId(id) => id.fmt(f),
            Self::Nearest => f.write_str("nearest"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GpuApi {
    Cuda,
    Rocm,
}

impl fmt::Display for GpuApi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["CUDA", "ROCm"][*self as usize])
    }
}

/// Whose memory an end used, as reports say it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MemoryName {
    Host,
    Cuda,
    Rocm,
    /// A kind that only a later version has.
    #[serde(other)]
    Other,
}

impl From<GpuApi> for MemoryName {
    fn from(api: GpuApi) -> Self {
        if api == GpuApi::Cuda { Self::Cuda } else { Self::Rocm }
    }
}

impl fmt::Display for MemoryName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["host", "cuda", "rocm", "other"][*self as usize])
    }
}

/// A way of registering GPU memory with an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Registration {
    DataDirect,
    DmaBuf,
    /// A dma-buf that is mapped through the GPU's PCIe window, where the GPU has another way to the CPU too.
    DmaBufPcie,
    PeerMemory,
}

impl fmt::Display for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["Data Direct", "dma-buf", "dma-buf over PCIe", "peer memory"][*self as usize])
    }
}

/// Where one end's buffers are, as a plan says it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuMemory {
    pub api: GpuApi,
    pub ordinal: u16,
    pub registration: Registration,
}

/// Which GPU to open. What is `None` is found by trial; perftest's flags leave nothing open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GpuRequest {
    pub choice: GpuChoice,
    pub api: Option<GpuApi>,
    pub registration: Option<Registration>,
}

impl From<GpuChoice> for GpuRequest {
    fn from(choice: GpuChoice) -> Self {
        Self { choice, api: None, registration: None }
    }
}

/// How far a GPU is from an adapter, nearest first, under the names that NCCL uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Distance {
    Pix,
    Pxb,
    P2c,
    Phb,
    Sys,
}

impl Distance {
    pub fn meaning(self) -> &'static str {
        match self {
            Self::Pix => "under one PCIe switch",
            Self::Pxb => "across PCIe switches",
            Self::P2c => "through the GPU's own link to the CPU",
            Self::Phb => "through the CPU",
            Self::Sys => "across NUMA nodes",
        }
    }

    /// Whether traffic passes a CPU that is not built to carry it.
    pub fn is_far(self) -> bool {
        self >= Self::Phb
    }
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["PIX", "PXB", "P2C", "PHB", "SYS"][*self as usize])
    }
}

/// What sysfs says about the way between one GPU and one adapter. `None` means unknown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Placement {
    pub distance: Option<Distance>,
    /// The active adapter that is nearest to the GPU, if the one in use is far and this one is nearer.
    pub nearer_adapter: Option<Name>,
    /// Likewise, the GPU that is nearest to the adapter.
    pub nearer_gpu: Option<BusId>,
    /// The adapter's narrowest link towards the GPU, where that way avoids the adapter's link to the CPU.
    pub adapter_link: Option<(PcieLink, PcieCause)>,
    /// The GPU's narrowest link towards the adapter, as it runs now. An idle GPU slows its link down.
    pub gpu_link: Option<(PcieLink, PcieCause)>,
    /// The best that both ends of `gpu_link` can do.
    pub best_gpu_link: Option<PcieLink>,
    /// The bridges between the two on which ACS redirects traffic to the CPU.
    pub redirecting: Vec<Name>,
    /// The ACS settings of a bridge between the two could not be read, which takes root.
    pub acs_unread: bool,
    pub iommu_translates: bool,
    /// The IOMMU groups of the GPU and of the adapter's Data Direct function.
    pub iommu_groups: Option<[u32; 2]>,
    /// The size of the PCIe window onto the GPU's memory, which NVIDIA calls BAR1.
    pub bar_bytes: Option<u64>,
    pub virtual_machine: bool,
    /// The host has Data Direct functions, and so needs ACS settings of its own.
    pub data_direct_host: bool,
    /// The GPU has a link of its own to the CPU, as on Grace.
    pub coherent: bool,
}

/// A GPU as its driver lists it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuId {
    pub api: GpuApi,
    pub ordinal: u16,
    pub bus_id: Option<BusId>,
    pub model: Option<String>,
}

/// Shows only numbers, so it may go into a fix.
impl fmt::Display for GpuId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}", self.ordinal)?;
        self.bus_id.map_or(Ok(()), |id| write!(f, " ({id})"))
    }
}

/// A way of registering that was tried and failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub registration: Registration,
    pub text: String,
    /// From the adapter's driver. `None` if the GPU's driver did not export the memory.
    pub errno: Option<i32>,
}

/// A GPU whose memory an adapter has registered in a trial.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub id: GpuId,
    pub registration: Registration,
    /// The ways that were tried first.
    pub refusals: Vec<Refusal>,
    pub placement: Placement,
    /// The GPU was to be the nearest of several, and sysfs does not say which that is.
    pub guessed: bool,
}

impl Gpu {
    pub fn memory(&self) -> GpuMemory {
        GpuMemory { api: self.id.api, ordinal: self.id.ordinal, registration: self.registration }
    }

    /// Which GPU this is, how its memory is registered, and how far it is from the adapter.
    pub fn describe(&self) -> String {
        let facts = [
            Some(self.id.to_string()),
            self.id.model.clone(),
            Some(format!("{} through {}", self.id.api, self.registration)),
            self.placement.distance.map(|distance| format!("{distance} ({})", distance.meaning())),
        ];
        facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

/// The evidence about a GPU whose memory no way has registered, while host memory registers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unregistrable {
    pub id: GpuId,
    pub refusals: Vec<Refusal>,
    pub placement: Placement,
    pub peer_module_loaded: bool,
    /// A way that works, although another was asked for.
    pub working: Option<Registration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum GpuFault {
    /// `errors` are the dynamic loader's own words.
    #[error("no GPU driver's library loads")]
    NoLibrary { errors: Vec<String> },
    /// `hidden_by` is the variable, with its value, that limits which GPUs the process sees.
    #[error("{text}")]
    Driver { api: GpuApi, code: i32, text: String, hidden_by: Option<String>, has_nodes: bool },
    #[error("the GPU driver gave no answer in {seconds} s")]
    Silent { seconds: u64 },
    #[error("there is no GPU {choice}")]
    NoSuchGpu { choice: GpuChoice, present: Vec<GpuId>, hidden_by: Option<String> },
    /// The GPU has no memory of its own, so its programs send from the host's.
    #[error("{id} shares the host's memory")]
    Unified { id: GpuId },
    #[error("{id} offers neither GPUDirect RDMA nor dma-buf")]
    Incapable { id: GpuId, refusals: Vec<Refusal> },
    #[error("the memory of {} cannot be registered", .0.id)]
    Unregistrable(Box<Unregistrable>),
    /// A way that has worked fails for `wanted` bytes. `largest` is the most that it still takes.
    #[error("{} of GPU memory cannot be registered", bytes(*wanted))]
    BarFull { wanted: u64, largest: Option<u64>, refusal: Refusal, bar_bytes: Option<u64> },
    #[error("a fault of GPU memory that only a later version can describe")]
    #[serde(other)]
    Unknown,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bus_id_is_the_same_however_a_tool_spells_it() {
        for text in ["0000:3b:00.0", "00000000:3B:00.0", "3b:00.0", "3B:00", " 0:3b:0.0\n"] {
            assert_eq!(text.parse::<GpuChoice>().unwrap().to_string(), "0000:3b:00.0");
        }
        assert_eq!(BusId::parse("0009:01:00.0").unwrap().to_string(), "0009:01:00.0");
        for text in ["", "-1", "0,1", "3b", "100:00.0", "3b:20.0", "3b:00.8", "0:0:3b:00.0", "70000", "all"] {
            assert!(text.parse::<GpuChoice>().is_err(), "{text}");
        }
    }
}
