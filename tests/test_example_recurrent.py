"""examples/recurrent.py gives the log-probabilities of its model without a cache."""

import runpy
from pathlib import Path

import torch

from hiradix import PrefixCache

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "recurrent.py"))


def test_each_tier_gives_what_one_pass_over_the_prompt_does():
    torch.manual_seed(0)
    model, prompt = EXAMPLE["Model"](), torch.randint(100, (290,))
    hidden = model.embedding(prompt)
    for layer in model.layers:
        hidden, _ = layer(hidden)
    expected, hits = model.head(hidden[-1]).log_softmax(-1), []
    with PrefixCache(
        EXAMPLE["LAYOUT"], device="cpu", device_memory="64KiB", host_memory="1MiB"
    ) as cache:
        for run in range(3):
            if run == 2:
                cache.evict_device()
                cache.synchronize()
                for pool in cache._context.runtime.pools.tensors.values():
                    pool.zero_()
            lease, logprobs = EXAMPLE["prefill"](model, cache, prompt.tolist())
            hits.append((lease.device_hit, lease.host_hit))
            assert (logprobs - expected).abs().max() < 1e-5
    assert hits == [(0, 0), (288, 0), (0, 288)]


def test_it_runs_as_a_script(capsys):
    EXAMPLE["main"]()
    assert "host: 0 + 992 cached" in capsys.readouterr().out
