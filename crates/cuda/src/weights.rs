//! Reads matrices an N tile at a time, packs them and puts them where a program has them.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use dalsegno_plan::{Matrix, MatrixId, Plan, Rows};

use crate::driver::{Address, Context, Result};
use crate::layout::{Format, RowOf, TILE_ROWS, UNIT_COLUMNS};
use crate::offload::HostLayout;
use crate::parallel;

/// Rows that are packed together. A packed matrix is padded to a whole number of N tiles.
pub const N_TILE_ROWS: usize = 8 * TILE_ROWS;

/// Matrices of one encoding and width that the device holds as one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Stack {
    /// One after another.
    Joined(Vec<MatrixId>),
    /// A gate and an up matrix, eight rows of each in every tile.
    Gated([MatrixId; 2]),
}

impl Stack {
    pub fn ids(&self) -> &[MatrixId] {
        match self {
            Self::Joined(ids) => ids,
            Self::Gated(ids) => ids,
        }
    }

    fn matrices<'a>(&self, plan: &'a Plan) -> Vec<&'a Matrix> {
        self.ids().iter().map(|&id| &plan[id]).collect()
    }

    pub fn format(&self, plan: &Plan) -> Format {
        Format(self.matrices(plan)[0].encoding)
    }

    /// Columns that a matmul with it writes.
    pub fn outputs(&self, plan: &Plan) -> usize {
        match self {
            Self::Joined(ids) => ids.iter().map(|&id| plan[id].rows).sum(),
            Self::Gated([gate, _]) => plan[*gate].rows,
        }
    }

    pub fn n_tiles(&self, plan: &Plan) -> usize {
        self.matrices(plan).iter().map(|matrix| matrix.rows).sum::<usize>().div_ceil(N_TILE_ROWS)
    }

    pub fn n_tile_bytes(&self, plan: &Plan) -> usize {
        let units = self.matrices(plan)[0].columns.div_ceil(UNIT_COLUMNS);
        N_TILE_ROWS / TILE_ROWS * units * self.format(plan).unit_bytes()
    }

    pub fn bytes(&self, plan: &Plan) -> usize {
        self.n_tiles(plan) * self.n_tile_bytes(plan)
    }

    /// Which matrix, and which of its rows, a packed row holds. `None` for padding.
    fn source(&self, matrices: &[&Matrix], packed: usize) -> Option<(usize, usize)> {
        if let Self::Gated(_) = self {
            let row = packed / TILE_ROWS * 8 + packed % 8;
            return (row < matrices[0].rows).then_some((packed / 8 % 2, row));
        }
        let mut row = packed;
        for (index, matrix) in matrices.iter().enumerate() {
            if row < matrix.rows {
                return Some((index, row));
            }
            row -= matrix.rows;
        }
        None
    }

    /// Reorders items for the matrices' rows, such as their biases, like the packed rows.
    pub fn arrange<T: Copy + Default>(&self, plan: &Plan, items: &[T]) -> Vec<T> {
        let matrices = self.matrices(plan);
        let start = |index: usize| matrices[..index].iter().map(|matrix| matrix.rows).sum::<usize>();
        (0..self.n_tiles(plan) * N_TILE_ROWS)
            .map(|packed| self.source(&matrices, packed).map_or(T::default(), |(index, row)| items[start(index) + row]))
            .collect()
    }
}

/// Packs the stacks that stay on the card, and sends them there.
pub fn send(context: &Context, plan: &Plan, stacks: &HashMap<Stack, Address>) -> Result<()> {
    let n_tiles: Vec<_> = (stacks.iter())
        .flat_map(|(stack, &address)| (0..stack.n_tiles(plan)).map(move |n_tile| (stack, address, n_tile)))
        .collect();
    let sent = parallel::map(&n_tiles, |packer: &mut Packer, &(stack, address, n_tile)| {
        let bytes = packer.pack(plan, stack, n_tile)?;
        context.enter()?;
        context.write(address + (n_tile * bytes.len()) as Address, bytes)
    });
    sent.map(drop)
}

/// Packs the offloaded stacks into their host memory.
pub fn pack(plan: &Plan, layout: &HostLayout, mut rest: &mut [u8]) -> Result<()> {
    let mut n_tiles = Vec::new();
    for (stack, _) in &layout.stacks {
        let own = rest.split_off_mut(..stack.bytes(plan)).expect("the stacks lie end to end");
        let places = own.chunks_exact_mut(stack.n_tile_bytes(plan)).map(Mutex::new);
        n_tiles.extend(places.enumerate().map(|(n_tile, place)| (stack, n_tile, place)));
    }
    let packed = parallel::map(&n_tiles, |packer: &mut Packer, (stack, n_tile, place)| {
        let bytes = packer.pack(plan, stack, *n_tile)?;
        place.lock().unwrap_or_else(PoisonError::into_inner).copy_from_slice(bytes);
        Ok(())
    });
    packed.map(drop)
}

/// A thread's reusable buffers.
#[derive(Default)]
struct Packer {
    rows: Vec<Rows>,
    words: Vec<u32>,
}

impl Packer {
    fn pack(&mut self, plan: &Plan, stack: &Stack, n_tile: usize) -> Result<&[u8]> {
        let matrices = stack.matrices(plan);
        let sources: Vec<_> = (0..N_TILE_ROWS).map(|row| stack.source(&matrices, n_tile * N_TILE_ROWS + row)).collect();
        self.rows.resize_with(matrices.len().max(self.rows.len()), Rows::default);
        let mut firsts = vec![0; matrices.len()];
        for (index, matrix) in matrices.iter().enumerate() {
            let mut wanted = sources.iter().flatten().filter(|source| source.0 == index).map(|source| source.1);
            if let Some(first) = wanted.next() {
                firsts[index] = first;
                matrix.source.read(first..wanted.next_back().unwrap_or(first) + 1, &mut self.rows[index])?;
            }
        }
        let rows: Vec<RowOf<'_>> =
            sources.iter().map(|source| source.map(|(index, row)| (&self.rows[index], row - firsts[index]))).collect();

        let (format, bytes) = (stack.format(plan), stack.n_tile_bytes(plan));
        self.words.resize(bytes / 4, 0);
        let tiles = self.words.chunks_exact_mut(bytes / 4 / (N_TILE_ROWS / TILE_ROWS));
        for (rows, tile) in rows.chunks_exact(TILE_ROWS).zip(tiles) {
            format.pack_tile(rows, matrices[0].columns, tile);
        }
        Ok(bytemuck::cast_slice(&self.words))
    }
}
