"""Checks structured output without a model: random replies under each schema must pass the `jsonschema` package.

cargo build --release --example walk
python scripts/check_constraints.py target/release/examples/walk random
python scripts/check_constraints.py target/release/examples/walk folder jsonschemabench/data --count 500
python scripts/check_constraints.py target/release/examples/walk costly
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import jsonschema

from costly_constraints import costly_constraints
from random_schemas import random_schema

FIXTURE = Path(__file__).parent.parent / "fixtures/chat-bf16/tokenizer.json"
MAX_CPU_SECONDS = 2
MAX_MEGABYTES = 256


def exact_multiple_of(validator: Any, divisor: float, value: Any, _: Any) -> Iterator[jsonschema.ValidationError]:
    """Replaces the package's `multipleOf`, which divides doubles and so denies that 0.07 is a multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(divisor)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {divisor}")


def distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return dict(pairs)


def fault(schema: Any, text: str) -> str | None:
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    validator = jsonschema.validators.extend(kind, {"multipleOf": exact_multiple_of})  # type: ignore[no-untyped-call]
    try:
        value = json.loads(text, object_pairs_hook=distinct_keys)
        validator(schema, format_checker=kind.FORMAT_CHECKER).validate(value)
    except jsonschema.ValidationError as error:
        return f"{error.json_path}: {error.message[:200]}"
    except ValueError as error:
        return str(error)
    return None


def check_schemas(command: list[str], schemas: dict[str, Any], replies: int, least_accepted: float) -> bool:
    lines = "".join(json.dumps({"json": schema, "replies": replies}) + "\n" for schema in schemas.values())
    output = subprocess.run(command, input=lines.encode(), stdout=subprocess.PIPE, check=True).stdout
    counts: Counter[str] = Counter()
    milliseconds: list[float] = []
    for (name, schema), line in zip(schemas.items(), output.splitlines(), strict=True):
        result = json.loads(line)
        counts["refused" if "refusal" in result else "accepted"] += 1
        if "refusal" in result:
            print(f"refused {name}: {result['refusal'][:200]}")
        for reply in result.get("replies", []):
            milliseconds += reply["mask_ms"]
            ending, problem = reply["ending"], reply["ending"]
            if ending == "finished":
                try:
                    problem = fault(schema, reply["text"])
                    ending = "invalid" if problem else "valid"
                except Exception as error:  # noqa: BLE001 - The validator cannot read every schema, in many ways.
                    ending, problem = "not checked", repr(error)[:200]
            elif ending != "cut":
                ending = "failed"
            counts[ending] += 1
            if ending not in ("valid", "cut"):
                print(f"{ending} {name}: {problem}: {reply['text'][-200:]!r}")
    percentiles = statistics.quantiles(milliseconds, n=100)
    print(
        dict(counts), f"masks: median {percentiles[49]:.2f} ms, p99 {percentiles[98]:.2f}, most {max(milliseconds):.0f}"
    )
    is_exercised = counts["accepted"] >= least_accepted * len(schemas) and counts["valid"] > 9 * counts["cut"]
    return is_exercised and not counts["invalid"] and not counts["failed"]


def measure(command: list[str], case: dict[str, Any]) -> tuple[float, float, dict[str, Any]]:
    """Returns the CPU seconds and megabytes of a process that handles one case, and its result."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin
        assert process.stdout
        process.stdin.write(json.dumps(case).encode() + b"\n")
        process.stdin.flush()
        result = json.loads(process.stdout.readline())
        status = Path(f"/proc/{process.pid}/status").read_text()
        ticks = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
    kilobytes = int(status.split("VmHWM:")[1].split()[0])
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), kilobytes / 1024, result


def check_costs(command: list[str], only: str) -> bool:
    idle_seconds, idle_megabytes, _ = measure(command, {"regex": "a"})
    is_bounded = True
    for name, case in costly_constraints().items():
        if only not in name:
            continue
        seconds, megabytes, result = measure(command, case)
        seconds, megabytes = seconds - idle_seconds, megabytes - idle_megabytes
        is_bounded &= seconds <= MAX_CPU_SECONDS and megabytes <= MAX_MEGABYTES
        outcome = result.get("refusal")
        if outcome is None:
            reply = measure(command, case | {"replies": 1})[2]["replies"][0]
            outcome = f"{len(reply['mask_ms'])} masks of at most {max(reply['mask_ms']):.0f} ms: {reply['ending']}"
        print(f"{name:40} {seconds:5.2f} s {megabytes:4.0f} MB  {outcome[:100]}", flush=True)
    return is_bounded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("walk", help="the built example")
    parser.add_argument("check", choices=["random", "folder", "costly"])
    parser.add_argument("which", nargs="?", default="", help="a folder of schemas, or a part of costly cases' names")
    parser.add_argument("--count", type=int, default=500, help="how many schemas")
    parser.add_argument("--replies", type=int, default=4, help="how many replies for each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokenizer", default=str(FIXTURE))
    parser.add_argument("--end-token", default="<|im_end|>")
    arguments = parser.parse_args()
    command, generator = [arguments.walk, arguments.tokenizer, arguments.end_token], random.Random(arguments.seed)
    if arguments.check == "costly":
        has_passed = check_costs(command, arguments.which)
    elif arguments.check == "folder":
        paths = generator.sample(sorted(Path(arguments.which).rglob("*.json")), arguments.count)
        schemas = {str(path): json.loads(path.read_bytes()) for path in paths}
        has_passed = check_schemas(command, schemas, arguments.replies, least_accepted=0.96)
    else:
        # Random demands often contradict each other, and such a schema is rightly refused.
        schemas = {json.dumps(schema): schema for schema in (random_schema(generator) for _ in range(arguments.count))}
        has_passed = check_schemas(command, schemas, arguments.replies, least_accepted=0.7)
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
