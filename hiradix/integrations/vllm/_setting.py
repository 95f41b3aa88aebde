"""Describes a vLLM server to a replay."""

from __future__ import annotations

from typing import Any

from hiradix._base.plans.host_pages import PageFormat
from hiradix._base.sizing import MIN_STATES
from hiradix._planner.frontends.host_only.bundles import Bundles
from hiradix._planner.recording.setting import describe
from hiradix.integrations.vllm._block_map import BlockMap
from hiradix.integrations.vllm._options import Options


def setting_of(config: Any, cache: Any, block_map: BlockMap, options: Options) -> dict[str, Any]:
    """Describe the server. vLLM has one pool of blocks, so each component gets as many pages."""
    bundles = Bundles(block_map.layout, block_map.alike)
    usable = cache.num_blocks - 1  # One is the null block.
    layout = bundles.layout
    pairs = zip(bundles.members, layout.components, strict=True)
    blocks = [len(members) if component.buffers else 0 for members, component in pairs]
    setting = describe(
        "vllm",
        layout,
        [max(usable // sum(blocks), MIN_STATES)] * len(blocks),
        block_map.arena(options.host_memory),
        ranks=config.parallel_config.world_size,
        chunk=config.scheduler_config.max_num_batched_tokens,
        eviction=options.eviction,
        pack=options.pack and any(page.kinds for page in PageFormat.of(layout)),
    )
    merged = setting["page_size"] // layout.page_size
    for component, count in zip(setting["components"], blocks, strict=True):
        component["blocks"] = count * (1 if component["state"] else merged)
    retention = cache.prefix_cache_retention_interval
    return {**setting, "device_blocks": usable, "retention_interval": retention}
