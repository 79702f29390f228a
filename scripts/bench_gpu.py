#!/usr/bin/env python3
"""Checks and measures flowrig on an NVIDIA GPU, beside PyTorch at the same shapes. It needs no model and no network.

bench_gpu.py FLOWRIG_BINARY [PART ...] [--out FOLDER] [--workload LIST] [--flags FLAGS] [--stretch FACTOR]
             [--nano-batches on|off]

Each part has a time limit, and a failure does not stop the rest. FOLDER gets bench_gpu.json and bench_gpu.log.
"""

import argparse
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

Json = dict[str, Any]

COMMON = {"dtype": "bfloat16", "head_dim": 128, "max_position_embeddings": 8192, "rope_theta": 500000}
LLAMA_8B = COMMON | {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN_30B = COMMON | {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144}
QWEN_30B |= {"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "norm_topk_prob": True}
QWEN_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN_3_5 = COMMON | {"vocab_size": 248320, "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
QWEN_3_5 |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
QWEN_3_5 |= {"linear_conv_kernel_dim": 4}
QWEN_27B = QWEN_3_5 | {"model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408}
QWEN_27B |= {"num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}
QWEN_35B = QWEN_3_5 | {"model_type": "qwen3_5_moe_text", "hidden_size": 2048, "shared_expert_intermediate_size": 512}
QWEN_35B |= {"num_hidden_layers": 40, "num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_value_heads": 32}
QWEN_35B |= {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
CONFIGS = {"llama-8b": LLAMA_8B, "qwen-30b": QWEN_30B, "qwen3.5-27b": QWEN_27B, "qwen3.5-35b": QWEN_35B}

# Each benchmark has its config, its flags and its workloads.
BENCHMARKS = {
    "bf16": ("llama-8b", "--device cuda", "single,batch:8,batch:64,long,saturate"),
    "int8": ("llama-8b", "--device cuda -q int8", "single,batch:256"),
    "int4": ("llama-8b", "--device cuda -q int4", "single,batch:64"),
    "experts": ("qwen-30b", "--device cuda", "single,batch:128"),
    "delta": ("qwen3.5-27b", "--device cuda", "single,batch:16,long"),
    # In bf16, this model would leave a GPU of 80 GB no room for the states of a batch.
    "delta_experts": ("qwen3.5-35b", "--device cuda -q int8", "single,batch:64,long"),
    "wgpu": ("llama-8b", "--device gpu --kv-cache-memory-bytes 2G --requests 1", "single"),
    "cpu": ("llama-8b", "--device cpu -q int4 --requests 1", "single"),
}
# The most seconds for each part, in the order in which they run. All together also stay within TOTAL_SECONDS.
LIMITS = {"torch": 50, "check": 90, "sanitizer": 60, "tuner": 90}
LIMITS |= {"bf16": 150, "int8": 70, "int4": 70, "experts": 90, "delta": 120, "delta_experts": 120}
LIMITS |= {"wgpu": 60, "cpu": 60}
TOTAL_SECONDS = 470
SANITIZED_CASES = {"memcheck": "plain,odd,experts-awq,sinks-mxfp4,convolution,delta"}
SANITIZED_CASES |= {"racecheck": "plain,experts-int8,delta"}
# At most so many checks run at once, since each process takes some of the GPU's memory for its CUDA context.
PARALLEL_CHECKS = 8
TUNED_CASES = "large-bf16,large-int8,large-int4"

# The inputs and outputs of the 8B model's linear layers.
LAYERS = {"qkv": (4096, 6144), "output": (4096, 4096), "gate_up": (4096, 28672), "down": (14336, 4096)}
ROWS = (1, 16, 64, 256, 1024, 4096)
# The numbers of sequences, of queries in each and of keys in each.
ATTENTIONS = ((1, 1, 128), (1, 1, 4096), (64, 1, 320), (1024, 1, 320), (8, 256, 256), (1, 4096, 4096))
# A timing goes through at least this many bytes of weights or of KV, so that none stays in the L2 cache.
ROTATED_BYTES = 256 << 20


def torch_figures() -> Iterator[Json]:
    import torch

    def random(*shape: int) -> Any:
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)

    def timed(name: str, calls: list[Callable[[], Any]], moved: int, operations: int) -> Json:
        """Replays the calls as one CUDA graph, and takes the median of five replays."""
        calls[0]()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in calls:
                call()
        graph.replay()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        seconds = sorted(a.elapsed_time(b) for a, b in itertools.pairwise(events))[2] / 1e3 / len(calls)
        return {"name": name, "us": 1e6 * seconds, "tb_s": moved / seconds / 1e12, "tops": operations / seconds / 1e12}

    def copies(size: int) -> range:
        return range(min(ROTATED_BYTES // size + 2, 512))

    source = random(1 << 30)
    yield timed("copy", [partial(torch.empty_like(source).copy_, source)], 2 * source.nbytes, 0)
    for layer, (inputs, outputs) in LAYERS.items():
        size = 2 * inputs * outputs
        weights = [random(outputs, inputs) for _ in copies(size)]
        for rows in ROWS:
            product = partial(torch.mm, random(rows, inputs), out=random(rows, outputs))
            calls: list[Callable[[], Any]] = [partial(product, own.t()) for own in weights]
            yield timed(f"{layer} {rows}", calls, size, rows * size)
    for sequences, queries, keys in ATTENTIONS:
        attend = torch.nn.functional.scaled_dot_product_attention
        attend = partial(attend, random(sequences, 32, queries, 128), is_causal=queries > 1, enable_gqa=True)
        size = 4 * sequences * 8 * keys * 128
        calls = [partial(attend, *random(2, sequences, 8, keys, 128)) for _ in copies(size)]
        pairs = sequences * queries * (2 * keys - queries + 1) // 2
        yield timed(f"sdpa {sequences}x{queries}x{keys}", calls, size, 4 * pairs * 32 * 128)


class Parts:
    """Each part returns its results, with `ok` and with `lines` for the table."""

    def __init__(self, options: argparse.Namespace, configs: Path) -> None:
        self.options = options
        self.configs = configs
        self.log = options.out / "bench_gpu.log"
        self.deadline = 0.0

    def run(self, command: list[str], **variables: str) -> tuple[Json, str, str]:
        """Runs a command until the part's deadline. Returns how it ended, and its output and its log until then."""
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                environment = os.environ | variables
                process = subprocess.Popen(command, stdout=output, stderr=log, env=environment, start_new_session=True)
            except OSError as error:
                return {"ok": False, "lines": [str(error)]}, "", ""
            try:
                status = f"exit status {process.wait(max(self.deadline - time.monotonic(), 0))}"
            except subprocess.TimeoutExpired:
                status = "stopped at the time limit"
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            log.seek(0)
            text, logged = output.read(), log.read()
        with self.log.open("a") as file:
            file.write(f"\n$ {shlex.join(command)}\n{logged}{status}\n")
        ok = process.returncode == 0
        return {"ok": ok, "lines": [] if ok else [status, *logged.splitlines()[-3:]]}, text, logged

    def checking(self, *flags: str) -> list[str]:
        return [self.options.binary, "devices", "--check", "--json", "--device", self.options.device, *flags]

    def torch(self) -> Json:
        result, text, _ = self.run([sys.executable, __file__, "--torch-only"])
        figures = result["figures"] = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
        for kind, group in itertools.groupby(figures, lambda one: one["name"].split()[0]):
            cells = ("{name}: {us:.1f} us {tb_s:.2f} TB/s {tops:.0f} TF".format(**one) for one in group)
            result["lines"].append(f"{kind:<8}" + " |".join(cell.removeprefix(kind) for cell in cells))
        return result

    def check(self, *flags: str) -> Json:
        result, text, logged = self.run(self.checking(*flags))
        result |= json.loads(text or "{}")
        lines = logged.splitlines()
        passed, failed = (sum(line.startswith(word) for line in lines) for word in ("ok ", "FAILED "))
        failures = [line for line in lines if line.startswith(("FAILED ", "    "))]
        result["lines"] = [f"{passed} cases pass, {failed} fail", *failures[:12], *result["lines"][:1]]
        result["lines"] += [] if result["ok"] or failures else lines[-3:]
        if "a kernel has faulted" in logged:
            alone = result["alone"] = self.check_each(lines, "--tune" in flags)
            guilty = [line for own in alone for line in own]
            summary = f"of the {len(alone)} that fail, {sum(map(bool, alone))} also fail in a process of their own"
            result["lines"][1:] = [summary, *guilty[:12]]
        return result

    def check_each(self, lines: list[str], tunes: bool) -> list[list[str]]:
        """Repeats each failed case by itself, since a fault fails all later cases too. Returns the failures of each."""

        def repeat(line: str) -> list[str]:
            _, case, _, configuration, *_ = line.split()
            flags = ["--case", case, "--configuration", configuration, "--threads", "1"] + ["--tune"] * tunes
            result, _, logged = self.run(self.checking(*flags))
            failures = [own for own in logged.splitlines() if own.startswith(("FAILED ", "    "))]
            return failures or [f"{case}, configuration {configuration}: {own}" for own in result["lines"][:1]]

        with ThreadPoolExecutor(PARALLEL_CHECKS) as pool:
            return list(pool.map(repeat, (line for line in lines if line.startswith("FAILED "))))

    def tuner(self) -> Json:
        """Checks the tiles that the tuner takes. Each benchmark then tunes for its own model as it loads."""
        return self.check("--tune", "--configuration", "0", "--case", TUNED_CASES)

    def sanitizer(self) -> Json:
        def sanitize(tool: str) -> Json:
            wrapper = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--print-limit", "20"]
            flags = ["--configuration", "0", "--case", SANITIZED_CASES[tool]]
            # These tools slow a kernel down so much that it could count as hung.
            result, text, logged = self.run(wrapper + self.checking(*flags), FLOWRIG_CUDA_TIMEOUT="3600")
            findings = result["findings"] = [line for line in text.splitlines() if line.startswith("=====")]
            passed = sum(line.startswith("ok ") for line in logged.splitlines())
            lines = [f"{passed} cases pass", *result["lines"][:1], *findings[1:4], *findings[4:][-1:]]
            return result | {"lines": [f"{tool}: {line}" for line in lines]}

        with ThreadPoolExecutor() as pool:
            results = dict(zip(SANITIZED_CASES, pool.map(sanitize, SANITIZED_CASES), strict=True))
        lines = [line for result in results.values() for line in result.pop("lines")]
        return {"ok": all(result["ok"] for result in results.values()), "lines": lines} | results

    def bench(self, name: str) -> Json:
        config, flags, workloads = BENCHMARKS[name]
        command = [self.options.binary, "bench", str(self.configs / f"{config}.json"), "--load-format", "dummy"]
        command += ["--json", "--workload", self.options.workload or workloads]
        # The log then has the tuner's timings.
        result, text, logged = self.run(command + shlex.split(f"{flags} {self.options.flags}"), FLOWRIG_LOG="debug")
        result |= json.loads(text or "{}")
        if machine := result.get("machine"):
            rates = [f"{key} {rate:.0f}" for key, rate in machine.items() if key.endswith(("_gops", "_gb_s")) and rate]
            result["lines"].append(", ".join(rates))
        else:
            result["lines"] += [line for line in logged.splitlines() if "tokens/s" in line]
        result["lines"] += [describe(one) for one in result.get("workloads", []) if "skipped" not in one]
        return result


def describe(workload: Json) -> str:
    text = (
        "{name:<10}{total_token_throughput:8.0f} tokens/s,{output_throughput:8.1f} output, gap {median_itl_ms:.2f} ms"
    )
    text += ", {share_of_limit:.0%} of the limit ({bound_by})"
    text += ", {share_of_nanoflow_bound:.0%} of NanoFlow's" if "nanoflow_bound" in workload else ""
    return text.format(**workload)


def main() -> None:
    if sys.argv[1:] == ["--torch-only"]:
        for figure in torch_figures():
            print(json.dumps(figure), flush=True)
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(LIMITS)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path(), metavar="FOLDER")
    parser.add_argument("--device", default="cuda", help="what the checks run on")
    parser.add_argument("--workload", help="replaces the workloads of every benchmark")
    parser.add_argument("--flags", default="", help="more flags for every benchmark, as --flags='--requests 8'")
    parser.add_argument("--nano-batches", choices=["on", "off"], help="splits every step or none (default: as tuned)")
    parser.add_argument("--stretch", type=float, default=1, help="multiplies the time limits")
    options = parser.parse_intermixed_args()
    if unknown := set(options.parts) - set(LIMITS):
        parser.error(f"there is no part {min(unknown)}; use {', '.join(LIMITS)}")
    if options.nano_batches:
        os.environ["FLOWRIG_CUDA_NANO_BATCHES"] = str(int(options.nano_batches == "on"))
    options.out.mkdir(parents=True, exist_ok=True)

    results: Json = {}
    end = time.monotonic() + options.stretch * TOTAL_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        for name, config in CONFIGS.items():
            Path(folder, f"{name}.json").write_text(json.dumps(config))
        parts = Parts(options, Path(folder))
        parts.log.write_text("")
        for name in options.parts or LIMITS:
            start = time.monotonic()
            parts.deadline = min(start + options.stretch * LIMITS[name], end)
            try:
                result = parts.bench(name) if name in BENCHMARKS else getattr(parts, name)()
            except (KeyError, TypeError, ValueError) as error:
                result = {"ok": False, "lines": [f"its output cannot be read: {error!r}"]}
            results[name] = result | {"seconds": time.monotonic() - start}
            (options.out / "bench_gpu.json").write_text(json.dumps(results, indent=1))
            print(f"{name} has ended after {results[name]['seconds']:.0f} s", flush=True)

    for name, result in results.items():
        print(f"\n{name}: {'ok' if result['ok'] else 'FAILED'}, {result['seconds']:.0f} s")
        for line in result["lines"]:
            print(f"  {line:.320}")
    sys.exit(not all(result["ok"] for result in results.values()))


if __name__ == "__main__":
    main()
