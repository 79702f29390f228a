#!/usr/bin/env python3
"""Measures what costly requests take from a server, and how much they slow the requests of another API key.

bench_costly.py FLOWRIG_BINARY [WORDS IN THE NAMES OF CASES]

Each case gets a fresh server of the 135M model. It is sent once, for its CPU time and added peak memory, and then over
and over by four clients of one key, while another key alternates short chats with and without a schema.
"""

import json
import os
import statistics
import time
import urllib.error
import urllib.request
from multiprocessing import Process
from pathlib import Path
from typing import Any

from costly_constraints import costly_constraints
from serving import MODEL, Server, arguments, memory_mb, serve

CHAT = "/v1/chat/completions"
FULL_BODY = (16 << 20) - 10_000
CLIENTS = 4
ROUNDS = 5
CONSTRAINTS = [
    "regex: folded classes",
    "regex: optional run",
    "regex: overlapping options",
    "grammar: optional run",
    "grammar: lark ambiguous",
    "grammar: lark optional rules",
    "json: many ranges",
    "json: deep references",
]


def chat(text: str, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 16, "temperature": 0, **fields}


def cases() -> dict[str, tuple[str, dict[str, Any]]]:
    nested: Any = 0
    for _ in range(60):
        nested = {"<": nested}
    tool = {"type": "function", "name": "f", "parameters": {"x": [nested] * 1000, "y": "a " * 1_700_000}}
    constraints = costly_constraints()
    return {name: (CHAT, chat("Hi", structured_outputs=constraints[name])) for name in CONSTRAINTS} | {
        "spaces": ("/tokenize", {"prompt": " " * FULL_BODY}),
        "runs of spaces": ("/tokenize", {"prompt": (" " * 200_000 + "a") * 80}),
        "a token a byte": ("/tokenize", {"prompt": "a1" * (FULL_BODY // 2), "return_token_strs": True}),
        "many prompts": ("/v1/completions", {"prompt": ["word " * 3000] * 1024, "truncate_prompt_tokens": 5}),
        "token ids": ("/v1/completions", {"prompt": [1] * 5_000_000}),
        "brackets": (CHAT, chat("<" * (FULL_BODY // 3))),
        "nested tools": ("/v1/responses", {"input": "a " * 6_000_000, "tools": [tool]}),
    }


def post(server: Server, key: str, route: str, body: bytes) -> tuple[int, bytes]:
    request = urllib.request.Request(server.url + route, body, {"Authorization": f"Bearer {key}"})
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def cpu_seconds(server: Server) -> float:
    return sum(map(int, Path(f"/proc/{server.pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


def latencies(server: Server) -> list[float]:
    """Returns the median seconds of a plain chat and of one with a schema."""
    schema = {"type": "array", "items": {"type": "string"}, "minItems": 16}
    bodies = [chat("Name rivers.", ignore_eos=True), chat("Name rivers.", structured_outputs={"json": schema})]

    def seconds(body: dict[str, Any]) -> float:
        start = time.perf_counter()
        status, text = post(server, "other", CHAT, json.dumps(body).encode())
        assert status == 200, text
        return time.perf_counter() - start

    rounds = [[seconds(body) for body in bodies] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def flood(server: Server, route: str, body: bytes) -> None:
    # These clients stand for other machines, so their own work must not count against the server.
    os.nice(19)
    while True:
        post(server, "costly", route, body)


def measure(server: Server, route: str, body: bytes) -> str:
    idle = latencies(server)
    seconds, megabytes = cpu_seconds(server), memory_mb(server.pid)
    status, _ = post(server, "costly", route, body)
    seconds, megabytes = cpu_seconds(server) - seconds, memory_mb(server.pid, "VmHWM") - megabytes
    clients = [Process(target=flood, args=(server, route, body)) for _ in range(CLIENTS)]
    for client in clients:
        client.start()
    try:
        time.sleep(1)
        plain, constrained = (busy / quiet for busy, quiet in zip(latencies(server), idle, strict=True))
        assert all(client.is_alive() for client in clients)
    finally:
        for client in clients:
            client.kill()
    return (
        f"{status} {seconds:5.2f} s {megabytes:4.0f} MB, latency x{plain:.2f} plain, x{constrained:.2f} with a schema"
    )


def main() -> None:
    binary, *words = arguments(__doc__)
    for name, (route, body) in cases().items():
        if not words or any(word in name for word in words):
            with serve(binary, MODEL, "-q", "int8", "--device", "cpu", "--api-key", "costly", "other") as server:
                print(f"{name:30} {measure(server, route, json.dumps(body).encode())}", flush=True)


if __name__ == "__main__":
    main()
