//! The shards of a checkpoint, in any format, add up to the whole.

use flowrig_device::{Batch, HostInputs, single_span};
use flowrig_interpreter::Formats;
use flowrig_program::{Exchange, Operation, Section};
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_spec::{Body, Layout};
use flowrig_weights::Weights;
use rand::prelude::*;

use crate::fixtures::{Model, STORED, quantized_checkpoints};
use crate::hardware::Hardware;

pub fn random_residual(len: usize) -> Vec<f32> {
    let mut random = StdRng::seed_from_u64(1);
    Vec::from_iter((0..len).map(|_| random.random_range(-1.0..1.0)))
}

pub fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    let error: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (error / expected.iter().map(|value| value.powi(2)).sum::<f32>()).sqrt()
}

/// Runs one token on the CPU, and gives every sublayer and the output layer the same `residual` stream. Returns
/// this rank's term of the output of each sublayer, and its logits.
///
/// The program is a rank's even where that holds everything, so that no sublayer adds its output to the stream.
pub fn outputs(weights: &Weights, wanted: Option<WeightFormat>, residual: &[f32]) -> (Vec<Vec<f32>>, Vec<f32>) {
    let program = &*weights.program;
    let settings = Formats { weights: wanted, cache: FloatFormat::F32.into() }.settings(program, 1, 1);
    let mut executable = Hardware::fastest_cpu().open(1).compile(weights, &settings).unwrap();
    let spans = [single_span(program, settings.cache.block_size, 0, &[0])];
    HostInputs::new(weights).write(executable.as_mut(), &spans).unwrap();

    let width = |buffer: usize| program.buffers[buffer].columns;
    let (mut terms, mut logits) = (Vec::new(), Vec::new());
    for (section, operations) in [(Section::Forward, &program.forward), (Section::Head, &program.head)] {
        let head = Batch { rows: 0..1, selected: &[0], ..Batch::default() };
        let batch = executable.prepare(&if section == Section::Head { head } else { Batch::of_spans(0, &spans) });
        for operation in operations {
            match operation {
                Operation::Exchange(Exchange::StartSum { term, .. }) if width(*term) == residual.len() => {
                    terms.push(executable.read_rows(*term, 0..1).unwrap())
                }
                // A norm that spans the ranks gets the same mean squares on all of them.
                Operation::Exchange(Exchange::FinishSum { output, .. }) if width(*output) != residual.len() => {
                    executable.write_rows(*output, 0..1, &vec![1.0; width(*output)])
                }
                Operation::Exchange(Exchange::GatherLogits { own, .. }) => {
                    logits = executable.read_rows(*own, 0..1).unwrap()
                }
                Operation::Exchange(_) => {}
                _ => {
                    // A projection with a norm is one that reads the residual stream.
                    if let Operation::Project(project) = operation
                        && project.norm.is_some()
                    {
                        executable.write_rows(project.input, 0..1, residual);
                    }
                    executable.run(std::slice::from_ref(operation), batch).unwrap();
                }
            }
        }
    }
    (terms, logits)
}

#[test]
fn in_every_format() {
    let mxfp4 = ["gguf/gpt_oss-mxfp4.gguf", "families/transformers-5/gpt_oss-mxfp4"];
    for model in quantized_checkpoints().iter().map(String::as_str).chain(STORED).chain(mxfp4).map(Model::open) {
        let mut everything = model.spec.whole();
        everything.layout.tensor = 2;
        let residual = random_residual(model.spec.hidden_size);
        let (whole_terms, whole_logits) = outputs(&model.weights().cut(&everything), None, &residual);
        // Every rank computes all of an n-gram layer, which thus has no sum.
        let summed = model.spec.sublayers.iter().filter(|sublayer| !matches!(sublayer.body, Body::Ngrams(_)));
        assert_eq!(whole_terms.len(), 1 + summed.count(), "{}", model.name);

        // Each model has the heads for two ranks, but not each for more.
        let is_possible = |tensor| model.spec.shard(Layout { tensor, ..Layout::SINGLE }, 0, None).is_ok();
        for tensor in (2..=4).filter(|&tensor| tensor == 2 || is_possible(tensor)) {
            let mut sums = vec![vec![0.0; model.spec.hidden_size]; whole_terms.len()];
            let mut all_logits = Vec::new();
            for rank in 0..tensor {
                let shard = model.spec.shard(Layout { tensor, ..Layout::SINGLE }, rank, None).unwrap();
                let (terms, logits) = outputs(&model.weights().cut(&shard), None, &residual);
                sums.iter_mut().flatten().zip(terms.concat()).for_each(|(sum, term)| *sum += term);
                all_logits.extend(logits);
            }
            assert_eq!(all_logits, whole_logits, "{} in {tensor} parts", model.name);
            for (sum, whole) in sums.iter().zip(&whole_terms) {
                let relative = relative_error(sum, whole);
                assert!(relative < 0.03, "{} in {tensor} parts differs by {relative}", model.name);
            }
        }
    }
}
