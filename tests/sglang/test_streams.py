"""Which waits the layer counter asks for. test_pools.py has real streams on a GPU."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from hiradix._planner.frontends.engine.requests import EngineRequests
from hiradix._planner.scope import Scope
from hiradix._runtime.streams import Streams

WHOLE = None


@pytest.fixture
def rig():
    waits = []
    runtime = SimpleNamespace(
        executor=SimpleNamespace(
            users=SimpleNamespace(add=lambda _: None),
            wait=lambda restore, fence, layer=WHOLE: waits.append((restore, fence, layer)),
        ),
        pools=SimpleNamespace(layout=SimpleNamespace(layers=(0, 1, 2)), device=torch.device("cpu")),
    )
    return Streams(runtime, None, num_layers=3), waits


def forward(streams, index):
    streams.set_consumer(index)
    for layer in (0, 0, 1, 1, 2, 2):
        streams.wait_until(layer)


def test_a_prefill_waits_layer_by_layer_and_its_decodes_do_not(rig):
    streams, waits = rig
    forward(streams, index := streams.announce(5))
    assert waits == [(5, 0, 0), (5, 0, 1), (5, 0, WHOLE)]
    forward(streams, index)
    waits.clear()
    forward(streams, index)
    forward(streams, streams.announce(5))
    assert waits == []


def test_a_graph_replay_follows_a_restore_that_its_batch_did_not_ask_for(rig):
    streams, waits = rig
    streams.announce(5)
    streams.set_consumer(-1)
    assert waits == [(5, 0, WHOLE)]


def test_the_next_forward_follows_layers_that_the_last_never_read(rig):
    streams, waits = rig
    streams.set_consumer(streams.announce(5))
    streams.set_consumer(-1)
    assert waits == [(5, 0, WHOLE)]


def test_a_forward_that_calls_no_counter_follows_its_restore_whole(rig):
    streams, waits = rig
    streams.announce(5, calls_counter=False)
    assert waits == [(5, 0, WHOLE)]


def test_each_fence_is_waited_for_once():
    fences, planner = [], mock.Mock(scope=Scope())
    device = SimpleNamespace(after_backup=fences.append)
    EngineRequests(SimpleNamespace(planner=planner), device, None, pytest.fail)
    (on_exit,) = planner.scope.on_exit
    for planner.fence in (0, 3, 3, 8):
        on_exit()
    assert fences == [3, 8]
