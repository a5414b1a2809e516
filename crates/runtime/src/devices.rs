//! The list of devices. No other code depends on a GPU back end's crate.
//!
//! `--device auto` takes each GPU that works, and then the CPU. A device that is asked for by name is the only one.

use std::str::FromStr;
use std::sync::Arc;

use dalsegno_cpu::Cpu;
use dalsegno_cuda::{Cuda, Gpu};
use dalsegno_plan::{BackendError, Device};

use crate::Home;
use crate::fingerprint::fingerprint;

const CPU: &str = "cpu";

/// The back ends for GPUs, in order of preference.
const GPU_BACKENDS: [GpuBackend; 1] = [GpuBackend { name: "cuda", title: "CUDA", probe: probe_cuda }];

/// The back ends' crates, each with the hash of its sources.
pub(crate) const BACKEND_SOURCES: [(&str, &str); 2] =
    [("dalsegno-cpu", dalsegno_cpu::SOURCE_HASH), ("dalsegno-cuda", dalsegno_cuda::SOURCE_HASH)];

struct GpuBackend {
    /// As `--device` spells it, and as a sentence does.
    name: &'static str,
    title: &'static str,
    probe: fn() -> Result<Arc<dyn Device>, ProbeError>,
}

struct ProbeError {
    reason: String,
    /// Whether the machine has such a GPU at all, so that the reason is worth a warning.
    is_present: bool,
}

fn probe_cuda() -> Result<Arc<dyn Device>, ProbeError> {
    let gpu =
        Gpu::probe().map_err(|error| ProbeError { reason: error.to_string(), is_present: error.gpu_present() })?;
    let opened = Cuda::open(gpu, Home::find().map(|home| home.kernel_cache()));
    Ok(Arc::new(opened.map_err(|error| ProbeError { reason: error.to_string(), is_present: true })?))
}

/// A GPU that need not exist, for tests of planning.
#[cfg(test)]
pub(crate) fn described_gpu(memory: dalsegno_plan::MemoryKind, link_bandwidth: f64) -> Arc<dyn Device> {
    Arc::new(Cuda::described(memory, link_bandwidth))
}

/// The same on a host where a model may pin only so many bytes.
#[cfg(test)]
pub(crate) fn described_gpu_pinning(capacity: usize, link_bandwidth: f64, bytes: usize) -> Arc<dyn Device> {
    Arc::new(Cuda::described(dalsegno_plan::MemoryKind::Dedicated { capacity }, link_bandwidth).with_pin_limit(bytes))
}

/// `--device`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// A GPU if there is one, unless so little of the model fits on it that the CPU serves an agent better.
    #[default]
    Auto,
    /// The device of this name, or an error.
    Named(&'static str),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        if name == "auto" {
            return Ok(Self::Auto);
        }
        let mut names = GPU_BACKENDS.iter().map(|backend| backend.name).chain([CPU]);
        names.find(|known| *known == name).map(Self::Named).ok_or("the devices are auto, cpu and cuda")
    }
}

/// `--device`, `--threads`, `--memory` and `--device-memory`.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceOptions {
    /// Where to run.
    pub choice: DeviceChoice,
    /// Threads of the CPU back end. `None` leaves the count to it.
    pub threads: Option<usize>,
    /// Bytes of main memory for the whole process. `None` goes by what is free.
    pub host_memory: Option<u64>,
    /// The same for each GPU.
    pub device_memory: Option<u64>,
}

/// Why a plan could not be put on a device.
#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    /// A device that was asked for by name cannot be used.
    #[error("cannot run on {0}: {1}")]
    Unavailable(&'static str, String),
    /// The back end refused the plan.
    #[error(transparent)]
    Backend(#[from] BackendError),
}

/// This machine's processor.
pub fn cpu(threads: Option<usize>) -> Cpu {
    let experts_folder = Home::find().map(|home| home.experts_dir());
    Cpu { threads, instructions: None, experts_folder, build: fingerprint() }
}

impl DeviceOptions {
    /// Opens the devices that models may run on, in order of preference. There is at least one.
    pub(crate) fn probe(&self) -> Result<Vec<Arc<dyn Device>>, DeviceError> {
        let is_allowed = |name| [DeviceChoice::Auto, DeviceChoice::Named(name)].contains(&self.choice);
        let mut devices = Vec::new();
        for backend in GPU_BACKENDS.iter().filter(|backend| is_allowed(backend.name)) {
            match (backend.probe)() {
                Ok(device) => devices.push(device),
                Err(error) if self.choice != DeviceChoice::Auto => {
                    return Err(DeviceError::Unavailable(backend.title, error.reason));
                }
                Err(error) if error.is_present => tracing::warn!("using the CPU, not the GPU: {}", error.reason),
                Err(error) => tracing::info!("using the CPU: {}", error.reason),
            }
        }
        if is_allowed(CPU) {
            devices.push(Arc::new(cpu(self.threads)));
        }
        Ok(devices)
    }
}
