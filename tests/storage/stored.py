"""Caches with storage, and ways to get at their objects. A span has 256 tokens here."""

import contextlib
import time
from pathlib import Path

from support import assert_idle, prompt, serve, small_cache

from hiradix import Storage
from hiradix._base.geometry import Geometry
from hiradix._base.keys import Key, as_tokens
from hiradix._base.plans.objects import Chain, span_pages
from hiradix._storage.backend import StorageBackend
from hiradix._storage.encoding import name_of

A, B = prompt(1, 601), prompt(2, 601)


def stored_cache(url, layout=None, *, storage=None, full=2048, swa=2048, host="4MiB", **options):
    storage = Storage(url, **{"model": "m", **(storage or {})})
    return small_cache(layout, full=full, swa=swa, host=host, storage=storage, **options)


def write(url, *prompts, **options):
    """Serve them in a cache that then closes."""
    with stored_cache(url, **options) as cache:
        for tokens in prompts:
            serve(cache, tokens)
    return cache.stats()


def fetch_and_serve(cache, tokens, namespace=None):
    """The hit. Every byte that the request reads is compared."""
    assert cache.prefetch(tokens, namespace).wait(60)
    return serve(cache, tokens, namespace).hit


def hit_after_restart(url, tokens, namespace=None, **options):
    with stored_cache(url, **options) as cache:
        hit = fetch_and_serve(cache, tokens, namespace)
        assert_idle(cache)
    return hit


@contextlib.contextmanager
def opened(url):
    with contextlib.closing(StorageBackend(url, model="m").make_store()) as store:
        yield store


def names(cache, tokens, component, end=None):
    """Of the component's objects that resuming at the token `end` needs."""
    runtime = cache._context.runtime
    layout = runtime.pools.layout
    pages = (end or len(tokens) - 1) // layout.page_size
    geometry = Geometry(layout)
    objects = Chain(Key(as_tokens(tokens)), geometry, span_pages(geometry), pages).objects(pages)
    return [name_of(runtime.storage._fingerprint, o) for o in objects if o.component == component]


def read_object(store, name):
    (buffer,) = store.buffers([8 << 20])
    (size,) = store.get([name], [buffer])
    return None if size is None else buffer[:size].tobytes()


def replace_object(store, name, data):
    store.delete([name])
    (buffer,) = store.buffers([len(data)])
    buffer.data[: len(data)] = data
    assert store.put([(name, buffer, len(data))], ())


def files(folder):
    return list(Path(folder, "hiradix", "objects").iterdir())


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
