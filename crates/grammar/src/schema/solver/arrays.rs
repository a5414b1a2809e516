//! Arrays with a set for each item.

use serde_json::Value;

use super::exclude::Rest;
use super::shapes::{Shape, Span};
use super::{Set, Solved, Solver, list};

/// Where some item has to satisfy a schema, or to fail it, it is one of the first so many that could.
const WITNESS_POSITIONS: usize = 8;

/// The most items that an array must have, if they are to be distinct.
const MAX_DISTINCT: usize = 1000;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Array {
    pub(super) prefix: Vec<Set>,
    /// The items after those.
    pub(super) rest: Set,
    pub(super) length: Span,
    pub(super) is_unique: bool,
}

impl Array {
    pub(super) fn item(&self, index: usize) -> Set {
        self.prefix.get(index).copied().unwrap_or(self.rest)
    }

    /// The sets of the items that it must have.
    pub(super) fn required(&self) -> impl Iterator<Item = Set> {
        (0..self.length.least.min(self.prefix.len() + 1)).map(|index| self.item(index))
    }

    fn extend_prefix(&mut self, length: usize) {
        self.prefix.resize(length.max(self.prefix.len()), self.rest);
    }
}

/// What a keyword says of items: a schema for each of the first, or one for all from an index on.
enum Items<'a> {
    First(&'a [Value]),
    From(usize, &'a Value),
}

impl<'a> Items<'a> {
    fn of(keyword: &str, value: &'a Value, schema: &Value) -> Option<Self> {
        match (keyword, value) {
            ("prefixItems" | "items", Value::Array(schemas)) => Some(Self::First(schemas)),
            ("items", _) => Some(Self::From(list(&schema["prefixItems"]).len(), value)),
            ("additionalItems", _) => Some(Self::From(list(&schema["items"]).len(), value)),
            _ => None,
        }
    }
}

impl<'a> Solver<'a> {
    pub(super) fn restrict_array(
        &mut self,
        mut array: Array,
        keyword: &str,
        value: &'a Value,
        schema: &'a Value,
    ) -> Solved<Vec<Shape<'a>>> {
        match (keyword, Items::of(keyword, value, schema)) {
            (_, Some(Items::First(schemas))) => {
                array.extend_prefix(schemas.len());
                for (item, schema) in array.prefix.iter_mut().zip(schemas) {
                    *item = self.and(*item, schema, true)?;
                }
            }
            (_, Some(Items::From(start, schema))) => self.all_items(&mut array, start, schema, true)?,
            ("minItems" | "maxItems", _) if !array.length.narrow(keyword, value, true) => return Ok(Vec::new()),
            ("uniqueItems", _) => array.is_unique = true,
            ("contains", _) => return Ok(self.some_item(&array, 0, value, true)?.pieces),
            _ => {}
        }
        self.checked_array(array)
    }

    pub(super) fn fail_array(
        &mut self,
        array: &Array,
        keyword: &str,
        value: &'a Value,
        schema: &'a Value,
    ) -> Solved<Rest<'a>> {
        let (shape, mut narrowed) = (Shape::Array(array.clone()), array.clone());
        let pieces = match (keyword, Items::of(keyword, value, schema)) {
            (_, Some(Items::First(schemas))) => {
                let ways = schemas.iter().enumerate();
                return self.any_way(ways, |solver, (index, schema)| solver.item_at(array, index, schema, false));
            }
            (_, Some(Items::From(start, schema))) => return self.some_item(array, start, schema, false),
            ("minItems" | "maxItems", _) if narrowed.length.narrow(keyword, value, false) => {
                self.checked_array(narrowed)?
            }
            ("contains", _) => {
                self.all_items(&mut narrowed, 0, value, false)?;
                self.checked_array(narrowed)?
            }
            ("uniqueItems", _) if !array.is_unique && array.length.most > 1 => {
                self.lose(&shape, "items cannot be made to repeat")
            }
            _ => Vec::new(),
        };
        Ok(Rest::of(&shape, pieces))
    }

    fn all_items(&mut self, array: &mut Array, start: usize, schema: &'a Value, holds: bool) -> Solved<()> {
        array.extend_prefix(start);
        for item in array.prefix[start..].iter_mut().chain([&mut array.rest]) {
            *item = self.and(*item, schema, holds)?;
        }
        Ok(())
    }

    /// The arrays with an item from `start` on for which `schema` `holds`, or does not.
    fn some_item(&mut self, array: &Array, start: usize, schema: &'a Value, holds: bool) -> Solved<Rest<'a>> {
        let mut end = array.prefix.len().max(start + WITNESS_POSITIONS);
        for index in start..end {
            if self.is_certain(array.item(index), schema, holds)? {
                end = index + 1;
                break;
            }
        }
        let mut array = array.clone();
        self.any_way(start..end, |solver, index| {
            let rest = solver.item_at(&array, index, schema, holds)?;
            // No earlier item may take the one value that a later one must have, if they are to be unique.
            if holds {
                array.extend_prefix(index + 1);
                array.prefix[index] = solver.and(array.prefix[index], schema, false)?;
            }
            Ok(Rest { is_whole: rest.is_whole && index == start, ..rest })
        })
    }

    /// The arrays with an item at `index` for which `schema` `holds`, or does not.
    fn item_at(&mut self, array: &Array, index: usize, schema: &'a Value, holds: bool) -> Solved<Rest<'a>> {
        if index >= array.length.most {
            return Ok(Rest::default());
        }
        let mut narrowed = array.clone();
        narrowed.extend_prefix(index + 1);
        narrowed.prefix[index] = self.and(array.item(index), schema, holds)?;
        narrowed.length.least = array.length.least.max(index + 1);
        let pieces = self.checked_array(narrowed)?;
        let is_present = index < array.length.least && !pieces.is_empty();
        Ok(Rest { is_whole: is_present && self.is_certain(array.item(index), schema, holds)?, pieces })
    }

    /// Whether it seems that `schema` `holds`, or does not, for all of a set.
    pub(super) fn is_certain(&mut self, set: Set, schema: &'a Value, holds: bool) -> Solved<bool> {
        let others = self.and(set, schema, !holds)?;
        Ok(!self.has_values(others)?)
    }

    fn checked_array(&mut self, array: Array) -> Solved<Vec<Shape<'a>>> {
        self.spend(array.prefix.len())?;
        for item in array.required() {
            if !self.has_values(item)? {
                return Ok(Vec::new());
            }
        }
        Ok(vec![Shape::Array(array)])
    }

    /// Sees to it that each item which must come has a value left, whatever those before it took.
    pub(super) fn finish_array(&mut self, mut array: Array) -> Solved<Vec<Shape<'a>>> {
        array.prefix.truncate(array.length.most);
        array.is_unique &= array.length.most > 1;
        let least = if array.is_unique { array.length.least } else { 0 };
        for index in (1..least).filter(|&index| index < array.prefix.len() || index == least - 1) {
            if least > MAX_DISTINCT || !self.has_spare_value(&array, index)? {
                let reason = "its items are not known to have as many distinct values as it must hold";
                return Ok(self.lose(&Shape::Array(array), reason));
            }
        }
        Ok(vec![Shape::Array(array)])
    }

    fn has_spare_value(&mut self, array: &Array, index: usize) -> Solved<bool> {
        let (item, mut rivals) = (array.item(index), index.saturating_sub(array.prefix.len()));
        for &earlier in array.prefix.iter().take(index) {
            rivals += usize::from(!self.are_apart(item, earlier)?);
        }
        Ok(self.count(item, rivals + 1)? > rivals)
    }
}
