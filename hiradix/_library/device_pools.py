"""Makes the library's device pools from the options that size them."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from hiradix._base.errors import InvalidArgumentError, LayoutError
from hiradix._base.geometry import Geometry
from hiradix._base.layout import Layout
from hiradix._base.sizing import MIN_STATES, pages_for_memory, pages_for_tokens, virtual_pages
from hiradix._base.units import format_size
from hiradix._transfer.device.pools import Pools, Tensors, resolve_device
from hiradix._transfer.host.memory import require_memory


def make_pools(
    layout: Layout,
    stored: Layout,
    device: str | torch.device | None,
    memory: int | str | None,
    tokens: int | Mapping[str, int] | None,
    states: int | None,
    tensors: Tensors | None,
) -> Pools:
    if sum(option is not None for option in (memory, tokens, tensors)) != 1:
        raise InvalidArgumentError("give exactly one of device_memory, device_tokens and pools")
    if tensors is not None:
        if states is not None:
            raise InvalidArgumentError("pools have their own size, so give no device_states")
        where = None if device is None else resolve_device(device)
        theirs = Pools.adopt(layout, tensors, where, virtual_pages(layout))
        if any(theirs.pages[c] < MIN_STATES for c in Geometry(layout).states):
            raise LayoutError(
                f"a pool of states needs {MIN_STATES} slots after the reserved slot 0"
            )
        return Pools(stored, theirs.device, theirs.pages, theirs.tensors)
    where = resolve_device(device)
    if memory is not None:
        pages = pages_for_memory(stored, memory, states)
    else:
        assert tokens is not None
        pages = pages_for_tokens(stored, tokens, states)
    size = sum((count + 1) * page for count, page in zip(pages, stored.page_bytes, strict=True))
    if where.type == "cpu":
        require_memory(size, "the pools' size")
    try:
        return Pools(stored, where, pages, {})
    except torch.OutOfMemoryError:
        pass  # Raising in here would keep the pools made so far alive.
    raise InvalidArgumentError(f"pools of {format_size(size)} do not fit on {where}")
