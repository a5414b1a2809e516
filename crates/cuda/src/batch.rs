//! Writes the tables that describe a batch to the kernels (`kernels/batch.cuh`).
//!
//! They are one block of bytes at a fixed address: a [`Header`], an [`AttentionWork`] for each geometry, and then the
//! arrays that those point to.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use dalsegno_plan::{BackendError, PAGE_TOKENS, TENTATIVE_ROWS, Window};

use crate::attention::{FOLD_QUERIES, Geometry, SPLIT_QUERIES};
use crate::driver::{Address, Result};
use crate::launch::Bucket;
use crate::recurrence::STRETCH;
use crate::store::Store;

/// The size of the block. A million pages fit beside everything else.
pub const TABLE_BYTES: usize = 16 << 20;

/// The longest window that takes split attention.
pub const SPLIT_TOKENS: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    rows: u32,
    outputs: u32,
    row: Address,
    output_row: Address,
    source_row: Address,
    recurrent: RecurrentWork,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    token: u32,
    position: u32,
    pages: Address,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct FoldRow {
    row: u32,
    position: u32,
    page: Address,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    pages: Address,
    row: u32,
    start: u32,
    tokens: u32,
    query: u32,
    piece: u32,
    slot: u32,
    stride: u32,
    unused: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Merge {
    row: u32,
    slot: u32,
    pieces: u32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AttentionWork {
    split: Address,
    merge: Address,
    fold: Address,
    fold_row: Address,
    splits: u32,
    merges: u32,
    folds: u32,
    fold_rows: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Stretch {
    state: Address,
    row: u32,
    start: u32,
    tokens: u32,
    first: u32,
    saved: i32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RecurrentWork {
    window: Address,
    stretch: Address,
    windows: u32,
    stretches: u32,
}

/// The tables' place on the device, and what their contents depend on.
pub struct Tables {
    pub address: Address,
    pub geometries: Vec<Geometry>,
    /// Pieces, over all rows, that split attention has room for.
    pub slots: usize,
}

/// What a written batch needs.
pub struct Written {
    pub bytes: usize,
    pub trunk: Bucket,
    pub outputs: usize,
    /// Whether any of those has an adapter that updates the head.
    pub head_adapted: bool,
    /// The tentative windows, at their rows in the journal.
    pub tentative: Vec<Stretch>,
}

impl Tables {
    pub fn rows(&self) -> Address {
        self.address + offset_of!(Header, rows) as Address
    }

    pub fn outputs(&self) -> Address {
        self.address + offset_of!(Header, outputs) as Address
    }

    pub fn row(&self) -> Address {
        self.address + offset_of!(Header, row) as Address
    }

    pub fn output_row(&self) -> Address {
        self.address + offset_of!(Header, output_row) as Address
    }

    pub fn source_row(&self) -> Address {
        self.address + offset_of!(Header, source_row) as Address
    }

    pub fn recurrent(&self) -> Address {
        self.address + offset_of!(Header, recurrent) as Address
    }

    pub fn work(&self, geometry: usize) -> Address {
        self.address + (size_of::<Header>() + geometry * size_of::<AttentionWork>()) as Address
    }

    /// Describes `windows` in `block`, which is then copied to the tables' address. `sources` are those of a prediction.
    pub fn write(&self, windows: &[Window<'_>], sources: &[usize], store: &Store, block: &mut [u8]) -> Result<Written> {
        let used = (self.work(self.geometries.len()) - self.address) as usize;
        let mut writer = Writer { block, address: self.address, used };
        let (mut rows, mut outputs) = (Vec::new(), Vec::new());
        let (mut split, mut fold) = (Vec::new(), Vec::new());
        let mut slots = self.slots;
        let shortest_piece = self.geometries.iter().map(Geometry::piece).min().unwrap_or(1);
        for window in windows {
            let (row, end) = (rows.len(), window.start + window.tokens.len());
            let tokens = window.tokens.iter().zip(window.positions());
            let pages = page_tables(window, store, &mut writer)?;
            let pools = writer.push(&Vec::from_iter(pages.iter().map(|table| table.address)))?;
            rows.extend(tokens.map(|(&token, position)| Row { token, position: position as u32, pages: pools }));
            outputs.extend((rows.len() - window.outputs..rows.len()).map(|row| row as u32));
            let span = Span {
                row: row as u32,
                start: window.start as u32,
                tokens: window.tokens.len() as u32,
                ..Span::zeroed()
            };
            let needed = window.tokens.len() * end.div_ceil(shortest_piece);
            if window.tokens.len() <= SPLIT_TOKENS && needed <= slots {
                slots -= needed;
                split.push((span, pages));
            } else {
                fold.push((span, pages));
            }
        }

        for (index, geometry) in self.geometries.iter().enumerate() {
            let in_pool = |windows: &[(Span, Vec<PageTable>)]| -> Vec<Span> {
                windows.iter().map(|(span, pages)| Span { pages: pages[geometry.pool].address, ..*span }).collect()
            };
            let (splits, merges) = split_spans(geometry, &in_pool(&split));
            let folds = fold_spans(geometry, &in_pool(&fold));
            let fold_rows: Vec<_> = fold.iter().flat_map(|(span, pages)| pages[geometry.pool].rows(span)).collect();
            let work = AttentionWork {
                split: writer.push(&splits)?,
                merge: writer.push(&merges)?,
                fold: writer.push(&folds)?,
                fold_row: writer.push(&fold_rows)?,
                splits: splits.len() as u32,
                merges: merges.len() as u32,
                folds: folds.len() as u32,
                fold_rows: fold_rows.len() as u32,
            };
            writer.put(self.work(index), &work);
        }
        let (row, output_row) = (writer.push(&rows)?, writer.push(&outputs)?);
        let sources = windows.iter().zip(sources).flat_map(|(window, &first)| first..first + window.tokens.len());
        let source_row = writer.push(&Vec::from_iter(sources.map(|row| row as u32)))?;
        let whole = recurrent_windows(windows, store)?;
        let saved = |window: &Stretch| Some(Stretch { row: window.saved.try_into().ok()?, saved: -1, ..*window });
        let tentative = whole.iter().filter_map(saved).collect();
        let recurrent = recurrent_work(whole, &mut writer)?;
        writer.put(
            self.address,
            &Header { rows: rows.len() as u32, outputs: outputs.len() as u32, row, output_row, source_row, recurrent },
        );
        let [split, fold] = [split, fold].map(|windows| !windows.is_empty() && !self.geometries.is_empty());
        let trunk = Bucket { split, fold, ..Bucket::holding(rows.len()) };
        Ok(Written { bytes: writer.used, trunk, outputs: outputs.len(), head_adapted: false, tentative })
    }

    /// Describes the first rows of tentative windows, as many as are `kept`, and gives the bytes that this takes.
    pub fn write_replay(&self, tentative: &[Stretch], kept: &[usize], block: &mut [u8]) -> Result<usize> {
        if tentative.len() != kept.len() || tentative.iter().zip(kept).any(|(all, &rows)| rows > all.tokens as usize) {
            return Err(BackendError::not_tentative());
        }
        let windows = tentative.iter().zip(kept).map(|(window, &rows)| Stretch { tokens: rows as u32, ..*window });
        let mut writer = Writer { block, address: self.address, used: size_of::<Header>() };
        let recurrent = recurrent_work(windows.filter(|window| window.tokens > 0).collect(), &mut writer)?;
        writer.put(self.address, &Header { recurrent, ..Header::zeroed() });
        Ok(writer.used)
    }
}

/// The pages of one pool that a window touches.
struct PageTable {
    /// Where page 0 would be listed. Kernels look up no page that is left out.
    address: Address,
    first: usize,
    pages: Vec<Address>,
}

impl PageTable {
    fn rows(&self, window: &Span) -> impl Iterator<Item = FoldRow> {
        (window.start..window.start + window.tokens).zip(window.row..).map(|(position, row)| FoldRow {
            row,
            position,
            page: self.pages[position as usize / PAGE_TOKENS - self.first],
        })
    }
}

fn page_tables(window: &Window<'_>, store: &Store, writer: &mut Writer<'_>) -> Result<Vec<PageTable>> {
    let mut tables = Vec::new();
    for (index, pool) in store.layout.pools.iter().enumerate() {
        let address = |page: usize| match window.pages.get(index).and_then(|pages| *pages.get(page)?) {
            Some(page) => Ok(store.extent(page.0)?.address),
            None => Err(BackendError::Device("the batch has a window without its pages".into())),
        };
        let touched = pool.pages(window.positions());
        let (first, pages) = (touched.start, touched.map(address).collect::<Result<Vec<_>>>()?);
        let address = writer.push(&pages)?.wrapping_sub((first * size_of::<Address>()) as Address);
        tables.push(PageTable { address, first, pages });
    }
    Ok(tables)
}

/// The windows of a model with recurrent layers.
fn recurrent_windows(windows: &[Window<'_>], store: &Store) -> Result<Vec<Stretch>> {
    let (mut whole, mut row, mut journal) = (Vec::new(), 0, 0);
    for window in windows.iter().filter(|_| !store.layout.state.is_empty()) {
        let missing = || BackendError::Device("the batch has a window without its state slot".into());
        let (state, tokens) = (store.extent(window.state.ok_or_else(missing)?.0)?.address, window.tokens.len() as u32);
        let saved = if window.tentative { journal as i32 } else { -1 };
        whole.push(Stretch { state, row, start: window.start as u32, tokens, first: 0, saved, unused: 0 });
        row += tokens;
        journal += if window.tentative { window.tokens.len() } else { 0 };
    }
    assert!(journal <= TENTATIVE_ROWS, "the batch has too many tentative rows");
    Ok(whole)
}

/// Lists the windows, longest first so that the chip's work ends together, and cuts them into stretches.
fn recurrent_work(mut whole: Vec<Stretch>, writer: &mut Writer<'_>) -> Result<RecurrentWork> {
    whole.sort_by_key(|window| std::cmp::Reverse(window.tokens));
    let cut: Vec<_> = (whole.iter())
        .flat_map(|window| (0..window.tokens).step_by(STRETCH).map(|first| Stretch { first, ..*window }))
        .collect();
    let (window, stretch) = (writer.push(&whole)?, writer.push(&cut)?);
    Ok(RecurrentWork { window, stretch, windows: whole.len() as u32, stretches: cut.len() as u32 })
}

/// Cuts short windows by queries and pieces. Each row of a window gets a slot for every piece that any of them sees.
fn split_spans(geometry: &Geometry, windows: &[Span]) -> (Vec<Span>, Vec<Merge>) {
    let (group, length) = (geometry.group as u32, geometry.piece() as u32);
    let first_piece = |position: u32| (position + 1).saturating_sub(geometry.window as u32) / length;
    let (mut spans, mut merges, mut slot) = (Vec::new(), Vec::new(), 0);
    for window in windows {
        let lowest = first_piece(window.start);
        let stride = (window.start + window.tokens - 1) / length + 1 - lowest;
        for query in (0..window.tokens * group).step_by(SPLIT_QUERIES) {
            let last = window.start + ((query + SPLIT_QUERIES as u32 - 1) / group).min(window.tokens - 1);
            let pieces = first_piece(window.start + query / group)..=last / length;
            spans.extend(pieces.map(|piece| Span { query, piece, slot: slot + piece - lowest, stride, ..*window }));
        }
        merges.extend((0..window.tokens).map(|token| {
            let (first, last) = (first_piece(window.start + token), (window.start + token) / length);
            let slot = slot + token * stride + first - lowest;
            Merge { row: window.row + token, slot, pieces: last + 1 - first, unused: 0 }
        }));
        slot += window.tokens * stride;
    }
    (spans, merges)
}

/// Cuts long windows by queries. Spans with the most keys come first, so that the chip's work ends together.
fn fold_spans(geometry: &Geometry, windows: &[Span]) -> Vec<Span> {
    let group = geometry.group as u32;
    let mut spans: Vec<_> = (windows.iter())
        .flat_map(|window| (0..window.tokens * group).step_by(FOLD_QUERIES).map(|query| Span { query, ..*window }))
        .collect();
    spans.sort_by_key(|span| std::cmp::Reverse(span.start + span.query / group));
    spans
}

struct Writer<'a> {
    block: &'a mut [u8],
    address: Address,
    used: usize,
}

impl Writer<'_> {
    /// Appends an array, and gives its address on the device.
    fn push<T: Pod>(&mut self, items: &[T]) -> Result<Address> {
        let start = self.used.next_multiple_of(16);
        self.used = start + size_of_val(items);
        let full = || BackendError::Memory("a batch holds more pages than its tables have room for".into());
        self.block.get_mut(start..self.used).ok_or_else(full)?.copy_from_slice(bytemuck::cast_slice(items));
        Ok(self.address + start as Address)
    }

    fn put<T: Pod>(&mut self, at: Address, item: &T) {
        self.block[(at - self.address) as usize..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(item));
    }
}
