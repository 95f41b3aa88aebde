"""`PrefixCache`, the library's public class, which checks arguments and orders the work."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Self

import torch
import torch.distributed as dist

from hiradix._base.errors import (
    CacheFullError,
    InvalidArgumentError,
    NeverFitsError,
    UnsupportedError,
    Violation,
)
from hiradix._base.keys import Key, Namespace, Tokens, TokensLike, as_tokens, as_unchecked_tokens
from hiradix._base.layout import Layout
from hiradix._base.options import CacheOptions, Eviction, Verify, as_bool, require_type
from hiradix._base.plans.host_pages import require_host_page, shared
from hiradix._base.stats import Capacity, Fit, Match, Stats
from hiradix._base.units import parse_size, whole_number
from hiradix._library.context import Context
from hiradix._library.device_pools import make_pools
from hiradix._library.fetch import Fetch
from hiradix._library.lease import Lease, hand_over, preempted_request, request_of
from hiradix._library.shards import require_known_shard
from hiradix._library.step.buffers import StepBuffers
from hiradix._library.step.step import Step
from hiradix._planner.frontends.own.batch import Batch, joined
from hiradix._planner.frontends.own.requests import Requests, checked_match
from hiradix._planner.invariants import check_own_pages
from hiradix._planner.owners.own import OwnOwner
from hiradix._planner.recording.setting import USUAL_CHUNK
from hiradix._planner.request import NotYet
from hiradix._planner.tree.node import Hints
from hiradix._runtime.canary import stored_layout
from hiradix._runtime.pipeline import (
    Pipeline,
    StageRuntime,
    check_pipeline,
    host_page_bytes,
    padded,
)
from hiradix._runtime.ranks import require_same
from hiradix._runtime.runtime import Runtime
from hiradix._runtime.shared_arena import find_sharers
from hiradix._storage.config import Storage, require_model
from hiradix._transfer.copy_engine import MakeCopyEngine
from hiradix._transfer.device.pools import Tensors
from hiradix._transfer.host.memory import require_memory

_ALL = 1 << 62


class PrefixCache:
    """The KV of past requests, on a device and in host memory. Any thread may call it.

    Size the device pools with one of:
        device_memory: bytes, or text such as "20GiB", shared out between the components.
        device_tokens: tokens for every component, or by component name.
        pools: an engine's tensors by (layer, buffer name). Their first page is zeroed.

    Args:
        device_states: the slots for recurrent state. By default, one for each 4,096 tokens.
        device: by default that of `pools`, or else the GPU if there is one.
        host_memory: the host tier's budget, for all components of this rank.
        storage: a third tier, from which `prefetch` fills the host tier.
        ttl: the longest time for which any tier keeps KV after its last use: seconds, or text
            such as "15m".
        verify: the canary's mode.
        pack: whether the host tier packs KV, without loss. By default it does on a GPU.
        eviction: "learned" starts as "lru", and then keeps what the traffic comes back to.
        group: the gloo group of the ranks that make the same calls. See `poll`.
        identical_ranks: each run of so many ranks of the group has the same KV, apart from state
            and `sharded` buffers. Those on one machine keep one copy, in all their host memory.
        pipeline: for one stage of a pipeline, whose stages cannot wait for each other.
        record: a file to which a trace of the requests is added, without their tokens.
        engine: makes the copy engine, for tests.
    """

    layout: Layout
    device: torch.device
    verify: Verify

    def __init__(
        self,
        layout: Layout,
        *,
        device: str | torch.device | None = None,
        device_memory: int | str | None = None,
        device_tokens: int | Mapping[str, int] | None = None,
        device_states: int | None = None,
        pools: Tensors | None = None,
        host_memory: int | str = 0,
        storage: Storage | None = None,
        ttl: float | str | None = None,
        verify: Verify = "off",
        pack: bool | None = None,
        eviction: Eviction = "learned",
        group: dist.ProcessGroup | None = None,
        identical_ranks: int = 1,
        pipeline: Pipeline | None = None,
        record: str | os.PathLike[str] | None = None,
        engine: MakeCopyEngine | None = None,
    ) -> None:
        require_type(layout, Layout, "layout")
        if engine is not None and not callable(engine):
            raise InvalidArgumentError(f"engine must be a ManualCopies or None, got {engine!r}")
        if chunked := [component.name for component in layout.components if component.chunked]:
            raise UnsupportedError(f"steps do not serve chunked windows, which {chunked} have")
        options = CacheOptions(host_memory, verify, pack, eviction, record, ttl)
        stored, host_bytes = stored_layout(layout, verify), options.host_memory
        require_memory(host_bytes)
        if storage is not None:
            require_type(storage, Storage, "storage")
        if storage and not host_bytes:
            raise InvalidArgumentError("storage fills the host tier, so it needs host_memory")
        if pipeline is not None:
            check_pipeline(pipeline, pack, storage, options.ttl, group, identical_ranks)
        sharers = find_sharers(group, identical_ranks, layout.context_parallel[1])
        if host_bytes:
            stored = shared(stored, sharers)
        make: Callable[..., Runtime[OwnOwner]] = partial(Runtime, pack=pack)
        pipeline_ranks = None
        if pipeline is not None:
            page_bytes = pipeline.gather(host_page_bytes(stored))
            stored, pipeline_ranks = padded(stored, page_bytes), len(page_bytes)
            make = partial(
                StageRuntime, lag=pipeline.lag, stage=pipeline.stage_group, gather=pipeline.gather
            )
        if storage is not None:
            require_known_shard(storage, layout, group, pipeline_ranks)
        if host_bytes:
            require_host_page(stored, host_bytes)
        ours = make_pools(
            layout, stored, device, device_memory, device_tokens, device_states, pools
        )
        owner = OwnOwner(ours.pages)
        runtime = make(
            ours,
            owner,
            host_bytes,
            verify=verify,
            eviction=eviction,
            group=group,
            copy_engine=engine,
        )
        runtime.set_ttl(options.ttl)
        timeout = storage and storage.close_timeout
        require_same(group, {"the close_timeout of their storage, if they have any": timeout})
        if storage is not None:
            runtime.attach_storage(storage, int(identical_ranks), tokens=layout.context_parallel)
        try:
            runtime.start_recording(options.record, "library", USUAL_CHUNK)
        except InvalidArgumentError:
            runtime.close()
            raise
        with torch.inference_mode():
            for raw in chain.from_iterable(ours.raw):
                raw[0] = 0
        self.layout, self.device, self.verify = layout, ours.device, verify
        self._context = Context(layout, runtime)

    def match(
        self, prompt: TokensLike, namespace: Namespace | None = None, *, max_hit: int | None = None
    ) -> Match:
        """Say what `acquire` would hit now, without changing anything."""
        context, key = self._context, Key(as_unchecked_tokens(prompt), namespace)
        found = context.call(lambda: checked_match(context.runtime.planner, key, max_hit))
        return Match(found.hit * self.layout.page_size, found.device_hit * self.layout.page_size)

    def prefetch(self, prompt: TokensLike, namespace: Namespace | None = None) -> Fetch:
        """For a request that has to wait: start to bring what storage has of the prompt to the
        host, and put what the cache has of it last in line for eviction. It returns at once.

        A later `acquire` hits what has arrived by then. Without storage it is ready at once.
        """
        return self._context.call(self._prefetch, Key(as_tokens(prompt).copy(), namespace))

    def can_acquire(
        self,
        prompt: TokensLike,
        namespace: Namespace | None = None,
        *,
        chunk: int | None = None,
        max_hit: int | None = None,
        answer: int = 0,
    ) -> Fit:
        """Whether `acquire` would find room. It reserves, evicts and counts nothing.

        With the most tokens of its `answer`, `ever` says whether the request can always be
        finished once it is alone, also after a preemption.
        """
        key, answer = Key(as_unchecked_tokens(prompt), namespace), whole_number(answer, "answer")
        return self._context.call(
            self._fit, lambda ours: ours.shortage(ours.match(key, chunk, max_hit=max_hit), answer)
        )

    def can_prepare(self, batch: Iterable[tuple[Lease, TokensLike]]) -> Fit:
        """Whether `prepare` would find room. It reserves and evicts nothing."""
        leases, tokens, counts = _unpack(batch)
        members = list(map(request_of, leases))
        return self._context.call(
            self._fit, lambda ours: ours.step_shortage(Batch(members, tokens, counts))
        )

    def acquire(
        self,
        prompt: TokensLike,
        namespace: Namespace | None = None,
        *,
        chunk: int | None = None,
        priority: int = 0,
        keep: bool = True,
        max_hit: int | None = None,
        resume: Lease | None = None,
    ) -> Lease:
        """Match, lock, start the restore, and reserve pages for the prompt: all or nothing.

        `chunk` is the most tokens that one prefill step will have; SWA pages are reserved only
        for the first such step. Raises `CacheFullError` or `NeverFitsError`.

        Two soft hints steer eviction. Each step of `priority` keeps the request's pages for about
        one more turnover of the cache. Without `keep`, what it adds is the first to go.

        The hit has at most `max_hit` tokens. `resume` is the preempted lease of the same request,
        which is then not counted again.
        """
        hints = Hints(whole_number(priority, "priority"), as_bool(keep, "keep"))
        context, key = self._context, Key(as_unchecked_tokens(prompt), namespace)
        key.borrowed = not isinstance(prompt, list | tuple | range)

        def admit(made: list[Lease]) -> Lease:
            requests = context.polled()
            resumed = None if resume is None else preempted_request(resume, context, key)
            while True:
                request = requests.match(key, chunk, hints, max_hit)
                made.append(lease := Lease(request, context))
                if not (refusal := requests.admit(request, resumed)):
                    if chunk:
                        requests.record_chunk(request)
                    return lease
                made.clear()
                if not refusal.copies:
                    raise CacheFullError(refusal.reason)
                # The hit's pages are still on their way to the host, which is rare.
                context.runtime.poll(copies=True)

        return hand_over(context, admit)

    def prepare(
        self,
        batch: Iterable[tuple[Lease, TokensLike]],
        *,
        buffers: StepBuffers | None = None,
        layerwise: bool = False,
    ) -> Step:
        """Reserve pages for each lease's next tokens, all or nothing, and make their step.

        A generated token may be `PLACEHOLDER`, until the step is committed.

        With `buffers` the step is padded, and the current stream waits here for all its layers,
        as a captured graph cannot. Pass `layerwise` if only eager code touches the pools.
        """
        if buffers is not None and not isinstance(buffers, StepBuffers):
            raise InvalidArgumentError("buffers must come from step_buffers()")
        context, (leases, tokens, counts) = self._context, _unpack(batch)

        def open_step() -> Step:
            requests, ours = context.polled(), Batch(list(map(request_of, leases)), tokens, counts)
            sizes = {"tokens": len(tokens), "requests": len(leases), "length": ours.longest()}
            if buffers is not None:
                buffers.require_room(self.layout, self.device, **sizes)
            memory = buffers or StepBuffers(
                self.layout, context.geometry, self.device, **sizes, single_use=True
            )
            refusal = requests.prepare(ours)
            if refusal and context.alone and requests.any_restoring(ours.requests):
                # A lease's own restore holds the window that it has moved on from.
                context.runtime.poll(copies=True)
                refusal = requests.prepare(ours)
            if refusal:
                raise CacheFullError(refusal.reason)
            host = memory.fill(ours, requests.pages)
            if requests.ending:  # Filling the buffers may have ended the step that they wait for.
                requests.end_released()
            return Step(context, ours, memory, host, leases, layerwise=layerwise)

        return context.call(open_step)

    def step_buffers(self, *, tokens: int, requests: int, length: int) -> StepBuffers:
        """Make room for steps of up to `tokens`, from `requests` of up to `length` tokens each."""
        return StepBuffers(
            self.layout,
            self._context.geometry,
            self._context.runtime.pools.device,
            whole_number(tokens, "tokens", 1),
            whole_number(requests, "requests", 1),
            whole_number(length, "length", 1),
        )

    def poll(self) -> list[Violation]:
        """Take in the copies and checks that have ended, and return the canary's findings.

        A lone rank need not call it. With a `group`, every rank must, at the same points: this,
        `verdict`, `synchronize`, `close` and a fetch's `wait` are collective, and with
        `identical_ranks` so is `acquire`.
        """
        return self._context.call(lambda: self._context.runtime.poll())

    def verdict(self) -> list[Violation]:
        """Wait for the canary to check every committed step, and then `poll`."""
        return self._context.call(lambda: self._context.runtime.poll(checks=True))

    def synchronize(self) -> list[Violation]:
        """Wait for every copy and check, and for storage up to its limit, and then `poll`."""
        return self._context.call(self._synchronize)

    def backup(self) -> None:
        """Start to copy to the host all that is worth keeping, without waiting for pressure."""
        self._context.call_soon(self._backup)

    def evict_device(self, tokens: int | None = None, component: str | None = None) -> None:
        """Move at least `tokens` of the coldest unheld tokens to the host, or all of them.

        The component is FULL unless named. SWA pages and states leave with their FULL pages. For
        a component of state, `tokens` counts states.
        """
        index = 0 if component is None else self.layout.index(component)
        pages = self._context.geometry.pages_in(
            index, _ALL if tokens is None else whole_number(tokens, "tokens")
        )
        self._context.call_soon(lambda: self._context.polled().owner.evict(index, pages))

    def evict_host(self, size: int | str | None = None) -> None:
        """Free at least `size` bytes of the host tier, or all that no request or copy needs."""
        wanted = _ALL if size is None else parse_size(size, "size")
        self._context.call_soon(lambda: self._context.polled().planner.evict_host(wanted))

    def flush(self, *, model: str | None = None, namespace: Namespace | None = None) -> None:
        """Empty both tiers. Running requests go on, but nothing that they hold is hit again.

        The weights may have changed, so storage is off until a flush names the `model` again.

        With a `namespace`, drop only what has its salt, its adapter or both, and wait until that
        is deleted from storage too. If that fails, storage is off and `StorageError` is raised.
        """
        if namespace is not None:
            if not isinstance(namespace, Namespace) or namespace.media or model is not None:
                raise InvalidArgumentError(
                    "flush takes either a model, or a Namespace that has no media"
                )
            self._context.call_soon(self._context.flush_namespace, namespace)
            return
        if model is not None:
            require_model(model)
        self._context.call_soon(self._context.flush, model)

    def capacity(self) -> Capacity:
        return self._context.read(lambda: self._context.runtime.capacity())

    def stats(self) -> Stats:
        """A copy of the cache's counts. They can still be read after `close`."""
        return self._context.read(lambda: replace(self._context.stats))

    def check(self) -> None:
        """Check all of the cache's records against each other. Raises `InvariantError`."""
        self._context.call(lambda: check_own_pages(self._context.runtime.planner))

    def close(self) -> None:
        """Release all leases, wait for all copies and writes, and unpin. It can be repeated."""
        self._context.call_soon(self._context.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fit(self, shortage: Callable[[Requests], NotYet | None]) -> Fit:
        context = self._context
        if context.runtime.alone:  # `acquire` and `prepare` would poll first too.
            context.poll()
        final: tuple[type[Exception], ...] = (NeverFitsError, *context.requests.fatal)
        try:
            refusal = shortage(context.requests)
        except final as error:
            return Fit(False, False, str(error))
        return Fit(False, True, refusal.reason) if refusal else Fit(True)

    def _prefetch(self, key: Key) -> Fetch:
        planner = self._context.runtime.planner
        planner.expect(key)
        return Fetch(planner.prefetch(key, awaited=False), self._context)

    def _synchronize(self) -> list[Violation]:
        self._context.runtime.finish_storage()
        self._context.runtime.retire_backups_one_by_one()
        return self._context.runtime.poll(copies=True, checks=True)

    def _backup(self) -> None:
        self._context.polled().owner.back_up_all()
        self._context.runtime.executor.finish_queueing()


context_of: Callable[[PrefixCache], Context] = attrgetter("_context")
"""Gives the context of a cache to the rest of the package. It is not public."""


def _unpack(batch: Iterable[tuple[Lease, TokensLike]]) -> tuple[list[Lease], Tokens, list[int]]:
    try:
        leases, pieces = [], []
        for lease, tokens in batch:
            leases.append(lease)
            pieces.append(tokens)
        counts = list(map(len, pieces))
        if not set(map(type, leases)) <= {Lease}:
            raise TypeError
    except (TypeError, ValueError):
        raise InvalidArgumentError("a batch is a list of (lease, sequence of tokens)") from None
    return leases, joined(pieces), counts
