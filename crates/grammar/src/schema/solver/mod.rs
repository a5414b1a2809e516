//! Works the logic out of a schema: `not`, `if`, a `oneOf` whose branches overlap, and the like.
//!
//! The values that satisfy some subschemas and fail others are a [`Set`]. Solving one gives a union of [`Shape`]s, each
//! of one type, whose members and items are sets again. A step may lose values but never adds one, and a child always
//! keeps the subschemas that it has to fail. So any shape may be dropped, and what remains is still valid.

mod arrays;
mod count;
mod emit;
mod exclude;
mod numbers;
mod objects;
mod restrict;
mod shapes;
mod strings;

use std::collections::{HashMap, HashSet};
use std::mem::{self, Discriminant};
use std::rc::Rc;

use serde_json::Value;

use self::objects::Task;
use self::shapes::{Node, Shape};
use self::strings::Patterns;

/// Work for one document, in units of about one member of a shape that is copied.
const MAX_STEPS: usize = 4_000_000;

/// Shapes of one value.
const MAX_SHAPES: usize = 1024;

/// Subschemas that are being worked on, one inside another.
const MAX_DEPTH: usize = 2000;

const TOO_MANY_CASES: &str = "it comes to too many cases; simplify it";

/// An error is the reason.
type Solved<T> = Result<T, String>;

/// A schema whose values all satisfy `document`. Its only applicators are `anyOf` and `$ref` at the top of a
/// definition, and `allOf` and `not` on strings and numbers; patterns of names become `x-others`. Unless `strict`, a `oneOf` that leaves only contrived
/// values, or none, is an error. `ignores_siblings` says that validators may read nothing beside a `$ref`.
pub(super) fn solve(document: &Value, strict: bool, ignores_siblings: bool) -> Solved<Value> {
    let mut solver = Solver {
        document,
        strict,
        ignores_siblings,
        sets: vec![Vec::new(), vec![(Node(&Value::Bool(false)), true)]],
        indices: HashMap::new(),
        solutions: HashMap::new(),
        patterns: Patterns::default(),
        notes: Notes::default(),
        steps: 0,
        depth: 0,
    };
    let root = solver.and(Set::ALL, document, true)?;
    solver.emit(root)
}

/// An index into [`Solver::sets`].
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Set(usize);

impl Set {
    const ALL: Self = Self(0);
    const EMPTY: Self = Self(1);
}

/// A subschema, and whether a value has to satisfy it or to fail it.
type Literal<'a> = (Node<'a>, bool);

struct Solver<'a> {
    document: &'a Value,
    strict: bool,
    ignores_siblings: bool,
    sets: Vec<Vec<Literal<'a>>>,
    indices: HashMap<Vec<Literal<'a>>, Set>,
    /// `None` while it is being solved.
    solutions: HashMap<Set, Option<Rc<[Shape<'a>]>>>,
    patterns: Patterns<'a>,
    notes: Notes<'a>,
    steps: usize,
    depth: usize,
}

/// What has happened in solving the current set.
#[derive(Default)]
struct Notes<'a> {
    has_one_of: bool,
    /// The types of which valid values were given up, and why.
    losses: Vec<(Discriminant<Shape<'a>>, &'static str)>,
}

impl<'a> Solver<'a> {
    /// The values of `set` for which `schema` `holds`, or does not.
    fn and(&mut self, set: Set, mut schema: &'a Value, holds: bool) -> Solved<Set> {
        while schema.as_object().is_some_and(|keywords| keywords.len() == 1 && keywords.contains_key("$ref")) {
            self.spend(1)?;
            schema = self.target(&schema["$ref"]);
        }
        if let Some(allows_all) = schema.as_bool().or(schema.as_object().filter(|it| it.is_empty()).map(|_| true)) {
            return Ok(if allows_all == holds { set } else { Set::EMPTY });
        }
        self.spend(self.sets[set.0].len())?;
        let (literals, node) = (&self.sets[set.0], Node(schema));
        if set == Set::EMPTY || literals.contains(&(node, !holds)) {
            return Ok(Set::EMPTY);
        }
        if literals.contains(&(node, holds)) {
            return Ok(set);
        }
        let literals = [&literals[..], &[(node, holds)]].concat();
        Ok(*self.indices.entry(literals).or_insert_with_key(|literals| {
            self.sets.push(literals.clone());
            Set(self.sets.len() - 1)
        }))
    }

