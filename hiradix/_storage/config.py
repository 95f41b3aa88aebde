"""`Storage`, the user's description of where a cache keeps its objects."""

from __future__ import annotations

import os
from dataclasses import KW_ONLY, dataclass

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.units import parse_size, require_seconds
from hiradix._storage.url import StoreUrl

WHOLE = "whole"

_DAY = 86400


@dataclass(frozen=True, repr=False)
class Storage:
    """A third tier, which outlives the process and which other caches can share.

    Args:
        url: a folder's path, or the URL of another store, such as `s3://bucket/prefix`.
        model: names the weights, with their revision. Caches share KV only if it is equal.
        shard: names the part of the model's KV that this rank or its group has, or is "whole".
            The library needs it where the cache's `group` does not have all ranks.
        size: a folder's budget. It stays with the folder, and is at first half of the free space.
        min_free: what a folder, local or shared, leaves free on its disk.
        timeout: after so many seconds without an answer, a call to the store counts as a miss.
        close_timeout: the most seconds that `close` and `synchronize` wait for storage.
    """

    url: str | os.PathLike[str]
    _: KW_ONLY
    model: str
    shard: str | None = None
    size: int | str | None = None
    min_free: int | str = 0
    timeout: float = 10.0
    close_timeout: float = 30.0

    def __post_init__(self) -> None:
        StoreUrl(self.url)
        require_model(self.model)
        if self.shard is not None and not (isinstance(self.shard, str) and self.shard):
            raise InvalidArgumentError(f"shard must be a name or {WHOLE!r}, got {self.shard!r}")
        if self.size is not None and not parse_size(self.size, "the storage's size"):
            raise InvalidArgumentError("the storage's size must be above 0")
        parse_size(self.min_free, "min_free")
        require_seconds(self.timeout, "timeout")
        require_seconds(self.close_timeout, "close_timeout")
        if not self.timeout or max(self.timeout, self.close_timeout) > _DAY:
            raise InvalidArgumentError("timeout must be above 0, and neither timeout above a day")

    def __repr__(self) -> str:
        return f"Storage({StoreUrl(self.url).place!r}, model={self.model!r}, size={self.size!r})"


def require_model(model: object) -> None:
    if not isinstance(model, str) or not model:
        raise InvalidArgumentError(f"model must name the weights, got {model!r}")
