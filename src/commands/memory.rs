//! `--memory` and `--device-memory`, which `serve` keeps within and `show` measures a model against.

use dalsegno_runtime::MemoryOptions;

use super::serve::settings::Settings;
use super::size::Size;

#[derive(clap::Args)]
pub struct MemoryArgs {
    /// The most main memory that the whole server takes, as in 8G [default: 7/8 of what is free, within the container's limit]
    #[arg(long, env = "DALSEGNO_MEMORY", value_name = "SIZE")]
    memory: Option<Size>,

    /// The most GPU memory that the whole server takes [default: what is free]
    #[arg(long, env = "DALSEGNO_DEVICE_MEMORY", value_name = "SIZE")]
    device_memory: Option<Size>,
}

impl MemoryArgs {
    pub fn options(&self, file: &Settings) -> MemoryOptions {
        let bytes = |given: Option<Size>, file| given.or(file).map(|size| size.0);
        MemoryOptions { host: bytes(self.memory, file.memory), device: bytes(self.device_memory, file.device_memory) }
    }
}
