"""Small settings and traffic, and a real cache that serves it as a replay does."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from hiradix import Buffer, CacheFullError, Component, Namespace, NeverFitsError, PrefixCache
from hiradix.replay import Setting, uniform_layout
from hiradix.replay._setting import VllmSetting


def pools(layout, full, swa):
    return {c.name: full if c.window is None else swa for c in layout.components if c.buffers}


def small(full=64, swa=32, *, layers=(1, 1), window=8, page=4, **more):
    layout = uniform_layout(*layers, window=window, page_size=page, layer_bytes=64)
    return Setting(layout, device_tokens=pools(layout, full, swa), **more)


def behind_vllm(setting, retention_interval=0):
    return VllmSetting(**vars(setting), retention_interval=retention_interval)


def replica_of(replayer):
    """Returns the only replica, which this makes if it has had no request yet."""
    return replayer._replicas[replayer._choose(None, None)]


def planner_of(replayer):
    return replica_of(replayer).planner


def tokens(start, length):
    return np.arange(start, start + length)


def with_state(layout, shape):
    state = Component("state", [Buffer(1, "state", shape, "uint8")], state=True)
    return replace(layout, components=[*layout.components, state])


def chats(count, seed=0):
    """Turns that go on from an answer, leave it out, or start anew from one system prompt."""
    random, histories = np.random.default_rng(seed), {}
    for _ in range(count):
        user = int(random.integers(12))
        history = histories.get(user, tokens(0, 20))
        if len(history) > 250:
            history = tokens(0, 20)
        question, answer = (random.integers(1000, size=random.integers(1, 50)) for _ in range(2))
        prompt = np.concatenate([history, question])
        histories[user] = np.concatenate([prompt, answer]) if user % 4 else prompt
        hints = {"priority": int(user == 1), "keep": user != 2}
        yield {"prompt": prompt, "namespace": Namespace(f"{user % 2}"), "answer": answer} | hints


def real_cache(setting, **more):
    sizes = ("device_memory", "device_tokens", "device_states", "host_memory")
    sizes = {name: getattr(setting, name) for name in sizes}
    return PrefixCache(setting.layout, device="cpu", **sizes, **more)


def run_for_real(
    cache, chunk, prompt, namespace=None, *, answer=(), every=1, prefilled=None, **hints
):
    """A step of the answer ends at `every` token."""

    def patiently(call, *arguments, **options):
        try:
            return call(*arguments, **options)
        except CacheFullError:
            cache.synchronize()
            return call(*arguments, **options)

    def compute(piece):
        step = patiently(cache.prepare, [(lease, piece)])
        step.wait()
        if cache.layout.components[-1].state:
            step.states(len(cache.layout.layers) - 1)
        step.commit()

    with patiently(cache.acquire, prompt, namespace, chunk=chunk, **hints) as lease:
        while (start := lease.length) < len(prompt):
            compute(prompt[start : min(start + chunk, lease.next_snapshot or len(prompt))])
        if prefilled:
            prefilled()
        with suppress(NeverFitsError):
            while (done := lease.length - len(prompt)) < len(answer):
                compute(answer[done : done + every - lease.length % every])
    return lease.hit


KINDS = {
    "full": small(1024, layers=(1, 0), page=16),
    "swa": small(1024, 768, window=96, page=16),
    "state": Setting(
        with_state(small(layers=(1, 0), page=16).layout, (512,)),
        device_tokens=1024,
        device_states=8,
    ),
}


def header(swa=(), **changes):
    """Returns the header of a recorded trace."""
    full = {"name": "full", "window": None, "chunked": False, "state": False, "dtype": "bfloat16"}
    full |= {"page_bytes": 16 << 10, "device_pages": 512, "blocks": 1}
    window = {"name": "swa", "window": 64, "page_bytes": 64 << 10, "device_pages": 128, "blocks": 4}
    setting = {"server": "sglang", "ranks": 1, "page_size": 16, "chunk": 512, "pack": True}
    setting |= {"host_bytes": 40 << 20, "components": [full, full | window | dict(swa)]}
    return {"hiradix_trace": 1, "block_size": 16, "setting": setting | changes}
