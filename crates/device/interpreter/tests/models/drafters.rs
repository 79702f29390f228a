//! Learned drafters give the draft logits of the reference in `scripts/make_drafter_fixtures.py`, round after round,
//! and leave their targets' bits as they are.

use std::ops::Range;

use flowrig_checkpoint::{Folder, Tensors};
use flowrig_device::{Batch, Executable, HostInputs, single_span};
use flowrig_interpreter::Formats;
use flowrig_program::{BufferId, Exchange, Operation, Program, Store};
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_spec::{DrafterSpec, Layout, ModelSpec};
use flowrig_step::Span;
use flowrig_weights::Weights;
use flowrig_weights::dummy::drafter_tensors;
use serde_json::{Value, from_value, json};

use crate::conformance::{SPREAD, check};
use crate::fixtures::{Model, fixtures_in, folder};
use crate::hardware::Hardware;

const BLOCK_SIZE: usize = 16;

/// An open head with its target.
pub struct Head {
    pub name: String,
    pub target: Model,
    pub spec: DrafterSpec,
    pub tensors: Tensors,
    /// The target has just sampled the last of these.
    pub tokens: Vec<u32>,
    /// The reference's greedy token and its logits, for each of the rounds that follow.
    pub rounds: Vec<(u32, Vec<f32>)>,
}

impl Head {
    pub fn open(name: impl AsRef<str>) -> Self {
        let name = name.as_ref().trim_start_matches("drafters/");
        let folder = folder(&format!("drafters/{name}"));
        let expected = folder.json("expected.json").unwrap();
        let target = Model::open(expected["target"].as_str().unwrap());
        let read = if expected["method"] == "mtp" { DrafterSpec::mtp } else { DrafterSpec::eagle3 };
        let round = |own: &Value| from_value(json!([own["token"], own["logits"]])).unwrap();
        Self {
            name: name.into(),
            spec: read(&folder.config().unwrap(), &target.spec).unwrap(),
            target,
            tensors: folder.tensors().unwrap(),
            tokens: from_value(expected["tokens"].clone()).unwrap(),
            rounds: expected["rounds"].as_array().unwrap().iter().map(round).collect(),
        }
    }

    pub fn all() -> Vec<Self> {
        fixtures_in("drafters").iter().map(Self::open).collect()
    }

    /// Returns the weights of the target with the head.
    pub fn weights(&self) -> Weights<'_> {
        self.attach(self.target.weights())
    }

    fn attach<'a>(&'a self, target: Weights<'a>) -> Weights<'a> {
        target.with_drafter(&self.spec, &self.tensors, &self.target.tensors).unwrap()
    }
}

/// The ranks of one stage, which take turns in one thread.
struct Ranks<'a> {
    weights: &'a [Weights<'a>],
    executables: Vec<Box<dyn Executable>>,
}

