//! Mamba-2, and the features of the families that mix it with attention: Nemotron-H and Granite 4.

use serde_json::{Value, json};

use crate::config::{ConfigError, Fields};
use crate::features::mixtures::{deepseek_routing, routing};
use crate::features::qwen_hybrids::{LINEAR, MAX_FACTOR, factor, require, require_attention};
use crate::features::{Applied, FULL, in_each_attention, is_set, layer_types, replace_feed_forwards, rope};
use crate::{Activation, Body, FeedForwardSpec, MAX_LAYERS, MixtureSpec, ModelSpec, Rope, SharedExpert, Sublayer};

/// Transformers 4 and the published configs have this name for a layer of the type `linear_attention`.
const MAMBA: &str = "mamba";

/// Mamba-2, a linear attention. Each head has a state of `state_size` by `head_size`, which decays and is added to with
/// every token. Its inputs `C`, `B` and `x` first pass a causal filter over `width` positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MambaSpec {
    pub heads: usize,
    /// The heads of a group share their `B` and `C`, and their outputs are normalised together.
    pub groups: usize,
    pub head_size: usize,
    pub state_size: usize,
    pub width: usize,
    pub filter_bias: bool,
    /// Whether both linear layers have biases.
    pub bias: bool,
}

impl MambaSpec {
    /// Returns the widths of a token's `C`, `B`, `x`, output gates `z`, and time steps.
    pub fn input_sizes(&self) -> [usize; 5] {
        let keys = self.groups * self.state_size;
        [keys, keys, self.output_size(), self.output_size(), self.heads]
    }

    pub fn output_size(&self) -> usize {
        self.heads * self.head_size
    }
}

/// What a family's config calls the fields of a [`MambaSpec`].
struct MambaFields {
    heads: &'static str,
    groups: &'static str,
    state_size: &'static str,
    width: &'static str,
    filter_bias: &'static str,
    bias: &'static str,
    activation: &'static str,
}

fn mamba(config: &Fields, fields: MambaFields, head_size: usize) -> Result<MambaSpec, ConfigError> {
    require(config, fields.activation, &[json!("silu"), json!("swish")], "the activation silu")?;
    // Transformers limits the time steps of a prompt but not those of a decoded token, so a limit has no one meaning.
    let is_open = |limit: &Value| limit[0] == 0.0 && limit[1] == json!({"__float__": "Infinity"});
    for name in ["time_step_limit", "mamba_dt_limit"] {
        if config.get(name).is_some_and(|limit| !is_open(limit)) {
            return Err(config.unsupported(name, "time steps from 0 to Infinity"));
        }
    }
    let heads = config.required_size(fields.heads)?;
    let groups = config.required_size(fields.groups)?;
    if !heads.is_multiple_of(groups) {
        return Err(config.invalid(fields.groups, format!("a divisor of the {heads} Mamba heads")));
    }
    Ok(MambaSpec {
        heads,
        groups,
        head_size,
        state_size: factor(config, fields.state_size, 1)?,
        width: factor(config, fields.width, 2)?,
        filter_bias: is_set(config, fields.filter_bias)?,
        bias: is_set(config, fields.bias)?,
    })
}

fn nemotron_mamba(config: &Fields) -> Result<Body, ConfigError> {
    // Transformers lets the names of the first published configs take precedence.
    let either = |old, name| if config.get(old).is_some() { old } else { name };
    let fields = MambaFields {
        heads: "mamba_num_heads",
        groups: either("mamba_n_groups", "n_groups"),
        state_size: "ssm_state_size",
        width: either("mamba_d_conv", "conv_kernel"),
        filter_bias: either("mamba_conv_bias", "use_conv_bias"),
        bias: "use_bias",
        activation: "mamba_hidden_act",
    };
    mamba(config, fields, factor(config, "mamba_head_dim", 1)?).map(Body::Mamba)
}

fn nemotron_network(config: &Fields, size: &str) -> Result<FeedForwardSpec, ConfigError> {
    require(config, "mlp_hidden_act", &[json!("relu2")], "the activation relu2")?;
    let activation = Activation::SquaredRelu;
    Ok(FeedForwardSpec { size: config.required_size(size)?, bias: is_set(config, "mlp_bias")?, activation })
}

fn nemotron_experts(config: &Fields, spec: &ModelSpec) -> Result<Body, ConfigError> {
    // Transformers and the published code disagree on what other values mean here.
    require(config, "mlp_bias", &[json!(false)], "experts without biases")?;
    require(config, "n_shared_experts", &[json!(1)], "one shared expert")?;
    let network = nemotron_network(config, "moe_shared_expert_intermediate_size")?;
    Ok(Body::Experts(MixtureSpec {
        shared: Some(SharedExpert { network, is_gated: false }),
        latent_size: config.size("moe_latent_size")?,
        ..MixtureSpec::new(nemotron_network(config, "moe_intermediate_size")?, deepseek_routing(config, spec)?)
    }))
}

