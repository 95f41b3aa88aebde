"""Keeps the LoRA adapters that the scheduler asks for in a worker, and takes their digests.

A digest is of the tensors in vLLM's own cache of adapters, from which it fills the GPU's slots.
"""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import torch

from hiradix._base.plans.orders import AdapterOrder, AdapterReport
from hiradix.integrations._lora import adapter_text
from hiradix.integrations._patching import call_instead

logger = logging.getLogger("vllm.hiradix")


def stores_adapters(config: Any) -> bool:
    """Whether an adapter's KV depends only on what this engine's workers have loaded. It does not
    if other engines hold some of the experts, or if the encoder's cache has an adapter's output."""
    if (lora := config.lora_config) is None or lora.enable_tower_connector_lora:
        return False
    return not (config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe)


class LoadedAdapters:
    """`manager` is the worker's `WorkerLoRAManager`, and `options` are those that apply it."""

    def __init__(self, manager: Any, rank: int, options: object) -> None:
        self._manager, self._rank, self._options = manager, rank, options
        self._cache = manager._adapter_manager  # noqa: SLF001
        self._kept: dict[int, tuple[Any, Any]] = {}
        """For each question, the adapter's id and vLLM's `LoRAModel`."""
        self._unanswered: dict[int, Future[str]] = {}
        self._digests: WeakKeyDictionary[Any, Future[str]] = WeakKeyDictionary()
        self._thread = ThreadPoolExecutor(1, "hiradix-adapters")
        self._reports: list[AdapterReport] = []
        self._last_question = 0
        call_instead(manager, "_load_adapter", _load_a_copy)

    def doubt(self) -> None:
        """Give each loaded adapter a digest that no other has. Whoever may have changed the weights
        may have written to its slot on the GPU too, which its tensors here would not show."""
        self._report_replaced(everything=True)
        for model in self._cache.list_adapters().values():
            self._digests[model] = self._thread.submit(secrets.token_hex)

    def keep(self, orders: Sequence[AdapterOrder]) -> None:
        """Keep these adapters from now on. Those that vLLM lacks are loaded, as it soon would."""
        self._report_replaced()
        for question in self._kept.keys() - {order.question for order in orders}:
            self._drop(question)
        # A load evicts the least recently used adapter, so first mark the wanted ones as used.
        loaded = {order.id: self._cache.get_adapter(order.id) for order in orders}
        for order in [order for order in orders if order.question > self._last_question]:
            self._last_question = max(self._last_question, order.question)
            try:
                model = loaded[order.id] or self._load(order.source)
            except Exception as error:  # vLLM will meet the same error, and deal with it.
                logger.warning("hiradix: the adapter %d could not be loaded: %r", order.id, error)
                self._reports.append(AdapterReport(order.question, order.id, self._rank, None))
                continue
            if model not in self._digests:
                self._digests[model] = self._thread.submit(_digest_of, model, self._options)
            self._kept[order.question] = order.id, model
            self._unanswered[order.question] = self._digests[model]

    def take_reports(self) -> list[AdapterReport]:
        """Call this after each forward, so that a replacement is reported before any of its KV."""
        self._report_replaced()
        for question in [q for q, future in self._unanswered.items() if future.done()]:
            id_, ours = self._kept[question][0], self._unanswered.pop(question).result()
            self._reports.append(AdapterReport(question, id_, self._rank, ours))
        reports, self._reports = self._reports, []
        return reports

    def _report_replaced(self, *, everything: bool = False) -> None:
        """Looking an adapter up also makes it the last that vLLM would evict."""
        for question, (id_, model) in list(self._kept.items()):
            if self._cache.get_adapter(id_) is not model or everything:
                self._drop(question)
                self._reports.append(AdapterReport(question, id_, self._rank, None))

    def _drop(self, question: int) -> None:
        del self._kept[question]
        self._unanswered.pop(question, None)

    def _load(self, lora_request: Any) -> Any:
        """Unlike vLLM's `add_adapter`, this takes no GPU slot, which the step's batch may need."""
        model = self._manager._load_adapter(lora_request)  # noqa: SLF001
        if len(self._cache) >= self._cache.capacity:
            self._cache.remove_oldest_adapter()
        self._cache.add_adapter(model)
        return model


@torch.inference_mode()
def _load_a_copy(load: Callable[[Any], Any], lora_request: Any) -> Any:
    """A tensor that vLLM has not pinned may be a view of the file, and would change with it."""
    model = load(lora_request)
    for fact in _facts(model):
        if isinstance(fact, torch.Tensor) and not fact.is_pinned():
            fact.set_(fact.clone())  # type: ignore[call-overload]
    return model


def _digest_of(model: Any, options: object) -> str:
    return adapter_text(_facts([options, {k: v for k, v in vars(model).items() if k != "id"}]))


def _facts(value: object) -> Iterator[object]:
    """Yield all tensors and plain values in an object, with enough to tell where each one is."""
    if isinstance(value, Mapping):
        value = sorted(value.items())
    if isinstance(value, list | tuple):
        yield len(value)
        for item in value:
            yield from _facts(item)
    elif hasattr(value, "__dict__") and not isinstance(value, torch.Tensor):
        yield from _facts(vars(value))
    else:
        yield value
