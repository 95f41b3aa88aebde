"""`hiradix doctor --server` and `hiradix changes`, as far as they need no server."""

import random
import sys
import zipfile
import zlib

import pytest

from hiradix._cli import main
from hiradix._cli.doctor.comparison import compare_with_recomputation
from hiradix._cli.doctor.served import Reply, Served, TrialError
from hiradix.integrations._releases import trial


def seeded(value):
    return random.Random(zlib.crc32(repr(value).encode()))


class FakeServer:
    """Its answers depend on all of a prompt. A `fault` is the one way in which it is wrong."""

    def __init__(self, folder, fault=None, lengths=(16, 64, 2048)):
        self.folder, self._fault, self._seen, self._overwritten = folder, fault, [], False
        self.longest = 0
        if lengths:
            (folder / "lengths.jsonl").write_text(f"{list(lengths)}\n")

    def ask(self, prompt, tokens, salt):
        shared = (p for s, p in self._seen if s == salt or self._fault == "salts")
        cached = max((sum(map(int.__eq__, prompt[:-1], p)) for p in shared), default=0) // 16 * 16
        restored, self._overwritten = self._overwritten, False
        wrong = cached and self._fault == ("host" if restored else "device")
        self._seen.append((salt, prompt))
        self.longest = max(self.longest, len(prompt) + tokens)
        likely = []
        for at in range(tokens):
            draw = seeded(self._fault == "dummy" or (prompt + [7] * at, bool(wrong)))
            noise, coarse = seeded((len(prompt), cached, at)), self._fault == "rounding"
            likely.append({t: -5 * draw.random() - 2 * coarse * noise.random() for t in range(20)})
        if self._fault == "nan" and restored:
            likely[-1][0] = float("nan")
        return Reply(0 if restored and self._fault == "miss" else cached, [7] * tokens, likely)

    def overwrite_device(self):
        self._overwritten = True


@pytest.mark.parametrize(
    "lengths", [(16, 64, 2048), (1, 0, 1024), (256, 4096, 8192), (2096, 0, 1 << 18)]
)
def test_a_sound_server_passes_within_its_context(tmp_path, lengths):
    server, steps = FakeServer(tmp_path, lengths=lengths), []
    assert compare_with_recomputation(server, steps.append).startswith("15 answers are within 0 ")
    assert len(steps) == 3 and sum(lengths[:2]) < server.longest <= lengths[2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fault": "host"}, "wrong KV for a repeated prompt, from the host"),
        ({"fault": "nan"}, "wrong KV for a repeated prompt, from the host"),
        ({"fault": "device"}, "wrong KV for a repeated prompt, when it was new"),
        ({"fault": "rounding"}, "cannot be told from rounding.*more precise --dtype"),
        ({"fault": "miss"}, "the host had only 0 of the 384 tokens"),
        ({"fault": "salts"}, "from under another salt"),
        ({"fault": "dummy"}, "do not depend on the prefix"),
        ({"lengths": None}, "runs without hiradix"),
        ({"lengths": (16, 128, 200)}, "a context of 200 tokens is too short"),
    ],
)
def test_each_fault_is_named(tmp_path, options, cause):
    with pytest.raises(TrialError, match=cause):
        compare_with_recomputation(FakeServer(tmp_path, **options), print)


class Script(Served):
    tiny_flags, ask, _overwrite_if_idle = "", None, None

    def _line(self, model, flags, env, is_tiny):
        assert env[trial.VARIABLE] == str(self.folder) and "HIRADIX_STORAGE" not in env
        (self.folder / "script.py").write_text(model)
        env["PYTHONPATH"] = str(self.folder)
        return ["script", *flags]


@pytest.mark.parametrize(
    ("script", "seconds", "message"),
    [
        ("import time; time.sleep(600)", 1, "has not ended within --timeout"),
        (
            "import sys; sys.exit(' '.join(['x: error:', *sys.argv[1:5]]))",
            60,
            "--host 0 --host 127",
        ),
        (
            r"print('(Core pid=1) ERROR [core.py:9] hiradix.LayoutError: it differs\n"
            r"(Core pid=1) ERROR [core.py:9] - in [this]\n(API) RuntimeError: see above')",
            60,
            r"did not start\nhiradix.LayoutError: it differs\n- in \[this\]$",
        ),
    ],
)
def test_a_server_that_does_not_start_says_why(tmp_path, monkeypatch, script, seconds, message):
    monkeypatch.setenv("HIRADIX_STORAGE", str(tmp_path))
    with (
        Script(script, ["--host", "0"], tmp_path, seconds, is_tiny=False) as served,
        pytest.raises(TrialError, match=message),
    ):
        served.wait_until_ready()


def wheel(path, version, body):
    with zipfile.ZipFile(path, "w") as files:
        files.writestr("vllm/__init__.py", "")
        files.writestr("vllm/_version.py", f"__version__ = version = '{version}'")
        files.writestr("vllm/v1/request.py", "from .request import *\nfrom .moved import *")
        files.writestr("vllm/v1/moved.py", f"class Request:\n{body}")
    return str(path)


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["hiradix", *arguments])
    with pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code


def test_changes_between_two_wheels(tmp_path, monkeypatch, capsys):
    body = "  def __init__(self):\n    self.cache_salt = 1\n  def num_tokens(self):\n    return 1"
    old = wheel(tmp_path / "old.whl", "0.36.0", body)
    new = wheel(tmp_path / "new.whl", "0.37.0", body.replace("cache_", "").replace("n 1", "n 2"))
    assert run(monkeypatch, "changes", "vllm", new, "--since", old) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("vLLM 0.37.0 since 0.36.0: 1 of 2 changes break")
    assert "break hiradix\n\nv1.request.Request.cache_salt is gone" in printed
    assert "num_tokens has changed" in printed and "-    return 1\n    +    return 2" in printed


def test_bad_input_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", print)
    old = wheel(tmp_path / "old.whl", "0.34.0", " pass")
    for *arguments, cause in [
        ("doctor", "--model", "m", "need --server"),
        ("doctor", "--", "--tp", "need --server"),
        ("doctor", "--server", "vllm", "vllm is not installed"),
        ("changes", "vllm", __file__, "is not a wheel"),
        ("changes", "sglang", old, "sglang has no _version.py"),
        ("changes", "vllm", old, "but this is vLLM 0.34.0"),
    ]:
        assert cause in run(monkeypatch, *arguments)
