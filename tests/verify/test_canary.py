import logging
import pickle

import numpy as np
import pytest
import torch
from support import (
    Request,
    assert_idle,
    odd_layout,
    overwrite_pools,
    prompt,
    serve,
    small_cache,
    write_all,
)

from hiradix import CorruptionError, InvariantError, Media, Namespace, Violation
from hiradix._keys import Key, as_tokens
from hiradix._store.pages import OwnPages
from hiradix._verify.checksum import page_hashes, reference_checksums

A = prompt(1, 16)


def blind_step(cache, request, new=None, before_commit=lambda step: None):
    """A step by a model that does not know the right bytes."""
    new = new or request.next_chunk()
    step = cache.prepare([(request.lease, new)])
    write_all(cache, step, [(request, new)])
    before_commit(step)
    step.commit()
    request.tokens += new


def flip(step, layer, page, buffer=1):
    """Change one bit, and return the page's first slot."""
    pages = step.pages(layer)
    number = pages.table[0, page].item()
    pages.kv[buffer].view(torch.uint8)[number].view(-1)[-1] ^= 1
    return number * 4


@pytest.mark.parametrize(("layer", "component"), [(0, "full"), (1, "swa")])
def test_one_damaged_bit_is_named_and_never_served_again(device, layer, component, caplog):
    with small_cache(device=device, verify="log") as cache:
        serve(cache, A)
        request, bystander = Request(cache, [*A, 0]), Request(cache, [*A, 1])
        unrelated, slots = Request(cache, prompt(2, 4)), []
        blind_step(cache, request, before_commit=lambda step: slots.append(flip(step, layer, 2)))
        with caplog.at_level(logging.ERROR, "hiradix"):
            found = cache.verdict()

        assert found == [Violation("bytes", component, layer, "v", slots[0], 8, 8)]
        assert f"component {component!r}, layer {layer}, slot {slots[0]}" in caplog.text
        assert request.lease.error.violations == bystander.lease.error.violations == tuple(found)
        assert unrelated.lease.error is None
        blind_step(cache, request, [1, 2, 3])  # In this mode the engine decides what to do.
        assert cache.match([*request.tokens, 0]).hit <= 8
        assert (cache.verdict(), cache.stats().violations) == ([], 1)
        for each in (request, bystander, unrelated):
            each.lease.release()
        serve(cache, A)
        assert serve(cache, [*A, 0]).hit == 16
        assert_idle(cache)


def test_raise_raises_before_tokens_are_emitted_and_on_every_later_use(device):
    with small_cache(device=device, verify="raise") as cache:
        serve(cache, A)
        request = Request(cache, [*A, 0])
        blind_step(cache, request, before_commit=lambda step: flip(step, 0, 0))
        with pytest.raises(CorruptionError, match="'v' is damaged") as caught:
            cache.verdict()
        with pytest.raises(CorruptionError):
            cache.prepare([(request.lease, [1])])
        assert pickle.loads(pickle.dumps(caught.value)).violations == caught.value.violations
        request.lease.release()
        assert serve(cache, A).hit == 0
        assert_idle(cache)


def test_damage_on_the_host_is_found_after_the_restore(device):
    with small_cache(odd_layout(4), device=device, verify="log") as cache:
        serve(cache, A)
        overwrite_pools(cache)
        cache._context.runtime.executor.memory.host.bytes[0] ^= 0x80
        blind_step(cache, Request(cache, [*A, 0]))
        assert [(v.kind, v.buffer, v.expected_position) for v in cache.verdict()] == [
            ("bytes", "latent", 0)
        ]


def test_a_wrong_translation_after_a_restore_names_both_positions(device, monkeypatch):
    with small_cache(device=device, verify="log") as cache:
        serve(cache, A)
        overwrite_pools(cache)
        link = OwnPages.link
        monkeypatch.setattr(OwnPages, "link", lambda s, c, full, swa: link(s, c, full, swa[::-1]))
        request = Request(cache, [*A, 0])
        with pytest.raises(InvariantError, match="wrong translation"):
            cache.check()
        blind_step(cache, request)
        found = [
            (v.kind, v.component, v.found_position, v.expected_position) for v in cache.verdict()
        ]
        assert found == [("tag", "swa", 12, 8), ("tag", "swa", 8, 12)]


@pytest.mark.parametrize("page", ["of another request", 0, -5, 10**6])
def test_a_table_that_goes_wrong_in_a_later_step_is_found(device, page):
    with small_cache(device=device, swa=64, verify="log") as cache:
        other, request = Request(cache, prompt(2, 16)).prefill(), Request(cache, A).prefill()
        request.decode([1, 2])
        if isinstance(page, str):
            page = cache.prepare([(other.lease, [0])]).pages(1).table[0, 3].item()
        blind_step(cache, request, [3], lambda step: step.pages(1).table[0, 3].fill_(page))
        (violation,) = cache.verdict()
        assert (violation.kind, violation.expected_position) == ("tag", 12)
        assert violation.found_position == (12 if 0 < page < 100 else None)


def test_correct_restores_into_recycled_pages_raise_no_alarm(device):
    with small_cache(odd_layout(4), full=48, swa=48, device=device, verify="raise") as cache:
        hits = [
            serve(cache, prompt(tag, 25 + turn), Namespace(salt=str(tag % 2)), 6).host_hit
            for turn in range(3)
            for tag in range(4)
        ]
        assert hits == [0] * 4 + [24] * 8
        assert cache.verdict() == []


def test_a_hash_covers_the_namespace_the_media_and_every_earlier_token():
    def hashes(tokens, **namespace):
        return page_hashes(Key(as_tokens(tokens), Namespace(**namespace)), 4, 4)

    plain = hashes(A)
    swapped = [*A[:4], A[5], A[4], *A[6:]]
    for other in (
        hashes(swapped),
        hashes(A, media=[Media(4, "x")]),
        hashes(A, media=[Media(7, "x")]),
    ):
        assert (plain == other).tolist() == [True, False, False, False]
    assert len({*plain, *hashes(A, salt="x"), *hashes(A, adapter="x")}) == 12
    growing = Key(as_tokens(A))
    page_hashes(growing, 4, 1)
    assert np.array_equal(page_hashes(growing, 4, 4), plain)


def test_a_checksum_sees_every_bit_and_the_order_of_words():
    size = 23
    pages = torch.randint(256, (size,), dtype=torch.uint8).repeat(8 * size + 2, 1)
    pages[:, :8] = torch.arange(8)
    for bit in range(8 * size):
        pages[bit, bit // 8] ^= 1 << bit % 8
    pages[-1, :8] = torch.arange(8).roll(4)
    sums = reference_checksums([pages], torch.arange(len(pages), dtype=torch.int32))
    assert (sums == sums[-2]).sum() == 1
