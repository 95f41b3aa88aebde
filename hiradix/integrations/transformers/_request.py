"""Takes one call of `generate` to its next forward pass, through chunks and preemptions."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from transformers import GenerationMixin

from hiradix._base.errors import CacheFullError, NeverFitsError
from hiradix._base.keys import Namespace
from hiradix._library.cache import PrefixCache, context_of
from hiradix._library.lease import Lease
from hiradix.integrations.transformers._config import has_one_mask
from hiradix.integrations.transformers._forwards import Forwards
from hiradix.integrations.transformers._kv import PagedCache
from hiradix.integrations.transformers._models import base_model
from hiradix.integrations.transformers._turns import turns_of
from hiradix.integrations.transformers._watch import Witness

# transformers renamed this argument within version 5, and warns of the old name.
CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


class Generation:
    """One call of `generate`. Making it waits for a lease, which `close` releases."""

    def __init__(
        self,
        model: Any,
        cache: PrefixCache,
        prompt: list[int],
        namespace: Namespace,
        chunk: int,
        witness: Witness,
    ) -> None:
        self._witness, self._confirmed = witness, True
        self._model, self._base, self._cache = model, base_model(model), cache
        self._tokens, self._namespace, self._most = prompt, namespace, chunk
        self._turns = turns_of(cache)
        self._forwards = Forwards(cache, self._acquire(None))
        self.kv = PagedCache(cache, self._forwards, one_mask=has_one_mask(self._base.config))

    @property
    def lease(self) -> Lease:
        return self._forwards.lease

    def close(self) -> None:
        try:
            self._confirm()
        finally:
            self.lease.release()

    def commit(self) -> None:
        """End a forward. Storage is offered a prompt with its last whole page, and the rest when
        the lease ends, so those are the times at which the model must be known to be the same."""
        start, end, size = self.lease.length, self._forward_end, self._cache.layout.page_size
        if start // size < end // size:  # Only whole pages are kept.
            self._confirmed = False
        if start < self._stored_at <= end:
            self._confirm()
        self.kv.commit()

    def prefill(self, input_ids: torch.Tensor, last: int) -> None:
        """Compute the tokens up to a last chunk, which transformers computes for its logits, and
        which starts no earlier than token `last`."""
        while True:
            start, total = self.lease.length, len(self._tokens)
            end = min(_chunk_end(self._cache, self.lease, self._chunk, total), total)
            end = min(end, last) if start < last else end
            if self._reserve(self._tokens[start:end]):
                if end == total:
                    return
                self._model(**_chunk_inputs(self._base, input_ids[:, :end], self.kv))
                self.commit()

    def go_on(self, input_ids: torch.Tensor) -> None:
        """Prepare the next forward pass, once the last token of `input_ids` has been chosen."""
        self._tokens += (token := input_ids[0, -1:].tolist())
        if not self._reserve(token, certain=False):
            self.prefill(input_ids, len(self._tokens) - 1)

    def _reserve(self, tokens: list[int], *, certain: bool = True) -> bool:
        """Reserve pages for the next forward. Returns False if the request was preempted instead,
        and has a new lease. Unless the forward is `certain` to come, a refusal is left to it."""
        self._forwards.announce(tokens)
        self._forward_end = self.lease.length + len(tokens)
        try:
            if self._turns.insist(self._cache, self._forwards.begin, self._preempt):
                return True
        except (CacheFullError, NeverFitsError):
            if certain:
                raise
            return True
        self._forwards.lease = self._acquire(self.lease)
        self.kv.follow_new_lease()
        return False

    def _confirm(self) -> None:
        if not self._confirmed:
            self._witness.confirm()
            self._confirmed = True

    def _preempt(self) -> None:
        self._confirm()
        self.lease.preempt()

    def _acquire(self, resume: Lease | None) -> Lease:
        cache, tokens = self._cache, self._tokens
        whole_pages = len(tokens) - len(tokens) % cache.layout.page_size
        self._stored_at = whole_pages if context_of(cache).storage else 0
        self._chunk = _fitting_chunk(cache, len(tokens), self._most)

        def attempt() -> Lease:
            return cache.acquire(tokens, self._namespace, chunk=self._chunk, resume=resume)

        while (lease := self._turns.insist(cache, attempt, lambda: None)) is None:
            pass
        return lease


def _fitting_chunk(cache: PrefixCache, tokens: int, chunk: int) -> int:
    """The largest chunk, up to `chunk`, that each SWA pool holds with the window before it."""
    pools, size = cache.capacity().device, cache.layout.page_size
    for component in cache.layout.components:
        if component.window is not None and (total := pools[component.name].total) < tokens:
            chunk = min(chunk, max(1, total - (component.window - 1) - (size - 1)))
    return chunk


def _chunk_end(cache: PrefixCache, lease: Lease, chunk: int, tokens: int) -> int:
    """Where the next chunk ends. Recurrent state is cached only if that is a page boundary."""
    end, snapshot = lease.length + chunk, lease.next_snapshot
    if snapshot is None:
        return end
    if (
        end < min(snapshot, tokens)
        and (boundary := end - end % cache.layout.page_size) > lease.length
    ):
        return boundary
    return min(end, snapshot)


def positions(base: Any, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
    """Explicit positions, or an M-RoPE model would resume at the offset of its last image."""
    if "position_ids" not in inspect.signature(base.forward).parameters:
        return {}
    return {"position_ids": torch.arange(input_ids.shape[1], device=input_ids.device)[None]}


def _chunk_inputs(base: Any, input_ids: torch.Tensor, kv: PagedCache) -> Any:
    """The inputs for the uncached end of `input_ids`, made as `generate` does, because some models
    shift their positions here."""
    accepted = inspect.signature(base.forward).parameters
    return base.prepare_inputs_for_generation(
        input_ids,
        next_sequence_length=input_ids.shape[1] - kv.get_seq_length(),
        attention_mask=torch.ones_like(input_ids),
        is_first_iteration=True,
        use_cache=True,
        **{CACHE_ARGUMENT: kv},
        **positions(base, input_ids),
        **({"logits_to_keep": 1} if "logits_to_keep" in accepted else {}),
    )
