"""The replays that one command asks for: each host size, with each router and each storage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.layout import Layout
from hiradix._base.plans.host_pages import require_host_page
from hiradix._base.units import format_size
from hiradix._cli.replay.setting import as_flags
from hiradix.replay._fleet import Fleet
from hiradix.replay._recorded_setting import RecordedSetting
from hiradix.replay._routing import ROUTES
from hiradix.replay._setting import MAX_HOST_BYTES, Setting

HOST_RATIO = 4
_SWEEP_RATIOS = (0, 0.5, 1, 2, 4, 8, 16)


@dataclass(frozen=True, kw_only=True)
class SweepFlags:
    """The flags that may vary between replays. Sizes are in bytes."""

    hosts: Sequence[int]
    ratios: Sequence[float]
    replicas: int
    routes: Sequence[str]
    storages: Sequence[int]
    sweep: bool

    def __post_init__(self) -> None:
        if self.replicas == 1 and len(set(self.routes)) > 1:
            raise InvalidArgumentError("several --route need --replicas, as one leaves no choice")

    @property
    def several(self) -> bool:
        """Whether the JSON is a list. The flags alone decide, even if they name one size twice."""
        counts = len(self.hosts) + len(self.ratios), len(self.routes), len(self.storages)
        return self.sweep or max(counts) > 1

    def fleets(self, base: Setting, recorded: RecordedSetting | None) -> list[Fleet]:
        """Returns an empty fleet for each replay, ordered by storage, router and host size."""
        settings = self._settings(base, recorded)
        storages = set(self.storages)
        if self.sweep or not storages:
            storages.add(0)
        routes = self.routes or (ROUTES if self.sweep and self.replicas > 1 else ROUTES[:1])
        # Storage needs a host. A host of nothing is an error only if there is no other.
        with_host = [setting for setting in settings if setting.host_memory] or settings
        with as_flags(replicas="--replicas", route="--route", storage="--storage"):
            return [
                Fleet(setting, replicas=self.replicas, route=route, storage=storage)
                for storage in sorted(storages)
                for route in dict.fromkeys(routes)
                for setting in (with_host if storage else settings)
            ]

    def _settings(self, base: Setting, recorded: RecordedSetting | None) -> list[Setting]:
        """Returns a setting for each distinct host size, smallest first."""
        sources, named = dict.fromkeys(self.hosts, "--host"), bool(self.hosts or self.ratios)
        if recorded and (self.sweep or not named):
            sources.setdefault(recorded.host_bytes, "the recorded host")
        built_in = _SWEEP_RATIOS if self.sweep else () if named or recorded else (HOST_RATIO,)
        for ratio in (*self.ratios, *built_in):
            sources.setdefault(self._host_for(base, ratio), f"--host-ratio {ratio:g}")
        settings = []
        for size, source in sorted(sources.items()):
            with as_flags(host_memory=source):
                settings.append(replace(base, host_memory=size))
        return settings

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
