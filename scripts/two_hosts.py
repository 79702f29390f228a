#!/usr/bin/env python3
"""Runs a command as two MPI ranks, each in a network namespace of its own, so that they talk over TCP.

    sudo scripts/two_hosts.py [--rate 1gbit] COMMAND...

Rank 0 is at 10.77.0.1 in the namespace flowrig-a, so `ip netns exec flowrig-a curl ...` reaches a server. It needs
root, iproute2, and MPICH's mpiexec on the path. Nothing outside the two namespaces changes.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

HOSTS = {"10.77.0.1": "flowrig-a", "10.77.0.2": "flowrig-b"}
LINK = "ranks0"
# This script stands in for ssh, which gets its flags, the host and then a shell's command.
REMOTE_SHELL = f"""#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
case $1 in {" ".join(f"{address}) space={space};;" for address, space in HOSTS.items())} esac
shift
exec ip netns exec "$space" sh -c "$*"
"""


def run(line: str) -> None:
    subprocess.run(line.split(), check=True)


def await_link(space: str) -> None:
    """Waits until the kernel marks a new link as up, because until then MPI passes it over."""
    for _ in range(100):
        if " UP " in subprocess.check_output(["ip", "-n", space, "-brief", "link", "show", LINK], text=True):
            return
        time.sleep(0.1)
    sys.exit(f"the link of {space} has not come up")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rate", help="the link's speed in each direction, as tc spells it")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    first, second = HOSTS.values()
    with ExitStack() as stack:
        for space in HOSTS.values():
            run(f"ip netns add {space}")
            stack.callback(run, f"ip netns delete {space}")
        run(f"ip link add {LINK} netns {first} type veth peer name {LINK} netns {second}")
        for address, space in HOSTS.items():
            for change in (f"address add {address}/24 dev {LINK}", f"link set {LINK} up", "link set lo up"):
                run(f"ip -n {space} {change}")
            if options.rate:
                run(f"tc -n {space} qdisc add dev {LINK} root tbf rate {options.rate} burst 256kb latency 50ms")
        for space in HOSTS.values():
            await_link(space)
        shell = Path(stack.enter_context(tempfile.TemporaryDirectory()), "shell")
        shell.write_text(REMOTE_SHELL)
        shell.chmod(0o700)
        launcher = [
            "mpiexec",
            "-launcher",
            "ssh",
            "-launcher-exec",
            str(shell),
            "-iface",
            LINK,
            "-disable-auto-cleanup",
        ]
        command = ["ip", "netns", "exec", first, *launcher, "-hosts", ",".join(HOSTS), "-n", "2", *options.command]
        # Otherwise MPI would see that the hosts are one machine, and share memory.
        only_tcp = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": LINK, "FI_PROVIDER": "tcp"}
        job = subprocess.Popen(command, env=os.environ | only_tcp, start_new_session=True)
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda number, _: job.send_signal(number))
        sys.exit(job.wait())


if __name__ == "__main__":
    main()
