//! What attention, its indexer and the projections of its heads compute, one row at a time.

use flowrig_program::{Attend, BufferId, Columns, Index, KeysAndValues, PagedCache, ProjectHeads, Store};
use flowrig_step::Span;

use crate::matrix::dot;
use crate::operations::{Machine, OwnedBatch, add_scaled, softmax};
use crate::selection::Score;

impl Machine {
    pub(crate) fn attend(&mut self, attend: &Attend, batch: &OwnedBatch) {
        if let Some(stored) = &attend.stored {
            batch.positions().for_each(|(row, span, position)| self.cache_row(attend, stored, row, span, position));
        }
        batch.positions().for_each(|(row, span, position)| self.attend_row(attend, row, span, position));
    }

    pub(crate) fn rotate(&self, mut head: Vec<f32>, rotations: BufferId, row: usize) -> Vec<f32> {
        let rotations = self.buffers[rotations].row(row);
        let (cosines, sines) = rotations.split_at(rotations.len() / 2);
        for (first, (cos, sin)) in cosines.iter().zip(sines).enumerate() {
            let second = first + cosines.len();
            (head[first], head[second]) =
                (head[first] * cos - head[second] * sin, head[second] * cos + head[first] * sin);
        }
        head
    }

    /// Stores the keys and values of a row in the cache.
    fn cache_row(&mut self, attend: &Attend, stored: &KeysAndValues, row: usize, span: &Span, position: usize) {
        let PagedCache { kv_heads, key_head_size, value_head_size, .. } = self.program.paged_caches[attend.cache];
        let heads = |first: usize, size| self.buffers[stored.buffer].row(row)[first..].chunks(size).take(kv_heads);
        let keys = heads(stored.first_key, key_head_size)
            .map(|key| self.rotate(self.normalise(key, stored.key_norm), stored.rotations, row));
        let values = heads(stored.first_value, value_head_size).map(|value| self.normalise(value, stored.value_norm));
        let rounded = Vec::from_iter(keys.chain(values).flat_map(|head| self.caches.round(&head)));
        self.caches.position_mut(attend.cache, span, position).copy_from_slice(&rounded);
    }

    fn attend_row(&mut self, attend: &Attend, row: usize, span: &Span, position: usize) {
        let cache @ PagedCache { kv_heads, key_head_size, value_head_size, .. } =
            self.program.paged_caches[attend.cache];
        let last = if attend.sees_whole_crops { span.last_in_crop(position) } else { position };
        let seen = match attend.selection {
            Some(selection) => Vec::from_iter(selection.positions(self.buffers[selection.buffer].row(row), position)),
            None => Vec::from_iter(attend.window.map_or(0, |window| (position + 1).saturating_sub(window))..=last),
        };
        let seen = Vec::from_iter(seen.into_iter().map(|past| self.caches.position(attend.cache, span, past)));
        let queries = self.buffers[attend.queries].row(row).chunks(attend.query_size(&cache)).take(attend.heads);
        let mut output = vec![0.0; attend.heads * value_head_size];
        for (head, (query, output)) in queries.zip(output.chunks_mut(value_head_size)).enumerate() {
            let kv_head = head / (attend.heads / kv_heads);
            let query = self.rotate(self.normalise(query, attend.query_norm), attend.rotations, row);
            // With one KV head the value follows the key, so a latent query reaches over both.
            let score = |cached: &&[f32]| {
                let score = dot(&query, &cached[kv_head * key_head_size..][..query.len()]) as f32 * attend.score_scale;
                attend.score_cap.map_or(score, |cap| cap * (score / cap).tanh())
            };
            let sink = attend.sinks.map(|sinks| self.parameters.vectors[sinks][head]);
            let scores = Vec::from_iter(seen.iter().map(score).chain(sink));
            let first_value = kv_heads * key_head_size + kv_head * value_head_size;
            // The sink's weight comes last, and meets no value.
            for (weight, cached) in softmax(&scores).into_iter().zip(&seen) {
                add_scaled(output, weight, &cached[first_value..][..value_head_size]);
            }
        }
        self.store(attend.output, row, Store::Overwrite, output);
    }

    fn columns(&self, Columns { buffer, first }: Columns, row: usize, len: usize) -> &[f32] {
        &self.buffers[buffer].row(row)[first..][..len]
    }

