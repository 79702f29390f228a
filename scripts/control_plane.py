"""Starts etcd and a Kubernetes API server on loopback. There are no nodes and no controllers, so no pod ever runs."""

import json
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

TOOLS = ["etcd", "kube-apiserver", "kubectl", "helm", "openssl"]


class Refused(Exception):
    """A tool has failed, and this is what it said."""


def wait_until(what: str, is_done: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not is_done():
        assert time.monotonic() < deadline, f"waited {seconds} s until {what}"
        time.sleep(0.2)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class ControlPlane:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.port, self.etcd_port, self.peer_port = free_ports(3)
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        token = secrets.token_hex()
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.admin = self.kubeconfig("admin", token)

    def kubeconfig(self, user: str, token: str) -> Path:
        server = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": f"{self.folder}/apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": server}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": user}}],
            "current-context": "local",
        }
        path = self.folder / f"{user}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def run(self, *command: str, given: Any = None, user: Path | None = None) -> str:
        """Runs a tool that knows of no other cluster, with `given` as JSON on its standard input."""
        env = {"HOME": str(self.folder), "KUBECONFIG": str(user or self.admin)}
        program, stdin = shutil.which(command[0]), json.dumps(given)
        done = subprocess.run(
            command, executable=program, input=stdin, env=env, capture_output=True, text=True, timeout=120
        )
        if done.returncode:
            raise Refused(done.stdout + done.stderr)
        return done.stdout

    def start(self, program: str, flags: dict[str, object]) -> None:
        command = [program, *(f"--{name}={value}" for name, value in flags.items())]
        with open(self.folder / f"{program}.log", "ab") as log:
            self.processes[program] = subprocess.Popen(
                command, executable=shutil.which(program), env={}, cwd=self.folder, stdout=log, stderr=log
            )

    def kill(self, program: str) -> None:
        process = self.processes.pop(program)
        process.kill()
        process.wait()

    def start_etcd(self) -> None:
        clients, peers = (f"http://127.0.0.1:{port}" for port in (self.etcd_port, self.peer_port))
        flags: dict[str, object] = {
            "data-dir": "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
        }
        self.start("etcd", flags)

    def start_api_server(self) -> None:
        flags = {
            "etcd-servers": f"http://127.0.0.1:{self.etcd_port}",
            "bind-address": "127.0.0.1",
            "secure-port": self.port,
            "advertise-address": "127.0.0.1",
            # The default reconciler refuses to advertise loopback.
            "endpoint-reconciler-type": "none",
            "cert-dir": self.folder,
            "token-auth-file": "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": "accounts.key",
            "service-account-signing-key-file": "accounts.key",
            "service-cluster-ip-range": "10.96.0.0/24",
        }
        self.start("kube-apiserver", flags)
        wait_until("the API server is ready", self.is_ready, 120)

    def is_ready(self) -> bool:
        for program, process in self.processes.items():
            if process.poll() is not None:
                sys.exit(f"{program} has ended:\n" + (self.folder / f"{program}.log").read_text()[-4000:])
        try:
            return self.run("kubectl", "get", "--raw", "/readyz") == "ok"
        except Refused:
            return False


@contextmanager
def control_plane() -> Iterator[ControlPlane]:
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        sys.exit(f"not on the path: {', '.join(missing)}")
    with tempfile.TemporaryDirectory() as folder:
        plane = ControlPlane(Path(folder))
        try:
            plane.run("openssl", "genrsa", "-out", f"{folder}/accounts.key", "2048")
            plane.start_etcd()
            plane.start_api_server()
            yield plane
        finally:
            for program in list(plane.processes):
                plane.kill(program)
