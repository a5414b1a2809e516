//! How much host memory can be pinned. Linux pins all that it has, but under WSL2 it may be as little as 1 GiB.

use std::sync::Arc;

use dalsegno_plan::BackendError;

use crate::driver::{Context, PinnedMemory};

/// The sizes that are tried, in MiB. A host that pins the first is taken to have no limit.
const TRIALS: [usize; 6] = [2048, 1536, 1024, 768, 512, 256];

/// The most that a model may pin, as found by trials of up to `room` bytes.
pub fn pin_limit(context: &Arc<Context>, room: usize) -> usize {
    let limit = limit_by(room, |bytes| PinnedMemory::new(context, bytes).is_ok());
    if limit < usize::MAX {
        tracing::warn!(
            "only {} MiB of weights can be pinned in host memory, as is usual under WSL2, so a model may get a shorter \
             context on the GPU, or not run there",
            limit >> 20
        );
    }
    limit
}

fn limit_by(room: usize, pins: impl Fn(usize) -> bool) -> usize {
    let trials = TRIALS.map(|mebibytes| (mebibytes << 20).min(room));
    if room == 0 || pins(trials[0]) {
        return usize::MAX;
    }
    // The limit is on the sum, and other models pin their tables too.
    trials.into_iter().find(|&bytes| bytes < trials[0] && pins(bytes)).map_or(0, |bytes| bytes / 4 * 3)
}

/// The error for a model with so many bytes of weights on the card, and so many that had to be pinned.
pub fn cannot_pin(resident: usize, offloaded: usize, cause: &str) -> BackendError {
    let [resident, offloaded] = [resident, offloaded].map(|bytes| bytes.div_ceil(1 << 20));
    BackendError::Memory(format!(
        "the weights take {} MiB, the GPU has room for {resident} MiB of them beside its caches, and the host cannot pin \
         the other {offloaded} MiB ({cause}); `--device cpu` runs the model without the GPU",
        resident + offloaded
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trials_stay_within_the_room_and_find_a_limit_that_the_host_keeps() {
        let found = |room: usize, limit: usize| {
            limit_by(room << 20, |bytes| {
                assert!(0 < bytes && bytes <= room << 20);
                bytes <= limit << 20
            })
        };
        assert_eq!([found(16_000, 8000), found(900, 1000), found(0, 0)], [usize::MAX; 3]);
        assert_eq!([found(16_000, 1100), found(900, 600), found(16_000, 0)], [768 << 20, 384 << 20, 0]);
    }

    #[test]
    #[ignore = "needs an NVIDIA GPU"]
    fn gpu_a_trial_finds_no_limit_on_linux() {
        let context = Context::open(crate::Gpu::probe().unwrap().device).unwrap();
        assert_eq!(pin_limit(&context, 300 << 20), usize::MAX);
    }
}
