"""What transformers alone answers, and how far its own rounding moves that."""

from __future__ import annotations

from typing import Any

import torch
from transformers import Cache

from hiradix._cli.demo_models import Subject
from hiradix.integrations.transformers._generation import CACHE_ARGUMENT, DEFAULT_CHUNK

ROUNDING_MARGIN = 4
"""A run's rounding and the measured one are two draws of the same noise, so they differ."""


class Reference:
    """Plain `generate`, made to give a run's answer so that the two compare."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._known: dict[tuple[tuple[int, ...], int], torch.Tensor] = {}

    def error(self, logits: torch.Tensor, answer: tuple[int, ...], split: int) -> float:
        """The largest difference in log-probability from a prefill that is split at `split`."""
        return _distance(logits.double().log_softmax(-1), self._logprobs(answer, split))

    def rounding(self, answer: tuple[int, ...], split: int) -> float:
        """How far transformers differs from itself when its prefill is split."""
        return _distance(self._logprobs(answer, 0), self._logprobs(answer, split))

    def allowed(self, answer: tuple[int, ...], split: int) -> float:
        # The two prefills can agree by luck, so the dtype's resolution is the least rounding.
        typical = self._logprobs(answer, 0).abs().median().item()
        resolution = typical * torch.finfo(self._subject.model.dtype).eps
        return ROUNDING_MARGIN * max(self.rounding(answer, split), resolution)

    def _logprobs(self, answer: tuple[int, ...], split: int) -> torch.Tensor:
        if (answer, split) not in self._known:
            logits = torch.cat(self._generate(answer, split).logits).cpu()
            self._known[answer, split] = logits.double().log_softmax(-1)
        return self._known[answer, split]

    def _generate(self, answer: tuple[int, ...], split: int) -> Any:
        model, prompt = self._subject.model, self._subject.prompt
        head = prompt[:split] or prompt
        # In one piece, a long prompt's mask alone would take gigabytes.
        start: dict[str, Any] = {
            "prefill_chunk_size": DEFAULT_CHUNK if len(head) > DEFAULT_CHUNK else None
        }
        if split:
            output = model.generate(
                **self._subject.inputs(head),
                **start,
                max_new_tokens=1,
                return_dict_in_generate=True,
            )
            (kv,) = (value for value in output.values() if isinstance(value, Cache))
            start = {CACHE_ARGUMENT: kv}
        return model.generate(
            **self._subject.inputs(prompt),
            **start,
            max_new_tokens=len(answer),
            prefix_allowed_tokens_fn=lambda _, tokens: [answer[len(tokens) - len(prompt)]],
            return_dict_in_generate=True,
            output_logits=True,
        )


def _distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return (ours - theirs).abs().max().item()
