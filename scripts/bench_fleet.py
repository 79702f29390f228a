#!/usr/bin/env python3
"""Measures a router with real workers.

bench_fleet.py FLOWRIG_BINARY overhead             the time that the router adds to a request
bench_fleet.py FLOWRIG_BINARY streams              5,000 open streams, and then a worker is killed
bench_fleet.py FLOWRIG_BINARY cache TRACE          hit rates on a Mooncake trace, at 1/32 of its lengths
bench_fleet.py FLOWRIG_BINARY split MODEL [FLAGS]  two workers, split and unsplit, sharing the cores and with one each

All but the last use a tiny model, so that the workers take little of the machine.
"""

import asyncio
import http.client
import json
import os
import random
import re
import resource
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

from serving import TINY_MODEL, Server, arguments, launch, memory_mb, serve, stream

ROUTE = "/v1/completions"
STREAMS, TRACE_SCALE, TRACE_BLOCK_TOKENS = 5000, 32, 512
SPLIT_CLIENTS, SPLIT_REQUESTS, SPLIT_PROMPTS, SPLIT_OUTPUT = 12, 48, [32, 1536], 128


@contextmanager
def route(binary: str, workers: list[Server], *flags: str) -> Iterator[Server]:
    with launch([binary, "route", "--port", "0", *flags, "--worker", *(worker.url for worker in workers)]) as router:
        yield router


