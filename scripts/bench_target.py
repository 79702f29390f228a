#!/usr/bin/env python3
"""Measures how well --target-tpot-ms protects an interactive stream, and what a backlog then gets.

bench_target.py FLOWRIG_BINARY MODEL [FLAGS FOR `flowrig serve`]

The target is three times the median gap of an idle server. One client streams replies throughout, long prompts arrive
at a steady rate, and 32 clients keep a backlog of low priority. The same load also meets a server with no target.
"""

import random
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise

from serving import Server, arguments, serve, stream

TARGET_IN_GAPS, BACKLOG_CLIENTS, BACKLOG_REQUESTS = 3, 32, 64
LONG_PROMPT, SECONDS_BETWEEN_LONG_PROMPTS = 1024, 15


def arrivals(server: Server, prompt: int, output: int, priority: int = 0) -> list[float]:
    tokens = [random.randrange(1000, 20000) for _ in range(prompt)]
    body = {"prompt": tokens, "max_tokens": output, "priority": priority, "temperature": 0, "ignore_eos": True}
    return [time.perf_counter() for _ in stream(server, "/v1/completions", body)]


def gaps_ms(times: list[float]) -> list[float]:
    return [1000 * (later - earlier) for earlier, later in pairwise(times)]


def backlog_throughput(server: Server) -> float:
    lengths = random.Random(0)
    sizes = [(lengths.randint(128, 384), lengths.randint(64, 192)) for _ in range(BACKLOG_REQUESTS)]
    start = time.perf_counter()
    with ThreadPoolExecutor(BACKLOG_CLIENTS) as clients:
        list(clients.map(lambda size: arrivals(server, size[0], size[1], priority=100), sizes))
    return sum(map(sum, sizes)) / (time.perf_counter() - start)


@dataclass
class Interactive:
    """The clients that run until the backlog is done."""

    server: Server
    done: threading.Event = field(default_factory=threading.Event)
    gaps: list[float] = field(default_factory=list)
    long_waits: list[float] = field(default_factory=list)

    def chat(self) -> None:
        while not self.done.is_set():
            self.gaps += gaps_ms(arrivals(self.server, 32, 192))

    def send_long_prompts(self) -> None:
        due = time.perf_counter() + SECONDS_BETWEEN_LONG_PROMPTS / 2
        while not self.done.wait(due - time.perf_counter()):
            start, times = time.perf_counter(), arrivals(self.server, LONG_PROMPT, 16)
            self.long_waits.append(times[0] - start)
            self.gaps += gaps_ms(times)
            due += SECONDS_BETWEEN_LONG_PROMPTS


def run_mixed(name: str, server: Server, target: float, alone: float) -> None:
    interactive = Interactive(server)
    clients: list[Callable[[], None]] = [interactive.chat, interactive.send_long_prompts]
    with ThreadPoolExecutor(len(clients)) as pool:
        running = [pool.submit(client) for client in clients]
        try:
            throughput = backlog_throughput(server)
        finally:
            interactive.done.set()
        for client in running:
            client.result()
    p99, waits = statistics.quantiles(interactive.gaps, n=100)[-1], interactive.long_waits
    print(f"{name}: median gap {statistics.median(interactive.gaps):.1f} ms, p99 {p99:.1f} ms", end="")
    print(f" ({p99 / target:.2f} of the target); backlog {throughput:.0f} tokens/s ({throughput / alone:.0%})", end="")
    print(f"; {len(waits)} long prompts waited at most {max(waits, default=0):.1f} s", flush=True)


def main() -> None:
    command = arguments(__doc__)
    with serve(*command) as server:
        gap = statistics.median(gaps_ms(arrivals(server, 32, 192)))
        target, alone = TARGET_IN_GAPS * gap, backlog_throughput(server)
        print(f"idle gap {gap:.1f} ms, target {target:.1f} ms, backlog alone {alone:.0f} tokens/s", flush=True)
        run_mixed("no target", server, target, alone)
    with serve(*command, "--target-tpot-ms", f"{target:.2f}") as server:
        run_mixed("target", server, target, alone)


if __name__ == "__main__":
    main()
