#!/usr/bin/env python3
"""Compares a running server's log-probabilities on a text with those of float32 Transformers.

Needs torch and transformers. The text is cut into windows, and every token after a window's first is scored.
"""

import argparse
import json
import urllib.request
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = json.dumps(body).encode() if body else None
    with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as reply:
        return json.load(reply)


def served_logprobs(url: str, window: list[int]) -> Any:
    reply = call(f"{url}/v1/completions", {"prompt": window, "echo": True, "logprobs": 0, "max_tokens": 0})
    return torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1:])


def reference_logprobs(model: Any, window: list[int]) -> Any:
    tokens = torch.tensor(window)
    with torch.no_grad():
        return model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--url", nargs="+", default=["http://127.0.0.1:8000"], help="servers of one model")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--window-tokens", type=int, default=512)
    args = parser.parse_args()

    name, size = call(f"{args.url[0]}/v1/models")["data"][0]["id"], args.window_tokens
    tokens = AutoTokenizer.from_pretrained(name).encode(args.text.read_text("utf-8-sig"), verbose=False)
    if len(tokens) < args.windows * size:
        parser.error(f"{args.text} has only {len(tokens)} tokens")
    windows = [tokens[index * size :][:size] for index in range(args.windows)]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    reference = torch.cat([reference_logprobs(model, window) for window in windows])
    for url in args.url:
        served = torch.cat([served_logprobs(url, window) for window in windows])
        difference = (served - reference).abs()
        figures = {
            "mean_difference": difference.mean(),
            "max_difference": difference.max(),
            "perplexity": (-served.mean()).exp(),
            "reference_perplexity": (-reference.mean()).exp(),
        }
        rounded = {key: float(f"{value:.4g}") for key, value in figures.items()}
        print(json.dumps({"url": url, "model": name, "tokens": len(reference), **rounded}))


if __name__ == "__main__":
    main()
