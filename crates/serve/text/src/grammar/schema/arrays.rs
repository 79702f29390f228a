//! Gathers what a JSON schema demands of an array, and writes the grammar rules for the arrays that meet it.

use super::document::Node;
use super::expand::{Kind, Scope};
use super::notation::ARRAY;
use super::{Compiler, Count, States, Term, Terms};
use crate::grammar::rules::Symbol;

/// The items that `contains` demands come after at most this many others, so that a reply cannot put them off for ever.
const MAX_ITEMS_BEFORE_CONTAINED: usize = 32;

/// Values that are deeper or longer than this are taken to be enough for any set.
const COUNTED_DEPTH: usize = 2;
const COUNTED_ITEMS: usize = 8;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Arrays<'a> {
    pub count: Count,
    /// Whether the items must be distinct (`uniqueItems`).
    pub is_set: bool,
    /// Each schema comes with how many items must fit it.
    pub contained: Vec<(Node<'a>, Count)>,
    /// The schemas that have keywords about items.
    schemas: Vec<(Node<'a>, Scope<'a>)>,
    /// Further demands on the item at an index, or on every item.
    demands: Vec<(Option<usize>, Term<'a>)>,
}

/// Returns a schema's tuple and the schema for the items after it, in the spelling of any draft.
fn tuple(schema: Node<'_>) -> (&[serde_json::Value], Option<Node<'_>>) {
    match (schema.0["items"].as_array(), schema.0["prefixItems"].as_array()) {
        (Some(tuple), _) => (tuple, schema.get("additionalItems")),
        (None, tuple) => (tuple.map_or(&[], Vec::as_slice), schema.get("items")),
    }
}

impl<'a> Arrays<'a> {
    pub fn size(&self) -> usize {
        self.contained.len() + self.schemas.len() + self.demands.len()
    }

    pub fn note(&mut self, keyword: &str, schema: Node<'a>, scope: Scope<'a>) {
        if ["items", "prefixItems", "unevaluatedItems"].contains(&keyword) && !self.schemas.contains(&(schema, scope)) {
            self.schemas.push((schema, scope));
        }
    }

    fn counted(&self, min: usize, max: Option<usize>) -> Self {
        let mut arrays = self.clone();
        arrays.count.at_least(min);
        max.into_iter().for_each(|max| arrays.count.at_most(max));
        arrays
    }

    fn with_item(&self, index: usize, term: Term<'a>) -> Self {
        let mut arrays = self.counted(index + 1, None);
        arrays.demands.push((Some(index), term));
        arrays
    }

    pub fn equal_to(&self, constant: Node<'a>) -> Self {
        let len = constant.items().count();
        let mut arrays = self.counted(len, Some(len));
        arrays.demands.extend(constant.items().enumerate().map(|(index, item)| (Some(index), Term::Is(item))));
        arrays
    }

    pub fn other_than(&self, constant: Node<'a>) -> Vec<Self> {
        let len = constant.items().count();
        let lengths = [Some(self.counted(len + 1, None)), len.checked_sub(1).map(|fewer| self.counted(0, Some(fewer)))];
        let items = constant.items().enumerate().map(|(index, item)| self.with_item(index, Term::IsNot(item)));
        lengths.into_iter().flatten().chain(items).collect()
    }

    /// Returns the index from which on all items have the same demands.
    fn tuple_len(&self) -> usize {
        let demanded = self.demands.iter().filter_map(|(index, _)| Some((*index)? + 1));
        self.schemas.iter().map(|&(schema, _)| tuple(schema).0.len()).chain(demanded).max().unwrap_or(0)
    }

    fn item_terms(&self, index: usize) -> Terms<'a> {
        let (mut terms, mut evaluated) = (Vec::new(), Vec::new());
        for &(schema, scope) in &self.schemas {
            let (tuple, rest) = tuple(schema);
            if let Some(item) = tuple.get(index).map(Node).or(rest) {
                terms.push(Term::Fits(item));
                evaluated.extend([Some(schema), scope]);
            }
            evaluated.extend(schema.get("unevaluatedItems").map(|_| scope));
        }
        let unevaluated = self.schemas.iter().filter(|(schema, _)| !evaluated.contains(&Some(*schema)));
        terms.extend(unevaluated.filter_map(|(schema, _)| schema.get("unevaluatedItems")).map(Term::Fits));
        terms.extend(self.demands.iter().filter(|(at, _)| at.is_none_or(|at| at == index)).map(|&(_, term)| term));
        terms
    }
}

