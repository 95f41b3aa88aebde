"""One replica's model and device, from the flags and from a recorded trace."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.layout import Layout
from hiradix._cli.replay.flags import Flags
from hiradix.replay import _layouts as layouts
from hiradix.replay._recorded_setting import RecordedSetting
from hiradix.replay._setting import CHUNK, Setting, VllmSetting, can_pack


def setting_for(flags: Flags, config: Any, recorded: RecordedSetting | None) -> Setting:
    """Returns a setting without a host. What no flag gives is as recorded, or else the default.

    `config` is transformers' configuration of `--model`, if that was given.
    """
    theirs = recorded.setting if recorded else None
    layout = _layout(flags, config, theirs)
    packs = bool(recorded and recorded.pack and can_pack(layout))
    options: dict[str, Any] = _device(flags, layout, theirs) | {
        "chunk": flags.chunk or (theirs.chunk if theirs else CHUNK),
        "pack": packs if flags.pack is None else flags.pack,
        "eviction": flags.eviction or (theirs.eviction if theirs else "learned"),
    }
    with as_flags(
        device_memory="--device-memory",
        device_tokens="--device-full or --device-swa",
        device_states="--device-states",
    ):
        if not isinstance(theirs, VllmSetting):
            return Setting(layout, **options)
        blocks, interval = None if flags.names_a_model else theirs.blocks, theirs.retention_interval
        return VllmSetting(layout, **options, blocks=blocks, retention_interval=interval)


def _layout(flags: Flags, config: Any, recorded: Setting | None) -> Layout:
    if recorded and not flags.names_a_model:
        if flags.window or flags.layer_bytes:
            raise InvalidArgumentError(
                "--window and --layer-bytes need --layers, to replace the recorded model"
            )
        return recorded.layout
    size = flags.page_size or (recorded.layout.page_size if recorded else layouts.PAGE_SIZE)
    if flags.model is not None:
        return _model_layout(flags, config, size)
    return layouts.uniform_layout(
        *_layer_counts("1:5" if flags.layers is None else flags.layers),
        window=flags.window or layouts.WINDOW,
        page_size=size,
        layer_bytes=flags.layer_bytes or layouts.LAYER_BYTES,
    )


def _model_layout(flags: Flags, config: Any, page_size: int) -> Layout:
    from hiradix.integrations.transformers import layout_from_config

    if config.model_type != "deepseek_v4":
        return layout_from_config(config, page_size=page_size, dtype=flags.kv_dtype)
    if flags.kv_dtype is not None or flags.page_size not in (None, layouts.V4_PAGE_SIZE):
        raise InvalidArgumentError(
            f"DeepSeek-V4 has pages of {layouts.V4_PAGE_SIZE} tokens in a format of its own: "
            "drop --page-size and --kv-dtype"
        )
    return layouts.deepseek_v4_layout(config)


def _device(flags: Flags, layout: Layout, recorded: Setting | None) -> dict[str, Any]:
    memory: int | str | None = flags.device_memory
    states, tokens = flags.device_states, {}
    if recorded and layout is recorded.layout:
        assert isinstance(recorded.device_tokens, dict)
        tokens = dict(recorded.device_tokens)
        states = states or (recorded.device_states if memory is None else None)
    elif recorded and memory is None and not (flags.device_full or flags.device_swa):
        memory = recorded.device_bytes  # Another model gets the same GPUs.
    if memory is not None:
        return {"device_memory": memory, "device_states": states}
    full = flags.device_full or layouts.FULL_TOKENS
    for c in layout.components:
        if c.buffers and not c.state:
            given = flags.device_full if c.window is None else flags.device_swa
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


def read_config(model: str) -> Any:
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
