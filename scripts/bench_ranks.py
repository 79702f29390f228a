#!/usr/bin/env python3
"""Times `batch` on one rank of one thread, and on two such ranks in each layout.

The speed of a shared host drifts by more than the layouts differ. So all run at once, but take turns of a second, and
are frozen in between. Needs Linux, and mpiexec on the path.
"""

import argparse
import os
import shlex
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from serving import memory_mb, serve

TURN_SECONDS = 1.0
# Frozen ranks must not look dead to each other.
PATIENCE = ("--step-timeout", "3600", "--distributed-timeout-seconds", "3600")


@dataclass
class Job:
    name: str
    pids: list[int]
    client: subprocess.Popen[bytes]
    seconds: float = 0.0

    def signal(self, number: int) -> None:
        for pid in (*self.pids, self.client.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def take_turn(self) -> None:
        start = time.perf_counter()
        self.signal(signal.SIGCONT)
        try:
            assert self.client.wait(TURN_SECONDS) == 0, f"the client of {self.name} has failed"
        except subprocess.TimeoutExpired:
            self.signal(signal.SIGSTOP)
        self.seconds += time.perf_counter() - start


def ranks_of(pid: int) -> list[int]:
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [rank for child in children for rank in ranks_of(int(child))] or [pid]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `flowrig serve`.")
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--layout", action="append", required=True, help="its flags, as in --layout='-tp 2'")
    parser.add_argument("--requests", default="64")
    options, flags = parser.parse_known_args()
    jobs = []
    with ExitStack() as stack:
        for layout in ("", *options.layout):
            launcher = ("mpiexec", "-n", "2") if layout.startswith(("-tp", "-pp", "-ep")) else ()
            own = ("--threads", "1", *PATIENCE, *flags, *shlex.split(layout))
            server = stack.enter_context(serve(options.binary, options.model, *own, launcher=launcher))
            pids = ranks_of(server.pid)
            print("MiB when ready:", *(f"{memory_mb(pid):.0f}" for pid in pids))
            bench = [
                options.binary,
                "bench",
                "--url",
                server.url,
                "--workload",
                "batch",
                "--requests",
                options.requests,
            ]
            job = Job(layout or "one rank", pids, subprocess.Popen(bench, stdout=subprocess.DEVNULL))
            job.signal(signal.SIGSTOP)
            stack.callback(job.signal, signal.SIGKILL)
            jobs.append(job)
        while running := [job for job in jobs if job.client.returncode is None]:
            # The lone rank has about twice the work, and gets twice the turns.
            min(running, key=lambda job: job.seconds / (2 if job is jobs[0] else 1)).take_turn()
        for job in jobs:
            print(f"{job.name}: {job.seconds:.1f} s, {jobs[0].seconds / job.seconds:.2f} times as fast")


if __name__ == "__main__":
    main()
