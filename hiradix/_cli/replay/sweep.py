"""The replays that one command asks for: each host size, with each router and each storage."""

from contextlib import suppress
from dataclasses import replace

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.plans.host_pages import require_host_page
from hiradix._base.units import format_size
from hiradix._cli.replay.flags import HOST_RATIO, Flags
from hiradix._cli.replay.setting import as_flags
from hiradix.replay._fleet import Fleet
from hiradix.replay._recorded_setting import RecordedSetting
from hiradix.replay._routing import ROUTES
from hiradix.replay._setting import MAX_HOST_BYTES, Setting

_SWEEP_RATIOS = (0, 0.5, 1, 2, 4, 8, 16)


def fleets_for(flags: Flags, base: Setting, recorded: RecordedSetting | None) -> list[Fleet]:
    """Returns an empty fleet for each replay, ordered by storage, router and host size."""
    settings = _with_each_host(flags, base, recorded)
    storages = set(flags.storage_bytes)
    if flags.sweep or not storages:
        storages.add(0)
    routes = flags.route or (ROUTES if flags.sweep and flags.replicas > 1 else ROUTES[:1])
    # Storage needs a host. A host of nothing is an error only if there is no other.
    with_host = [setting for setting in settings if setting.host_memory] or settings
    with as_flags(replicas="--replicas", route="--route", storage="--storage"):
        return [
            Fleet(setting, replicas=flags.replicas, route=route, storage=storage)
            for storage in sorted(storages)
            for route in dict.fromkeys(routes)
            for setting in (with_host if storage else settings)
        ]


def _with_each_host(flags: Flags, base: Setting, recorded: RecordedSetting | None) -> list[Setting]:
    """Returns a setting for each distinct host size, smallest first."""
    sources = dict.fromkeys(flags.host_bytes, "--host")
    ratios, named = flags.host_ratio or [], flags.host or flags.host_ratio
    if recorded and (flags.sweep or not named):
        sources.setdefault(recorded.host_bytes, "the recorded host")
    built_in = _SWEEP_RATIOS if flags.sweep else () if named or recorded else (HOST_RATIO,)
    for ratio in (*ratios, *built_in):
        sources.setdefault(_host_for(base, ratio, ratio in ratios), f"--host-ratio {ratio:g}")
    settings = []
    for size, source in sorted(sources.items()):
        with as_flags(host_memory=source):
            settings.append(replace(base, host_memory=size))
    return settings


def _host_for(base: Setting, ratio: float, named: bool) -> int:
    """Returns the host's bytes. A ratio that holds no page is 0, unless the user `named` it."""
    if not 0 <= ratio <= MAX_HOST_BYTES:
        raise InvalidArgumentError(f"--host-ratio must be finite and not negative, got {ratio}")
    with suppress(InvalidArgumentError):
        require_host_page(base.layout, host := int(ratio * base.device_bytes))
        return host
    if ratio and named:
        raise InvalidArgumentError(
            f"--host-ratio {ratio:g} gives a host of {format_size(host)}, which holds no "
            "page. Give more, or 0 for no host."
        )
    return 0
