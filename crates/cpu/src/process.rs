//! This process's own memory: how much of it is resident, and when the allocator gives freed memory back.

use std::fs::read_to_string;

use crate::machine::field;

/// Bytes of this process that are in main memory.
#[derive(Clone, Copy, Debug)]
pub struct Resident {
    /// At this moment.
    pub now: usize,
    /// The most since it started.
    pub peak: usize,
}

/// `None` where the system is not Linux.
pub fn resident() -> Option<Resident> {
    let status = read_to_string("/proc/self/status").ok()?;
    let bytes = |key| Some(field(&status, key)?.parse::<usize>().ok()? << 10);
    Some(Resident { now: bytes("VmRSS:")?, peak: bytes("VmHWM:")? })
}

/// Has large blocks go back to the system as they are freed. Left to itself, glibc keeps up to 64 MiB of them in each
/// of many heaps, which is a little faster.
pub fn free_promptly() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (parameter, value) in [(libc::M_MMAP_THRESHOLD, 256 << 10), (libc::M_TRIM_THRESHOLD, 1 << 20)] {
        // SAFETY: it takes the allocator's lock, and only moves a threshold.
        unsafe { libc::mallopt(parameter, value) };
    }
}

/// Gives the gaps in the heap back to the system. Parsing or dropping a tokenizer leaves many.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}
