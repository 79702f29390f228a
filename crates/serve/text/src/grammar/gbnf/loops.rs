//! Rewrites the loops of a GBNF grammar, without changing what they match, so that fewer lexemes have to be split.
//!
//! In `(text | element)*`, one `text` can follow another, so it would be split into characters. That is slow, and also
//! ambiguous, since a run of characters can be divided into texts in many ways.

use std::collections::HashSet;

use super::Grammar;
use super::reader::Node;
use crate::grammar::budget::Budget;

impl Grammar {
    pub(super) fn add(&mut self, node: Node) -> usize {
        self.nodes.push(node);
        self.lexemes.push(None);
        self.nodes.len() - 1
    }

    fn any_number_of(&mut self, options: Vec<usize>) -> Option<usize> {
        let options = (!options.is_empty()).then(|| self.add(Node::Options(options)))?;
        Some(self.add(Node::Repeat(options, 0, None)))
    }

    /// Turns each rule of the form `r ::= a r | r b | c` into `a* c b*`.
    pub(super) fn recursion_to_loops(&mut self) {
        for rule in 0..self.nodes.len() {
            let Node::Options(options) = &self.nodes[rule] else { continue };
            let (mut before, mut middle, mut after) = (Vec::new(), Vec::new(), Vec::new());
            for option in options.clone() {
                match &self.nodes[option] {
                    Node::Sequence(parts) => match parts[..] {
                        [ref rest @ .., last] if last == rule => before.push(self.add(Node::Sequence(rest.to_vec()))),
                        [ref rest @ .., last] if matches!(self.nodes[last], Node::Repeat(part, 0, Some(1)) if part == rule) =>
                        {
                            let rest = self.add(Node::Sequence(rest.to_vec()));
                            before.push(rest);
                            middle.push(rest);
                        }
                        [first, ref rest @ ..] if first == rule => after.push(self.add(Node::Sequence(rest.to_vec()))),
                        _ => middle.push(option),
                    },
                    _ => middle.push(option),
                }
            }
            if !before.is_empty() && before == middle && after.is_empty() {
                // In `a* a`, a run of text could be divided between the two.
                let options = self.add(Node::Options(before));
                self.nodes[rule] = Node::Options(vec![self.add(Node::Repeat(options, 1, None))]);
            } else if !before.is_empty() || !after.is_empty() {
                let [before, after] = [before, after].map(|options| self.any_number_of(options));
                let parts = [before, Some(self.add(Node::Options(middle))), after];
                let looped = self.add(Node::Sequence(parts.into_iter().flatten().collect()));
                self.nodes[rule] = Node::Options(vec![looped]);
            }
        }
    }

    /// If the node is a `*` or a `+`, this returns its options and its least count, with `(a+ | b?)+` read as `(a |
    /// b)*`.
    pub(super) fn loop_options(&self, node: usize, budget: &Budget) -> Result<Option<(Vec<usize>, u32)>, String> {
        let Node::Repeat(inner, mut least @ 0..=1, None) = self.nodes[node] else { return Ok(None) };
        let (mut options, mut pending) = (Vec::new(), vec![inner]);
        let mut seen = HashSet::from([node]);
        while let Some(part) = pending.pop() {
            budget.spend(20)?;
            match self.nodes[part] {
                _ if !seen.insert(part) => {}
                Node::Options(ref parts) => pending.extend(parts),
                Node::Sequence(ref parts) if parts.len() == 1 => pending.extend(parts),
                Node::Repeat(inner, min @ 0..=1, None | Some(1..)) => {
                    least = least.min(min);
                    pending.push(inner);
                }
                _ => options.push(part),
            }
        }
        Ok(Some((options, least)))
    }

    /// Turns `(a | r)*`, where only `r` is recursive, into `a* (r a*)*`, in which each run of `a` is one lexeme.
    pub(super) fn join_runs(&mut self, budget: &Budget) -> Result<(), String> {
        let (order, mut is_regular) = (self.parts_first(), vec![false; self.nodes.len()]);
        for &node in &order {
            is_regular[node] = self.nodes[node].parts().iter().all(|&part| is_regular[part]);
        }
        let mut mixed = Vec::new();
        for node in order.into_iter().filter(|&node| !is_regular[node]) {
            let Some((options, least)) = self.loop_options(node, budget)? else { continue };
            let (regular, recursive): (Vec<_>, Vec<_>) = options.into_iter().partition(|&option| is_regular[option]);
            mixed.extend((!regular.is_empty()).then_some((node, least, regular, recursive)));
        }
        for (node, least, regular, recursive) in mixed {
            let [regular, recursive] = [regular, recursive].map(|options| self.add(Node::Options(options)));
            let [run, some] = [0, 1].map(|min| self.add(Node::Repeat(regular, min, None)));
            let round = self.add(Node::Sequence(vec![recursive, run]));
            let rounds = self.add(Node::Repeat(round, 0, None));
            self.nodes[node] = if least == 0 {
                Node::Sequence(vec![run, rounds])
            } else {
                Node::Sequence(vec![self.add(Node::Options(vec![some, round])), rounds])
            };
        }
        Ok(())
    }
}
