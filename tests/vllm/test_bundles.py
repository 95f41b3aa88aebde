"""Groups that the planner sees as one component. Every forward checks every byte."""

import pytest
import torch
from fake_model import WILD
from scheduled import HYBRID, WINDOW, Engine, traffic
from support import prompt

from hiradix import LayoutError
from hiradix._planner.frontends.host_only.bundles import BlockTables

A = prompt(1, 600)
GEMMA = ((WINDOW,) * 5 + (None,)) * 2


def sizes(engine):
    return sorted(map(len, engine.frontend._bundles.members))


@pytest.mark.parametrize(
    ("layers", "options", "expected"),
    [
        (GEMMA, {}, [1, 5]),
        (GEMMA, {"layout": "BHLNC"}, [1, 5]),
        (GEMMA[1:], {}, [1, 1, 4]),  # The last group has fewer layers.
        ((WINDOW, 2 * WINDOW, WINDOW, 2 * WINDOW, None) * 2, {}, [1, 2, 2]),
        ((None, None, None, WINDOW) * 2, {}, [1, 1, 2]),
        (GEMMA, {"verify": "raise"}, [1] * 6),
        (HYBRID, {"stages": [3, 3]}, [1] * 3),
        (HYBRID[:3], {}, [1, 2]),
    ],
)
def test_only_groups_that_are_alike_are_bundled(layers, options, expected):
    engine = Engine(layers, **{"blocks": 400, "pack": "stages" not in options, **options})
    assert sizes(engine) == expected
    engine.serve(A)
    assert engine.host_hit(A) == 592


@pytest.mark.parametrize("pack", [False, True])
def test_random_traffic(pack):
    engine = Engine(GEMMA, blocks=240, pack=pack, host_memory="8MiB")
    assert sizes(engine) == [1, 5]
    traffic(engine, seed=1, steps=200)


def test_a_page_that_does_not_pack_is_a_hit():
    engine, wild = Engine(GEMMA, blocks=400, pack=True), [*A[:580], WILD, *A[581:]]
    engine.serve(wild)
    assert (engine.stats.spilled_pages, engine.host_hit(wild)) == (2, 592)


def test_blocks_in_the_wrong_group_are_seen(monkeypatch):
    engine = Engine(GEMMA, blocks=400)
    engine.serve(A)
    monkeypatch.setattr(engine.frontend._bundles, "members", [[0], [1, 3, 2, 4, 5]])
    with pytest.raises(AssertionError, match="wrong KV"):
        engine.host_hit(A)


def test_a_page_that_one_group_lacks_is_absent():
    engine = Engine(GEMMA, blocks=400)
    tables = [[1, 2, 3] for _ in engine.frontend._bundles.components]
    tables[2][1] = 0
    full, swa = BlockTables(engine.frontend._bundles, lambda *_: tables).read(0, 3)
    assert (full.tolist(), swa.tolist()) == ([1, 2, 3], [1, 0, 3])


def test_tensors_that_do_not_lie_where_the_configuration_says_are_refused():
    worker = Engine(GEMMA).workers[0]
    apart = {name: torch.empty_like(cache) for name, cache in worker.caches.items()}
    worker.connector.register_kv_caches(apart)
    with pytest.raises(LayoutError, match="do not share memory"):
        worker.connector.on_kv_cache_ready()
