#!/usr/bin/env python3
"""Runs the standard workloads on flowrig and its peers, and prints the table of docs/performance.md.

The first run installs the peers, which needs uv, a C++ compiler, make and 20 GB. `flowrig bench --url` drives them all.
"""

import argparse
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from chart import Table, cell, svg
from setups import SERVERS, Command, Setup

START_SECONDS = 900
# The context that each workload needs, rounded up as llama.cpp does.
WORKLOADS = {"batch": 768, "prefix": 2304, "long": 4352, "single": 256}
MODELS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_ready(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


@contextmanager
def started(command: Command, url: str, log: Path) -> Iterator[None]:
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not is_ready(url):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the server did not start; see {log}")
            time.sleep(0.5)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def measure(setup: Setup, name: str, server: Command, options: argparse.Namespace) -> dict[str, float]:
    """Leaves out what took too long. Each workload has new prompts, so only a stopped server is started again."""
    rates, left, url = {}, list(options.workloads), f"http://127.0.0.1:{setup.port}"
    while left:
        with started(server, url, setup.folder / f"{name}.log"), suppress(subprocess.TimeoutExpired):
            while left:
                workload = left.pop(0)
                bench = [setup.flowrig, "bench", "--url", url, "--workload", workload, "--json"]
                [figures] = json.loads(subprocess.check_output(bench, timeout=options.seconds))["workloads"]
                rates[workload] = figures["output_throughput" if workload == "single" else "total_token_throughput"]
    print(f"{setup.model}, {name}: {rates}", file=sys.stderr)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="a release build of flowrig")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["batch", "single"])
    parser.add_argument("--runs", type=int, default=1, help="for the median; 0 only installs")
    parser.add_argument("--seconds", type=float, default=600, help="after which a workload is stopped")
    parser.add_argument("--folder", type=Path, default=Path("target/peers"), help="for the peers and their logs")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    context = max(WORKLOADS[workload] for workload in options.workloads)
    setups = [Setup(options.binary, model, options.folder.resolve(), free_port(), context) for model in options.models]
    options.folder.mkdir(parents=True, exist_ok=True)
    # Everything is installed and converted before anything is timed.
    commands = [(setup, name, SERVERS[name][1](setup)) for setup in setups for name in options.servers]
    if options.runs < 1:
        return

    runs: list[list[dict[str, float]]] = [[] for _ in commands]
    for _ in range(options.runs):
        for own, (setup, name, command) in zip(runs, commands, strict=True):
            own.append(measure(setup, name, command, options))
    table: Table = {}
    for own, (setup, name, _) in zip(runs, commands, strict=True):
        for workload in options.workloads:
            column = table.setdefault(f"{Path(setup.model).name}: {workload}", {})
            column[SERVERS[name][0]] = statistics.median_low(run.get(workload, 0) for run in own) or None
    print("| Server |", " | ".join(table), "|")
    print("|---" * (len(table) + 1) + "|")
    for server in (SERVERS[name][0] for name in options.servers):
        print(f"| {server} |", " | ".join(cell(column[server]) for column in table.values()), "|")
    if options.chart:
        options.chart.write_text(svg(table))


if __name__ == "__main__":
    main()
