"""What transformers alone answers, and how far its own rounding moves that."""

from __future__ import annotations

import copy
from typing import Any

import torch
from transformers import Cache

from hiradix._cli.demo.models import Subject
from hiradix.integrations.transformers._generation import DEFAULT_CHUNK
from hiradix.integrations.transformers._request import CACHE_ARGUMENT

ROUNDING_MARGIN = 4
"""A run's rounding and the measured one are two draws of the same noise, so they differ."""


class Reference:
    """Runs plain `generate`, and forces it to give a run's answer, so that the logits compare."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._known: dict[tuple[tuple[int, ...], int, bool], torch.Tensor] = {}
        self._prefixes: dict[int, Cache] = {}

    def error(self, logits: torch.Tensor, answer: tuple[int, ...], split: int) -> float:
        """Returns the largest difference in log-probability from a prefill split at `split`."""
        return _distance(logits.double().log_softmax(-1), self._logprobs(answer, split))

    def rounding(self, answer: tuple[int, ...], split: int) -> float:
        """Returns how far transformers differs from itself when its prefill is split.

        Some kernels round a short pass exactly as a long one, so single tokens are tried too.
        """
        others = [self._logprobs(answer, split, singly) for singly in (False, True)]
        return _distance(self._logprobs(answer, 0), torch.stack(others))

    def allowed(self, answer: tuple[int, ...], split: int) -> float:
        # The prefills can agree by luck, so the dtype's resolution is the least rounding.
        typical = self._logprobs(answer, 0).abs().median().item()
        resolution = typical * torch.finfo(self._subject.model.dtype).eps
        return ROUNDING_MARGIN * max(self.rounding(answer, split), resolution)

    def _logprobs(self, answer: tuple[int, ...], split: int, singly: bool = False) -> torch.Tensor:
        if (key := (answer, split, singly)) not in self._known:
            prompt = self._subject.prompt
            kv = copy.deepcopy(self._prefix(split)) if split else None
            for end in range(split + 1, len(prompt)) if singly else ():
                self._generate(prompt[:end], kv, max_new_tokens=1)
            output = self._generate(
                prompt,
                kv,
                max_new_tokens=len(answer),
                prefix_allowed_tokens_fn=lambda _, tokens: [answer[len(tokens) - len(prompt)]],
                output_logits=True,
            )
            self._known[key] = torch.cat(output.logits).cpu().double().log_softmax(-1)
        return self._known[key]

    def _prefix(self, length: int) -> Cache:
        if length not in self._prefixes:
            output = self._generate(self._subject.prompt[:length], None, max_new_tokens=1)
            (self._prefixes[length],) = (v for v in output.values() if isinstance(v, Cache))
        return self._prefixes[length]

    def _generate(self, tokens: list[int], kv: Cache | None, **options: Any) -> Any:
        if kv is not None:
            options[CACHE_ARGUMENT] = kv
        elif len(tokens) > DEFAULT_CHUNK:
            # In one piece, a long prompt's mask alone would take gigabytes.
            options["prefill_chunk_size"] = DEFAULT_CHUNK
        inputs = self._subject.inputs(tokens)
        return self._subject.model.generate(**inputs, **options, return_dict_in_generate=True)


def _distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return (ours - theirs).abs().max().item()
