//! The one allocation that holds all resident weights.
//!
//! The driver rounds an allocation up to 2 MiB, which would add a sixth to a small model whose stacks each had their own.

use crate::driver::Address;

/// Of every part. Kernels need 16 bytes, and run best from the start of a cache line.
const ALIGNMENT: usize = 4 << 10;

pub struct Arena {
    start: Address,
    taken: usize,
}

impl Arena {
    /// Over an allocation of the [`bytes`](Self::bytes) that a dry run has found.
    pub fn new(allocation: Address) -> Self {
        Self { start: allocation.next_multiple_of(ALIGNMENT as Address), taken: 0 }
    }

    pub fn take(&mut self, bytes: usize) -> Address {
        let address = self.start + self.taken as Address;
        self.taken += bytes.next_multiple_of(ALIGNMENT);
        address
    }

    /// The size of an allocation that holds all that has been taken, wherever it starts. It is never zero.
    pub fn bytes(&self) -> usize {
        self.taken + ALIGNMENT
    }
}
