#!/usr/bin/env python3
"""Runs a million-line batch on a tiny model through a full disk and repeated kills.

soak_batch.py FLOWRIG_BINARY [LINES]

The disk is a small tmpfs, so this needs the right to mount one: run it as root, or under `unshare -rm`.
"""

import json
import random
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from serving import TINY_MODEL, arguments, memory_mb

KILLS = 5
BAD_EVERY = 1000
SAMPLE_EVERY = 97


def request(index: int) -> dict[str, Any]:
    body = {"prompt": [5 + index % 7, 3 + index % 397], "max_tokens": 1 + index % 3, "seed": index}
    body |= {"top_p": 7} if index % BAD_EVERY == 0 else {}
    return {"custom_id": f"r{index}", "method": "POST", "url": "/v1/completions", "body": body}


def write_requests(path: Path, indices: range) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(request(index)) + "\n" for index in indices)


def run(binary: str, requests: Path, results: Path, kill_at_bytes: float = float("inf")) -> tuple[int, str, float]:
    """Returns the exit code, the last line of the log, and the peak memory."""
    command = [binary, "run-batch", TINY_MODEL, "-i", str(requests), "-o", str(results)]
    start, peak = time.monotonic(), 0.0
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as process:
        while process.poll() is None:
            peak = max(peak, memory_mb(process.pid, "VmHWM"))
            if results.exists() and results.stat().st_size > kill_at_bytes:
                process.kill()
            time.sleep(0.05)
        log.seek(0)
        last = log.read().splitlines()[-1]
    size = results.stat().st_size >> 20
    print(
        f"exit {process.returncode} after {time.monotonic() - start:.0f} s, {size} MB out, peak {peak:.0f} MB: {last}"
    )
    return process.returncode, last, peak


def main() -> None:
    binary, *rest = arguments(__doc__)
    lines = int(rest[0]) if rest else 1_000_000
    with tempfile.TemporaryDirectory() as name:
        folder, disk = Path(name), Path(name, "disk")
        write_requests(folder / "sample", range(0, lines, SAMPLE_EVERY))
        assert run(binary, folder / "sample", folder / "expected")[0] == 0
        expected = [json.loads(line)["response"]["body"] for line in (folder / "expected").read_text().splitlines()]
        total_bytes = (folder / "expected").stat().st_size * SAMPLE_EVERY

        write_requests(folder / "requests", range(lines))
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={total_bytes // 10}", "tmpfs", disk], check=True)
        try:
            job = (binary, folder / "requests", disk / "results")
            code, message, first_peak = run(*job)
            assert code == 1 and "No space left" in message and run(*job)[0] == 1
            subprocess.run(["mount", "-o", f"remount,size={2 * total_bytes}", disk], check=True)
            ends = [run(*job, total_bytes * (0.15 * kill + random.random() / 20)) for kill in range(1, KILLS + 1)]
            ends.append(run(*job))
            assert [code for code, _, _ in ends] == [-9] * KILLS + [0]
            assert max(peak for _, _, peak in ends) < 1.5 * first_peak, "memory grows"

            with (disk / "results").open() as results:
                for index, result in zip(range(lines), map(json.loads, results), strict=True):
                    assert result["custom_id"] == f"r{index}" and bool(result["error"]) == (index % BAD_EVERY == 0)
                    if index % SAMPLE_EVERY == 0:
                        assert result["response"]["body"].get("choices") == expected[index // SAMPLE_EVERY].get(
                            "choices"
                        )
            assert list(disk.iterdir()) == [disk / "results"]
        finally:
            subprocess.run(["umount", disk], check=True)
    print(f"{lines} results, each once and in order")


if __name__ == "__main__":
    main()
