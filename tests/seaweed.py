"""SeaweedFS as an S3 server on loopback. The tests and the benchmark share it."""

import contextlib
import json
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import psutil
from stores import Daemon, free_port

BUCKET, KEY, SECRET = "kv-cache", "dummy-key", "s3cr/et+word"


def require_isolation():
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"], (
        "S3 is tested only in a network of its own: use `make test-storage`"
    )


def s3_url(port, place=BUCKET, secret=SECRET):
    return f"s3://{KEY}:{quote(secret, safe='')}@{place}?endpoint=http://127.0.0.1:{port}"


def client(port, bucket=BUCKET, **options):
    """obstore alone."""
    from obstore.store import S3Store

    return S3Store(
        bucket,
        endpoint=f"http://127.0.0.1:{port}",
        access_key_id=KEY,
        secret_access_key=SECRET,
        client_options={"allow_http": True},
        **options,
    )


@contextlib.contextmanager
def seaweed():
    """A server with one bucket, ready for writes. Its `shell` runs a `weed shell` command."""
    require_isolation()
    ports = set()
    while len(ports) < 8:
        ports.add(free_port())
    names = [
        f"{part}.port{kind}"
        for kind in ("", ".grpc")
        for part in ("s3", "master", "filer", "volume")
    ]
    ports = dict(zip(names, ports, strict=True))
    with tempfile.TemporaryDirectory() as folder:
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        users = Path(folder, "users.json")
        users.write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
        flags = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",  # A lone master need not wait for an election.
            "master.volumeSizeLimitMB": 2048,
            "volume.max": 40,
            "volume.minFreeSpace": 0,
            "s3.config": users,
            "s3.port.iceberg": 0,
            "s3.localSocket": Path(folder, "s3.sock"),
            "filer.localSocket": Path(folder, "filer.sock"),
        }
        command = [
            "weed",
            "-logtostderr",
            "server",
            "-s3",
            *(f"-{k}={v}" for k, v in flags.items()),
        ]
        with Daemon(ports["s3.port"], *command) as daemon:
            master = f"-master=127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"

            def shell(line):
                how = {"text": True, "capture_output": True, "check": True, "timeout": 120}
                return subprocess.run(["weed", "shell", master], input=line, **how).stdout

            daemon.url, daemon.shell = s3_url(daemon.port), shell
            shell(f"s3.bucket.create -name {BUCKET}")
            for _ in range(2):  # SeaweedFS 4.18 holds the second write until it is 15 s old.
                client(daemon.port).put("first", bytes(1 << 20))
            yield daemon
        for part in ("s3", "master", "filer", "volume"):
            Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink(True)
