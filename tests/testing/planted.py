"""Bugs to plant in the cache. Each wraps a method, so that it survives changes to that method."""

import torch

from hiradix import PrefixCache
from hiradix._base.keys import Key
from hiradix._base.rules import Window
from hiradix._library.step.buffers import StepBuffers
from hiradix._library.step.write import Writer
from hiradix._planner.device_pages import OwnPages
from hiradix._planner.frontends.own.batch import Batch
from hiradix._planner.frontends.own.requests import Requests
from hiradix._planner.owners.device import DeviceOwner
from hiradix._planner.planner import Planner
from hiradix._planner.tree.node import Restore
from hiradix._planner.tree.radix import Radix
from hiradix._runtime.canary import Canary
from hiradix._transfer import executor
from hiradix._transfer.executor import Executor

PLANTS = {}
"""By name: what plants the bug, and the kinds of check that may be the first to see it."""


def plant(owner, attribute, *kinds):
    """The decorated function replaces the attribute, and takes the original first."""

    def register(bug):
        def install(monkeypatch):
            original = getattr(owner, attribute)
            monkeypatch.setattr(owner, attribute, lambda *a, **k: bug(original, *a, **k))

        PLANTS[bug.__name__] = install, kinds
        return bug

    return register


@plant(DeviceOwner, "fill", "bytes", "leak")
def translation_not_rebuilt(fill, owner, *args):
    owner.pages.link = lambda *_: None
    try:
        return fill(owner, *args)
    finally:
        del owner.pages.link


@plant(Planner, "retire", "bytes")
def packed_overflow_ignored(retire, planner, results):
    retire(planner, [result._replace(sizes=b"") for result in results])


@plant(OwnPages, "translate", "bytes")
def translation_memoised(translate, pages, component, full):
    if full.ndim < 2:  # Only the steps' tables come from the memo.
        return translate(pages, component, full)
    memo = vars(pages).setdefault("memo", {})
    return memo.setdefault(
        (component, full.shape, full.tobytes()), translate(pages, component, full)
    ).copy()


@plant(Window, "first_page", "bytes", "hit", "restore", "refusal")
def held_window_one_page_short(first_page, window, position):
    page = first_page(window, position)
    return min(page + bool(page), position // window.page_size)


@plant(Window, "first_page_of_each", "bytes")
def table_window_one_page_short(first_pages, window, positions):
    pages = first_pages(window, positions)
    return pages + (pages > 0)


@plant(Executor, "wait", "bytes")
def source_freed_during_its_copy(wait, executor, restore, fence, layer=None):
    wait(executor, restore, 0, layer)


@plant(Executor, "wait", "bytes")
def missing_stream_wait(wait, executor, restore, fence, layer=None):
    wait(executor, 0, fence, layer)


@plant(Executor, "submit", "bytes")
def restore_overtakes_its_backup(submit, executor, plan):
    submit(executor, plan._replace(after=0))


@plant(executor, "last_planes", "bytes")
def layer_waits_one_plane_early(last_planes, layout):
    return {layer: max(0, plane - 1) for layer, plane in last_planes(layout).items()}


@plant(PrefixCache, "prepare", "bytes")
def graph_replay_does_not_wait(prepare, cache, batch, **options):
    return prepare(cache, batch, **options | {"layerwise": True})


@plant(Planner, "restore", "bytes")
def no_wait_for_the_restore_of_another_lease(restore, planner, request, *args, **options):
    earlier = set(planner.copies.in_flight)
    refusal = restore(planner, request, *args, **options)
    if request.hold.restore in earlier:
        request.hold.restore = 0
    return refusal


def _fill_all_but(padding, fill, buffers, batch, pages):
    used = buffers._batch is not None
    stale = padding(buffers.fields)[..., len(batch.tokens) :]
    before = stale.clone()
    host = fill(buffers, batch, pages)
    if used:
        stale.copy_(before)
    return host


@plant(StepBuffers, "fill", "padding")
def padded_positions_not_reset(*args):
    return _fill_all_but(lambda fields: fields.positions, *args)


@plant(StepBuffers, "fill", "padding", "bytes")
def padded_slots_not_reset(*args):
    return _fill_all_but(lambda fields: fields.slots, *args)


@plant(Writer, "write", "bytes")
def padding_is_written(write, writer, layer, sources, slots, real_tokens):
    write(writer, layer, sources, slots, torch.full_like(real_tokens, slots.shape[1]))


@plant(Radix, "lookup", "hit")
def hit_too_short(lookup, radix, key, limit):
    found = lookup(radix, key, limit)
    return lookup(radix, key, found.hit - 1) if found.hit > found.device_hit else found


@plant(Key, "media_in", "hit", "bytes")
def media_ignored(media_in, key, start, end):
    return media_in(key, start, end) if end <= key.lookahead else ()


@plant(Planner, "flush", "hit", "leak")
def flush_misses_salted_requests(flush, planner, *namespace):
    roots = planner.radix.roots
    salted = {label: roots.pop(label) for label in list(roots) if label[0]}
    flush(planner, *namespace)
    roots.update(salted)


@plant(Planner, "retire", "leak", "refusal", "progress")
def restore_leaks_a_lock(retire, planner, results):
    results = list(results)
    for result in results:
        if isinstance(copy := planner.copies.in_flight[result.id], Restore):
            planner.holds.take(planner.holds.frame(copy.hold.tip, copy.hold.hints))
    retire(planner, results)


@plant(Planner, "retire", "failure", "bytes")
def failed_copy_counts_as_done(retire, planner, results):
    retire(planner, [result._replace(error=None) for result in results])


@plant(DeviceOwner, "shortage", "refusal")
def refusal_evicts(shortage, owner, *args):
    if refusal := shortage(owner, *args):
        owner.evict(0, 1)
    return refusal


@plant(Requests, "commit", "step", "hit")
def rejected_drafts_are_kept(commit, requests, batch, accepted, *tokens):
    pairs = zip(accepted, batch.counts, strict=True)
    commit(requests, batch, [count if taken else 0 for taken, count in pairs], *tokens)


@plant(Batch, "require_fresh", "misuse", "atomic")
def superseded_step_is_accepted(require_fresh, batch):
    if all(request.batch is None for request in batch.requests):
        require_fresh(batch)


@plant(Canary, "check", "canary")
def canary_reads_no_bytes(check, canary, *args, read_bytes):
    check(canary, *args, read_bytes=False)


@plant(Canary, "seal", "canary", "CorruptionError")
def canary_raises_false_alarms(seal, canary, component, key, start, pages):
    seal(canary, component, key, start, pages[:2])
