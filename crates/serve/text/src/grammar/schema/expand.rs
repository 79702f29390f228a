//! Expands a JSON schema into variants that have no combinators left, by applying one keyword at a time.

use std::collections::{HashSet, VecDeque};
use std::hash::Hash;
use std::rc::Rc;

use serde_json::Value;

use super::arrays::Arrays;
use super::decimal::Decimal;
use super::document::{Node, References, reference};
use super::keywords::{Admitted, members};
use super::numbers::Numbers;
use super::objects::Objects;
use super::strings::{Pattern, Strings};
use super::{Compiler, Count, Term, Terms, formats};

const MAX_VARIANTS: usize = 4096;
/// Each condition that is independent of the others doubles the variants, and the parser follows them all at once.
const MAX_BRANCHES: usize = 512;
/// The limit counts schemas that apply to one value through references and combinators, or that are looked into early.
const MAX_NESTING: usize = 1000;

/// The keywords that can demand something. All others are annotations.
const KEYWORDS: &str = "$ref $dynamicRef $recursiveRef allOf anyOf oneOf not if type enum const minimum maximum \
    exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength pattern format items prefixItems unevaluatedItems \
    contains minItems maxItems uniqueItems properties patternProperties additionalProperties unevaluatedProperties \
    propertyNames required minProperties maxProperties dependencies dependentRequired dependentSchemas";

