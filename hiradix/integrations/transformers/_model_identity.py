"""The identity of a model's KV, and a glance by which each call of `generate` notices a change.

A tensor's address and version show most changes. A write through `.data` moves neither, so a few
values of each tensor are compared too. They are gathered on the device, with one wait for it.
"""

from __future__ import annotations

import functools
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, count, islice
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import PreTrainedConfig

from hiradix.integrations._identity import Identity, identify
from hiradix.integrations._weights import digest, unwrapped, weights_of
from hiradix.integrations.transformers._adapters import adapted_layers, switches, without_adapters

_SAMPLES = 31  # This is a prime, so that a matrix's samples fall in columns all over it.
_SHORT_VECTOR = 1024
_NUMBERS = frozenset({bool, int, float})
_ATOMS = _NUMBERS | {str, type(None), torch.dtype}
_WEIGHTS, _CHILDREN = ("_parameters", "_buffers"), ("_modules",)
_HOOKS = itemgetter("_forward_pre_hooks", "_forward_hooks")
_COMMON_ATTRIBUTES = len(vars(torch.nn.Module()))
_MOST_VALUES = 2**30  # With larger offsets, `torch.cat` would launch a kernel for each tensor.
# transformers switches this setting while it decodes, and it changes only the rounding.
_SWITCHED = "_experts_implementation_internal"

_last_steps: dict[int, int] = {}
"""By a parameter's id, the number of the last step of an optimizer that had a gradient for it."""
_step_numbers = count()


class Glance(NamedTuple):
    """A cheap summary that changes when the model does. It keeps no tensor or module alive."""

    kinds: list[type]
    code: list[object]
    settings: list[object]
    stamps: list[object]
    samples: list[bytes]


class Scan:
    """A glance at these modules, and a quicker way to tell whether it still holds.

    It keeps the modules and tensors alive, so it must not outlive a call. Gradients must be off.
    """

    def __init__(self, config: Any, modules: list[Any]) -> None:
        _count_optimizer_steps()
        self._layers, self._numbers = adapted_layers(modules), _numbers_of(modules)
        self._configs = [each.__dict__ for each in _configs_in(config)]
        self._slots = _filled(modules, _WEIGHTS)
        self._tensors = unwrapped(_values_of(self._slots))
        self._slots += _filled(modules, _CHILDREN)
        self._hooks = list(chain.from_iterable(map(_HOOKS, map(vars, modules))))
        self._members = self._present()
        stamps = self._stamps()  # Taken first, so that the views are of no older tensors.
        self._views = _sample_views(self._tensors)
        kinds = list(map(type, modules))
        self.glance = Glance(kinds, _code_ids(modules), self._settings(), stamps, self._samples())

    def holds(self) -> bool:
        members = self._present()
        return (
            len(members) == len(self._members)
            and all(map(is_, members, self._members))
            and self._settings() == self.glance.settings
            and self._stamps() == self.glance.stamps
            and self._samples() == self.glance.samples
        )

    def _present(self) -> list[object]:
        return _values_of([*self._slots, *filter(None, self._hooks)])

    def _settings(self) -> list[object]:
        return [
            list(map(dict.get, *self._numbers)),
            list(map(_frozen, self._configs)),
            list(switches(self._layers)),
        ]

    def _stamps(self) -> list[object]:
        tensors = self._tensors
        return [
            list(map(torch.Tensor.data_ptr, tensors)),
            _versions(tensors),
            list(map(_last_steps.get, map(id, tensors))),
        ]

    def _samples(self) -> list[bytes]:
        samples = []
        for on_device in self._views:
            parts = [torch.cat(views).view(torch.uint8) for views in on_device]
            parts = parts if parts[0].is_cpu else [torch.cat(parts).cpu()]
            samples += [part.numpy().tobytes() for part in parts]
        return samples


@torch.no_grad()
def identity_of(base: Any, tag: str) -> Identity:
    """Hash every weight, which is slow. PEFT's adapters are left to the namespace."""
    everything, own = modules_in(base), modules_in(base, without_adapters)
    # Some quantised models have their scales only in a checkpoint's view of them.
    found = _tensors_of(everything)
    known = set(map(id, found))
    others = [tensor for tensor in unwrapped(weights_of(base)) if id(tensor) not in known]
    tensors = {id(t): t for t in (*_tensors_of(own), *others) if not t.is_meta}
    owners, names = _numbers_of(own)
    options = {
        "modules": [list(map(type, own)), names, list(map(dict.get, owners, names))],
        "attention": [config._attn_implementation for config in _configs_in(base.config)],  # noqa: SLF001
        # Nothing tells what a hook computes, so its KV is shared with no other cache.
        "code": secrets.token_hex() if _added_code(everything) else None,
    }
    return identify(
        "transformers",
        transformers.__version__,
        weights=[digest(tensors.values()).hex()],
        configs=[base.config],
        options=options,
        tag=tag,
    )


@torch.no_grad()
def glance_at_identity(base: Any) -> Glance:
    """A quick look that shows when `identity_of` must run again. Adding, removing or training a
    PEFT adapter does not change the result."""
    glance = Scan(base.config, modules_in(base, without_adapters)).glance
    return glance._replace(code=_code_ids(modules_in(base)))


