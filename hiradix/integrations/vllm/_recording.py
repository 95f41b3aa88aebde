"""Opens a vLLM server's trace, whose header describes the server to a replay."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from hiradix._base.plans.copies import ArenaShape
from hiradix._base.plans.host_pages import PageFormat
from hiradix._base.sizing import MIN_STATES
from hiradix._planner.frontends.host_only.bundles import Bundles
from hiradix._planner.recording.file import TraceFile, for_replica
from hiradix._planner.recording.recorder import Recorder
from hiradix._planner.recording.setting import describe
from hiradix.integrations.vllm._options import Options


def recorder_for(
    path: Path, config: Any, cache: Any, bundles: Bundles, arena: ArenaShape, options: Options
) -> Recorder:
    """vLLM has one pool of blocks, so the trace gives each component the same number of pages."""
    layout, usable = bundles.layout, cache.num_blocks - 1  # One is the null block.
    pairs = zip(bundles.members, layout.components, strict=True)
    blocks = [len(members) if component.buffers else 0 for members, component in pairs]
    setting = describe(
        "vllm",
        layout,
        [max(usable // sum(blocks), MIN_STATES)] * len(blocks),
        arena,
        ranks=config.parallel_config.world_size,
        chunk=config.scheduler_config.max_num_batched_tokens,
        eviction=options.eviction,
        pack=options.pack and any(page.kinds for page in PageFormat.of(layout)),
    )
    merged = setting["page_size"] // layout.page_size
    for component, count in zip(setting["components"], blocks, strict=True):
        component["blocks"] = count * (1 if component["state"] else merged)
    retention = cache.prefix_cache_retention_interval
    setting |= {"device_blocks": usable, "retention_interval": retention}
    trace = TraceFile(for_replica(path, config.parallel_config.data_parallel_index))
    return Recorder(trace, layout.page_size, setting)
