//! How the crops of pictures enter a language model, beyond taking the place of their placeholders' embeddings.

use serde_json::{Value, json};

use crate::ModelSpec;
use crate::config::{Fields, as_index};
use crate::features::gemma4::DIRECTIONS;
use crate::features::{Applied, in_each_attention};

pub(crate) const DEEPSTACK: &str = "deepstack_visual_indexes";
pub(crate) const DEFAULT_DEEPSTACK: [usize; 3] = [8, 16, 24];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CropSpec {
    /// In Qwen3-VL's DeepStack, the image encoder gives a token further rows. Each is added to the residual stream
    /// after one of this many first layers. At least one more layer follows.
    pub deepstack_layers: usize,
    /// At a crop's positions, per-layer embeddings are those of this token.
    pub layer_input_token: usize,
}

/// In Gemma 3, the tokens of a crop see each other in all layers.
pub(crate) fn whole_crops_everywhere(_: &Fields, spec: &mut ModelSpec) -> Applied {
    in_each_attention(spec, |attention| attention.sees_whole_crops = true)
}

/// In the larger Gemma 4 models, they do so in the layers with a window. Per-layer embeddings take a crop for padding.
pub(crate) fn gemma4_crops(config: &Fields, spec: &mut ModelSpec) -> Applied {
    config.object("text_config")?.map_or(Ok(()), |text| gemma4_text_crops(&text, spec))
}

/// Transformers has two masks for this type. This is the one that it documents, and uses with a static cache.
pub(crate) fn gemma4_unified_crops(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let defaults = json!({DIRECTIONS: "vision"});
    config.object("text_config")?.map_or(Ok(()), |text| gemma4_text_crops(&text.with_defaults(&defaults), spec))
}

fn gemma4_text_crops(text: &Fields, spec: &mut ModelSpec) -> Applied {
    let padding = text.get("pad_token_id").and_then(as_index).filter(|&token| token < spec.vocab_size);
    spec.crops.layer_input_token = padding.unwrap_or(0);
    let is_bidirectional = text.get(DIRECTIONS).and_then(Value::as_str) == Some("vision");
    in_each_attention(spec, |attention| attention.sees_whole_crops = is_bidirectional && attention.window.is_some())
}

pub(crate) fn deepstack(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let Some(vision) = config.object("vision_config")? else { return Ok(()) };
    let layers = vision.list(DEEPSTACK, "layer numbers", as_index)?;
    spec.crops.deepstack_layers = layers.map_or(DEFAULT_DEEPSTACK.len(), |layers| layers.len());
    if spec.crops.deepstack_layers >= spec.layer_count() {
        return Err(vision.unsupported(DEEPSTACK, "fewer entries there than its language model has layers"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(rope: Value) -> Value {
        json!({
            "vocab_size": 96, "hidden_size": 1024, "intermediate_size": 64, "num_hidden_layers": 3,
            "num_attention_heads": 8, "num_key_value_heads": 2, "tie_word_embeddings": true, "rope_scaling": rope,
        })
    }

    #[test]
    fn both_layouts_of_the_config_of_qwen2_5_vl_mean_the_same() {
        let mut flat = text(json!({"type": "mrope", "mrope_section": [20, 30, 14]}));
        flat["model_type"] = json!("qwen2_5_vl");
        let mut inner = text(json!({"rope_type": "default", "mrope_section": [20, 30, 14]}));
        inner["model_type"] = json!("qwen2_5_vl_text");
        let nested = json!({"model_type": "qwen2_5_vl", "tie_word_embeddings": false, "text_config": inner});
        assert_eq!(ModelSpec::from_config(&flat).unwrap(), ModelSpec::from_config(&nested).unwrap());
    }

    #[test]
    fn sections_and_deepstack_layers_that_do_not_fit_are_refused_by_name() {
        for (model_type, sections, field) in [
            ("qwen2_5_vl", json!([16, 24, 25]), "`text_config.rope_scaling.mrope_section`"),
            ("qwen3_vl", json!([32, 32]), "`text_config.rope_scaling.mrope_section`"),
            ("qwen3_vl", json!([24, 20, 20]), "`vision_config.deepstack_visual_indexes`"),
        ] {
            let text = text(json!({"mrope_section": sections}));
            let config = json!({"model_type": model_type, "text_config": text, "vision_config": {}});
            let message = ModelSpec::from_config(&config).unwrap_err().to_string();
            assert!(message.starts_with(field), "{message}");
        }
    }
}
