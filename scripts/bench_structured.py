#!/usr/bin/env python3
"""Measures what a JSON schema costs per token, for one stream and for many.

bench_structured.py FLOWRIG_BINARY MODEL [FLAGS FOR `flowrig serve`]

Runs with and without the schema alternate. All have the same cached prompt and the same number of tokens, and each
request compiles its own grammar.
"""

import json
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from serving import arguments, serve

TOKENS, ROUNDS = 96, 7
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "reader"]},
    "motto": {"type": "string"},
    "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
}
# No reply can finish this schema within the token limit, so all replies are equally long.
SCHEMA = {"type": "array", "minItems": 50, "items": {"type": "object", "properties": PERSON, "required": list(PERSON)}}


def seconds(url: str, streams: int, extras: dict[str, Any]) -> float:
    def ask(seed: int) -> None:
        messages = [{"role": "user", "content": "List fifty invented people as JSON."}]
        body = {"messages": messages, "max_tokens": TOKENS, "seed": seed, "temperature": 0.7, **extras}
        with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
            assert json.load(response)["usage"]["completion_tokens"] == TOKENS

    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as clients:
        list(clients.map(ask, range(streams)))
    return time.perf_counter() - start


def main() -> None:
    kinds: list[dict[str, Any]] = [{"ignore_eos": True}, {"structured_outputs": {"json": SCHEMA}}]
    with serve(*arguments(__doc__)) as server:
        seconds(server.url, 1, kinds[1])
        for streams in (1, 32):
            pairs = [[seconds(server.url, streams, kind) for kind in kinds] for _ in range(ROUNDS)]
            free, held = (statistics.median(times) * 1000 / (streams * TOKENS) for times in zip(*pairs, strict=True))
            extra = statistics.median(held / free - 1 for free, held in pairs)
            print(f"{streams} streams: {free:.2f} ms a token free, {held:.2f} with the schema; median {extra:+.1%}")


if __name__ == "__main__":
    main()
