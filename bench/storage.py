"""The storage tier's speed, beside the disk, SGLang's HiCacheFile, obstore and a loopback socket.

    python bench/storage.py disk FOLDER
    python bench/storage.py lookups FOLDER
    make bench-stores

The KV has Llama-3-8B's shape and normally distributed values, and is packed on a GPU. Each figure
is the median of runs that take turns. HiCacheFile is left out where SGLang is not installed.
"""

import argparse
import json
import mmap
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import torch
from prefill import prefill

from hiradix import Layout, PrefixCache, Storage
from hiradix._storage.backend import StorageBackend
from hiradix._storage.workers import _THREADS

PAGE, REPEATS = 64, 5


def llama(layers=32):
    return Layout.for_attention(
        [None] * layers, kv_heads=8, head_dim=128, dtype="bfloat16", page_size=PAGE
    )


def timed(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def medians(runs):
    """Each run returns its seconds. The first lap is not counted."""
    laps = [{name: run() for name, run in runs.items()} for _ in range(REPEATS + 1)][1:]
    return {name: statistics.median(lap[name] for lap in laps) for name in runs}


class Prompt:
    """One prompt in a cache that has room for it in both tiers."""

    def __init__(self, url, layout, tokens):
        self.tokens, host = np.arange(tokens + 1), 2 * tokens // PAGE * layout.page_bytes[0]
        storage = Storage(url, model="bench", close_timeout=600)
        self.cache = PrefixCache(
            layout, device_tokens=tokens + PAGE, host_memory=host, storage=storage
        )

    def write(self):
        """The seconds from the end of its prefill until the store has it."""
        cache = self.cache
        with cache.acquire(self.tokens) as lease:
            step = cache.prepare([(lease, self.tokens)])
            kv = torch.randn((len(self.tokens), 8, 128), device=cache.device).bfloat16()
            for layer in cache.layout.layers:
                step.write(layer, kv, kv)
            step.commit()
        seconds = timed(cache.synchronize)
        self.stored_bytes = cache.stats().storage_write_bytes
        return seconds

    def read(self):
        self.cache.evict_device()
        self.cache.synchronize()
        self.cache.evict_host()
        seconds = timed(lambda: self.cache.prefetch(self.tokens).wait())
        if (hit := self.cache.match(self.tokens).host_hit) != len(self.tokens) - 1:
            raise RuntimeError(f"storage gave back {hit} tokens: {self.cache.stats()}")
        return seconds


def uncache(files):
    for path in files:
        with open(path, "rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def direct_reader(files, threads):
    size = max(file.stat().st_size for file in files) + 4095 & ~4095
    buffers = [mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) for _ in range(threads)]
    for buffer in buffers:  # As hiradix's are.
        buffer.madvise(mmap.MADV_HUGEPAGE)

    def read(thread):
        for path in files[thread::threads]:
            file = os.open(path, os.O_RDONLY | os.O_DIRECT)
            os.readv(file, [buffers[thread]])
            os.close(file)

    def run():
        with ThreadPoolExecutor(threads) as pool:
            return timed(lambda: list(pool.map(read, range(threads))))

    return run


def hicache_reader(folder, layout, pages):
    """As SGLang's controller reads: batches into spare pages, and each from there to the pool."""
    from sglang.srt.mem_cache.hicache_storage import HiCacheFile, HiCacheStorageConfig

    config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, True, "bench")
    backend, keys = HiCacheFile(config, str(folder)), [f"{page:064x}" for page in range(pages)]
    pool = torch.randint(256, (pages, layout.page_bytes[0]), dtype=torch.uint8)
    spare = list(torch.zeros_like(pool[:128]))
    backend.batch_set(keys, list(pool))

    def read():
        for first in range(0, pages, len(spare)):
            for page, data in enumerate(
                backend.batch_get(keys[first:][: len(spare)], spare), first
            ):
                pool[page].copy_(data)

    def run():
        uncache(folder.glob("*.bin"))
        return timed(read)

    return run


