"""One replica's model and device, from the flags and from a recorded trace."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.layout import Layout
from hiradix._base.options import Eviction
from hiradix.replay import _layouts as layouts
from hiradix.replay._recorded_setting import RecordedSetting
from hiradix.replay._setting import CHUNK, Setting, VllmSetting, can_pack


@dataclass(kw_only=True)
class CacheFlags:
    """The flags that describe one replica. A flag that was not given is None."""

    model: str | None
    kv_dtype: str | None
    layers: str | None
    window: int | None
    layer_bytes: int | None
    page_size: int | None
    chunk: int | None
    device_memory: str | None
    device_full: int | None
    device_swa: int | None
    device_states: int | None
    pack: bool | None
    eviction: Eviction | None
    _config: Any = field(init=False)

    def __post_init__(self) -> None:
        self._exclusive("model", "layers", "window", "layer_bytes")
        self._exclusive("device_memory", "device_full", "device_swa")
        if self.model is None and self.kv_dtype is not None:
            raise InvalidArgumentError("--kv-dtype needs --model; without one, use --layer-bytes")
        self._config = None if self.model is None else _read_config(self.model)

    @property
    def names_a_model(self) -> bool:
        return self.model is not None or self.layers is not None

    def setting(self, recorded: RecordedSetting | None) -> Setting:
        """Returns a setting without a host. What no flag gives is as recorded, or the default."""
        theirs = recorded.setting if recorded else None
        layout = self._layout(theirs)
        packs = bool(recorded and recorded.pack and can_pack(layout))
        make: Callable[..., Setting] = Setting
        if isinstance(theirs, VllmSetting):
            blocks = None if self.names_a_model else theirs.vllm.blocks
            make = partial(VllmSetting, vllm=theirs.vllm._replace(blocks=blocks))
        with as_flags(
            device_memory="--device-memory",
            device_tokens="--device-full or --device-swa",
            device_states="--device-states",
        ):
            return make(
                layout,
                **self._device(layout, theirs),
                chunk=self.chunk or (theirs.chunk if theirs else CHUNK),
                pack=packs if self.pack is None else self.pack,
                eviction=self.eviction or (theirs.eviction if theirs else "learned"),
            )

    def _exclusive(self, flag: str, *others: str) -> None:
        for other in others:
            if getattr(self, flag) is not None and getattr(self, other) is not None:
                raise InvalidArgumentError(
                    f"give --{flag} or --{other}, not both".replace("_", "-")
                )

    def _layout(self, recorded: Setting | None) -> Layout:
        if recorded and not self.names_a_model:
            if self.window or self.layer_bytes:
                raise InvalidArgumentError(
                    "--window and --layer-bytes need --layers, to replace the recorded model"
                )
            return recorded.layout
        size = self.page_size or (recorded.layout.page_size if recorded else layouts.PAGE_SIZE)
        if self.model is not None:
            return self._model_layout(size)
        return layouts.uniform_layout(
            *_layer_counts("1:5" if self.layers is None else self.layers),
            window=self.window or layouts.WINDOW,
            page_size=size,
            layer_bytes=self.layer_bytes or layouts.LAYER_BYTES,
        )

    def _model_layout(self, page_size: int) -> Layout:
        from hiradix.integrations.transformers import layout_from_config

        if self._config.model_type != "deepseek_v4":
            return layout_from_config(self._config, page_size=page_size, dtype=self.kv_dtype)
        if self.kv_dtype is not None or self.page_size not in (None, layouts.V4_PAGE_SIZE):
            raise InvalidArgumentError(
                f"DeepSeek-V4 has pages of {layouts.V4_PAGE_SIZE} tokens in a format of its own: "
                "drop --page-size and --kv-dtype"
            )
        return layouts.deepseek_v4_layout(self._config)

    def _device(self, layout: Layout, recorded: Setting | None) -> dict[str, Any]:
        memory: int | str | None = self.device_memory
        states, tokens = self.device_states, {}
        if recorded and layout is recorded.layout:
            assert isinstance(recorded.device_tokens, dict)
            tokens = dict(recorded.device_tokens)
            states = states or (recorded.device_states if memory is None else None)
        elif recorded and memory is None and not (self.device_full or self.device_swa):
            memory = recorded.device_bytes  # Another model gets the same GPUs.
        if memory is not None:
            return {"device_memory": memory, "device_states": states}
        full = self.device_full or layouts.FULL_TOKENS
        for c in layout.components:
            if c.buffers and not c.state:
                given = self.device_full if c.window is None else self.device_swa
                default = full if c.window is None else max(1, full // 4)
                tokens[c.name] = given or tokens.get(c.name, default)
        return {"device_tokens": tokens, "device_states": states}


@contextmanager
def as_flags(**flags: str) -> Iterator[None]:
    """Rewords an error that starts with an argument's name, so that it names the flag."""
    try:
        yield
    except InvalidArgumentError as error:
        name, _, rest = str(error).partition(" ")
        if name not in flags:
            raise
        raise InvalidArgumentError(f"{flags[name]} {rest}") from None


def _layer_counts(layers: str) -> tuple[int, int]:
    counts = re.fullmatch(r"\s*(\d{1,3})\s*:\s*(\d{1,3})\s*", layers, re.ASCII)
    if counts is None or not any(map(int, counts.groups())):
        raise InvalidArgumentError(
            f"--layers must be FULL:SWA such as 1:5, with 1 to 999 of either, got {layers!r}"
        )
    return int(counts[1]), int(counts[2])


def _read_config(model: str) -> Any:
    # transformers takes a path that is not there for a name on the hub, and finds fault with that.
    is_path = model.startswith(("/", ".", "~")) or model.endswith(("/", ".json"))
    if (is_path or model.count("/") > 1 or os.path.exists(model)) and not (
        os.path.isfile(model) or os.path.isfile(os.path.join(model, "config.json"))
    ):
        raise InvalidArgumentError(
            f"--model {model!r} is neither a folder with a config.json nor such a file"
        )

    import hiradix.integrations.transformers  # noqa: F401

    # isort: split
    from transformers import AutoConfig  # It comes second, as the first names a missing extra.

    try:
        return AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # A bad config raises whatever the code that reads it meets.
        cause = " ".join(str(error).split())
        raise InvalidArgumentError(f"--model {model!r} has no usable config: {cause}") from None
