//! The `--cache-*` options of `serve`.

use std::path::PathBuf;

use dalsegno_runtime::settings::{Settings, Size};
use dalsegno_runtime::{CacheOptions, Home, StateForm};

#[derive(clap::Args)]
pub struct CacheArgs {
    /// Where computed prompts are kept between runs [default: cache in $DALSEGNO_HOME, or ~/.cache/dalsegno]
    #[arg(long, env = "DALSEGNO_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,

    /// Host memory that each model may keep computed prompts in; 0 keeps none in memory [default: 4G]
    #[arg(long, env = "DALSEGNO_CACHE_MEMORY", value_name = "SIZE")]
    cache_memory: Option<Size>,

    /// The most that the folder takes, for all models together; 0 keeps prompts off the disk [default: 16G]
    #[arg(long, env = "DALSEGNO_CACHE_DISK", value_name = "SIZE")]
    cache_disk: Option<Size>,

    /// How recurrent state is stored on disk; all but f32 are smaller and can change a reply [default: f32]
    #[arg(long, env = "DALSEGNO_CACHE_STATE", value_name = "f32|bf16|int16|int8")]
    cache_state: Option<StateForm>,
}

impl CacheArgs {
    pub fn options(self, file: &Settings) -> CacheOptions {
        let default = CacheOptions::default();
        CacheOptions {
            dir: cache_dir(self.cache_dir, file),
            memory: self.cache_memory.or(file.cache_memory).map_or(default.memory, |size| size.0),
            disk: self.cache_disk.or(file.cache_disk).map_or(default.disk, |size| size.0),
            state: self.cache_state.or(file.cache_state).unwrap_or(default.state),
        }
    }
}

/// The folder that was given, else that of the settings, else the default. A user without a home has none.
pub fn cache_dir(given: Option<PathBuf>, file: &Settings) -> Option<PathBuf> {
    given.or_else(|| file.cache_dir.clone()).or_else(|| Some(Home::find()?.cache_dir().into()))
}
