"""What a server's operator says about storage."""

from __future__ import annotations

from typing import NamedTuple

from hiradix._planner.frontends.waiting import Patience
from hiradix._storage.config import Storage


class StorageOptions(NamedTuple):
    """`where.model` is only the operator's tag. The identity of the KV is added to it later."""

    where: Storage
    patience: Patience
