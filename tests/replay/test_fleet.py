from contextlib import ExitStack
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
from replaying import KINDS, chats, real_cache, run_for_real, small, tokens

from hiradix import InvalidArgumentError, Namespace, Storage
from hiradix._base.keys import Key
from hiradix._planner.frontends.waiting import Patience
from hiradix._storage.store import StoreSettings
from hiradix._storage.stores.folder import Folder
from hiradix.replay import Fleet, Replayer
from hiradix.replay._routing import PrefixRouter
from hiradix.replay._storage import SizeStore

ROOMY = small(1 << 15, layers=(1, 0), page=16)
WITH_HOST = replace(ROOMY, host_memory="4MiB")


def served(fleet, prompts):
    for prompt in prompts:
        fleet.serve(prompt)
    return fleet.finish()


def conversations(users, turns, system):
    """All share `system` tokens. Each turn adds 32, and the users come in a new order."""
    random = np.random.default_rng(0)
    for turn in range(1, turns + 1):
        for user in random.permutation(users):
            yield np.concatenate([tokens(0, system), tokens(10_000 * (user + 1), 32 * turn + 1)])


def test_a_fleet_of_one_is_a_replayer():
    setting = replace(KINDS["swa"], host_memory="128KiB")
    fleet, replayer = Fleet(setting, route="prefix"), Replayer(setting)
    assert [fleet.serve(**r) for r in chats(60)] == [replayer.serve(**r) for r in chats(60)]
    ours, theirs = fleet.finish(), replayer.finish()
    assert ours["hits"] == theirs["hits"] | {"storage": 0}
    assert ours["bytes_copied"] == theirs["bytes_copied"] | {"to_storage": 0, "from_storage": 0}
    assert ours.keys() - theirs.keys() == {
        *("replicas", "route", "requests_by_replica", "storage_bytes", "storage_used_bytes")
    }
    for name in theirs.keys() - {"hits", "bytes_copied", "us_per_request"}:
        assert ours[name] == theirs[name]


def test_round_robin_takes_turns_and_the_counts_add_up():
    fleet, prompt = Fleet(small(), replicas=3), tokens(0, 21)
    assert [fleet.serve(prompt) for _ in range(7)] == [0, 0, 0, 20, 20, 20, 20]
    fleet.serve(tokens(0, 1000))
    report = fleet.finish()
    assert report["requests_by_replica"] == [3, 3, 2]
    assert (report["requests"], report["never_fit_requests"]) == (8, 1)
    assert report["hit_rate"] == 80 / 1147
    assert sum((report["hits"] | report["misses"]).values()) == report["prompt_tokens"] == 1147


def test_random_routes_are_the_same_each_time():
    first, second = (
        served(Fleet(small(), replicas=4, route="random"), [[1]] * 200)["requests_by_replica"]
        for _ in range(2)
    )
    assert first == second != [50] * 4
    assert min(first) > 30


@pytest.mark.parametrize("system", [0, 64, 4096])
def test_the_prefix_router_follows_conversations_but_not_a_system_prompt(system):
    prompts = list(conversations(64, 5, system))
    best = served(Fleet(ROOMY), prompts)["hits"]["device"] - 7 * system
    routed = served(Fleet(ROOMY, replicas=8, route="prefix"), prompts)
    assert routed["hits"]["device"] == best
    assert max(routed["requests_by_replica"]) <= 1.25 * len(prompts) / 8


def test_the_prefix_router_spreads_one_prompt_and_one_endless_conversation():
    for prompts in ([tokens(0, 100)] * 400, [tokens(0, 17 + 16 * n) for n in range(400)]):
        counts = served(Fleet(ROOMY, replicas=4, route="prefix"), prompts)["requests_by_replica"]
        assert max(counts) - min(counts) <= 33


def test_the_prefix_router_follows_answers_and_keeps_namespaces_apart():
    fleet = Fleet(ROOMY, replicas=4, route="prefix")
    fleet.serve(tokens(0, 5), answer=tokens(5, 95))
    assert fleet.serve(tokens(0, 120)) == 96
    fleet.serve(tokens(0, 120), Namespace("another"))
    assert fleet.finish()["requests_by_replica"] == [2, 1, 0, 0]


def test_the_prefix_router_forgets_what_no_replica_can_have():
    router = PrefixRouter(2, small(1024, layers=(1, 0), page=16))
    for n in range(1000):
        router(Key(tokens(1000 * n, 160)), tokens(0, 0))
    assert 128 < len(router._sent._young) + len(router._sent._old) < 300
    assert len(router._recent) == sum(router._loads) == sum(router._matches.values()) == 128


