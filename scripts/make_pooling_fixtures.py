#!/usr/bin/env python3
"""Writes tiny random embedders, cross-encoders and classifiers into fixtures/pooling/.

Each folder's `expected.json` lists what sentence-transformers computes in float32 from the saved files. An entry has
the `input` (a text or a pair), any `prompt_name`, the `tokens`, the position of the `second_text` and the `first` that
is pooled, the `raw` output before it is normalised or activated, and the `result`.

Needs torch, Transformers 5 and sentence-transformers 6. Names as arguments limit it to those cases.
"""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

FOLDER = Path(__file__).resolve().parent.parent / "fixtures" / "pooling"
WIDTH = 32
SIZES = {"vocab_size": 264, "hidden_size": WIDTH, "intermediate_size": 72, "num_attention_heads": 2}
COMMON = SIZES | {"num_hidden_layers": 2, "max_position_embeddings": 202, "bos_token_id": 0, "pad_token_id": 1}
BERT = COMMON | {"layer_norm_eps": 0.02}
MODERNBERT = COMMON | {
    **{"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 10, "norm_eps": 0.02},
    **{"global_rope_theta": 300.0, "local_rope_theta": 20.0, "eos_token_id": 2, "cls_token_id": 0, "sep_token_id": 2},
}
QWEN3 = COMMON | {"num_key_value_heads": 1, "head_dim": 16, "tie_word_embeddings": True, "eos_token_id": 2}
# The longest reaches past MPNet's last bucket of distances. RoBERTa gives a padding token no position.
TEXTS = ["A", "Ships leave the Harbour at dawn.", "Pad<pad>ded, Größe", "The river bends twice before the Mill. " * 4]
PAIRS = [("Which river?", text) for text in TEXTS]
PROMPTS = {"query": "Query: ", "document": "Text: "}
RERANKER_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}Answer:"


def save_tokenizer(folder: Path, single: str, has_types: bool = False) -> None:
    """Saves a tokenizer with a token for each byte. `single` is the template of one text."""
    words = ["<s>", "<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "no", "yes"]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    pair = f"{single} $B:1 </s>:1" if has_types else f"{single} $B" + " </s>" * single.endswith("</s>")
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 2)])
    names = ["input_ids", *["token_type_ids"] * has_types, "attention_mask"]
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=names, model_max_length=192, **special
    )
    wrapped.save_pretrained(folder)


def save_model(folder: Path, architecture: str, fields: dict[str, Any], single: str = "<s> $A </s>") -> None:
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**fields))
    for name, parameter in model.named_parameters():
        noise = torch.randn_like(parameter)
        parameter.data = parameter + 0.2 * noise if "norm" in name.lower() else 0.25 * noise
        parameter.data *= 4.0 if "relative_attention_bias" in name else 1.0
    model.save_pretrained(folder)
    save_tokenizer(folder, single, has_types=architecture.startswith("Bert"))


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n")


def edit_config(folder: Path, changes: dict[str, Any], removed: tuple[str, ...] = ()) -> None:
    config = json.loads((folder / "config.json").read_text()) | changes
    write_json(folder / "config.json", {name: value for name, value in config.items() if name not in removed})


def rename_tensors(folder: Path, rename: Callable[[str], str]) -> None:
    tensors = {rename(name): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def save_old_modules(folder: Path, kinds: list[str], mode: str, **pooling: bool) -> None:
    """Writes the files as sentence-transformers 2 to 4 did."""
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds, 1))]
    types = [f"sentence_transformers.models.{kind}" for kind in ["Transformer", *kinds]]
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": types[index]} for index, path in enumerate(paths)
    ]
    write_json(folder / "modules.json", modules)
    modes = {f"pooling_mode_{name}": name == mode for name in ["cls_token", "mean_tokens", "max_tokens", "lasttoken"]}
    write_json(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": WIDTH} | modes | pooling)
    write_json(folder / "config_sentence_transformers.json", {"prompts": PROMPTS, "default_prompt_name": None})


def save_new_modules(folder: Path, *modules: torch.nn.Module, **options: Any) -> None:
    model = SentenceTransformer(modules=[Transformer(str(folder), max_seq_length=180), *modules], **options)
    model.save(str(folder), create_model_card=False)


def bert(folder: Path) -> None:
    save_model(folder, "BertForMaskedLM", BERT)
    rename_tensors(folder, lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"))
    save_old_modules(folder, ["Pooling", "Dense", "Normalize"], "mean_tokens", include_prompt=False)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 176, "do_lower_case": True})
    (folder / "2_Dense").mkdir()
    Dense(WIDTH, 24).save(str(folder / "2_Dense"))


def mpnet(folder: Path) -> None:
    save_model(folder, "MPNetModel", BERT)
    dense = [Dense(WIDTH, 40, False, torch.nn.GELU()), Dense(40, 20, True, torch.nn.Identity())]
    save_new_modules(folder, Pooling(WIDTH, "max"), *dense, prompts=PROMPTS, default_prompt_name="document")


