"""A replay of the library's own trace gives the hit rate that the library had."""

import pytest
import torch
from recorded import Chats, replayed
from support import small_layout

from hiradix import Buffer, CacheFullError, Component, Layout, PrefixCache

CHUNK = 128
FULL = small_layout([None], 8).components[0]
STATE = Component("state", [Buffer(1, "state", (512,), "float32")], state=True)
CACHES = {
    "window": (small_layout((None, 32, 32), 8), {"device_tokens": {"full": 6144, "swa": 2048}}),
    "state": (Layout([FULL, STATE], 8), {"device_tokens": 6144, "device_states": 48}),
}


def run(cache, chats, turns, together=4):
    """Continuous batching. An answer's steps have several tokens, as with a draft."""
    running, waiting = {}, None
    while turns or running:
        if turns and len(running) < together:
            chat, prompt, answer = waiting = waiting or chats.next_turn()
            try:
                running[cache.acquire(prompt, chunk=CHUNK)] = chat, len(prompt), prompt + answer
                turns, waiting = turns - 1, None
            except CacheFullError:
                pass
        batch = []
        for lease, (_, prompt, tokens) in running.items():
            end = min(prompt, lease.length + CHUNK) if lease.length < prompt else lease.length + 4
            batch.append((lease, tokens[lease.length : min(end, lease.next_snapshot or end)]))
        step = cache.prepare(batch)
        step.wait()
        if STATE in cache.layout.components:
            step.write_states(1, torch.zeros(len(batch), 512))
        step.commit()
        for lease in [lease for lease, turn in running.items() if lease.length == len(turn[2])]:
            chat, _, tokens = running.pop(lease)
            chats.end_turn(chat, tokens)
            lease.release()


@pytest.mark.parametrize(
    ("name", "together"),
    [("window", 16), *(pytest.param(name, 4, marks=pytest.mark.slow) for name in CACHES)],
)
def test_the_replay_is_within_one_point(name, together, tmp_path):
    (layout, sizes), path = CACHES[name], tmp_path / "trace.jsonl"
    with PrefixCache(layout, device="cpu", host_memory="1MiB", record=path, **sizes) as cache:
        run(cache, Chats(200, longest=300), 1000, together)
    live, result = cache.stats(), replayed(path)
    assert min(live.hit_device, live.hit_host, live.miss_evicted, live.host_evicted_pages) > 0
    assert (result["requests"], result["prompt_tokens"]) == (live.requests, live.prompt_tokens)
    rate = (live.hit_device + live.hit_host) / live.prompt_tokens
    assert result["hit_rate"] == pytest.approx(rate, abs=0.01)
