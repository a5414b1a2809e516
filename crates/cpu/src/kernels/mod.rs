//! The inner loops. Each gives the bits of its statement in [`dalsegno_plan::scalar`], for any number of rows.

pub mod float;
pub mod piece;
pub mod quantized;
mod tile;

use bytemuck::{Pod, Zeroable};

use crate::weights::STRIP;

/// One row's products with a strip.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Sums(pub [f32; STRIP]);
