#!/usr/bin/env python3
"""Writes fixtures/drafters/: a tiny random head for some of the other fixtures, and its draft logits in float32.

Needs torch and Transformers 5. Names as arguments limit it to those cases. Transformers runs the targets and the layers
inside MTP heads. It knows no drafters, so the rest follows vLLM's models here.
"""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu
from transformers import AutoConfig, AutoModel

from make_family_fixtures import model_class, randomise

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
FAMILIES = "families/transformers-5"
# This is more than the windows and the indexers' budgets of the targets.
PROMPT_TOKENS = 90
ROUNDS = 4
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}

Tensors = dict[str, Tensor]
# From each row's hidden row and next token, a head computes the rows that it passes on, and its logits.
Head = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

MTP_TARGETS = ["qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "nemotron_h"]
MTP_TARGETS += ["deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"]
DEPTHS = "eagle_aux_hidden_state_layer_ids"
LAYER = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 16,
    "rms_norm_eps": 0.03,
    "rope_theta": 500.0,
}
# Each case has its target, its config, and the tables that it has itself.
EAGLE3_CASES: dict[str, tuple[str, dict[str, Any], list[str]]] = {
    "eagle3-specforge": (
        "chat-bf16",
        {
            **LAYER,
            "architectures": ["LlamaForCausalLMEagle3"],
            "hidden_size": 96,
            "vocab_size": 448,
            "draft_vocab_size": 64,
            "fc_norm": True,
            DEPTHS: [0, 2, 3],
        },
        ["lm_head"],
    ),
    "eagle3-speculators": (
        f"{FAMILIES}/gpt_oss",
        {
            "speculators_model_type": "eagle3",
            "target_hidden_size": 32,
            "draft_vocab_size": 40,
            "norm_before_fc": True,
            "fc_norm": True,
            "norm_output": True,
            DEPTHS: [0, 1],
            "transformer_layer_config": {
                **LAYER,
                "model_type": "qwen3",
                "hidden_size": 24,
                "vocab_size": 96,
                "num_hidden_layers": 2,
                "layer_types": ["sliding_attention", "full_attention"],
                "sliding_window": 19,
            },
        },
        ["lm_head", "embed_tokens"],
    ),
    "eagle3-shared": (
        f"{FAMILIES}/granite",
        {**LAYER, "hidden_size": 32, "vocab_size": 96, "eagle_config": {DEPTHS: [1, 2], "norm_before_fc": True}},
        [],
    ),
}


def random_matrix(rows: int, inputs: int) -> Tensor:
    return (1.5 * torch.randn(rows, inputs) / inputs**0.5).bfloat16().float()


def random_gains(size: int, offset: float = 0.0) -> Tensor:
    return (1 - offset + 0.2 * torch.randn(size)).bfloat16().float()


def rms_norm(rows: Tensor, gains: Tensor, epsilon: float) -> Tensor:
    return rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + epsilon) * gains


def final_norm(decoder: Any) -> Any:
    return next(
        getattr(decoder, name) for name in ("norm", "norm_f", "hyper_connection_mixer") if hasattr(decoder, name)
    )


