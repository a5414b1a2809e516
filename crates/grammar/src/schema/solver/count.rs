//! Lower bounds on how many distinct values a set has.

use std::collections::HashMap;
use std::mem;

use super::shapes::{Shape, Span};
use super::{Set, Solved, Solver};

/// Levels of arrays and objects that are looked into.
const MAX_DEPTH: usize = 4;

impl<'a> Solver<'a> {
    /// How many values `set` has at least, up to `most`.
    pub(super) fn count(&mut self, set: Set, most: usize) -> Solved<usize> {
        self.count_at(set, most, 0)
    }

    /// Whether two sets are known to share no value, by their types or their constants.
    pub(super) fn are_apart(&mut self, set: Set, other: Set) -> Solved<bool> {
        let (Some(shapes), Some(others)) = (self.shapes(set)?, self.shapes(other)?) else { return Ok(false) };
        for (shape, other) in shapes.iter().flat_map(|shape| others.iter().map(move |other| (shape, other))) {
            self.spend(1)?;
            if let (Shape::Constants(constants), other) | (other, Shape::Constants(constants)) = (shape, other) {
                for &constant in constants {
                    if self.admits(other, constant)? {
                        return Ok(false);
                    }
                }
            } else if mem::discriminant(shape) == mem::discriminant(other) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn count_at(&mut self, set: Set, most: usize, depth: usize) -> Solved<usize> {
        let Some(shapes) = self.shapes(set)? else { return Ok(1) };
        if depth == MAX_DEPTH || most == 1 {
            return Ok(shapes.len().min(1));
        }
        // Shapes of one type may overlap, so only the largest counts.
        let mut largest = HashMap::new();
        for shape in shapes.iter() {
            self.spend(shape.size() + most)?;
            let count = self.count_shape(shape, &shapes, most, depth + 1)?;
            let entry = largest.entry(mem::discriminant(shape)).or_insert(0);
            *entry = count.max(*entry);
        }
        Ok(largest.values().sum::<usize>().min(most))
    }

    /// Constants that another shape of the `union` has are left out.
    fn count_shape(&mut self, shape: &Shape<'a>, union: &[Shape<'a>], most: usize, depth: usize) -> Solved<usize> {
        let mut count = 1;
        match shape {
            Shape::Constants(constants) => {
                count = 0;
                for &constant in constants {
                    let mut is_shared = false;
                    for other in union.iter().filter(|other| !matches!(other, Shape::Constants(_))) {
                        is_shared |= self.admits(other, constant)?;
                    }
                    count += usize::from(!is_shared);
                }
            }
            Shape::Number(number) => count = number.count(most),
            Shape::Text(text) => count = self.count_text(text, most)?.unwrap_or(1),
            Shape::Array(array) => {
                let length = array.length.least.max(1).min(array.length.most);
                for index in 0..length.min(if array.is_unique { 1 } else { most }) {
                    count = most.min(count * self.count_at(array.item(index), most, depth)?);
                }
                let may_grow = !array.is_unique && array.prefix.is_empty() && count > 0;
                let longer = if may_grow { array.length.most - length } else { 0 };
                count = count.saturating_add(longer).saturating_add(usize::from(array.length.least < length));
            }
            Shape::Object(object) => {
                let is_free = object.count == Span::default();
                if is_free && object.others != Set::EMPTY {
                    return Ok(most);
                }
                for member in object.members.iter().filter(|member| is_free || member.is_required) {
                    let choices = self.count_at(member.values, most, depth)? + usize::from(!member.is_required);
                    count = most.min(count * choices);
                }
            }
        }
        Ok(count.min(most))
    }
}
