"""hiradix as vLLM's host tier: the KV connector `HiradixConnector`.

The connector is imported on first use, so the modules that need no vLLM load without it.
"""

from typing import TYPE_CHECKING, Any

from hiradix._errors import UnsupportedError

if TYPE_CHECKING:
    from hiradix.integrations.vllm._connector import HiradixConnector

__all__ = ["HiradixConnector"]

_VLLM_VERSION = "0.35.0"


def __getattr__(name: str) -> Any:
    if name != "HiradixConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import vllm

    if vllm.__version__.partition("+")[0] != _VLLM_VERSION:
        raise UnsupportedError(
            f"hiradix supports vLLM {_VLLM_VERSION}, but this is vLLM {vllm.__version__}: its "
            "connector interface changes with every release"
        )
    from hiradix.integrations.vllm._connector import HiradixConnector

    return HiradixConnector
