"""Finds what is set in a release that hiradix has not seen: options, and a cache's parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from vllm import envs

from hiradix.integrations._identity import plain, variables_that_matter
from hiradix.integrations._releases.release import Release
from hiradix.integrations.vllm import _harmless


def unknown_settings(release: Release, config: Any, cache: Any) -> dict[str, object]:
    known, records = set(release.known.options), [config]
    for group in cache.kv_cache_groups:
        records += [group, group.manager_config.params, *group.kv_cache_specs.values()]
    settings = {name: value for record in records for name, value in _settings(record, known)}
    variables = variables_that_matter(envs.environment_variables, _harmless.VARIABLES)
    return settings | release.unknown_variables(variables)


def _settings(record: Any, known: Collection[str]) -> Iterator[tuple[str, object]]:
    classes = [kind.__qualname__ for kind in type(record).__mro__]
    for field in dataclasses.fields(record):
        value, default = getattr(record, field.name, None), _default(field)
        is_section = type(value).__module__.startswith("vllm.config") and dataclasses.is_dataclass(
            value
        )
        if is_section:
            yield from _settings(value, known)
        is_known = any(f"{kind}.{field.name}" in known for kind in classes)
        # A new section's fields count one by one, unless the section is off by default.
        counts = not (
            is_known or field.name.startswith("_") or (is_section and default is not None)
        )
        if counts and plain(value) != plain(default):
            yield f"{classes[0]}.{field.name}", is_section or plain(value)


def _default(field: Any) -> object:
    if hasattr(field.default, "get_default"):  # It is pydantic's `Field`.
        return field.default.get_default(call_default_factory=True)
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )
