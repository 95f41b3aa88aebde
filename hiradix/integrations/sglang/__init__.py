"""hiradix as SGLang's prefix cache: `--radix-cache-backend hiradix`.

SGLang imports this module in every process of every server, so it imports nothing itself.
"""

from typing import Any

__all__ = ["register"]

_SGLANG_VERSION = "1.0.1"


def register() -> None:
    """The entry point in the group `sglang.srt.plugins`."""
    from sglang.srt.mem_cache.registry import register_radix_cache_backend

    register_radix_cache_backend("hiradix", _create)


def _create(context: Any) -> Any:
    # SGLang only logs what a plug-in raises, so refusals belong here and not in `register`.
    import sglang

    from hiradix._errors import UnsupportedError

    if sglang.__version__.partition("+")[0] != _SGLANG_VERSION:
        raise UnsupportedError(
            f"hiradix supports SGLang {_SGLANG_VERSION}, but this is SGLang {sglang.__version__}: "
            "its cache interface changes with every release"
        )
    from hiradix.integrations.sglang._startup import create

    return create(context)
