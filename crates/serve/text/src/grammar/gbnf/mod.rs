//! Compiles a grammar in GBNF, llama.cpp's notation, to [`Rules`].
//!
//! GBNF has no lexemes, but llguidance matches a lexeme far faster than rules over single characters. So every part
//! without recursion starts as one lexeme, and is split into its own parts if the greedy lexer could then lose a parse.

mod conflicts;
mod loops;
mod reader;

use llguidance::derivre::ExprRef;
use reader::Node;
pub(super) use reader::is_gbnf;

use super::regexes::Regexes;
use super::rules::{Rules, Symbol};

struct Grammar {
    nodes: Vec<Node>,
    /// A node has an expression here for as long as it is matched as one lexeme.
    lexemes: Vec<Option<ExprRef>>,
}

pub(super) fn compile(rules: &mut Rules, source: &str) -> Result<Symbol, String> {
    let nodes = reader::read(source)?;
    rules.regexes.budget.spend(100 * nodes.len())?;
    let mut grammar = Grammar { lexemes: vec![None; nodes.len()], nodes };
    grammar.recursion_to_loops();
    grammar.join_runs(rules.regexes.budget)?;
    // A part comes before its whole unless it is recursive, and then neither gets an expression.
    for node in grammar.parts_first() {
        grammar.lexemes[node] = grammar.regex(&mut rules.regexes, node);
    }
    loop {
        let greedy = conflicts::too_greedy(&grammar, &mut rules.regexes)?;
        if greedy.is_empty() {
            return Ok(grammar.write(rules));
        }
        greedy.into_iter().try_for_each(|node| grammar.split(&mut rules.regexes, node))?;
    }
}

impl Grammar {
    /// Returns the nodes that the root reaches without entering a lexeme, with each part before its whole (post-order).
    fn parts_first(&self) -> Vec<usize> {
        let mut is_seen = vec![false; self.nodes.len()];
        let (mut order, mut path) = (Vec::new(), vec![(0, 0)]);
        is_seen[0] = true;
        while let Some((node, next)) = path.pop() {
            match self.nodes[node].parts().get(next).filter(|_| self.lexemes[node].is_none()) {
                Some(&part) => {
                    path.push((node, next + 1));
                    path.extend((!std::mem::replace(&mut is_seen[part], true)).then_some((part, 0)));
                }
                None => order.push(node),
            }
        }
        order
    }

    fn regex(&self, regexes: &mut Regexes, node: usize) -> Option<ExprRef> {
        let parts = self.nodes[node].parts().iter().map(|&part| self.lexemes[part]).collect::<Option<Vec<_>>>()?;
        Some(match &self.nodes[node] {
            Node::Class(class) => regexes.class(class.clone()),
            Node::Text(text) => regexes.literal(text),
            Node::Sequence(_) => regexes.concat(&parts),
            Node::Options(_) => regexes.or(&parts),
            Node::Repeat(_, min, max) => regexes.repeat(parts[0], *min, *max),
        })
    }

    fn split(&mut self, regexes: &mut Regexes, node: usize) -> Result<(), String> {
        self.lexemes[node] = None;
        if let Some((options, least)) = self.loop_options(node, regexes.budget)? {
            let options = self.add(Node::Options(options));
            self.lexemes[options] = self.regex(regexes, options);
            self.nodes[node] = Node::Repeat(options, least, None);
        }
        if let Node::Text(text) = &self.nodes[node] {
            let characters = Vec::from_iter(text.chars().map(String::from));
            self.nodes[node] = Node::Sequence(Vec::from_iter(self.nodes.len()..self.nodes.len() + characters.len()));
            self.lexemes.extend(characters.iter().map(|character| Some(regexes.literal(character))));
            self.nodes.extend(characters.into_iter().map(Node::Text));
        }
        Ok(())
    }

    fn write(&self, rules: &mut Rules) -> Symbol {
        let (order, mut symbols) = (self.parts_first(), vec![None; self.nodes.len()]);
        for &node in &order {
            symbols[node] = Some(match self.lexemes[node] {
                Some(regex) => rules.lexeme(regex),
                None => rules.symbol(),
            });
        }
        // llguidance finds the nullable rules, and fills a row, in time that can grow with the square of their number.
        rules.regexes.budget.spend(order.len().pow(2) / 4).ok();
        let symbol = |node: usize| symbols[node].expect("the root reaches the node");
        for node in order.into_iter().filter(|&node| self.lexemes[node].is_none()) {
            let parts = Vec::from_iter(self.nodes[node].parts().iter().copied().map(symbol));
            match self.nodes[node] {
                Node::Options(_) => parts.into_iter().for_each(|part| rules.add(symbol(node), &[part])),
                Node::Repeat(_, min, max) => {
                    let repeated = rules.repeat(parts[0], min, max);
                    rules.add(symbol(node), &[repeated]);
                }
                _ => rules.add(symbol(node), &parts),
            }
        }
        symbol(0)
    }
}
