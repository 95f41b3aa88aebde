"""Reads the identity of a server's KV from SGLang's options and its model runners."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any

import sglang
import torch.distributed as dist
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.environ import exportable_env_vars

from hiradix.integrations._board import Board
from hiradix.integrations._identity import Identity, identify, plain, variables_that_matter
from hiradix.integrations._weights import require_visible_weights, weights_digest
from hiradix.integrations.sglang import _harmless

logger = logging.getLogger("hiradix")

_WEIGHTS_ELSEWHERE = (
    "offload_group_size",
    "kt_weight_path",
    "enable_paged_experts",
    "enable_hi_engram",
)


def options_that_matter(arguments: Any) -> dict[str, object]:
    view, harmless = resolving_view(arguments), set(_harmless.OPTIONS.split())
    names = (name for name in arguments.__struct_fields__ if name not in harmless)
    variables = variables_that_matter(exportable_env_vars(), _harmless.VARIABLES)
    return {**{name: plain(getattr(view, name)) for name in names}, **variables}


class Weights:
    """A rank's weights, through the server's updates. `runners` gives its present model runners."""

    def __init__(self, arguments: Any, runners: Callable[[], Sequence[Any]]) -> None:
        self._arguments, self._runners = arguments, runners
        self._options = options_that_matter(arguments)
        assert dist.group.WORLD is not None
        self._board = Board(dist.group.WORLD)
        self._updates, self._posted = 0, -1
        """Every rank gets the same calls, so equal counts of updates mean the same weights."""
        logger.debug("hiradix: the options in the identity of KV are %s", self._options)

    def require_visible(self) -> None:
        view = resolving_view(self._arguments)
        elsewhere = [
            name for name in _WEIGHTS_ELSEWHERE if getattr(view, name) not in (None, 0, -1)
        ]
        flags = [f"--{name.replace('_', '-')}" for name in elsewhere]
        require_visible_weights("SGLang", [runner.model for runner in self._runners()], flags)

    def begin_update(self) -> None:
        self._updates += 1

    def post(self) -> None:
        """Tell the other ranks this one's digest, once for each update."""
        if self._posted != self._updates:
            self._board.post(self._updates, weights_digest(r.model for r in self._runners()))
            self._posted = self._updates

    def identity(self, tag: str) -> Identity | None:
        """The identity is None until every rank has posted its digest since the last update."""
        posted = self._board.read() if self._posted == self._updates else []
        if {one.number for one in posted} != {self._updates}:
            return None
        models = [runner.model_config for runner in self._runners()]
        return identify(
            "SGLang",
            sglang.__version__,
            weights=[one.digest for one in posted],
            configs=[_as_loaded(model.hf_config) for model in models],
            context_length=models[0].context_len,
            options=self._options,
            tag=tag,
        )


def _as_loaded(config: Any) -> Any:
    """Drop the context length that SGLang adds, which counts only where RoPE depends on it."""
    config = copy.copy(config)
    vars(config).pop("context_len", None)
    return config
