//! The shards of a checkpoint, in any format, add up to it.

use flowrig_cpu::{Cpu, Isa};
use flowrig_model::{Device, LinearWeights, Projection, Weights};
use flowrig_spec::Layout;
use rand::prelude::*;

use super::run::{folder, quantized_checkpoints, spec};

fn apply(cpu: &mut Cpu, weights: &LinearWeights, inputs: &[f32]) -> Vec<f32> {
    let projection = Projection { norm: None, linear: cpu.linear(weights, weights.format(None)).unwrap() };
    let [mut input, mut output] = [weights.inputs, weights.outputs].map(|columns| cpu.buffer(1, columns).unwrap());
    cpu.write(inputs, &mut input, 0..1);
    cpu.project(&projection, &input, &mut output, 0..1);
    cpu.read(&output, 0..1).unwrap()
}

/// The first layer's feed-forward output, its attention output for these heads' values, and the logits.
fn outputs(cpu: &mut Cpu, weights: &Weights, hidden: &[f32], attended: &[f32]) -> [Vec<f32>; 3] {
    let (layer, gated) = (&weights.layers[0], &weights.layers[0].feed_forwards[0]);
    let inner = apply(cpu, &gated.gate_up, hidden);
    [(&gated.down, &inner[..]), (&layer.attention_output, attended), (&weights.output, hidden)]
        .map(|(linear, inputs)| apply(cpu, linear, inputs))
}

#[test]
fn in_every_format() {
    let own = ["stored/int4-v1", "stored/int8-v1", "gguf/gpt_oss-mxfp4.gguf", "families/transformers-5/gpt_oss-mxfp4"];
    let (mut cpu, mut random) = (Cpu::new(Isa::available()[0], 1).unwrap(), StdRng::seed_from_u64(1));
    for model in quantized_checkpoints().iter().map(String::as_str).chain(own) {
        let (spec, tensors) = (spec(model), folder(model).tensors().unwrap());
        let (find, attention) = (|| Weights::find(&spec, &tensors).unwrap(), &spec.layers[0].attention);
        let [hidden, attended] = [spec.hidden_size, attention.query_size()]
            .map(|len| Vec::from_iter((0..len).map(|_| random.random_range(-1.0..1.0))));
        let whole = outputs(&mut cpu, &find(), &hidden, &attended);
        for tensor in 2..=attention.heads.min(4) {
            let mut sums = [vec![0.0; spec.hidden_size], vec![0.0; spec.hidden_size], Vec::new()];
            for rank in 0..tensor {
                let shard = spec.shard(Layout { tensor, ..Layout::ALONE }, rank, None).unwrap();
                let (heads, size) = (&shard.cuts[0].heads, attention.head_size);
                let [down, output, logits] =
                    outputs(&mut cpu, &find().cut(&shard), &hidden, &attended[heads.start * size..heads.end * size]);
                for (sum, term) in sums.iter_mut().zip([down, output]) {
                    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
                }
                sums[2].extend(logits);
            }
            assert_eq!(sums[2], whole[2], "{model} in {tensor} parts");
            for (sum, whole) in sums.iter().zip(&whole) {
                let error: f32 = sum.iter().zip(whole).map(|(a, b)| (a - b).powi(2)).sum();
                let relative = (error / whole.iter().map(|value| value.powi(2)).sum::<f32>()).sqrt();
                assert!(relative < 0.03, "{model} in {tensor} parts differs by {relative}");
            }
        }
    }
}
