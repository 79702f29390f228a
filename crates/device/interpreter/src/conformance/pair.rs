//! Runs a program on a device and on the interpreter side by side, and collects their differences.

use std::ops::Range;
use std::sync::Arc;

use flowrig_device::{Answer, Batch, BatchId, Device, Executable, HostInputs, Settings, selected_spans, single_span};
use flowrig_program::{Attend, BufferId, Operation, Program, Section, Store};
use flowrig_quant::FloatFormat;
use flowrig_step::{Draw, History, Query, Sampling, Span, Want};
use flowrig_weights::Weights;
use rand::prelude::*;

use super::STALE_BYTE;
use super::findings::{Choice, Findings};
use super::steps::{Plan, Sequences};
use super::tolerance::Value;
use crate::formats::BLOCK_SIZE;
use crate::handmade::attention_forms::random_selections;
use crate::selection::Scores;
use crate::{Failure, Formats, Interpreter};

/// How far the device's logprobs may be from the interpreter's. Both come from the same logits, so only the rounding of
/// an `f32` sum over the vocabulary differs.
const LOGPROB_TOLERANCE: f32 = 1e-4;

/// These are places in [`Program::sections`].
const FORWARD: usize = 0;
const HEAD: usize = 1;
const DRAFT_FIRST: usize = 2;
const DRAFT_HEAD: usize = 3;
const DRAFT_NEXT: usize = 4;

/// Returns the buffer that an operation writes, and how.
fn output_of(operation: &Operation) -> (BufferId, Store) {
    match *operation {
        Operation::Embed(embed) => (embed.output, embed.store),
        Operation::SelfAttend(attend) => (attend.output, Store::Overwrite),
        Operation::Map(map) => (map.output.buffer, Store::Overwrite),
        Operation::Pool(pool) => (pool.output, Store::Overwrite),
        Operation::Project(project) => (project.output, project.store),
        Operation::Normalise(normalise) => (normalise.output.buffer, normalise.store),
        Operation::SumSquares(squares) => (squares.output.buffer, Store::Overwrite),
        Operation::Attend(attend) => (attend.output, Store::Overwrite),
        Operation::Index(index) => (index.selection.buffer, Store::Overwrite),
        Operation::ProjectHeads(project) => (project.output, Store::Overwrite),
        Operation::Convolve(convolve) => (convolve.output, convolve.form.store()),
        Operation::Streams(operation) => operation.output(),
        Operation::Scan(scan) => (scan.output, Store::Overwrite),
        Operation::Gate(gate) => (gate.values, Store::Overwrite),
        Operation::Experts(experts) => (experts.output, experts.store),
        Operation::Select { output, .. } => (output, Store::Overwrite),
        Operation::Exchange(_) => unreachable!("devices run no exchange"),
    }
}

/// Whether an operation that overwrites its output also reads it, or leaves some of its columns as they are.
fn keeps_values(program: &Program, operation: &Operation) -> bool {
    match operation {
        Operation::Normalise(own) => own.input == own.output || own.len < program.buffers[own.output.buffer].columns,
        Operation::Gate(_) | Operation::SumSquares(_) | Operation::Map(_) => true,
        _ => false,
    }
}

fn blame(program: &Program, operation: &Operation, problem: &str) -> String {
    match operation {
        Operation::Project(project) => {
            format!("{operation:?} of {:?}: {problem}", program.linears[project.linear].name)
        }
        _ => format!("{operation:?}: {problem}"),
    }
}

/// The rows take turns at being scored, decoded greedily, and sampled with penalties and filters.
fn query(row: usize, vocab_size: u32, random: &mut StdRng) -> Query {
    let mut token = || random.random_range(0..vocab_size);
    let want = match row % 3 {
        0 => Want::Score(token()),
        1 => Want::Sample(Draw {
            sampling: Arc::new(Sampling { temperature: 0.0, ..Sampling::default() }),
            ..Draw::default()
        }),
        _ => {
            let sampling =
                Sampling { top_k: 20, repetition_penalty: 1.5, frequency_penalty: 0.5, ..Sampling::default() };
            let history = History { tokens: (0..30).map(|_| token()).collect(), prompt_len: 10 };
            Want::Sample(Draw { sampling: Arc::new(sampling), history, ..Draw::default() })
        }
    };
    Query { position: row + 1, want, logprobs: Some(0) }
}

