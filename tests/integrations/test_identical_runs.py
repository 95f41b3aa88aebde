"""How the servers choose the run of ranks that share an arena."""

import pytest
import torch

from hiradix.integrations._identical import best_run, head_replicas


@pytest.mark.parametrize(
    ("buffers", "run"),
    [
        ([(100, 1), (100, 1)], 1),
        ([(100, 8), (900, 1)], 8),  # MLA beside a larger state.
        ([(100, 8), (100, 2)], 2),  # Halving both saves more than an eighth of one.
        ([(100, 8), (10, 2)], 8),
    ],
)
def test_the_run_that_saves_most_is_chosen(buffers, run):
    assert best_run(buffers) == run


class Attention(torch.nn.Module):
    pass


def layer(*replicas):
    projections = [torch.nn.Identity() for _ in replicas]
    for projection, count in zip(projections, replicas, strict=True):
        projection.num_kv_head_replicas = count
    return torch.nn.Sequential(*projections, Attention())


def test_a_layer_is_identical_only_as_far_as_all_its_projections_say():
    model = torch.nn.Sequential(layer(4), layer(), layer(4, 2), layer(4, 1))
    assert [count for _, count in head_replicas([model], Attention)] == [4, 1, 2, 1]
