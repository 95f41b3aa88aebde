"""The learned order of eviction, on each kind of traffic that LRU serves badly."""

import gc
import os
import random
import subprocess
import sys
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from replaying import behind_vllm, planner_of, small, with_state
from support import assert_idle, prompt, serve, small_cache

from hiradix import InvalidArgumentError, Media, Namespace
from hiradix._base.keys import Key
from hiradix._planner.invariants import check_planner
from hiradix._planner.tree.node import KEPT, Part, Point
from hiradix._planner.tree.queue import Queue, entry_of
from hiradix.replay import Replayer, Setting, uniform_layout

# Each has room for about 8,000 tokens.
FULL = small(2048, layers=(1, 0), page=16, chunk=256, host_memory=6000 * 64)
SWA = small(2048, 1024, window=32, page=16, chunk=256, host_memory=7000 * 64)
SETTINGS = {
    "full": FULL,
    "swa": SWA,
    "no-host": small(8192, 4096, window=32, page=16, chunk=256),
    "state": Setting(
        with_state(FULL.layout, (2048,)),
        device_tokens=2048,
        device_states=16,
        host_memory=7000 * 64,
    ),
    "host-only": behind_vllm(replace(SWA, host_memory=9000 * 64)),
}
every_setting = pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)


class Texts:
    def __init__(self, seed=0):
        self.random, self._tags = np.random.default_rng(seed), count(1 + 10_000 * seed)

    def new(self, length):
        return prompt(next(self._tags), length)


def cycle(texts, documents=30, rounds=5):
    """Each item is a prompt, an answer, and the tokens that a cache without limits would hit."""
    documents = [texts.new(400) for _ in range(documents)]
    for round_ in range(rounds):
        for document in documents:
            yield document + texts.new(10), (), 400 * (round_ > 1)


def flood(texts):
    regulars = [texts.new(400) for _ in range(8)]
    for number in range(400):
        if number % 5:
            yield texts.new(400), (), 0
        else:
            yield regulars[texts.random.integers(8)] + texts.new(40), (), 400 * (number > 150)


def thinking(texts):
    chats = [texts.new(200) for _ in range(16)]
    for turn in range(5):
        for user in texts.random.permutation(16):
            yield chats[user], texts.new(800), (len(chats[user]) - 40) // 16 * 16 * (turn > 1)
            chats[user] = chats[user] + texts.new(40)


def edits(texts):
    """Beside one-off prompts, every other turn replaces the message of the turn before it."""
    chats = [texts.new(256) for _ in range(8)]
    for turn in range(8):
        for user in texts.random.permutation(8):
            message, answer = texts.new(48), texts.new(32)
            yield chats[user] + message, answer, len(chats[user]) * (turn > 2 and turn % 2)
            chats[user] = chats[user] + (message + answer) * (turn % 2)
            for _ in range(3):
                yield texts.new(1100), (), 0


def share_of_hits(replayer, traffic):
    hits = possible = 0
    for tokens, answer, reusable in traffic:
        hits += min(replayer.serve(tokens, answer=answer), reusable)
        possible += reusable
    check_planner(planner_of(replayer))
    return hits / possible


@every_setting
@pytest.mark.parametrize(
    ("traffic", "least"), [(cycle, 0.4), (flood, 0.9), (thinking, 0.9), (edits, 0.8)]
)
def test_it_keeps_what_lru_loses(setting, traffic, least):
    lru, learned = (
        share_of_hits(Replayer(replace(setting, eviction=eviction)), traffic(Texts()))
        for eviction in ("lru", "learned")
    )
    assert lru < 0.7 * least < least < learned


def test_a_cycle_loses_its_hits_gradually():
    shares = [share_of_hits(Replayer(SWA), cycle(Texts(), size)) for size in (12, 24, 48, 96)]
    assert shares[0] == 1 and shares == sorted(shares, reverse=True) and shares[-1] > 0.1


@every_setting
def test_it_starts_as_lru(setting):
    def survivors(eviction):
        replayer, texts = Replayer(replace(setting, eviction=eviction)), Texts()
        prompts = [texts.new(int(texts.random.integers(50, 900))) for _ in range(60)]
        for number, tokens in enumerate(prompts):
            replayer.serve(tokens)
            if number % 3:  # A use that any order would have hit says nothing against LRU.
                replayer.serve(tokens + texts.new(30))
        planner = planner_of(replayer)
        return [planner.match(Key(np.array(tokens))).hit for tokens in prompts]

    hits = survivors("learned")
    assert hits == survivors("lru") and any(hits) and not all(hits)


def test_it_follows_traffic_that_changes():
    """First only short prompts come back, and then only long ones."""

    def phase(texts, back, other):
        waiting = []
        for number in range(700):
            waiting.append(texts.new(back))
            yield waiting[-1], (), 0
            yield texts.new(other), (), 0
            if len(waiting) > 9:
                yield waiting.pop(0) + texts.new(20), (), back * (number > 600)

    replayer, texts = Replayer(FULL), Texts()
    assert share_of_hits(Replayer(replace(FULL, eviction="lru")), phase(texts, 640, 240)) < 0.3
    assert share_of_hits(replayer, phase(texts, 240, 640)) > 0.8
    assert share_of_hits(replayer, phase(texts, 640, 240)) > 0.8


