"""Data-parallel workers, whose schedulers ask for their weights' digests at different times."""

import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from hiradix.integrations._weights import weights_digest
from hiradix.integrations.vllm._digests import Digests


def test_an_answer_has_the_present_weights_of_a_peer_that_was_not_asked(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, models = dist.HashStore(), [torch.nn.Linear(2, 2) for _ in range(2)]
    peers, first = {}, {}

    def start(rank):
        group = dist.ProcessGroup(store, rank, 2)
        gloo = dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=60))
        group._register_backend(torch.device("cpu"), group.BackendType.GLOO, gloo)
        peers[rank] = Digests(lambda: [models[rank]], 5, group)
        first[rank] = peers[rank].first()

    def both():
        return " ".join(weights_digest([model]) for model in models)

    threads = [threading.Thread(target=start, args=(rank,)) for rank in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert first == {0: both(), 1: both()}

    for question in (1, 2):
        models[1].weight.data += 1
        peers[0].ask(question)
        peers[0].poll()
        assert peers[0].take_answers() == []
        peers[1].poll()
        peers[0].poll()
        assert peers[0].take_answers() == [(question, 5, both())]
        assert peers[1].take_answers() == []
