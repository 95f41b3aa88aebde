"""hiradix as vLLM's host tier: the KV connector `HiradixConnector`.

The connector is imported on first use, so the modules that need no vLLM load without it.
"""

from typing import TYPE_CHECKING, Any

from hiradix.integrations._releases.release import Release
from hiradix.integrations.vllm._releases import SERVER

if TYPE_CHECKING:
    from hiradix.integrations.vllm._connector import HiradixConnector

__all__ = ["HiradixConnector"]


def __getattr__(name: str) -> Any:
    if name != "HiradixConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    Release.running(SERVER).require_usable()
    from hiradix.integrations.vllm._connector import HiradixConnector

    return HiradixConnector
