//! Narrows a variant to the values that fail a JSON schema, as `not`, `oneOf` and `if` need.
//!
//! A value fails a schema by breaking any one keyword, so each keyword gives ways to fail. Each way is exact, which
//! makes any selection of them valid.

use std::collections::HashSet;

use serde_json::Value;

use super::decimal::Decimal;
use super::document::Node;
use super::expand::{Kind, Later, Variant, Variants};
use super::keywords::{Admitted, members};
use super::{Compiler, Term};

/// The ways to fail multiply with each negation, so only this many are kept for an array or an object.
pub(super) const MAX_WAYS: usize = 8;
const MAX_SCALAR_WAYS: usize = 256;
/// A discriminator is sought this many objects deep.
const DISCRIMINATOR_DEPTH: usize = 3;

fn max_ways(kind: &Kind) -> usize {
    if matches!(kind, Kind::Array(_) | Kind::Object(_)) { MAX_WAYS } else { MAX_SCALAR_WAYS }
}

fn constants(schema: Node<'_>) -> Option<&[Value]> {
    schema
        .entries()
        .find(|(keyword, _)| ["const", "enum"].contains(keyword))
        .map(|(keyword, value)| members(keyword, value))
}

impl<'a> Compiler<'a, '_, '_> {
    pub(super) fn negate_all(&mut self, variant: Variant<'a>) -> Variants<'a> {
        let (most, mut variants) = (max_ways(&variant.kind), vec![variant]);
        while variants.iter().any(|variant| !variant.conditions.is_empty() || !variant.negations.is_empty()) {
            let mut next = Vec::new();
            for mut variant in variants {
                if next.len() >= most {
                    break;
                }
                let ways = match variant.conditions.pop_front().or_else(|| variant.negations.pop_front()) {
                    Some(later) => self.decide(&variant, later)?,
                    None => vec![variant],
                };
                for way in ways {
                    next.extend((!next.contains(&way)).then_some(way));
                }
            }
            variants = next;
        }
        Ok(variants)
    }

    pub(super) fn decide(&mut self, variant: &Variant<'a>, later: Later<'a>) -> Variants<'a> {
        self.spend(variant.cost())?;
        match later {
            Later::Fails(schema) => self.fail(variant, schema),
            Later::IsNot(constant) => self.fail_members(variant, std::slice::from_ref(constant.0)),
            Later::FailsOptions { options, from, chosen } => {
                let Some(option) = options.0.get(from) else { return Ok(vec![variant.clone()]) };
                let mut variant = variant.clone();
                variant.negations.push_front(Later::FailsOptions { options, from: from + 1, chosen });
                if from == chosen { Ok(vec![variant]) } else { self.fail(&variant, Node(option)) }
            }
            Later::Condition(schema, scope) => {
                let condition = Node(&schema.0["if"]);
                let branches =
                    [(self.fit(variant, condition, scope)?, "then"), (self.fail(variant, condition)?, "else")];
                let all = self.each(schema, branches, |this, (variants, keyword)| match schema.get(keyword) {
                    Some(branch) => this.each(branch, variants, |this, variant| this.fit(variant, branch, scope)),
                    None => Ok(variants.clone()),
                })?;
                self.viable(all)
            }
            Later::Dependency(key, demand, scope) => {
                let Kind::Object(objects) = &variant.kind else { unreachable!("only objects have dependencies") };
                let mut present = objects.clone();
                present.require(key);
                let mut all = if demand.is_array() || demand.is_string() {
                    let keys =
                        demand.0.as_str().map_or_else(|| self.keys(demand, present.size()), |key| Ok(vec![key]))?;
                    keys.into_iter().for_each(|key| present.require(key));
                    vec![variant.with(Kind::Object(present))]
                } else {
                    self.fit(&variant.with(Kind::Object(present)), demand, scope)?
                };
                all.push(variant.with(Kind::Object(objects.with(key, Term::Never))));
                self.viable(all)
            }
        }
    }

