//! Chooses the back end. `auto` ends on the CPU wherever the GPU cannot be used, and says why; `cuda` never does.

use std::str::FromStr;

use dalsegno_cpu::{CpuBackend, CpuOptions};
use dalsegno_cuda::{CudaBackend, CudaOptions, Gpu, Unavailable};
use dalsegno_plan::{Backend, BackendError, Plan};

use crate::Home;

/// The device that the user asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// The GPU if there is one and the model fits, else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda),
            _ => Err("the devices are auto, cpu and cuda"),
        }
    }
}

/// `--device` and `--threads`.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceOptions {
    /// Where to run.
    pub device: Device,
    /// Threads of the CPU back end. `None` leaves the count to it.
    pub threads: Option<usize>,
}

/// Why a plan could not be put on a device.
#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    /// CUDA was asked for by name.
    #[error("cannot run on CUDA: {0}")]
    NoCuda(Unavailable),
    /// The back end refused the plan.
    #[error(transparent)]
    Backend(#[from] BackendError),
}

/// Compiles `plan` for the chosen device, which loads its weights.
pub fn backend(plan: &Plan, options: DeviceOptions) -> Result<Box<dyn Backend>, DeviceError> {
    match options.device {
        Device::Cpu => {}
        Device::Cuda => return cuda(plan),
        Device::Auto => match cuda(plan) {
            Ok(backend) => return Ok(backend),
            Err(DeviceError::NoCuda(reason)) if !reason.gpu_present() => tracing::debug!("using the CPU: {reason}"),
            Err(DeviceError::NoCuda(reason)) => tracing::warn!("using the CPU, not the GPU: {reason}"),
            // The CPU would fail on the same file.
            Err(error @ DeviceError::Backend(BackendError::Read(_))) => return Err(error),
            Err(DeviceError::Backend(reason)) => tracing::warn!("using the CPU, not the GPU: {reason}"),
        },
    }
    let mut cpu = CpuOptions::default();
    cpu.threads = options.threads;
    Ok(Box::new(CpuBackend::new(plan, cpu)?))
}

fn cuda(plan: &Plan) -> Result<Box<dyn Backend>, DeviceError> {
    let gpu = Gpu::probe().map_err(DeviceError::NoCuda)?;
    let mut options = CudaOptions::default();
    options.kernel_cache = Home::find().map(|home| home.kernel_cache());
    Ok(Box::new(CudaBackend::new(plan, &gpu, options)?))
}
