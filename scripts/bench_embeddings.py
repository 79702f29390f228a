#!/usr/bin/env python3
"""Measures embeddings over HTTP, beside ONNX Runtime and sentence-transformers, which each run in this process.

The texts have 16 to 512 tokens. ONNX Runtime gets every advantage: the fastest of its graphs, its best batch size, and
texts that are already tokenized and sorted by length. The engines take turns in each round. It needs onnx,
onnxruntime and sentence-transformers.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import SentenceTransformer
from transformers import AutoModel

from serving import Server, serve

MIN_TOKENS, MAX_TOKENS = 16, 512
BATCH_SIZES = (1, 2, 4, 8, 32)
CLIENTS, TEXTS_PER_REQUEST = 4, 8
FLAGS = {"f32": [], "int8": ["--quantization", "int8"]}
INPUTS = ["input_ids", "attention_mask"]

# An engine takes the texts, and returns the call to time.
Engine = Callable[[list[str]], Callable[[], Any]]


def cut_texts(tokenizer: Any, source: str, count: int) -> list[str]:
    """Cuts passages out of a text, with lengths that are spread evenly between the limits."""
    offsets = tokenizer(source, return_offsets_mapping=True, add_special_tokens=False, verbose=False)["offset_mapping"]
    chance = random.Random(0)
    texts: list[str] = []
    while len(texts) < count:
        tokens = MIN_TOKENS + (MAX_TOKENS - MIN_TOKENS) * len(texts) // (count - 1)
        first = chance.randrange(len(offsets) - tokens)
        text = source[offsets[first][0] : offsets[first + tokens - 3][1]]
        if len(tokenizer(text, verbose=False)["input_ids"]) == tokens:
            texts.append(text)
    chance.shuffle(texts)
    return texts


class Rows(torch.nn.Module):  # type: ignore[misc]
    """Gives a model the positional arguments that the export needs."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name, attn_implementation="eager")

    def forward(self, ids: Any, mask: Any) -> Any:
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def export(name: str, folder: Path) -> None:
    """Writes the model's graph as PyTorch exports it and as ONNX Runtime's optimiser fuses it, and both in int8."""
    plain, fused = (folder / f"{kind}-f32.onnx" for kind in ("plain", "fused"))
    example = (torch.full((2, 9), 5), torch.tril(torch.ones(2, 9, dtype=torch.long), 7))
    axes = {own: {0: "batch", 1: "tokens"} for own in [*INPUTS, "rows"]}
    names = {"input_names": INPUTS, "output_names": ["rows"]}
    torch.onnx.export(Rows(name).eval(), example, plain, dynamic_axes=axes, dynamo=False, **names)
    optimize_model(str(plain), opt_level=0).save_model_to_file(str(fused))
    for graph in (plain, fused):
        quantize_dynamic(graph, folder / graph.name.replace("f32", "int8"), extra_options={"DefaultTensorType": 1})


def onnx_call(session: Any, tokenizer: Any, size: int, texts: list[str]) -> Callable[[], Any]:
    texts = sorted(texts, key=lambda text: len(tokenizer(text)["input_ids"]))
    batches = [tokenizer(texts[at : at + size], padding=True, return_tensors="np") for at in range(0, len(texts), size)]
    feeds = [{own.name: batch[own.name] for own in session.get_inputs()} for batch in batches]
    return lambda: [session.run(None, feed) for feed in feeds]


def torch_call(model: Any, size: int, texts: list[str]) -> Callable[[], Any]:
    return lambda: model.encode(texts, batch_size=size)


def http_call(server: Server, texts: list[str]) -> Callable[[], Any]:
    def post(start: int) -> Any:
        body = {"input": texts[start : start + TEXTS_PER_REQUEST], "encoding_format": "base64"}
        with urllib.request.urlopen(f"{server.url}/v1/embeddings", json.dumps(body).encode()) as response:
            return json.load(response)

    def post_all() -> None:
        with ThreadPoolExecutor(CLIENTS) as clients:
            replies = list(clients.map(post, range(0, len(texts), TEXTS_PER_REQUEST)))
        assert sum(len(reply["data"]) for reply in replies) == len(texts)

    return post_all


def seconds(call: Callable[[], Any]) -> float:
    # The threads of the engine before spin for a while.
    time.sleep(0.2)
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def fastest(engines: dict[str, Engine], texts: list[str]) -> dict[str, Engine]:
    """Keeps only the fastest of several settings."""
    name = min(engines, key=lambda name: min(seconds(engines[name](texts)) for _ in range(2)))
    return {name: engines[name]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, default=Path(__file__).resolve().parent.parent / "LICENSE")
    parser.add_argument("--texts", type=int, default=128, help="the number of texts in a round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--graphs", type=Path, help="a folder with graphs to try; if it is empty, they are written")
    options = parser.parse_args()

    threads = len(os.sched_getaffinity(0))
    torch.set_num_threads(threads)
    model = SentenceTransformer(options.model, device="cpu")
    model.max_seq_length = MAX_TOKENS
    texts = cut_texts(model.tokenizer, options.text.read_text(encoding="utf-8"), options.texts)
    tokens = sum(map(len, model.tokenizer(texts)["input_ids"]))
    sample = texts[: options.texts // 4]
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = threads
    with ExitStack() as stack:
        folder = options.graphs or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if not any(folder.iterdir()):
            export(options.model, folder)
        sizes = {f"batches of {size}": size for size in BATCH_SIZES}
        engines = fastest(
            {f"sentence-transformers, {by}": partial(torch_call, model, sizes[by]) for by in sizes}, sample
        )
        for precision, flags in FLAGS.items():
            settings: dict[str, Engine] = {}
            for graph in folder.glob(f"*-{precision}.onnx"):
                call = partial(onnx_call, onnxruntime.InferenceSession(graph, session_options), model.tokenizer)
                settings |= {f"ONNX Runtime, {graph.stem}, {by}": partial(call, sizes[by]) for by in sizes}
            flags = ["--device", "cpu", "--max-model-len", str(MAX_TOKENS), *flags]
            server = stack.enter_context(serve(options.binary, options.model, *flags))
            engines |= fastest(settings, sample) | {f"flowrig, {precision}": partial(http_call, server)}
        calls = {name: engine(texts) for name, engine in engines.items()}
        rounds = [{name: tokens / seconds(call) for name, call in calls.items()} for _ in range(options.rounds)]
    for name in calls:
        speeds = [own[name] for own in rounds]
        print(f"{name:48} {statistics.median(speeds):7.0f} tokens/s ({min(speeds):.0f} to {max(speeds):.0f})")


if __name__ == "__main__":
    main()
