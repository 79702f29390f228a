"""The checkpoints that `make_picture_fixtures.py` writes. A name is a model type, and perhaps a suffix after a dash."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from make_family_fixtures import GEMMA3, GEMMA4, GEMMA4_EXPERTS, KEYS_AS_VALUES, SMALL_GEMMA4


@dataclass(frozen=True)
class Case:
    # The fields of the language model's config, with those of the whole checkpoint under `outer`.
    fields: dict[str, Any]
    # The number of pixels along the side of a token.
    token_side: int
    # What the chat template writes for a picture.
    marker: str
    # The token whose id goes into each of these fields of the config.
    id_fields: dict[str, str]
    # Makes the processor from a `tokenizer` and a `chat_template`.
    processor: Callable[..., Any]
    # Given the processor's outputs and its image processor, returns each crop's values by line, column and colour.
    crops: Callable[[Any, Any], list[torch.Tensor]]
    # The special tokens that the tokenizer has attributes for, and its other ones.
    named_tokens: dict[str, str] = field(default_factory=dict)
    other_tokens: list[str] = field(default_factory=list)
    # Changes a folder that Transformers has written to the layout of the published checkpoints.
    publish: Callable[[Path], None] | None = None


def whole_crops(inputs: Any, _settings: Any) -> list[torch.Tensor]:
    return list(inputs["pixel_values"].flatten(0, -4).permute(0, 2, 3, 1))


def crops_of_placed_patches(inputs: Any, _settings: Any) -> list[torch.Tensor]:
    """Gemma 4's patches come line after line, with their places, and are followed by padding."""
    crops = []
    for patches, places in zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True):
        width, height = (places.max(dim=0).values + 1).tolist()
        size = round((patches.shape[1] // 3) ** 0.5)
        lines = patches[: height * width].view(height, width, size, size, 3).transpose(1, 2)
        crops.append(lines.reshape(height * size, width * size, 3))
    return crops


LAYERS = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP = {**LAYERS, "patch_size": 2, "image_size": 12, "layer_norm_eps": 0.02}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
TILES = {"size": {"longest_edge": 36}, "max_image_size": {"longest_edge": 12}, **COLOURS}
TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]


def smolvlm_case(tower: dict[str, Any], scale_factor: int, processor: Callable[..., Any]) -> Case:
    return Case(
        fields={"model_type": "llama", "outer": {"vision_config": tower, "scale_factor": scale_factor}},
        token_side=tower["patch_size"] * scale_factor,
        marker="<image>",
        id_fields={"image_token_id": "<image>"},
        processor=partial(processor, image_seq_len=(tower["image_size"] // tower["patch_size"] // scale_factor) ** 2),
        crops=whole_crops,
        other_tokens=["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *TILE_TOKENS],
    )


def idefics3_processor(**parts: Any) -> Any:
    return transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**TILES), **parts)


def smolvlm_processor(**parts: Any) -> Any:
    video = transformers.SmolVLMVideoProcessor()
    return transformers.SmolVLMProcessor(transformers.SmolVLMImageProcessor(**TILES), video_processor=video, **parts)


def gemma3_processor(**parts: Any) -> Any:
    pictures = transformers.Gemma3ImageProcessor(size={"height": 12, "width": 12}, **COLOURS)
    return transformers.Gemma3Processor(pictures, image_seq_length=9, **parts)


def gemma4_processor(prefix: str, **parts: Any) -> Any:
    def make(part: str, **settings: Any) -> Any:
        return getattr(transformers, prefix + part)(**settings)

    pictures = make("ImageProcessor", patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
    others = {"feature_extractor": make("AudioFeatureExtractor"), "video_processor": make("VideoProcessor")}
    return make("Processor", image_processor=pictures, image_seq_length=70, **others, **parts)


GEMMA4_PATCHES = {"patch_size": 2, "pooling_kernel_size": 2, "rms_norm_eps": 0.02}
GEMMA4_TOWER = {
    **LAYERS,
    **GEMMA4_PATCHES,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "position_embedding_size": 150,
    "rope_parameters": {"rope_type": "axial", "rope_theta": 30.0},
}
LARGE_GEMMA4 = {**GEMMA4, **KEYS_AS_VALUES, "use_bidirectional_attention": "vision"}


def gemma4_case(text: dict[str, Any], tower: dict[str, Any], prefix: str = "Gemma4") -> Case:
    pictures = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    others = {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>", "video_token": "<|video|>"}
    return Case(
        fields={**text, "outer": {"vision_config": tower}},
        token_side=4,
        marker="<|image|>",
        id_fields={f"{name}_id": token for name, token in pictures.items()},
        processor=partial(gemma4_processor, prefix),
        crops=crops_of_placed_patches,
        named_tokens={**pictures, **others},
    )


GEMMA3_TOKENS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
CASES = {
    "idefics3": smolvlm_case(SIGLIP, 3, idefics3_processor),
    "smolvlm": smolvlm_case({**SIGLIP, "patch_size": 3, "hidden_act": "gelu"}, 2, smolvlm_processor),
    # The window is shorter than a crop.
    "gemma3": Case(
        fields={
            **GEMMA3,
            "sliding_window": 7,
            "outer": {"vision_config": {**SIGLIP, "vision_use_head": False}, "mm_tokens_per_image": 9},
        },
        token_side=4,
        marker="<start_of_image>",
        id_fields={f"{name}_index": token for name, token in GEMMA3_TOKENS.items()},
        processor=gemma3_processor,
        crops=whole_crops,
        named_tokens=GEMMA3_TOKENS,
    ),
    # These are like E2B, 26B-A4B and 12B.
    "gemma4-clipped": gemma4_case(SMALL_GEMMA4, {**GEMMA4_TOWER, "use_clipped_linears": True}),
    "gemma4-standardised": gemma4_case(
        {**LARGE_GEMMA4, **GEMMA4_EXPERTS, "hidden_size_per_layer_input": 0}, {**GEMMA4_TOWER, "standardize": True}
    ),
    "gemma4_unified": gemma4_case(
        LARGE_GEMMA4,
        {**GEMMA4_PATCHES, "mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 75},
        "Gemma4Unified",
    ),
}