impl<'a> Compiler<'a, '_, '_> {
    fn item_terms(&self, arrays: &Arrays<'a>, index: usize) -> Result<Terms<'a>, String> {
        self.spend(arrays.size() + arrays.schemas.len() * (30 + arrays.schemas.len()))?;
        Ok(arrays.item_terms(index))
    }

    pub(super) fn may_have_arrays(&mut self, arrays: &Arrays<'a>) -> Result<bool, String> {
        for index in 0..(arrays.count.min as usize).min(arrays.tuple_len() + 1) {
            if !self.may_be_met(&self.item_terms(arrays, index)?)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(super) fn break_array_keyword(
        &mut self,
        arrays: &Arrays<'a>,
        schema: Node<'a>,
        keyword: &str,
        value: Node<'a>,
    ) -> Result<Vec<Arrays<'a>>, String> {
        Ok(match keyword {
            "items" | "prefixItems" => {
                let (tuple, rest) = tuple(schema);
                self.spend(tuple.len() * (300 + 30 * arrays.size()))?;
                let items = tuple.iter().map(Node).chain(rest).enumerate();
                items.map(|(index, item)| arrays.with_item(index, Term::Fails(item))).collect()
            }
            "contains" if schema["minContains"] != 0 => {
                let mut arrays = arrays.clone();
                arrays.demands.push((None, Term::Fails(value)));
                vec![arrays]
            }
            _ => Vec::new(),
        })
    }

    /// Returns an upper bound on the values that meet `terms`. A set that needs more could be begun, but never ended.
    pub(super) fn count_values(&mut self, terms: &[Term<'a>], depth: usize) -> Result<usize, String> {
        let Some(kinds) = self.expand(terms)?.filter(|_| depth <= COUNTED_DEPTH) else { return Ok(usize::MAX) };
        let mut total = 0usize;
        for kind in kinds.iter() {
            total = total.saturating_add(match kind {
                Kind::Null | Kind::Bool(_) => 1,
                Kind::Number(numbers) => {
                    self.spend(
                        numbers.members.as_ref().map_or(10_000, |members| members.len()) * (10 + numbers.size()),
                    )?;
                    numbers.count()
                }
                Kind::String(strings) => strings.members.as_ref().map_or(usize::MAX, |members| members.len()),
                Kind::Array(arrays) => self.count_arrays(arrays, depth)?,
                Kind::Object(objects) => self.count_objects(objects, depth)?,
            });
        }
        Ok(total)
    }

    fn count_arrays(&mut self, arrays: &Arrays<'a>, depth: usize) -> Result<usize, String> {
        let (mut total, mut of_len) = (0usize, 1usize);
        for len in 0..COUNTED_ITEMS {
            total = total.saturating_add(if arrays.count.contains(len) { of_len } else { 0 });
            if !arrays.count.has_room_after(len) || of_len == 0 || total == usize::MAX {
                return Ok(total);
            }
            of_len = of_len.saturating_mul(self.count_values(&self.item_terms(arrays, len)?, depth + 1)?);
        }
        Ok(usize::MAX)
    }

    /// Writes the rules. Items get one each through the tuple and until `contains` is met, and then a repetition.
    pub(super) fn write_arrays(&mut self, arrays: &Arrays<'a>, is_in_set: bool) -> Result<Symbol, String> {
        let Arrays { count, contained, .. } = arrays;
        let (tuple_len, min) = (arrays.tuple_len(), count.min as usize);
        let is_in_set = is_in_set || arrays.is_set;
        if arrays.is_set
            && min > tuple_len + 1
            && self.count_values(&self.item_terms(arrays, tuple_len)?, 0)? < min - tuple_len
        {
            return Ok(self.rules.symbol());
        }
        let marks = self.punctuation(ARRAY, arrays.is_set);
        let needed: usize = contained.iter().map(|(_, count)| count.min as usize).sum();
        let horizon = tuple_len + needed + MAX_ITEMS_BEFORE_CONTAINED;
        // A state is an index, and how many of the items before it were counted for each `contains`.
        let mut states = States::new();
        let start = states.symbol(self.rules, (0, vec![0; contained.len()]));
        while let Some(((index, found), symbol)) = states.unwritten.pop() {
            let is_met = contained.iter().zip(&found).all(|((_, count), &found)| count.contains(found));
            let is_counting = |at: usize| found[at] < contained[at].1.max.unwrap_or(contained[at].1.min) as usize;
            // An item that is not counted must fail each `contains` that has an upper limit.
            let item = |this: &mut Self, counted: Option<usize>| {
                let mut terms = this.item_terms(arrays, index)?;
                for (at, &(schema, count)) in contained.iter().enumerate() {
                    terms.extend(if counted == Some(at) {
                        Some(Term::Fits(schema))
                    } else {
                        count.max.map(|_| Term::Fails(schema))
                    });
                }
                this.value(&terms, is_in_set)
            };
            if is_met && index >= tuple_len.max(1) && (index >= horizon || !(0..found.len()).any(is_counting)) {
                let item = item(self, None)?;
                let more = self.rules.options(&[&[marks.comma, item]]);
                let rest = self.rules.repeat(
                    more,
                    count.min.saturating_sub(index as u32),
                    count.max.map(|max| max - index as u32),
                );
                self.rules.add(symbol, &[rest, marks.close]);
                continue;
            }
            if is_met && index >= min {
                self.rules.add(symbol, &[marks.close]);
            }
            if !count.has_room_after(index) || index >= horizon {
                continue;
            }
            for counted in (0..found.len()).filter(|&at| is_counting(at)).map(Some).chain([None]) {
                let mut found = found.clone();
                counted.into_iter().for_each(|at| found[at] += 1);
                self.spend(10 * found.len())?;
                let step = [marks.comma, item(self, counted)?, states.symbol(self.rules, (index + 1, found))];
                self.rules.add(symbol, &step[usize::from(index == 0)..]);
            }
        }
        Ok(self.rules.options(&[&[marks.open, start]]))
    }
}
