"""A Valkey Cluster and Sentinel, while their servers fail and their slots move."""

import contextlib
import itertools
import random
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import stores
from stored import A, eventually, fetch_and_serve, hit_after_restart, opened, stored_cache, write
from stores import ask
from support import prompt, serve

from hiradix import Namespace, StorageError
from hiradix._storage.backend import StorageBackend
from hiradix._storage.round_trip import round_trip
from hiradix.testing import check_store

pytestmark = pytest.mark.stores

NAMES = [f"{number:064x}" for number in range(60)]


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with stores.cluster(tmp_path_factory.mktemp("cluster")) as servers:
        yield servers


@pytest.fixture
def cluster(shared_cluster):
    for node in shared_cluster.nodes:
        ask(node, "FLUSHALL")
    return shared_cluster


@contextlib.contextmanager
def replicated(mode, folder):
    """Servers with a `primary` that has a `replica`."""
    if mode == "cluster":
        with stores.cluster(folder, replica=True) as servers:
            servers.primary, servers.sentinel = servers.nodes[0], None
            yield servers
    else:
        with stores.watched(folder) as servers:
            servers.nodes = [servers.primary]
            yield servers


@pytest.fixture(scope="module", params=["cluster", "sentinel"])
def shared_fleet(request, tmp_path_factory):
    with replicated(request.param, tmp_path_factory.mktemp("fleet")) as servers:
        yield servers


@pytest.fixture
def fleet(shared_fleet):
    for node in shared_fleet.nodes:
        ask(node, "FLUSHALL")
    stores.await_replica(shared_fleet.primary)
    return shared_fleet


def content(name):
    return random.Random(name).randbytes(20_000 + int(name, 16))


def put(store, names):
    contents = list(map(content, names))
    buffers = store.buffers(list(map(len, contents)))
    for buffer, data in zip(buffers, contents, strict=True):
        buffer.data[: len(data)] = data
    assert store.put(list(zip(names, buffers, map(len, contents), strict=True)), ())


def get(store, names):
    """How many came. Each must have its own bytes."""
    buffers = store.buffers([30_000] * len(names))
    sizes = store.get(names, buffers)
    for name, buffer, size in zip(names, buffers, sizes, strict=True):
        assert size is None or buffer[:size].tobytes() == content(name)
    return len(names) - sizes.count(None)


@contextlib.contextmanager
def load(step, threads=3):
    """Repeat `step` on some threads. Yields a function that waits for some more rounds."""
    done, rounds = threading.Event(), []

    def repeat():
        while not done.is_set():
            rounds.append(step())

    def more():
        goal = len(rounds) + 3 * threads
        eventually(lambda: len(rounds) >= goal or any(run.done() for run in runs))

    with ThreadPoolExecutor(threads) as pool:
        runs = [pool.submit(repeat) for _ in range(threads)]
        try:
            more()
            yield more
            more()
        finally:
            done.set()
    for run in runs:
        run.result()