    /// Drops the variants that hold no value, as far as a look at the values inside them shows.
    pub(super) fn viable(&mut self, variants: Vec<Variant<'a>>) -> Variants<'a> {
        let mut kept = Vec::new();
        for variant in self.without_empty(variants)? {
            let is_viable = match &variant.kind {
                Kind::Array(arrays) => self.may_have_arrays(arrays)?,
                Kind::Object(objects) => self.may_have_objects(objects)?,
                _ => true,
            };
            kept.extend(is_viable.then_some(variant));
        }
        Ok(kept)
    }

    /// Returns the schema whose keywords can be broken. Up to draft 7, validators ignore those beside a reference.
    fn breakable(&mut self, schema: Node<'a>) -> Result<Option<Node<'a>>, String> {
        let Some(schema) = self.simplify(schema)? else { return Ok(None) };
        if schema.get("$ref").is_some()
            && self.root["$schema"].as_str().is_some_and(|draft| draft.contains("draft-0"))
            && let Some(target) = self.target(schema)?
        {
            return self.nested(schema, |this| this.breakable(target));
        }
        Ok(Some(schema))
    }

    /// Returns the variant if all its values fail the schema already, with the reason recorded so that it stays true.
    /// This spares the options of most unions any search.
    fn conflict(
        &mut self,
        variant: &Variant<'a>,
        schema: Node<'a>,
        depth: usize,
    ) -> Result<Option<Variant<'a>>, String> {
        self.spend(30)?;
        let Some(schema) = self.breakable(schema)? else { return Ok(None) };
        let types = schema.get("type").map(|types| self.admitted_by(types, &variant.kind)).transpose()?;
        if *schema == false || types == Some(Admitted::None) {
            return Ok(Some(variant.clone()));
        }
        if let Some(constants) = constants(schema)
            && self.fit_members(variant, constants)?.is_empty()
        {
            return Ok(Some(variant.clone()));
        }
        if let Kind::Object(objects) = &variant.kind {
            for &key in objects.required() {
                self.spend(10)?;
                if let Some(property) = schema["properties"].get(key).map(|_| Node(&schema.0["properties"][key])) {
                    let terms = self.property_terms(objects, key)?;
                    if depth > 0 && self.all_conflict(&terms, property, depth - 1)? {
                        return Ok(Some(variant.with(Kind::Object(objects.with(key, Term::Fails(property))))));
                    }
                }
            }
            for key in schema.get("required").into_iter().flat_map(Node::items).filter_map(|key| key.0.as_str()) {
                self.spend(10 + objects.size())?;
                if !objects.offers(key) {
                    return Ok(Some(variant.with(Kind::Object(objects.with(key, Term::Never)))));
                }
            }
        }
        for part in self.target(schema)?.into_iter().chain(schema.get("allOf").into_iter().flat_map(Node::items)) {
            if let Some(found) = self.nested(schema, |this| this.conflict(variant, part, depth))? {
                return Ok(Some(found));
            }
        }
        for options in ["anyOf", "oneOf"].into_iter().filter_map(|keyword| schema.get(keyword)) {
            let mut found = Some(variant.clone());
            for option in options.items() {
                let Some(so_far) = &found else { break };
                found = self.nested(schema, |this| this.conflict(so_far, option, depth))?;
            }
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Whether the options are told apart by constants, their own or those of a key that all require. Such a tagged
    /// union needs no negations, whose number grows with the square of the options.
    pub(super) fn are_tagged(&mut self, options: &[Node<'a>], kind: &Kind) -> Result<bool, String> {
        let required = |option: Node<'a>| {
            option.get("required").into_iter().flat_map(Node::items).filter_map(|key| key.0.as_str())
        };
        let first = options.first().map(|&first| self.breakable(first)).transpose()?.flatten();
        let keys = first.into_iter().flat_map(required).filter(|_| matches!(kind, Kind::Object(_)));
        'keys: for key in [None].into_iter().chain(keys.map(Some)) {
            let mut tags = HashSet::new();
            for &option in options {
                let mut tag = self.breakable(option)?;
                if let (Some(key), Some(option)) = (key, tag) {
                    self.spend(required(option).count())?;
                    let property =
                        option.0["properties"].get(key).filter(|_| required(option).any(|other| other == key));
                    tag = property.map(|property| self.breakable(Node(property))).transpose()?.flatten();
                }
                let Some(constants) = tag.and_then(constants) else { continue 'keys };
                self.spend(30 + 10 * constants.len())?;
                // Numbers can be equal in more than one spelling, and so can what holds them.
                let is_plain = |constant: &Value| constant.is_string() || constant.is_i64() || constant.is_null();
                if !constants.iter().all(|constant| is_plain(constant) && tags.insert(constant)) {
                    continue 'keys;
                }
            }
            return Ok(true);
        }
        Ok(false)
    }

    fn all_conflict(&mut self, terms: &[Term<'a>], schema: Node<'a>, depth: usize) -> Result<bool, String> {
        let plain = Vec::from_iter(terms.iter().copied().filter(|term| !matches!(term, Term::Fails(_))));
        let Some(kinds) = self.expand(&plain)? else { return Ok(false) };
        for kind in kinds.iter() {
            let variant = Variant { kind: kind.clone(), conditions: [].into(), negations: [].into() };
            self.spend(variant.cost())?;
            if self.conflict(&variant, schema, depth)?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn fail(&mut self, variant: &Variant<'a>, schema: Node<'a>) -> Variants<'a> {
        if let Some(found) = self.conflict(variant, schema, DISCRIMINATOR_DEPTH)? {
            return Ok(vec![found]);
        }
        let Some(schema) = self.breakable(schema)? else { return Ok(Vec::new()) };
        let mut keywords = Vec::from_iter(schema.entries());
        // Leaving a key out changes a value the least, so those ways come first.
        keywords.sort_by_key(|(keyword, _)| *keyword != "required");
        let mut all = Vec::new();
        for (keyword, value) in keywords {
            self.spend(variant.cost())?;
            all.extend(self.nested(schema, |this| this.break_keyword(variant, schema, keyword, value))?);
            if all.contains(variant) {
                return Ok(vec![variant.clone()]);
            }
            if all.len() >= max_ways(&variant.kind) {
                break;
            }
        }
        Ok(all)
    }

    fn fail_each(&mut self, variants: Vec<Variant<'a>>, schema: Node<'a>) -> Variants<'a> {
        let mut all = self.each(schema, variants, |this, variant| this.fail(variant, schema))?;
        all.truncate(all.first().map_or(0, |variant| max_ways(&variant.kind)));
        Ok(all)
    }

    fn break_keyword(
        &mut self,
        variant: &Variant<'a>,
        schema: Node<'a>,
        keyword: &str,
        value: Node<'a>,
    ) -> Variants<'a> {
        let mut kind = variant.kind.clone();
        match (&mut kind, keyword) {
            (_, "enum" | "const") => return self.fail_members(variant, members(keyword, value)),
            (_, "$ref" | "$dynamicRef" | "$recursiveRef" | "allOf") => {
                let parts = if keyword == "allOf" { self.list(value)? } else { Vec::from_iter(self.target(schema)?) };
                return self.each(value, parts, |this, &part| this.fail(variant, part));
            }
            (_, "anyOf" | "oneOf") => {
                let options = self.list(value)?;
                return options
                    .into_iter()
                    .try_fold(vec![variant.clone()], |variants, option| self.fail_each(variants, option));
            }
            (_, "not") => return self.fit(variant, value, None).and_then(|variants| self.viable(variants)),
            (_, "if") => {
                let mut all = Vec::new();
                if let Some(branch) = schema.get("then") {
                    let met = self.fit(variant, value, None)?;
                    all.extend(self.fail_each(met, branch)?);
                }
                if let Some(branch) = schema.get("else") {
                    let unmet = self.fail(variant, value)?;
                    all.extend(self.fail_each(unmet, branch)?);
                }
                return self.viable(all);
            }
            (Kind::Number(numbers), "type") if self.admitted_by(value, &variant.kind)? == Admitted::Integers => {
                numbers.divide(Decimal::ONE, false);
            }
            (Kind::Number(numbers), "multipleOf") => numbers.divide(self.divisor(value)?, false),
            (Kind::Number(numbers), _) => match self.bound(schema, keyword, value, false)? {
                Some((is_max, bound)) => numbers.bound(is_max, bound),
                None => return Ok(Vec::new()),
            },
            (Kind::String(strings), "pattern") => strings.patterns.push((self.pattern(value)?, false)),
            (kind, _) => match (kind.count_for(keyword), &variant.kind) {
                (Some(count), _) if keyword.starts_with("max") => count.at_least(self.count(value)?.saturating_add(1)),
                (Some(count), _) if self.count(value)? > 0 => count.at_most(self.count(value)? - 1),
                (None, Kind::Array(arrays)) => {
                    let ways = self.break_array_keyword(arrays, schema, keyword, value)?;
                    return self.first_viable(variant, ways.into_iter().map(Kind::Array));
                }
                (None, Kind::Object(objects)) => {
                    let ways = self.break_object_keyword(objects, schema, keyword, value)?;
                    return self.first_viable(variant, ways.into_iter().map(Kind::Object));
                }
                _ => return Ok(Vec::new()),
            },
        }
        self.viable(vec![variant.with(kind)])
    }

    fn first_viable(&mut self, variant: &Variant<'a>, kinds: impl Iterator<Item = Kind<'a>>) -> Variants<'a> {
        let mut all = Vec::new();
        for kind in kinds {
            if all.len() < MAX_WAYS {
                all.extend(self.viable(vec![variant.with(kind)])?);
            }
        }
        Ok(all)
    }

    fn fail_members(&mut self, variant: &Variant<'a>, members: &'a [Value]) -> Variants<'a> {
        self.spend(variant.cost() + 20 * members.len())?;
        let mut kind = variant.kind.clone();
        match &mut kind {
            Kind::Null | Kind::Bool(_) if !self.fit_members(variant, members)?.is_empty() => return Ok(Vec::new()),
            Kind::Null | Kind::Bool(_) => {}
            Kind::Number(numbers) => numbers.excluded.extend(self.numbers(members)?),
            Kind::String(strings) => strings.excluded.extend(members.iter().filter_map(Value::as_str)),
            Kind::Array(_) | Kind::Object(_) => {
                let mut variants = vec![variant.clone()];
                for member in members.iter().map(Node) {
                    variants = self.each(member, variants, |this, variant| {
                        this.spend(variant.cost() * (3 + 2 * (member.items().count() + member.entries().count())))?;
                        match &variant.kind {
                            Kind::Array(arrays) if member.is_array() => {
                                this.first_viable(variant, arrays.other_than(member).into_iter().map(Kind::Array))
                            }
                            Kind::Object(objects) if member.is_object() => {
                                this.first_viable(variant, objects.other_than(member).into_iter().map(Kind::Object))
                            }
                            _ => Ok(vec![variant.clone()]),
                        }
                    })?;
                    variants.truncate(MAX_WAYS);
                }
                return Ok(variants);
            }
        }
        self.without_empty(vec![variant.with(kind)])
    }
}
