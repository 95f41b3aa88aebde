from dataclasses import replace

import pytest
from replaying import KINDS, behind_vllm, chats, header, tokens

from hiradix.replay import Fleet, Replayer
from hiradix.replay._recorded_setting import recorded_setting
from hiradix.replay._setting import VllmSetting, sizes_of

STATE = {"name": "state", "window": None, "state": True, "device_pages": 9}
FULL, SWA = header({"device_pages": 1 << 27})["setting"]["components"]
HUGE = [FULL, SWA, SWA | {"name": "more"}]


@pytest.mark.parametrize("server", ["sglang", "vllm"])
@pytest.mark.parametrize("swa", [{}, {"chunked": True}, {"window": 1 << 40}, STATE])
def test_each_kind_of_component_is_replayed(server, swa):
    setting = recorded_setting(header(swa, server=server)).setting
    assert setting.layout.page_bytes == (16 << 10, 64 << 10)
    assert isinstance(setting, VllmSetting) == (server == "vllm")
    replayer = Replayer(replace(setting, host_memory="40MiB"))
    assert [replayer.serve(tokens(0, 1001)) for _ in range(2)] == [0, 992]
    report = replayer.finish()
    assert (report["chunk"], report["device_states"]) == (512, 9 if swa is STATE else 0)


def test_another_page_size_leaves_states_as_they_are():
    setting = recorded_setting(header(STATE), 64).setting
    assert (setting.layout.page_bytes, sizes_of(setting).pages) == ((64 << 10, 64 << 10), [128, 9])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "setting must be an object"),
        (header(page_size=0), r"setting.page_size must be from 1"),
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
        (header({"blocks": 0}, server="vllm"), "blocks must be"),
        (header(server="vllm", retention_interval=-1), "retention_interval must be"),
        (header(components=[SWA, FULL]), "FULL, then windows"),
        (header(components=HUGE), "more than 268,435,456 pages"),
        (header({"dtype": []}), "dtype must be text"),
    ],
)
def test_a_bad_header_is_refused(given, cause):
    with pytest.raises(ValueError, match=cause):
        recorded_setting(given)


def test_behind_a_servers_cache_the_host_takes_what_the_device_still_has_room_for():
    own = replace(KINDS["full"], host_memory="16KiB")
    for setting in (own, behind_vllm(own)):
        replayer = Replayer(setting)
        for n in range(10):
            replayer.serve(tokens(1000 * n, 65))
        assert (replayer.finish()["bytes_copied"]["to_host"] > 16 << 10) == (setting is not own)


def under_vllm(kind, interval=0, **changes):
    return behind_vllm(replace(KINDS[kind], **changes), interval)


@pytest.mark.parametrize(
    ("kind", "interval", "hits"),
    [
        ("full", 0, [400, 160, 160]),
        ("swa", 0, [288, 0, 160]),
        ("swa", 1, [400, 160, 160]),
        ("state", 0, [400, 0, 160]),
    ],
)
def test_vllm_resumes_at_a_prompts_end_and_where_paths_have_branched(kind, interval, hits):
    replayer = Replayer(under_vllm(kind, interval))
    replayer.serve(tokens(0, 300), answer=tokens(300, 110))
    branches = ([*range(170), *tokens(start, 120)] for start in (1000, 2000))
    assert list(map(replayer.serve, (tokens(0, 420), *branches))) == hits


def test_vllms_pool_is_shared_and_evicts_the_oldest_end_first():
    replayer = Replayer(under_vllm("swa", device_tokens=320, chunk=16))
    for start in (0, 1000):
        replayer.serve(tokens(start, 337))  # More than FULL's own share.
    assert replayer.serve(tokens(1000, 337)) == 336
    replayer = Replayer(under_vllm("full"))
    assert list(map(replayer.serve, (tokens(0, 640), tokens(1000, 640), tokens(0, 640)))) == [
        0,
        0,
        384,
    ]
    replayer.flush()
    assert replayer.serve(tokens(0, 640)) == replayer.serve(tokens(0, 1025)) == 0
    assert replayer.finish()["never_fit_requests"] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_roomy_host_behind_vllms_pool_hits_as_any_roomy_cache(kind):
    theirs = under_vllm(kind, host_memory="4MiB")
    fleets = (
        Fleet(replace(KINDS[kind], host_memory="4MiB")),
        Fleet(theirs),
        Fleet(theirs, replicas=2, storage="1GiB", prefetch_threshold=0),
    )
    for request in chats(80):
        for fleet in fleets:
            fleet.serve(**request | {"keep": True})
    own, alone, shared = (fleet.finish() for fleet in fleets)
    assert alone["hit_rate"] == pytest.approx(own["hit_rate"], abs=0.02)
    assert min(alone["hits"]["device"], alone["hits"]["host"], shared["hits"]["storage"]) > 0
    assert sum((shared["hits"] | shared["misses"]).values()) == shared["prompt_tokens"]
