"""hiradix as SGLang's prefix cache: `--radix-cache-backend hiradix`."""

from hiradix.integrations.sglang._hooks import register

__all__ = ["register"]
