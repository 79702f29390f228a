#!/usr/bin/env python3
"""Writes fixtures/quantized/: models packed by AutoGPTQ, AutoAWQ, compressed-tensors and ModelOpt, and some in FP8.

Needs torch, Transformers 5, autoawq, compressed-tensors, nvidia-modelopt, and AutoGPTQ's folder `nn_modules/qlinear`
in PYTHONPATH: that package builds only with CUDA. Beside each model lies what float32 Transformers computes from its
rounded weights. Names as arguments limit it to those cases. ModelOpt 0.49 needs a torch with `torch.jit.script`.
"""

import json
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from awq.modules.linear.gemm import WQLinear_GEMM
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from qlinear_cuda import QuantLinear
from safetensors.torch import load_file, save_file

from make_family_fixtures import (
    EXPERTS,
    GRANITE_HYBRID,
    KIMI_OUTER,
    LATENT,
    MINISTRAL3,
    NEMOTRON,
    PIXTRAL,
    QWEN4_MOE,
    QWEN_EXPERTS,
    QWEN_HYBRID,
    QWEN_OUTER,
    SCORED_TOKENS,
    SIZES,
    make_config,
    model_class,
    randomise,
    score,
)

FOLDER = Path(__file__).resolve().parent.parent / "fixtures" / "quantized"
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 16}
FEW_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 64}
WIDE_LATENT = {
    **LATENT,
    "head_dim": 8,
    "q_lora_rank": 48,
    "kv_lora_rank": 48,
    "v_head_dim": 16,
    "first_k_dense_replace": 0,
    "n_routed_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "mistral3": {"outer": PIXTRAL, "model_type": "ministral3", **MINISTRAL3, "head_dim": 16},
    "deepseek_v3": WIDE_LATENT,
    "kimi_k25": {"outer": KIMI_OUTER, **WIDE_LATENT},
    # Its matrices have a second, ragged block of 128 each way.
    "minimax_m2": {**FEW_EXPERTS, "hidden_size": 136, "intermediate_size": 132, "num_local_experts": 3},
    "mixtral": {**EXPERTS, **FEW_EXPERTS, "num_local_experts": 3},
    # It has two layers where most have one, so its logits are scaled down to keep the errors of int8 alike.
    "granitemoehybrid": {
        **GRANITE_HYBRID,
        **FEW_EXPERTS,
        "num_hidden_layers": 2,
        "layer_types": ["attention", "attention"],
        "num_local_experts": 3,
        "logits_scaling": 1.2,
    },
    "nemotron_h": {
        **NEMOTRON,
        "hybrid_override_pattern": "M*E",
        "head_dim": 16,
        "mamba_num_heads": 8,
        "n_routed_experts": 3,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
    "qwen3_moe": {**QWEN_EXPERTS, **FEW_EXPERTS, "num_experts": 3, "moe_intermediate_size": 32, "head_dim": 16},
    "qwen3_vl_moe": {
        "outer": {"vision_config": {**QWEN_OUTER["vision_config"], "deepstack_visual_indexes": []}},
        **FEW_EXPERTS,
        "num_experts": 3,
        "moe_intermediate_size": 48,
    },
    "qwen4_exp": {**QWEN4_MOE, "hidden_size": 32, "num_hidden_layers": 2, "num_experts": 4},
    "qwen3_5_moe": {
        "outer": QWEN_OUTER,
        **QWEN_HYBRID,
        "num_hidden_layers": 2,
        "linear_key_head_dim": 16,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
}
# Published checkpoints keep routers and the other tiny matrices in floats.
UNQUANTIZED = (
    ".gate.weight",
    "router.layer.weight",
    "shared_expert_gate.weight",
    "in_proj_a.weight",
    "in_proj_b.weight",
)
NVFP4: dict[str, Any] = {
    "num_bits": 4,
    "type": "float",
    "strategy": "tensor_group",
    "group_size": 16,
    "scale_dtype": torch.float8_e4m3fn,
}
TABLE_SCALE = 3 / 512
Tensors = dict[str, Any]
# Takes a module's name and weights. Gives its tensors, and the weights that they stand for.
Packer = Callable[[str, Any], tuple[Tensors, Any]]


def rounded(weight: Any, bits: int, groups: Any, symmetric: bool) -> tuple[Any, Any, Any]:
    """A linear layer with the rounded weights, the scales and the zero points."""
    parts = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    scales = torch.stack([2 * part.abs().amax(1) / (2**bits - 1) for part in parts], 1).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) + (0 if symmetric else torch.randint(-1, 2, scales.shape))
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


def pack_gptq(config: dict[str, Any], module: str, weight: Any) -> tuple[Tensors, Any]:
    (rows, inputs), size = weight.shape, config["group_size"]
    groups = torch.arange(inputs, dtype=torch.int32) // (inputs if size == -1 else size)
    if config["desc_act"]:
        # Modules with the same input have the same order.
        parent, _, own = module.rpartition(".")
        seed = zlib.crc32(parent.encode()) + (own in ("o_proj", "down_proj", "w2"))
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
    linear, scales, zeros = rounded(weight, config["bits"], groups, config["sym"])
    packed = QuantLinear(config["bits"], size, inputs, rows, bias=False)
    packed.pack(linear, scales, zeros, groups)
    return {**packed.state_dict(), "scales": packed.scales.half()}, linear.weight.data


def pack_awq(_: str, weight: Any) -> tuple[Tensors, Any]:
    linear, scales, zeros = rounded(weight, 4, torch.arange(weight.shape[1]) // 32, symmetric=False)
    packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
    return packed.state_dict(), linear.weight.data


def in_fp8_blocks(weight: Any, scales: Any, block: tuple[int, int] = (24, 40)) -> tuple[Tensors, Any]:
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def pack_fp8(_: str, weight: Any) -> tuple[Tensors, Any]:
    return in_fp8_blocks(weight, (1 + torch.rand(-(-weight.shape[0] // 24), -(-weight.shape[1] // 40))) / 300)


def pack_published_fp8(_: str, weight: Any) -> tuple[Tensors, Any]:
    """Its blocks have the size that published checkpoints have, and that a GPU multiplies as they are."""
    scales = (1 + 3 * torch.rand(-(-weight.shape[0] // 128), -(-weight.shape[1] // 128))) / 300
    return in_fp8_blocks(weight, scales, (128, 128))


def pack_ue8m0(_: str, weight: Any) -> tuple[Tensors, Any]:
    """Its scales are powers of two, in the type that has only an exponent."""
    scales = 2.0 ** torch.randint(-9, -6, (-(-weight.shape[0] // 24), -(-weight.shape[1] // 40)))
    tensors, rounded_weight = in_fp8_blocks(weight, scales)
    return {**tensors, "weight_scale_inv": scales.to(torch.float8_e8m0fnu)}, rounded_weight


def pack_experts_and_ngrams(module: str, weight: Any) -> tuple[Tensors, Any]:
    """Qwen3.8-Flash-Next is published so. All shards of its n-gram table share one scale."""
    if ".shard_" in module:
        codes = (weight / TABLE_SCALE).to(torch.float8_e4m3fn)
        return {"weight": codes}, codes.float() * TABLE_SCALE
    return pack_fp8(module, weight) if ".experts." in module else ({"weight": weight.bfloat16()}, weight)


def pack_static_fp8(_: str, weight: Any) -> tuple[Tensors, Any]:
    """Mistral's checkpoints have one scale for each tensor, and one for its inputs."""
    scale = (weight.abs().max() / 448).bfloat16()
    codes = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scale, "activation_scale": scale * 2}, codes.float() * scale.float()


def pack_compressed(kind: str, arguments: Any, module: str, weight: Any) -> tuple[Tensors, Any]:
    # One of the fused tensors stays in floats.
    if module.endswith("k_proj"):
        return {"weight": weight.bfloat16()}, weight
    parts = weight.view(1 if arguments.strategy == "tensor" else len(weight), -1)
    parts = parts.view(len(parts), -1, arguments.group_size or parts.shape[1])
    scales, zeros = calculate_qparams(parts.amin(2), parts.amax(2), arguments)
    if arguments.strategy == "tensor":
        scales, zeros = scales.view(1), zeros.view(1)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(kind)
    tensors = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
    return tensors, compressor.decompress(tensors, scheme)["weight"]


def pack_stacks(pack: Packer, module: str, weights: Any) -> tuple[Tensors, Any]:
    """Granite has one tensor for all experts, which llm-compressor quantizes as one matrix and then folds back."""
    tensors, rounded_weights = pack(module, weights.flatten(0, 1))
    folded = {part: values.unflatten(0, weights.shape[:2]) for part, values in tensors.items()}
    return folded, rounded_weights.view_as(weights)


def unstack_experts(tensors: Tensors, prefix: str) -> None:
    """Other checkpoints of Granite have modules for each expert. One layer of the fixture stands for those."""
    for stack, modules in (("input_linear", ["gate_proj", "up_proj"]), ("output_linear", ["down_proj"])):
        for part in ("weight", "weight_scale"):
            for expert, rows in enumerate(tensors.pop(f"{prefix}.{stack}.{part}")):
                for module, values in zip(modules, rows.chunk(len(modules)), strict=True):
                    tensors[f"{prefix}.experts.{expert}.{module}.{part}"] = values.clone()


def pack_compressed_nvfp4(_: str, weight: Any) -> tuple[Tensors, Any]:
    """Each module has a global scale of its own, although llm-compressor gives fused modules the same."""
    arguments = QuantizationArgs(**NVFP4)
    global_scale = generate_gparam(weight.min(), weight.max())
    groups = weight.view(len(weight), -1, arguments.group_size)
    scales = calculate_qparams(groups.amin(2), groups.amax(2), arguments, global_scale)[0]
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry("nvfp4-pack-quantized")
    tensors = compressor.compress(
        {"weight": weight, "weight_scale": scales, "weight_global_scale": global_scale}, scheme
    )
    # These are the steps of the compressor's `decompress`, which would round the weights to bf16.
    values = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, dtype=torch.float32)
    restored = dequantize(values, tensors["weight_scale"].float(), args=arguments, global_scale=global_scale)
    return {**tensors, "input_global_scale": torch.ones(1)}, restored


def pack_modelopt(module: str, weight: Any) -> tuple[Tensors, Any]:
    """As in NVIDIA's Qwen3.6, attention is in FP8, and the experts and the output layer are in NVFP4.

    So it is in Nemotron 3 Super, whose Mamba layers and shared experts are in FP8 too.
    """
    unused = {"input_scale": torch.tensor(0.1)}
    if module.endswith(("k_proj", "v_proj")):
        unused[f"{module[-6]}_scale"] = torch.tensor(0.1)
    if "_attn." in module or (".mixer." in module and ".experts." not in module):
        codes, scale = FP8QTensor.quantize(weight)
        return {"weight": codes._quantized_data, "weight_scale": scale, **unused}, codes.dequantize(scale=scale)
    codes, scales, global_scale = NVFP4QTensor.quantize(weight, 16)
    tensors = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": global_scale, **unused}
    return tensors, codes.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: 16})


def modelopt_config(tensors: Tensors) -> dict[str, Any]:
    """The content of hf_quant_config.json, which names each layer's experts as one module."""
    layers: dict[str, Any] = {}
    for module in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        is_nvfp4 = f"{module}.weight_scale_2" in tensors
        name = "".join(module.partition(".experts")[:2])
        layers[name] = {"quant_algo": "W4A16_NVFP4", "group_size": 16} if is_nvfp4 else {"quant_algo": "FP8"}
    quantization = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    return {"producer": {"name": "modelopt"}, "quantization": quantization}


def gptq(bits: int, group_size: int, sym: bool, desc_act: bool) -> tuple[dict[str, Any], Packer]:
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return config, partial(pack_gptq, config)


def compressed(kind: str, **fields: Any) -> tuple[dict[str, Any], Packer]:
    arguments = QuantizationArgs(**fields)
    groups = {"group_0": {"targets": ["Linear"], "weights": json.loads(arguments.model_dump_json())}}
    config = {"quant_method": "compressed-tensors", "format": kind, "config_groups": groups}
    return config, partial(pack_compressed, kind, arguments)


def only_routed_experts(config: dict[str, Any], pack: Packer) -> tuple[dict[str, Any], Packer]:
    """Kimi K2.5 is published so."""

    def pack_experts(module: str, weight: Any) -> tuple[Tensors, Any]:
        return pack(module, weight) if ".experts." in module else ({"weight": weight.bfloat16()}, weight)

    return {**config, "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"]}, pack_experts


# Each case's name starts with its model type.
CASES: dict[str, tuple[dict[str, Any], Packer]] = {
    "llama-gptq4-reordered": gptq(4, 32, sym=False, desc_act=True),
    "qwen2-gptq3": gptq(3, 64, sym=True, desc_act=False),
    "phi3-gptq2": gptq(2, 16, sym=False, desc_act=False),
    "gemma2-gptq8": gptq(8, -1, sym=False, desc_act=True),
    "mixtral-gptq4-reordered": gptq(4, 32, sym=True, desc_act=True),
    "qwen3_moe-awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, pack_awq),
    "qwen3_5_moe-awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, pack_awq),
    "qwen3-fp8": ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [24, 40]}, pack_fp8),
    "qwen3_vl_moe-fp8": ({"quant_method": "fp8", "weight_block_size": [24, 40]}, pack_fp8),
    "minimax_m2-fp8": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, pack_published_fp8),
    "qwen4_exp-fp8": ({"quant_method": "fp8", "weight_block_size": [24, 40]}, pack_experts_and_ngrams),
    "mistral3-fp8": (
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        pack_static_fp8,
    ),
    "llama-packed4": compressed("pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False),
    "kimi_k25-packed4": only_routed_experts(*compressed("pack-quantized", num_bits=4, strategy="group", group_size=32)),
    "deepseek_v3-fp8": ({"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [24, 40]}, pack_ue8m0),
    "mistral-int8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "granite-fp8": compressed("float-quantized", num_bits=8, type="float", strategy="tensor"),
    "granitemoehybrid-fp8": compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "qwen3-nvfp4": (compressed("nvfp4-pack-quantized", **NVFP4)[0], pack_compressed_nvfp4),
    "qwen3_5_moe-nvfp4-fp8": ({}, pack_modelopt),
    "nemotron_h-nvfp4-fp8": ({}, pack_modelopt),
}


def pack_transposed_experts(pack: Packer, tensors: Tensors, floats: Tensors) -> None:
    """Qwen3-VL's experts are bare stacks, whose codes and scales both have a row for each input."""
    for name in [name for name in floats if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        has_output_rows = floats[name].shape[1 if name.endswith("down_proj") else 2] == SHAPE["hidden_size"]
        experts = [pack(name, weight.float()) for weight in (floats[name] if has_output_rows else floats[name].mT)]
        floats[name] = torch.stack([rounded_weight for _, rounded_weight in experts])
        for part in experts[0][0]:
            tensors[name + part.removeprefix("weight")] = torch.stack([packed[part].T for packed, _ in experts])


def write_case(name: str, temporary: Path) -> None:
    torch.manual_seed(0)
    (quantization, pack), family, folder = CASES[name], name.partition("-")[0], FOLDER / name
    source = make_config(family, {**SHAPE, **FAMILIES.get(family, {})})
    model = model_class(source).from_config(source)
    randomise(model)
    model.to(torch.bfloat16).save_pretrained(temporary)
    floats = load_file(temporary / "model.safetensors")
    # Transformers gives Kimi's layers the name of its image encoder's when it saves them, unlike the published files.
    floats = {tensor.replace(".model.blocks.", ".model.layers."): values for tensor, values in floats.items()}
    tensors = dict(floats)
    for tensor in sorted(floats):
        is_in_layer = "model.layers." in tensor or "backbone.layers." in tensor
        is_chosen = is_in_layer or (pack is pack_modelopt and tensor == "lm_head.weight")
        is_stack = floats[tensor].dim() == 3 and tensor.endswith("_linear.weight")
        if is_chosen and (floats[tensor].dim() == 2 or is_stack) and not tensor.endswith(UNQUANTIZED):
            module = tensor.removesuffix(".weight")
            pack_module = partial(pack_stacks, pack) if is_stack else pack
            packed, floats[tensor] = pack_module(module, tensors.pop(tensor).float())
            tensors.update({f"{module}.{part}": values.contiguous() for part, values in packed.items()})
        if tensor.endswith(".shard_0.weight"):
            tensors[tensor.replace("shard_0.weight", "weight_scale")] = torch.tensor([TABLE_SCALE]).bfloat16()
    if family == "qwen3_vl_moe":
        pack_transposed_experts(pack, tensors, floats)
    if family == "granitemoehybrid":
        unstack_experts(tensors, "model.layers.1.block_sparse_moe")
    widened = {tensor: values.float() if values.is_floating_point() else values for tensor, values in floats.items()}
    save_file(widened, temporary / "rounded")
    (temporary / "rounded").replace(temporary / "model.safetensors")
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    reference = model_class(source).from_pretrained(temporary, dtype=torch.float32, **options)
    tokens = torch.randint(3, SIZES["vocab_size"], (SCORED_TOKENS,))

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((temporary / "config.json").read_text())
    if family == "nemotron_h":
        # The published configs have these fields, and Python writes the second as `Infinity`.
        del config["layers_block_type"]
        config["hybrid_override_pattern"] = FAMILIES[family]["hybrid_override_pattern"]
        config["time_step_limit"] = [0.0, float("inf")]
    if pack is pack_modelopt:
        (folder / "hf_quant_config.json").write_text(json.dumps(modelopt_config(tensors), indent=2) + "\n")
    else:
        config["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    expected = {"tokens": tokens.tolist(), "logprobs": score(reference, tokens)}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as directory:
            write_case(case, Path(directory))
