//! A random checkpoint with shapes that no family has yet, but that a program may have.

use flowrig_checkpoint::Folder;
use flowrig_program::{Name, Program};
use flowrig_spec::{Body, ModelSpec, Role};
use rand::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use tempfile::TempDir;

use crate::fixtures::Model;

/// For each layer, this has the numbers of heads and KV heads, the sizes of a key and of a value, and the window.
const ATTENTIONS: [(usize, usize, usize, usize, Option<usize>); 4] =
    [(4, 2, 24, 40, None), (3, 1, 80, 16, Some(37)), (2, 2, 16, 10, None), (6, 3, 20, 72, Some(37))];

/// Returns a model whose head sizes differ between layers, and whose values differ in size from its keys. Its linear
/// layers are wider than a tile, and no multiple of one. The folder holds its tensors.
pub fn uneven_model() -> (TempDir, Model) {
    let config = json!({
        "model_type": "llama", "hidden_size": 136, "intermediate_size": 70, "num_hidden_layers": ATTENTIONS.len(),
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 150,
        "max_position_embeddings": 256,
    });
    let mut spec = ModelSpec::from_config(&config).unwrap();
    for sublayer in &mut spec.sublayers {
        if let Body::Attention(own) = &mut sublayer.body {
            (own.heads, own.kv_heads, own.head_size, own.value_head_size, own.window) = ATTENTIONS[sublayer.layer];
            own.score_scale = (own.head_size as f32).sqrt().recip();
        }
    }
    random_llama("the uneven model", spec, |_, _| {})
}

/// Returns a Llama model with random weights, and the folder that holds them. `edit` gets each tensor with its name.
pub fn random_llama(name: &str, spec: ModelSpec, edit: impl Fn(&str, &mut [f32])) -> (TempDir, Model) {
    let folder = tempfile::tempdir().unwrap();
    let mut tensors = random_tensors(&spec);
    tensors.iter_mut().for_each(|(name, _, values)| edit(name, values));
    let views = tensors.iter().map(|(name, shape, values)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    std::fs::write(folder.path().join("model.safetensors"), safetensors::serialize(views, None).unwrap()).unwrap();
    let tensors = Folder::local(folder.path().into()).tensors().unwrap();
    (folder, Model { name: name.into(), spec, tensors })
}

/// Returns the name, the shape and the values of every tensor that the program of a Llama model asks for.
fn random_tensors(spec: &ModelSpec) -> Vec<(String, Vec<usize>, Vec<f32>)> {
    let program = Program::lower(spec, &spec.whole());
    let names_of = |Name { layer, role, .. }| {
        if role == Role::Output {
            return vec!["lm_head".to_owned()];
        }
        let prefix = layer.map_or("model.".into(), |layer| format!("model.layers.{layer}."));
        spec.names.of(role).iter().map(|name| format!("{prefix}{name}")).collect()
    };
    let mut random = StdRng::seed_from_u64(3);
    let mut tensors = Vec::new();
    for norm in &program.norms {
        let gains = (0..norm.len).map(|_| random.random_range(0.7..1.3)).collect();
        tensors.push((names_of(norm.name).remove(0), vec![norm.len], gains));
    }
    for linear in &program.linears {
        for (module, &rows) in names_of(linear.name).into_iter().zip(&linear.modules) {
            let weights = (0..rows * linear.whole_inputs).map(|_| random.random_range(-0.2..0.2)).collect();
            tensors.push((format!("{module}.weight"), vec![rows, linear.whole_inputs], weights));
        }
    }
    tensors
}
