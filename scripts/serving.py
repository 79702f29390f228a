"""Starts servers and routers for the other scripts, and watches them."""

import json
import re
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_MODEL = str(Path(__file__).resolve().parent.parent / "fixtures" / "chat-bf16")

T = TypeVar("T")


@dataclass
class Server:
    url: str
    pid: int

    def metrics(self) -> str:
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            return str(response.read().decode())

    def metric(self, name: str) -> float:
        values = re.findall(rf"^(?:vllm:)?{name}(?:{{.*}})? (\S+)$", self.metrics(), re.MULTILINE)
        assert values, f"there is no metric {name}"
        return sum(map(float, values))


def stream(server: Server, route: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields each event of a streamed reply as it arrives."""
    with urllib.request.urlopen(server.url + route, json.dumps({**body, "stream": True}).encode()) as response:
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                assert "error" not in event, event
                yield event


def memory_mb(pid: int, field: str = "VmRSS") -> float:
    """Returns a field of a process's memory in MB, or zero if the process has ended."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0.0


def serve(binary: str, model: str, *flags: str, launcher: Iterable[str] = ()) -> AbstractContextManager[Server]:
    return launch([*launcher, binary, "serve", model, "--port", "0", *flags])


class NotStarted(SystemExit):
    """Ends the script, unless that catches it to read the log."""

    def __init__(self, log: str) -> None:
        super().__init__("the server did not start")
        self.log = log


@contextmanager
def launch(command: list[str], env: dict[str, str] | None = None, quiet: bool = False) -> Iterator[Server]:
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        log: Iterable[str] = process.stderr or []

        def show_problems() -> None:
            sys.stderr.writelines(line for line in log if " INFO " not in line and not quiet)

        reader = threading.Thread(target=show_problems, daemon=True)
        try:
            start_log = ""
            for line in log:
                start_log += line
                if not quiet:
                    print(line, end="")
                if ready := re.search(r"ready in .* at (\S+)", line):
                    reader.start()
                    yield Server(ready[1], process.pid)
                    return
            raise NotStarted(start_log)
        finally:
            process.kill()
            # The ranks of a launcher keep the log open until they have ended too.
            if reader.is_alive():
                reader.join(timeout=10)


def run_checks(subject: T, *checks: Callable[[T], None]) -> None:
    for check in checks:
        check(subject)
        print(f"{check.__name__}: ok", flush=True)


def arguments(usage: str | None) -> list[str]:
    """Returns the script's arguments, which are the binary and then flags for it, or exits with the usage."""
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(usage)
    return sys.argv[1:]