impl<'a> Ranks<'a> {
    fn compile(hardware: &Hardware, weights: &'a [Weights<'a>], formats: Formats) -> Self {
        let compile = |own: &Weights| hardware.open(1).compile(own, &formats.settings(&own.program, 96, 32)).unwrap();
        Self { weights, executables: weights.iter().map(compile).collect() }
    }

    fn span(&self, start: usize, tokens: &[u32]) -> Span {
        single_span(&self.weights[0].program, BLOCK_SIZE, start, tokens)
    }

    fn write_inputs(&mut self, spans: &[Span]) {
        for (weights, executable) in self.weights.iter().zip(&mut self.executables) {
            HostInputs::new(weights).write(executable.as_mut(), spans).unwrap();
        }
    }

    fn read(&mut self, rank: usize, buffer: BufferId, rows: Range<usize>) -> Vec<f32> {
        let executable = &mut self.executables[rank];
        executable.submit().and_then(|submission| executable.wait(submission)).unwrap();
        executable.read_rows(buffer, rows).unwrap()
    }

    /// Runs a section on all ranks, with its sums. Returns any logits that they gather.
    fn run(&mut self, section: fn(&Program) -> &[Operation], batch: &Batch) -> Vec<f32> {
        let is_exchange = |operation: &Operation| matches!(operation, Operation::Exchange(_));
        let mut turns =
            Vec::from_iter(self.weights.iter().map(|own| section(&own.program).split_inclusive(is_exchange)));
        let mut sum = Vec::new();
        let mut gathered = Vec::new();
        while let Some(own) = turns[0].next() {
            let others = Vec::from_iter(turns[1..].iter_mut().filter_map(Iterator::next));
            for (rank, turn) in [own].into_iter().chain(others).enumerate() {
                let (operations, exchange) =
                    turn.split_at(turn.len() - usize::from(turn.last().is_some_and(is_exchange)));
                let prepared = self.executables[rank].prepare(batch);
                self.executables[rank].run(operations, prepared).unwrap();
                match *exchange {
                    [Operation::Exchange(Exchange::StartSum { term, .. })] => {
                        let term = self.read(rank, term, batch.rows.clone());
                        sum = if rank == 0 { term } else { added(&sum, &term) };
                    }
                    [Operation::Exchange(Exchange::FinishSum { output, store })] => {
                        let before = self.read(rank, output, batch.rows.clone());
                        let after = if store == Store::Add { added(&before, &sum) } else { sum.clone() };
                        self.executables[rank].write_rows(output, batch.rows.clone(), &after);
                    }
                    [Operation::Exchange(Exchange::GatherLogits { own, .. })] => {
                        gathered.extend(self.read(rank, own, 0..1));
                    }
                    _ => assert!(exchange.is_empty()),
                }
            }
        }
        gathered
    }

    /// Runs a head on one row, and returns its logits.
    fn logits(&mut self, head: fn(&Program) -> &[Operation], buffer: Option<BufferId>, row: usize) -> Vec<f32> {
        let gathered = self.run(head, &Batch { rows: 0..1, selected: &[row], ..Batch::default() });
        if gathered.is_empty() { self.read(0, buffer.unwrap(), 0..1) } else { gathered }
    }

    /// Runs the target on a prompt, and returns its last logits.
    fn prefill(&mut self, prompt: &[u32]) -> Vec<f32> {
        let spans = [self.span(0, prompt)];
        self.write_inputs(&spans);
        self.run(|program| &program.forward, &Batch::of_spans(0, &spans));
        self.logits(|program| &program.head, self.weights[0].program.logits, prompt.len() - 1)
    }

    /// Returns the logits of each round after the prompt. Every round gets the reference's draft token.
    fn draft(&mut self, head: &Head) -> Vec<Vec<f32>> {
        let len = head.tokens.len() - 1;
        let logits = self.weights[0].program.drafter.as_ref().unwrap().logits;
        let draft_head: fn(&Program) -> &[Operation] = |program| &program.drafter.as_ref().unwrap().head;
        let spans = [Span { state: Default::default(), ..self.span(0, &head.tokens[1..]) }];
        let batch = Batch { selected: &Vec::from_iter(0..len), ..Batch::of_spans(0, &spans) };
        self.run(|program| &program.drafter.as_ref().unwrap().first, &batch);
        let mut rounds = vec![self.logits(draft_head, logits, len - 1)];
        for (position, (token, _)) in (len..).zip(&head.rounds[..head.rounds.len() - 1]) {
            let spans = [Span { state: Default::default(), ..self.span(position, &[*token]) }];
            for (weights, executable) in self.weights.iter().zip(&mut self.executables) {
                flowrig_device::Rotations::new(&weights.program).write(executable.as_mut(), &spans);
            }
            let batch = Batch { selected: &[0], ..Batch::of_spans(0, &spans) };
            self.run(|program| &program.drafter.as_ref().unwrap().next, &batch);
            rounds.push(self.logits(draft_head, logits, 0));
        }
        rounds
    }
}

fn added(first: &[f32], second: &[f32]) -> Vec<f32> {
    first.iter().zip(second).map(|(a, b)| a + b).collect()
}