/// Returns the field that gives each of Nemotron's layers its type, and those types.
fn nemotron_types<'a>(config: &Fields<'a>) -> Result<(&'static str, Vec<&'a str>), ConfigError> {
    const PATTERN: &str = "hybrid_override_pattern";
    let list = config.either("layers_block_type", "layer_types");
    let (field, types) = match config.list(list, "names", Value::as_str)? {
        Some(types) => (list, types),
        None => {
            let pattern = config.text(PATTERN)?.ok_or_else(|| config.missing(PATTERN))?;
            (PATTERN, pattern.split_inclusive(|_| true).collect())
        }
    };
    if types.len() > MAX_LAYERS {
        return Err(config.invalid(field, format!("at most {MAX_LAYERS} layers")));
    }
    Ok((field, types))
}

/// Each of Nemotron's layers has a single body. As in Transformers, their list counts, and not `num_hidden_layers`.
pub(crate) fn nemotron_layers(config: &Fields, spec: &mut ModelSpec) -> Applied {
    // Transformers does not read these two, and the published code does.
    require(config, "attention_bias", &[json!(false)], "attention without biases")?;
    require(config, "sliding_window", &[], "attention without a window")?;
    spec.norm_epsilon = config.required_positive("layer_norm_epsilon")?;
    in_each_attention(spec, |attention| attention.rope = Rope::unrotated())?;
    let attention = spec.sublayers[0].clone();
    let (field, types) = nemotron_types(config)?;
    spec.sublayers = (0..types.len()).map(|layer| Sublayer { layer, ..attention.clone() }).collect();
    for (layer, name) in types.into_iter().enumerate() {
        spec.sublayers[layer].body = match name {
            "*" | "attention" | FULL => continue,
            "M" | MAMBA | LINEAR => nemotron_mamba(config)?,
            "-" | "mlp" => Body::FeedForward(nemotron_network(config, "intermediate_size")?),
            "E" | "moe" => nemotron_experts(config, spec)?,
            _ => {
                let supported = format!("layers of Mamba, attention, an MLP or experts, not {name:.40?}");
                return Err(config.unsupported(field, supported));
            }
        };
    }
    require_attention(config, spec, field)
}

pub(crate) fn granite_positions(config: &Fields, spec: &mut ModelSpec) -> Applied {
    const FIELD: &str = "position_embedding_type";
    match config.text(FIELD)? {
        Some("rope") => rope(config, spec),
        None | Some("nope") => in_each_attention(spec, |attention| attention.rope = Rope::unrotated()),
        Some(_) => Err(config.unsupported(FIELD, "rope or nope")),
    }
}

fn granite_mamba(config: &Fields, spec: &ModelSpec) -> Result<Body, ConfigError> {
    const HEAD_SIZE: &str = "mamba_d_head";
    let fields = MambaFields {
        heads: "mamba_n_heads",
        groups: "mamba_n_groups",
        state_size: "mamba_d_state",
        width: "mamba_d_conv",
        filter_bias: "mamba_conv_bias",
        bias: "mamba_proj_bias",
        activation: "hidden_act",
    };
    let channels = config.required_size("mamba_expand")? * spec.hidden_size;
    let heads = config.required_size(fields.heads)?;
    let head_size = match config.get(HEAD_SIZE) {
        Some(size) if size != "auto" => factor(config, HEAD_SIZE, 1)?,
        _ => (channels / heads).min(MAX_FACTOR),
    };
    if heads * head_size != channels {
        let expected = format!("the number of heads of `{HEAD_SIZE}`, at most {MAX_FACTOR}, in {channels} channels");
        return Err(config.invalid(fields.heads, expected));
    }
    mamba(config, fields, head_size).map(Body::Mamba)
}

/// Puts Mamba in the place of attention where `layer_types` says so.
pub(crate) fn granite_mambas(config: &Fields, spec: &mut ModelSpec) -> Applied {
    require(config, "normalization_function", &[json!("rmsnorm")], "RMS norms")?;
    let types = layer_types(config, spec)?.ok_or_else(|| config.missing("layer_types"))?;
    for index in 0..spec.sublayers.len() {
        let Sublayer { layer, body, .. } = &spec.sublayers[index];
        if matches!(body, Body::Attention(_)) && [MAMBA, LINEAR].contains(&types[*layer]) {
            spec.sublayers[index].body = granite_mamba(config, spec)?;
        }
    }
    require_attention(config, spec, "layer_types")
}

/// Every layer has a "shared MLP", which is its feed-forward network if it has no experts.
pub(crate) fn granite_networks(config: &Fields, spec: &mut ModelSpec) -> Applied {
    const EXPERTS: &str = "num_local_experts";
    let size = config.required_size("shared_intermediate_size")?;
    if config.index(EXPERTS)? == Some(0) {
        return replace_feed_forwards(spec, |_, dense| Body::FeedForward(FeedForwardSpec { size, ..dense }));
    }
    let routing = routing(config, spec, EXPERTS, "num_experts_per_tok")?;
    replace_feed_forwards(spec, |_, expert| {
        let shared = SharedExpert { network: FeedForwardSpec { size, ..expert }, is_gated: false };
        Body::Experts(MixtureSpec { shared: Some(shared), ..MixtureSpec::new(expert, routing) })
    })
}
