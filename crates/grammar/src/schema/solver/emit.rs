//! Writes solved sets as a schema, without the shapes whose values could never end.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use serde_json::{Map, Value, json};

use super::shapes::{Constant, Shape};
use super::{Set, Solved, Solver, TOO_MANY_CASES};
use crate::schema::lexemes::OTHERS;

/// Shapes, members and items in all. llguidance takes 50,000 steps, about two for each.
const MAX_SUBSCHEMAS: usize = 20_000;

/// Optional members in all the shapes of one value. Any of them may come next, and a row of the parser has its limit.
const MAX_OPTIONAL: usize = 5000;

/// Of the schema's text, in which patterns, names and constants may repeat.
const MAX_BYTES: usize = 4 << 20;

impl<'a> Solver<'a> {
    pub(super) fn emit(&mut self, root: Set) -> Solved<Value> {
        let (mut solutions, mut order, mut next) = (HashMap::new(), vec![root], 0);
        while let Some(&set) = order.get(next) {
            next += 1;
            if let Entry::Vacant(entry) = solutions.entry(set) {
                let shapes = self.shapes(set)?.unwrap_or_default();
                order.extend(shapes.iter().flat_map(children));
                entry.insert(shapes);
            }
        }
        let mut writer = Writer {
            solutions,
            finite: HashSet::new(),
            defined: Vec::new(),
            indices: HashMap::new(),
            size: 0,
            bytes: 0,
        };
        loop {
            let known = writer.finite.len();
            for &set in order.iter().rev() {
                self.spend(1)?;
                if !writer.finite.contains(&set) && writer.solutions[&set].iter().any(|shape| writer.is_finite(shape)) {
                    writer.finite.insert(set);
                }
            }
            if writer.finite.len() == known {
                break;
            }
        }
        if !writer.finite.contains(&root) {
            return Err("no value that a grammar can give satisfies the schema with it".into());
        }
        let (mut schema, mut definitions) = (writer.union(root)?, Map::new());
        while let Some(&set) = writer.defined.get(definitions.len()) {
            definitions.insert(definitions.len().to_string(), writer.union(set)?);
        }
        schema["$defs"] = definitions.into();
        Ok(schema)
    }
}

fn children(shape: &Shape<'_>) -> Vec<Set> {
    match shape {
        Shape::Array(array) => array.prefix.iter().copied().chain([array.rest]).collect(),
        Shape::Object(object) => {
            let (members, regions) = (object.members.iter(), object.regions.iter());
            let sets = members.map(|member| member.values).chain(regions.map(|&(_, values)| values));
            sets.chain([object.others]).collect()
        }
        _ => Vec::new(),
    }
}

struct Writer<'a> {
    solutions: HashMap<Set, Rc<[Shape<'a>]>>,
    /// The sets that have a value of finite depth.
    finite: HashSet<Set>,
    /// Those that were referred to, in the order of first use.
    defined: Vec<Set>,
    indices: HashMap<Set, usize>,
    size: usize,
    bytes: usize,
}

impl<'a> Writer<'a> {
    fn is_finite(&self, shape: &Shape<'a>) -> bool {
        let is_finite = |set: Set| self.finite.contains(&set);
        match shape {
            Shape::Array(array) => array.required().all(is_finite),
            Shape::Object(object) => {
                let has_others = is_finite(object.others) || object.regions.iter().any(|&(_, set)| is_finite(set));
                let members = object.members.iter().filter(|member| is_finite(member.values));
                object.members.iter().all(|member| !member.is_required || is_finite(member.values))
                    && (has_others || members.count() >= object.count.least)
            }
            _ => true,
        }
    }

    fn child(&mut self, set: Set) -> Solved<Value> {
        self.size += 1;
        if !self.finite.contains(&set) {
            return Ok(false.into());
        }
        let is_small = matches!(&self.solutions[&set][..], [Shape::Constants(constants)] if constants.len() <= 3);
        if is_small || set == Set::ALL {
            return self.union(set);
        }
        let index = *self.indices.entry(set).or_insert_with(|| {
            self.defined.push(set);
            self.defined.len() - 1
        });
        Ok(json!({ "$ref": format!("#/$defs/{index}") }))
    }