def modernbert(folder: Path) -> None:
    save_model(folder, "ModernBertModel", MODERNBERT)
    save_new_modules(folder, Pooling(WIDTH, "cls"), Normalize())
    # Transformers 4 wrote these fields.
    old = {name: MODERNBERT[name] for name in ["global_rope_theta", "local_rope_theta", "global_attn_every_n_layers"]}
    edit_config(folder, old | {"matryoshka_dimensions": [8, 16]}, ("rope_parameters", "layer_types"))


def modernbert_labels(folder: Path) -> None:
    biases = {name: True for name in ["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"]}
    head = {"classifier_pooling": "mean", "id2label": {0: "calm", 1: "breeze", 2: "gale"}}
    save_model(folder, "ModernBertForSequenceClassification", MODERNBERT | biases | head)


def xlm_roberta_cross(folder: Path) -> None:
    fields = {"num_labels": 1, "type_vocab_size": 1, "hidden_act": "gelu_new"}
    save_model(folder, "XLMRobertaForSequenceClassification", BERT | fields)
    edit_config(folder, {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"})


def distilbert(folder: Path) -> None:
    sizes = {"dim": WIDTH, "hidden_dim": 72, "n_heads": 2, "n_layers": 1, "max_position_embeddings": 200}
    save_model(folder, "DistilBertForMaskedLM", sizes | {"vocab_size": 264, "pad_token_id": 1})


def qwen3_embed(folder: Path) -> None:
    save_model(folder, "Qwen3ForCausalLM", QWEN3, "$A </s>")
    rename_tensors(folder, lambda name: name.removeprefix("model."))
    save_old_modules(folder, ["Pooling", "Normalize"], "lasttoken")


def qwen3_rerank(folder: Path) -> None:
    save_model(folder, "Qwen3ForCausalLM", QWEN3, "$A")
    (folder / "chat_template.jinja").write_text(RERANKER_TEMPLATE)
    CrossEncoder(str(folder), activation_fn=torch.nn.Identity()).save(str(folder), create_model_card=False)


def qwen3_labels(folder: Path) -> None:
    save_model(folder, "Qwen3ForSequenceClassification", QWEN3, "$A </s>")


# Each case has what writes it, and the inputs if it is no embedder.
CASES: dict[str, tuple[Callable[[Path], None], list[Any] | None]] = {
    "bert": (bert, None),
    "bert-cross": (lambda folder: save_model(folder, "BertForSequenceClassification", BERT | {"num_labels": 1}), PAIRS),
    "distilbert": (distilbert, None),
    "modernbert": (modernbert, None),
    "modernbert-labels": (modernbert_labels, TEXTS),
    "mpnet": (mpnet, None),
    "qwen3-embed": (qwen3_embed, None),
    "qwen3-labels": (qwen3_labels, TEXTS),
    # In a template, the server does not let a text write a control token.
    "qwen3-rerank": (qwen3_rerank, [(query, text[:120]) for query, text in PAIRS if "<pad>" not in text]),
    "xlm-roberta-cross": (xlm_roberta_cross, PAIRS),
}


def entry(features: Any, raw: torch.Tensor, result: Any, **fields: Any) -> dict[str, Any]:
    types = features["token_type_ids"][0].tolist() if "token_type_ids" in features else []
    outputs = {"raw": raw.flatten().tolist(), "result": result.flatten().tolist()}
    rounded = {name: [round(value, 6) for value in values] for name, values in outputs.items()}
    tokens = {"tokens": features["input_ids"][0].tolist(), "second_text": types.index(1) if 1 in types else None}
    return {"first": 0} | fields | tokens | rounded


def embed(folder: Path) -> list[dict[str, Any]]:
    model = SentenceTransformer(str(folder)).eval()
    entries = []
    for index, text in enumerate(TEXTS):
        name = "query" if index == 1 and model.prompts.get("query") else None
        features = model.preprocess([text], prompt=model.prompts.get(name or model.default_prompt_name or ""))
        first = 0 if model[1].include_prompt else features.get("prompt_length", 0)
        outputs = dict(features)
        for module in model:
            outputs = outputs if isinstance(module, Normalize) else module(outputs)
        result = model.encode(text, prompt_name=name)
        entries.append(
            entry(features, outputs["sentence_embedding"], result, input=text, prompt_name=name, first=first)
        )
    return entries


def score(folder: Path, inputs: list[Any]) -> list[dict[str, Any]]:
    model = CrossEncoder(str(folder)).eval()
    entries = []
    for one in inputs:
        features = model.preprocess([one])
        raw = model(dict(features))["scores"]
        result = raw.softmax(-1) if raw.numel() > 1 else model.predict([one])
        entries.append(entry(features, raw, result, input=one))
    return entries


def main() -> None:
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or CASES:
        torch.manual_seed(0)
        folder = FOLDER / name
        shutil.rmtree(folder, ignore_errors=True)
        write, inputs = CASES[name]
        write(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)
        (folder / "tokenizer.json").write_text(json.dumps(json.loads((folder / "tokenizer.json").read_text())) + "\n")
        entries = score(folder, inputs) if inputs else embed(folder)
        (folder / "expected.json").write_text(json.dumps(entries) + "\n")


if __name__ == "__main__":
    main()
