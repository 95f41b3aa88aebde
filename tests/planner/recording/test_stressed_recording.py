"""The stress machine checks the traces that its caches record."""

import pytest

from hiradix._planner.recording import blocks
from hiradix._planner.recording.recorder import Recorder, _Unfinished
from hiradix.testing import stress

BUGS = {
    "no namespace": ("own", blocks, "_spell", lambda _: b""),
    "no answer": ("engine", _Unfinished, "cached_pages", 0),
    "no wait": ("engine", Recorder, "expect", lambda *_: None),
    "no flush": ("host_only", Recorder, "flush", lambda _: None),
}


@pytest.mark.parametrize("name", BUGS)
def test_a_wrong_trace_is_noticed(name, monkeypatch):
    owner, *bug = BUGS[name]
    monkeypatch.setattr(*bug)
    assert stress(50_000, shrink_seconds=0, owners=[owner]).failure.error.kind == "record"
