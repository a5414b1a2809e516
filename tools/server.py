"""Starts a server for a measurement, apart from the user's settings and cache, and talks to it."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Seconds. A request that takes longer has starved.
PATIENCE = 300


@dataclass
class Server:
    address: str
    pid: int
    log: Path

    def is_ready(self) -> bool:
        try:
            LOOPBACK.open(f"{self.address}/health").close()
        except OSError:
            return False
        return True

    def peak_megabytes(self) -> float | None:
        """The most memory that it has had resident, where the system tells."""
        status = Path(f"/proc/{self.pid}/status")
        return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) * 1024 / 1e6 if status.exists() else None

    def card_bytes(self) -> int:
        """What it has of a GPU's memory, according to nvidia-smi."""
        query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
        lines = subprocess.check_output(query, text=True) if shutil.which(query[0]) else ""
        used = re.search(rf"^{self.pid}, (\d+)$", lines, re.MULTILINE)
        if not used:
            sys.exit("nvidia-smi is missing or does not list the server; a container needs its host's process ids")
        return int(used[1]) << 20

    def idle_share(self) -> float | None:
        """The share of a core that it uses in the next second, where the system tells."""

        def seconds() -> float:
            tasks = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
            return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9

        before = seconds()
        time.sleep(1)
        return seconds() - before if before else None


@contextmanager
def serve(command: list[str]) -> Iterator[Server]:
    """Runs a server with no settings but its command line, and gives it once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    # These lead to the driver and to NVRTC.
    libraries = {key: value for key, value in os.environ.items() if key.startswith(("LD_", "CUDA_", "PATH"))}
    with (
        tempfile.TemporaryDirectory() as home,
        (Path(home) / "log").open("w") as log,
        subprocess.Popen(command, env={"HOME": home, **libraries}, stdout=log, stderr=log) as process,
    ):
        try:
            server = Server(f"http://127.0.0.1:{port}", process.pid, Path(log.name))
            while not server.is_ready():
                if process.poll() is not None:
                    sys.exit(f"{command[0]} stopped before it was ready:\n{server.log.read_text()[-2000:]}")
                time.sleep(0.02)
            yield server
        finally:
            process.terminate()


def request(server: Server, path: str, body: Json | None = None) -> Any:
    data, headers = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
    return LOOPBACK.open(urllib.request.Request(server.address + path, data, headers), timeout=PATIENCE)


def call(server: Server, path: str, body: Json | None = None) -> Any:
    with request(server, path, body) as response:
        return json.load(response)


def post(server: Server, path: str, body: Json) -> Json:
    """The reply, with the seconds that it took."""
    start = time.perf_counter()
    return {**call(server, path, body), "seconds": time.perf_counter() - start}
