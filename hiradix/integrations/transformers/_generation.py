"""`model.generate`, resumed after the longest cached prefix."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteriaList

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.keys import Namespace
from hiradix._base.options import require_type
from hiradix._base.stats import Match
from hiradix._library.cache import PrefixCache
from hiradix.integrations.transformers._adapters import with_adapters
from hiradix.integrations.transformers._callers import callers_of
from hiradix.integrations.transformers._kv import PagedCache
from hiradix.integrations.transformers._models import base_model, require_inference
from hiradix.integrations.transformers._options import read_call
from hiradix.integrations.transformers._plain import plain_generate
from hiradix.integrations.transformers._request import CACHE_ARGUMENT, Generation
from hiradix.integrations.transformers._watch import witnessed

DEFAULT_CHUNK = 2048
"""So many tokens keep a GPU busy. With more, each token would cost a masked SWA layer more."""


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
    namespace = Namespace() if namespace is None else namespace
    require_type(namespace, Namespace, "namespace")
    if on_hit is not None and not callable(on_hit):
        raise InvalidArgumentError(f"on_hit must be callable, got {type(on_hit).__name__}")
    plain = plain_generate(model, base := base_model(model))
    if isinstance(arguments.get(CACHE_ARGUMENT), PagedCache):
        # Our own call below has come back, through a `generate` that the user replaced.
        return plain(**arguments) if inputs is None else plain(inputs, **arguments)
    given_ids, prompt, chunk, options = read_call(base, inputs, arguments)
    require_inference(base, cache)
    input_ids, chunk = given_ids.to(cache.device), chunk or DEFAULT_CHUNK

    with ExitStack() as stack:
        witness = stack.enter_context(witnessed(base, cache))
        namespace = with_adapters(model, witness.narrow(namespace))
        cache.prefetch(prompt, namespace).wait()  # A store that hangs is given up at its timeout.
        stack.enter_context(callers_of(cache).call())
        request = Generation(model, cache, prompt.tolist(), namespace, chunk, witness)
        stack.callback(request.close)
        if on_hit is not None:
            on_hit(Match(request.lease.hit, request.lease.device_hit))
        request.prefill(input_ids, 0)
        options["logits_processor"] = LogitsProcessorList(
            [_Commit(request), *(options.get("logits_processor") or ())]
        )
        options["stopping_criteria"] = StoppingCriteriaList(
            [request.go_on, *(options.get("stopping_criteria") or ())]
        )
        output = plain(input_ids=input_ids, **request.inputs(input_ids), **options)
        request.require_sound()
    if isinstance(output, torch.Tensor):
        return output.to(given_ids.device)
    # The model's cache is left out, because it ends with the lease.
    fields = {name: value for name, value in output.items() if value is not request.kv}
    return type(output)(**fields | {"sequences": output.sequences.to(given_ids.device)})


class _Commit(LogitsProcessor):
    """Commits each forward pass, before a token is chosen from it or streamed."""

    def __init__(self, request: Generation) -> None:
        self._request = request

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._request.commit()
        self._request.require_sound()
        return scores