/// A program on the device and on the interpreter, in that order.
pub(super) struct Pair<'a> {
    weights: &'a Weights<'a>,
    program: &'a Program,
    plan: &'a Plan,
    pub sides: [Box<dyn Executable>; 2],
    index_scores: Scores,
    findings: Vec<Findings>,
    wrong_samples: Vec<String>,
}

impl<'a> Pair<'a> {
    pub fn compile(
        device: &dyn Device,
        weights: &'a Weights<'a>,
        plan: &'a Plan,
        settings: &Settings,
    ) -> Result<Self, Failure> {
        let program = &*weights.program;
        let settings = Settings { counts_experts: true, ..*settings };
        let (interpreted, index_scores) = Interpreter::compile_beside(device, weights, &settings)?;
        let sides = [device.compile(weights, &settings)?, interpreted];
        let findings = program.device_operations().map(|_| Findings::default()).collect();
        Ok(Self { weights, program, plan, sides, index_scores, findings, wrong_samples: Vec::new() })
    }

    /// Runs the steps, and returns the failures. After an error of the device, it judges what has run until then.
    pub fn compare(&mut self, operands: FloatFormat, formats: Formats) -> Vec<String> {
        let error = self.run_steps().err();
        let mut failures = Vec::new();
        for (operation, findings) in self.program.device_operations().zip(std::mem::take(&mut self.findings)) {
            let wrong_value = findings.judge(formats.unit(operation, self.weights, operands)).err();
            let problems = findings.stray_write.into_iter().chain(wrong_value);
            failures.extend(problems.map(|problem| blame(self.program, operation, &problem)));
        }
        let wrong = &self.wrong_samples;
        failures
            .extend(wrong.first().map(|first| format!("sampling is wrong {} times, first in {first}", wrong.len())));
        let [actual, expected] = self
            .sides
            .each_ref()
            .map(|side| Vec::from_iter(side.expert_counters().iter().map(|counter| Vec::from_iter(counter.read()))));
        let miscount =
            (actual != expected).then(|| format!("the experts' rows are counted as {actual:?}, not {expected:?}"));
        failures.extend(error.map(|error| error.to_string()).or(miscount));
        failures
    }

    fn run_steps(&mut self) -> Result<(), Failure> {
        let program = self.program;
        let mut random = StdRng::seed_from_u64(0);
        let mut sequences = Sequences::new(program, self.plan);
        self.fill(&sequences, &mut random);

        let mut inputs = HostInputs::new(self.weights);
        for (step, &(first_row, counts)) in self.plan.0.iter().enumerate() {
            if step % 4 == 0 {
                self.move_caches(&mut sequences, &mut random)?;
            }
            let spans = sequences.advance(counts, &mut random);
            let all_spans = [&[single_span(program, BLOCK_SIZE, 0, &vec![0; first_row])], &spans[..]].concat();
            self.sides.iter_mut().try_for_each(|side| inputs.write(side.as_mut(), &all_spans))?;
            let forward = Batch::of_spans(first_row, &spans);
            self.fill_selections(&forward, &mut random);
            self.run(step, FORWARD, &forward)?;

            let selected = Vec::from_iter(forward.rows.clone().rev().take(self.rows(Section::Head) - 1));
            let spans = &selected_spans(program, &forward, &selected);
            // A head that pools takes the rows from each selected one to the step's last.
            let pools = program.head.iter().any(|operation| matches!(operation, Operation::Pool(_)));
            let segments = &Vec::from_iter(selected.iter().filter(|_| pools).map(|&row| row..forward.rows.end));
            self.run(
                step,
                HEAD,
                &Batch { rows: 0..selected.len(), spans, selected: &selected, segments, looks_ahead: false },
            )?;
            let queries = (0..selected.len()).map(|row| query(row, program.vocab_size as u32, &mut random));
            self.sample(step, &Vec::from_iter(queries))?;
            if program.drafter.is_some() {
                self.draft(step, &forward, &selected)?;
            }
        }
        Ok(())
    }

