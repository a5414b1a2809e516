//! Objects with a set for each member that some schema names, and rules for the others.
//!
//! An object that lists properties and says nothing of others is closed, since models otherwise invent them without
//! end. Conditions and exclusions wait until that is known: most of the ways to fail a schema then fall away.

use serde_json::Value;

use super::exclude::Rest;
use super::shapes::{Constant, Node, Shape, Span};
use super::strings::Text;
use super::{MAX_SHAPES, Set, Solved, Solver, TOO_MANY_CASES, list};

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Object<'a> {
    pub(super) members: Vec<Member<'a>>,
    pub(super) count: Span,
    /// What the members that are not named hold. Once it is finished, either this is empty or `regions` is.
    pub(super) others: Set,
    /// Once it is finished, such members by their names.
    pub(super) regions: Regions<'a>,
    pub(super) tasks: Vec<Task<'a>>,
    /// Whether the current task may add a member to it, though it is closed.
    pub(super) invents: bool,
    /// What `propertyNames` leaves.
    names: Set,
    /// Patterns that only named members may match.
    barred: Vec<&'a str>,
    /// The schemas that apply to it and have `patternProperties` or `additionalProperties`.
    rules: Vec<Node<'a>>,
    /// Whether it must have a member that is not named.
    needs_other: bool,
    lists_properties: bool,
    is_open: bool,
    /// Whether its tasks have begun. What they list does not close it.
    is_settling: bool,
}

/// Names, each with the values that a member of such a name may have.
type Regions<'a> = Vec<(Text<'a>, Set)>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Member<'a> {
    pub(super) name: &'a str,
    /// Empty if it must be absent.
    pub(super) values: Set,
    pub(super) is_required: bool,
    /// Whether some `properties` has given it its place.
    is_listed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Task<'a> {
    /// A schema with an `if`.
    Condition(Node<'a>),
    /// A schema that it has to fail.
    Exclusion(Node<'a>),
}

impl<'a> Object<'a> {
    pub(super) fn size(&self) -> usize {
        self.members.len() + self.rules.len() + self.barred.len() + self.regions.len() + self.tasks.len() / 8
    }

    /// Conditions go first, since they may list more properties.
    pub(super) fn next_task(&mut self) -> Option<Task<'a>> {
        self.is_settling = true;
        let index = self.tasks.iter().position(|task| matches!(task, Task::Condition(_))).unwrap_or(0);
        (!self.tasks.is_empty()).then(|| self.tasks.remove(index))
    }

    fn is_closed(&self) -> bool {
        self.lists_properties && !self.is_open && !self.needs_other && self.count.least <= self.members.len()
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.members.iter().position(|member| member.name == name)
    }

    /// Whether failing a schema is no reason for it to have this member.
    fn shuts_out(&self, name: &str) -> bool {
        self.is_closed() && !self.invents && self.position(name).is_none()
    }

    fn required(&self) -> usize {
        self.members.iter().filter(|member| member.is_required).count()
    }

    fn optional(&mut self) -> impl Iterator<Item = &mut Member<'a>> {
        self.members.iter_mut().filter(|member| !member.is_required && member.values != Set::EMPTY)
    }
}

fn entries(value: &Value) -> impl Iterator<Item = (&str, &Value)> {
    value.as_object().into_iter().flatten().map(|(name, schema)| (name.as_str(), schema))
}

