//! FP8 layers: a tensor of codes, and beside it a grid with one scale for each block of them.

use std::path::Path;

use serde_json::Value;

use super::fp4;
use crate::tensor::{Storage, Tensor, Tensors, count};
use crate::unpack::{Fp8, ScaleType};
use crate::{Config, Error};

/// What ends the name of a grid, and in its place that of the codes.
const NAMES: [(&str, &str); 3] = [("_scale_inv", ""), (".scale", ".weight"), (".weight_scale", ".weight")];
const USUAL_BLOCK: [usize; 2] = [128, 128];

/// Replaces each quantized layer's two tensors with one. Experts may be MXFP4 under the same names.
pub(super) fn join(path: &Path, settings: &Config, tensors: &mut Tensors) -> Result<(), Error> {
    let stated = settings.get("weight_block_size").and_then(|block| {
        let size = |size: &Value| usize::try_from(size.as_u64()?).ok().filter(|&size| size > 0);
        block.as_array()?.iter().map(size).collect::<Option<Vec<_>>>()?.try_into().ok()
    });
    let pairs: Vec<(String, String)> = (tensors.keys())
        .flat_map(|grid| NAMES.map(|(end, codes)| Some((grid.clone(), [grid.strip_suffix(end)?, codes].concat()))))
        .flatten()
        .collect();
    for (grid_name, name) in pairs {
        let (Some(grid), Some(codes)) = (tensors.get(&grid_name), tensors.get(&name)) else { continue };
        let joined = join_layer(codes, grid, stated.unwrap_or(USUAL_BLOCK)).or_else(|| fp4::join(codes, grid));
        let joined = joined.ok_or_else(|| {
            let [codes, grid] = [codes, grid].map(|tensor| format!("{} {:?}", tensor.type_name(), tensor.shape));
            let what = format!("`{name}` in {}, with codes of {codes} and scales of {grid},", path.display());
            Error::unsupported(what, ["F8_E4M3 whose rows and blocks are a multiple of 16 wide", "MXFP4"])
        })?;
        tensors.remove(&grid_name);
        tensors.insert(name, joined);
    }
    Ok(())
}

impl Tensor {
    /// These FP8 codes under a grid of scales that is not named after them. `None` unless they are such, and it fits.
    pub fn with_fp8_scales(&self, grid: &Self) -> Option<Self> {
        join_layer(self, grid, USUAL_BLOCK)
    }
}

/// `None` unless the grid fits the codes. Along each axis it has the stated blocks, or else cuts it evenly.
fn join_layer(codes: &Tensor, grid: &Tensor, stated: [usize; 2]) -> Option<Tensor> {
    let (outer, &sizes) = codes.shape.split_last_chunk::<2>()?;
    let counts = match grid.shape.strip_prefix(outer)? {
        [] | [1] => [1, 1],
        &[rows] if rows == sizes[0] => [rows, 1],
        // ModelOpt keeps an axis for the inside of a block.
        &[rows, columns] | &[rows, 1, columns, 1] => [rows, columns],
        _ => return None,
    };
    let length = |axis: usize| match sizes[axis].div_ceil(stated[axis]) == counts[axis] {
        true => Some(stated[axis]),
        false => sizes[axis].checked_div(counts[axis]).filter(|length| length * counts[axis] == sizes[axis]),
    };
    let scale_type = match (&grid.storage, grid.type_name().as_str()) {
        (Storage::Float(float), _) => ScaleType::Float(*float),
        (_, "F8_E8M0" | "U8") => ScaleType::Exponent,
        _ => return None,
    };
    let agree = codes.type_name() == Fp8::NAME
        && codes.data.len > 0
        && count(&codes.shape) == codes.data.len
        && count(&grid.shape).checked_mul(scale_type.size() as u64) == Some(grid.data.len);
    let fp8 = Fp8::new([length(0)?, length(1)?], sizes[1], scale_type, grid.data.clone()).filter(|_| agree)?;
    Some(Tensor::new(codes.shape.clone(), Storage::Fp8(fp8), codes.data.clone()))
}
