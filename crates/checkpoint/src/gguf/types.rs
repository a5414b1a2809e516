//! GGUF's numbers for weight types.

use dalsegno_plan::Float;

use crate::indices;
use crate::tensor::{Storage, count};
use crate::unpack::{FLOATS, GGML_TYPES, float_name};

pub(super) fn storage(id: u32) -> Storage {
    match id {
        0 => Storage::Float(Float::F32),
        1 => Storage::Float(Float::F16),
        30 => Storage::Float(Float::Bf16),
        _ => match GGML_TYPES.iter().find(|kind| kind.id == id) {
            Some(kind) => Storage::Ggml(kind),
            None => Storage::Unsupported { name: unsupported_name(id), supported },
        },
    }
}

/// The size of a tensor, or `None` if it overflows or its rows are not whole blocks. A type that we cannot read
/// counts as empty.
pub(super) fn bytes(storage: &Storage, shape: &[usize]) -> Option<u64> {
    let (block, bytes) = match storage {
        Storage::Float(float) => (1, float.size()),
        Storage::Ggml(kind) => (kind.weights, kind.bytes),
        Storage::Unsupported { name, .. } => (1, indices::size(name).unwrap_or(0)),
        _ => return Some(0),
    };
    let weights = count(shape);
    let possible = weights < u64::MAX && shape.last().unwrap_or(&1).is_multiple_of(block);
    (weights / block as u64).checked_mul(bytes as u64).filter(|_| possible)
}

fn supported() -> Vec<&'static str> {
    FLOATS.map(float_name).into_iter().chain(GGML_TYPES.iter().map(|kind| kind.name)).collect()
}

fn unsupported_name(id: u32) -> String {
    const NAMES: [(u32, &[&str]); 6] = [
        (9, &["Q8_1"]),
        (15, &["Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S"]),
        (21, &["IQ3_S", "IQ2_S"]),
        (24, &["I8", "I16", "I32", "I64", "F64", "IQ1_M"]),
        (34, &["TQ1_0", "TQ2_0"]),
        (41, &["Q1_0", "Q2_0", "F8_E4M3"]),
    ];
    let name = NAMES.iter().find_map(|(first, names)| names.get(id.checked_sub(*first)? as usize));
    name.map_or_else(|| format!("number {id}"), |name| name.to_string())
}
