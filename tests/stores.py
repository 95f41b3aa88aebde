"""Real stores on loopback, which stop by themselves. The tests and the benchmark share them."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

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


def ask(daemon, *command):
    """Run a command on a Valkey server or a Sentinel, and return its reply in bytes."""
    from valkey import Connection

    connection = Connection(port=daemon.port, password=PASSWORD if "@" in daemon.url else None)
    try:
        connection.send_command(*command)
        return connection.read_response()
    finally:
        connection.disconnect()


def valkey_url(*daemons):
    login = daemons[0].url.rpartition("127.0.0.1")[0]
    return login + ",".join(f"127.0.0.1:{daemon.port}" for daemon in daemons)


def member(folder, *options, **limits):
    """A Valkey server that can have a replica, or be one."""
    own = ["--dir", tempfile.mkdtemp(dir=folder), "--repl-diskless-sync-delay", 0]
    return valkey(*own, "--primaryauth", PASSWORD, *options, **limits)


def await_replica(primary):
    _until(lambda: b"state=online" in ask(primary, "INFO", "replication"))


@contextlib.contextmanager
def cluster(folder, options=lambda: (), replica=False):
    """Three `nodes` that are primaries, and perhaps a `replica` of the first, which the `url`
    names. `options` gives each server's own. No node is taken for dead within a minute."""
    with contextlib.ExitStack() as stack:
        nodes, buses = [], []
        for _ in range(3 + replica):
            buses.append(free_port())
            flags = ["--cluster-enabled", "yes", "--cluster-port", buses[-1]]
            flags += ["--cluster-node-timeout", 60000, "--cluster-allow-replica-migration", "no"]
            nodes.append(stack.enter_context(member(folder, *flags, *options())))
        for index, node in enumerate(nodes):
            ask(node, "CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            if index < 3:
                first, end = (16384 * i // 3 for i in (index, index + 1))
                ask(node, "CLUSTER", "ADDSLOTSRANGE", first, end - 1)
        for (node, _), (other, bus) in itertools.combinations(zip(nodes, buses, strict=True), 2):
            ask(node, "CLUSTER", "MEET", "127.0.0.1", other.port, bus)
        for node in nodes:
            node.id = ask(node, "CLUSTER", "MYID")
        _until(lambda: all(b"state:ok" in ask(node, "CLUSTER", "INFO") for node in nodes))
        _until(lambda: all(b.id in ask(a, "CLUSTER", "NODES") for a in nodes for b in nodes))
        if replica:
            ask(nodes[3], "CLUSTER", "REPLICATE", nodes[0].id)
            await_replica(nodes[0])
        yield SimpleNamespace(nodes=nodes[:3], replica=nodes[-1], url=nodes[0].url)


def sentinel(folder, *settings):
    port, file = free_port(), Path(tempfile.mkdtemp(dir=folder), "sentinel.conf")
    file.write_text("\n".join([f"bind 127.0.0.1\nport {port}\ndir {folder}", *settings, ""]))
    daemon = Daemon(port, "valkey-server", file, "--sentinel")
    daemon.url = f"valkey://127.0.0.1:{port}"
    return daemon


@contextlib.contextmanager
def watched(folder, *options):
    """A `primary`, its `replica`, and a `sentinel` that has them as the service `kv`."""
    with (
        member(folder, *options) as primary,
        member(folder, "--replicaof", "127.0.0.1", primary.port, *options) as replica,
    ):
        await_replica(primary)
        watch = f"sentinel monitor kv 127.0.0.1 {primary.port} 1"
        with sentinel(folder, watch, f"sentinel auth-pass kv {PASSWORD}") as watcher:
            url = primary.url.replace(f":{primary.port}", f":{watcher.port}?sentinel=kv")
            yield SimpleNamespace(primary=primary, replica=replica, sentinel=watcher, url=url)


def _until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def etcd(folder):
    port, peer = free_port(), f"http://127.0.0.1:{free_port()}"
    urls = [f"--{kind}-client-urls=http://127.0.0.1:{port}" for kind in ("listen", "advertise")]
    urls += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
    return Daemon(port, "etcd", f"--data-dir={folder}", f"--initial-cluster=default={peer}", *urls)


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
def mooncake(memory=256 << 20, files=None, flags=()):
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
    flags = [*flags, f"--rpc_port={port}", f"--metrics_port={metrics}", "--rpc_address=127.0.0.1"]
    flags += [f"--root_fs_dir={files}"] if files else []
    with Daemon(port, program / "mooncake_master", *flags, "--metrics_host=127.0.0.1") as master:
        address = f"127.0.0.1:{port}"
        with Daemon(ready, sys.executable, "-c", _LENDER, address, memory, ready) as master.peer:
            master.url = f"mooncake://{address}?metrics_port={metrics}"
            yield master


def _is_up(interface):
    import psutil

    return psutil.net_if_stats()[interface].isup
