//! Quantizes the linear layers of one layer of the decoder.

use std::io;

use flowrig_model::{GatedWeights, LayerWeights, LinearWeights, Readable, Walk};
use flowrig_spec::{ExpertNames, STORED_NAMES as NAMES};

use crate::moments::{Hessian, Moments};
use crate::plan::{self, Plan};
use crate::shard::Shard;
use crate::{Floats, Techniques, gptq, not_finite};

/// Bits a weight, beyond four, for the blocks that matter most. Attention suffers more for its size.
const SPARE_IN_ATTENTION: f64 = 0.6;
const SPARE_IN_FEED_FORWARD: f64 = 0.18;
/// What a relative error costs in the layer that opens each half, against one in the layer that closes it. The first
/// computes two or three things that each pass their error on.
const OPENING_SENSITIVITY: f64 = 2.0;

/// The names of a layer's linear modules.
pub(crate) struct Modules {
    pub prefix: String,
    pub is_routed: bool,
}

impl Modules {
    pub fn attention(&self) -> [String; 2] {
        [NAMES.qkv[0], NAMES.attention_output].map(|module| format!("{}{module}", self.prefix))
    }

    pub fn feed_forward(&self, expert: usize) -> [String; 2] {
        let [ExpertNames::Separate { experts, gate_up, down }] = NAMES.experts else { unreachable!("they are so") };
        match self.is_routed {
            true => [gate_up[0], down].map(|module| format!("{}{experts}.{expert}.{module}", self.prefix)),
            false => [NAMES.gate_up[0], NAMES.down].map(|module| format!("{}{module}", self.prefix)),
        }
    }
}

pub(crate) fn add_int8(shard: &mut Shard, modules: &Modules, weights: &LayerWeights) -> io::Result<()> {
    let feed_forwards = weights.feed_forwards.iter().enumerate();
    let pairs = feed_forwards.map(|(expert, gated)| (modules.feed_forward(expert), [&gated.gate_up, &gated.down]));
    for (modules, linears) in pairs.chain([(modules.attention(), [&weights.qkv, &weights.attention_output])]) {
        for (module, linear) in modules.iter().zip(linears) {
            shard.add_int8(module, Floats::batches(linear)?)?;
            shard.add_bias(module, linear.bias()?);
        }
    }
    Ok(())
}

pub(crate) struct Calibrator<'a, D: Readable> {
    pub walk: Walk<'a, D>,
    pub techniques: Techniques,
    /// Of attention and of the feed-forward layers: bits that earlier layers had too few of to widen a block.
    spare_bits: [f64; 2],
    /// Bits a weight that both get besides.
    extra: f64,
}

struct Subject<'a> {
    module: &'a str,
    weights: Floats,
    hessian: &'a Hessian,
    plan: Plan,
}

impl<'a, D: Readable> Calibrator<'a, D> {
    pub fn new(walk: Walk<'a, D>, techniques: Techniques, extra: f64) -> Self {
        Self { walk, techniques, spare_bits: [0.0; 2], extra }
    }

    pub fn add_layer(&mut self, shard: &mut Shard, modules: &Modules, weights: &LayerWeights) -> io::Result<()> {
        let linears = [&weights.qkv, &weights.attention_output];
        let ([mut before, mut after], names) = (linears.map(|linear| Moments::new(linear.inputs)), modules.attention());
        let spec = self.walk.attend(|normalised, attended| {
            before.add(normalised, 1.0);
            after.add(attended, 1.0);
        })?;
        let (before, after) = (before.finish(), after.finish());
        let head_group = spec.query_size() / spec.kv_heads;
        let orders =
            [self.order(&before, linears[0].inputs, None), self.order(&after, linears[1].inputs, Some(head_group))];
        for ((module, linear), order) in names.iter().zip(linears).zip(&orders) {
            shard.add_bias(module, linear.bias()?);
            shard.add_order(module, order);
        }
        let [qkv, output] = orders;
        let pair = [
            Subject::new(&names[0], Floats::read(linears[0])?, &before, qkv, OPENING_SENSITIVITY),
            Subject::new(&names[1], Floats::read(linears[1])?, &after, output, 1.0),
        ];
        self.add_pair(shard, pair, 0, SPARE_IN_ATTENTION)?;

        // A step encodes its rows once for all experts, so they share one order, and the moments of all rows serve each.
        let inputs = weights.feed_forwards[0].gate_up.inputs;
        let mut shared = Moments::new(inputs);
        let routes = self.walk.route(|normalised| shared.add(normalised, 1.0));
        let shared = shared.finish();
        let order = self.order(&shared, inputs, None);
        shard.add_order(&modules.feed_forward(0)[0], &order);
        for (expert, (gated, rows)) in weights.feed_forwards.iter().zip(routes).enumerate() {
            let mut inner = Moments::new(gated.down.inputs);
            self.walk.gate(expert, &rows, |gated, weight| inner.add(gated, weight))?;
            self.add_gated(shard, &modules.feed_forward(expert), gated, (&shared, &order), &inner.finish())?;
        }
        self.walk.finish_layer();
        Ok(())
    }

