"""Ranks on threads, with a real gloo group."""

import pytest
from recorded import lines
from support import prompt, serve, small_cache

from hiradix import InvalidArgumentError
from hiradix.testing._ranks import Ranks


@pytest.fixture
def ranks():
    ranks = Ranks(2)
    yield ranks
    ranks.close()


@pytest.mark.parametrize("asked", [(0, 1), (1,)])
def test_the_first_rank_with_a_path_writes_for_all(asked, ranks, tmp_path):
    path = tmp_path / "trace.jsonl"

    def run():
        given = path if ranks.current in asked else None
        with small_cache(record=given, group=ranks.groups[ranks.current]) as cache:
            serve(cache, prompt(1, 17))
            cache.synchronize()

    ranks.run(run)
    header, _ = lines(path)
    assert (header["setting"]["ranks"], header["setting"]["host_bytes"]) == (2, 2 << 20)


def test_a_path_that_the_writer_cannot_use_stops_every_rank(ranks, tmp_path):
    def run():
        with pytest.raises(InvalidArgumentError, match=r"rank 0 .* cannot record to"):
            small_cache(record=tmp_path, group=ranks.groups[ranks.current])

    ranks.run(run)
