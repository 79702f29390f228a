#!/usr/bin/env python3
"""Counts the `vllm serve` commands that get past flowrig's flags, and prints why the others do not.

Each line of the file is an object whose "flags" are a list of words. They are given to `flowrig serve` with a model
that does not exist, so a command is past the flags if its error is about that model. Nothing is downloaded.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

REQUIRED_SHARE = 0.8
USAGE_ERROR = 2


def refusals(binary: Path, model: str, flags: list[str]) -> list[str]:
    """Returns a line for each flag that is refused."""
    # The server takes its port before it opens the model.
    command = [str(binary), "serve", model, *flags, "--host", "127.0.0.1", "--port", "0"]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, check=False)
    error = ended.stderr.partition("error: ")[2]
    if ended.returncode != USAGE_ERROR and model in error:
        return []
    lines = [line.strip() for line in error.splitlines() if line.strip()]
    return lines[1:] or lines or [f"exit status {ended.returncode} without an error"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("commands", type=Path)
    options = parser.parse_args()
    commands = [json.loads(line)["flags"] for line in options.commands.read_text().splitlines() if line.strip()]
    if not commands:
        sys.exit(f"{options.commands} has no commands")
    with tempfile.TemporaryDirectory() as folder:
        results = [refusals(options.binary.resolve(), f"{folder}/absent", flags) for flags in commands]
    for reason, count in Counter(reason for reasons in results for reason in reasons).most_common():
        print(f"{count:4} {reason}")
    passed = results.count([])
    print(f"{passed} of {len(commands)} commands ({passed / len(commands):.1%}) get past the flags")
    if passed < REQUIRED_SHARE * len(commands):
        sys.exit(f"that is less than {REQUIRED_SHARE:.0%}")


if __name__ == "__main__":
    main()
