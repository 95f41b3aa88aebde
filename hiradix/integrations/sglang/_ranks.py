"""What a server's ranks settle with each other as it starts."""

from __future__ import annotations

import math
import socket
from collections.abc import Sequence
from typing import Any

import psutil
import torch.distributed as dist
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_parallel

from hiradix._base.errors import HostMemoryError
from hiradix._base.layout import Layout
from hiradix._base.units import format_size
from hiradix._runtime.pipeline import host_page_bytes, padded
from hiradix._transfer.host.machine import numa_binding, shared_memory
from hiradix.integrations._identical import gather_over, head_replicas
from hiradix.integrations.sglang._pools import Replicas


def server_groups(context: Any) -> list[Any]:
    """The groups through which `gather_over` reaches all tensor-parallel ranks of all stages."""
    params = context.params
    return [context.tp_group.cpu_group, *[params.pp_cache_group] * (params.pp_size > 1)]


def same_requests(params: Any) -> Any:
    """Return the group that sees this rank's requests. Other DP ranks have trees of their own."""
    group = params.tp_cache_group
    others = [other for other in (params.attn_cp_cache_group, params.pp_cache_group) if other]
    ranks = sorted(set(gather_over(dist.get_rank(), [group, *others])))
    if len(ranks) == dist.get_world_size(group):
        return group
    return dist.new_group(ranks, backend="gloo", use_local_synchronization=True)


def replicas_of(context: Any) -> Replicas:
    """How many ranks in a row have the same KV, as the server's layers show it."""
    parallel, runner = get_parallel(), context.tp_worker.model_runner
    if parallel.attn_tp_size == 1 or parallel.attn_dcp_size > 1:
        return Replicas()
    heads: dict[int, int] = {}
    for layer, count in head_replicas([runner.model], RadixAttention):
        heads[layer.layer_id] = math.gcd(count, heads.get(layer.layer_id, parallel.attn_tp_size))
    return Replicas(parallel.attn_tp_size, heads)


def pad_to_largest_stage(layout: Layout, group: Any) -> Layout:
    return padded(layout, gather_over(host_page_bytes(layout), [group]))


def agree_on_budget(budget: int, groups: Sequence[Any], replicas: int = 1) -> int:
    """The least of the ranks' budgets, if each machine and NUMA node has room for its ranks.

    All ranks look before any of them pins, and all give the same answer. Replicas start on
    their own, so their sum can only be held against the machine's whole memory.
    """
    total = psutil.virtual_memory().total
    ranks = gather_over(
        (budget, socket.gethostname(), shared_memory(), total, numa_binding()), groups
    )
    budget = int(min(rank[0] for rank in ranks))
    for _, machine, headroom, total, binding in ranks:
        here = [bound for _, other, _, _, bound in ranks if other == machine]
        checks = [(len(here), headroom), (len(here) * replicas, (total, "its memory"))]
        if binding is not None:
            confined = sum(bound is not None and bound.nodes <= binding.nodes for bound in here)
            checks.append((confined, binding.headroom))
        for count, (room, limit) in checks:
            if count * budget > room:
                raise HostMemoryError(
                    f"the host tier needs {format_size(budget)} for each of {count} ranks on "
                    f"{machine}, {format_size(count * budget)} in all, but {limit} leaves only "
                    f"{format_size(room)}: lower --hicache-size or --hicache-ratio"
                )
    return budget
