"""The time and memory of `hiradix store` on a folder with many objects, of ten tenants.

python bench/store_commands.py FOLDER [--objects 1000000]
"""

import argparse
import os
import secrets
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from hiradix import StoreSettings
from hiradix._base.plans.objects import tag
from hiradix._storage.store import BLOCK
from hiradix._storage.stores.folder import Folder


def fill(folder, count):
    """The files are sparse, since no command reads them."""
    Folder(StoreSettings(folder, size=2 * count * BLOCK)).close()
    root, tags = Path(folder, "hiradix"), [tag(str(n)) + tag(None) for n in range(10)]

    def rows():
        for number in range(count):
            name = secrets.token_hex(24) + tags[number % 10]
            with open(f"{root}/objects/{name}", "wb", 0) as file:
                file.truncate(BLOCK)
            yield name, BLOCK, time.time_ns()

    with closing(sqlite3.connect(root / "ledger.sqlite")) as ledger, ledger:
        ledger.executemany("INSERT INTO objects VALUES (?, ?, ?)", rows())


def measure(folder, command):
    started = time.perf_counter()
    arguments = [sys.executable, "-m", "hiradix", "store", *command.split(), folder]
    child = subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command} has failed")
    seconds, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    print(
        f"{command}: {seconds:.1f} s, {cpu:.1f} s of CPU, {usage.ru_maxrss >> 10} MiB", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--objects", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as store:
        fill(store, options.objects)
        measure(store, "info")
        measure(store, "delete --tenant 0 --yes")
        measure(store, f"trim --size {options.objects * BLOCK // 2} --yes")
        measure(store, "delete --all --yes")