    pub(crate) fn index(&mut self, index: &Index, batch: &OwnedBatch) {
        let size = self.program.paged_caches[index.cache].key_head_size;
        // A group's other keys may come from any span of the batch, so they are all stored before any is pooled.
        for ends_group in [false, true] {
            for (row, span, position) in batch.positions() {
                if (position + 1).is_multiple_of(index.selection.group_len) == ends_group {
                    let own = self.columns(index.key, row, size);
                    let key = if ends_group { self.group_key(index, own, row, span, position) } else { own.to_vec() };
                    let rounded = self.caches.round(&key);
                    self.caches.position_mut(index.cache, span, position).copy_from_slice(&rounded);
                }
            }
        }
        for (row, span, position) in batch.positions() {
            let scores = self.scores(index, row, span, position);
            let mut ranked = Vec::from_iter(scores.iter().map(|score| score.value).enumerate());
            self.index_scores.send(scores).ok();
            // Adding zero makes the two signs of zero equal.
            ranked.sort_by(|(_, a), (_, b)| (b + 0.0).total_cmp(&(a + 0.0)));
            ranked.truncate(index.selection.groups);
            ranked.sort_by_key(|&(group, _)| group);
            let mut chosen = Vec::from_iter(ranked.into_iter().map(|(group, _)| group as f32));
            chosen.resize(index.selection.groups, -1.0);
            self.store(index.selection.buffer, row, Store::Overwrite, chosen);
        }
    }

    /// Returns the key of the group that ends at `position`, whose own key is `last`.
    fn group_key(&self, index: &Index, last: &[f32], row: usize, span: &Span, position: usize) -> Vec<f32> {
        let len = index.selection.group_len;
        let mut key = vec![0.0; last.len()];
        let earlier = (position + 1 - len..position).map(|past| self.caches.position(index.cache, span, past));
        earlier.chain([last]).for_each(|term| add_scaled(&mut key, 1.0, term));
        key.iter_mut().for_each(|sum| *sum /= len as f32);
        if index.key_bias.is_some() {
            let mean = key.iter().sum::<f32>() / key.len() as f32;
            key.iter_mut().for_each(|channel| *channel -= mean);
        }
        let mut key = self.normalise(&key, Some(index.key_norm));
        if let Some(bias) = index.key_bias {
            add_scaled(&mut key, 1.0, &self.parameters.vectors[bias]);
        }
        self.rotate(key, index.rotations[1], row)
    }

    /// Returns the score of each group that is complete at a row's position.
    fn scores(&self, index: &Index, row: usize, span: &Span, position: usize) -> Vec<Score> {
        let size = self.program.paged_caches[index.cache].key_head_size;
        let queries = self.columns(index.queries, row, index.heads * size).chunks(size);
        let queries =
            queries.map(|query| self.rotate(self.normalise(query, index.query_norm), index.rotations[0], row));
        let queries = Vec::from_iter(queries);
        let weight = |head: usize| index.weights.map_or(1.0, |weights| self.columns(weights, row, index.heads)[head]);
        let squares =
            queries.iter().enumerate().map(|(head, query)| f64::from(weight(head)).powi(2) * dot(query, query));
        let mean_square = squares.sum::<f64>() / size as f64;
        let score = |group: usize| {
            let key = self.caches.position(index.cache, span, (group + 1) * index.selection.group_len - 1);
            let terms =
                queries.iter().enumerate().map(|(head, query)| f64::from(weight(head)) * dot(query, key).max(0.0));
            Score { value: terms.sum::<f64>() as f32, size: (mean_square * dot(key, key)).sqrt() as f32 }
        };
        (0..index.selection.candidates(position)).map(score).collect()
    }

    pub(crate) fn project_heads(
        &mut self,
        &ProjectHeads { input, heads, passed, linear, output }: &ProjectHeads,
        row: usize,
    ) {
        let weights = &self.parameters.linears[linear][0].weights;
        let inputs = self.buffers[input].row(row).chunks(passed + weights.columns);
        let mut result = Vec::new();
        for (head, weight_rows) in inputs.zip(weights.values.chunks(weights.values.len() / heads)) {
            result.extend(&head[..passed]);
            result
                .extend(weight_rows.chunks(weights.columns).map(|weight_row| dot(weight_row, &head[passed..]) as f32));
        }
        self.store(output, row, Store::Overwrite, result);
    }
}