def modules_in(base: Any, unwrap: Callable[[Any], Any] | None = None) -> list[Any]:
    """All modules, several times faster than `base.modules()`. `unwrap` may replace each one."""
    modules = [base]
    for module in modules:
        for child in module.__dict__["_modules"].values():
            if child is not None:
                modules.append(child if unwrap is None else unwrap(child))
    return modules


def _tensors_of(modules: list[Any]) -> list[torch.Tensor]:
    """The modules' parameters and all their buffers, such as RoPE's frequencies."""
    return unwrapped(_values_of(_filled(modules, _WEIGHTS)))


def _configs_in(config: Any) -> Iterator[Any]:
    yield config
    for inner in vars(config).values():
        if type(inner) not in _ATOMS and isinstance(inner, PreTrainedConfig):
            yield from _configs_in(inner)


def _added_code(modules: list[Any]) -> list[Any]:
    """The hooks around the modules' forwards, and the functions that replace a forward."""
    found = []
    for module in modules:
        own = module.__dict__
        if own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own:
            found += own["_forward_pre_hooks"].values()
            if module is not modules[0]:  # After the whole model's forward, its KV is written.
                found += own["_forward_hooks"].values()
            found += [own["forward"]] if "forward" in own else []
    # The hooks of transformers and accelerate change no KV: they record outputs or move tensors.
    harmless = "transformers.", "accelerate."
    return [f for f in found if not str(getattr(f, "__module__", "")).startswith(harmless)]


def _code_ids(modules: list[Any]) -> list[object]:
    """The addresses of the `_added_code`, and the hooks' keys, which are never reused."""
    if not (code := _added_code(modules)):
        return []
    keys = [key for m in modules for key in chain(*_HOOKS(vars(m)))]
    return [*map(id, code), *keys]


def _filled(modules: list[Any], names: tuple[str, ...]) -> list[dict[Any, object]]:
    """The dicts in which torch keeps these members of the modules, unless they are empty."""
    return [slot for own in map(vars, modules) for name in names if (slot := own[name])]


def _values_of(slots: list[dict[Any, object]]) -> list[object]:
    return list(chain.from_iterable(map(dict.values, slots)))


def _numbers_of(modules: list[Any]) -> tuple[list[dict[str, Any]], list[str]]:
    """For each public number of the modules, the dict of attributes that has it, and its name."""
    # Half of all modules are plain linear ones, whose forward reads no such number.
    owners = [vars(module) for module in modules if type(module) is not torch.nn.Linear]
    names = ["training"] * len(owners)
    for own in owners.copy():
        # The attributes that all modules have come first, and reading backwards skips them.
        for name in islice(reversed(own), max(0, len(own) - _COMMON_ATTRIBUTES)):
            if name[0] != "_" and type(own[name]) in _NUMBERS:
                owners.append(own)
                names.append(name)
    return owners, names


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]  # noqa: SLF001
    except RuntimeError:  # Those that were made in inference mode have none.
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]  # noqa: SLF001


def _frozen(settings: dict[str, object]) -> dict[str, object]:
    """A copy that later edits of its lists and dicts leave alone. A config inside is left out."""
    copy = settings | {_SWITCHED: None}
    for name, value in copy.items():
        if type(value) not in _ATOMS:
            copy[name] = None if isinstance(value, PreTrainedConfig) else repr(value)
    return copy


def _sample_views(tensors: list[torch.Tensor]) -> list[list[list[torch.Tensor]]]:
    """Samples of the tensors by device and by kind, as `torch.cat` joins a kind in one launch."""
    alike: dict[tuple[torch.device, torch.dtype, bool], list[torch.Tensor]] = defaultdict(list)
    for tensor in tensors:
        size = tensor.numel()
        whole = size <= _SHORT_VECTOR and tensor.ndim == 1  # That is quicker than making a view.
        views = alike[tensor.device, tensor.dtype, whole]
        if whole:
            views.append(tensor)
        elif size <= _MOST_VALUES and tensor.is_contiguous():
            views.append(tensor.as_strided(*_spread(size)))
        else:
            last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
            parts = tensor.as_strided((last + 1,), (1,)).split(_MOST_VALUES)
            views += [part.as_strided(*_spread(len(part))) for part in parts]
    devices = defaultdict(list)
    for (device, *_), views in alike.items():
        if device.type != "meta":
            devices[device].append(views)
    return list(devices.values())


@functools.cache
def _spread(values: int) -> tuple[tuple[int], tuple[int]]:
    """The size and the stride of a sample. An odd stride does not keep to one column."""
    stride = values // _SAMPLES | 1
    return (-(-values // stride),), (stride,)


@functools.cache
def _count_optimizer_steps() -> None:
    """Note every optimizer step. A fused one moves no version, and may not show in a sample."""

    def note(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            groups = (group["params"] for group in optimizer.param_groups)
            stepped = (id(p) for p in chain(*groups) if p.grad is not None)
            _last_steps.update(dict.fromkeys(stepped, next(_step_numbers)))

    register_optimizer_step_post_hook(note)
