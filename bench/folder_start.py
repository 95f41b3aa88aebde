"""Eight ranks start on a large folder, while a neighbour writes to it.

    python bench/folder_start.py FOLDER

The objects are hard links, in a temporary folder that it deletes. The ranks start as the folder is,
with its ledger damaged, and with a hundredth of the size. A rank's seconds include Python's start,
and its memory is its whole process's peak until the folder is in order. It fails if a rank takes
more than 5 seconds or 100 MiB, or the neighbour loses a write.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import re
import secrets
import sqlite3
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from hiradix._storage.backend import StorageBackend

RANKS, BLOCK, LINKS, MOST_SECONDS, MOST_MIB = 8, 4096, 50_000, 5, 100
SPAWN = multiprocessing.get_context("spawn")


def open_store(folder, size=None):
    return closing(StorageBackend(folder, model="bench", size=size).make_store())


def open_ledger(folder):
    url = (folder / "hiradix" / "ledger.sqlite").as_uri() + "?mode=rw"
    return closing(sqlite3.connect(url, 60, uri=True))


def make(folder, objects):
    with open_store(folder, 2 * objects * BLOCK):
        pass
    names = sorted(hashlib.sha256(b"%d" % number).hexdigest() for number in range(objects))
    for number, name in enumerate(names):
        path = f"{folder}/hiradix/objects/{name}"
        if number % LINKS == 0:
            Path(source := path).write_bytes(bytes(BLOCK))
        else:
            os.link(source, path)
    with open_ledger(folder) as ledger, ledger:
        rows = ((name, BLOCK, int(name[-12:], 16)) for name in names)
        ledger.executemany("INSERT INTO objects VALUES (?, ?, ?)", rows)


def rank(folder, size, results, stop):
    with open_store(folder, size) as store:
        store.problems()
        results.put(time.monotonic())
        stop.wait()
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    results.put(int(peak[1]) / 1024)


def neighbour(folder, results, stop):
    """It writes an object every 20 ms, and looks for it at once and again after ten more."""
    names, lost, longest = [], set(), 0.0
    with open_store(folder) as store:
        (buffer,) = store.buffers([BLOCK])
        results.put(None)
        while not stop.wait(0.02):
            names.append(name := secrets.token_hex(32))
            began = time.monotonic()
            try:
                if not store.put([(name, buffer, BLOCK)], ()):
                    lost.add(name)
                lost.update(n for n in (name, *names[-11:-10]) if not store.exists([n])[0])
            except Exception as error:
                print(f"a write has failed: {error!r}", file=sys.stderr)
                lost.add(name)
            longest = max(longest, time.monotonic() - began)
    results.put({"writes": len(names), "lost": len(lost), "longest_write_seconds": longest})


def in_order(folder):
    with suppress(sqlite3.DatabaseError), open_ledger(folder) as ledger:
        query = "SELECT bytes <= budget AND NOT EXISTS (SELECT * FROM doubts) FROM totals"
        return ledger.execute(query).fetchone()[0]


def damage(folder):
    """Zero the root page of the table of objects."""
    with open(folder / "hiradix" / "ledger.sqlite", "r+b") as ledger:
        ledger.seek(BLOCK)
        ledger.write(bytes(BLOCK))


def measure(folder, size=None, before=lambda folder: None):
    stop, theirs, ours = SPAWN.Event(), SPAWN.Queue(), [SPAWN.Queue() for _ in range(RANKS)]
    processes = [SPAWN.Process(target=neighbour, args=(folder, theirs, stop), daemon=True)]
    processes += [
        SPAWN.Process(target=rank, args=(folder, size, queue, stop), daemon=True) for queue in ours
    ]
    processes[0].start()
    theirs.get(timeout=120)
    before(folder)
    began = time.monotonic()
    for process in processes[1:]:
        process.start()
    seconds = max(queue.get(timeout=120) for queue in ours) - began
    while not in_order(folder):
        if time.monotonic() - began > 3600:
            sys.exit("the folder is not in order after an hour")
        time.sleep(0.5)
    settled = time.monotonic() - began
    stop.set()
    result = {
        "last_rank_up_seconds": seconds,
        "most_mib": max(queue.get(timeout=120) for queue in ours),
        "in_order_after_seconds": settled,
        **theirs.get(timeout=120),
    }
    for process in processes:
        process.join()
    with open_ledger(folder) as ledger, os.scandir(folder / "hiradix" / "objects") as files:
        (result["rows"],) = ledger.execute("SELECT count(*) FROM objects").fetchone()
        return result | {"files": sum(1 for _ in files)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--objects", type=int, default=1_300_000)
    options, failed = parser.parse_args(), False
    starts = {
        "as it is": {},
        "with a damaged ledger": {"before": damage},
        "with a hundredth of the size": {"size": options.objects // 100 * BLOCK},
    }
    with tempfile.TemporaryDirectory(dir=options.folder.absolute()) as scratch:
        make(folder := Path(scratch), options.objects)
        for start, arguments in starts.items():
            result = measure(folder, **arguments)
            print(json.dumps({"start": start, **{k: round(v, 2) for k, v in result.items()}}))
            sys.stdout.flush()
            failed |= result["last_rank_up_seconds"] > MOST_SECONDS or result["most_mib"] > MOST_MIB
            failed |= result["lost"] > 0 or result["rows"] != result["files"]
    sys.exit(failed)


if __name__ == "__main__":
    main()