    /// Runs each of a drafter's sections. Any tokens will do for that, so both rounds take those of the step.
    fn draft(&mut self, step: usize, forward: &Batch, selected: &[usize]) -> Result<(), Failure> {
        let stateless = |span: &Span| Span { state: Default::default(), ..span.clone() };
        let spans = &Vec::from_iter(forward.spans.iter().map(stateless));
        let own_rows = &Vec::from_iter(forward.rows.clone());
        self.run(step, DRAFT_FIRST, &Batch { selected: own_rows, ..Batch::of_spans(0, spans) })?;
        let selected = &Vec::from_iter(selected.iter().map(|row| row - forward.rows.start));
        self.run(step, DRAFT_HEAD, &Batch { rows: 0..selected.len(), selected, ..Batch::default() })?;
        let continued = &Vec::from_iter((0..own_rows.len()).map(|row| row % selected.len()));
        self.run(step, DRAFT_NEXT, &Batch { selected: continued, ..Batch::of_spans(0, spans) })?;
        for side in &mut self.sides {
            side.submit().and_then(|submission| side.wait(submission))?;
        }
        Ok(())
    }

    fn rows(&self, section: Section) -> usize {
        if section == Section::Head { self.sides[0].limits().head_rows } else { self.plan.buffer_rows() }
    }

    fn write(&mut self, buffer: BufferId, rows: Range<usize>, values: &[f32]) {
        self.sides.iter_mut().for_each(|side| side.write_rows(buffer, rows.clone(), values));
    }

    /// Fills the buffers with random values, and the caches with huge ones, as an earlier sequence may have left them.
    fn fill(&mut self, sequences: &Sequences, random: &mut StdRng) {
        let program = self.program;
        let mean_squares = Vec::from_iter(program.device_operations().filter_map(|operation| match operation {
            Operation::Normalise(normalise) => normalise.mean_square.map(|column| column.buffer),
            _ => None,
        }));
        for (id, buffer) in program.buffers.iter().enumerate().filter(|(_, buffer)| buffer.rows_per_token == 1) {
            let rows = self.rows(buffer.section);
            // No exchange runs here, so the mean squares that ranks would sum keep these values.
            let range = if mean_squares.contains(&id) { 0.5..2.0 } else { -1.0..1.0 };
            let values = Vec::from_iter((0..rows * buffer.columns).map(|_| random.random_range(range.clone())));
            self.write(id, 0..rows, &values);
        }
        for side in &mut self.sides {
            let size = side.limits().cache;
            sequences
                .entries()
                .into_iter()
                .for_each(|entry| side.write_cache(entry, &vec![STALE_BYTE; size.bytes_of(entry)]));
        }
    }

    /// Gives each selection valid rows, since a stage of a pipeline may get it from an exchange, which is skipped.
    fn fill_selections(&mut self, batch: &Batch, random: &mut StdRng) {
        for operation in self.program.device_operations() {
            if let Operation::Attend(Attend { selection: Some(selection), .. }) = *operation {
                let rows = random_selections(random, selection, batch.spans.iter().flat_map(Span::positions));
                self.write(selection.buffer, batch.rows.clone(), &rows);
            }
        }
    }

    /// Reads every block and state, and writes it back to another place, as an export and an import do.
    fn move_caches(&mut self, sequences: &mut Sequences, random: &mut StdRng) -> Result<(), Failure> {
        let before = sequences.entries();
        sequences.shuffle(random);
        for side in &mut self.sides {
            let size = side.limits().cache;
            let bytes = side.read_cache(&before)?;
            let mut rest = &bytes[..];
            for entry in sequences.entries() {
                side.write_cache(
                    entry,
                    rest.split_off(..size.bytes_of(entry)).ok_or("too little of the cache was read")?,
                );
            }
        }
        Ok(())
    }

