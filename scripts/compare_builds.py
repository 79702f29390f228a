#!/usr/bin/env python3
"""Checks that two flowrig binaries give the same tokens, logprobs and fingerprints, and quantize to the same files.

It serves every fixture, or else the models that are named, in each format of weights and caches, on the CPU, on a GPU
and on ranks. Numbers are compared as the text of the replies, which is exact. What the old binary refuses, the new one
must refuse in the same words, unless it is a new family. A GPU needs a driver, and ranks need `mpiexec` on the path.
"""

import argparse
import hashlib
import json
import random
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving import NotStarted, Server, launch

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "fixtures"

# Linear layers and attention do not meet within an operation, so each format of weights takes one of the caches'.
CPU_FORMATS = {
    "own": "",
    "f32": "--dtype float32 --kv-cache-dtype float32",
    "f16": "--dtype float16 --kv-cache-dtype float16",
    "bf16": "--dtype bfloat16 --kv-cache-dtype bfloat16",
    "int8": "-q int8 --kv-cache-dtype int8",
    "int4": "-q int4 --kv-cache-dtype int4",
}
WEIGHT_FORMATS = {"own": "", "int8": "-q int8", "int4": "-q int4"}
# Each place has its number of ranks, its flags and its formats.
PLACES = {
    "cpu": (1, "--device cpu", CPU_FORMATS),
    "gpu": (1, "--device gpu", WEIGHT_FORMATS),
    "tp2": (2, "--device cpu -tp 2", WEIGHT_FORMATS),
    "tp3": (3, "--device cpu -tp 3", WEIGHT_FORMATS),
    "pp2": (2, "--device cpu -pp 2", WEIGHT_FORMATS),
    "ep2": (2, "--device cpu --enable-expert-parallel", WEIGHT_FORMATS),
    "gpu-tp2": (2, "--device gpu -tp 2", {"own": ""}),
}
QUANTIZATIONS = {
    "int8": ["-q", "int8"],
    "int4": ["-q", "int4", "--calibration-tokens", "512"],
    "int4-text": ["-q", "int4", "--calibration-tokens", "512", "--calibration", str(ROOT / "LICENSE")],
}
# Every fixture has these ids, and room for the long prompt, which takes several steps and fills every window.
TOKEN_IDS = range(3, 96)
LONG_PROMPT = 200
LONG_PROMPT_OF_NAMED_MODELS = 700
SETTINGS = "--max-num-batched-tokens 96 --threads 1"
SAMPLING = {"seed": 7, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.2, "frequency_penalty": 0.3}

Answers = dict[str, Any]


@dataclass
class Case:
    name: str
    model: str
    is_fixture: bool
    # A case with no ranks runs `flowrig quantize` in place of a server.
    ranks: int
    flags: list[str]


def with_tokenizer(gguf: bytes) -> bytes:
    """Gives a GGUF file that has no tokenizer a vocabulary of placeholders, without which it cannot be served."""
    uint32, float32, string, array, key_count_at, alignment = 4, 6, 8, 9, 16, 32

    def text(value: str) -> bytes:
        return struct.pack("<Q", len(value)) + value.encode()

    def entry(key: str, kind: int, value: bytes) -> bytes:
        return text(key) + struct.pack("<I", kind) + value

    def tokenizer_list(key: str, kind: int, items: list[bytes]) -> bytes:
        return entry(f"tokenizer.ggml.{key}", array, struct.pack("<IQ", kind, len(items)) + b"".join(items))

    before = entry("tokenizer.ggml.model", string, text("none"))
    if before not in gguf:
        return gguf
    count = TOKEN_IDS.stop
    entries = [
        entry("tokenizer.ggml.model", string, text("llama")),
        entry("tokenizer.ggml.bos_token_id", uint32, struct.pack("<I", 1)),
        tokenizer_list("tokens", string, [text(f"t{index}") for index in range(count)]),
        tokenizer_list("token_type", uint32, [struct.pack("<I", 1)] * count),
        tokenizer_list("scores", float32, [struct.pack("<f", 0)] * count),
    ]
    # The tensors must stay aligned.
    growth = len(b"".join(entries) + entry("padding", string, text(""))) - len(before)
    entries.append(entry("padding", string, text(" " * (-growth % alignment))))
    changed = bytearray(gguf.replace(before, b"".join(entries), 1))
    changed[key_count_at] += len(entries) - 1
    return bytes(changed)


def fixtures(scratch: Path) -> Iterator[tuple[str, str]]:
    """Yields each fixture's name and path. One that has no tokenizer is copied, and the copy gets one."""
    for config in sorted(FIXTURES.rglob("config.json")):
        name, folder = str(config.parent.relative_to(FIXTURES)), config.parent
        if not (folder / "tokenizer.json").exists():
            folder = shutil.copytree(folder, scratch / name)
            shutil.copy(FIXTURES / "chat-bf16" / "tokenizer.json", folder)
        yield name, str(folder)
    for file in sorted((FIXTURES / "gguf").glob("*.gguf")):
        (scratch / file.name).write_bytes(with_tokenizer(file.read_bytes()))
        if not re.search("blocks|00002-of", file.name):
            yield f"gguf/{file.name}", str(scratch / file.name)


