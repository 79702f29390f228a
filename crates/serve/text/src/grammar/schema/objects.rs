//! Gathers what a JSON schema demands of an object, and writes the grammar rules for the objects that meet it.
//!
//! The listed keys come first, in the schema's order. An open object may go on with other keys, in any order.

use std::collections::HashSet;

use super::document::Node;
use super::expand::{Kind, Scope};
use super::notation::{Marks, Notation};
use super::strings::{Pattern, Strings};
use super::{Compiler, Count, States, Term, Terms};
use crate::grammar::rules::Symbol;

const MAX_PATTERNS: usize = 64;
/// If `maxProperties` leaves room for this many other keys beside the listed ones, keys are not counted one by one.
const AMPLE_KEYS: usize = 64;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Objects<'a> {
    pub count: Count,
    required: Vec<&'a str>,
    /// The schemas that have keywords about properties.
    schemas: Vec<(Node<'a>, Scope<'a>)>,
    /// Further demands on the value of a key.
    demands: Vec<(&'a str, Term<'a>)>,
    is_closed: bool,
    /// If this is set, there must be a key that is not listed, and all such keys and their values meet it.
    others: Option<Box<(Strings<'a>, Terms<'a>)>>,
}

/// A key, or all the keys that are not listed and match just these patterns.
#[derive(Clone, Copy)]
enum Key<'k, 'a> {
    Listed(&'a str),
    Other(&'k [&'a str]),
}

fn patterns(schema: Node<'_>) -> impl Iterator<Item = (Pattern<'_>, Node<'_>)> {
    schema.entries_of("patternProperties").map(|(regex, value)| (Pattern::Regex(regex, value), value))
}

impl<'a> Objects<'a> {
    pub fn size(&self) -> usize {
        let others =
            self.others.as_ref().map_or(0, |others| others.0.excluded.len() + others.0.patterns.len() + others.1.len());
        self.required.len() + self.schemas.len() + self.demands.len() + others
    }

    pub fn note(&mut self, keyword: &str, schema: Node<'a>, scope: Scope<'a>) {
        const KEYWORDS: [&str; 5] =
            ["properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"];
        if KEYWORDS.contains(&keyword) && !self.schemas.contains(&(schema, scope)) {
            self.schemas.push((schema, scope));
        }
    }

    pub fn required(&self) -> &[&'a str] {
        &self.required
    }

    pub fn require(&mut self, key: &'a str) {
        if !self.required.contains(&key) {
            self.required.push(key);
        }
    }

    pub fn with(&self, key: &'a str, term: Term<'a>) -> Self {
        let mut objects = self.clone();
        if !objects.demands.contains(&(key, term)) {
            objects.demands.push((key, term));
        }
        objects
    }

    fn having(&self, key: &'a str, term: Term<'a>) -> Self {
        let mut objects = self.with(key, term);
        objects.require(key);
        objects
    }

    fn properties(&self) -> impl Iterator<Item = &'a str> {
        self.schemas.iter().flat_map(|(schema, _)| schema.entries_of("properties")).map(|(key, _)| key)
    }

    fn listed(&self) -> Vec<&'a str> {
        let mut seen = HashSet::new();
        self.properties().chain(self.required.iter().copied()).filter(|key| seen.insert(*key)).collect()
    }

    /// Says whether the key can be present, judging only by its name.
    pub fn offers(&self, key: &'a str) -> bool {
        let is_listed = || {
            self.required.contains(&key)
                || self.schemas.iter().any(|(schema, _)| schema["properties"].get(key).is_some())
        };
        (!self.is_closed || is_listed()) && !self.demands.contains(&(key, Term::Never))
    }

    /// Returns the object without unlisted keys, or `None` if it lists none or asks for others. JSON Schema allows them
    /// by default, but a model would then write on where the schema's author meant nothing to be.
    pub fn closed(&self) -> Option<Self> {
        let has = |keyword: &str, is_meant: fn(Node) -> bool| {
            self.schemas.iter().filter_map(|(schema, _)| schema.get(keyword)).any(is_meant)
        };
        let asks_for_others = has("patternProperties", |patterns| patterns.entries().next().is_some())
            || ["additionalProperties", "unevaluatedProperties"]
                .iter()
                .any(|keyword| has(keyword, |schema| *schema != false))
            || self.count.min > 0 && self.count.min as usize > self.listed().len()
            || self.others.is_some();
        (self.properties().next().is_some() && !asks_for_others).then(|| Self { is_closed: true, ..self.clone() })
    }

    pub fn equal_to(&self, constant: Node<'a>) -> Self {
        let (mut objects, known) = (self.clone(), HashSet::<_>::from_iter(&self.required));
        objects.required.extend(constant.entries().map(|(key, _)| key).filter(|key| !known.contains(key)));
        objects.demands.extend(constant.entries().map(|(key, value)| (key, Term::Is(value))));
        objects.count.at_most(constant.entries().count());
        objects
    }

    pub fn other_than(&self, constant: Node<'a>) -> Vec<Self> {
        let mut larger = self.clone();
        larger.count.at_least(constant.entries().count() + 1);
        let differing = constant.entries().map(|(key, value)| self.with(key, Term::IsNot(value)));
        differing.chain([larger]).collect()
    }
}

