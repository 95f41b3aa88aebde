"""The replays that one command asks for: each host size, with each router and each storage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.layout import Layout
from hiradix._base.plans.host_pages import require_host_page
from hiradix._base.units import format_size, parse_size
from hiradix._cli.replay.setting import as_flags
from hiradix.replay._fleet import check_fleet
from hiradix.replay._recorded_setting import RecordedSetting
from hiradix.replay._routing import ROUTES, require_route
from hiradix.replay._run import MAX_HOST_BYTES, Setting

HOST_RATIO = 4
_SWEEP_RATIOS = (0, 0.5, 1, 2, 4, 8, 16)


class Point(NamedTuple):
    setting: Setting
    route: str
    storage: int


@dataclass(frozen=True, kw_only=True)
class SweepFlags:
    hosts: Sequence[str]
    ratios: Sequence[float]
    replicas: int
    routes: Sequence[str]
    storages: Sequence[str]
    sweep: bool

    def __post_init__(self) -> None:
        for flag, sizes in (("--host", self.hosts), ("--storage", self.storages)):
            for size in sizes:
                parse_size(size, flag)
        with as_flags(route="--route"):
            for route in self.routes:
                require_route(route)
        if self.replicas == 1 and len(set(self.routes)) > 1:
            raise InvalidArgumentError("several --route need --replicas, as one leaves no choice")

    @property
    def several(self) -> bool:
        """The flags alone decide the JSON's shape, even if they name one size twice."""
        counts = len(self.hosts) + len(self.ratios), len(self.routes), len(self.storages)
        return self.sweep or max(counts) > 1

    def points(self, base: Setting, recorded: RecordedSetting | None) -> list[Point]:
        """By storage, then by router, and then by host size."""
        settings = self._settings(base, recorded)
        storages = {parse_size(size, "--storage") for size in self.storages}
        if self.sweep or not storages:
            storages.add(0)
        routes = self.routes or (ROUTES if self.sweep and self.replicas > 1 else ROUTES[:1])
        # Storage needs a host. A host of nothing is an error only if there is no other.
        with_host = [setting for setting in settings if setting._host_bytes] or settings
        points = [
            Point(setting, route, storage)
            for storage in sorted(storages)
            for route in dict.fromkeys(routes)
            for setting in (with_host if storage else settings)
        ]
        with as_flags(replicas="--replicas", storage="--storage"):
            for setting, _, storage in points:
                check_fleet(setting, self.replicas, storage)
        return points

    def _settings(self, base: Setting, recorded: RecordedSetting | None) -> list[Setting]:
        """One for each distinct host size, smallest first."""
        by_size, named = {}, bool(self.hosts or self.ratios)
        for size in self.hosts:
            with as_flags(host_memory="--host"):
                by_size[parse_size(size, "--host")] = replace(base, host_memory=size)
        if recorded and (self.sweep or not named):
            with as_flags(host_memory="the recorded host"):
                by_size[recorded.host_bytes] = replace(base, host_memory=recorded.host_bytes)
        built_in = _SWEEP_RATIOS if self.sweep else () if named or recorded else (HOST_RATIO,)
        for ratio in (*self.ratios, *built_in):
            host = self._host_for(base, ratio)
            with as_flags(host_memory=f"--host-ratio {ratio:g}"):
                by_size[host] = replace(base, host_memory=host)
        return [by_size[size] for size in sorted(by_size)]

    def _host_for(self, base: Setting, ratio: float) -> int:
        if not 0 <= ratio <= MAX_HOST_BYTES:
            raise InvalidArgumentError(f"--host-ratio must be finite and not negative, got {ratio}")
        if _holds_a_page(base.layout, host := int(ratio * base.device_bytes)):
            return host
        if ratio and ratio in self.ratios:
            raise InvalidArgumentError(
                f"--host-ratio {ratio:g} gives a host of {format_size(host)}, which holds no "
                "page. Give more, or 0 for no host."
            )
        return 0  # The user did not name this size, so it is no mistake of theirs.


def _holds_a_page(layout: Layout, host: int) -> bool:
    try:
        require_host_page(layout, host)
    except InvalidArgumentError:
        return False
    return True
