"""Everything that hiradix raises on purpose."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


class HiradixError(Exception):
    """The base of all hiradix errors."""


class InvalidArgumentError(HiradixError, ValueError):
    """An argument is wrong. Nothing was changed."""


class LayoutError(InvalidArgumentError):
    """A layout is inconsistent, or a tensor does not fit it."""


class UnsupportedError(HiradixError):
    """A model or an option that hiradix cannot serve correctly."""


class MissingExtraError(UnsupportedError, ImportError):
    """An optional package is not there."""


def missing_extra(cause: ImportError, extra: str) -> MissingExtraError:
    return MissingExtraError(f"{cause}: pip install 'hiradix[{extra}]'")


class HostMemoryError(HiradixError):
    """The host tier cannot be allocated or pinned."""


class StorageError(HiradixError):
    """A store cannot be opened or cleared. While a cache runs, its faults are only misses."""


class CacheFullError(HiradixError):
    """Not now: other requests hold the pages. Retry after one of them ends."""


class NeverFitsError(HiradixError):
    """The request needs more pages than the device pools have. Retrying cannot help."""


class ClosedError(HiradixError):
    """A lease was used after its release, or a cache or a trace after `close`."""


class StaleStepError(HiradixError):
    """A step was used after something that it depends on had changed."""


class CopyError(HiradixError):
    """A copy that the request depends on failed. Release it and acquire again."""


class RestartError(HiradixError):
    """A call was cut short, so the cache has started empty. Release the lease and acquire again."""


class RankError(HiradixError, RuntimeError):
    """Another rank of the group has ended, or does not answer."""


class ReentryError(HiradixError):
    """A finalizer or a signal handler called the cache in the middle of another call."""


class InvariantError(HiradixError):
    """The cache's own records contradict each other. This is a bug in hiradix."""


@dataclass(frozen=True)
class Violation:
    """A page that failed the canary's check.

    `kind` is "tag" if the slot holds another page than the expected one, which concerns all
    layers, and "bytes" if `buffer` of `layer` has changed. Slots and positions are those of the
    page's first token. `found_position` is None for a page that never entered the cache.
    """

    kind: Literal["tag", "bytes"]
    component: str
    layer: int
    buffer: str
    slot: int
    found_position: int | None
    expected_position: int
    rank: int = 0

    def __str__(self) -> str:
        if self.kind == "bytes":
            what = f"buffer {self.buffer!r} is damaged"
        elif self.found_position == self.expected_position:
            what = "the page belongs to other tokens"
        else:
            what = "the wrong page is mapped"
        return (
            f"{what}: component {self.component!r}, layer {self.layer}, slot {self.slot}, found "
            f"position {self.found_position}, expected {self.expected_position} (rank {self.rank})"
        )


class CorruptionError(HiradixError):
    """The canary found pages that are not what was committed."""

    def __init__(self, violations: Sequence[Violation]) -> None:
        super().__init__(tuple(violations))
        self.violations = tuple(violations)

    def __str__(self) -> str:
        more = len(self.violations) - 1
        return f"{self.violations[0]}" + (f", and {more} more" if more else "")
