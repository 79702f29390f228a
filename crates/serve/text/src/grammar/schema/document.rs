//! Navigates a JSON schema as a document: its nodes, their paths for error messages, and what its references point to.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::rc::Rc;

use percent_encoding::percent_decode_str;
use serde_json::Value;
use url::Url;

use crate::grammar::budget::Budget;

/// The keywords whose values map names to schemas.
const MAPS: [&str; 6] = ["properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas"];
/// The keywords whose values are data, in which an `id` names nothing.
const DATA: [&str; 4] = ["const", "enum", "default", "examples"];

/// A place in the document. Two nodes are equal only if they are the same place.
#[derive(Clone, Copy)]
pub(in crate::grammar) struct Node<'a>(pub &'a Value);

impl<'a> Node<'a> {
    pub fn get(self, keyword: &str) -> Option<Self> {
        self.0.get(keyword).map(Self)
    }

    pub fn items(self) -> impl Iterator<Item = Self> {
        self.0.as_array().into_iter().flatten().map(Self)
    }

    pub fn entries(self) -> impl Iterator<Item = (&'a str, Self)> {
        self.0.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), Self(value)))
    }

    /// Returns the entries of the map under a keyword.
    pub fn entries_of(self, keyword: &str) -> impl Iterator<Item = (&'a str, Self)> + use<'a> {
        Self(&self.0[keyword]).entries()
    }

    pub fn depth(self) -> usize {
        self.items().chain(self.entries().map(|(_, child)| child)).map(|child| 1 + child.depth()).max().unwrap_or(0)
    }

    /// Returns the JSON pointer from this node down to `target`. It searches, since only errors need it.
    pub fn path_to(self, target: Self) -> Option<String> {
        if self == target {
            return Some(String::new());
        }
        let escape = |key: &str| key.replace('~', "~0").replace('/', "~1");
        let in_items =
            self.items().enumerate().find_map(|(index, item)| Some(format!("/{index}{}", item.path_to(target)?)));
        in_items.or_else(|| {
            self.entries().find_map(|(key, value)| value.path_to(target).map(|path| format!("/{}{path}", escape(key))))
        })
    }
}

impl Deref for Node<'_> {
    type Target = Value;

    fn deref(&self) -> &Value {
        self.0
    }
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Node<'_> {}

impl Hash for Node<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.0, state);
    }
}

/// The references of one document. Nothing is ever fetched.
pub(super) struct References<'a> {
    root: Node<'a>,
    /// The schemas that have an `$id` or an anchor.
    named: HashMap<Url, Node<'a>>,
    /// The base of each schema that holds a reference.
    bases: HashMap<Node<'a>, Rc<Url>>,
}

impl<'a> References<'a> {
    pub fn new(root: Node<'a>, budget: &Budget) -> Result<Self, String> {
        let base = Url::parse("schema:/root").expect("the address is valid");
        let mut references = Self { root, named: HashMap::from([(base.clone(), root)]), bases: HashMap::new() };
        references.index(root, Rc::new(base), budget)?;
        Ok(references)
    }

    fn index(&mut self, node: Node<'a>, mut base: Rc<Url>, budget: &Budget) -> Result<(), String> {
        budget.spend(30)?;
        let anchors = ["$anchor", "$dynamicAnchor"]
            .into_iter()
            .filter_map(|keyword| Some(format!("#{}", node[keyword].as_str()?)));
        for name in node["$id"].as_str().or(node["id"].as_str()).map(String::from).into_iter().chain(anchors) {
            budget.spend(100 + 2 * base.as_str().len())?;
            let Ok(mut address) = base.join(&name) else { continue };
            if address.fragment().is_none_or(str::is_empty) {
                address.set_fragment(None);
                base = Rc::new(address.clone());
            }
            self.named.entry(address).or_insert(node);
        }
        if reference(node).is_some() {
            self.bases.insert(node, Rc::clone(&base));
        }
        for (keyword, value) in node.entries().filter(|(keyword, _)| !DATA.contains(keyword)) {
            if MAPS.contains(&keyword) {
                value.entries().try_for_each(|(_, schema)| self.index(schema, Rc::clone(&base), budget))?;
            } else if value.is_object() || value.is_array() {
                self.index(value, Rc::clone(&base), budget)?;
            }
        }
        node.items().try_for_each(|item| self.index(item, Rc::clone(&base), budget))
    }

    /// Returns the schema that `reference`, which stands in `node`, points to.
    pub fn resolve(&self, node: Node<'a>, reference: &str, budget: &Budget) -> Result<Option<Node<'a>>, String> {
        let base = self.bases.get(&node);
        budget.spend(200 + 2 * base.map_or(0, |base| base.as_str().len()))?;
        let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let find = |address: &str| self.named.get(&base?.join(address).ok()?).copied();
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return Ok(find(reference));
        }
        let pointer = percent_decode_str(fragment).decode_utf8_lossy();
        let within = |document: Node<'a>| document.0.pointer(&pointer).map(Node);
        let resource =
            if document.is_empty() { base.and_then(|base| self.named.get(base).copied()) } else { find(document) };
        // Older schemas give their parts an `id` and still mean the whole document by `#`.
        Ok(resource.and_then(within).or_else(|| within(self.root).filter(|_| document.is_empty())))
    }

    /// A dynamic reference can be followed like any other only if there is a single schema that it could mean.
    pub fn has_one_resource(&self) -> bool {
        self.named.iter().all(|(address, node)| address.fragment().is_some() || *node == self.root)
    }
}

/// Returns the keyword and the value of a schema's reference.
pub(super) fn reference<'a>(node: Node<'a>) -> Option<(&'a str, Node<'a>)> {
    node.entries().find(|(keyword, _)| ["$ref", "$dynamicRef", "$recursiveRef"].contains(keyword))
}
