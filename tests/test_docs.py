"""The docs' examples run, and their links lead somewhere. Blocks marked `py` are sketches."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def run_examples(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / name).read_text(), re.M | re.S)
    scope, caches = {}, []
    for block in blocks:
        exec(compile(block, name, "exec"), scope)
        caches.append(scope.get("cache"))
    return scope, caches


def test_the_readmes_examples_hit(monkeypatch, capsys):
    _, (chat, engine) = run_examples("README.md", monkeypatch)
    assert chat.stats().hit_device > 300
    assert "Cleo paints boats" in capsys.readouterr().out
    assert engine.stats().hit_host == 2000


@pytest.mark.parametrize("name", ["docs/library.md", "docs/transformers.md"])
def test_a_pages_examples_leave_tokens_cached(name, monkeypatch):
    _, caches = run_examples(name, monkeypatch)
    assert caches[-1].capacity().device["full"].evictable > 0


def test_the_storage_example_hits_after_a_restart(monkeypatch):
    _, (cache,) = run_examples("docs/storage.md", monkeypatch)
    assert cache.stats().hit_storage == 992


def test_the_engine_examples_run(monkeypatch):
    _, caches = run_examples("docs/engines.md", monkeypatch)
    assert caches[-1].capacity().device["full"].free == 256


def test_the_replay_example_hits(monkeypatch):
    scope, _ = run_examples("docs/replay.md", monkeypatch)
    assert scope["replayer"].finish()["hit_rate"] > 0.1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for path in re.findall(r"\b(?:hiradix|tests|bench|examples)/[\w/]+\.\w+", text):
        assert (ROOT / path).exists(), path
