//! Numbers in a range.

use serde_json::{Map, Value, json};

use super::shapes::{Constant, Double, Shape, names_type};
use super::{Solved, Solver};
use crate::schema::keywords::{self, MAX_EXACT};

/// Multiples that are tried in vain before a range is taken to have no more that fit.
const MAX_MISSES: usize = 1000;

/// Numbers that must not be whole get 15 digits. A range this wide that reaches this near to zero has plenty.
const MIN_FRACTION_WIDTH: f64 = 1e-3;
const MAX_FRACTION_START: f64 = 1e8;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Number {
    lower: Bound,
    upper: Bound,
    /// Whether it must be whole, or must not be.
    is_whole: Option<bool>,
    multiple_of: Vec<Double>,
    /// Whole numbers, and only if it is whole.
    no_multiple_of: Vec<Double>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Bound {
    value: Double,
    is_exclusive: bool,
}

impl Default for Number {
    fn default() -> Self {
        let [lower, upper] =
            [f64::NEG_INFINITY, f64::INFINITY].map(|it| Bound { value: Double(it), is_exclusive: false });
        Self { lower, upper, is_whole: None, multiple_of: Vec::new(), no_multiple_of: Vec::new() }
    }
}

impl Number {
    /// What it costs to see whether it has values.
    pub(super) fn size(&self) -> usize {
        (self.multiple_of.len() + self.no_multiple_of.len()) * 20
    }

    /// Whether a number passes a keyword of `schema`.
    pub(super) fn passes(number: f64, keyword: &str, value: &Value, schema: &Value) -> bool {
        match (keyword, value.as_f64()) {
            ("multipleOf", Some(step)) => is_multiple(number, step),
            _ => Self::default().bounded(keyword, value, schema, true).is_none_or(|range| range.admits(number)),
        }
    }

    pub(super) fn admits(&self, number: f64) -> bool {
        let (lower, upper) = (self.lower, self.upper);
        (lower.value.0 < number || lower.value.0 == number && !lower.is_exclusive)
            && (number < upper.value.0 || number == upper.value.0 && !upper.is_exclusive)
            && self.is_whole.is_none_or(|is_whole| is_whole == Double(number).is_whole())
            && self.multiple_of.iter().all(|step| is_multiple(number, step.0))
            && !self.no_multiple_of.iter().any(|step| is_multiple(number, step.0))
    }

    /// How many numbers it has at least, up to `most`.
    pub(super) fn count(&self, most: usize) -> usize {
        let (lower, upper) = (self.lower.value.0.max(-MAX_EXACT), self.upper.value.0.min(MAX_EXACT));
        let steps = self.multiple_of.iter().map(|step| step.0).chain((self.is_whole == Some(true)).then_some(1.0));
        let Some(step) = steps.reduce(f64::max) else {
            return if lower < upper { most } else { usize::from(lower == upper && self.admits(lower)) };
        };
        // Near zero, doubles still tell what is a multiple.
        let tries = most + MAX_MISSES;
        let first = ((upper / step).ceil() - tries as f64 + 1.0).min(0.0).max((lower / step).floor());
        let multiples = (0..tries).map(|index| (first + index as f64) * step).take_while(|&number| number <= upper);
        multiples.filter(|&number| self.admits(number)).take(most).count()
    }

    /// Within the bound that `keyword` sets, or outside it. `None` if it sets none.
    fn bounded(&self, keyword: &str, value: &Value, schema: &Value, holds: bool) -> Option<Self> {
        // Draft 4 has flags for what is exclusive.
        let (is_lower, is_exclusive) = match keyword {
            "minimum" => (true, schema["exclusiveMinimum"] == true),
            "maximum" => (false, schema["exclusiveMaximum"] == true),
            "exclusiveMinimum" => (true, true),
            "exclusiveMaximum" => (false, true),
            _ => return None,
        };
        Some(self.within(is_lower == holds, value.as_f64()?, is_exclusive == holds))
    }

    fn within(&self, is_lower: bool, value: f64, is_exclusive: bool) -> Self {
        let mut number = self.clone();
        let (bound, inward) = if is_lower { (&mut number.lower, 1.0) } else { (&mut number.upper, -1.0) };
        if value * inward > bound.value.0 * inward || value == bound.value.0 && is_exclusive {
            *bound = Bound { value: Double(value), is_exclusive };
        }
        number
    }

    fn whole(&self, is_whole: bool) -> Option<Self> {
        (self.is_whole != Some(!is_whole)).then(|| Self { is_whole: Some(is_whole), ..self.clone() })
    }

    /// The ranges between these numbers.
    fn without(self, mut numbers: Vec<f64>) -> Vec<Self> {
        numbers.retain(|&number| self.admits(number));
        numbers.sort_by(f64::total_cmp);
        let (mut ranges, mut rest) = (Vec::new(), self);
        for number in numbers {
            ranges.push(rest.within(false, number, true));
            rest = rest.within(true, number, true);
        }
        ranges.push(rest);
        ranges
    }

    /// Whether whole numbers have to be kept out of its range.
    fn skips_whole(&self) -> bool {
        let whole = Self { is_whole: Some(true), ..self.clone() };
        self.is_whole == Some(false) && whole.count(1) > 0
    }

    fn is_writable(&self) -> bool {
        let (lower, upper) = (self.lower.value.0, self.upper.value.0);
        let has_room = upper.min(MAX_FRACTION_START) - lower.max(-MAX_FRACTION_START) >= MIN_FRACTION_WIDTH;
        has_room || !self.skips_whole()
    }

    pub(super) fn schema(&self) -> Solved<Value> {
        let is_whole = self.is_whole == Some(true);
        let mut bounds = Map::new();
        let sides = [(self.lower, ["minimum", "exclusiveMinimum"]), (self.upper, ["maximum", "exclusiveMaximum"])];
        for (bound, names) in sides.into_iter().filter(|(bound, _)| bound.value.0.is_finite()) {
            bounds.insert(names[usize::from(bound.is_exclusive)].into(), bound.value.value());
        }
        let mut schema = json!({ "type": if is_whole { "integer" } else { "number" } });
        for (keyword, value) in &bounds {
            if let Some((keyword, value)) = keywords::sanitize(keyword, value, &bounds)? {
                schema[keyword] = value;
            }
        }
        let multiple = |step: &Double| json!({ "multipleOf": step.value() });
        if let [first, rest @ ..] = &self.multiple_of[..] {
            schema["multipleOf"] = first.value();
            if !rest.is_empty() {
                schema["allOf"] = rest.iter().map(multiple).collect();
            }
        }
        if self.skips_whole() {
            schema["not"] = json!({ "type": "integer" });
        } else if !self.no_multiple_of.is_empty() {
            schema["not"] = json!({ "anyOf": Value::from_iter(self.no_multiple_of.iter().map(multiple)) });
        }
        Ok(schema)
    }
}

impl<'a> Solver<'a> {
    /// The numbers for which a keyword `holds`, or does not.
    pub(super) fn narrow_number(
        &mut self,
        mut number: Number,
        keyword: &str,
        value: &Value,
        schema: &Value,
        holds: bool,
    ) -> Solved<Vec<Shape<'a>>> {
        let step = value.as_f64().map(Double).filter(|_| keyword == "multipleOf");
        let ranges = match (keyword, step) {
            ("type", _) if names_type(value, "number") => Vec::from_iter(holds.then_some(number)),
            ("type", _) if names_type(value, "integer") => Vec::from_iter(number.whole(holds)),
            ("type", _) => Vec::from_iter((!holds).then_some(number)),
            ("enum" | "const", _) => {
                let numbers = Constant::listed(value).filter_map(|constant| constant.value().as_f64());
                number.without(numbers.collect())
            }
            (_, Some(step)) if number.multiple_of.contains(&step) => Vec::from_iter(holds.then_some(number)),
            (_, Some(step)) if holds => {
                number.multiple_of.push(step);
                vec![number]
            }
            (_, Some(step)) if step.is_whole() && step.0 <= u32::MAX.into() => {
                let mut whole = number.whole(true);
                whole.iter_mut().for_each(|whole| whole.no_multiple_of.push(step));
                whole.into_iter().chain(number.whole(false)).collect()
            }
            (_, Some(step)) if number.is_whole == Some(true) && is_multiple(1.0, step.0) => Vec::new(),
            (_, Some(_)) => return Ok(self.lose(&Shape::Number(number), "such multiples cannot be ruled out")),
            _ => Vec::from_iter(number.bounded(keyword, value, schema, holds).or(holds.then_some(number))),
        };
        self.spend(ranges.iter().map(|range| 1 + range.size()).sum())?;
        let mut shapes = Vec::new();
        for range in ranges.into_iter().filter(|range| range.count(1) > 0) {
            shapes.extend(match range.is_writable() {
                true => vec![Shape::Number(range)],
                false => self.lose(&Shape::Number(range), "whole numbers cannot be kept out of this range"),
            });
        }
        Ok(shapes)
    }
}

/// As their decimal spellings are, which a quotient of doubles misses by a rounding or two.
fn is_multiple(number: f64, step: f64) -> bool {
    if Double(step).is_whole() {
        return number % step == 0.0;
    }
    let quotient = number / step;
    (quotient - quotient.round()).abs() <= quotient.abs() * 4.0 * f64::EPSILON
}