    fn run(&mut self, step: usize, section: usize, batch: &Batch) -> Result<(), Failure> {
        let program = self.program;
        let prepared = self.sides.each_mut().map(|side| side.prepare(batch));
        let numbered = program.sections().enumerate().flat_map(|(own, (operations, _))| {
            operations.iter().flat_map(Operation::on_device).map(move |operation| (own, operation))
        });
        for (index, (own, operation)) in numbered.enumerate() {
            if own == section {
                let Findings { values, stray_write, choices } = self
                    .run_one(step, operation, prepared, &batch.rows)
                    .map_err(|error| blame(program, operation, &format!("step {step} has stopped: {error}")))?;
                let findings = &mut self.findings[index];
                findings.values.extend(values);
                findings.choices.extend(choices);
                findings.stray_write = findings.stray_write.take().or(stray_write);
            }
        }
        Ok(())
    }

    /// Runs one operation on both sides.
    fn run_one(
        &mut self,
        step: usize,
        operation: &Operation,
        prepared: [BatchId; 2],
        rows: &Range<usize>,
    ) -> Result<Findings, Failure> {
        let (output, store) = output_of(operation);
        let buffer = self.program.buffers[output];
        let all_rows = 0..self.rows(buffer.section);
        if store == Store::Overwrite && !keeps_values(self.program, operation) {
            self.write(output, rows.clone(), &vec![f32::NAN; rows.len() * buffer.columns]);
        }
        let before = self.sides[1].read_rows(output, all_rows.clone())?;
        let [actual, expected] = [0, 1].map(|side| {
            self.sides[side].run(std::slice::from_ref(operation), prepared[side])?;
            self.sides[side].read_rows(output, all_rows.clone())
        });
        let (actual, expected) = (actual?, expected?);
        self.sides[0].write_rows(output, all_rows, &expected);

        let mut findings = Findings::default();
        let choice = |(row, scores)| Choice {
            step,
            row,
            groups: actual[row * buffer.columns..][..buffer.columns].to_vec(),
            scores,
        };
        findings.choices.extend(rows.clone().zip(self.index_scores.try_iter()).map(choice));
        for (index, (actual, expected)) in actual.into_iter().zip(expected).enumerate() {
            let (row, column) = (index / buffer.columns, index % buffer.columns);
            if rows.contains(&row) {
                let addend = if store == Store::Add { before[index] } else { 0.0 };
                findings.values.push(Value { step, row, column, actual, expected, addend });
            } else if actual.to_bits() != before[index].to_bits() {
                let describe = || format!("step {step} has changed row {row}, which is not one of its rows {rows:?}");
                findings.stray_write.get_or_insert_with(describe);
            }
        }
        if !findings.choices.is_empty() {
            findings.values.clear();
        }
        Ok(findings)
    }

    /// Ends the step. If the program has logits, both sides answer the queries from them first.
    fn sample(&mut self, step: usize, queries: &[Query]) -> Result<(), Failure> {
        let (logits, vocab_size) = (self.program.logits, self.program.vocab_size);
        let all_rows = 0..self.rows(Section::Head);
        // Sampling may overwrite the logits, and in another way on each side.
        let kept = logits.map(|logits| self.sides[1].read_rows(logits, all_rows.clone())).transpose()?;
        let [actual, expected] = self.sides.each_mut().map(|side| {
            logits.inspect(|&logits| side.sample(logits, &Vec::from_iter(queries), vocab_size));
            side.submit().and_then(|submission| side.wait(submission))
        });
        let (actual, expected) = (actual?, expected?);
        logits.zip(kept).inspect(|(logits, kept)| self.write(*logits, all_rows, kept));

        let outline =
            |answer: &Answer| answer.as_ref().ok().and_then(|token| Some((token.id, token.logprobs.as_ref()?.own)));
        let agree = |(actual, expected): &(&Answer, &Answer)| {
            let both = outline(actual).zip(outline(expected));
            both.is_some_and(|(own, other)| own.0 == other.0 && (own.1 - other.1).abs() < LOGPROB_TOLERANCE)
        };
        if actual.len() != expected.len() {
            return Err(format!("sampling gives {} answers, not {}", actual.len(), expected.len()).into());
        }
        for (row, (actual, expected)) in actual.iter().zip(&expected).enumerate().filter(|(_, both)| !agree(both)) {
            self.wrong_samples.push(format!("step {step}, row {row}, with {actual:?} for {expected:?}"));
        }
        Ok(())
    }
}
