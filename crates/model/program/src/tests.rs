//! Checks of the lowering that need no weights.

use flowrig_spec::{Layout, ModelSpec};
use serde_json::{Value, json};

use crate::{Exchange, Operation, Program};

fn smol_lm2() -> Value {
    json!({
        "model_type": "llama", "hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32,
        "num_attention_heads": 15, "num_key_value_heads": 5, "vocab_size": 49152, "tie_word_embeddings": true,
    })
}

fn granite() -> Value {
    json!({
        "model_type": "granitemoe", "hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8,
        "intermediate_size": 512, "num_hidden_layers": 24, "vocab_size": 49155, "num_local_experts": 32,
        "tie_word_embeddings": true,
    })
}

fn programs(config: &Value, layout: Layout) -> Vec<Program> {
    let spec = ModelSpec::from_config(config).unwrap();
    (0..layout.ranks()).map(|rank| Program::lower(&spec, &spec.shard(layout, rank, None).unwrap())).collect()
}

#[test]
fn parameters_are_counted_as_published() {
    for (config, published) in [(smol_lm2(), 361_821_120), (granite(), 1_334_628_352)] {
        let program = programs(&config, Layout::SINGLE).remove(0);
        assert_eq!(program.weight_count() + program.norms.iter().map(|norm| norm.len).sum::<usize>(), published);
    }
}

#[test]
fn ranks_hold_each_weight_and_each_cached_value_once() {
    let whole = programs(&smol_lm2(), Layout::SINGLE).remove(0);
    let shards = programs(&smol_lm2(), Layout { tensor: 2, pipeline: 3, spreads_experts: false });
    assert_eq!(shards.iter().map(Program::weight_count).sum::<usize>(), whole.weight_count());
    assert_eq!(shards.iter().map(Program::kv_values_per_token).sum::<usize>(), whole.kv_values_per_token());
}

#[test]
fn the_ranks_of_a_stage_reach_the_same_exchanges() {
    let exchanges = |program: &Program| {
        let kind = |operation: &Operation| match operation {
            Operation::Exchange(exchange) => Some(std::mem::discriminant::<Exchange>(exchange)),
            _ => None,
        };
        Vec::from_iter(program.forward.iter().chain(&program.head).filter_map(kind))
    };
    for spreads_experts in [false, true] {
        for stage in programs(&granite(), Layout { tensor: 3, pipeline: 2, spreads_experts }).chunks(3) {
            assert!(stage.iter().all(|rank| exchanges(rank).len() > 24 && exchanges(rank) == exchanges(&stage[0])));
        }
    }
    assert!(exchanges(&programs(&granite(), Layout::SINGLE)[0]).is_empty());
}

#[test]
fn only_queried_rows_run_what_follows_the_last_attention() {
    let program = programs(&smol_lm2(), Layout::SINGLE).remove(0);
    assert!(matches!(program.forward.last(), Some(Operation::Attend(_))));
    assert_eq!(program.head.iter().filter(|operation| matches!(operation, Operation::Project(_))).count(), 4);
}

#[test]
fn a_token_meets_its_chosen_experts_and_a_tied_table_once() {
    let program = programs(&granite(), Layout::SINGLE).remove(0);
    let cost = program.cost();
    let held: f64 = cost.linears.iter().map(|linear| linear.weights * linear.held as f64).sum();
    let met: f64 = cost.linears.iter().map(|linear| linear.weights * linear.met as f64).sum();
    assert_eq!(held, program.weight_count() as f64);
    // A token goes to 2 of the 32 experts in each of 24 layers.
    assert_eq!(held - met, 24.0 * 30.0 * 3.0 * 1024.0 * 512.0);
    assert_eq!((cost.attention.len(), cost.residual_adds, cost.state_bytes), (24, 48, 0));
    assert_eq!(cost.attention[0].pair_operations, 4.0 * 1024.0);
}
