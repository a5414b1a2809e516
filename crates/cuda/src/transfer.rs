//! Moves pages and state slots between the device and ordinary host memory.
//!
//! The bytes pass through two pinned buffers in turn: the bus works on one while the host works on the other. Copies
//! are queued behind the batches, and have ended when a call returns.

use std::ops::Range;
use std::sync::Arc;

use dalsegno_plan::BackendError;

use crate::driver::{Address, Context, HostMemory, Result, Stream};

const BUFFER_BYTES: usize = 4 << 20;

/// Consecutive bytes on the device.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub address: Address,
    pub bytes: usize,
}

/// The copies that fill or drain a buffer once: where each is on the device, and where in the buffer.
type Round = Vec<(Address, Range<usize>)>;

pub struct Transfer {
    context: Arc<Context>,
    buffers: [HostMemory; 2],
}

impl Transfer {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let buffers = [HostMemory::new(context, BUFFER_BYTES)?, HostMemory::new(context, BUFFER_BYTES)?];
        Ok(Self { context: context.clone(), buffers })
    }

    pub fn read(&mut self, stream: &Stream, extents: &[Extent], bytes: &mut [u8]) -> Result<()> {
        self.context.enter()?;
        let rounds = rounds(extents, bytes.len(), BUFFER_BYTES)?;
        let mut chunks = bytes.chunks_mut(BUFFER_BYTES);
        for index in 0..=rounds.len() {
            let [filling, filled] = &mut self.buffers;
            for (address, range) in rounds.get(index).into_iter().flatten() {
                stream.download(*address, filling, range.clone())?;
            }
            if index > 0
                && let Some(chunk) = chunks.next()
            {
                chunk.copy_from_slice(&filled.bytes()[..chunk.len()]);
            }
            stream.finish()?;
            self.buffers.reverse();
        }
        Ok(())
    }

    pub fn write(&mut self, stream: &Stream, extents: &[Extent], bytes: &[u8]) -> Result<()> {
        self.context.enter()?;
        for (round, chunk) in rounds(extents, bytes.len(), BUFFER_BYTES)?.into_iter().zip(bytes.chunks(BUFFER_BYTES)) {
            self.buffers[0].bytes()[..chunk.len()].copy_from_slice(chunk);
            stream.finish()?;
            for (address, range) in round {
                stream.upload(address, &self.buffers[0], range)?;
            }
            self.buffers.reverse();
        }
        stream.finish()
    }
}

/// Lays extents end to end, which must make `length` bytes, and cuts them at every multiple of `buffer`.
fn rounds(extents: &[Extent], length: usize, buffer: usize) -> Result<Vec<Round>> {
    let total = extents.iter().map(|extent| extent.bytes).sum();
    if total != length {
        return Err(BackendError::transfer(total, length));
    }
    let (mut rounds, mut offset) = (vec![Round::new(); length.div_ceil(buffer)], 0);
    for &Extent { mut address, mut bytes } in extents {
        while bytes > 0 {
            let (start, count) = (offset % buffer, bytes.min(buffer - offset % buffer));
            rounds[offset / buffer].push((address, start..start + count));
            (address, bytes, offset) = (address + count as Address, bytes - count, offset + count);
        }
    }
    Ok(rounds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extents_are_cut_where_a_buffer_is_full() {
        let extents = [Extent { address: 100, bytes: 3 }, Extent { address: 500, bytes: 14 }];
        let expected = [vec![(100, 0..3), (500, 3..8)], vec![(505, 0..8)], vec![(513, 0..1)]];
        assert_eq!(rounds(&extents, 17, 8).unwrap(), expected);
        assert!(rounds(&extents, 16, 8).is_err());
    }
}