def disk(folder, tokens):
    prompt = Prompt(folder, layout := llama(), tokens)
    write, size = prompt.write(), prompt.stored_bytes
    uncache(
        files := [f for f in (folder / "hiradix" / "objects").iterdir() if f.stat().st_size > 80]
    )
    runs = {"hiradix": prompt.read} | {f"direct x{n}": direct_reader(files, n) for n in (1, 4, 16)}
    if list(distributions(name="sglang")):
        runs["HiCacheFile"] = hicache_reader(folder / "sglang", layout, tokens // PAGE)
    seconds = medians(runs)
    direct = min(value for name, value in seconds.items() if name.startswith("direct"))
    return {
        "device": str(prompt.cache.device),
        "raw_over_stored_bytes": tokens // PAGE * layout.page_bytes[0] / size,
        "write_gb_per_s": size / write / 1e9,
        "read_gb_per_s": size / seconds["hiradix"] / 1e9,
        "tokens_per_s": {name: tokens / value for name, value in seconds.items()},
        "over_the_fastest_direct_reads": direct / seconds["hiradix"],
        "over_hicache_file": seconds.get("HiCacheFile", float("nan")) / seconds["hiradix"],
    }


def lookups(folder, objects):
    """The time from a prefetch to its lookup's answer, in a small folder and a large one."""
    layout = Layout.for_attention([None, 64], kv_heads=1, head_dim=1, dtype="float16")
    prompt, runs = np.arange(32769), {}

    def look_up(cache, tokens):
        before = cache.stats().storage_lookup_seconds
        for _ in range(50):
            cache.prefetch(tokens).wait()
            cache.evict_host()
        return (cache.stats().storage_lookup_seconds - before) / 50

    for count in (objects // 10, objects):
        storage = Storage(folder / str(count), model="bench")
        sizes = {"device": "cpu", "device_tokens": 40_000, "host_memory": "16MiB"}
        with PrefixCache(layout, **sizes, storage=storage) as cache:
            for first in range(count // 130):  # 128 spans, a window and a mark.
                prefill(cache, prompt + first)
                cache.synchronize()
        cache = PrefixCache(layout, **sizes, storage=storage)
        runs[f"hit among {count}"] = lambda cache=cache: look_up(cache, prompt)
        runs[f"miss among {count}"] = lambda cache=cache: look_up(cache, prompt[::-1])
    seconds = list((found := medians(runs)).values())
    ratios = {"hit": seconds[2] / seconds[0], "miss": seconds[3] / seconds[1]}
    return {"ms": {name: 1e3 * s for name, s in found.items()}, "ten_times_the_objects": ratios}


def _echo(listener, chunk):
    with listener.accept()[0] as peer:
        data = bytes(chunk)
        while count := int.from_bytes(peer.recv(4)):
            for _ in range(count):
                peer.sendall(data)


def loopback_reader(size, chunk=4 << 20):
    """Another process sends the same memory over and over, and this one receives it in place."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        spawn = multiprocessing.get_context("spawn")
        spawn.Process(target=_echo, args=(listener, chunk), daemon=True).start()
        ours, buffer = socket.create_connection(listener.getsockname()), bytearray(chunk)

    def read():
        ours.sendall((size // chunk).to_bytes(4))
        for _ in range(size // chunk):
            ours.recv_into(buffer, chunk, socket.MSG_WAITALL)

    return lambda: timed(read) * size / (size // chunk * chunk)


def client_runs(store, size, object_bytes):
    """One thread's puts and gets alone, without a checksum or a copy to the host tier."""
    names = [f"{object_bytes:032x}{n:032x}" for n in range(size // object_bytes)]
    (buffer,) = store.buffers([object_bytes])
    buffer[:] = 7

    def put():
        store.delete(names)
        return timed(lambda: [store.put([(name, buffer, object_bytes)], ()) for name in names])

    def get():
        if any(store.get([name], [buffer]) != [object_bytes] for name in names):
            raise RuntimeError("the store has lost an object")

    return {
        f"put {object_bytes >> 20} MiB": put,
        f"get {object_bytes >> 20} MiB": lambda: timed(get),
    }


def remote(kind, tokens):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import stores

    # As docs/storage.md recommends for Valkey.
    os.environ.setdefault("JE_MALLOC_CONF", "oversize_threshold:0,dirty_decay_ms:-1")
    size = tokens // PAGE * (layout := llama()).page_bytes[0]
    with getattr(stores, kind)(memory=6 * size) as daemon:
        (prompt := Prompt(daemon.url, layout, tokens)).write()
        store, runs = StorageBackend(daemon.url, model="bench").make_store(), {}
        for object_bytes in (16 << 20, 4 << 20, 1 << 20):
            runs |= client_runs(store, size, object_bytes)
        runs["prefetch"] = lambda: prompt.read() * size / prompt.stored_bytes
        seconds = medians(runs | {"socket": loopback_reader(size)})
        prompt.cache.close()
        store.close()
    return {
        "socket_gb_per_s": size / seconds["socket"] / 1e9,
        "over_the_socket": {name: seconds["socket"] / seconds[name] for name in runs},
    }


def s3(tokens):
    """A whole prefetch, beside obstore's gets of the same objects on as many threads."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import seaweed

    with seaweed.seaweed() as daemon, ThreadPoolExecutor(_THREADS["read"]) as pool:
        (prompt := Prompt(daemon.url, llama(), tokens)).write()
        bucket = seaweed.client(daemon.port)
        keys = [item["path"] for item in bucket.list("hiradix").collect()]

        def get(key):
            return len(bucket.get(key).bytes())

        seconds = medians(
            {"prefetch": prompt.read, "obstore": lambda: timed(lambda: sum(pool.map(get, keys)))}
        )
        prompt.cache.close()
    return {
        "gb_per_s": {name: prompt.stored_bytes / s / 1e9 for name, s in seconds.items()},
        "prefetch_over_obstore": seconds["obstore"] / seconds["prefetch"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["disk", "lookups", "valkey", "mooncake", "s3"])
    parser.add_argument(
        "folder", nargs="?", help="on the disk to measure; by default, the temporary one"
    )
    parser.add_argument("--tokens", type=int, default=16384, help="a multiple of 128")
    parser.add_argument("--objects", type=int, default=130_000, help="in the larger folder")
    args = parser.parse_args()
    if args.tokens < 128 or args.tokens % 128 or args.objects < 1300:
        parser.error("--tokens must be a positive multiple of 128, and --objects at least 1300")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        if args.part == "disk":
            result = disk(Path(folder), args.tokens)
        elif args.part == "lookups":
            result = lookups(Path(folder), args.objects)
        elif args.part == "s3":
            result = s3(args.tokens)
        else:
            result = remote(args.part, args.tokens)
    print(json.dumps({args.part: result}, indent=1))


if __name__ == "__main__":
    main()
