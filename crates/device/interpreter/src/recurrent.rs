//! What the operations that carry a state from each row to the next compute.

use flowrig_program::{BufferId, Convolve, Form, OutputGate, Rule, Scan, StateCacheId, Store, VectorId};

use crate::matrix::dot;
use crate::operations::{Machine, OwnedBatch, add_scaled, sigmoid};

impl Machine {
    /// Lets `step` compute each row of `output` and update the states, which come from and go to the spans' slots.
    fn recur<const N: usize>(
        &mut self,
        batch: &OwnedBatch,
        caches: [StateCacheId; N],
        output: BufferId,
        step: impl Fn(&Self, usize, &mut [Vec<f32>; N]) -> Vec<f32>,
    ) {
        let places = caches.map(|cache| self.program.state_caches[cache]);
        let mut states = [const { Vec::new() }; N];
        for (row, span, position) in batch.positions() {
            if position == span.start {
                states = places.map(|place| match span.state.read {
                    Some(slot) => self.caches.states.row(slot as usize)[place.offset..][..place.len].to_vec(),
                    None => vec![0.0; place.len],
                });
            }
            let result = step(self, row, &mut states);
            self.buffers[output].row_mut(row).copy_from_slice(&result);
            for write in span.state.writes.iter().filter(|write| write.end == position + 1) {
                let slot = self.caches.states.row_mut(write.slot as usize);
                for (place, state) in places.iter().zip(&states) {
                    slot[place.offset..][..place.len].copy_from_slice(state);
                }
            }
        }
    }

    /// Returns each channel's bias plus its weighted sum over its `history` and its `newest` input, and moves the
    /// history on. A filter's positions are spread evenly over the history.
    fn filter(&self, filters: VectorId, bias: Option<VectorId>, history: &mut Vec<f32>, newest: &[f32]) -> Vec<f32> {
        let channels = newest.len();
        history.extend(newest);
        let filters = &self.parameters.vectors[filters];
        let width = filters.len() / channels;
        let dilation = (history.len() / channels - 1) / (width - 1);
        let filters = filters.chunks(width);
        let sums = Vec::from_iter(filters.enumerate().map(|(channel, filter)| {
            let inputs = Vec::from_iter(history[channel..].iter().step_by(dilation * channels).copied());
            bias.map_or(0.0, |bias| self.parameters.vectors[bias][channel]) + dot(filter, &inputs) as f32
        }));
        history.drain(..channels);
        sums
    }

    pub fn convolve(&mut self, convolve: &Convolve, batch: &OwnedBatch) {
        let channels = self.program.buffers[convolve.output].columns;
        self.recur(batch, [convolve.state], convolve.output, |machine, row, [history]| {
            let input = machine.buffers[convolve.input].row(row);
            let newest = Vec::from_iter((0..channels).map(|channel| match convolve.form {
                Form::Gated => input[channel] * input[2 * channels + channel],
                Form::Activated | Form::Dilated(_) => input[channel],
            }));
            let mut sums = machine.filter(convolve.filters, convolve.bias, history, &newest);
            for (channel, sum) in sums.iter_mut().enumerate() {
                *sum = if convolve.form == Form::Gated { input[channels + channel] * *sum } else { silu(*sum) };
            }
            if convolve.form.store() == Store::Add {
                add_scaled(&mut sums, 1.0, machine.buffers[convolve.output].row(row));
            }
            sums
        });
    }

    pub fn scan(&mut self, scan: &Scan, batch: &OwnedBatch) {
        self.recur(batch, [scan.history, scan.state], scan.output, |machine, row, [history, state]| {
            machine.scan_row(scan, row, history, state)
        });
    }

    fn scan_row(&self, scan: &Scan, row: usize, history: &mut Vec<f32>, state: &mut [f32]) -> Vec<f32> {
        let Scan { key_heads, value_heads, key_head_size, value_head_size, .. } = *scan;
        let (channels, gates) = self.buffers[scan.input].row(row).split_at(scan.channels());
        let rates = &self.buffers[scan.input].row(row)[scan.rates().first..];
        let a = if matches!(scan.rule, Rule::Delta { .. }) { &rates[value_heads..] } else { rates };
        let [a_log, dt_bias] = [scan.a_log, scan.dt_bias].map(|vector| &self.parameters.vectors[vector]);
        let sums = self.filter(scan.filters, scan.filter_bias, history, channels);
        let filtered = Vec::from_iter(sums.into_iter().map(silu));
        let (queries, rest) = filtered.split_at(key_heads * key_head_size);
        let (keys, values) = rest.split_at(key_heads * key_head_size);

        let mut output = Vec::new();
        for (head, state) in state.chunks_mut(key_head_size * value_head_size).enumerate() {
            let key_head = head / (value_heads / key_heads);
            let [query, key] = [queries, keys].map(|all| &all[key_head * key_head_size..][..key_head_size]);
            let [values, gates] = [values, gates].map(|all| &all[head * value_head_size..][..value_head_size]);
            let dt = softplus(a[head] + dt_bias[head]);
            let decay = (-a_log[head].exp() * dt).exp();
            state.iter_mut().for_each(|value| *value *= decay);
            match scan.rule {
                Rule::Delta { norm, gate } => {
                    let results = delta_rule(state, [&unit(query), &unit(key), values], sigmoid(rates[head]));
                    let results = self.parameters.norms[norm].apply(&results);
                    let gate = if gate == OutputGate::Silu { silu } else { sigmoid };
                    output.extend(results.iter().zip(gates).map(|(result, &z)| result * gate(z)));
                }
                Rule::Mamba { skips } => {
                    state.chunks_mut(value_head_size).zip(key).for_each(|(row, key)| add_scaled(row, key * dt, values));
                    let mut results = recall(state, query);
                    add_scaled(&mut results, self.parameters.vectors[skips][head], values);
                    output.extend(results.iter().zip(gates).map(|(result, &z)| result * silu(z)));
                }
            }
        }
        output
    }
}

/// Corrects a head's decayed `state`, and returns the result of each of its columns.
fn delta_rule(state: &mut [f32], [query, key, values]: [&[f32]; 3], beta: f32) -> Vec<f32> {
    let errors = Vec::from_iter(values.iter().zip(recall(state, key)).map(|(value, old)| beta * (value - old)));
    state.chunks_mut(values.len()).zip(key).for_each(|(row, &key)| add_scaled(row, key, &errors));
    recall(state, &Vec::from_iter(query.iter().map(|query| query / (key.len() as f32).sqrt())))
}

/// Returns the dot product of each column of a head's `state` with `key`.
fn recall(state: &[f32], key: &[f32]) -> Vec<f32> {
    let mut sums = vec![0.0; state.len() / key.len()];
    for (row, &key) in state.chunks(sums.len()).zip(key) {
        sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(key) * f64::from(value));
    }
    sums.into_iter().map(|sum| sum as f32).collect()
}

fn unit(head: &[f32]) -> Vec<f32> {
    let length = (dot(head, head) as f32 + Scan::EPSILON).sqrt();
    head.iter().map(|value| value / length).collect()
}

fn silu(value: f32) -> f32 {
    value * sigmoid(value)
}

/// Returns `ln(1 + exp(value))`, in a form that neither overflows nor loses small results.
fn softplus(value: f32) -> f32 {
    value.max(0.0) + (-value.abs()).exp().ln_1p()
}