    fn target(&self, reference: &Value) -> &'a Value {
        let pointer = reference.as_str().and_then(|reference| reference.strip_prefix('#'));
        pointer.and_then(|pointer| self.document.pointer(pointer)).unwrap_or(&Value::Bool(false))
    }

    /// Whether a set has a shape. One that recurs while it is being solved is taken to have some.
    fn has_values(&mut self, set: Set) -> Solved<bool> {
        Ok(self.shapes(set)?.is_none_or(|shapes| !shapes.is_empty()))
    }

    /// `None` while the set is being solved.
    fn shapes(&mut self, set: Set) -> Solved<Option<Rc<[Shape<'a>]>>> {
        if let Some(solution) = self.solutions.get(&set) {
            return Ok(solution.clone());
        }
        self.solutions.insert(set, None);
        let outer = mem::take(&mut self.notes);
        let shapes = Some(Rc::from(self.nested(|solver| solver.work_out(set))?));
        self.notes = outer;
        self.solutions.insert(set, shapes.clone());
        Ok(shapes)
    }

    fn work_out(&mut self, set: Set) -> Solved<Vec<Shape<'a>>> {
        let (wanted, unwanted): (Vec<_>, Vec<_>) = self.sets[set.0].iter().partition(|(_, holds)| *holds);
        let mut drafts = Shape::all();
        for (schema, _) in wanted {
            drafts = self.restrict_each(drafts, schema.0)?;
        }
        for &(schema, _) in &unwanted {
            drafts = self.each(drafts, |solver, shape| solver.exclude_in_turn(shape, schema.0))?;
        }
        let mut shapes = self.settle(drafts.clone(), false)?;
        if !unwanted.is_empty() {
            return Ok(shapes);
        }
        if shapes.is_empty() && self.notes.has_one_of && !self.strict {
            return Err("its branches overlap".into());
        }
        if shapes.is_empty() {
            shapes = self.settle(drafts, true)?;
        }
        let is_gone = |kind| shapes.iter().all(|shape| mem::discriminant(shape) != kind);
        match self.notes.losses.iter().find(|(kind, _)| is_gone(*kind)) {
            Some((_, reason)) => Err((*reason).into()),
            None => Ok(shapes),
        }
    }

    /// Does the tasks that objects have put off. With `invents`, one may fail a schema by a member it does not list.
    fn settle(&mut self, mut shapes: Vec<Shape<'a>>, invents: bool) -> Solved<Vec<Shape<'a>>> {
        while shapes.iter().any(|shape| matches!(shape, Shape::Object(object) if !object.tasks.is_empty())) {
            shapes = self.each(shapes, |solver, shape| {
                let Shape::Object(mut object) = shape else { return Ok(vec![shape]) };
                let task = object.next_task();
                object.invents = invents || matches!(task, Some(Task::Condition(_)));
                match task {
                    Some(Task::Condition(schema)) => solver.condition(Shape::Object(object), schema.0),
                    Some(Task::Exclusion(schema)) => Ok(solver.exclude(&Shape::Object(object), schema.0)?.pieces),
                    None => Ok(vec![Shape::Object(object)]),
                }
            })?;
        }
        self.each(shapes, |solver, shape| match shape {
            Shape::Object(object) => solver.finish_object(object),
            Shape::Array(array) => solver.finish_array(array),
            shape => Ok(vec![shape]),
        })
    }

    /// The union of what `step` makes of each of `inputs`, without repeats.
    fn each<T>(
        &mut self,
        inputs: impl IntoIterator<Item = T>,
        mut step: impl FnMut(&mut Self, T) -> Solved<Vec<Shape<'a>>>,
    ) -> Solved<Vec<Shape<'a>>> {
        let (mut shapes, mut constants) = (Vec::new(), Vec::new());
        for input in inputs {
            for shape in step(self, input)? {
                self.spend(shape.size())?;
                match shape {
                    Shape::Constants(values) => constants.extend(values),
                    shape => shapes.push(shape),
                }
            }
        }
        let mut seen = HashSet::new();
        let mut is_new = shapes.iter().map(|shape| seen.insert(shape)).collect::<Vec<_>>().into_iter();
        shapes.retain(|_| is_new.next() == Some(true));
        let mut seen = HashSet::new();
        constants.retain(|&constant| seen.insert(constant));
        shapes.extend((!constants.is_empty()).then_some(Shape::Constants(constants)));
        if shapes.len() > MAX_SHAPES { Err(TOO_MANY_CASES.into()) } else { Ok(shapes) }
    }

    /// No shapes, though there may be valid values like `shape`.
    fn lose(&mut self, shape: &Shape<'a>, reason: &'static str) -> Vec<Shape<'a>> {
        self.notes.losses.push((mem::discriminant(shape), reason));
        Vec::new()
    }

    fn nested<T>(&mut self, work: impl FnOnce(&mut Self) -> Solved<T>) -> Solved<T> {
        if self.depth == MAX_DEPTH {
            return Err("it nests too deeply, or leads back to itself without entering a value".into());
        }
        self.depth += 1;
        let result = work(self);
        self.depth -= 1;
        result
    }

    fn spend(&mut self, steps: usize) -> Solved<()> {
        self.steps = self.steps.saturating_add(steps);
        if self.steps > MAX_STEPS { Err(TOO_MANY_CASES.into()) } else { Ok(()) }
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The value of a keyword such as `minItems`.
fn count_of(value: &Value) -> usize {
    value.as_f64().map_or(0, |count| count as usize)
}
