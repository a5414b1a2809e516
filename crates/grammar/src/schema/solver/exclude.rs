//! The part of a shape that fails a schema: the union of the parts that fail each of its keywords.

use serde_json::Value;

use super::objects::Task;
use super::shapes::{Node, Shape};
use super::{Solved, Solver, list};

/// What is left of a shape.
#[derive(Default)]
pub(super) struct Rest<'a> {
    pub(super) pieces: Vec<Shape<'a>>,
    /// Whether the pieces seem to have all of its values, so that other ways to fail would add nothing.
    pub(super) is_whole: bool,
}

impl<'a> Rest<'a> {
    pub(super) fn whole(shape: Shape<'a>) -> Self {
        Self { pieces: vec![shape], is_whole: true }
    }

    pub(super) fn of(shape: &Shape<'a>, pieces: Vec<Shape<'a>>) -> Self {
        if pieces.contains(shape) { Self::whole(shape.clone()) } else { Self { pieces, is_whole: false } }
    }
}

impl<'a> Solver<'a> {
    /// As [`Self::exclude`], but an object waits until all the properties that it lists are known.
    pub(super) fn exclude_in_turn(&mut self, shape: Shape<'a>, schema: &'a Value) -> Solved<Vec<Shape<'a>>> {
        let Shape::Object(mut object) = shape else { return Ok(self.exclude(&shape, schema)?.pieces) };
        object.tasks.push(Task::Exclusion(Node(schema)));
        Ok(vec![Shape::Object(object)])
    }

    pub(super) fn exclude(&mut self, shape: &Shape<'a>, schema: &'a Value) -> Solved<Rest<'a>> {
        let Value::Object(keywords) = schema else {
            return Ok(if schema == false { Rest::whole(shape.clone()) } else { Rest::default() });
        };
        let is_reference = self.ignores_siblings && keywords.contains_key("$ref");
        let mut keywords: Vec<_> = keywords.iter().filter(|(name, _)| !is_reference || *name == "$ref").collect();
        // These are the cheapest, and often settle it.
        keywords.sort_by_key(|(name, _)| !["type", "required"].contains(&name.as_str()));
        self.nested(|solver| {
            solver.any_way(keywords, |solver, (keyword, value)| solver.fail(shape, keyword, value, schema))
        })
    }

    /// The union of several ways to fail.
    pub(super) fn any_way<T>(
        &mut self,
        ways: impl IntoIterator<Item = T>,
        mut fail: impl FnMut(&mut Self, T) -> Solved<Rest<'a>>,
    ) -> Solved<Rest<'a>> {
        let mut all = Vec::new();
        for way in ways {
            let rest = fail(self, way)?;
            if rest.is_whole {
                return Ok(rest);
            }
            all.push(rest.pieces);
        }
        Ok(Rest { pieces: self.each(all, |_, pieces| Ok(pieces))?, is_whole: false })
    }

    fn fail(&mut self, shape: &Shape<'a>, keyword: &str, value: &'a Value, schema: &'a Value) -> Solved<Rest<'a>> {
        self.spend(shape.size() + list(value).len())?;
        let pieces = match (keyword, shape) {
            ("$ref", _) => return self.exclude(shape, self.target(value)),
            ("allOf", _) => return self.any_way(list(value), |solver, part| solver.exclude(shape, part)),
            ("anyOf", _) => return self.exclude_all(shape, list(value)),
            ("oneOf", _) => return self.none_or_two(shape, list(value)),
            ("not", _) => self.restrict(shape, value)?,
            ("if", _) => {
                let (passing, failing) = (self.restrict(shape, value)?, self.exclude(shape, value)?.pieces);
                self.each([(passing, &schema["then"]), (failing, &schema["else"])], |solver, (shapes, branch)| {
                    solver.each(shapes, |solver, shape| Ok(solver.exclude(&shape, branch)?.pieces))
                })?
            }
            ("type" | "enum" | "const", _) | (_, Shape::Constants(_) | Shape::Number(_) | Shape::Text(_)) => {
                self.assertion(shape.clone(), keyword, value, schema, false)?
            }
            (_, Shape::Array(array)) => return self.fail_array(array, keyword, value, schema),
            (_, Shape::Object(object)) => return self.fail_object(object, keyword, value, schema),
        };
        Ok(Rest::of(shape, pieces))
    }

    fn exclude_all(&mut self, shape: &Shape<'a>, schemas: &'a [Value]) -> Solved<Rest<'a>> {
        let Rest { mut pieces, mut is_whole } = Rest::whole(shape.clone());
        for schema in schemas {
            pieces = self.each(pieces, |solver, piece| {
                let rest = solver.exclude(&piece, schema)?;
                is_whole &= rest.is_whole;
                Ok(rest.pieces)
            })?;
        }
        Ok(Rest { pieces, is_whole })
    }

    fn none_or_two(&mut self, shape: &Shape<'a>, branches: &'a [Value]) -> Solved<Rest<'a>> {
        let none = self.exclude_all(shape, branches)?;
        if none.is_whole {
            return Ok(none);
        }
        let two = self.each(0..branches.len(), |solver, index| {
            let first = solver.restrict(shape, &branches[index])?;
            solver.each(&branches[..index], |solver, second| solver.restrict_each(first.clone(), second))
        })?;
        Ok(Rest::of(shape, [none.pieces, two].concat()))
    }
}
