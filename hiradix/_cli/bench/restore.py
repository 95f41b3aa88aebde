"""Times backups and restores through the public API, in a well-used cache."""

from __future__ import annotations

import math
import statistics
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch

from hiradix._base.errors import InvariantError
from hiradix._base.keys import Tokens
from hiradix._base.layout import FULL, Layout
from hiradix._base.options import Verify
from hiradix._base.plans.copies import PLANES
from hiradix._cli.bench.kv import WHOLE_HEADS
from hiradix._cli.bench.link import settle
from hiradix._cli.bench.runs import CHUNK, evict_device, prefill, warmed_up
from hiradix._library.cache import PrefixCache, context_of
from hiradix._library.step.step import Step
from hiradix._planner.probe import PlannerProbe

LAYERS = 32
_WINDOW = 1024
_SHORTEST_PROMPT = 64
_TURNOVERS, _TOP_UPS = 3, 8
_GEMM_SIDE = 8192


@dataclass(frozen=True)
class Case:
    """A restore of `bytes`, for K and V rows of `row_bytes` in 32 layers, SWA and FULL in turn."""

    bytes: int
    row_bytes: int
    page_size: int
    host_bytes: int


class RestoreBench:
    """A cache with scattered device pages, whose full host arena has been turned over.

    It packs the rows of `kv`, tiled over pools of their dtype, or else moves random bits, raw.
    """

    def __init__(
        self,
        case: Case,
        device: torch.device,
        verify: Verify = "off",
        kv: torch.Tensor | None = None,
        **options: Any,
    ) -> None:
        self.case, self._device, self._kv = case, device, kv
        dtype = torch.bfloat16 if kv is None else kv.dtype
        self._layout = layout = Layout.for_attention(
            [_WINDOW, None] * (LAYERS // 2),
            kv_heads=1,
            head_dim=case.row_bytes // dtype.itemsize,
            dtype=dtype,
            page_size=case.page_size,
        )
        self._length = self._length_for(case.bytes)
        self._random, self._tags = np.random.default_rng(0), count()
        # A small restore still gets a cache of the usual size.
        self._longest = max(self._length_for(case.host_bytes // 16), 2 * _SHORTEST_PROMPT)
        most = max(self._length, 2 * self._longest)
        tokens = {"full": 2 * most, "swa": 2 * (_WINDOW + min(CHUNK, most))}
        self._pools = {
            (buffer.layer, buffer.name): torch.empty(
                (layout.pages_for(tokens[component.name]) + 2, case.page_size, *buffer.shape),
                dtype=dtype,
                device=device,
            )
            for component in layout.components
            for buffer in component.buffers
        }
        self.cache = PrefixCache(
            layout,
            pools=self._pools,
            host_memory=case.host_bytes,
            verify=verify,
            pack=kv is not None,
            **options,
        )
        runtime = context_of(self.cache).runtime
        self.probe, self.copy_engine = (
            PlannerProbe(runtime.planner),
            runtime.executor.copy_engine.name,
        )
        self.probe.shuffle_free_pages(self._random)
        self._scramble()
        self._recent: list[Tokens] = []
        # The torch path packs slowly, and is no faster for long runs.
        turnovers = _TURNOVERS if kv is None or self.copy_engine == "cuda" else 0
        self._churn((1 + turnovers) * case.host_bytes * options.get("identical_ranks", 1))

    def packing(self) -> dict[str, float]:
        """Returns the host's bytes of KV over the bytes that they take, and the pages packed."""
        extents, stats = self.probe.host_extents(), self.cache.stats()
        held = sum(extent.pages * self._layout.page_bytes[c] for c, extent in extents)
        taken = sum(PLANES * e.pages * (e.stride + e.spill_stride) for _, e in extents)
        return {
            "pack_ratio": held / taken,
            "packed_pages": stats.packed_pages,
            "overflowed_pages": stats.spilled_pages,
        }

    def measure(self, repeats: int, *, gemms: bool) -> dict[str, Any]:
        """Returns the medians of so many rounds after a warm-up, each with a new prompt."""
        # A run is a host extent's share of one plane, which one DMA descriptor can move.
        run_bytes = statistics.median(e.pages * e.stride for _, e in self.probe.host_extents())
        samples = warmed_up(lambda: self._round(gemms), repeats)
        medians = {key: statistics.median(s[key] for s in samples) for key in samples[0]}
        medians["median_run_bytes"] = run_bytes
        return {key: int(v) if key.endswith("bytes") else v for key, v in medians.items()}

    def _round(self, gemms: bool) -> dict[str, float]:
        cache = self.cache
        with self._fill_host():
            self._scramble()
            prompt = self._prompt(self._length + 1)
            prefill(self.cache, prompt)
        cache.synchronize()
        settle(self._device)
        before, started = cache.stats(), time.perf_counter()
        cache.backup()
        cache.synchronize()
        seconds = time.perf_counter() - started
        moved = cache.stats().backup_bytes - before.backup_bytes
        sample = {"backup_bytes": moved, "backup_gbps": moved / seconds / 1e9}
        with cache.acquire(prompt) as lease:
            expected = self._read(cache.prepare([(lease, prompt[lease.hit :])]))
        sample |= self._restore(prompt, expected, gemms=False)
        if gemms:
            beside = self._restore(prompt, expected, gemms=True)
            sample["restore_beside_gemms_gbps"] = beside["restore_gbps"]
        return sample

    def _restore(
        self, prompt: Tokens, expected: list[torch.Tensor], *, gemms: bool
    ) -> dict[str, float]:
        cache = self.cache
        evict_device(cache)
        self._scramble()
        before = cache.stats()
        busy = self._queue_gemms() if gemms else None
        started = time.perf_counter()
        with cache.acquire(prompt) as lease:
            submitted = time.perf_counter()
            step = cache.prepare([(lease, prompt[lease.hit :])])
            step.wait(0)
            self._finish_compute()
            first_layer = time.perf_counter()
            step.commit()  # With the canary on, this checks every restored byte.
            if cache.verify != "off":
                cache.verdict()
            self._finish_compute()
            ended = time.perf_counter()
            if busy is not None and busy.query():
                raise InvariantError("the GEMMs ended before the restore did")
            cache.synchronize()
        with cache.acquire(prompt) as again:
            found = self._read(cache.prepare([(again, prompt[again.hit :])]))
        moved = cache.stats().restore_bytes - before.restore_bytes
        if lease.host_hit != self._length or not all(map(torch.equal, found, expected)):
            raise InvariantError(f"the restore gave wrong bytes in {self.case}")
        return {
            "bytes": moved,
            "restore_gbps": moved / (ended - started) / 1e9,
            "restore_ms": (ended - started) * 1e3,
            "copy_ms": (cache.stats().restore_seconds - before.restore_seconds) * 1e3,
            "start_ms": (submitted - started) * 1e3,
            "first_layer_ms": (first_layer - started) * 1e3,
        }

    def _finish_compute(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _queue_gemms(self) -> torch.cuda.Stream:
        """Keep the GPU busy for as long as a restore at 10 GB/s would take."""
        stream = torch.cuda.Stream(self._device)
        with torch.cuda.stream(stream):
            a = torch.randn((_GEMM_SIDE, _GEMM_SIDE), dtype=torch.bfloat16, device=self._device)
            out = a @ a
            stream.synchronize()
            started = time.perf_counter()
            torch.mm(a, a, out=out)
            stream.synchronize()
            seconds = time.perf_counter() - started
            for _ in range(10 + math.ceil(self.case.bytes / 1e10 / seconds)):
                torch.mm(a, a, out=out)
        return stream

    def _read(self, step: Step) -> list[torch.Tensor]:
        """Returns the measured prompt's whole pages, as attention finds them."""
        found, end = [], self._length // self.case.page_size
        for layer in range(LAYERS):
            pages = step.pages(layer)
            first = self._layout.first_page(int(pages.window is not None), self._length)
            found += [pool.view(torch.int64)[pages.table[0, first:end]] for pool in pages.kv]
        return found

    def _length_for(self, size: int) -> int:
        """Returns the shortest hit whose restore has `size` bytes."""
        layout, page = self._layout, self.case.page_size
        pages = -(-size // layout.page_bytes[FULL])
        return page * max(-(-pages // 2), pages - (_WINDOW - 1) // page)

    def _scramble(self) -> None:
        """Overwrites every device pool with new values."""
        for i, pool in enumerate(self._pools.values()):
            if self._kv is None:
                pool.view(torch.int32).random_(-(2**31), 2**31)
            else:  # An odd period and a new start make a misplaced or stale page show.
                bits = torch.int16 if pool.dtype.itemsize == 2 else torch.uint8
                units = (self._kv.shape[1] // WHOLE_HEADS - 1) | 1
                row = self._kv[i % len(self._kv), : units * WHOLE_HEADS].view(bits)
                row = row.roll(int(self._random.integers(units)) * WHOLE_HEADS)
                tiled = row.repeat(pool.numel() // len(row) + 1)[: pool.numel()]
                pool.view(bits).view(-1).copy_(tiled)
        settle(self._device)

    def _prompt(self, length: int) -> Tokens:
        return np.arange(length) + next(self._tags)

    def _fill_host(self) -> AbstractContextManager[None]:
        """Fills the host, so that nothing is backed up before the clock starts."""
        for size in (self.case.bytes, *[1] * _TOP_UPS):
            self._churn(size)
            evict_device(self.cache)
            host = self.cache.capacity().host
            if host.free + self.probe.spare_host_bytes < host.total // 20:
                return nullcontext()
        # A small host tier never gets that full, as each backup frees its spills.
        return self.probe.host_filled()

    def _churn(self, size: int) -> None:
        """Serve log-uniform lengths until `size` more bytes have gone to the host.

        One request in four is a repeat, so that pages do not leave in the order they came.
        """
        goal = self.cache.stats().backup_bytes + size
        while self.cache.stats().backup_bytes < goal:
            if self._recent and self._random.random() < 0.25:
                prompt = self._recent[self._random.integers(len(self._recent))]
            else:
                exponent = self._random.uniform(*np.log([_SHORTEST_PROMPT, self._longest]))
                prompt = self._prompt(int(np.exp(exponent)))
                self._recent = [*self._recent[-63:], prompt]
            prefill(self.cache, prompt)
            self.cache.synchronize()
