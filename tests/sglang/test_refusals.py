"""What hiradix cannot serve stops the start-up, with a message that names it."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from in_process import PAGES, configured, context_for, create, deepseek_v4, dsa, hybrid, mha
from sglang.srt.mem_cache import kv_cache_builder
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

from hiradix import HostMemoryError, InvalidArgumentError, UnsupportedError
from hiradix._transfer.host.machine import Binding, Headroom
from hiradix.integrations.sglang import _ranks


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"hicache_storage_backend": "file"}, "storage without a host tier"),
        ({"kv_canary": "log"}, "resolved without it"),
        ({"disaggregation_mode": "decode"}, "on the prefill servers only"),
        ({"enable_pd_role_switch": True}, "--enable-pd-role-switch: turn it off"),
        ({"radix_eviction_policy": "lfu"}, "--radix-eviction-policy lfu: use lru or priority"),
        ({"enable_streaming_session": True}, "--enable-streaming-session"),
        (
            {"enable_return_routed_experts": True, "enable_hierarchical_cache": True},
            "--enable-return-routed-experts with a host tier",
        ),
    ],
)
def test_options(options, name):
    with configured(**options), pytest.raises(UnsupportedError, match=re.escape(name)):
        create(context_for(mha("cpu")))


def test_models():
    with configured(enable_multi_layer_eagle=True):
        context = context_for(mha("cpu"), sidecar_draft_device_pools=(mha("cpu"),))
        with pytest.raises(UnsupportedError, match="- several drafts"):
            create(context)


def test_a_draft_that_does_not_fit_the_models_slots():
    with configured():
        for draft, cause in ((mha("cpu", pages=8), "not 25 contiguous"), (hybrid("cpu"), "no SWA")):
            with pytest.raises(UnsupportedError, match=cause):
                create(context_for(mha("cpu"), sidecar_draft_device_pools=(draft,)))


def test_a_hook_that_cannot_take_hold(monkeypatch):
    monkeypatch.delattr(kv_cache_builder, "build_kv_cache")
    with configured(), pytest.raises(UnsupportedError, match="replace maybe_register_hicache"):
        create(context_for(mha("cpu")))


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
        for make, inner in ((dsa, "index_key_cache"), (deepseek_v4, "swa_kv_pool")):
            pool = make("cpu")
            getattr(pool, inner).scales = {3: SimpleNamespace(rows=torch.zeros(PAGES + 1))}
            with pytest.raises(UnsupportedError, match=re.escape("scales[3].rows")):
                create(context_for(pool))


@pytest.mark.parametrize(
    "variable", ["HIRADIX_VERIFY", "HIRADIX_PACK", "HIRADIX_SHARE", "HIRADIX_EVICTION"]
)
def test_a_wrong_mode_in_the_environment(variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    with configured(), pytest.raises(InvalidArgumentError, match=variable):
        create(context_for(mha("cpu")))


def test_host_budgets_count_together_on_a_machine(monkeypatch):
    def agree(*machines, replicas=1):
        ranks = [(6 << 30, m, Headroom(10 << 30, "a limit"), 16 << 30, None) for m in machines]
        monkeypatch.setattr(_ranks, "gather_over", lambda *_: ranks)
        return _ranks.agree_on_budget(6 << 30, [None], replicas)

    assert agree("a", "b") == agree("a", replicas=2) == 6 << 30
    with pytest.raises(HostMemoryError, match="2 ranks on a, 12 GiB in all, but a limit"):
        agree("a", "a")
    with pytest.raises(HostMemoryError, match="3 ranks on a, 18 GiB"):
        agree("a", replicas=3)


def test_host_budgets_count_together_on_a_numa_node(monkeypatch):
    def agree(*nodes):
        bindings = [Binding(frozenset([n]), Headroom(10 << 30, f"node {n}")) for n in nodes]
        ranks = [(6 << 30, "a", Headroom(1 << 40, "all"), 1 << 40, b) for b in bindings]
        monkeypatch.setattr(_ranks, "gather_over", lambda *_: ranks)
        return _ranks.agree_on_budget(6 << 30, [None])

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
