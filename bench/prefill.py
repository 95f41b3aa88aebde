"""Caches a prompt without a model."""

from hiradix import PrefixCache
from hiradix._base.keys import TokensLike


def prefill(cache: PrefixCache, prompt: TokensLike) -> None:
    with cache.acquire(prompt) as lease:
        step = cache.prepare([(lease, prompt[lease.hit :])])
        step.wait()  # The pools' bytes stand in for the KV.
        step.commit()