impl<'a> Compiler<'a, '_, '_> {
    pub(super) fn property_terms(&mut self, objects: &Objects<'a>, key: &'a str) -> Result<Terms<'a>, String> {
        self.value_terms(objects, Key::Listed(key))
    }

    fn value_terms(&mut self, objects: &Objects<'a>, key: Key<'_, 'a>) -> Result<Terms<'a>, String> {
        self.spend(objects.demands.len() + objects.schemas.len() * (30 + objects.schemas.len()))?;
        let (mut terms, mut evaluated) = (Vec::new(), Vec::new());
        for &(schema, scope) in &objects.schemas {
            let listed = if let Key::Listed(key) = key { schema.0["properties"].get(key) } else { None };
            terms.extend(listed.map(|listed| Term::Fits(Node(listed))));
            let mut is_covered = listed.is_some();
            for (pattern, value) in patterns(schema) {
                self.spend(10)?;
                let [may_match, matches] = match key {
                    Key::Listed(key) => [self.is_found(pattern, key, false)?, self.is_found(pattern, key, true)?],
                    Key::Other(matched) => [matched.contains(&pattern.text().0); 2],
                };
                terms.extend(may_match.then_some(Term::Fits(value)));
                is_covered |= matches;
            }
            let additional = schema.get("additionalProperties").filter(|_| !is_covered);
            terms.extend(additional.map(Term::Fits));
            if is_covered || additional.is_some() {
                evaluated.extend([Some(schema), scope]);
            }
            evaluated.extend(schema.get("unevaluatedProperties").map(|_| scope));
        }
        let unevaluated = objects.schemas.iter().filter(|(schema, _)| !evaluated.contains(&Some(*schema)));
        terms.extend(unevaluated.filter_map(|(schema, _)| schema.get("unevaluatedProperties")).map(Term::Fits));
        match key {
            Key::Listed(key) => {
                terms.extend(objects.demands.iter().filter(|(at, _)| *at == key).map(|&(_, term)| term))
            }
            Key::Other(_) => terms.extend(objects.others.iter().flat_map(|others| &others.1)),
        }
        Ok(terms)
    }

    pub(super) fn may_have_objects(&mut self, objects: &Objects<'a>) -> Result<bool, String> {
        // The key that was required last is the likeliest to be impossible.
        for &key in objects.required.iter().rev() {
            let terms = self.property_terms(objects, key)?;
            if !self.may_be_met(&terms)? {
                return Ok(false);
            }
        }
        let has_patterns = objects.schemas.iter().any(|&(schema, _)| patterns(schema).next().is_some());
        if objects.others.is_some() && !has_patterns {
            let terms = self.value_terms(objects, Key::Other(&[]))?;
            return Ok(!objects.is_closed && self.may_be_met(&terms)?);
        }
        Ok(objects.count.max.is_none_or(|max| objects.required.len() <= max as usize))
    }

    pub(super) fn count_objects(&mut self, objects: &Objects<'a>, depth: usize) -> Result<usize, String> {
        let has_optional = objects.count.has_room_after(objects.required.len());
        let mut total = if has_optional && !objects.is_closed { usize::MAX } else { 1 };
        for key in objects.listed() {
            let (terms, is_required) = (self.property_terms(objects, key)?, objects.required.contains(&key));
            if total < usize::MAX && (is_required || has_optional) {
                total =
                    total.saturating_mul(self.count_values(&terms, depth + 1)?.saturating_add((!is_required).into()));
            }
        }
        Ok(total)
    }

    pub(super) fn break_object_keyword(
        &mut self,
        objects: &Objects<'a>,
        schema: Node<'a>,
        keyword: &str,
        value: Node<'a>,
    ) -> Result<Vec<Objects<'a>>, String> {
        let way_cost = 200 + 30 * objects.size();
        let mut ways = Vec::new();
        // This way has a key that is not listed, which fails `schema` and matches the patterns as they say.
        let with_other = |excluded: Vec<&'a str>, patterns: Vec<(Pattern<'a>, bool)>, schema| {
            let mut objects = objects.clone();
            let (keys, terms) = &mut **objects.others.get_or_insert_default();
            keys.excluded.extend(excluded);
            keys.patterns.extend(patterns);
            terms.push(Term::Fails(schema));
            (!objects.is_closed).then_some(objects)
        };
        match keyword {
            "required" if value.is_array() => {
                let keys = self.keys(value, objects.size())?;
                self.spend(keys.len() * way_cost)?;
                let optional = keys.into_iter().filter(|key| !objects.required.contains(key));
                ways.extend(optional.map(|key| objects.with(key, Term::Never)));
            }
            "properties" => {
                for (key, property) in value.entries().filter(|(key, _)| objects.offers(key)) {
                    self.spend(way_cost)?;
                    // The options of a union often repeat a property word for word.
                    let is_same = |term: &Term| matches!(term, Term::Fits(ours) if ours.0 == property.0);
                    if !self.property_terms(objects, key)?.iter().any(is_same) {
                        ways.push(objects.having(key, Term::Fails(property)));
                    }
                }
            }
            "patternProperties" => {
                for (pattern, property) in patterns(schema) {
                    for key in objects.listed() {
                        self.spend(way_cost)?;
                        ways.extend(
                            self.is_found(pattern, key, true)?.then(|| objects.having(key, Term::Fails(property))),
                        );
                    }
                    self.spend(way_cost)?;
                    ways.extend(with_other(Vec::new(), vec![(pattern, true)], property));
                }
            }
            "additionalProperties" => {
                for key in objects.listed() {
                    self.spend(way_cost)?;
                    let mut is_covered = schema["properties"].get(key).is_some();
                    for (pattern, _) in patterns(schema) {
                        is_covered = is_covered || self.is_found(pattern, key, false)?;
                    }
                    ways.extend((!is_covered).then(|| objects.having(key, Term::Fails(value))));
                }
                let covered = schema.entries_of("properties").map(|(key, _)| key).collect();
                ways.extend(with_other(
                    covered,
                    patterns(schema).map(|(pattern, _)| (pattern, false)).collect(),
                    value,
                ));
            }
            "dependencies" | "dependentRequired" => {
                for (key, needed) in value.entries().filter(|(key, _)| objects.offers(key)) {
                    for needed in needed.items().filter_map(|needed| needed.0.as_str()) {
                        self.spend(way_cost)?;
                        let mut way = objects.with(needed, Term::Never);
                        way.require(key);
                        ways.push(way);
                    }
                }
            }
            _ => {}
        }
        Ok(ways)
    }

    /// Returns the sets of strings that `propertyNames` allows.
    fn key_sets(&mut self, objects: &Objects<'a>) -> Result<Vec<Strings<'a>>, String> {
        let terms = Vec::from_iter(
            objects.schemas.iter().filter_map(|(schema, _)| schema.get("propertyNames")).map(Term::Fits),
        );
        let kinds = self.expand(&terms)?.expect("no expansion is under way");
        Ok(kinds
            .iter()
            .filter_map(|kind| if let Kind::String(keys) = kind { Some(keys.clone()) } else { None })
            .collect())
    }

    /// Returns the symbol for one member whose key is not listed, and how many such keys there are at most.
    fn write_other_member(
        &mut self,
        objects: &Objects<'a>,
        marks: Marks,
        is_in_set: bool,
    ) -> Result<(Symbol, usize), String> {
        let (member, mut key_count) = (self.rules.symbol(), 0usize);
        if objects.is_closed {
            return Ok((member, 0));
        }
        let mut seen = HashSet::new();
        let all = objects.schemas.iter().flat_map(|&(schema, _)| patterns(schema)).map(|(pattern, _)| pattern);
        let all = Vec::from_iter(all.filter(|pattern| seen.insert(pattern.text())));
        if let Some(&Pattern::Regex(_, node)) = all.get(MAX_PATTERNS) {
            return Err(
                self.refuse(node, &format!("is beyond the limit of {MAX_PATTERNS} `patternProperties` in an object"))
            );
        }
        // The keys are split by the patterns that they match. Among many patterns, only keys that match few are
        // offered.
        let most_matched =
            [(4, 4), (8, 2)].iter().find(|(patterns, _)| all.len() <= *patterns).map_or(1, |(_, most)| *most);
        let mut subsets: Vec<Vec<&str>> = vec![Vec::new()];
        for pattern in &all {
            let smaller = subsets.iter().filter(|subset| subset.len() < most_matched);
            subsets.extend(Vec::from_iter(smaller.map(|subset| [subset, &[pattern.text().0][..]].concat())));
        }
        let mut key_sets = self.key_sets(objects)?;
        for keys in &mut key_sets {
            keys.excluded.extend(objects.listed().into_iter().chain(objects.demands.iter().map(|&(key, _)| key)));
            self.spend(50 * keys.excluded.len())?;
            if let Some(others) = &objects.others {
                keys.excluded.extend(&others.0.excluded);
                keys.patterns.extend(&others.0.patterns);
            }
        }
        let colon = self.punctuation(marks, false).colon;
        for matched in subsets {
            let terms = self.value_terms(objects, Key::Other(&matched))?;
            if !self.may_be_met(&terms)? {
                continue;
            }
            let value = self.value(&terms, is_in_set)?;
            for mut keys in key_sets.iter().cloned() {
                keys.patterns.extend(all.iter().map(|&pattern| (pattern, matched.contains(&pattern.text().0))));
                if self.simplify_strings(&mut keys)? {
                    key_count =
                        key_count.saturating_add(keys.members.as_ref().map_or(usize::MAX, |members| members.len()));
                    let key = self.other_keys(&keys, marks, is_in_set)?;
                    self.rules.add(member, &[key, colon, value]);
                }
            }
        }
        Ok((member, key_count))
    }

    pub(super) fn write_objects(
        &mut self,
        objects: &Objects<'a>,
        marks: Marks,
        is_in_set: bool,
    ) -> Result<Symbol, String> {
        let (other, other_keys) = self.write_other_member(objects, marks, is_in_set)?;
        let mut keys = objects.listed();
        // Gemma's template sorts them, so the model would skip a key that had to come earlier.
        if let Notation::Gemma { .. } = self.notation {
            keys.sort_by_cached_key(|key| key.to_lowercase());
        }
        let (key_sets, required) = (self.key_sets(objects)?, HashSet::<_>::from_iter(&objects.required));
        let mut listed = Vec::new();
        for key in keys {
            let mut terms = self.property_terms(objects, key)?;
            let mut is_allowed = false;
            for keys in &key_sets {
                is_allowed = is_allowed || self.admits(keys, key)?;
            }
            terms.extend((!is_allowed).then_some(Term::Never));
            listed.push((
                self.listed_key(key, marks, is_in_set),
                self.value(&terms, is_in_set)?,
                required.contains(&key),
            ));
        }
        let marks = self.punctuation(marks, other_keys > 0 && self.is_json(is_in_set));
        let required_end = listed.iter().rposition(|&(.., is_required)| is_required).map_or(0, |last| last + 1);
        let (count, min) = (objects.count, objects.count.min as usize);
        let ample = listed.len() + if other_keys > 0 { min + AMPLE_KEYS } else { 0 };
        let is_counted = !count.has_room_after(ample.saturating_sub(1));
        // A state is the first listed key that may still come, the number of members so far, and whether one must
        // follow.
        let mut states = States::new();
        let start = self.rules.symbol();
        states.unwritten.push(((0, 0, false), start));
        while let Some(((index, written, must_go_on), symbol)) = states.unwritten.pop() {
            self.spend(50)?;
            if !must_go_on {
                if index >= required_end && written >= min && objects.others.is_none() {
                    self.rules.add(symbol, &[marks.close]);
                }
                if count.has_room_after(written) {
                    let step = [marks.comma, states.symbol(self.rules, (index, written, true))];
                    self.rules.add(symbol, &step[usize::from(symbol == start)..]);
                }
            } else if let Some(&(key, value, is_required)) = listed.get(index) {
                if !is_required {
                    let skipped = states.symbol(self.rules, (index + 1, written, true));
                    self.rules.add(symbol, &[skipped]);
                }
                let written = if is_counted { written + 1 } else { min.min(written + 1) };
                let after = states.symbol(self.rules, (index + 1, written, false));
                self.rules.add(symbol, &[key, marks.colon, value, after]);
            } else if other_keys >= min.saturating_sub(written).max(1) {
                let taken = 1 + if is_counted { written } else { listed.len() };
                let more = self.rules.options(&[&[marks.comma, other]]);
                let more = self.rules.repeat(
                    more,
                    min.saturating_sub(written + 1) as u32,
                    count.max.map(|max| max - taken as u32),
                );
                self.rules.add(symbol, &[other, more, marks.close]);
            }
        }
        Ok(self.rules.options(&[&[marks.open, start]]))
    }
}
