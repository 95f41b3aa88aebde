"""A prefix cache for the KV and recurrent state of LLMs, on the GPU and in host memory."""

import importlib
from typing import TYPE_CHECKING, Any

from hiradix._errors import (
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
    RankError,
    ReentryError,
    RestartError,
    StaleStepError,
    StorageError,
    UnsupportedError,
    Violation,
)
from hiradix._keys import PLACEHOLDER, Media, Namespace
from hiradix._layout import Buffer, Component, Layout
from hiradix._stats import Capacity, Fit, Match, Stats, Usage

if TYPE_CHECKING:
    from hiradix._cache import PrefixCache
    from hiradix._fetch import Fetch
    from hiradix._lease import Lease
    from hiradix._pipeline import Pipeline
    from hiradix._step.buffers import StepBuffers
    from hiradix._step.step import Pages, RaggedPages, States, Step
    from hiradix._storage.config import Storage

# Imported on first use, so that a process with only a planner never loads torch.
_LAZY = {
    "PrefixCache": "hiradix._cache",
    "Fetch": "hiradix._fetch",
    "Storage": "hiradix._storage.config",
    "Lease": "hiradix._lease",
    "Pipeline": "hiradix._pipeline",
    "StepBuffers": "hiradix._step.buffers",
    **dict.fromkeys(("Pages", "RaggedPages", "States", "Step"), "hiradix._step.step"),
}

__all__ = [
    "PLACEHOLDER",
    "Buffer",
    "CacheFullError",
    "Capacity",
    "ClosedError",
    "Component",
    "CopyError",
    "CorruptionError",
    "Fetch",
    "Fit",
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
    "Pipeline",
    "PrefixCache",
    "RaggedPages",
    "RankError",
    "ReentryError",
    "RestartError",
    "StaleStepError",
    "States",
    "Stats",
    "Step",
    "StepBuffers",
    "Storage",
    "StorageError",
    "UnsupportedError",
    "Usage",
    "Violation",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("hiradix")
    if name not in _LAZY:
        raise AttributeError(f"module 'hiradix' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
