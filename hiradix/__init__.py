"""A prefix cache for the KV and recurrent state of LLMs, on the GPU and in host memory."""

import importlib
from typing import TYPE_CHECKING, Any

from hiradix._base.errors import (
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
from hiradix._base.keys import PLACEHOLDER, Media, Namespace
from hiradix._base.layout import Buffer, Component, Layout
from hiradix._base.stats import Capacity, Fit, Match, Stats, Usage

if TYPE_CHECKING:
    from hiradix._library.cache import PrefixCache
    from hiradix._library.fetch import Fetch
    from hiradix._library.lease import Lease
    from hiradix._library.step.buffers import StepBuffers
    from hiradix._library.step.step import Pages, RaggedPages, States, Step
    from hiradix._runtime.pipeline import Pipeline
    from hiradix._storage.config import Storage
    from hiradix._storage.store import Store, StoredObject, StoreSettings

# Imported on first use, so that a process with only a planner never loads torch.
_LAZY = {
    "PrefixCache": "hiradix._library.cache",
    "Fetch": "hiradix._library.fetch",
    "Storage": "hiradix._storage.config",
    **dict.fromkeys(("Store", "StoredObject", "StoreSettings"), "hiradix._storage.store"),
    "Lease": "hiradix._library.lease",
    "Pipeline": "hiradix._runtime.pipeline",
    "StepBuffers": "hiradix._library.step.buffers",
    **dict.fromkeys(("Pages", "RaggedPages", "States", "Step"), "hiradix._library.step.step"),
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
    "Store",
    "StoreSettings",
    "StoredObject",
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