/// The values of one JSON type that are still allowed.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Kind<'a> {
    Null,
    Bool(bool),
    Number(Numbers),
    String(Strings<'a>),
    Array(Arrays<'a>),
    Object(Objects<'a>),
}

/// The nearest schema around another whose `unevaluatedProperties` or `unevaluatedItems` depends on what that
/// evaluates.
pub(super) type Scope<'a> = Option<Node<'a>>;

/// A demand that is deferred until the plain keywords are applied, since they rule out most of the ways to meet it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Later<'a> {
    /// The node is the schema that has the `if`.
    Condition(Node<'a>, Scope<'a>),
    /// If the key is present, the node applies, which is a schema or a list of keys.
    Dependency(&'a str, Node<'a>, Scope<'a>),
    Fails(Node<'a>),
    IsNot(Node<'a>),
    /// The value fails the options of a `oneOf` from the index on, except the chosen one.
    FailsOptions {
        options: Node<'a>,
        from: usize,
        chosen: usize,
    },
}

/// One alternative for a value: a kind, and the demands that have yet to be applied to it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Variant<'a> {
    pub kind: Kind<'a>,
    /// Conditions may add properties, so they are decided before an object is closed, and negations after.
    pub conditions: VecDeque<Later<'a>>,
    pub negations: VecDeque<Later<'a>>,
}

pub(super) type Variants<'a> = Result<Vec<Variant<'a>>, String>;

impl<'a> Variant<'a> {
    pub fn with(&self, kind: Kind<'a>) -> Self {
        Self { kind, conditions: self.conditions.clone(), negations: self.negations.clone() }
    }

    /// Returns about what it costs to copy or to hash.
    pub fn cost(&self) -> usize {
        let parts = match &self.kind {
            Kind::Null | Kind::Bool(_) => 0,
            Kind::Number(numbers) => numbers.size() + numbers.members.as_ref().map_or(0, |members| members.len() / 8),
            Kind::String(strings) => {
                strings.patterns.len()
                    + strings.excluded.len()
                    + strings.members.as_ref().map_or(0, |members| members.len() / 8)
            }
            Kind::Array(arrays) => arrays.size(),
            Kind::Object(objects) => objects.size(),
        };
        30 + 10 * (parts + self.conditions.len() + self.negations.len())
    }
}

fn intersection<T: Copy + Eq + Hash>(old: Option<&[T]>, new: Vec<T>) -> Rc<[T]> {
    let mut allowed: HashSet<T> = old.unwrap_or(&new).iter().copied().collect();
    new.into_iter().filter(|member| allowed.remove(member)).collect()
}

impl<'a> Compiler<'a, '_, '_> {
    /// Drops repeated terms and those that demand nothing, so that equal demands get the same rules.
    pub(super) fn normalise(&mut self, terms: &[Term<'a>]) -> Result<Terms<'a>, String> {
        self.spend(30 + 20 * terms.len() + terms.len().pow(2) / 4)?;
        let mut normal = Vec::new();
        for &term in terms {
            let term = match term {
                Term::Fits(schema) => self.simplify(schema)?.map(Term::Fits),
                Term::Fails(schema) => Some(self.simplify(schema)?.map_or(Term::Never, Term::Fails)),
                term => Some(term),
            };
            normal.extend(term.filter(|term| !normal.contains(term)));
        }
        let is_contradicted =
            |term: &Term<'a>| matches!(*term, Term::Fails(schema) if normal.contains(&Term::Fits(schema)));
        Ok(if normal.contains(&Term::Never) || normal.iter().any(is_contradicted) { vec![Term::Never] } else { normal })
    }

    /// Follows references that stand alone. Returns `None` if the schema demands nothing.
    pub(super) fn simplify(&mut self, schema: Node<'a>) -> Result<Option<Node<'a>>, String> {
        if let Some(&known) = self.simplified.get(&schema) {
            return Ok(known);
        }
        self.spend(100 + 50 * schema.entries().count())?;
        let demands =
            schema.entries().filter(|(keyword, _)| KEYWORDS.split(' ').any(|known| known == *keyword)).count();
        let simple = match (schema.0, demands) {
            (Value::Bool(true) | Value::Object(_), 0) => None,
            (Value::Object(_), 1) => match self.target(schema)? {
                Some(target) => self.nested(schema, |this| this.simplify(target))?,
                None => Some(schema),
            },
            (Value::Bool(_) | Value::Object(_), _) => Some(schema),
            _ => return Err(self.refuse(schema, "must be a JSON object, `true` or `false`")),
        };
        self.simplified.insert(schema, simple);
        Ok(simple)
    }

    /// Returns what the schema refers to, if it has a reference.
    pub(super) fn target(&mut self, schema: Node<'a>) -> Result<Option<Node<'a>>, String> {
        let Some((keyword, value)) = reference(schema) else { return Ok(None) };
        let budget = self.rules.regexes.budget;
        if self.references.is_none() {
            self.references = Some(References::new(self.root, budget)?);
        }
        let references = self.references.as_ref().expect("they have just been indexed");
        if keyword != "$ref" && !references.has_one_resource() {
            return Err(self.refuse(value, "is a dynamic reference among several `$id`s, which is not supported"));
        }
        let address = value.as_str().ok_or_else(|| self.refuse(value, "must be a string"))?;
        let target = references.resolve(schema, address, budget)?;
        target
            .map(Some)
            .ok_or_else(|| self.refuse(value, &format!("points to {}, which is not in this schema", value.0)))
    }

    pub(super) fn nested<T>(
        &mut self,
        schema: Node<'a>,
        work: impl FnOnce(&mut Self) -> Result<T, String>,
    ) -> Result<T, String> {
        if self.nesting >= MAX_NESTING {
            return Err(
                self.refuse(schema, &format!("applies to itself, or lies more than {MAX_NESTING} references deep"))
            );
        }
        self.nesting += 1;
        let result = work(self);
        self.nesting -= 1;
        result
    }

    /// Returns the kinds of value that meet `terms`, or `None` if that is asked within their own expansion or too deep.
    pub(super) fn expand(&mut self, terms: &[Term<'a>]) -> Result<Option<Rc<[Kind<'a>]>>, String> {
        let terms = self.normalise(terms)?;
        if let Some(known) = self.expanded.get(&terms) {
            return Ok(known.clone());
        }
        if self.nesting > MAX_NESTING / 10 {
            return Ok(None);
        }
        self.expanded.insert(terms.clone(), None);
        let kinds = [
            Kind::Null,
            Kind::Bool(false),
            Kind::Bool(true),
            Kind::Number(Numbers::default()),
            Kind::String(Strings::default()),
            Kind::Array(Arrays::default()),
            Kind::Object(Objects::default()),
        ];
        let mut variants =
            kinds.map(|kind| Variant { kind, conditions: VecDeque::new(), negations: VecDeque::new() }).to_vec();
        let mut origin = self.root;
        for &term in &terms {
            match term {
                Term::Fits(schema) => {
                    origin = schema;
                    variants = self.each(schema, variants, |this, variant| this.fit(variant, schema, None))?;
                }
                Term::Is(constant) => {
                    let constants = std::slice::from_ref(constant.0);
                    variants = self.each(constant, variants, |this, variant| this.fit_members(variant, constants))?;
                }
                Term::Fails(schema) => {
                    variants.iter_mut().for_each(|variant| variant.negations.push_back(Later::Fails(schema)))
                }
                Term::IsNot(constant) => {
                    variants.iter_mut().for_each(|variant| variant.negations.push_back(Later::IsNot(constant)))
                }
                Term::Never => variants.clear(),
            }
        }
        let settled =
            self.nested(origin, |this| this.each(origin, variants, |this, variant| this.settle(variant, origin)))?;
        self.spend(300 + settled.iter().map(|variant| 200 + 3 * variant.cost()).sum::<usize>())?;
        let kinds: Rc<[_]> = settled.into_iter().map(|variant| variant.kind).collect();
        self.expanded.insert(terms, Some(Rc::clone(&kinds)));
        Ok(Some(kinds))
    }

    pub(super) fn may_be_met(&mut self, terms: &[Term<'a>]) -> Result<bool, String> {
        Ok(self.expand(terms)?.is_none_or(|kinds| !kinds.is_empty()))
    }

    /// Replaces each input by the variants that `narrow` makes of it. An error for too many of them names `cause`.
    pub(super) fn each<T>(
        &mut self,
        cause: Node<'a>,
        inputs: impl IntoIterator<Item = T>,
        mut narrow: impl FnMut(&mut Self, &T) -> Variants<'a>,
    ) -> Variants<'a> {
        let mut all = Vec::new();
        for input in inputs {
            all.extend(narrow(self, &input)?);
            if all.len() > MAX_VARIANTS {
                return Err(self.refuse(cause, &format!("comes to more than {MAX_VARIANTS} alternatives")));
            }
        }
        if all.len() > 1 {
            self.spend(all.iter().map(Variant::cost).sum())?;
            let mut seen = HashSet::new();
            let mut are_new = Vec::from_iter(all.iter().map(|variant| seen.insert(variant))).into_iter();
            all.retain(|_| are_new.next() == Some(true));
        }
        Ok(all)
    }

    /// Decides the conditions, closes an object to the properties that are then known, and applies the negations.
    fn settle(&mut self, variant: &Variant<'a>, origin: Node<'a>) -> Variants<'a> {
        let (mut pending, mut decided) = (vec![variant.clone()], Vec::new());
        while let Some(mut variant) = pending.pop() {
            match variant.conditions.pop_front() {
                Some(condition) => pending.extend(self.decide(&variant, condition)?.into_iter().rev()),
                None => decided.push(variant),
            }
            if decided.len() > MAX_BRANCHES {
                return Err(self.refuse(origin, &format!("has conditions that come to more than {MAX_BRANCHES} cases")));
            }
        }
        self.each(origin, decided, |this, variant| {
            if let Kind::Object(objects) = &variant.kind
                && let Some(closed) = objects.closed()
                && let settled = this.negate_all(variant.with(Kind::Object(closed)))?
                && (!settled.is_empty() || variant.negations.is_empty())
            {
                return Ok(settled);
            }
            this.negate_all(variant.clone())
        })
    }

    /// Narrows a variant to the values that fit a schema.
    pub(super) fn fit(&mut self, variant: &Variant<'a>, schema: Node<'a>, scope: Scope<'a>) -> Variants<'a> {
        self.spend(20)?;
        let Some(schema) = self.simplify(schema)? else { return Ok(vec![variant.clone()]) };
        let types = schema.get("type").map(|types| self.admitted_by(types, &variant.kind)).transpose()?;
        if *schema == false || types == Some(Admitted::None) {
            return Ok(Vec::new());
        }
        self.spend(variant.cost() + 5 * schema.entries().count())?;
        let mut variant = variant.clone();
        let unevaluated = if let Kind::Array(_) = variant.kind { "unevaluatedItems" } else { "unevaluatedProperties" };
        let inner_scope = schema.get(unevaluated).map(|_| schema).or(scope);
        if let (Kind::Number(numbers), Some(Admitted::Integers)) = (&mut variant.kind, types) {
            numbers.divide(Decimal::ONE, true);
        }
        for (keyword, value) in schema.entries() {
            self.fit_keyword(&mut variant, schema, keyword, value, inner_scope)?;
        }
        let mut variants = vec![variant];
        // Properties are written in the order in which the schema's text reaches them.
        for (keyword, value) in schema.entries() {
            match keyword {
                "enum" | "const" => {
                    variants =
                        self.each(value, variants, |this, variant| this.fit_members(variant, members(keyword, value)))?;
                }
                "$ref" | "$dynamicRef" | "$recursiveRef" | "allOf" => {
                    let parts =
                        if keyword == "allOf" { self.list(value)? } else { Vec::from_iter(self.target(schema)?) };
                    for part in parts {
                        let fit = |this: &mut Self, variant: &_| this.fit(variant, part, inner_scope);
                        variants = self.nested(schema, |this| this.each(value, variants, fit))?;
                    }
                }
                "anyOf" | "oneOf" => {
                    let fit = |this: &mut Self, variant: &_| {
                        this.fit_options(variant, value, keyword == "oneOf", inner_scope)
                    };
                    variants = self.nested(schema, |this| this.each(value, variants, fit))?;
                }
                _ => variants.iter_mut().for_each(|variant| match &mut variant.kind {
                    Kind::Array(arrays) => arrays.note(keyword, schema, scope),
                    Kind::Object(objects) => objects.note(keyword, schema, scope),
                    _ => {}
                }),
            }
        }
        self.without_empty(variants)
    }

    fn fit_options(
        &mut self,
        variant: &Variant<'a>,
        options: Node<'a>,
        is_exclusive: bool,
        scope: Scope<'a>,
    ) -> Variants<'a> {
        let list = self.list(options)?;
        let is_exclusive = is_exclusive && !self.are_tagged(&list, &variant.kind)?;
        let all = self.each(options, list.into_iter().enumerate(), |this, &(chosen, option)| {
            let mut variants = this.fit(variant, option, scope)?;
            for variant in variants.iter_mut().filter(|_| is_exclusive) {
                variant.negations.push_back(Later::FailsOptions { options, from: 0, chosen });
            }
            Ok(variants)
        })?;
        // An option that demands nothing of a scalar makes the others idle. For an object, they may list more keys.
        Ok(if !matches!(variant.kind, Kind::Object(_)) && all.contains(variant) { vec![variant.clone()] } else { all })
    }

    /// Applies a keyword that never splits a variant.
    fn fit_keyword(
        &mut self,
        variant: &mut Variant<'a>,
        schema: Node<'a>,
        keyword: &'a str,
        value: Node<'a>,
        scope: Scope<'a>,
    ) -> Result<(), String> {
        match (&mut variant.kind, keyword) {
            (_, "not") => variant.negations.push_back(Later::Fails(value)),
            (_, "if") if schema.get("then").or(schema.get("else")).is_some() => {
                variant.conditions.push_back(Later::Condition(schema, scope));
            }
            (Kind::Number(numbers), "multipleOf") => numbers.divide(self.divisor(value)?, true),
            (Kind::Number(numbers), _) => {
                if let Some((is_max, bound)) = self.bound(schema, keyword, value, true)? {
                    numbers.bound(is_max, bound);
                }
            }
            (Kind::String(strings), "pattern") => strings.patterns.push((self.pattern(value)?, true)),
            (Kind::String(strings), "format") => {
                let format = value.0.as_str().filter(|format| formats::pattern(format).is_some());
                strings.patterns.extend(format.map(|format| (Pattern::Format(format), true)));
                self.spend(500)?;
            }
            (Kind::Array(arrays), "uniqueItems") => arrays.is_set |= *value == true,
            (Kind::Array(arrays), "contains") => {
                let mut count = Count::default();
                count.at_least(schema.get("minContains").map_or(Ok(1), |min| self.count(min))?);
                if let Some(max) = schema.get("maxContains") {
                    count.at_most(self.count(max)?);
                }
                arrays.contained.push((value, count));
            }
            (Kind::Object(objects), "required") if !value.is_boolean() => {
                self.keys(value, objects.size())?.into_iter().for_each(|key| objects.require(key));
            }
            (Kind::Object(objects), "properties") => {
                self.spend(5 * value.entries().count())?;
                // Draft 3 marks the property itself as required.
                value
                    .entries()
                    .filter(|(_, property)| property["required"] == true)
                    .for_each(|(key, _)| objects.require(key));
            }
            (Kind::Object(_), "dependencies" | "dependentRequired" | "dependentSchemas") => {
                variant.conditions.extend(value.entries().map(|(key, demand)| Later::Dependency(key, demand, scope)));
            }
            (kind, _) => match kind.count_for(keyword) {
                Some(count) if keyword.starts_with("min") => count.at_least(self.count(value)?),
                Some(count) => count.at_most(self.count(value)?),
                None => {}
            },
        }
        Ok(())
    }

    pub(super) fn fit_members(&mut self, variant: &Variant<'a>, members: &'a [Value]) -> Variants<'a> {
        self.spend(variant.cost() + 20 * members.len())?;
        let kinds = match &variant.kind {
            Kind::Null => Vec::from_iter(members.iter().any(Value::is_null).then_some(Kind::Null)),
            Kind::Bool(value) => {
                Vec::from_iter(members.iter().any(|member| member == value).then_some(Kind::Bool(*value)))
            }
            Kind::Number(numbers) => {
                let members = intersection(numbers.members.as_deref(), self.numbers(members)?);
                let mut numbers = numbers.clone();
                numbers.members = Some(members);
                vec![Kind::Number(numbers)]
            }
            Kind::String(strings) => {
                let members =
                    intersection(strings.members.as_deref(), members.iter().filter_map(Value::as_str).collect());
                vec![Kind::String(Strings { members: Some(members), ..strings.clone() })]
            }
            Kind::Array(_) | Kind::Object(_) => {
                let mut kinds = Vec::new();
                for member in members.iter().map(Node) {
                    self.spend(variant.cost() + 50 * (member.items().count() + member.entries().count()))?;
                    match &variant.kind {
                        Kind::Array(arrays) if member.is_array() => kinds.push(Kind::Array(arrays.equal_to(member))),
                        Kind::Object(objects) if member.is_object() => {
                            kinds.push(Kind::Object(objects.equal_to(member)))
                        }
                        _ => {}
                    }
                }
                kinds
            }
        };
        self.without_empty(kinds.into_iter().map(|kind| variant.with(kind)).collect())
    }

    /// Drops the variants that plainly hold no value, without looking into arrays and objects.
    pub(super) fn without_empty(&mut self, variants: Vec<Variant<'a>>) -> Variants<'a> {
        let mut kept = Vec::new();
        for mut variant in variants {
            self.spend(variant.cost())?;
            let has_values = match &mut variant.kind {
                Kind::Null | Kind::Bool(_) => true,
                Kind::Number(numbers) => {
                    self.spend(
                        (10 + numbers.size())
                            * numbers.members.as_ref().map_or(numbers.size(), |members| members.len()),
                    )?;
                    numbers.simplify()
                }
                Kind::String(strings) => self.simplify_strings(strings)?,
                Kind::Array(arrays) => !arrays.count.is_empty(),
                Kind::Object(objects) => !objects.count.is_empty(),
            };
            kept.extend(has_values.then_some(variant));
        }
        Ok(kept)
    }
}

impl Kind<'_> {
    /// Returns the length that a keyword such as `minItems` bounds, if it applies to this kind.
    pub fn count_for(&mut self, keyword: &str) -> Option<&mut Count> {
        match (self, keyword) {
            (Self::String(strings), "minLength" | "maxLength") => Some(&mut strings.length),
            (Self::Array(arrays), "minItems" | "maxItems") => Some(&mut arrays.count),
            (Self::Object(objects), "minProperties" | "maxProperties") => Some(&mut objects.count),
            _ => None,
        }
    }
}
