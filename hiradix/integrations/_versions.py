"""The releases of the servers whose cache interfaces hiradix follows."""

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
