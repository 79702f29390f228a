"""The checkpoints of Qwen's families that `make_picture_fixtures.py` writes."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from make_family_fixtures import QWEN4_MOE, QWEN_EXPERTS, QWEN_HYBRID, YARN
from picture_cases import COLOURS, Case

PATCHES = {"patch_size": 2, "temporal_patch_size": 2}
MERGED = 2
TOWER = {**PATCHES, "depth": 2, "hidden_size": 16, "intermediate_size": 20, "num_heads": 2, "out_hidden_size": 32}
# The table of positions is stretched along one side of each picture, and squeezed along the other.
INTERPOLATING = {**TOWER, "num_position_embeddings": 11 * 11}
DEEPSTACK = {**INTERPOLATING, "depth": 3, "deepstack_visual_indexes": [0, 2]}
# A window is three tokens wide, which divides no side of either picture.
WINDOWED = {**TOWER, "depth": 3, "window_size": 12, "fullatt_block_indexes": [1]}
# With a small base, even the last pairs turn enough to show which axis they follow.
ROPE = {"rope_type": "default", "rope_theta": 20.0}
PARTIAL_ROPE = {**ROPE, "partial_rotary_factor": 0.75, "mrope_section": [3, 2, 1]}
TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>", "vision_start": "<|vision_start|>"}
TOKENS["vision_end"] = "<|vision_end|>"


def crops_of_merged_patches(inputs: Any, settings: Any) -> list[torch.Tensor]:
    """The patches of each token come together, and each has its picture once for each frame."""
    size = settings.patch_size
    grids = inputs["image_grid_thw"]
    crops = []
    for patches, (_, height, width) in zip(inputs["pixel_values"].split(grids.prod(1).tolist()), grids, strict=True):
        tokens = patches.view(height // MERGED, width // MERGED, MERGED, MERGED, 3, -1, size, size)[..., 0, :, :]
        crops.append(tokens.permute(0, 2, 5, 1, 3, 6, 4).reshape(height * size, width * size, 3))
    return crops


def make_processor(processor: str, video_processor: str, **parts: Any) -> Any:
    size = {"shortest_edge": 16, "longest_edge": 1600}
    pictures = transformers.Qwen2VLImageProcessor(size=size, merge_size=MERGED, **PATCHES, **COLOURS)
    return getattr(transformers, processor)(pictures, video_processor=getattr(transformers, video_processor)(), **parts)


def flatten_config(folder: Path) -> None:
    """Qwen2.5-VL is published without a `text_config`, and with a type of RoPE that Transformers renames."""
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    del config["vision_config"]["rope_parameters"], config["vision_config"]["model_type"]
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    config = {**text, **config, "rope_theta": rope["rope_theta"], "rope_scaling": scaling}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def transpose_experts(folder: Path) -> None:
    """The experts of Qwen3-VL are published with a row for each input."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        if tensors[name].shape[1 if name.endswith("down_proj") else 2] == TOWER["out_hidden_size"]:
            tensors[name] = tensors[name].transpose(1, 2).contiguous()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def qwen_case(
    text: dict[str, Any],
    outer: dict[str, Any],
    publish: Callable[[Path], None] | None = None,
    processors: tuple[str, str] = ("Qwen3VLProcessor", "Qwen3VLVideoProcessor"),
) -> Case:
    return Case(
        fields={**text, "outer": outer},
        token_side=PATCHES["patch_size"] * MERGED,
        marker="<|vision_start|><|image_pad|><|vision_end|>",
        id_fields={f"{name}_token_id": token for name, token in TOKENS.items()},
        processor=partial(make_processor, *processors),
        crops=crops_of_merged_patches,
        other_tokens=list(TOKENS.values()),
        publish=publish,
    )


QWEN3_VL = {"num_hidden_layers": 3, "head_dim": 16, "rope_parameters": {**ROPE, "mrope_section": [5, 2, 1]}}
QWEN_CASES = {
    "qwen2_5_vl": qwen_case(
        {"num_attention_heads": 2, "rope_parameters": {**ROPE, "mrope_section": [1, 3, 4]}},
        {"vision_config": WINDOWED},
        flatten_config,
        ("Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor"),
    ),
    "qwen3_vl": qwen_case(QWEN3_VL, {"vision_config": DEEPSTACK, "tie_word_embeddings": True}),
    "qwen3_vl_moe": qwen_case({**QWEN_EXPERTS, **QWEN3_VL}, {"vision_config": DEEPSTACK}, transpose_experts),
    "qwen3_5": qwen_case(
        {**QWEN_HYBRID, "rope_parameters": {**PARTIAL_ROPE, **YARN}}, {"vision_config": INTERPOLATING}
    ),
    "qwen4_moe": qwen_case(
        {**QWEN4_MOE, "rope_parameters": PARTIAL_ROPE, "indexer_budget": 24, "indexer_compress_ratio": 4},
        {"vision_config": INTERPOLATING},
    ),
}
