//! What the commands that run a model share: the device options, and finding MODEL.

use std::num::NonZeroUsize;
use std::path::Path;

use dalsegno_runtime::{Device, DeviceOptions, Located};

use super::pull;

/// Finds MODEL. A hub id that the cache lacks is downloaded, with a progress bar.
pub fn locate(model: impl AsRef<Path>) -> anyhow::Result<Located> {
    Ok(dalsegno_runtime::locate(model, pull::resolve)?)
}

/// Where a model runs.
#[derive(clap::Args, Clone, Debug)]
pub struct DeviceArgs {
    /// Where to run; auto takes an NVIDIA GPU if there is one and the model fits [default: auto]
    #[arg(long, env = "DALSEGNO_DEVICE", value_name = "auto|cpu|cuda")]
    pub device: Option<Device>,

    /// CPU threads, which never change a reply [default: one for each physical core]
    #[arg(long, env = "DALSEGNO_THREADS", value_name = "N")]
    pub threads: Option<NonZeroUsize>,
}

impl DeviceArgs {
    /// The choice, with defaults filled in.
    pub fn options(&self) -> DeviceOptions {
        DeviceOptions {
            device: self.device.unwrap_or_default(),
            threads: self.threads.map(NonZeroUsize::get),
            limits: None,
        }
    }
}
