"""What a test turns on in a running server, each by making a file in the folder `RIG_SWITCHES`.

record      gets what the draft computes, as wrong draft KV leaves the answer right
leave_out   restores do not write the buffers whose names have its text
race        restores start late, and the canary, which would wait for them whole, checks nothing.
            On a CPU they start only when something waits for them.
"""

import json
import os
from collections import deque
from functools import partial
from pathlib import Path

import torch

_INTEGRATION = "hiradix.integrations.sglang"
_DELAY_CYCLES = 400_000_000


def install(hook):
    hook("sglang.srt.model_executor.model_runner.ModelRunner.forward", _record)
    hook(f"{_INTEGRATION}._cache.HiradixCache.init_load_back", _restore)
    hook("hiradix._runtime.engine_device.EngineDevice.check", _check)
    hook("hiradix._transfer.torch_copy_engine.CpuCopyEngine.submit", _submit)


def is_on(name):
    return _switch(name).exists()


def _switch(name):
    return Path(os.environ["RIG_SWITCHES"], name)


def _record(forward, runner, batch, *arguments, **options):
    """DSPARK has no prefill, and no logits before its own head."""
    result, mode = forward(runner, batch, *arguments, **options), batch.forward_mode
    wanted = mode.is_extend_without_speculative() or mode.is_target_verify()
    if wanted and runner.is_draft_worker and is_on("record"):
        output = result.logits_output
        values = output.hidden_states if mode.is_target_verify() else output.next_token_logits
        if values is not None:
            line = [int(batch.seq_lens[0]), values[-1].flatten()[:32].tolist()]
            with _switch("record").open("a") as file:
                print(json.dumps(line), file=file)
    return result


def _restore(restore, cache, params):
    runtime, skipped = cache.runtime, []
    if is_on("race") and runtime.pools.device.type == "cuda":
        for stream in runtime.executor.copy_engine.streams["restore"]:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(_DELAY_CYCLES)
    if is_on("leave_out"):
        text = _switch("leave_out").read_text()
        skipped = [tensor for (_, name), tensor in runtime.pools.tensors.items() if text in name]
    before = [tensor.clone() for tensor in skipped]
    result = restore(cache, params)
    for tensor, old in zip(skipped, before, strict=True):
        runtime.executor.synchronize()
        tensor.copy_(old)
    return result


def _check(check, *arguments):
    if not is_on("race"):
        check(*arguments)


def _submit(submit, engine, plan, *arguments):
    start = partial(submit, engine, plan, *arguments)
    return _Postponed(start) if plan.direction == "restore" and is_on("race") else start()


class _Postponed:
    """Restores run in order, so one that is waited for first runs those before it."""

    waiting = deque()  # noqa: RUF012

    def __init__(self, start):
        self._start, self._job = start, None
        self.waiting.append(self)

    def wait(self, plane=None):
        while self._job is None:
            first = self.waiting.popleft()
            first._job = first._start()

    synchronize = wait

    def done(self):
        return self._job is not None

    def __getattr__(self, name):
        return getattr(self._job, name)
