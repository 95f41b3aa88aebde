"""Takes a call of `generate` to its next forward pass, through chunks, waits and preemptions."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
from transformers import GenerationMixin

from hiradix._base.errors import CacheFullError, CorruptionError, NeverFitsError
from hiradix._base.keys import Namespace
from hiradix._library.cache import PrefixCache, context_of
from hiradix._library.lease import Lease
from hiradix.integrations.transformers._callers import callers_of
from hiradix.integrations.transformers._config import has_one_mask
from hiradix.integrations.transformers._kv import PagedCache
from hiradix.integrations.transformers._models import base_model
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
        self._witness, self._callers = witness, callers_of(cache)
        self._model, self._base, self._cache = model, base_model(model), cache
        self._tokens, self._namespace, self._largest_chunk = prompt, namespace, chunk
        self._parameters = inspect.signature(self._base.forward).parameters
        self.lease = self._acquire(None)
        self.kv = PagedCache(cache, self.lease, one_mask=has_one_mask(self._base.config))

    def close(self) -> None:
        try:
            self._witness.confirm()
        finally:
            self.lease.release()

    def inputs(self, input_ids: torch.Tensor) -> dict[str, Any]:
        """The arguments that transformers is given beside `input_ids`."""
        inputs = {"attention_mask": torch.ones_like(input_ids), CACHE_ARGUMENT: self.kv}
        # Without positions, an M-RoPE model would resume at the offset of its last image.
        if "position_ids" in self._parameters:
            inputs["position_ids"] = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        return inputs

    def commit(self) -> None:
        """End a forward. Storage is offered a prompt with its last whole page, and the rest when
        the lease ends, so those are the times at which the model must be known to be the same."""
        start, size = self.lease.length, self._cache.layout.page_size
        end = start + len(self.kv.forwards.tokens)
        if start // size < end // size:  # Only whole pages are kept.
            self._witness.confirmed = False
        if start < self._stored_at <= end:
            self._witness.confirm()
        self.kv.commit()

    def require_sound(self) -> None:
        """Wait for the canary, and raise if the KV that was read cannot be trusted."""
        self._cache.verdict()
        # Another thread's poll may have taken the finding that concerns this lease.
        error, strict = self.lease.error, self._cache.verify == "raise"
        if error is not None and (strict or not isinstance(error, CorruptionError)):
            raise error

    def prefill(self, input_ids: torch.Tensor, last: int) -> None:
        """Compute the tokens up to a last chunk, which transformers computes for its logits, and
        which starts no earlier than token `last`."""
        while True:
            start, total = self.lease.length, len(self._tokens)
            end = min(self._chunk_end(), last if start < last else total)
            if self._reserve(self._tokens[start:end]):
                if end == total:
                    return
                self._compute(input_ids[:, :end])

    def go_on(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        """Prepare the forward pass for the token that was just chosen. This is a stopping criterion
        that never stops, because transformers waits for the GPU there anyway."""
        self._tokens += (token := input_ids[0, -1:].tolist())
        if not self._reserve(token, certain=False):
            self.prefill(input_ids, len(self._tokens) - 1)
        return input_ids.new_zeros(1, dtype=torch.bool)

    def _compute(self, input_ids: torch.Tensor) -> None:
        """Run the model on the uncached end of `input_ids`. Its inputs are made as `generate` makes
        them, because some models shift their positions there."""
        inputs = self._base.prepare_inputs_for_generation(
            input_ids,
            next_sequence_length=input_ids.shape[1] - self.lease.length,
            is_first_iteration=True,
            use_cache=True,
            **self.inputs(input_ids),
            **({"logits_to_keep": 1} if "logits_to_keep" in self._parameters else {}),
        )
        self._model(**inputs)
        self.commit()

    def _chunk_end(self) -> int:
        """Where the next chunk ends. Recurrent state is cached only if that is a page boundary."""
        start, total, snapshot = self.lease.length, len(self._tokens), self.lease.next_snapshot
        end = min(start + self._chunk, snapshot or total, total)
        boundary = end - end % self._cache.layout.page_size
        return boundary if snapshot and start < boundary and end < total else end

    def _reserve(self, tokens: list[int], *, certain: bool = True) -> bool:
        """Reserve pages for the next forward. Returns False if the request was preempted instead,
        and has a new lease. Unless the forward is `certain` to come, a refusal is left to it."""
        self.kv.forwards.tokens = tokens
        try:
            if self._callers.try_or_wait(self._cache, self.kv.forwards.step, self._preempt):
                return True
        except (CacheFullError, NeverFitsError):
            if certain:
                raise
            return True
        self.lease = self._acquire(self.lease)
        self.kv.start_from(self.lease)
        return False

    def _preempt(self) -> None:
        self._witness.confirm()
        self.lease.preempt()

    def _acquire(self, resume: Lease | None) -> Lease:
        cache, tokens = self._cache, self._tokens
        whole_pages = len(tokens) - len(tokens) % cache.layout.page_size
        self._stored_at = whole_pages if context_of(cache).storage else 0
        self._chunk = _fitting_chunk(cache, len(tokens), self._largest_chunk)
        acquire = partial(cache.acquire, tokens, self._namespace, chunk=self._chunk, resume=resume)
        while (lease := self._callers.try_or_wait(cache, acquire, lambda: None)) is None:
            pass
        return lease


def _fitting_chunk(cache: PrefixCache, tokens: int, chunk: int) -> int:
    """The largest chunk, up to `chunk`, that each SWA pool holds with the window before it."""
    pools, size = cache.capacity().device, cache.layout.page_size
    for component in cache.layout.components:
        if component.window is not None and (total := pools[component.name].total) < tokens:
            chunk = min(chunk, max(1, total - (component.window - 1) - (size - 1)))
    return chunk