/// Returns the root mean square of the differences, as a share of that of the `expected` logits.
fn relative_error(logits: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(logits.len(), expected.len());
    let squares: f32 = logits.iter().zip(expected).map(|(own, other)| (own - other).powi(2)).sum();
    (squares / expected.iter().map(|logit| logit.powi(2)).sum::<f32>()).sqrt()
}

/// Checks every round against the reference, and returns the target's logits.
fn assert_agrees(head: &Head, hardware: &Hardware, weights: &[Weights], formats: Formats, bound: f32) -> Vec<f32> {
    let mut ranks = Ranks::compile(hardware, weights, formats);
    let of_target = ranks.prefill(&head.tokens[..head.tokens.len() - 1]);
    for (round, (logits, (_, expected))) in ranks.draft(head).iter().zip(&head.rounds).enumerate() {
        let error = relative_error(logits, expected);
        assert!(error < bound, "{} in {formats:?} on {hardware:?} is off by {error} in round {round}", head.name);
    }
    of_target
}

fn assert_agrees_and_keeps_bits(head: &Head, hardware: &Hardware, formats: Formats, bound: f32) {
    let with_head = assert_agrees(head, hardware, &[head.weights()], formats, bound);
    let alone = [head.target.weights()];
    let without = Ranks::compile(hardware, &alone, formats).prefill(&head.tokens[..head.tokens.len() - 1]);
    assert_eq!(with_head, without, "{} on {hardware:?}", head.name);
}

#[test]
fn every_head_agrees_with_the_reference_on_cpus() {
    for (head, cpu) in Head::all().iter().zip(Hardware::cpus().iter().cycle()) {
        assert_agrees_and_keeps_bits(head, cpu, Formats::F32, 1e-4);
        let weights = head.weights();
        let token_ids = weights.program.drafter.as_ref().unwrap().token_ids.map(|id| weights.vector(id).unwrap());
        for (token, logits) in &head.rounds {
            let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
            assert_eq!(token_ids.as_ref().map_or(best as f32, |ids| ids[best]), *token as f32, "{}", head.name);
        }
    }
}

#[test]
fn the_shards_of_every_head_agree_with_the_reference() {
    for (head, tensor) in Head::all().iter().zip([2, 3].into_iter().cycle()) {
        let layout = Layout { tensor, ..Layout::SINGLE };
        let layout =
            if head.target.spec.shard(layout, 0, None).is_ok() { layout } else { Layout { tensor: 2, ..layout } };
        let shards = Vec::from_iter((0..layout.tensor).map(|rank| head.target.spec.shard(layout, rank, None).unwrap()));
        let weights = Vec::from_iter(shards.iter().map(|shard| head.attach(head.target.weights().cut(shard))));
        assert_agrees(head, &Hardware::fastest_cpu(), &weights, Formats::F32, 1e-4);
    }
}

#[test]
fn heads_conform_on_cpus() {
    let formats = [None, Some(WeightFormat::Int8), Some(WeightFormat::Int4)].into_iter().cycle();
    let cpu = Hardware::fastest_cpu();
    for (head, wanted) in Head::all().iter().zip(formats) {
        let shard = head.target.spec.shard(SPREAD, 1, None).unwrap();
        for weights in [head.weights(), head.attach(head.target.weights().cut(&shard))] {
            check(&cpu, &head.name, &weights, cpu.formats(&weights, wanted, None));
        }
    }
}

/// Software GPUs take long to compile kernels, so each gets only two heads. They meet the reference in f16, since bf16
/// is coarse enough to change what a router or an indexer chooses.
fn check_gpu(gpu: Option<Hardware>, names: [&str; 2]) {
    let Some(gpu) = gpu else { return };
    for head in names.map(Head::open) {
        let formats = Formats::floats(FloatFormat::F16);
        assert_agrees_and_keeps_bits(&head, &gpu, formats, 0.03);
        check(&gpu, &head.name, &head.weights(), formats);
    }
}

