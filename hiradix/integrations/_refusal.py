"""How hiradix refuses a server."""

from collections.abc import Mapping

from hiradix._base.errors import UnsupportedError


def refuse(who: str, causes: Mapping[str, object]) -> None:
    """Raise one error that names every cause whose value is true, so that one restart is enough."""
    if lines := "".join(f"\n- {cause}" for cause, holds in causes.items() if holds):
        raise UnsupportedError(f"{who} does not support{lines}")