impl<'a> Solver<'a> {
    pub(super) fn restrict_object(
        &mut self,
        mut object: Object<'a>,
        keyword: &str,
        value: &'a Value,
        schema: &'a Value,
    ) -> Solved<Option<Object<'a>>> {
        match keyword {
            "properties" => {
                for (name, schema) in entries(value) {
                    let index = self.member(&mut object, name)?;
                    object.members[index].values = self.and(object.members[index].values, schema, true)?;
                    if !object.members[index].is_listed {
                        let member = object.members.remove(index);
                        object.members.push(Member { is_listed: true, ..member });
                    }
                    object.lists_properties |= !object.is_settling && schema != false;
                }
                // A value may have the properties of several branches.
                for branch in list(&schema["anyOf"]) {
                    let branch = branch.get("$ref").map_or(branch, |reference| self.target(reference));
                    self.spend(1 + entries(&branch["properties"]).count())?;
                    object.is_open |= entries(&branch["properties"]).any(|(name, _)| value.get(name).is_none());
                }
            }
            "required" => {
                for name in list(value).iter().filter_map(Value::as_str) {
                    let index = self.member(&mut object, name)?;
                    object.members[index].is_required = true;
                }
            }
            "patternProperties" | "additionalProperties" if !object.rules.contains(&Node(schema)) => {
                for member in &mut object.members {
                    member.values = self.under_rule(member.values, member.name, schema)?;
                }
                object.rules.push(Node(schema));
                object.is_open = true;
            }
            "propertyNames" => object.names = self.and(object.names, value, true)?,
            "minProperties" | "maxProperties" => {
                if !object.count.narrow(keyword, value, true) {
                    return Ok(None);
                }
            }
            _ => return Ok(Some(object)),
        }
        self.checked_object(object)
    }

    pub(super) fn fail_object(
        &mut self,
        object: &Object<'a>,
        keyword: &str,
        value: &'a Value,
        schema: &'a Value,
    ) -> Solved<Rest<'a>> {
        let names = object.members.iter().map(|member| member.name);
        match keyword {
            "required" => {
                let names = list(value).iter().filter_map(Value::as_str);
                self.any_way(names, |solver, name| solver.without_member(object, name))
            }
            "properties" => self.any_way(entries(value), |solver, (name, it)| solver.fail_member(object, name, it)),
            "patternProperties" => self.any_way(entries(value), |solver, (pattern, schema)| {
                let rest = solver.any_way(names.clone(), |solver, name| match solver.is_match(pattern, name)? {
                    true => solver.fail_member(object, name, schema),
                    false => Ok(Rest::default()),
                })?;
                if !rest.is_whole && solver.may_have_others(object) {
                    solver.lose(&Shape::Object(object.clone()), "`patternProperties` cannot be made to fail");
                }
                Ok(rest)
            }),
            "additionalProperties" => self.any_way(names.map(Some).chain([None]), |solver, name| match name {
                Some(name) if solver.is_additional(name, schema)? => solver.fail_member(object, name, value),
                Some(_) => Ok(Rest::default()),
                None => solver.fail_other(object, schema),
            }),
            "propertyNames" => {
                let failing = self.and(Set::ALL, value, false)?;
                let rest = self.any_way(names, |solver, name| match solver.has_name(failing, name)? {
                    true => solver.fail_member(object, name, &Value::Bool(false)),
                    false => Ok(Rest::default()),
                })?;
                if self.may_have_others(object) {
                    self.lose(&Shape::Object(object.clone()), "`propertyNames` cannot be made to fail");
                }
                Ok(rest)
            }
            "minProperties" | "maxProperties" => {
                let mut narrowed = object.clone();
                let fits = narrowed.count.narrow(keyword, value, false) && narrowed.required() <= narrowed.count.most;
                Ok(Rest::of(&Shape::Object(object.clone()), Vec::from_iter(fits.then_some(Shape::Object(narrowed)))))
            }
            _ => Ok(Rest::default()),
        }
    }

    fn may_have_others(&self, object: &Object<'a>) -> bool {
        let forbids =
            |rule: &Node<'_>| rule.0["additionalProperties"] == false && rule.0["patternProperties"].is_null();
        (!object.is_closed() || object.invents) && !object.rules.iter().any(forbids)
    }

    fn without_member(&mut self, object: &Object<'a>, name: &'a str) -> Solved<Rest<'a>> {
        self.spend(object.size())?;
        let mut narrowed = object.clone();
        let index = self.member(&mut narrowed, name)?;
        let member = &mut narrowed.members[index];
        if member.is_required {
            return Ok(Rest::default());
        }
        let values = std::mem::replace(&mut member.values, Set::EMPTY);
        let is_whole = object.shuts_out(name) || !self.has_values(values)?;
        Ok(Rest { pieces: vec![Shape::Object(narrowed)], is_whole })
    }

    /// The objects that have the member, with a value that fails `schema`.
    fn fail_member(&mut self, object: &Object<'a>, name: &'a str, schema: &'a Value) -> Solved<Rest<'a>> {
        self.spend(1 + object.size())?;
        if object.shuts_out(name) {
            return Ok(Rest::default());
        }
        let mut narrowed = object.clone();
        let index = self.member(&mut narrowed, name)?;
        let before = narrowed.members[index];
        let values = self.and(before.values, schema, false)?;
        if !self.has_values(values)? {
            return Ok(Rest::default());
        }
        narrowed.members[index] = Member { values, is_required: true, ..before };
        let is_whole = before.is_required && self.is_certain(before.values, schema, false)?;
        Ok(Rest { pieces: vec![Shape::Object(narrowed)], is_whole })
    }

    /// The objects that have members without a name of their own, all of which fail the `additionalProperties`.
    fn fail_other(&mut self, object: &Object<'a>, schema: &'a Value) -> Solved<Rest<'a>> {
        let mut narrowed = object.clone();
        narrowed.others = self.and(object.others, &schema["additionalProperties"], false)?;
        if narrowed.others == Set::EMPTY || !self.may_have_others(object) {
            return Ok(Rest::default());
        }
        for (name, _) in entries(&schema["properties"]) {
            self.member(&mut narrowed, name)?;
        }
        for (pattern, _) in entries(&schema["patternProperties"]) {
            // Those that match would not be additional.
            if !narrowed.barred.contains(&pattern) {
                narrowed.barred.push(pattern);
            }
        }
        narrowed.needs_other = true;
        let is_whole = object.needs_other && narrowed.others == object.others;
        Ok(Rest { pieces: vec![Shape::Object(narrowed)], is_whole })
    }

    /// The index of a member, which is added if need be.
    fn member(&mut self, object: &mut Object<'a>, name: &'a str) -> Solved<usize> {
        self.spend(1 + object.members.len() / 16)?;
        if let Some(index) = object.position(name) {
            return Ok(index);
        }
        let mut values = Set::ALL;
        for rule in &object.rules {
            values = self.under_rule(values, name, rule.0)?;
        }
        object.members.push(Member { name, values, is_required: false, is_listed: false });
        Ok(object.members.len() - 1)
    }

    /// What the `patternProperties` and `additionalProperties` of `rule` leave of a member's values.
    fn under_rule(&mut self, mut values: Set, name: &str, rule: &'a Value) -> Solved<Set> {
        for (pattern, schema) in entries(&rule["patternProperties"]) {
            if self.is_match(pattern, name)? {
                values = self.and(values, schema, true)?;
            }
        }
        match rule.get("additionalProperties") {
            Some(schema) if self.is_additional(name, rule)? => self.and(values, schema, true),
            _ => Ok(values),
        }
    }

    fn is_additional(&mut self, name: &str, rule: &'a Value) -> Solved<bool> {
        self.spend(1)?;
        let mut is_additional = rule["properties"].get(name).is_none();
        for (pattern, _) in entries(&rule["patternProperties"]) {
            is_additional = is_additional && !self.is_match(pattern, name)?;
        }
        Ok(is_additional)
    }

    fn has_name(&mut self, names: Set, name: &str) -> Solved<bool> {
        for shape in self.shapes(names)?.iter().flat_map(|shapes| shapes.iter()) {
            if self.admits(shape, Constant::Text(name))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn checked_object(&mut self, object: Object<'a>) -> Solved<Option<Object<'a>>> {
        for member in object.members.iter().filter(|member| member.is_required) {
            if !self.has_values(member.values)? {
                return Ok(None);
            }
        }
        Ok((object.required() <= object.count.most).then_some(object))
    }

    /// Works its rules into `others` or `regions`, and leaves it with a count that llguidance can keep.
    pub(super) fn finish_object(&mut self, mut object: Object<'a>) -> Solved<Vec<Shape<'a>>> {
        let mut regions = if object.is_closed() { Vec::new() } else { self.regions(&mut object)? };
        let has_others = !regions.is_empty();
        let others = regions.pop_if(|(names, _)| *names == Text::default()).map_or(Set::EMPTY, |(_, values)| values);
        for member in &mut object.members {
            let is_named = object.names == Set::ALL || self.has_name(object.names, member.name)?;
            if !is_named || !self.has_values(member.values)? {
                member.values = Set::EMPTY;
            }
        }
        object.members.retain(|member| has_others || member.is_required || member.values != Set::EMPTY);
        if object.needs_other {
            if !has_others {
                return Ok(Vec::new());
            }
            object.optional().for_each(|member| member.values = Set::EMPTY);
            object.count.least = object.count.least.max(object.required() + 1);
        }
        let members = object.members.iter().map(|member| Member { is_listed: true, ..*member }).collect();
        match self.checked_object(Object { members, count: object.count, others, regions, ..Object::default() })? {
            Some(object) => self.split_by_count(object, has_others),
            None => Ok(Vec::new()),
        }
    }

    /// The names that members have besides those named, in groups with the same values. If there are no rules for names,
    /// the one group has all strings. The names that `propertyNames` lists become members.
    fn regions(&mut self, object: &mut Object<'a>) -> Solved<Regions<'a>> {
        let shapes = match object.names {
            Set::ALL => [Shape::Text(Text::default())].into(),
            names => self.shapes(names)?.ok_or("`propertyNames` cannot refer to the object's own schema")?,
        };
        let mut regions = Vec::new();
        for shape in shapes.iter() {
            match shape {
                Shape::Text(text) => regions.push((text.clone(), object.others)),
                Shape::Constants(constants) => {
                    for name in constants.iter().filter_map(|constant| constant.text()) {
                        self.member(object, name)?;
                    }
                }
                _ => {}
            }
        }
        for pattern in &object.barred {
            regions = self.split_regions(regions, pattern)?.1;
        }
        for rule in &object.rules {
            let (mut matched, mut unmatched) = (Vec::new(), regions);
            for (pattern, schema) in entries(&rule.0["patternProperties"]) {
                let ((again, once), (first, never)) =
                    (self.split_regions(matched, pattern)?, self.split_regions(unmatched, pattern)?);
                (matched, unmatched) = ([once, self.narrow_regions([again, first].concat(), schema)?].concat(), never);
            }
            let additional = rule.0.get("additionalProperties").unwrap_or(&Value::Bool(true));
            regions = [matched, self.narrow_regions(unmatched, additional)?].concat();
        }
        let mut usable = Vec::new();
        for (names, values) in regions {
            if !self.has_values(values)? {
                continue;
            }
            // llguidance keeps the named members out of `additionalProperties` itself.
            if names == Text::default() {
                return Ok(vec![(names, values)]);
            }
            usable.extend(self.except(names, object.members.iter().map(|member| member.name))?.map(|it| (it, values)));
        }
        Ok(usable)
    }

    /// The parts of `regions` that match `pattern`, and those that do not.
    fn split_regions(&mut self, regions: Regions<'a>, pattern: &'a str) -> Solved<(Regions<'a>, Regions<'a>)> {
        let (mut inside, mut outside) = (Vec::new(), Vec::new());
        for (names, values) in regions {
            inside.extend(self.narrow_by_pattern(names.clone(), pattern, true)?.map(|names| (names, values)));
            outside.extend(self.narrow_by_pattern(names, pattern, false)?.map(|names| (names, values)));
        }
        Ok((inside, outside))
    }

    fn narrow_regions(&mut self, regions: Regions<'a>, schema: &'a Value) -> Solved<Regions<'a>> {
        regions.into_iter().map(|(names, values)| Ok((names, self.and(values, schema, true)?))).collect()
    }

    /// llguidance counts optional members only as far as one, so they are made required or absent until that is enough.
    fn split_by_count(&mut self, object: Object<'a>, has_others: bool) -> Solved<Vec<Shape<'a>>> {
        let (mut shapes, mut open) = (Vec::new(), vec![object]);
        while let Some(mut object) = open.pop() {
            self.spend(object.size())?;
            let required = object.required();
            if required == object.count.most {
                object.optional().for_each(|member| member.values = Set::EMPTY);
            }
            let optional = object.optional().count();
            let possible = if has_others { usize::MAX } else { required + optional };
            let Span { least, most } = object.count;
            if least > possible.min(most) || required > most {
                continue;
            }
            let (least, most) =
                (if least > required { least } else { 0 }, if most < possible { most } else { usize::MAX });
            object.count = Span { least, most };
            let counts_to_one = least <= required + 1 && [usize::MAX, required + 1].contains(&most);
            if optional == 0 && least > required + 1 {
                let reason = "a grammar cannot keep names from repeating; list the properties in `required`";
                shapes.extend(self.lose(&Shape::Object(object), reason));
            } else if optional == 0 || object.count == Span::default() || counts_to_one && !has_others {
                shapes.push(Shape::Object(object));
            } else {
                let mut absent = object.clone();
                absent.optional().take(1).for_each(|member| member.values = Set::EMPTY);
                object.optional().take(1).for_each(|member| member.is_required = true);
                open.extend([absent, object]);
            }
            if shapes.len() > MAX_SHAPES {
                return Err(TOO_MANY_CASES.into());
            }
        }
        Ok(shapes)
    }
}
