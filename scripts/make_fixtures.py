#!/usr/bin/env python3
"""Writes fixtures/: tiny random Llama checkpoints with tokenizers, and what Transformers computes from them.

Needs torch and transformers. The results are committed, so the tests need neither.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "fixtures"
TRAINING_TEXT = (ROOT / "LICENSE").read_text().splitlines()
TEXTS = ["You may copy the Work.", "  two  spaces\n\ttab\r\n", "naïve café, 日本語 😀\x00\x7f\xad"]
# More than two attention tiles.
SCORED_TOKENS = 150

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEMPLATES = [
    CHATML,
    "{% for v in [none, 'a', 1, [], {}, missing] %}{{ v is iterable }} {{ v is sequence }}\r{% endfor %}"
    "{% set s = 'é.b.c' %}{{ s.rsplit('.', 1)[0] }} {{ s.partition('.')[2] }} {{ s.rpartition('.')[2] }} "
    "{{ s.removeprefix('é').removesuffix('c') }} {{ s.index('b') }}",
    "{{ bos_token }}{% for m in messages %}\n  {% if m['role'] == 'user' %}\n[{{ m.content.strip().upper() }}]\n"
    "  {% else %}\n  {% generation %}\n{{ m.content | trim }}{{ eos_token }}\n  {%- endgeneration -%}\n"
    "  {% endif %}\n{% endfor %}\n",
    "{% set ns = namespace(last=-1) %}{% for m in messages[::-1] %}{% if m.role.startswith('a') %}{% break %}"
    "{% endif %}{% set ns.last = loop.index0 %}{% endfor %}{{ ns.last }} {{ documents is none }} {{ none }}\r\n"
    "{{ messages[0].content.split(',')[-1] }}",
    "{{ tools | tojson }}|{{ tools | tojson(indent=2) }}|{{ tools | tojson(ensure_ascii=True, sort_keys=True) }}|"
    "{{ tools | tojson(ensure_ascii=False, separators=(',', ':')) }}",
]
MESSAGES = [
    {"role": "user", "content": " Hello, <b>wörld</b> "},
    {"role": "assistant", "content": " {{ 1 + 1 }} & more "},
    {"role": "user", "content": "Again"},
]
TOOLS: Any = [{"name": "météo <&'\"> 😀\n", "empty": [{}, []], "numbers": [1, 1.0, 0.1, 1e-7, 1e22], "default": None}]


def byte_level_tokenizer() -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    specials, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=specials, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(TRAINING_TEXT, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|im_start|>", eos_token="<|im_end|>", chat_template=CHATML
    )


def sentencepiece_tokenizer() -> Any:
    """Llama 2's kind: spaces as U+2581, a token for each byte, and a start token."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256)]
    learner.train_from_iterator(TRAINING_TEXT, trainers.BpeTrainer(vocab_size=400, special_tokens=specials))
    learned = json.loads(learner.to_str())["model"]
    merges = [tuple(merge) for merge in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(learned["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n")


def write_model(name: str, tokenizer: Any, dtype: Any, shard_size: str, **sizes: Any) -> None:
    torch.manual_seed(0)
    # Large weights make the output depend strongly on attention, so that a wrong position shows.
    model = LlamaForCausalLM(LlamaConfig(max_position_embeddings=512, initializer_range=0.15, **sizes))
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.generation_config = GenerationConfig(eos_token_id=[0, 2])
    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save_pretrained(folder)

    reference = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.randint(len(tokenizer), (SCORED_TOKENS,))
    logprobs = reference(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    texts = [{"text": text, "tokens": tokenizer.encode(text)} for text in TEXTS]
    rounded = [round(logprob, 6) for logprob in logprobs.tolist()]
    write_json(folder / "expected.json", {"tokens": tokens.tolist(), "logprobs": rounded, "texts": texts})


def write_templates(tokenizer: Any) -> None:
    variables: dict[str, Any] = {"tools": TOOLS, "add_generation_prompt": True}
    texts = [tokenizer.apply_chat_template(MESSAGES, chat_template=t, tokenize=False, **variables) for t in TEMPLATES]
    cases = [{"template": template, "text": text} for template, text in zip(TEMPLATES, texts, strict=True)]
    shared = {"messages": MESSAGES, "variables": variables, "special_tokens": tokenizer.special_tokens_map}
    write_json(FIXTURES / "templates.json", {**shared, "cases": cases})


def main() -> None:
    byte_level, sentencepiece = byte_level_tokenizer(), sentencepiece_tokenizer()
    write_model(
        "chat-bf16",
        byte_level,
        torch.bfloat16,
        "1GB",
        vocab_size=448,
        hidden_size=96,
        intermediate_size=136,
        num_hidden_layers=3,
        num_attention_heads=6,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    llama3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    write_model(
        "base-f16",
        sentencepiece,
        torch.float16,
        "120KB",
        vocab_size=400,
        hidden_size=64,
        intermediate_size=80,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        attention_bias=True,
        mlp_bias=True,
        rope_parameters={"rope_type": "llama3", "rope_theta": 500000.0, **llama3},
    )
    write_model(
        "base-f32",
        sentencepiece,
        torch.float32,
        "1GB",
        vocab_size=400,
        hidden_size=36,
        intermediate_size=50,
        num_hidden_layers=2,
        num_attention_heads=2,
        head_dim=40,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0},
    )
    write_templates(byte_level)


if __name__ == "__main__":
    main()