    /// The second layer's order costs nothing when the model runs, since the first writes its outputs in it.
    fn add_gated(
        &mut self,
        shard: &mut Shard,
        names: &[String; 2],
        GatedWeights { gate_up, down }: &GatedWeights,
        (shared, order): (&Hessian, &[usize]),
        inner: &Hessian,
    ) -> io::Result<()> {
        let inner_order = self.order(inner, down.inputs, Some(1));
        let rows = || [0, down.inputs].into_iter().flat_map(|half| inner_order.iter().map(move |row| half + row));
        let Floats { inputs, values } = Floats::read(gate_up)?;
        let values = Vec::from_iter(rows().map(|row| &values[row * inputs..][..inputs])).concat();
        shard.add_bias(&names[0], gate_up.bias()?.map(|bias| rows().map(|row| bias[row]).collect()));
        shard.add_bias(&names[1], down.bias()?);
        let pair = [
            Subject::new(&names[0], Floats { inputs, values }, shared, order.into(), OPENING_SENSITIVITY),
            Subject::new(&names[1], Floats::read(down)?, inner, inner_order, 1.0),
        ];
        self.add_pair(shard, pair, 1, SPARE_IN_FEED_FORWARD)
    }

    /// A layer whose inputs ranks can share out has a `unit` that must stay together.
    fn order(&self, hessian: &Hessian, inputs: usize, unit: Option<usize>) -> Vec<usize> {
        let slice_len = unit.map_or(inputs, |unit| plan::slice_len(inputs, unit));
        plan::order(hessian, inputs, if self.techniques.reordering { slice_len } else { 1 })
    }

    fn add_pair(&mut self, shard: &mut Shard, mut pair: [Subject; 2], half: usize, spare: f64) -> io::Result<()> {
        if self.techniques.outliers {
            self.spare_bits[half] +=
                (spare + self.extra) * pair.iter().map(|subject| subject.plan.weights()).sum::<usize>() as f64;
            plan::widen(&mut pair.each_mut().map(|subject| &mut subject.plan), &mut self.spare_bits[half]);
        }
        for Subject { module, weights, hessian, plan } in pair {
            let rows = gptq::quantize(&weights, hessian, &plan, self.techniques).ok_or_else(|| not_finite(module))?;
            shard.add_groups(module, &rows, &plan.bits, self.techniques.levels());
        }
        Ok(())
    }
}

impl<'a> Subject<'a> {
    fn new(module: &'a str, weights: Floats, hessian: &'a Hessian, order: Vec<usize>, sensitivity: f64) -> Self {
        Self { module, plan: Plan::new(&weights, hessian, order, sensitivity), weights, hessian }
    }
}

/// What stays in floats.
pub(crate) fn add_small_tensors(shard: &mut Shard, prefix: &str, weights: &LayerWeights) -> io::Result<()> {
    let heads = NAMES.head_norms.into_iter().zip(weights.head_norms.iter().flatten());
    let outputs = NAMES.output_norms.into_iter().zip(weights.output_norms.iter().flatten());
    let inputs =
        [(NAMES.attention_norm, &weights.attention_norm), (NAMES.feed_forward_norm, &weights.feed_forward_norm)];
    for (module, gains) in heads.chain(outputs).chain(inputs) {
        shard.copy_vector(format!("{prefix}{module}.weight"), gains)?;
    }
    weights.sinks.iter().try_for_each(|sinks| shard.copy_vector(format!("{prefix}{}", NAMES.sinks), sinks))?;
    if let Some(router @ &LinearWeights { inputs, outputs, .. }) = weights.router.as_ref() {
        let module = format!("{prefix}{}", NAMES.routers[0]);
        shard.add_floats(format!("{module}.weight"), &[outputs, inputs], &Floats::read(router)?.values);
        shard.add_bias(&module, router.bias()?);
    }
    Ok(())
}