def cases(name: str, model: str, is_fixture: bool) -> Iterator[Case]:
    for place, (ranks, flags, formats) in PLACES.items():
        for format_name, format_flags in formats.items():
            memory = "8M" if is_fixture else "256M"
            all_flags = f"{flags} {format_flags} {SETTINGS} --kv-cache-memory-bytes {memory}".split()
            yield Case(f"{name} {place} {format_name}", model, is_fixture, ranks, all_flags)
    for format_name, arguments in QUANTIZATIONS.items():
        yield Case(f"{name} quantize {format_name}", model, is_fixture, 0, arguments)


def complete(server: Server, body: dict[str, Any]) -> Any:
    body = {"logprobs": 3, "max_tokens": 12, "ignore_eos": True, "return_tokens_as_token_ids": True, **body}
    with urllib.request.urlopen(f"{server.url}/v1/completions", json.dumps(body).encode(), timeout=1800) as response:
        return json.load(response, parse_float=str)


def ask(server: Server, long_prompt: int) -> Answers:
    tokens = random.Random(0).choices(TOKEN_IDS, k=long_prompt)
    requests: Answers = {
        "prompt logprobs": {"prompt": tokens[:70], "echo": True, "max_tokens": 0},
        "greedy": {"prompt": [tokens[5:6], tokens[9:30]], "temperature": 0},
        "sampled": {"prompt": tokens[:40], "n": 2, "temperature": 0.9, "presence_penalty": 0.5, **SAMPLING},
        "long prompt": {"prompt": tokens, "temperature": 0},
    }
    answers = {}
    for name, body in requests.items():
        reply = complete(server, body)
        answers[name] = [choice["logprobs"] for choice in reply["choices"]]
        answers["system_fingerprint"] = reply["system_fingerprint"]
    return answers


def serve_and_ask(binary: str, case: Case) -> Answers:
    launcher = ["mpiexec", "-n", str(case.ranks)] if case.ranks > 1 else []
    with launch([*launcher, binary, "serve", case.model, "--port", "0", *case.flags], quiet=True) as server:
        return ask(server, LONG_PROMPT if case.is_fixture else LONG_PROMPT_OF_NAMED_MODELS)


def quantize(binary: str, case: Case) -> Answers:
    with tempfile.TemporaryDirectory() as folder:
        command = [binary, "quantize", case.model, "-o", folder, "--threads", "1", *case.flags]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode:
            raise NotStarted(run.stderr)
        # The order of the keys in a JSON file means nothing.
        files = Path(folder).iterdir()
        return {
            file.name: json.loads(file.read_text()) if file.suffix == ".json" else digest_of(file) for file in files
        }


def answers_of(binary: str, case: Case) -> Answers:
    try:
        return serve_and_ask(binary, case) if case.ranks else quantize(binary, case)
    except NotStarted as refusal:
        # Ranks write in any order, and a copied fixture's path changes from run to run.
        errors = re.findall(r"(?:error:|ERROR|panicked) .*", refusal.log.replace(case.model, "MODEL"))
        return {"refusal": min((re.sub(r"rank \d+", "a rank", error) for error in errors), default=refusal.log)}
    except OSError as error:
        return {"failure": f"{binary}: {error}"}


def cached_answers_of(binary: str, case: Case, cache: Path | None) -> Answers:
    if cache is None:
        return answers_of(binary, case)
    file = cache / re.sub(r"[^\w.-]", "_", f"{case.name}.json")
    if file.exists():
        return dict(json.loads(file.read_text()))
    answers = answers_of(binary, case)
    if "failure" not in answers:
        file.write_text(json.dumps(answers))
    return answers


def first_difference(old: Any, new: Any, path: str = "") -> str | None:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        pairs = [(key, old[key], new[key]) for key in old]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = list(zip(range(len(old)), old, new, strict=True))
    else:
        return None if old == new else f"{path or '/'} was {str(old):.300} and is {str(new):.300}"
    return next(filter(None, (first_difference(before, after, f"{path}/{key}") for key, before, after in pairs)), None)


def verdict(old: Answers, new: Answers) -> str:
    if "model_type" in old.get("refusal", "") and "failure" not in new:
        return "new family"
    if difference := first_difference(old, new) or new.get("failure"):
        return f"DIFFERENT: {difference}"
    return f"both refuse: {old['refusal']:.100}" if "refusal" in old else "same"


def digest_of(*files: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("models", nargs="*", help="real models to compare in place of the fixtures")
    parser.add_argument(
        "--only", default="", help="a regular expression for the cases, such as 'qwen.* (cpu|tp2) int8'"
    )
    parser.add_argument("--cache", type=Path, help="a folder that keeps the old binary's answers on this machine")
    parser.add_argument("--jobs", type=int, default=1, help="how many cases run at once")
    args = parser.parse_args()
    cache = args.cache and args.cache / digest_of(args.old, Path(__file__))
    if cache:
        cache.mkdir(parents=True, exist_ok=True)

    def compare(case: Case) -> str:
        old = cached_answers_of(str(args.old.resolve()), case, cache)
        result = verdict(old, answers_of(str(args.new.resolve()), case))
        print(f"{case.name}: {result}", flush=True)
        return result.partition(":")[0]

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        models = [(model, model) for model in args.models] or list(fixtures(Path(scratch)))
        every_case = (case for name, model in models for case in cases(name, model, not args.models))
        results = list(pool.map(compare, (case for case in every_case if re.search(args.only, case.name))))
    print(", ".join(f"{results.count(result)} {result}" for result in sorted(set(results))))
    sys.exit("DIFFERENT" in results or "same" not in results)


if __name__ == "__main__":
    main()
