"""What hiradix cannot serve stops the start-up, with a message that names it."""

import re
import subprocess
import sys

import pytest
import sglang
import torch
import torch.distributed as dist
from in_process import configured, context_for, create, hybrid, mha
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from test_pools import deepseek_v4

from hiradix import HostMemoryError, InvalidArgumentError, UnsupportedError
from hiradix._transfer.machine import Binding, Headroom
from hiradix.integrations.sglang import _startup as startup


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"hicache_storage_backend": "file"}, "--hicache-storage-backend"),
        ({"kv_canary": "log"}, "--kv-canary"),
        ({"speculative_algorithm": "EAGLE"}, "draft pool (--speculative-algorithm EAGLE"),
        ({"pp_size": 2}, "pipeline parallelism"),
        ({"tp_size": 2, "attn_dp_size": 2}, "DP attention"),
        ({"tp_size": 2, "dcp_size": 2}, "context parallelism"),
        ({"disaggregation_mode": "prefill"}, "disaggregation"),
        ({"radix_eviction_policy": "lfu"}, "--radix-eviction-policy lfu"),
        ({"enable_streaming_session": True}, "--enable-streaming-session"),
    ],
)
def test_options(options, name):
    with configured():
        context = context_for(mha("cpu"))
    with configured(**options), pytest.raises(UnsupportedError, match=re.escape(name)):
        create(context)


def test_another_version(monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.0.2")
    with pytest.raises(UnsupportedError, match=r"this is SGLang 1\.0\.2"):
        create(None)


def test_models():
    with configured():
        mamba = context_for(mha("cpu"))
        mamba.is_hybrid_ssm = True
        drafted = context_for(mha("cpu"), sidecar_draft_device_pools=(mha("cpu"),))
        v4 = context_for(deepseek_v4("cpu"))
        for context, name in ((mamba, "Mamba"), (drafted, "draft pool"), (v4, "DeepSeek-V4")):
            with pytest.raises(UnsupportedError, match=name):
                create(context)


def test_state_that_would_not_be_copied():
    class WithIndex(MHATokenToKVPool):
        pass

    with configured():
        with pytest.raises(UnsupportedError, match="WithIndex"):
            create(context_for(mha("cpu", kind=WithIndex)))
        pool = hybrid("cpu")
        pool.swa_kv_pool.page_scales = [torch.zeros(pool.size // pool.page_size + 1)]
        with pytest.raises(UnsupportedError, match="page_scales"):
            create(context_for(pool))


def test_a_wrong_canary_mode(monkeypatch):
    monkeypatch.setenv("HIRADIX_VERIFY", "1")
    with pytest.raises(InvalidArgumentError, match="HIRADIX_VERIFY"):
        create(None)


def test_host_budgets_count_together_on_a_machine(monkeypatch):
    def agree(*machines, replicas=1):
        def gather(ranks, mine, group):
            ranks[:] = [
                (6 << 30, m, Headroom(10 << 30, "a limit"), 16 << 30, None) for m in machines
            ]

        monkeypatch.setattr(dist, "get_world_size", lambda _: len(machines))
        monkeypatch.setattr(dist, "all_gather_object", gather)
        return startup.agree_on_budget(6 << 30, None, replicas)

    assert agree("a", "b") == agree("a", replicas=2) == 6 << 30
    with pytest.raises(HostMemoryError, match="2 ranks on a, 12 GiB in all, but a limit"):
        agree("a", "a")
    with pytest.raises(HostMemoryError, match="3 ranks on a, 18 GiB"):
        agree("a", replicas=3)


def test_host_budgets_count_together_on_a_numa_node(monkeypatch):
    def agree(*nodes):
        def gather(ranks, mine, group):
            bindings = [Binding(frozenset([n]), Headroom(10 << 30, f"node {n}")) for n in nodes]
            ranks[:] = [(6 << 30, "a", Headroom(1 << 40, "all"), 1 << 40, b) for b in bindings]

        monkeypatch.setattr(dist, "get_world_size", lambda _: len(nodes))
        monkeypatch.setattr(dist, "all_gather_object", gather)
        return startup.agree_on_budget(6 << 30, None)

    assert agree(0, 1) == 6 << 30
    with pytest.raises(HostMemoryError, match="2 ranks on a, 12 GiB in all, but node 1 leaves"):
        agree(0, 1, 1)


def test_the_entry_point_loads_nothing_heavy():
    script = """
import sys
from importlib.metadata import entry_points
entry_points(group="sglang.srt.plugins")["hiradix"].load()
assert not {"torch", "sglang", "hiradix._planner", "prometheus_client"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