@contextlib.contextmanager
def migration(cluster, name):
    """Move a name's slot to another node. Yields the source and a function that moves the keys."""
    slot = ask(cluster.nodes[0], "CLUSTER", "KEYSLOT", f"hiradix:{name}")
    (source,) = (node for node in cluster.nodes if ask(node, "CLUSTER", "COUNTKEYSINSLOT", slot))
    target, other = (node for node in cluster.nodes if node is not source)

    def move_keys():
        if keys := ask(source, "CLUSTER", "GETKEYSINSLOT", slot, 100):
            destination = ["127.0.0.1", target.port, "", 0, 60_000, "AUTH", stores.PASSWORD]
            ask(source, "MIGRATE", *destination, "KEYS", *keys)

    ask(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
    ask(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
    try:
        yield source, move_keys
    finally:
        move_keys()
        for node in (target, source, other):
            ask(node, "CLUSTER", "SETSLOT", slot, "NODE", target.id)
        eventually(lambda: len({str(epochs(node)) for node in cluster.nodes}) == 1)
        eventually(lambda: len(set(epochs(source))) == 3)


def epochs(node):
    return [line.split()[6] for line in sorted(ask(node, "CLUSTER", "NODES").splitlines())]


def promote(fleet):
    """Have the replica take over, without the wait in which its primary is found to be dead."""
    if not fleet.sentinel:
        return ask(fleet.replica, "CLUSTER", "FAILOVER", "TAKEOVER")
    return ask(fleet.sentinel, "SENTINEL", "FAILOVER", "kv")


def await_discovery(fleet):
    """Wait until the server that a URL names knows of the replica."""
    if fleet.sentinel:
        eventually(lambda: "b'ok'" in str(ask(fleet.sentinel, "SENTINEL", "REPLICAS", "kv")))
    else:
        ask(fleet.primary, "SET", "{b}", "")  # A replica is not listed before it has had a write.
        eventually(lambda: fleet.replica.id in str(ask(fleet.primary, "CLUSTER", "SLOTS")).encode())


def objects(node):
    return set(ask(node, "KEYS", "hiradix:" + "?" * 64))


def failure(call):
    try:
        call()
    except StorageError as error:
        return str(error)
    return ""


def test_any_node_or_a_list_with_a_dead_one_gives_the_whole_cluster(cluster):
    first, second, third = cluster.nodes
    write(first.url, A)
    assert hit_after_restart(second.url, A) == 600
    assert hit_after_restart(third.url.replace("@", f"@127.0.0.1:{stores.free_port()},"), A) == 600


def test_the_kit_passes(fleet):
    check_store(fleet.url)


def test_the_commands_that_the_manual_lists_are_enough_and_raise_no_warning(fleet, caplog):
    manual = (Path(__file__).parents[2] / "docs/stores/valkey.md").read_text()
    rights = re.search(r"ACL SETUSER kv (.*?)```", manual, re.S)[1].split()
    for node in fleet.nodes:
        ask(node, "ACL", "SETUSER", "kv", *rights)
    url = re.sub("//.*@", "//kv:PASSWORD@", fleet.url)
    write(url, A)
    assert hit_after_restart(url, A) == 600 and not caplog.text
    with contextlib.closing(StorageBackend(url, model="m", ttl=900).make_store()) as store:
        put(store, NAMES)
        assert all(store.touch(NAMES)) and len(list(store.scan())) == len(NAMES) + 5
        store.clear()
    assert round_trip(StorageBackend(url, model="m")).problems == []


def test_moving_slots_cost_no_object_and_no_error(cluster):
    def step():
        put(store, NAMES[1::2])
        assert get(store, NAMES) == len(NAMES) and all(store.touch(NAMES))

    with opened(cluster.url) as store:
        put(store, NAMES)
        with load(step) as more:
            for name in NAMES[:2]:
                with migration(cluster, name) as (source, move_keys):
                    ask(source, "CONFIG", "RESETSTAT")
                    more()
                    move_keys()
                    more()
                more()
                errors = ask(source, "INFO", "errorstats")
                assert b"errorstat_ASK" in errors and b"errorstat_MOVED" in errors


def test_a_clear_covers_every_primary_and_spares_other_endings(cluster):
    with opened(cluster.url) as store:
        put(store, NAMES)
        assert all(ask(node, "DBSIZE") for node in cluster.nodes)
        store.clear("1?")
        assert sorted(item.name for item in store.scan()) == NAMES[:16] + NAMES[32:]
        store.clear()
    assert not any(ask(node, "DBSIZE") for node in cluster.nodes)


def test_a_clear_fails_while_a_primary_hangs(cluster):
    store = StorageBackend(cluster.url, model="m", timeout=0.5).make_store()
    cluster.nodes[2].send(signal.SIGSTOP)
    try:
        eventually(lambda: f"{cluster.nodes[2].port}: " in (failure(store.clear) or pytest.fail()))
    finally:
        cluster.nodes[2].send(signal.SIGCONT)


def test_a_clear_fails_while_a_slot_moves_and_a_deletion_follows_the_key(cluster):
    with opened(cluster.url) as store:
        put(store, NAMES[:1])
        with migration(cluster, NAMES[0]) as (_, move_keys):
            move_keys()
            with pytest.raises(StorageError, match="a slot is moving"):
                store.clear()
            store.delete(NAMES[:1])
            assert not any(ask(node, "DBSIZE") for node in cluster.nodes)


@pytest.mark.parametrize("moves", [1, 2])
def test_a_listing_fails_if_a_slot_has_moved_meanwhile_even_if_it_came_back(cluster, moves):
    with opened(cluster.url) as store:
        put(store, NAMES)
        while True:  # A slot goes to the first of the other nodes, so it soon goes to and fro.
            with migration(cluster, NAMES[0]) as (source, _):
                if source is not cluster.nodes[2]:
                    break
        next(listing := store.scan())
        for _ in range(moves):
            with migration(cluster, NAMES[0]):
                pass
        with pytest.raises(StorageError, match="changed meanwhile"):
            list(listing)


def test_a_clear_fails_while_a_replica_lags(fleet):
    with contextlib.closing(StorageBackend(fleet.url, model="m", timeout=2).make_store()) as store:
        put(store, NAMES)
        eventually(lambda: objects(fleet.replica))
        fleet.replica.send(signal.SIGSTOP)
        try:
            for _ in range(2):  # The second finds nothing to delete.
                eventually(lambda: "a replica lags" in (failure(store.clear) or pytest.fail()))
        finally:
            fleet.replica.send(signal.SIGCONT)
        eventually(lambda: not failure(store.clear))
        assert not objects(fleet.replica)


@pytest.mark.parametrize("mode", ["cluster", "sentinel"])
def test_a_failover_under_load_costs_only_hits(mode, tmp_path):
    def step():
        failure(lambda: (put(store, NAMES[1::2]), get(store, NAMES)))

    def request():
        fetch_and_serve(cache, prompt(random.randrange(40), 601))

    def hits_what_another_wrote():
        write((fleet if fleet.sentinel else fleet.nodes[1]).url, tokens := prompt(next(tags), 601))
        return fetch_and_serve(cache, tokens) == 600

    tags = itertools.count(100)
    with (
        replicated(mode, tmp_path) as fleet,
        opened(fleet.url) as store,
        stored_cache(fleet.url, host="1MiB") as cache,
    ):
        await_discovery(fleet)
        put(store, NAMES)
        eventually(lambda: objects(fleet.replica) == objects(fleet.primary))
        assert hits_what_another_wrote()
        with load(step, 2) as more, load(request, 1):
            fleet.primary.stop()
            more()
            assert f"{fleet.primary.port}" in failure(store.clear)
            promote(fleet)
            eventually(lambda: not failure(lambda: put(store, NAMES[1::2])))
        eventually(lambda: not failure(lambda: get(store, NAMES)))
        assert get(store, NAMES) == len(NAMES)
        eventually(hits_what_another_wrote)
        cache.synchronize()
        eventually(lambda: not failure(store.clear))
        assert not objects(fleet.replica)


def test_a_clear_fails_while_a_sentinel_replaces_a_primary_that_still_answers(tmp_path):
    with stores.watched(tmp_path) as fleet, opened(fleet.url) as store:
        await_discovery(fleet)
        ask(fleet.replica, "ACL", "SETUSER", "default", "-replicaof", "-slaveof")  # It stalls.
        promote(fleet)
        with pytest.raises(StorageError, match="changed meanwhile"):
            store.clear()


def test_a_cache_starts_while_the_servers_are_down_and_uses_them_later(fleet, caplog):
    named = fleet.sentinel or fleet.primary
    named.stop()
    with stored_cache(fleet.url) as cache:
        assert "every prefetch is a miss" in caplog.text
        named.start()
        eventually(lambda: not failure(lambda: round_trip(StorageBackend(fleet.url, model="m"))))
        serve(cache, A, Namespace("tenant"))
    assert hit_after_restart(fleet.url, A, Namespace("tenant")) == 600
