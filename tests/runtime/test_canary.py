import enum
import logging
import pickle

import numpy as np
import pytest
import torch
from support import (
    Request,
    assert_idle,
    commit_unwritten,
    new_rows,
    odd_layout,
    overwrite_pools,
    prompt,
    serve,
    small_cache,
    small_layout,
    stall,
    write_all,
)

from hiradix import CorruptionError, InvariantError, Media, Namespace, Violation
from hiradix._base.keys import Key, as_tokens
from hiradix._planner.device_pages import OwnPages
from hiradix._transfer.device.checksum import page_hashes, reference_checksums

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


@pytest.mark.parametrize("put_off", ["backup", "evict_device", "evict_host"])
def test_a_call_from_a_finalizer_does_not_swallow_the_verdict(put_off):
    with small_cache(verify="raise") as cache:
        serve(cache, A)
        request = Request(cache, [*A, 0])
        blind_step(cache, request, before_commit=lambda step: flip(step, 0, 0))
        cache._context.call(getattr(cache, put_off))
        with pytest.raises(CorruptionError, match="'v' is damaged"):
            cache.verdict()
        request.lease.release()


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


class Tenant(enum.StrEnum):
    ACME = "acme"


class Picture(Media):
    def __repr__(self):
        return f"<picture at {id(self)}>"


def unread_run(cache, namespace):
    with cache.acquire([*A, 0], namespace) as lease:
        commit_unwritten(cache, lease, [*A, 0][lease.hit :])
    return lease.hit


@pytest.mark.parametrize(
    ("plain", "same"), [("acme", Tenant.ACME), ("acme", np.str_("acme")), (b"a", np.bytes_(b"a"))]
)
def test_equal_names_of_other_types_raise_no_alarm(plain, same):
    for make in (
        lambda name: Namespace(salt=name),
        lambda name: Namespace(adapter=name),
        lambda name: Namespace(media=[Media(0, name)]),
        lambda name: Namespace(media=[Picture(0, name)]),
    ):
        cache = small_cache(verify="raise")
        assert [unread_run(cache, make(name)) for name in (plain, same)] == [0, 16]
        assert cache.verdict() == []


@pytest.mark.parametrize("seed", range(4))
def test_requests_that_compute_one_prompt_with_other_bytes_raise_no_alarm(device, seed):
    """Rounding depends on the batch, so a prefix's pages come from whoever committed each first,
    in each component and tier."""
    random, running = np.random.default_rng(seed), []
    with small_cache(full=160, swa=120, host="24KiB", device=device, verify="raise") as cache:
        for _ in range(250):
            if len(running) < 3:
                tokens = prompt(int(random.integers(2)), 48)
                running.append((cache.acquire(tokens[: random.integers(1, 40)], chunk=8), tokens))
            members = [running[i] for i in random.permutation(len(running))[:2]]
            steps = [
                cache.prepare([(lease, tokens[lease.length :][: random.integers(1, 9)])])
                for lease, tokens in members
            ]
            for step in steps:
                for layer in cache.layout.layers:
                    step.write(layer, *torch.randn(2, step.num_tokens, 1, 8, device=device))
            for step in reversed(steps):
                step.commit([random.integers(step.num_tokens + 1)])
            for member in members:
                if member[0].length == 48 or random.random() < 0.15:
                    member[0].release()
                    running.remove(member)
            if (choice := random.integers(12)) < 2:
                cache.evict_device(component=("full", "swa")[choice])
            elif choice == 2:
                cache.evict_host(4096)
            cache.synchronize()
        assert cache.stats().hit_host and not cache.stats().violations


@pytest.mark.gpu
def test_a_page_that_is_written_sealed_and_read_on_three_streams_raises_no_alarm():
    with small_cache(small_layout([None]), device="cuda", host=0, verify="raise") as cache:
        for tag in range(2):  # The first lap loads the kernels.
            request, new = Request(cache, prompt(tag, 16)).prefill(), [1, 2, 3, 4]
            rows = new_rows(cache, [(request, new)], 0)
            with torch.cuda.stream(writer := torch.cuda.Stream()):
                step = cache.prepare([(request.lease, new)])
                stall(writer)
                step.write(0, *rows)
                step.commit()
            request.lease.release()  # Decoded pages are sealed here.
            reader = torch.cuda.Stream()
            with torch.cuda.stream(reader), cache.acquire([*request.prompt, *new, 0]) as lease:
                assert lease.hit == 20
                commit_unwritten(cache, lease, [0])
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
