#!/usr/bin/env python3
"""Compares real embedders and cross-encoders, served over HTTP, with sentence-transformers in float32.

It prints the worst cosine of each embedder, in its checkpoint's floats and in int8, and fails if one is below its
bound, if a vector's bits depend on its batch, or if a cross-encoder ranks otherwise. It needs sentence-transformers.
"""

import argparse
import itertools
import json
import urllib.request
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoConfig

from serving import Server, launch

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "FacebookAI/xlm-roberta-base",
    "ibm-granite/granite-embedding-small-english-r2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
# Each precision has its flags, its least cosine, and how far apart two logits may be that a cross-encoder swaps.
PRECISIONS: dict[str, tuple[list[str], float, float]] = {
    "floats": ([], 0.9999, 0.001),
    "int8": (["--quantization", "int8"], 0.998, 0.1),
}
SHORT_TEXTS = [
    "a",
    "How do I get a licence for this work?",
    "  Spaces,\ttabs and\nnew lines  ",
    "Die Größe des Flusses ändert sich im Frühjahr.",
    "河は水車の手前で二度曲がる。",
    "Река дважды поворачивает перед мельницей 🙂",
    'fn main() { println!("{}", 6 * 7); }',
]
# The longest passage is beyond the limit of most models above, so both sides have to cut it alike.
PASSAGE_WORDS = [5, 12, 30, 60, 100, 170, 600]
QUERIES = ["Who may sell copies of the work?", "What is a patent claim?", "Where does the river bend?"]


def texts() -> list[str]:
    words = (Path(__file__).resolve().parent.parent / "LICENSE").read_text(encoding="utf-8").split()
    return SHORT_TEXTS + [" ".join(words[130 * index :][:count]) for index, count in enumerate(PASSAGE_WORDS)]


def post(server: Server, route: str, body: dict[str, Any]) -> Any:
    with urllib.request.urlopen(
        server.url + route, json.dumps(body | {"truncate_prompt_tokens": -1}).encode()
    ) as reply:
        return json.load(reply)


def embed(server: Server, inputs: list[str]) -> Any:
    return torch.tensor([entry["embedding"] for entry in post(server, "/v1/embeddings", {"input": inputs})["data"]])


def check_embedder(server: Server, expected: Any, least_cosine: float) -> tuple[bool, str]:
    own = embed(server, texts())
    worst = float(torch.cosine_similarity(own.double(), expected.double()).min())
    has_same_bits = all(torch.equal(embed(server, [text])[0], own[index]) for index, text in enumerate(texts()))
    return worst >= least_cosine and has_same_bits, f"worst cosine {worst:.7f}, same bits alone: {has_same_bits}"


def check_cross_encoder(server: Server, expected: list[Any], tie: float) -> tuple[bool, str]:
    error = 0.0
    swapped_gaps = []
    for query, logits in zip(QUERIES, expected, strict=True):
        results = post(server, "/v1/rerank", {"query": query, "documents": texts(), "use_activation": False})["results"]
        error = max(error, *(abs(result["relevance_score"] - float(logits[result["index"]])) for result in results))
        in_order = [float(logits[result["index"]]) for result in results]
        swapped_gaps += [later - earlier for earlier, later in itertools.combinations(in_order, 2) if later > earlier]
    widest = max(swapped_gaps, default=0.0)
    return widest <= tie, f"logits within {error:.5f}, {len(swapped_gaps)} pairs swapped, {widest:.3f} apart at most"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    failures = 0
    for name in options.models:
        scores = AutoConfig.from_pretrained(name).architectures[0].endswith("ForSequenceClassification")
        loading = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}
        if scores:
            model = CrossEncoder(name, activation_fn=torch.nn.Identity(), **loading)
            expected = [model.predict([(query, text) for text in texts()], batch_size=1) for query in QUERIES]
        else:
            expected = SentenceTransformer(name, **loading).encode(texts(), batch_size=1, convert_to_tensor=True)
        for precision, (flags, least_cosine, tie) in PRECISIONS.items():
            command = [options.binary, "serve", name, "--port", "0", "--device", options.device, *flags]
            with launch(command, quiet=True) as server:
                check, bound = (check_cross_encoder, tie) if scores else (check_embedder, least_cosine)
                passes, report = check(server, expected, bound)
            failures += not passes
            print(f"{name}, {precision}: {report}{'' if passes else ' FAILS'}", flush=True)
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
