#!/usr/bin/env python3
"""Writes a tiny random checkpoint of each family that takes pictures, with its processor, into fixtures/pictures/.

Beside it go a conversation with two pictures, and what float32 Transformers computes from that:

- `expected.json` has the `messages` as OpenAI's API takes them, the prompt's `tokens`, the `logprobs` of each token
  after the first, the `start` and the `grid` of each of the `crops`, and the greedy `reply` with its `reply_logprobs`.
- `expected.safetensors` has the `pixels.N` of each crop, and the `rows.N` that the tower makes from them.

Needs torch, torchvision, pillow, num2words and Transformers 5. Names as arguments limit it to those cases.
"""

import base64
import io
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from make_family_fixtures import make_config, randomise
from picture_cases import CASES, Case
from qwen_picture_cases import QWEN_CASES

ALL_CASES = CASES | QWEN_CASES
FOLDER = Path(__file__).resolve().parent.parent / "fixtures" / "pictures"
# The heights and widths of the pictures. One is wide and one is tall, so that swapped axes show.
PICTURES = [(21, 34), (31, 17)]
REPLY_TOKENS = 6
MAX_POSITIONS = 1024


def draw(height: int, width: int) -> Image.Image:
    """No two patches of this pattern are alike."""
    y, x, colour = torch.meshgrid(torch.arange(height), torch.arange(width), torch.arange(3), indexing="ij")
    values = (x * x * (colour + 1) + y * (23 + 9 * colour) + x * y + height) % 256
    return Image.fromarray(values.to(torch.uint8).numpy())


def data_url(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def conversation(pictures: list[dict[str, Any]]) -> list[dict[str, Any]]:
    first, second = pictures
    return [
        {"role": "user", "content": [first, {"type": "text", "text": "What is it?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Stripes."}]},
        {"role": "user", "content": [{"type": "text", "text": "And\n"}, second, {"type": "text", "text": "this?"}]},
    ]


def make_tokenizer(case: Case) -> Any:
    """A token is a byte. As in real tokenizers, line breaks merge, also with those that a processor adds."""
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]
    words = ["<pad>", "<bos>", "<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*words[:3], *case.named_tokens.values(), *case.other_tokens])
    usual = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **usual, **case.named_tokens)


def chat_template(case: Case) -> str:
    part = "{% if part.type == 'image' %}" + case.marker + "{% else %}{{ part.text }}{% endif %}"
    parts = "{% for part in message.content %}" + part + "{% endfor %}"
    content = "{% if message.content is string %}{{ message.content }}{% else %}" + parts + "{% endif %}"
    turns = "{% for message in messages %}{{ message.role }}: " + content + "<eos>{% endfor %}"
    return "<bos>" + turns + "{% if add_generation_prompt %}assistant:{% endif %}"


def randomise_tower(model: Any) -> None:
    """Each of Gemma 4's bounds is different, and clips some values."""
    for name, buffer in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            buffer.uniform_(1.0, 2.0).mul_(-1 if name.endswith("min") else 1)
        elif name.endswith("std_bias"):
            buffer.normal_(0.0, 2.0)
        elif name.endswith("std_scale"):
            buffer.uniform_(0.1, 0.5)
    for name, parameter in model.named_parameters():
        if name.endswith(("ln1.weight", "ln2.weight", "ln_q.weight")):
            parameter.data += 1.0


def write_checkpoint(name: str, case: Case, folder: Path) -> Any:
    tokenizer = make_tokenizer(case)
    ids = {field: tokenizer.convert_tokens_to_ids(token) for field, token in case.id_fields.items()}
    fields = {**case.fields, "vocab_size": len(tokenizer), "max_position_embeddings": MAX_POSITIONS}
    if "vocab_size_per_layer_input" in fields:
        fields["vocab_size_per_layer_input"] = len(tokenizer)
    fields["outer"] = {**fields["outer"], **ids}
    model = transformers.AutoModelForImageTextToText.from_config(make_config(name.partition("-")[0], fields))
    randomise(model)
    randomise_tower(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    if case.publish:
        case.publish(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    processor = case.processor(tokenizer=tokenizer, chat_template=chat_template(case))
    processor.save_pretrained(folder)
    return processor


def generate(model: Any, inputs: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the tokens with the reply, the logits after each but the last, and the rows of the placeholders.

    Only with a static cache does gemma4_unified make the masks that it documents, which are those of Gemma 4.
    """
    options: dict[str, Any] = {"max_new_tokens": REPLY_TOKENS, "eos_token_id": None, "logits_to_keep": 0}
    if model.config.model_type == "gemma4_unified":
        options["cache_implementation"] = "static"
    calls, logits = [], []
    with (
        model.get_decoder().register_forward_pre_hook(lambda _, __, named: calls.append(named), with_kwargs=True),
        model.register_forward_hook(lambda _, __, output: logits.append(output.logits[0])),
    ):
        tokens = model.generate(**inputs, **options)[0]
    is_placeholder = inputs["input_ids"][0] == model.config.image_token_id
    rows = [calls[0]["inputs_embeds"][0, is_placeholder], *(calls[0].get("deepstack_visual_embeds") or [])]
    return tokens, torch.cat(logits), torch.cat(rows, dim=1)


def write_case(name: str) -> None:
    torch.manual_seed(0)
    case = ALL_CASES[name]
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    processor = write_checkpoint(name, case, folder)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)

    pictures = [draw(*size) for size in PICTURES]
    text = processor.apply_chat_template(conversation([{"type": "image"}] * 2), add_generation_prompt=True)
    inputs = processor(text=[text], images=[pictures], return_tensors="pt")
    tokens, logits, rows = generate(model, inputs)
    logprobs = [round(value, 6) for value in logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0].tolist()]

    settings = processor.image_processor
    mean, deviation = (settings.image_mean, settings.image_std) if settings.do_normalize else ([0.0] * 3, [1.0] * 3)
    positions = (inputs["input_ids"][0] == model.config.image_token_id).nonzero()[:, 0].tolist()
    crops, tensors, done = [], {}, 0
    for index, crop in enumerate(case.crops(inputs, settings)):
        grid = [side // case.token_side for side in crop.shape[:2]]
        crops.append({"start": positions[done], "grid": grid})
        pixels = (crop * torch.tensor(deviation) + torch.tensor(mean)) * 255
        tensors[f"pixels.{index}"] = pixels.round().to(torch.uint8).contiguous()
        tensors[f"rows.{index}"] = rows[done : done + grid[0] * grid[1]].clone()
        done += grid[0] * grid[1]
    assert done == len(positions)
    expected = {
        "messages": conversation([{"type": "image_url", "image_url": {"url": data_url(one)}} for one in pictures]),
        "tokens": tokens[:-REPLY_TOKENS].tolist(),
        "logprobs": logprobs[:-REPLY_TOKENS],
        "normalisation": [[1 / (255 * scale), -shift / scale] for shift, scale in zip(mean, deviation, strict=True)],
        "crops": crops,
        "reply": tokens[-REPLY_TOKENS:].tolist(),
        "reply_logprobs": logprobs[-REPLY_TOKENS:],
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    save_file(tensors, folder / "expected.safetensors")


if __name__ == "__main__":
    for wanted in sys.argv[1:] or ALL_CASES:
        write_case(wanted)
