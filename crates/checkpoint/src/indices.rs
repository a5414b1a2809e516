//! Tables of whole numbers, such as the experts of each token.

use crate::checkpoint::Origin;
use crate::synthetic;
use crate::tensor::count;
use crate::{Checkpoint, Error};

const TYPES: [(&str, usize); 2] = [("I32", 4), ("I64", 8)];

/// Bytes in one value of the type of this name, if tables may have it.
pub(crate) fn size(name: &str) -> Option<usize> {
    TYPES.iter().find(|(known, _)| *known == name).map(|&(_, size)| size)
}

impl Checkpoint {
    /// Reads a table that must have this shape, and only numbers below `bound`.
    pub fn indices(&self, name: &str, shape: [usize; 2], bound: usize) -> Result<Vec<u32>, Error> {
        if let Origin::Synthetic(_) = self.origin {
            return Ok(synthetic::indices(name, shape, bound));
        }
        let index = |number: i64| match usize::try_from(number) {
            Ok(number) if number < bound => Ok(number as u32),
            _ => {
                let problem = format!("tensor `{name}` has a number that is not from 0 to {}", bound - 1);
                Err(self.stored(name, &shape)?.data.file.damaged(problem))
            }
        };
        self.integers(name, &shape)?.into_iter().map(index).collect()
    }

    /// Reads a stored tensor of any whole numbers, which must have this shape.
    pub fn integers(&self, name: &str, shape: &[usize]) -> Result<Vec<i64>, Error> {
        let tensor = self.stored(name, shape)?;
        let (kind, data) = (tensor.type_name(), &tensor.data);
        let refusal = || Error::unsupported(format!("the type {kind} of tensor `{name}`"), TYPES.map(|(name, _)| name));
        let size = size(&kind).ok_or_else(refusal)?;
        if count(shape).checked_mul(size as u64) != Some(data.len) {
            return Err(data
                .file
                .damaged(format!("tensor `{name}` has {} bytes, which do not fit its shape", data.len)));
        }
        let number = |bytes: &[u8]| {
            let sign = -i64::from(bytes[size - 1] >> 7);
            bytes.iter().rfold(sign, |number, &byte| number << 8 | i64::from(byte))
        };
        Ok(data.file.read(data.start, data.len as usize)?.chunks_exact(size).map(number).collect())
    }
}
