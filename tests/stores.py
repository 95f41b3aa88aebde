"""Real stores on loopback, which stop by themselves. The tests and the benchmark share them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

LIFETIME = 900
PASSWORD = "s3cr/et-word"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Daemon:
    def __init__(self, port, *command):
        self.port, self._command = (
            port,
            ["timeout", "-s", "KILL", str(LIFETIME), *map(str, command)],
        )
        self.start()

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(self._command, start_new_session=True, **quiet)
        while self._process.poll() is None:
            if self._listens():
                return
            time.sleep(0.02)
        raise RuntimeError(f"{self._command[4]} has stopped")

    def send(self, number):
        if self._process.poll() is None:
            os.killpg(self._process.pid, number)

    def stop(self):
        if self._process.poll() is None:
            self.send(signal.SIGKILL)
            self._process.wait()
            while self._listens():  # The store outlives `timeout` by a moment.
                time.sleep(0.02)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def valkey(*options, memory="256mb"):
    port = free_port()
    command = ["valkey-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    limits = ["--maxmemory", memory, "--maxmemory-policy", "allkeys-lru"] if memory else []
    daemon = Daemon(port, *command, *limits, "--requirepass", PASSWORD, *options)
    daemon.url = f"valkey://:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{port}"
    return daemon


def cluster_node(folder):
    return valkey("--cluster-enabled", "yes", "--cluster-port", free_port(), "--dir", folder)


def sentinel(folder):
    port, settings = free_port(), Path(folder, "sentinel.conf")
    settings.write_text(f"bind 127.0.0.1\nport {port}\ndir {folder}\n")
    daemon = Daemon(port, "valkey-server", settings, "--sentinel")
    daemon.url = f"valkey://127.0.0.1:{port}"
    return daemon


_LENDER = """
import socket, sys, time
from mooncake.store import MooncakeDistributedStore
master, size, port = sys.argv[1:]
client = MooncakeDistributedStore()
assert not client.setup("127.0.0.1", "P2PHANDSHAKE", int(size), 0, "tcp", "", master)
with socket.create_server(("127.0.0.1", int(port))):
    time.sleep(1e6)
"""


@contextlib.contextmanager
def mooncake(memory=256 << 20, files=None):
    """A master, and a `peer` that lends the memory. Each put is also written below `files`."""
    import mooncake

    # Its clients listen on every interface, whatever they are told.
    assert [name for _, name in socket.if_nameindex() if _is_up(name)] == ["lo"], (
        "Mooncake runs only in a network of its own: use `make test-storage`"
    )
    program, (port, metrics, ready) = (
        Path(mooncake.__file__).parent,
        [free_port() for _ in range(3)],
    )
    (program / "mooncake_master").chmod(0o755)
    flags = [f"--rpc_port={port}", f"--metrics_port={metrics}", "--rpc_address=127.0.0.1"]
    flags += [f"--root_fs_dir={files}"] if files else []
    with Daemon(port, program / "mooncake_master", *flags, "--metrics_host=127.0.0.1") as master:
        address = f"127.0.0.1:{port}"
        with Daemon(ready, sys.executable, "-c", _LENDER, address, memory, ready) as master.peer:
            master.url = f"mooncake://{address}"
            yield master


def _is_up(interface):
    import psutil

    return psutil.net_if_stats()[interface].isup
