"""One of vLLM's requests, as the front end sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hiradix._base.errors import HiradixError
from hiradix._planner.frontends.host_only.server import ServerRequest, StateBlocks
from hiradix.integrations.vllm._keys import is_cacheable, key_for

if TYPE_CHECKING:
    from hiradix.integrations.vllm._device_cache import DeviceCache


class VllmRequest(ServerRequest):
    """`theirs` is vLLM's `Request`."""

    def __init__(self, theirs: Any, device: DeviceCache) -> None:
        super().__init__(theirs.request_id, key_for(theirs, device.lookahead))
        self.theirs, self._device = theirs, device
        self.cacheable = is_cacheable(theirs, device.lookahead)
        self.media = [item.identifier for item in theirs.mm_features]
        self.stops: list[int] = []
        """The lengths at which the request's prefill has yet to leave a state."""

    def tables(self, start: int, end: int) -> list[list[int]]:
        return self._device.tables(self.theirs, start, end)

    def cached(self, component: int, start: int, end: int) -> list[int]:
        return self._device.cached(self.theirs, component, start, end)

    def catch_up(self) -> None:
        self.key.extend(self.theirs.all_token_ids[len(self.key.tokens) + self.key.lookahead :])

    def may_load(self) -> bool:
        # A parked request is asked about only after a failed load. vLLM still reserves its whole
        # prompt then, and would hold a second load against that reservation for ever.
        theirs = self.theirs
        return not (theirs.skip_reading_external_kv or self._device.room.is_parked(theirs))

    def has_kv(self) -> bool:
        return bool(self.theirs.num_computed_tokens)

    def state_blocks(self, page: int) -> StateBlocks:
        return self._device.states.in_table(self.theirs, page) if self._device.states else {}

    def holds_state(self, page: int, blocks: StateBlocks) -> bool:
        states = self._device.states
        return states is not None and states.holds(self.theirs, page, blocks)

    def load_ended(self, end: int, error: HiradixError | None) -> None:
        if error is None:
            self._device.sharing.publish(self.theirs, end)
