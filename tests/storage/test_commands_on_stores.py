"""`hiradix store` on each kind of store, with what real caches have written."""

import json

import pytest
from commands import run_command
from stored import A, hit_after_restart, stored_cache
from support import serve

from hiradix import Namespace

NAMESPACES = [Namespace("a"), Namespace("b"), Namespace("b", "lora"), None]


@pytest.fixture
def filled(url):
    with stored_cache(url) as cache:
        for namespace in NAMESPACES:
            serve(cache, A, namespace)
            cache.synchronize()
    return url


def store(*arguments):
    result = run_command("store", *arguments, "--json")
    assert result.code == 0, result.stderr
    return json.loads(result.stdout)


def hits(url):
    return [hit_after_restart(url, A, namespace) for namespace in NAMESPACES]


def test_a_deletion_ends_only_its_own_hits(filled):
    store("delete", filled, "--tenant", "a", "--yes")
    store("delete", filled, "--adapter", "lora", "--yes")
    assert hits(filled) == [0, 600, 0, 600]
    store("delete", filled, "--all", "--yes")
    assert hits(filled) == [0] * 4


def test_info_shows_what_a_trim_leaves(filled):
    before = store("info", filled, "--tenant", "b")
    b, *others = before["tenants"]
    assert (b["salt"], [2 * other["bytes"] for other in others]) == ("b", [b["bytes"]] * 2)
    if filled.startswith("mooncake"):  # It keeps no times.
        result = run_command("store", "trim", filled, "--size", "0", "--yes")
        assert (result.code, before["ages"][-1]["bytes"]) == (1, store("info", filled)["bytes"])
        return
    assert before["ages"][0]["bytes"] == before["bytes"] > 0
    assert store("trim", filled, "--older-than", "1h")["removed"]["objects"] == 0
    removed = store("trim", filled, "--size", str(before["bytes"] // 2), "--yes")["removed"]
    left = store("info", filled)["bytes"]
    assert 0 < left == before["bytes"] - removed["bytes"] <= before["bytes"] // 2