@contextmanager
def tiny_workers(binary: str, count: int, *flags: str) -> Iterator[list[Server]]:
    with tempfile.TemporaryDirectory() as model, ExitStack() as stack:
        shutil.copytree(TINY_MODEL, model, dirs_exist_ok=True)
        config = Path(model, "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 32768}))
        yield [stack.enter_context(serve(binary, model, "--threads", "1", *flags)) for _ in range(count)]


def tokens(seed: int, count: int, below: int = 400) -> list[int]:
    return random.Random(seed).choices(range(10, below), k=count)


def overhead(binary: str) -> None:
    with tiny_workers(binary, 1) as workers, route(binary, workers) as router:
        connections = [http.client.HTTPConnection(server.url.removeprefix("http://")) for server in (*workers, router)]
        for length in [32, 2048, 8192]:
            body = json.dumps(
                {"prompt": tokens(0, length), "max_tokens": 1, "ignore_eos": True, "stream": True}
            ).encode()
            times: list[list[float]] = [[], []]
            for _ in range(2000):
                for connection, own in zip(connections, times, strict=True):
                    start = time.perf_counter()
                    connection.request("POST", ROUTE, body)
                    assert b'"length"' in connection.getresponse().read()
                    own.append(1000 * (time.perf_counter() - start))
            direct, routed = map(statistics.median, times)
            print(f"{length} cached tokens: {direct:.2f} ms direct, {routed:.2f} ms routed, {routed - direct:.2f} more")


async def follow(router: Server, received: list[int]) -> None:
    host, port = router.url.removeprefix("http://").split(":")
    reader, writer = await asyncio.open_connection(host, port)
    request = {"prompt": [40], "max_tokens": 30000, "ignore_eos": True, "seed": 1, "return_token_ids": True}
    body = json.dumps(request | {"stream": True})
    writer.write(f"POST {ROUTE} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    while True:
        event = await reader.readuntil(b"\n\n")
        token = re.search(rb'"token_ids":\[(\d+)\]', event)
        assert token, event
        received.append(int(token[1]))


async def hold_streams(router: Server, victim: Server) -> None:
    replies: list[list[int]] = [[] for _ in range(STREAMS)]
    tasks = [asyncio.create_task(follow(router, reply)) for reply in replies]

    async def until_all_have(count: int) -> None:
        while min(map(len, replies)) < count:
            for ended in (await asyncio.wait(tasks, timeout=0.5))[0]:
                ended.result()
        open_streams = router.metric("flowrig_router_num_requests_running")
        print(
            f"{open_streams:.0f} streams have {count} tokens or more; router: {memory_mb(router.pid, 'VmHWM'):.0f} MB"
        )

    await until_all_have(20)
    os.kill(victim.pid, signal.SIGKILL)
    await until_all_have(max(map(len, replies)) + 50)
    longest = max(replies, key=len)
    assert all(reply == longest[: len(reply)] for reply in replies)
    moved = sum(router.metric(f"flowrig_router_{name}_total") for name in ["lost_workers", "handovers"])
    print(f"all have the same tokens, though {moved:.0f} have changed their worker")


def streams(binary: str) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    flags = ["--max-num-seqs", str(STREAMS), "--max-num-batched-tokens", str(2 * STREAMS)]
    with tiny_workers(binary, 2, *flags) as workers, route(binary, workers) as router:
        asyncio.run(hold_streams(router, workers[0]))


def cache(binary: str, trace: str) -> None:
    def scaled(line: dict[str, Any]) -> dict[str, Any]:
        prompt = [token for block in line["hash_ids"] for token in tokens(block, TRACE_BLOCK_TOKENS // TRACE_SCALE)]
        length, output = (max(1, line[key] // TRACE_SCALE) for key in ["input_length", "output_length"])
        return {"prompt": prompt[:length], "max_tokens": output, "ignore_eos": True}

    def run(count: int, policy: str) -> None:
        with tiny_workers(binary, count) as workers, route(binary, workers, "--policy", policy) as router:
            with ThreadPoolExecutor(4 * count) as clients:
                list(clients.map(lambda body: list(stream(router, ROUTE, body)), bodies))
            names = ["prefix_cache_hits_total", "prompt_tokens_total", "request_success_total"]
            hits, prompts, requests = ([worker.metric(name) for worker in workers] for name in names)
            peaks = [round(max(loads) / statistics.mean(loads), 2) for loads in (requests, prompts)]
            print(f"{count} workers, {policy}: hits {sum(hits) / sum(prompts):.3f}, peak requests and tokens {peaks}")

    bodies = [scaled(json.loads(line)) for line in Path(trace).read_text().splitlines()]
    for count in [2, 8]:
        for policy in ["round-robin", "dualmap"]:
            run(count, policy)


def run_mixed(name: str, router: Server) -> list[list[Any]]:
    def ask(index: int) -> tuple[list[float], list[Any]]:
        body = {"prompt": prompts[index], "max_tokens": SPLIT_OUTPUT, "seed": index, "ignore_eos": True, "logprobs": 0}
        times, choices = [time.perf_counter()], []
        for event in stream(router, ROUTE, body):
            times.append(time.perf_counter())
            choices.append(event["choices"])
        return times, choices

    lengths = SPLIT_PROMPTS * (SPLIT_REQUESTS // len(SPLIT_PROMPTS))
    random.Random(0).shuffle(lengths)
    prompts, start = [tokens(seed, length, 20000) for seed, length in enumerate(lengths)], time.perf_counter()
    with ThreadPoolExecutor(SPLIT_CLIENTS) as clients:
        replies = list(clients.map(ask, range(SPLIT_REQUESTS)))
    throughput = (sum(lengths) + SPLIT_REQUESTS * SPLIT_OUTPUT) / (time.perf_counter() - start)
    gaps = [1000 * (later - earlier) for times, _ in replies for earlier, later in pairwise(times[1:])]
    waits = [times[1] - times[0] for (times, _), length in zip(replies, lengths, strict=True) if length == max(lengths)]
    print(
        f"{name}: median gap {statistics.median(gaps):.0f} ms, p99 {statistics.quantiles(gaps, n=100)[-1]:.0f} ms",
        end="",
    )
    print(f"; {throughput:.0f} tokens/s; a long prompt waits a median of {statistics.median(waits):.1f} s", flush=True)
    return [choices for _, choices in replies]


def split(binary: str, *model: str) -> None:
    os.environ["FLOWRIG_CLUSTER_SECRET"] = os.urandom(16).hex()
    pinned = [["taskset", "--cpu-list", str(core)] for core in sorted(os.sched_getaffinity(0))[:2]]
    neither: list[list[str]] = [[], []]
    replies = []
    for cores, launchers in [("shared cores", neither), ("a core each", pinned)]:
        for name, roles in [("unsplit", neither), ("split", [["--role", "prefill"], ["--role", "decode"]])]:
            with ExitStack() as stack:
                starts = zip(roles, launchers, strict=True)
                workers = [stack.enter_context(serve(binary, *model, *role, launcher=how)) for role, how in starts]
                replies.append(run_mixed(f"{cores}, {name}", stack.enter_context(route(binary, workers))))
    assert all(other == replies[0] for other in replies)
    print("all tokens and log-probabilities are the same")


def main() -> None:
    match arguments(__doc__):
        case [binary, "overhead"]:
            overhead(binary)
        case [binary, "streams"]:
            streams(binary)
        case [binary, "cache", trace]:
            cache(binary, trace)
        case [binary, "split", model, *flags]:
            split(binary, model, *flags)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
