from dataclasses import replace

import pytest
from replaying import KINDS, chats, header, tokens

from hiradix import InvalidArgumentError
from hiradix.replay import Replayer
from hiradix.replay._fleet import Fleet
from hiradix.replay._recorded_setting import recorded_setting

STATE = {"name": "state", "window": None, "state": True, "device_pages": 9}


@pytest.mark.parametrize("server", ["sglang", "vllm"])
@pytest.mark.parametrize("swa", [{}, {"chunked": True}, {"window": 1 << 40}, STATE])
def test_each_kind_of_component_is_replayed(server, swa):
    setting = recorded_setting(header(swa, server=server)).setting
    assert setting.layout.page_bytes == (16 << 10, 64 << 10)
    assert setting.host_only == (server == "vllm")
    replayer = Replayer(replace(setting, host_memory="40MiB"))
    assert [replayer.serve(tokens(0, 1001)) for _ in range(2)] == [0, 992]
    report = replayer.finish()
    assert (report["chunk"], report["device_states"]) == (512, 9 if swa is STATE else 0)


def test_another_page_size_leaves_states_as_they_are():
    setting = recorded_setting(header(STATE), 64).setting
    assert (setting.layout.page_bytes, setting._pages) == ((64 << 10, 64 << 10), [128, 9])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "setting must be an object"),
        (header(page_size=0), r"setting.page_size must be a whole number from 1"),
        (header(page_size=True), "page_size must be"),
        (header(chunk=float("nan")), "chunk must be"),
        (header(host_bytes=1 << 60), "host_bytes must be"),
        (header(pack="yes"), "pack must be true or false"),
        (header(server="\x1b[2J"), r"server must be printable .* '\\x1b"),
        (header(components=[]), "1 to 64 items"),
        (header(components=[{}] * 65), "1 to 64 items"),
        (header(components=[7]), r"components\[0\] must be an object"),
        (header({"name": "x" * 10_000}), r"components\[1\].name must be .{,100}$"),
        (header({"name": "full"}), "appears twice"),
        (header({"window": None}), "only one component may have no window"),
        (header({"page_bytes": 0}), "has no buffers"),
        (header({"device_pages": 1 << 40}), "device_pages must be"),
        (header({"dtype": []}), "dtype must be text"),
    ],
)
def test_a_bad_header_is_refused(given, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        recorded_setting(given)


def test_behind_a_servers_cache_the_host_takes_what_the_device_still_has_room_for():
    for host_only in (False, True):
        replayer = Replayer(replace(KINDS["full"], host_memory="16KiB", host_only=host_only))
        for n in range(10):
            replayer.serve(tokens(1000 * n, 65))
        assert (replayer.finish()["bytes_copied"]["to_host"] > 16 << 10) == host_only


@pytest.mark.parametrize("kind", KINDS)
def test_a_roomy_host_behind_a_servers_cache_hits_as_any_roomy_cache(kind):
    own = replace(KINDS[kind], host_memory="4MiB")
    reports = []
    for setting, storage in (
        (own, 0),
        (replace(own, host_only=True), 0),
        (replace(own, host_only=True), "1GiB"),
    ):
        fleet = Fleet(setting, replicas=2 if storage else 1, storage=storage, prefetch_threshold=0)
        for request in chats(100):
            fleet.serve(**request | {"keep": True})
        reports.append(fleet.finish())
    ours, theirs, shared = reports
    assert theirs["hit_rate"] == pytest.approx(ours["hit_rate"], abs=0.02)
    assert min(theirs["hits"]["device"], theirs["hits"]["host"], shared["hits"]["storage"]) > 0
    assert sum((shared["hits"] | shared["misses"]).values()) == shared["prompt_tokens"]
    assert min(shared["misses"].values()) >= 0
