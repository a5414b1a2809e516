//! The part of a shape that satisfies a schema.

use std::collections::HashSet;

use serde_json::Value;

use super::numbers::Number;
use super::objects::Task;
use super::shapes::{Constant, Node, Shape, names_type};
use super::{Solved, Solver, list};

impl<'a> Solver<'a> {
    pub(super) fn restrict_each(&mut self, mut shapes: Vec<Shape<'a>>, schema: &'a Value) -> Solved<Vec<Shape<'a>>> {
        let Value::Object(keywords) = schema else { return Ok(if schema == false { Vec::new() } else { shapes }) };
        self.nested(|solver| {
            let (types, rest) = (keywords.get_key_value("type"), keywords.iter().filter(|(name, _)| *name != "type"));
            for (keyword, value) in types.into_iter().chain(rest) {
                solver.spend(1 + shapes.len() * list(value).len())?;
                shapes = solver.each(shapes, |solver, shape| solver.satisfy(shape, keyword, value, schema))?;
            }
            Ok(shapes)
        })
    }

    pub(super) fn restrict(&mut self, shape: &Shape<'a>, schema: &'a Value) -> Solved<Vec<Shape<'a>>> {
        self.spend(shape.size())?;
        self.restrict_each(vec![shape.clone()], schema)
    }

    fn satisfy(
        &mut self,
        shape: Shape<'a>,
        keyword: &str,
        value: &'a Value,
        schema: &'a Value,
    ) -> Solved<Vec<Shape<'a>>> {
        match (keyword, shape) {
            ("$ref", shape) => self.restrict_each(vec![shape], self.target(value)),
            ("allOf", shape) => list(value).iter().try_fold(vec![shape], |all, part| self.restrict_each(all, part)),
            ("anyOf", shape) => self.each(list(value), |solver, branch| solver.restrict(&shape, branch)),
            ("oneOf", shape) => self.one_of(&shape, list(value)),
            ("not", shape) => self.exclude_in_turn(shape, value),
            ("if", Shape::Object(mut object)) => {
                object.tasks.push(Task::Condition(Node(schema)));
                Ok(vec![Shape::Object(object)])
            }
            ("if", shape) => self.condition(shape, schema),
            (_, shape) => self.assertion(shape, keyword, value, schema, true),
        }
    }

    fn one_of(&mut self, shape: &Shape<'a>, branches: &'a [Value]) -> Solved<Vec<Shape<'a>>> {
        self.notes.has_one_of = true;
        self.each(branches, |solver, branch| {
            let mut shapes = solver.restrict(shape, branch)?;
            for other in branches.iter().filter(|&other| Node(other) != Node(branch)) {
                if shapes.is_empty() {
                    break;
                }
                shapes = solver.each(shapes, |solver, shape| solver.exclude_in_turn(shape, other))?;
            }
            Ok(shapes)
        })
    }

    /// The part of `shape` that satisfies the `if`, `then` and `else` of `schema`.
    pub(super) fn condition(&mut self, shape: Shape<'a>, schema: &'a Value) -> Solved<Vec<Shape<'a>>> {
        // A missing branch is `null`, which restricts nothing.
        if schema["else"].is_null() && self.restrict(&shape, &schema["then"])?.contains(&shape) {
            return Ok(vec![shape]);
        }
        let failing = self.exclude(&shape, &schema["if"])?;
        let passing = if failing.is_whole { Vec::new() } else { self.restrict(&shape, &schema["if"])? };
        let cases = [(passing, &schema["then"]), (failing.pieces, &schema["else"])];
        self.each(cases, |solver, (shapes, branch)| solver.restrict_each(shapes, branch))
    }

    /// The part of `shape` for which a keyword that applies no schema to the value itself `holds`, or does not. Of the
    /// keywords for members and items, it takes only those that hold.
    pub(super) fn assertion(
        &mut self,
        shape: Shape<'a>,
        keyword: &str,
        value: &'a Value,
        schema: &'a Value,
        holds: bool,
    ) -> Solved<Vec<Shape<'a>>> {
        let all_if = |shape, passes: bool| if passes == holds { vec![shape] } else { Vec::new() };
        Ok(match (keyword, shape) {
            (_, Shape::Constants(constants)) => {
                let kept = self.filter(constants, keyword, value, schema, holds)?;
                Vec::from_iter((!kept.is_empty()).then_some(Shape::Constants(kept)))
            }
            ("enum" | "const", shape @ (Shape::Number(_) | Shape::Text(_))) if holds => {
                let mut kept = Vec::new();
                for constant in Constant::listed(value) {
                    kept.extend(self.admits(&shape, constant)?.then_some(constant));
                }
                Vec::from_iter((!kept.is_empty()).then_some(Shape::Constants(kept)))
            }
            (_, Shape::Number(number)) => self.narrow_number(number, keyword, value, schema, holds)?,
            ("type", shape @ Shape::Text(_)) => all_if(shape, names_type(value, "string")),
            ("type", shape @ Shape::Array(_)) => all_if(shape, names_type(value, "array")),
            ("type", shape @ Shape::Object(_)) => all_if(shape, names_type(value, "object")),
            (_, Shape::Text(text)) => Vec::from_iter(self.narrow_text(text, keyword, value, holds)?.map(Shape::Text)),
            ("enum" | "const", shape) => all_if(shape, false),
            (_, Shape::Array(array)) if holds => self.restrict_array(array, keyword, value, schema)?,
            (_, Shape::Object(object)) if holds => {
                Vec::from_iter(self.restrict_object(object, keyword, value, schema)?.map(Shape::Object))
            }
            _ => Vec::new(),
        })
    }

    pub(super) fn admits(&mut self, shape: &Shape<'a>, constant: Constant<'_>) -> Solved<bool> {
        self.spend(shape.size())?;
        Ok(match (shape, constant) {
            (Shape::Constants(constants), _) => constants.contains(&constant),
            (Shape::Number(number), Constant::Number(value)) => number.admits(value.0),
            (Shape::Text(text), Constant::Text(value)) => self.text_admits(text, value)?,
            _ => false,
        })
    }

    fn filter(
        &mut self,
        constants: Vec<Constant<'a>>,
        keyword: &str,
        value: &'a Value,
        schema: &'a Value,
        holds: bool,
    ) -> Solved<Vec<Constant<'a>>> {
        let is_list = ["enum", "const"].contains(&keyword);
        let listed: HashSet<_> = if is_list { Constant::listed(value).collect() } else { HashSet::new() };
        self.spend(listed.iter().filter_map(|it| it.text()).map(str::len).sum::<usize>() / 256)?;
        let mut kept = Vec::new();
        for constant in constants {
            let passes = match constant {
                _ if is_list => listed.contains(&constant),
                _ if keyword == "type" => constant.has_type(value),
                Constant::Number(number) => Number::passes(number.0, keyword, value, schema),
                Constant::Text(text) => self.text_passes(text, keyword, value, holds)?,
                Constant::Null | Constant::Boolean(_) => true,
            };
            kept.extend((passes == holds).then_some(constant));
        }
        Ok(kept)
    }
}
