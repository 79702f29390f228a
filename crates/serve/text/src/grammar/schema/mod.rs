//! Compiles a JSON schema to grammar [`Rules`].
//!
//! What a value has to meet is a list of [`Term`]s. A list is expanded into variants, each of which is of one JSON type
//! and has no combinators left, and each variant is written as rules. The values inside an array or an object get lists
//! of their own, which are expanded once and only when they are reached, so a schema may refer to itself.
//!
//! Every transformation keeps or narrows what the schema allows, so whatever the rules match is valid.

mod arrays;
mod decimal;
mod document;
mod expand;
mod formats;
mod keywords;
mod negate;
mod notation;
mod numbers;
mod objects;
mod strings;

use std::collections::HashMap;
use std::rc::Rc;

pub(super) use document::Node;
use document::References;
use expand::Kind;
pub(super) use notation::Notation;
use strings::Patterns;

use super::rules::{Pruned, Rules, Symbol};

/// A schema may be nested this many levels of JSON deep.
const MAX_DEPTH: usize = 64;

/// One demand on a value: that it fits or fails a schema, or that it is or is not a constant.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Term<'a> {
    Fits(Node<'a>),
    Fails(Node<'a>),
    Is(Node<'a>),
    IsNot(Node<'a>),
    Never,
}

type Terms<'a> = Vec<Term<'a>>;

/// A range for the length of a string, an array or an object.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Count {
    min: u32,
    max: Option<u32>,
}

impl Count {
    fn at_least(&mut self, min: usize) {
        self.min = self.min.max(min.min(i32::MAX as usize) as u32);
    }

    fn at_most(&mut self, max: usize) {
        let max = max.min(i32::MAX as usize) as u32;
        self.max = Some(self.max.map_or(max, |old| old.min(max)));
    }

    fn contains(self, count: usize) -> bool {
        count >= self.min as usize && self.max.is_none_or(|max| count <= max as usize)
    }

    fn has_room_after(self, count: usize) -> bool {
        self.max.is_none_or(|max| count < max as usize)
    }

    fn is_empty(self) -> bool {
        !self.contains(self.min as usize)
    }
}

pub(super) struct Compiled<'a> {
    pub start: Symbol,
    /// Whether a reply needs the check in [`super::distinct`].
    pub has_sets: bool,
    root: Node<'a>,
    origins: HashMap<Symbol, Node<'a>>,
}

impl Compiled<'_> {
    /// Fails, and names the innermost cause, if no value fits the schema.
    pub fn check(&self, rules: &Pruned) -> Result<(), String> {
        let dead_ends = rules.dead_ends(self.start);
        if dead_ends.is_empty() {
            return Ok(());
        }
        let cause = dead_ends.iter().rev().find_map(|symbol| self.origins.get(symbol)).unwrap_or(&self.root);
        Err(refusal(self.root, *cause, "is unsatisfiable: it allows no value that can be written"))
    }
}

fn refusal(root: Node, node: Node, problem: &str) -> String {
    format!("`#{}` in the schema {problem}", root.path_to(node).unwrap_or_default())
}

/// Compiles `schema`, which is `root` or a part of it.
pub(super) fn compile<'a>(
    rules: &mut Rules,
    root: Node<'a>,
    schema: Node<'a>,
    notation: Notation,
) -> Result<Compiled<'a>, String> {
    if schema.depth() > MAX_DEPTH {
        return Err(format!("the schema is nested more than {MAX_DEPTH} levels deep"));
    }
    let mut compiler = Compiler {
        rules,
        root,
        notation,
        references: None,
        simplified: HashMap::new(),
        expanded: HashMap::new(),
        patterns: Patterns::default(),
        nesting: 0,
        symbols: HashMap::new(),
        unwritten: Vec::new(),
        containers: HashMap::new(),
        origins: HashMap::new(),
        has_sets: false,
    };
    let start = match notation {
        Notation::Python => compiler.call_arguments(Term::Fits(schema))?,
        _ => compiler.value(&[Term::Fits(schema)], false)?,
    };
    while let Some((symbol, terms, is_in_set)) = compiler.unwritten.pop() {
        compiler.write(symbol, &terms, is_in_set)?;
    }
    Ok(Compiled { start, has_sets: compiler.has_sets, root, origins: compiler.origins })
}

