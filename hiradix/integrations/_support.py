"""How hiradix refuses a server: for its release, or for its options."""

from collections.abc import Mapping

from packaging.version import Version

from hiradix._base.errors import UnsupportedError

SUPPORTED = {"SGLang": "1.0.1", "vLLM": "0.35.0"}


def is_supported(server: str, installed: str) -> bool:
    """A post-release or a local build has its release's interface. A pre-release may not."""
    version = Version(installed)
    return not version.is_prerelease and Version(version.base_version) == Version(SUPPORTED[server])


def require_version(server: str, installed: str) -> None:
    if not is_supported(server, installed):
        raise UnsupportedError(
            f"hiradix supports {server} {SUPPORTED[server]}, but this is {server} {installed}: its "
            "cache interface changes with every release"
        )


def refuse(who: str, causes: Mapping[str, object]) -> None:
    """Raise one error that names every cause whose value is true, so that one restart is enough."""
    if lines := "".join(f"\n- {cause}" for cause, holds in causes.items() if holds):
        raise UnsupportedError(f"{who} does not support{lines}")
