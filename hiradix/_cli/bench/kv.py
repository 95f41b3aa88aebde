"""bf16 values for the packing benchmark. How well they pack depends on where they are from."""

from __future__ import annotations

import contextlib
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch

from hiradix._base.errors import InvalidArgumentError, missing_extra

_DEFAULT_MODEL = "EleutherAI/gpt-neo-125m"
_TOKENS = 1024
_KEPT_VALUES = 4 << 20
WHOLE_HEADS = 256
"""A sample is cut only at multiples of so many values, as a server's pages start with a head."""


class Sample(NamedTuple):
    """KV to pack. `values` has a row for each K and V buffer, token by token."""

    source: str
    values: torch.Tensor

    def as_fp8(self) -> torch.Tensor:
        """Returns the values as E4M3 without a scale, as the servers store FP8 by default."""
        largest = torch.finfo(torch.float8_e4m3fn).max
        return self.values.clamp(-largest, largest).to(torch.float8_e4m3fn)

    def save(self, path: Path) -> None:
        try:
            with path.open("xb") as file:
                torch.save(self._asdict(), file)
        except OSError as error:
            raise InvalidArgumentError(f"--save-kv cannot make its file: {error}") from None


def default_sample() -> Sample:
    """Takes the demo's model only if it is on disk, as a benchmark should not need the network."""
    try:
        return _from_model(_DEFAULT_MODEL, local_files_only=True)
    except (ImportError, OSError):
        return load_sample("normal")


def load_sample(name: str) -> Sample:
    if name == "normal":
        values = torch.randn((4, 1 << 18), generator=torch.Generator().manual_seed(0))
        return Sample("normally distributed values", values.bfloat16())
    if (path := Path(name)).is_file():
        return _from_file(path)
    if not path.exists() and (name.startswith(("/", ".")) or path.suffix == ".pt"):
        raise InvalidArgumentError(f"--kv {name!r} gave no KV: there is no such file or folder")
    try:
        return _from_model(name)
    except ImportError as error:
        raise missing_extra(error, "transformers") from None
    except Exception as error:  # The hub, the tokenizers and safetensors share no base class.
        cause = " ".join(str(error).split())
        raise InvalidArgumentError(f"--kv {name!r} gave no KV: {cause}") from None


def _from_file(path: Path) -> Sample:
    with contextlib.suppress(Exception):  # A bad file raises whatever unpickling meets.
        sample = Sample(**torch.load(path))
        rows, length = sample.values.shape
        if sample.values.dtype == torch.bfloat16 and rows and length >= WHOLE_HEADS:
            return sample
    raise InvalidArgumentError(f"--kv {str(path)!r} gave no KV: it is not a file from --save-kv")


@torch.inference_mode()
def _from_model(name: str, **options: Any) -> Sample:
    """Returns the model's KV for English text, which is a page of Python's own manual."""
    from transformers import AutoModel, AutoTokenizer, Cache

    ids = AutoTokenizer.from_pretrained(name, **options)(
        topics["execmodel"], truncation=True, max_length=_TOKENS, return_tensors="pt"
    ).input_ids
    output = AutoModel.from_pretrained(name, dtype=torch.float32, **options)(ids, use_cache=True)
    cache: Any = next(value for value in output.values() if isinstance(value, Cache))
    rows = [
        tensor[0].transpose(0, 1).flatten()
        for keys, values, *_ in cache
        for tensor in (keys, values)
    ]
    length = min(_KEPT_VALUES // len(rows), *map(len, rows))
    return Sample(f"KV of {name}", torch.stack([row[:length] for row in rows]).bfloat16())