struct Compiler<'a, 'r, 'b> {
    rules: &'r mut Rules<'b>,
    root: Node<'a>,
    notation: Notation,
    references: Option<References<'a>>,
    /// Each schema without its annotations and plain references, or `None` if it demands nothing.
    simplified: HashMap<Node<'a>, Option<Node<'a>>>,
    /// An entry is `None` while its expansion is under way.
    expanded: HashMap<Terms<'a>, Option<Rc<[Kind<'a>]>>>,
    patterns: Patterns<'a>,
    nesting: usize,
    /// In this field and the next two, the flag says whether the value lies within an item that has to be distinct.
    symbols: HashMap<(Terms<'a>, bool), Symbol>,
    unwritten: Vec<(Symbol, Terms<'a>, bool)>,
    containers: HashMap<(Kind<'a>, bool), Symbol>,
    origins: HashMap<Symbol, Node<'a>>,
    has_sets: bool,
}

impl<'a> Compiler<'a, '_, '_> {
    fn spend(&self, cost: usize) -> Result<(), String> {
        self.rules.regexes.budget.spend(cost)
    }

    fn refuse(&self, node: Node<'a>, problem: &str) -> String {
        refusal(self.root, node, problem)
    }

    /// Returns the symbol for the values that meet `terms`. Its rules are written later.
    fn value(&mut self, terms: &[Term<'a>], is_in_set: bool) -> Result<Symbol, String> {
        let key = (self.normalise(terms)?, is_in_set);
        if let Some(&symbol) = self.symbols.get(&key) {
            return Ok(symbol);
        }
        let symbol = self.rules.symbol();
        if let Some(&Term::Fits(origin)) = key.0.iter().find(|term| matches!(term, Term::Fits(_))) {
            self.origins.insert(symbol, origin);
        }
        self.unwritten.push((symbol, key.0.clone(), is_in_set));
        self.symbols.insert(key, symbol);
        Ok(symbol)
    }

    fn write(&mut self, symbol: Symbol, terms: &[Term<'a>], is_in_set: bool) -> Result<(), String> {
        // Constants share one lexeme, so that a choice among thousands stays cheap.
        let mut constants = Vec::new();
        for kind in self.expand(terms)?.expect("no expansion is under way").iter() {
            let (regex, is_constant) = match kind {
                Kind::Null => (self.keyword("null", "None", is_in_set), true),
                Kind::Bool(true) => (self.keyword("true", "True", is_in_set), true),
                Kind::Bool(false) => (self.keyword("false", "False", is_in_set), true),
                Kind::Number(numbers) => (numbers.regex(&mut self.rules.regexes, is_in_set), numbers.members.is_some()),
                Kind::String(strings) => {
                    if !is_in_set {
                        self.add_own_strings(symbol, strings)?;
                    }
                    (self.strings_regex(strings)?, strings.members.is_some())
                }
                Kind::Array(_) | Kind::Object(_) => {
                    let container = self.container(kind, is_in_set)?;
                    self.rules.add(symbol, &[container]);
                    continue;
                }
            };
            if is_constant {
                constants.push(regex);
            } else {
                let lexeme = self.rules.lexeme(regex);
                self.rules.add(symbol, &[lexeme]);
            }
        }
        let constants = self.rules.regexes.or(&constants);
        let constants = self.rules.lexeme(constants);
        self.rules.add(symbol, &[constants]);
        Ok(())
    }

    fn container(&mut self, kind: &Kind<'a>, is_in_set: bool) -> Result<Symbol, String> {
        let key = (kind.clone(), is_in_set);
        if let Some(&symbol) = self.containers.get(&key) {
            return Ok(symbol);
        }
        let symbol = match kind {
            Kind::Array(arrays) => self.write_arrays(arrays, is_in_set)?,
            Kind::Object(objects) => {
                self.write_objects(objects, notation::OBJECT, is_in_set || self.needs_json(objects))?
            }
            _ => unreachable!("other kinds are lexemes"),
        };
        self.containers.insert(key, symbol);
        Ok(symbol)
    }
}

/// The states of an automaton that is being written as rules, each with its symbol.
struct States<S> {
    symbols: HashMap<S, Symbol>,
    unwritten: Vec<(S, Symbol)>,
}

impl<S: Clone + Eq + std::hash::Hash> States<S> {
    fn new() -> Self {
        Self { symbols: HashMap::new(), unwritten: Vec::new() }
    }

    fn symbol(&mut self, rules: &mut Rules, state: S) -> Symbol {
        *self.symbols.entry(state).or_insert_with_key(|state| {
            let symbol = rules.symbol();
            self.unwritten.push((state.clone(), symbol));
            symbol
        })
    }
}
