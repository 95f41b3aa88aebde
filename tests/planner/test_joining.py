"""The tree grows with the tokens in it, not with the requests that have passed through."""

import gc

import pytest
from support import Request, assert_idle, overwrite_pools, prompt, serve, small_cache, small_layout

from hiradix import Media, Namespace
from hiradix._planner.tree.node import Node


def nodes(cache):
    roots = cache._context.runtime.planner.radix.roots.values()
    return [node for root in roots for node in root.subtree() if node is not root]


@pytest.mark.parametrize(("swa", "host"), [(2048, 0), (128, 0), (128, "1MiB")])
def test_a_long_conversation_is_a_few_nodes_and_all_of_it_is_right(swa, host):
    cache = small_cache(small_layout((None, 64)), full=2048, swa=swa, host=host)
    tokens, images = prompt(1, 1500), Namespace(media=[Media(p, "cat") for p in (30, 700)])
    for end in range(13, len(tokens), 12):
        assert serve(cache, tokens[:end], images, generate=tokens[end:][:3]).hit >= end - 13
        cache.synchronize()
    assert len(nodes(cache)) < 12
    other = Namespace(media=[Media(30, "cat"), Media(700, "dog")])
    assert serve(cache, tokens, other, chunk=32).hit <= 700
    if host:
        overwrite_pools(cache)
        assert serve(cache, tokens, images).host_hit >= 1488
    assert_idle(cache)


def test_the_users_of_a_shared_prompt_leave_no_cuts_in_it():
    cache = small_cache(small_layout((None, 64), page_size=1), full=4096, swa=4096, host=0)
    shared, running = prompt(0, 300), []
    for user in range(1, 60):
        running.append(Request(cache, shared + prompt(user, user)).prefill())
        if len(running) > 4:  # The prompt is never unlocked.
            running.pop(0).decode([1]).lease.release()
    assert len([node for node in nodes(cache) if node.end <= 300]) < 12
    for request in running:
        request.decode([1]).lease.release()
    assert_idle(cache)


def test_requests_that_run_together_share_their_cuts_in_a_prompt():
    cache = small_cache(small_layout((None, 64), page_size=1), full=4096, swa=4096, host=0)
    shared = prompt(0, 300)
    running = [Request(cache, shared + prompt(user, user)).prefill() for user in range(1, 60)]
    # Each window starts at a token of its own.
    assert len([node for node in nodes(cache) if node.end <= 300]) < 20
    for request in running:
        request.decode([1, 2]).lease.release()
    assert_idle(cache)


def test_an_earlier_turn_can_still_be_edited():
    cache, tokens = small_cache(small_layout((None, 64)), full=2048, swa=2048), prompt(1, 900)
    for end in range(13, len(tokens), 12):
        serve(cache, tokens[:end])
    assert serve(cache, tokens[:402] + prompt(2, 9)).hit == 400


def test_forgotten_nodes_are_freed_without_the_collector():
    cache = small_cache(host=0)
    gc.collect()
    gc.disable()
    try:
        before = sum(type(thing) is Node for thing in gc.get_objects())
        for tag in range(200):
            serve(cache, prompt(tag, 24))
        after = sum(type(thing) is Node for thing in gc.get_objects())
    finally:
        gc.enable()
    assert after - before <= len(nodes(cache)) + 1
