"""The identity of KV: what a cache's bytes depend on besides their tokens.

Whatever is not known to be harmless is part of it, so that something new costs hits and never
answers. Storage adds the layout and the shard, which it knows itself.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from packaging.version import Version

from hiradix._storage.executor import StorageExecutor

# Keys of a model's config that say how it was loaded, and so do not affect its KV.
_INCIDENTAL = ("_name_or_path", "_commit_hash", "transformers_version")
# The kinds of RoPE whose frequencies do not depend on a server's context length, as LongRoPE's do.
_ROPES_FOR_ANY_LENGTH = {
    *("default", "mrope", "linear", "proportional", "llama3"),
    *("yarn", "deepseek_yarn", "deepseek_llama_scaling"),
}
_SHOWN_DIGITS = 8


class Identity(NamedTuple):
    """Two caches share KV only if all parts are equal. All but `program` are digests."""

    program: str
    weights: str
    configuration: str
    options: str
    tag: str

    @property
    def name(self) -> str:
        """The identity as one text, which serves as `Storage.model`."""
        return " ".join(self)


def identify(
    program: str,
    version: str,
    *,
    weights: Iterable[str],
    configs: Iterable[Any],
    options: Mapping[str, object],
    tag: str,
    context_length: int | None = None,
) -> Identity:
    """Make an identity. `weights` has the digest of each rank, and `configs` transformers'
    configuration of each model. `options` are all that may change the KV, and `tag` is the user's
    own name for it."""
    parsed = Version(version)
    # A post-release and a local build compute what their release does. A pre-release may not.
    release = parsed.public if parsed.is_prerelease else parsed.base_version
    settings = [_without_incidentals(config.to_dict()) for config in configs]
    if not set(rope_types(settings)) <= _ROPES_FOR_ANY_LENGTH:
        options = {**options, "context length": context_length}
    return Identity(f"{program} {release}", *map(_hash, (list(weights), settings, options, tag)))


def announce(identity: Identity, storage: StorageExecutor, logger: logging.Logger) -> None:
    """Log the identity by its parts, which show an operator why two replicas do not share."""
    digests = {**identity._asdict(), "layout": storage.fingerprint_of("").hex()}
    del digests["program"]
    logger.info(
        "hiradix: storage is on, in %r, with the fingerprint %s (%s, %s)",
        storage.storage.address.place,
        storage.fingerprint_of(identity.name).hex()[:_SHOWN_DIGITS],
        identity.program,
        ", ".join(f"{part} {digest[:_SHOWN_DIGITS]}" for part, digest in digests.items()),
    )


def variables_that_matter(known: Iterable[str], harmless: str) -> dict[str, str]:
    """Those of a server's `known` environment variables that are set, unless they match one of the
    `harmless` patterns."""
    return {
        name: os.environ[name]
        for name in known
        if name in os.environ and not any(fnmatchcase(name, other) for other in harmless.split())
    }


def plain(value: object) -> object:
    """An option's value as JSON can hold it, and the same in every process."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)
    if name := getattr(value, "__qualname__", None):  # The value is a class or a function.
        return f"{value.__module__}.{name}"
    if members := getattr(value, "__dict__", None):
        return [plain(type(value)), plain(members)]
    return repr(value)


def rope_types(settings: object, in_rope: bool = False) -> Iterator[str]:
    """The kinds of RoPE in nested settings. With `in_rope`, all of them are RoPE's parameters."""
    if isinstance(settings, list):
        settings = dict(enumerate(settings))
    for name, value in settings.items() if isinstance(settings, dict) else ():
        if in_rope and name in ("rope_type", "type"):
            yield str(value)
        yield from rope_types(value, in_rope or "rope" in str(name))


def _without_incidentals(settings: object) -> object:
    if not isinstance(settings, dict):
        return settings
    return {k: _without_incidentals(v) for k, v in settings.items() if k not in _INCIDENTAL}


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()
