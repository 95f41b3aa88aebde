"""Requests that hit on the device and on the host, compared with their recomputation."""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Callable

from hiradix._base.plans.copies import round_up
from hiradix._cli.doctor.served import Reply, Served, TrialError
from hiradix.integrations._releases import trial

_TOKENS = range(110, 500)  # Every vocabulary has these, and they stand for no image or sound.
_COMPARED, _TAIL = 4, 5
_PAST_THE_WINDOW = 192  # SGLang frees an answer's pages once 128 tokens have left its window.
# Rounding differs between a hit and its recomputation, by an amount that depends on the model. So a
# hit may move an answer by this share of what another prefix moves it.
_TOLERANCE = 0.15
_LEAST_EFFECT = 0.01


def compare_with_recomputation(served: Served, progress: Callable[[str], None]) -> str:
    """Return what was measured, or raise `TrialError`."""
    if not (reports := trial.reports(served.folder, "lengths")):
        raise TrialError("the server runs without hiradix")
    step, window, context = trial.Lengths(*reports[0])
    answered = min(max(window, step) + _PAST_THE_WINDOW, context // 4)
    room = (context - answered - 8 * _TAIL) // step * step
    length = min(round_up(max(3 * window, 384, 3 * step), step), room)
    if length < window + 2 * step:
        raise TrialError(f"a context of {context} tokens is too short to pass a window and branch")

    progress(f"prefilling {length} tokens, generating {answered}, and branching")
    draw, fork = random.Random(0), (length - max(step, window // 2)) // step * step
    first = _prompt(draw, [], length)
    generated = served.ask(first, answered, "shared")
    answer = generated.tokens
    prompts = {
        "a repeated prompt": first,
        "a next turn": _prompt(draw, first + answer, len(first) + answered),
        "a branch in the answer": _prompt(draw, first + answer[: answered // 3], length + answered),
        "a first branch": _prompt(draw, first[:fork], length),
        "a second branch": _prompt(draw, first[:fork], length),
    }
    hits = {}
    for name, prompt in prompts.items():
        hits[f"{name}, when it was new"] = name, served.ask(prompt, _COMPARED, "shared")
        hits[f"{name}, from the device"] = name, served.ask(prompt, _COMPARED, "shared")

    progress("evicting, overwriting the device's pages, and restoring")
    for name, prompt in prompts.items():
        served.overwrite_device()
        hits[f"{name}, from the host"] = name, (reply := served.ask(prompt, _COMPARED, "shared"))
        if reply.cached < fork:
            raise TrialError(f"the host had only {reply.cached} of the {length} tokens of {name}")

    progress("recomputing")
    cold, effects = {}, []
    for name, prompt in prompts.items():
        cold[name] = served.ask(prompt, _COMPARED, name)
        if cold[name].cached:
            raise TrialError(f"{name} got {cold[name].cached} tokens from under another salt")
        other = draw.choices(_TOKENS, k=len(prompt) - _TAIL) + prompt[-_TAIL:]
        effects.append(_distance(served.ask(other, 1, name), cold[name]))
    if not (effect := statistics.fmean(effects)) > _LEAST_EFFECT:
        raise TrialError("the answers do not depend on the prefix, as with dummy weights")
    errors = {case: _distance(reply, cold[name]) for case, (name, reply) in hits.items()}
    scale = f"where another prefix moves them by {effect:.2g}"
    worst = max(errors.values())
    if off := [case for case, error in errors.items() if not error < _TOLERANCE * effect]:
        if worst < 2 * (drift := _drift(served, first, generated)) < math.inf:
            raise TrialError(
                f"wrong KV cannot be told from rounding: the log-probabilities are {worst:.2g} off "
                f"with a hit and {drift:.2g} without one, {scale}. Try a more precise --dtype"
            )
        raise TrialError(
            f"wrong KV for {off[0]}: the log-probabilities are {errors[off[0]]:.2g} off, {scale}"
        )
    return (
        f"{len(hits)} answers are within {worst:.2g} of their recomputed log-probabilities, {scale}"
    )


def _drift(served: Served, prompt: list[int], reply: Reply) -> float:
    """How far generating an answer and prefilling it move apart, which involves no hit."""
    return max(
        _distance(
            served.ask(prompt + reply.tokens[:at], 1, f"drift {at}"),
            Reply(0, reply.tokens[at:], reply.likely[at:]),
        )
        for at in range(1, len(reply.tokens), len(reply.tokens) // 8)
    )


def _prompt(draw: random.Random, start: list[int], length: int) -> list[int]:
    """Fill `start` up to `length`, and then begin to repeat its end. A trained model goes on with
    the repetition, so its answer rests on the cached tokens."""
    tokens = start + draw.choices(_TOKENS, k=length - len(start))
    return tokens + tokens[-4 * _TAIL :][:_TAIL]


def _distance(a: Reply, b: Reply) -> float:
    """The mean distance of the likeliest tokens' log-probabilities, at the worst position up to
    where the answers part. A token that one side does not list is at most as likely as its last."""
    means = []
    for position, (ours, theirs) in enumerate(zip(a.likely, b.likely, strict=False)):
        if a.tokens[:position] == b.tokens[:position]:
            floors = min(ours.values()), min(theirs.values())
            gaps = (abs(ours.get(t, floors[0]) - theirs.get(t, floors[1])) for t in ours | theirs)
            means.append(statistics.fmean(gaps))
    return math.inf if any(map(math.isnan, means)) else max(means)
