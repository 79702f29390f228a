//! Works out the shape of a family that the engine cannot run from a few sizes. All its layers have the same attention.

use flowrig_program::{AttentionCost, AttentionKind, BlockTables};

use super::modules::{Module, Name, Part, Piece};
use super::{Mixture, Shape};

#[derive(Clone, Debug, PartialEq)]
pub struct Sizes {
    /// The sliding window, if any, of each layer.
    pub windows: Vec<Option<usize>>,
    pub hidden_size: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub latent: Option<Latent>,
    /// The width of the feed-forward networks in layers that have no experts.
    pub feed_forward_size: usize,
    pub is_gated: bool,
    pub experts: Option<Experts>,
    pub vocab_size: usize,
    pub tied_embeddings: bool,
    pub max_positions: Option<usize>,
}

/// DeepSeek's attention caches one compressed vector for all heads. `head_size` is then the size of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Latent {
    pub kv_rank: usize,
    pub query_rank: Option<usize>,
    pub plain_size: usize,
    pub rope_size: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Experts {
    /// The layers that have experts, in rising order.
    pub layers: Vec<usize>,
    pub count: usize,
    pub chosen: usize,
    pub size: usize,
    /// The summed width of the shared experts, which every token goes through.
    pub shared_size: usize,
}

impl Sizes {
    pub fn shape(&self) -> Shape {
        let Self { hidden_size, heads, head_size, .. } = *self;
        let layers = self.windows.len();
        let mut modules = Vec::from_iter((0..layers).flat_map(|layer| self.modules_of(layer)));
        let table = |part| Module::table(part, self.vocab_size as f64 * hidden_size as f64);
        modules.push(table(Part::Output));
        modules.extend((!self.tied_embeddings).then(|| table(Part::Embeddings)));

        let operations = |channels: usize| 2.0 * (heads * channels) as f64;
        let (kind, kv_heads, cached_per_head, pair_operations) = match self.latent {
            None => (AttentionKind::Plain, self.kv_heads, 2 * head_size, operations(2 * head_size)),
            Some(Latent { kv_rank, rope_size, .. }) => {
                (AttentionKind::Latent, 1, kv_rank + rope_size, operations(2 * kv_rank + rope_size))
            }
        };
        let tables = BlockTables::new(&Vec::from_iter(self.windows.iter().map(|&window| (window, 1))));
        let attention = |(&window, table)| AttentionCost {
            kind,
            window,
            budget: None,
            table,
            heads,
            kv_heads,
            cached_per_head,
            read_per_head: cached_per_head as f64,
            pair_operations,
        };
        let mixtures =
            self.experts.as_ref().map_or(Vec::new(), |&Experts { ref layers, count, chosen, size, .. }| {
                let expert_weights = (self.feed_forward_matrices().len() * hidden_size * size) as f64;
                vec![Mixture { count, chosen, expert_size: size, expert_weights }; layers.len()]
            });
        Shape {
            layers,
            hidden_size,
            modules,
            router_weights: mixtures.iter().map(|mixture| (mixture.count * hidden_size) as f64).sum(),
            mixtures,
            attention: self.windows.iter().zip(tables.of_cache).map(attention).collect(),
            expanded_pair_operations: self.latent.map(|own| operations(own.plain_size + own.rope_size + head_size)),
            windows: tables.windows,
            residual_adds: 2 * layers,
            max_positions: self.max_positions,
            ..Shape::default()
        }
    }

    fn feed_forward_matrices(&self) -> &'static [Piece] {
        if self.is_gated { &[Piece::Gate, Piece::Up, Piece::Down] } else { &[Piece::UngatedUp, Piece::UngatedDown] }
    }

    fn modules_of(&self, layer: usize) -> Vec<Module> {
        let Self { hidden_size: hidden, heads, kv_heads, head_size, .. } = *self;
        let mut modules = Vec::new();
        let mut add = |part, holder, matrix, sizes: [usize; 3]| {
            let weights = sizes.iter().map(|&size| size as f64).product();
            modules.push(Module { part, layer: Some(layer), name: Name::Usual(holder, matrix), weights });
        };
        let mut attention = |part, matrix, sizes| add(part, Piece::Attention, matrix, sizes);
        attention(Part::Attention, Piece::AttentionOutput, [heads, head_size, hidden]);
        match self.latent {
            None => {
                attention(Part::Attention, Piece::Query, [hidden, heads, head_size]);
                attention(Part::KeysAndValues, Piece::Key, [hidden, kv_heads, head_size]);
                attention(Part::KeysAndValues, Piece::Value, [hidden, kv_heads, head_size]);
            }
            Some(Latent { kv_rank, query_rank, plain_size, rope_size }) => {
                let query = if query_rank.is_some() { Piece::QueryUp } else { Piece::Query };
                attention(Part::KeysAndValues, Piece::QueryDown, [hidden, query_rank.unwrap_or(0), 1]);
                attention(Part::Attention, query, [query_rank.unwrap_or(hidden), heads, plain_size + rope_size]);
                attention(Part::KeysAndValues, Piece::KvDown, [hidden, kv_rank + rope_size, 1]);
                attention(Part::Attention, Piece::KvUp, [kv_rank, heads, plain_size + head_size]);
            }
        }
        for &matrix in self.feed_forward_matrices() {
            match self.experts.as_ref().filter(|experts| experts.layers.contains(&layer)) {
                None => add(Part::FeedForward, Piece::FeedForward, matrix, [hidden, self.feed_forward_size, 1]),
                Some(experts) => {
                    add(Part::Experts, Piece::FeedForward, matrix, [hidden, experts.size, experts.count]);
                    add(Part::FeedForward, Piece::SharedExperts, matrix, [hidden, experts.shared_size, 1]);
                }
            }
        }
        modules.retain(|module| module.weights > 0.0);
        modules
    }
}