def test_its_memory_is_bounded():
    def records():
        gc.collect()
        return len(policy._by_hash), sum(issubclass(type(o), Point) for o in gc.get_objects())

    replayer, texts = Replayer(small(256, 128, window=32, page=16, chunk=64)), Texts()
    policy, sizes = planner_of(replayer).policy, []
    for _ in range(2):
        for number in range(600):
            replayer.serve(texts.new(100), Namespace(f"{number}"), answer=texts.new(40))
        sizes.append(records())
    assert sizes[0][0] > 0 and all(
        second <= first + 8 for first, second in zip(*sizes, strict=True)
    )


def test_other_namespaces_and_images_are_no_use_of_a_point():
    replayer, tokens = Replayer(SWA), prompt(1, 400)
    spaces = [Namespace("a"), Namespace("b"), *(Namespace(media=[Media(5, n)]) for n in "xy")]
    for namespace in spaces:
        replayer.serve(tokens, namespace)
    hazards = planner_of(replayer).policy._hazards
    assert hazards._uses.sum() == 0
    replayer.serve(tokens, spaces[-1])
    assert hazards._uses.sum() == 1


def test_processes_with_other_hashes_of_text_decide_alike():
    script = (
        "from test_learned import *; r = Replayer(SWA)"
        "; space = Namespace('s', media=[Media(3, 'x')])"
        "; print([r.serve(p, space, answer=a) for p, a, _ in flood(Texts())])"
    )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    runs = [
        subprocess.Popen([sys.executable, "-c", script], env=env | more, stdout=subprocess.PIPE)
        for more in ({"PYTHONHASHSEED": "1"}, {"PYTHONHASHSEED": "2"})
    ]
    first, second = (run.communicate()[0] for run in runs)
    assert first == second and b"400" in first


def test_a_priority_outweighs_what_was_learned():
    replayer, texts = Replayer(SWA), Texts()
    share_of_hits(replayer, flood(texts))
    favoured, plain = texts.new(400), texts.new(400)
    replayer.serve(favoured, priority=8)
    replayer.serve(plain)
    share_of_hits(replayer, cycle(texts, 25, 3))
    assert (replayer.serve([*favoured, 1]), replayer.serve([*plain, 1])) == (400, 0)


@pytest.mark.parametrize("eviction", ["learned", "lru"])
@pytest.mark.parametrize("waits", [True, False])
def test_a_waiting_request_keeps_its_prefix(eviction, waits):
    cache = small_cache(full=256, swa=256, host=0, eviction=eviction)
    for tag in [*range(1, 9)] * 6:  # A cycle, in which a new prompt is worth least.
        serve(cache, prompt(tag, 41))
    serve(cache, queued := prompt(50, 41))
    for tag in range(60, 65) if eviction == "lru" else ():
        serve(cache, prompt(tag, 41))
    if waits:
        cache.prefetch(queued)
    for tag in (70, 71, 72):
        serve(cache, prompt(tag, 41))
    assert serve(cache, queued).hit == 40 * waits
    assert_idle(cache)


@pytest.mark.parametrize("wrong", ["LRU", "", None, 1])
def test_another_order_is_refused(wrong):
    for make in (small_cache, small):
        with pytest.raises(InvalidArgumentError, match="eviction must be 'learned' or 'lru', got"):
            make(eviction=wrong)


def test_a_prompt_that_hundreds_of_running_requests_share_is_never_lost():
    """Their windows have moved on, so only the order of eviction keeps the start of its window."""
    draw, pools = random.Random(0), {"full": 196_608, "swa": 172_032}
    replayer = Replayer(Setting(uniform_layout(1, 5, page_size=1), device_tokens=pools))

    def text(length):
        return np.array([draw.randrange(32_000) for _ in range(length)])

    for document in [text(24_576) for _ in range(10)] * 2:  # LRU loses these.
        replayer.serve(document)
    for _ in range(64):
        replayer.serve(text(512), answer=text(8), overlap=64)
    replayer.flush()
    shared, hits = text(8192), []
    turns = [(text(draw.randint(16, 400)), text(draw.randint(8, 64))) for _ in range(4000)]
    for number, (question, answer) in enumerate(turns[:-4]):
        replayer.expect(np.concatenate([shared, turns[number + 4][0]]))
        overlap = draw.randint(50, 450) if number > 3 else 0
        tokens = np.concatenate([shared, question])
        hits.append(replayer.serve(tokens, answer=answer, overlap=overlap))
    assert planner_of(replayer).policy._rates and min(hits[2:]) >= len(shared)


def test_of_parts_that_were_used_together_the_one_with_the_low_score_goes():
    queue, parts, scores = Queue(lambda *_: None), [], {1: 5.0, 2: 9.0, 3: 1.0}
    queue.scores.score = lambda point, *_: scores[point.time]
    for end, (used, time) in enumerate([(10, 1), (20, 2), (20, 3)]):
        node = SimpleNamespace(end=end, serial=end, live_children=0)
        parts.append(Part(node, 1, used=used, worth=KEPT, point=Point(7, time)))
        queue.add(entry_of(parts[-1]), 1)
    assert queue.first() is parts[2]
