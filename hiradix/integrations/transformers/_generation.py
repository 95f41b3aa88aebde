"""`model.generate`, resumed after the longest cached prefix."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)

from hiradix._base.errors import CorruptionError, InvalidArgumentError
from hiradix._base.keys import Namespace
from hiradix._base.stats import Match
from hiradix._library.cache import PrefixCache
from hiradix._library.lease import Lease
from hiradix.integrations.transformers._adapters import with_adapters
from hiradix.integrations.transformers._kv import PagedCache
from hiradix.integrations.transformers._models import base_model, require_inference
from hiradix.integrations.transformers._options import read_call
from hiradix.integrations.transformers._plain import plain_generate
from hiradix.integrations.transformers._request import CACHE_ARGUMENT, Generation, positions
from hiradix.integrations.transformers._turns import turns_of
from hiradix.integrations.transformers._watch import witnessed

DEFAULT_CHUNK = 2048
"""Enough to keep a GPU busy. A masked SWA layer's cost for each token grows with the chunk."""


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
    It notices when the model has changed, and then hits nothing that the model computed before.
    Threads that outgrow the pools together wait for each other, and may be preempted.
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
    require_inference(base, cache)
    prompt, options = call.prompt, call.options
    input_ids = call.input_ids.to(cache.device)

    with ExitStack() as stack:
        witness = stack.enter_context(witnessed(base, cache))
        namespace = with_adapters(model, witness.narrow(namespace))
        cache.prefetch(prompt, namespace).wait()  # A store that hangs is given up at its timeout.
        stack.enter_context(turns_of(cache).call())
        chunk = call.chunk or DEFAULT_CHUNK
        request = Generation(model, cache, prompt.tolist(), namespace, chunk, witness)
        stack.callback(request.close)
        if on_hit is not None:
            on_hit(Match(request.lease.hit, request.lease.device_hit))
        request.prefill(input_ids, 0)
        options["logits_processor"] = LogitsProcessorList(
            [_Commit(cache, request), *(options.get("logits_processor") or ())]
        )
        options["stopping_criteria"] = StoppingCriteriaList(
            [_Announce(request), *(options.get("stopping_criteria") or ())]
        )
        output = plain(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            **{CACHE_ARGUMENT: request.kv},
            **positions(base, input_ids),
            **options,
        )
        _require_sound(cache, request.lease)
    if isinstance(output, torch.Tensor):
        return output.to(call.input_ids.device)
    # The model's cache ends with the lease.
    fields = {name: value for name, value in output.items() if value is not request.kv}
    return type(output)(**fields | {"sequences": output.sequences.to(call.input_ids.device)})


def _require_sound(cache: PrefixCache, lease: Lease) -> None:
    cache.verdict()
    # Another thread's poll may have taken the finding that concerns this lease.
    error = lease.error
    if error is not None and (cache.verify == "raise" or not isinstance(error, CorruptionError)):
        raise error


class _Commit(LogitsProcessor):
    """Runs after each forward, before a token is chosen from it or streamed."""

    def __init__(self, cache: PrefixCache, request: Generation) -> None:
        self._cache, self._request = cache, request

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._request.commit()
        _require_sound(self._cache, self._request.lease)
        return scores


class _Announce(StoppingCriteria):
    """Runs once a token is chosen, where transformers waits for the GPU anyway. Never stops."""

    def __init__(self, request: Generation) -> None:
        self._request = request

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        self._request.go_on(input_ids)
        return input_ids.new_zeros(1, dtype=torch.bool)