    fn union(&mut self, set: Set) -> Solved<Value> {
        if set == Set::ALL {
            return Ok(json!({}));
        }
        let (shapes, mut branches) = (Rc::clone(&self.solutions[&set]), Vec::new());
        let members = shapes.iter().flat_map(|shape| if let Shape::Object(it) = shape { &it.members[..] } else { &[] });
        if members.filter(|member| !member.is_required && member.values != Set::EMPTY).count() > MAX_OPTIONAL {
            return Err(TOO_MANY_CASES.into());
        }
        for shape in shapes.iter() {
            if self.is_finite(shape) {
                let written = self.branches(shape)?;
                self.bytes += written.iter().map(|branch| branch.to_string().len()).sum::<usize>();
                branches.extend(written);
            }
            self.size += 1;
            if self.size > MAX_SUBSCHEMAS || self.bytes > MAX_BYTES {
                return Err(TOO_MANY_CASES.into());
            }
        }
        Ok(if branches.len() == 1 { branches.remove(0) } else { json!({ "anyOf": branches }) })
    }

    fn branches(&mut self, shape: &Shape<'a>) -> Solved<Vec<Value>> {
        Ok(vec![match shape {
            Shape::Constants(constants) => return Ok(constant_branches(constants)),
            Shape::Number(number) => number.schema()?,
            Shape::Text(text) => text.schema(),
            Shape::Array(array) => {
                let mut schema = json!({ "type": "array" });
                // Nothing can come after an item that has no values.
                let prefix: Vec<_> = array.prefix.iter().take_while(|set| self.finite.contains(set)).collect();
                let has_rest = prefix.len() == array.prefix.len() && prefix.len() < array.length.most;
                let may_repeat = prefix.len() > 1 || has_rest && self.finite.contains(&array.rest);
                if !prefix.is_empty() {
                    schema["prefixItems"] = prefix.into_iter().map(|&set| self.child(set)).collect::<Solved<_>>()?;
                }
                schema["items"] = if has_rest { self.child(array.rest)? } else { false.into() };
                array.length.write(&mut schema, "Items");
                if array.is_unique && may_repeat {
                    schema["uniqueItems"] = true.into();
                }
                schema
            }
            Shape::Object(object) => {
                let members = object.members.iter().map(|member| Ok((member.name, self.child(member.values)?)));
                let mut schema = json!({ "type": "object", "properties": members.collect::<Solved<Value>>()? });
                let required = object.members.iter().filter(|member| member.is_required);
                schema["required"] = required.map(|member| member.name).collect();
                schema["additionalProperties"] = self.child(object.others)?;
                let mut others = Vec::new();
                for (names, values) in &object.regions {
                    if self.finite.contains(values) {
                        others.push(json!({ "names": names.schema(), "values": self.child(*values)? }));
                    }
                }
                if !others.is_empty() {
                    schema[OTHERS] = others.into();
                }
                object.count.write(&mut schema, "Properties");
                schema
            }
        }])
    }
}

/// Whole types by name, since tool formats have more spellings for those, and strings apart from the rest.
fn constant_branches(constants: &[Constant<'_>]) -> Vec<Value> {
    let has_booleans = [true, false].iter().all(|&flag| constants.contains(&Constant::Boolean(flag)));
    let (mut strings, mut others, mut branches) = (Vec::new(), Vec::new(), Vec::new());
    for constant in constants {
        match constant {
            Constant::Null => branches.push(json!({ "type": "null" })),
            Constant::Boolean(true) if has_booleans => branches.push(json!({ "type": "boolean" })),
            Constant::Boolean(false) if has_booleans => {}
            Constant::Text(_) => strings.push(constant.value()),
            _ => others.push(constant.value()),
        }
    }
    let lists = [strings, others].into_iter().filter(|values| !values.is_empty());
    branches.into_iter().chain(lists.map(|values| json!({ "enum": values }))).collect()
}
