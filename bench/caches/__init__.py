"""hiradix's and its peers' real cache classes behind one interface, with no model and no GPU."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.metadata import version
from types import ModuleType
from typing import Protocol

from hiradix._base.keys import Tokens
from hiradix._base.layout import Layout
from hiradix.replay import _layouts as layouts
from hiradix.replay._setting import CHUNK

# Before torch and the peers load: one thread, and no usage reports.
os.environ.update(OMP_NUM_THREADS="1", DO_NOT_TRACK="1", VLLM_LOGGING_LEVEL="ERROR")
# The peers import torchvision, whose operators fail to register beside a CPU build of torch.
sys.modules.setdefault("torchvision._meta_registrations", ModuleType("unused"))

Prompt = list[int] | Tokens

NAMES = ("hiradix", "sglang", "vllm")
NEXT_TOKEN = 11
"""The token that stands in for a model's output."""


@dataclass(frozen=True)
class Case:
    """A cache with one FULL layer. The defaults are the reference setting without its host."""

    swa_layers: int = 5
    window: int = layouts.WINDOW
    page_size: int = layouts.PAGE_SIZE
    full_tokens: int = layouts.FULL_TOKENS
    swa_tokens: int = layouts.FULL_TOKENS // 4
    chunk: int = CHUNK
    host_ratio: float = 0
    write_policy: str | None = None
    """The write policy of SGLang's host tier."""
    running: int = 4
    longest: int = 1 << 18
    """SGLang's request table has `running` rows of `longest` tokens."""

    def layout(self, layer_bytes: int = layouts.LAYER_BYTES) -> Layout:
        return layouts.uniform_layout(
            1,
            self.swa_layers,
            window=self.window,
            page_size=self.page_size,
            layer_bytes=layer_bytes,
        )

    @property
    def device_tokens(self) -> dict[str, int]:
        return {"full": self.full_tokens, "swa": self.swa_tokens}


class Cache(Protocol):
    untimed_ns: int
    """The CPU time so far in code that only stands in for a GPU kernel."""
    copied: dict[str, int]
    """The bytes "to_host" and "to_device", at `layouts.LAYER_BYTES` for a token in a layer."""

    def serve(self, prompt: Prompt) -> int:
        """Matches a prompt, prefills it in chunks, releases it, and returns its hit."""

    def matcher(self, prompt: list[int]) -> Callable[[], int]:
        """Puts the prompt in the cache's own form, and returns a call that only matches it."""

    def decoder(self, prompts: Sequence[list[int]]) -> Callable[[], None]:
        """Prefills the prompts, and returns a call that adds one token to each."""


def open_cache(name: str, case: Case) -> AbstractContextManager[Cache]:
    """Opens a cache by its name. Only that cache needs to be installed."""
    opened: AbstractContextManager[Cache]
    opened = importlib.import_module(f"{__name__}.on_{name}").opened(case)
    return opened


def version_of(name: str) -> str | None:
    """Returns a peer's version, or None for hiradix, whose version is that of the checkout."""
    return None if name == "hiradix" else version(name)