def run_decoder(decoder: Any, tokens: Tensor, start: Tensor | None = None) -> tuple[list[Tensor], Tensor]:
    """Returns the residual stream at each depth, and the final norm's result. `start` replaces the embeddings."""
    streams: list[Tensor] = []

    def record(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        rows = arguments[0] if streams or start is None else start[None]
        streams.append(rows[0])
        return (rows, *arguments[1:])

    hooks = [module.register_forward_pre_hook(record) for module in [*decoder.layers, final_norm(decoder)]]
    output = decoder(input_ids=tokens[None], use_cache=False).last_hidden_state[0]
    for hook in hooks:
        hook.remove()
    return streams, output


def one_layer_model(config: Any) -> Any:
    """Returns a decoder of the target's family with just the layer of an MTP head."""
    fields = config.to_dict()
    if config.model_type == "nemotron_h":
        fields["layers_block_type"] = ["full_attention", "moe"]
    else:
        for name in ("layer_types", "mlp_layer_types", "indexer_types"):
            if listed := fields.get(name):
                fields[name] = [[kind for kind in listed if kind not in ("linear_attention", "shared")][-1]]
        fields.update(num_hidden_layers=1, first_k_dense_replace=0, ple_layer_ids=[])
    model = AutoModel.from_config(type(config).from_dict(fields), **EAGER)
    randomise(model)
    model.load_state_dict({name: tensor.bfloat16() for name, tensor in model.state_dict().items()})
    return model.float().eval()


def separate_experts(name: str, tensor: Tensor) -> Tensors:
    """Published heads keep a module for each expert, even where their targets stack them."""
    if ".experts." not in name:
        return {name: tensor}
    experts, _, stack = name.rpartition(".")
    modules = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    parts = [zip(modules, weights.chunk(len(modules)), strict=True) for weights in tensor]
    return {f"{experts}.{index}.{module}.weight": part for index, own in enumerate(parts) for module, part in own}


def mtp_head(target: Any) -> tuple[Tensors, Head]:
    config = target.config.get_text_config()
    size, streams = config.hidden_size, getattr(config, "hc_count", 1)
    epsilon = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
    offset = float(config.model_type.startswith("qwen"))
    if offset:
        root, layers, norm = "mtp.", "mtp.layers.0.", "mtp.norm.weight"
        names = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc_hidden" if streams > 1 else "fc", "fc_embedding"]
    else:
        root = layers = (
            "mtp.layers.0." if config.model_type == "nemotron_h" else f"model.layers.{config.num_hidden_layers}."
        )
        norm = "mtp.layers.1.final_layernorm.weight" if root.startswith("mtp") else f"{root}shared_head.norm.weight"
        names = ["enorm", "hnorm", "eh_proj"]
    own = [random_gains(size, offset), random_gains(streams * size, offset)]
    own += [random_matrix(size, size) for _ in range(2)] if streams > 1 else [random_matrix(size, 2 * size)]
    tensors = {f"{root}{name}.weight": tensor for name, tensor in zip(names, own, strict=False)}
    decoder = one_layer_model(config)
    for name, tensor in decoder.state_dict().items():
        if name in ("norm.weight", "norm_f.weight"):
            tensors[norm] = tensor
        elif not name.startswith("embed"):
            stored = layers + name.removeprefix("layers.0.") if name.startswith("layers.0.") else f"mtp.{name}"
            tensors.update(separate_experts(stored, tensor))

    def head(hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        # At position zero, vLLM blanks DeepSeek's and GLM's embedding. Their authors do not, and nor does this.
        embedded = rms_norm(target.get_input_embeddings()(tokens), own[0] + offset, epsilon)
        hidden = rms_norm(hidden, own[1] + offset, epsilon)
        if streams > 1:
            start = (linear(hidden.unflatten(-1, (streams, size)), own[2]) + linear(embedded, own[3])[:, None]).flatten(
                1
            )
        else:
            start = linear(torch.cat([embedded, hidden], -1), own[2])
        residuals, output = run_decoder(decoder, tokens, start)
        return residuals[-1] if streams > 1 else output, target.lm_head(output)

    return tensors, head


def eagle3_tensors(config: dict[str, Any], tables: list[str]) -> Tensors:
    size, head_size, inner = config["hidden_size"], config["head_dim"], config["intermediate_size"]
    queries, keys = config["num_attention_heads"] * head_size, config["num_key_value_heads"] * head_size
    taps, width = len(config[DEPTHS]), config.get("target_hidden_size", size)
    rows = {"lm_head": config.get("draft_vocab_size", 0), "embed_tokens": config["vocab_size"]}
    matrices = {"fc": (size, taps * width), **{table: (rows[table], size) for table in tables}}
    norms = {"norm": size, "layers.0.hidden_norm": size}
    norms |= {"input_norm": taps * width} if config.get("norm_before_fc") else {}
    norms |= {f"fc_norm.{tap}": width for tap in range(taps) if config.get("fc_norm")}
    for layer in range(config["num_hidden_layers"]):
        inputs = size if layer else 2 * size
        shapes = {"q": (queries, inputs), "k": (keys, inputs), "v": (keys, inputs), "o": (size, queries)}
        matrices |= {f"layers.{layer}.self_attn.{name}_proj": shape for name, shape in shapes.items()}
        shapes = {"gate": (inner, size), "up": (inner, size), "down": (size, inner)}
        matrices |= {f"layers.{layer}.mlp.{name}_proj": shape for name, shape in shapes.items()}
        norms |= {f"layers.{layer}.{name}_layernorm": size for name in ("input", "post_attention")}
        norms |= {
            f"layers.{layer}.self_attn.{name}_norm": head_size for name in "qk" if config["model_type"] == "qwen3"
        }
    tensors = {f"{name}.weight": random_matrix(*shape) for name, shape in matrices.items()}
    return tensors | {f"{name}.weight": random_gains(size) for name, size in norms.items()}


class Eagle3:
    """An EAGLE-3 head, whose `config` has all its fields in one object."""

    def __init__(self, target: Any, config: dict[str, Any], tensors: Tensors) -> None:
        self.config = config
        shared = {"embed_tokens.weight": target.get_input_embeddings().weight, "lm_head.weight": target.lm_head.weight}
        self.tensors = shared | tensors

    def project(self, module: str, rows: Tensor) -> Tensor:
        return linear(rows, self.tensors[f"{module}.weight"])

    def norm(self, module: str, rows: Tensor) -> Tensor:
        """A norm that the head lacks changes nothing."""
        gains = self.tensors.get(f"{module}.weight")
        return rows if gains is None else rms_norm(rows, gains, self.config["rms_norm_eps"])

    def combine(self, streams: list[Tensor]) -> Tensor:
        depths = self.config[DEPTHS]
        taps = self.norm("input_norm", torch.cat([streams[depth] for depth in depths], -1)).chunk(len(depths), -1)
        return self.project("fc", torch.cat([self.norm(f"fc_norm.{tap}", rows) for tap, rows in enumerate(taps)], -1))

    def attend(self, layer: int, rows: Tensor) -> Tensor:
        module, size = f"layers.{layer}.self_attn", self.config["head_dim"]
        positions = torch.arange(len(rows))
        turns = torch.exp(1j * torch.outer(positions, self.config["rope_theta"] ** (-torch.arange(0, size, 2) / size)))

        def heads(name: str) -> Tensor:
            own = self.project(f"{module}.{name}_proj", rows).unflatten(-1, (-1, size)).transpose(0, 1)
            turned = torch.complex(*self.norm(f"{module}.{name}_norm", own).chunk(2, -1)) * turns
            return own if name == "v" else torch.cat([turned.real, turned.imag], -1)

        is_windowed = self.config.get("layer_types", [""])[layer] == "sliding_attention"
        distances = positions[:, None] - positions
        mask = (distances >= 0) & (distances < (self.config["sliding_window"] if is_windowed else len(rows)))
        attended = scaled_dot_product_attention(heads("q"), heads("k"), heads("v"), mask, enable_gqa=True)
        return self.project(f"{module}.o_proj", attended.transpose(0, 1).flatten(1))

    def __call__(self, hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        normalised = self.norm("layers.0.hidden_norm", hidden)
        residual = normalised if "speculators_model_type" in self.config else hidden
        for layer in range(self.config["num_hidden_layers"]):
            prefix = f"layers.{layer}"
            rows = self.norm(
                f"{prefix}.input_layernorm", residual if layer else self.tensors["embed_tokens.weight"][tokens]
            )
            residual = residual + self.attend(layer, rows if layer else torch.cat([rows, normalised], -1))
            rows = self.norm(f"{prefix}.post_attention_layernorm", residual)
            inner = silu(self.project(f"{prefix}.mlp.gate_proj", rows)) * self.project(f"{prefix}.mlp.up_proj", rows)
            residual = residual + self.project(f"{prefix}.mlp.down_proj", inner)
        output = self.norm("norm", residual)
        return output if self.config.get("norm_output") else residual, self.project("lm_head", output)


def draft(head: Head, hidden: Tensor, tokens: Tensor, token_ids: Tensor) -> list[dict[str, Any]]:
    """Returns the logits and the greedy token of each round after `tokens`, whose last the target has just sampled."""
    rounds = []
    tokens = tokens[1:]
    for _ in range(ROUNDS):
        carried, logits = head(hidden, tokens)
        token = token_ids[logits[-1].argmax()]
        rounds.append({"token": int(token), "logits": [round(logit, 5) for logit in logits[-1].tolist()]})
        hidden = torch.cat([hidden, carried[-1:]])
        tokens = torch.cat([tokens, token[None]])
    return rounds


def write_case(name: str) -> None:
    torch.manual_seed(0)
    method, _, family = name.partition("-")
    source, config, tables = EAGLE3_CASES.get(name, (f"{FAMILIES}/{family}", {}, []))
    target_class = model_class(AutoConfig.from_pretrained(FIXTURES / source))
    target = target_class.from_pretrained(FIXTURES / source, dtype=torch.float32, **EAGER).float()
    token_ids = torch.arange(target.config.get_text_config().vocab_size)
    tokens = torch.randint(3, 96, (PROMPT_TOKENS,))
    streams, hidden = run_decoder(getattr(target.model, "language_model", target.model), tokens[:-1])
    head: Head
    if method == "mtp":
        config = json.loads((FIXTURES / source / "config.json").read_text())
        config.get("text_config", config)["mtp_num_hidden_layers" if "qwen" in name else "num_nextn_predict_layers"] = 1
        tensors, head = mtp_head(target)
        hidden = streams[-1] if family.startswith("qwen4") else hidden
    else:
        fields = config | config.get("transformer_layer_config", {}) | config.get("eagle_config", {})
        tensors = eagle3_tensors(fields, tables)
        head = eagle3 = Eagle3(target, fields, tensors)
        hidden = eagle3.combine(streams)
    if name != "eagle3-speculators":
        # The other heads are in the layout of EAGLE-3's authors, and in bf16.
        tensors = {re.sub(r"^layers\.0\.", "midlayer.", key): value.bfloat16() for key, value in tensors.items()}
    if count := config.get("draft_vocab_size"):
        token_ids = torch.randperm(min(len(token_ids), 400))[:count].sort().values
        tensors["d2t"] = token_ids - torch.arange(count)
        tensors["t2d"] = torch.isin(torch.arange(fields["vocab_size"]), token_ids)
    folder = FIXTURES / "drafters" / name
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: value.contiguous().clone() for key, value in tensors.items()}, folder / "model.safetensors")
    rounds = draft(head, hidden, tokens, token_ids)
    expected = {"target": source, "method": method, "tokens": tokens.tolist(), "rounds": rounds}
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for case in sys.argv[1:] or [*EAGLE3_CASES, *(f"mtp-{family}" for family in MTP_TARGETS)]:
        write_case(case)
