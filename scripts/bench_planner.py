#!/usr/bin/env python3
"""Calibrates the planner with one run of `flowrig bench`, and compares its throughput with that of further runs.

bench_planner.py FLOWRIG_BINARY MODEL [--other MODEL] [--runs N] [-q int8]
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

RATE = "total_token_throughput"


def figures(*command: str) -> Any:
    return json.loads(subprocess.run([*command, "--json"], check=True, stdout=subprocess.PIPE).stdout)


def bench(binary: str, *flags: str) -> dict[str, float]:
    return {one["name"]: one[RATE] for one in figures(binary, "bench", *flags)["workloads"] if RATE in one}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--other", action="append", default=[], help="predicted with the same calibration")
    parser.add_argument("--runs", type=int, default=3)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        catalog = ["--catalog", str(Path(folder) / "catalog.toml")]
        fitted = bench(options.binary, options.model, *flags, *catalog)
        for model in [options.model, *options.other]:
            runs = [bench(options.binary, model, *flags) for _ in range(options.runs)]
            for name in runs[0]:
                device = ["--gpu", "this-machine", "--workload", name]
                simulated = figures(options.binary, "simulate", model, *flags, *catalog, *device)[RATE]
                measured = [run[name] for run in runs]
                own = f", {simulated / fitted[name] - 1:+.1%} from the fitted run" if model == options.model else ""
                error = simulated / statistics.median(measured) - 1
                shown = ", ".join(f"{rate:.1f}" for rate in measured)
                line = f"{model} {name}: {simulated:.1f} tokens/s, {error:+.1%} from the median of {shown}{own}"
                print(line, flush=True)


if __name__ == "__main__":
    main()
