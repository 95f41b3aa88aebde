"""A prefix cache for the FULL and sliding-window KV of LLMs, on the GPU and in host memory."""

import importlib
from typing import TYPE_CHECKING, Any

from hiradix.errors import (
    CacheFullError,
    ClosedError,
    CopyError,
    CorruptionError,
    HiradixError,
    HostMemoryError,
    InvalidArgumentError,
    InvariantError,
    LayoutError,
    NeverFitsError,
    StaleStepError,
    UnsupportedError,
    Violation,
)
from hiradix.keys import Media, Namespace
from hiradix.layout import Buffer, Component, Layout
from hiradix.stats import Capacity, Match, Stats, Usage

if TYPE_CHECKING:
    from hiradix.cache import PrefixCache
    from hiradix.lease import Lease
    from hiradix.step.buffers import StepBuffers
    from hiradix.step.step import Pages, RaggedPages, Step

# Imported on first use, so that a process with only a planner never loads torch.
_LAZY = {
    "PrefixCache": "hiradix.cache",
    "Lease": "hiradix.lease",
    "StepBuffers": "hiradix.step.buffers",
    **dict.fromkeys(("Pages", "RaggedPages", "Step"), "hiradix.step.step"),
}

__all__ = [
    "Buffer",
    "CacheFullError",
    "Capacity",
    "ClosedError",
    "Component",
    "CopyError",
    "CorruptionError",
    "HiradixError",
    "HostMemoryError",
    "InvalidArgumentError",
    "InvariantError",
    "Layout",
    "LayoutError",
    "Lease",
    "Match",
    "Media",
    "Namespace",
    "NeverFitsError",
    "Pages",
    "PrefixCache",
    "RaggedPages",
    "StaleStepError",
    "Stats",
    "Step",
    "StepBuffers",
    "UnsupportedError",
    "Usage",
    "Violation",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'hiradix' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
