"""`model.generate`, resumed after the longest cached prefix."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import (
    GenerationMixin,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)

from hiradix._cache import PrefixCache
from hiradix._errors import CorruptionError, InvalidArgumentError
from hiradix._keys import Namespace
from hiradix._lease import Lease
from hiradix._stats import Match
from hiradix.integrations.transformers._adapters import with_adapters
from hiradix.integrations.transformers._config import has_one_mask
from hiradix.integrations.transformers._forwards import Forwards
from hiradix.integrations.transformers._kv import PagedCache
from hiradix.integrations.transformers._models import base_model, require_match
from hiradix.integrations.transformers._options import read_call
from hiradix.integrations.transformers._plain import plain_generate
from hiradix.integrations.transformers._storage import follow_weights

DEFAULT_CHUNK = 2048
"""Enough to keep a GPU busy. A masked SWA layer's cost for each token grows with the chunk."""

# transformers renamed this argument within version 5, and warns of the old name.
CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


@torch.no_grad()
def generate(
    model: Any,
    cache: PrefixCache,
    /,
    inputs: torch.Tensor | None = None,
    *,
    namespace: Namespace | None = None,
    on_hit: Callable[[Match], object] | None = None,
    **arguments: Any,
) -> Any:
    """Like `model.generate(inputs, **arguments)`, for one prompt, computing only what is new.

    The prompt and the generated tokens stay cached, so pass the whole conversation each turn.
    If the cache has storage, it first waits for what that has of the prompt.
    It can take the place of `model.generate`, which is how a `pipeline` gets to use it.

    Args:
        namespace: requests share KV only within one. Active PEFT adapters narrow it further.
        on_hit: is told, before any computing, how many tokens are cached and in which tier.

    Raises `UnsupportedError`, naming the model's feature or the argument that cannot be served.
    """
    if not isinstance(namespace, Namespace | None):
        raise InvalidArgumentError(f"namespace must be a Namespace, got {type(namespace).__name__}")
    if on_hit is not None and not callable(on_hit):
        raise InvalidArgumentError(f"on_hit must be callable, got {type(on_hit).__name__}")
    base, namespace = base_model(model), namespace or Namespace()
    plain = plain_generate(model, base)
    if isinstance(arguments.get(CACHE_ARGUMENT), PagedCache):
        # Our own call below has come back, through a `generate` that the user replaced.
        return plain(**arguments) if inputs is None else plain(inputs, **arguments)
    call = read_call(base, inputs, arguments)
    require_match(base, cache, namespace.adapter)
    follow_weights(base, cache, namespace.adapter)
    prompt, options = call.prompt, call.options
    chunk = _fitting_chunk(cache, len(prompt), call.chunk or DEFAULT_CHUNK)
    input_ids = call.input_ids.to(cache.device)

    namespace = with_adapters(model, namespace)
    cache.prefetch(prompt, namespace).wait()  # A store that hangs is given up at its timeout.
    with cache.acquire(prompt, namespace, chunk=chunk) as lease:
        if on_hit is not None:
            on_hit(Match(lease.hit, lease.hit - lease.host_hit))
        forwards = Forwards(cache, lease)
        kv = PagedCache(cache, forwards, one_mask=has_one_mask(base.config))
        # transformers computes the last chunk, and takes the first token from its logits.
        while (end := _chunk_end(cache, lease, chunk, len(prompt))) < len(prompt):
            forwards.announce(prompt[lease.length : end])
            model(**_chunk_inputs(base, input_ids[:, :end], kv))
            kv.commit()
        forwards.announce(prompt[lease.length :])
        options["logits_processor"] = LogitsProcessorList(
            [_Commit(cache, lease, kv), *(options.get("logits_processor") or ())]
        )
        options["stopping_criteria"] = StoppingCriteriaList(
            [_Announce(forwards), *(options.get("stopping_criteria") or ())]
        )
        output = plain(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            **{CACHE_ARGUMENT: kv},
            **_positions(base, input_ids),
            **options,
        )
        _require_sound(cache, lease)
    if isinstance(output, torch.Tensor):
        return output.to(call.input_ids.device)
    # The model's cache ends with the lease.
    fields = {name: value for name, value in output.items() if value is not kv}
    return type(output)(**fields | {"sequences": output.sequences.to(call.input_ids.device)})


def _fitting_chunk(cache: PrefixCache, tokens: int, chunk: int) -> int:
    """An SWA pool holds a chunk and the window before it, which may start inside a page."""
    pools, size = cache.capacity().device, cache.layout.page_size
    for component in cache.layout.components:
        if component.window is not None and (total := pools[component.name].total) < tokens:
            chunk = min(chunk, max(1, total - (component.window - 1) - (size - 1)))
    return chunk


def _chunk_end(cache: PrefixCache, lease: Lease, chunk: int, tokens: int) -> int:
    """Recurrent state is cached only where a forward pass ends on a page boundary."""
    end, snapshot = lease.length + chunk, lease.next_snapshot
    if snapshot is None:
        return end
    if (
        end < min(snapshot, tokens)
        and (boundary := end - end % cache.layout.page_size) > lease.length
    ):
        return boundary
    return min(end, snapshot)


def _positions(base: Any, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
    """Left to itself, an M-RoPE model resumes at the offset that its last image left on it."""
    if "position_ids" not in inspect.signature(base.forward).parameters:
        return {}
    return {"position_ids": torch.arange(input_ids.shape[1], device=input_ids.device)[None]}


def _chunk_inputs(base: Any, input_ids: torch.Tensor, kv: PagedCache) -> Any:
    """As `generate` makes them for the uncached end of `input_ids`: models shift positions here."""
    accepted = inspect.signature(base.forward).parameters
    return base.prepare_inputs_for_generation(
        input_ids,
        next_sequence_length=input_ids.shape[1] - kv.get_seq_length(),
        attention_mask=torch.ones_like(input_ids),
        is_first_iteration=True,
        use_cache=True,
        **{CACHE_ARGUMENT: kv},
        **_positions(base, input_ids),
        **({"logits_to_keep": 1} if "logits_to_keep" in accepted else {}),
    )


def _require_sound(cache: PrefixCache, lease: Lease) -> None:
    cache.verdict()
    # Another thread's poll may have taken the finding that concerns this lease.
    error = lease.error
    if error is not None and (cache.verify == "raise" or not isinstance(error, CorruptionError)):
        raise error


class _Commit(LogitsProcessor):
    """Runs after each forward, before a token is chosen from it or streamed."""

    def __init__(self, cache: PrefixCache, lease: Lease, kv: PagedCache) -> None:
        self._cache, self._lease, self._kv = cache, lease, kv

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._kv.commit()
        _require_sound(self._cache, self._lease)
        return scores


class _Announce(StoppingCriteria):
    """Runs once a token is chosen, where transformers waits for the GPU anyway. Never stops."""

    def __init__(self, forwards: Forwards) -> None:
        self._forwards = forwards

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        self._forwards.announce(input_ids[0, -1:].tolist())
        return input_ids.new_zeros(1, dtype=torch.bool)