def test_a_flush_empties_every_replica_but_not_storage():
    prompt = tokens(0, 513)
    for storage, hits in ((0, [0, 0, 0, 0]), ("1MiB", [0, 512, 512, 512])):
        fleet = Fleet(WITH_HOST, replicas=2, storage=storage)
        before = [fleet.serve(prompt) for _ in range(2)]
        fleet.flush()
        assert before + [fleet.serve(prompt) for _ in range(2)] == hits
        report = fleet.finish()
        assert report["hits"] == {"device": 0, "host": 0, "storage": sum(hits)}
        assert report["hit_rate"] == sum(hits) / (4 * 513)


def test_storage_has_the_threshold_of_the_servers():
    assert Patience().prefetch_threshold == 256
    for length, hit in ((255, 0), (257, 256)):
        fleet = Fleet(WITH_HOST, replicas=2, storage="1MiB")
        assert [fleet.serve(tokens(0, length)) for _ in range(2)] == [0, hit]


def test_packed_pages_take_less_storage():
    setting = replace(small(8192, layers=(8, 0), page=64), host_memory="16MiB")
    raw, packed = (
        served(Fleet(replace(setting, pack=pack), storage="16MiB"), [tokens(0, 4096)])
        for pack in (False, True)
    )
    assert 0.6 < packed["storage_used_bytes"] / raw["storage_used_bytes"] < 0.9


@pytest.mark.parametrize("kind", KINDS)
def test_storage_equals_real_caches_that_share_a_folder(kind, tmp_path):
    setting, size = replace(KINDS[kind], host_memory=KINDS[kind].device_bytes), 250 << 10
    fleet = Fleet(setting, replicas=2, storage=size, prefetch_threshold=0)
    requests, hits = list(chats(45)), []
    with ExitStack() as stack:
        storage = Storage(tmp_path, model="m", size=size)
        caches = [stack.enter_context(real_cache(setting, storage=storage)) for _ in range(2)]
        for request, cache in zip(requests, cycle(caches)):
            assert cache.prefetch(request["prompt"], request["namespace"]).wait(30)
            hits.append(run_for_real(cache, 8192, **request, every=16, prefilled=cache.synchronize))
            cache.synchronize()
        stats = [cache.stats() for cache in caches]
    assert [fleet.serve(**request) for request in requests] == hits
    report = fleet.finish()
    assert report["hits"]["storage"] == sum(s.hit_storage for s in stats) > 0
    assert report["bytes_copied"]["to_storage"] == sum(s.storage_write_bytes for s in stats)
    assert report["bytes_copied"]["from_storage"] == sum(s.storage_read_bytes for s in stats)
    files = [-(-f.stat().st_size // 4096) * 4096 for f in tmp_path.glob("hiradix/objects/*")]
    assert report["storage_used_bytes"] == sum(files) > 0.9 * size
    assert 4096 * sum(s.storage_writes for s in stats) > size  # So it has evicted.


def test_the_store_evicts_and_refuses_as_a_folder_does(tmp_path):
    ours, real = SizeStore(40_000), Folder(StoreSettings(str(tmp_path), size=(40_000)))
    random, names, outcomes = np.random.default_rng(0), [f"{n:064x}" for n in range(12)], set()
    for _ in range(150):
        name, *chain = map(str, random.choice(names, 4, replace=False))
        if not ours.exists([name])[0]:
            size = int(random.choice([80, 4096, 4097, 15_000, 41_000]))
            outcomes.add(fitted := ours.put(name, size, chain))
            assert real.put([(name, *real.buffers([size]), size)], chain) == fitted
        ours.touch(chain[:2])
        real.touch(chain[:2])
        assert ours.exists(names) == real.exists(names)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"setting": "big"}, "must be a Setting"),
        ({"replicas": 0}, "replicas must be an integer"),
        ({"replicas": 4097}, "at most 4,096"),
        ({"replicas": 4096, "setting": small(1 << 20)}, "all together have at most"),
        ({"replicas": 17, "setting": small(host_memory="256TiB")}, "all together have at most"),
        ({"route": "best"}, "must be 'round-robin', 'random' or 'prefix'"),
        ({"storage": "lots"}, "storage must be a size"),
        ({"storage": 512}, "storage is 512 B, but one page"),
        ({"storage": 1 << 60}, "storage is too large"),
        ({"storage": "1GiB", "setting": ROOMY}, "needs host memory"),
        ({"prefetch_threshold": -1}, "prefetch_threshold must be"),
    ],
)
def test_a_bad_fleet_is_refused(options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        Fleet(**{"setting": WITH_HOST} | options)


def test_a_bad_request_takes_no_turn():
    fleet = Fleet(ROOMY, replicas=2)
    for prompt in ([], [-1]):
        with pytest.raises(InvalidArgumentError):
            fleet.serve(prompt)
    assert served(fleet, [[1]])["requests_by_replica"] == [1, 0]
