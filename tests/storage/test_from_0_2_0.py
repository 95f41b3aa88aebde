"""What users have on their disks from hiradix 0.2.0 is still read, and can still be removed.

0.2.0's own code wrote the data in `from_0_2_0/`: this file was run as a script, with the package
and the `tests` folder of the commit efe7056 first on the path. Later code must never rewrite it.
"""

import json
import sqlite3
import tarfile
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import recurrent
import stores
from recorded import Chats, replayed, requests_in
from stored import files, opened, stored_cache
from support import WILD, assert_idle, packable_layout, prompt, serve, small_cache, small_layout

from hiradix import Media, Namespace, Storage
from hiradix._base.plans.objects import tag

DATA = Path(__file__).with_name("from_0_2_0")
BUDGET = 512 << 10
SHORT = prompt(1, 21)
PACKED = {"layout": packable_layout(head_dim=512), "pack": True}

SCENES = {
    "two spans and a window": ({}, prompt(2, 301), None),
    "no window": ({"layout": small_layout((None,))}, SHORT, None),
    "a salt": ({}, SHORT, Namespace("tenant")),
    "an adapter": ({}, SHORT, Namespace(None, "adapter")),
    "both, and an image": ({}, SHORT, Namespace("tenant", b"digest", [Media(5, "cat")])),
    "packed": (PACKED, SHORT[:9], None),
    "packed, with a page that does not fit": (PACKED, [WILD, *SHORT[:4]], None),
    "with the canary": ({"verify": "raise"}, SHORT, None),
}
"""The options of a cache, and the prompt and namespace of its one request."""


def state_cache(folder):
    return recurrent.state_cache(
        recurrent.state_layout(window=8), storage=Storage(folder, model="m")
    )


@pytest.fixture
def folder(tmp_path):
    with tarfile.open(DATA / "store.tar.xz") as archive:
        for member in archive:
            (tmp_path / member.name).parent.mkdir(0o700, parents=True, exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    return tmp_path


def contents(folder):
    return {file.name: file.read_bytes() for file in files(folder)}


def assert_hit(cache, tokens, request, namespace=None):
    """The `request` compares every byte that it reads."""
    assert cache.prefetch(tokens, namespace).wait(60)
    assert request(cache, tokens).storage_hit == len(tokens) - 1
    assert_idle(cache)
    assert cache.stats().storage_errors == cache.stats().storage_write_bytes == 0


@pytest.mark.parametrize("scene", SCENES)
def test_its_objects_hit_with_the_right_bytes(folder, scene):
    options, tokens, namespace = SCENES[scene]
    with stored_cache(folder, **options) as cache:
        assert_hit(cache, tokens, partial(serve, namespace=namespace), namespace)


def test_its_states_hit_with_the_right_bytes(folder):
    with state_cache(folder) as cache:
        assert_hit(cache, SHORT, recurrent.serve)


@pytest.mark.stores
@pytest.mark.parametrize("url", ["valkey", "mooncake"], indirect=True)
def test_its_keys_hit_in_a_server_and_are_cleared(folder, url, valkey_server):
    with stored_cache(url) as cache:
        store = cache._context.runtime.storage.store
        on_valkey = url.startswith("valkey")
        put = partial(stores.ask, valkey_server, "SET") if on_valkey else store._client().put
        for name, data in (old := contents(folder)).items():
            put(f"hiradix:{name}", data)
        assert_hit(cache, prompt(2, 301), serve)
        store.clear()
        assert not any(store.exists(list(old)))


def test_its_ledger_keeps_its_budget_and_its_order_of_use(folder):
    def ledger():
        with closing(sqlite3.connect(folder / "hiradix" / "ledger.sqlite")) as tables:
            return [tables.execute(f"SELECT * FROM {t}").fetchall() for t in ("totals", "objects")]

    before = ledger()
    stored_cache(folder).close()
    assert ledger() == before
    assert before[0][0][0] == BUDGET and len(before[1]) == len(files(folder))


@pytest.fixture
def renamed(folder):
    """A cache that names its weights otherwise, as the servers now do."""
    with stored_cache(folder, storage={"model": "a new name"}) as cache:
        assert cache.prefetch(prompt(2, 301)).wait(60) and not cache.match(prompt(2, 301)).hit
        yield cache


def test_objects_under_a_name_that_nobody_asks_for_are_evicted(folder, renamed):
    old = contents(folder).keys()
    for number in range(10, 20):
        serve(renamed, prompt(number, 1001))
        renamed.synchronize()
    assert old and files(folder) and old.isdisjoint(contents(folder))


def test_objects_under_a_name_that_nobody_asks_for_go_with_their_tenant(folder, renamed):
    old = contents(folder)
    theirs = {name for name in old if name[-16:-8] == tag("tenant")}
    renamed.flush(namespace=Namespace("tenant"))
    assert len(theirs) == 6 and contents(folder).keys() == old.keys() - theirs


def test_objects_under_a_name_that_nobody_asks_for_are_cleared(folder, renamed):
    assert files(folder)
    with opened(folder) as store:
        store.clear()
    assert not files(folder)


def test_its_recording_replays_with_the_hits_that_it_had():
    live, result = json.loads((DATA / "live.json").read_text()), replayed(DATA / "trace.jsonl")
    assert (result["requests"], result["prompt_tokens"]) == (
        live["requests"],
        live["prompt_tokens"],
    )
    assert result["hit_rate"] == pytest.approx(live["hit_rate"])
    assert result["hits"]["device"] > 0 and result["hits"]["host"] > 0


def test_its_recording_can_be_continued(tmp_path):
    (path := tmp_path / "trace.jsonl").write_bytes((DATA / "trace.jsonl").read_bytes())
    with small_cache(record=path) as cache:
        serve(cache, SHORT)
    assert replayed(path)["requests"] == len(requests_in(DATA / "trace.jsonl")) + 1


def write_store(folder):
    for options, tokens, namespace in SCENES.values():
        with stored_cache(folder, storage={"size": BUDGET}, **options) as cache:
            serve(cache, tokens, namespace)
    with state_cache(folder) as cache:
        recurrent.serve(cache, SHORT)
    with closing(sqlite3.connect(ledger := Path(folder, "hiradix", "ledger.sqlite"))) as tables:
        tables.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with tarfile.open(DATA / "store.tar.xz", "w:xz") as archive:
        for file in [ledger, *files(folder)]:
            archive.add(file, file.relative_to(folder))


def write_recording():
    chats = Chats(4, longest=200)
    with small_cache(
        small_layout((None, 32), 16), full=320, swa=320, record=DATA / "trace.jsonl"
    ) as cache:
        for turn in range(24):
            chat, tokens, answer = chats.next_turn()
            cache.prefetch(tokens, namespace := Namespace("tenant" if chat % 2 else None))
            serve(cache, tokens, namespace, generate=answer)
            chats.end_turn(chat, tokens + answer)
            if turn == 16:
                cache.flush()
    live = {
        name: getattr(cache.stats(), name) for name in ("requests", "prompt_tokens", "hit_rate")
    }
    (DATA / "live.json").write_text(json.dumps(live) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_store(scratch)
    write_recording()