#[test]
fn heads_agree_and_conform_on_a_gpu() {
    check_gpu(Hardware::gpus().pop(), ["eagle3-speculators", "mtp-qwen4_moe"]);
}

#[test]
fn heads_agree_and_conform_on_cuda() {
    check_gpu(Hardware::cuda().pop(), ["eagle3-speculators", "mtp-glm_moe_dsa"]);
}

#[test]
fn quantization_applies_to_a_head_and_dummy_weights_serve_every_head() {
    for head in Head::all() {
        let dummy =
            drafter_tensors(&folder(&format!("drafters/{}", head.name)), &head.target.spec, &head.spec).unwrap();
        let weights = [head.target.weights().with_drafter(&head.spec, &dummy, &head.target.tensors).unwrap()];
        let added = |wanted| weights[0].bytes(wanted) - head.target.weights().bytes(wanted);
        assert!(added(Some(WeightFormat::Int8)) < added(None), "{}", head.name);
        let mut ranks = Ranks::compile(&Hardware::fastest_cpu(), &weights, Formats::F32);
        ranks.prefill(&head.tokens[..head.tokens.len() - 1]);
        assert!(ranks.draft(&head).concat().iter().all(|logit| logit.is_finite()), "{}", head.name);
    }
}

#[test]
fn an_mtp_head_may_be_in_floats_beside_a_quantized_target_or_be_quantized_like_it() {
    let cpu = Hardware::fastest_cpu();
    // The second lists the modules that it has quantized, and those of a head are not among them.
    for (name, covers_head) in [("deepseek_v3-fp8", true), ("qwen3_5_moe-nvfp4-fp8", false)] {
        let target = Model::open(format!("quantized/{name}"));
        let config = folder(&target.name).config().unwrap();
        let spec = DrafterSpec::mtp(&config, &target.spec).unwrap();
        let [quantized, in_floats] = [config["quantization_config"].clone(), Value::Null].map(|quantization| {
            let mut config = config.clone();
            config["quantization_config"] = quantization;
            let mut source = Folder::local("dummy".into());
            source.derive("config.json", config.to_string());
            let stored = DrafterSpec::mtp(&config, &target.spec).unwrap();
            let tensors = drafter_tensors(&source, &target.spec, &stored).unwrap();
            let weights = target.weights().with_drafter(&spec, &tensors, &target.tensors).unwrap();
            check(&cpu, &target.name, &weights, cpu.formats(&weights, None, None));
            weights.linears().filter(|linear| matches!(linear.format(None), WeightFormat::Float(_))).count()
        });
        assert_eq!(quantized < in_floats, covers_head, "{name}");
    }
}

#[test]
fn an_eagle3_config_has_the_defaults_of_vllm_and_is_checked_against_its_target() {
    let llama = json!({
        "model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 32,
        "num_attention_heads": 4, "vocab_size": 99,
    });
    let target = ModelSpec::from_config(&llama).unwrap();
    let with = |field: &str, value: Value| {
        let mut config = llama.clone();
        config["num_hidden_layers"] = json!(1);
        config[field] = value;
        DrafterSpec::eagle3(&config, &target)
    };
    assert_eq!(with("draft_vocab_size", json!(50)).unwrap().taps.unwrap().depths, [2, 16, 29]);
    for (field, value) in [
        ("hidden_size", json!(32)),
        ("target_hidden_size", json!(32)),
        ("vocab_size", json!(98)),
        ("draft_vocab_size", json!(100)),
        ("eagle_aux_hidden_state_layer_ids", json!([1, 33])),
        ("eagle_aux_hidden_state_layer_ids", json!([1, 1])),
        ("speculators_model_type", json!("dflash")),
        ("architectures", json!(["Eagle3DeepseekV2ForCausalLM"])),
    ] {
        let error = with(field, value).unwrap_err().to_string();
        assert!(error.starts_with(&format!("`{field}`")), "{error}");
    }
}
