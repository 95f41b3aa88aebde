"""hiradix as SGLang's prefix cache: `--radix-cache-backend hiradix`.

SGLang imports this module in every process of every server, so it imports nothing itself.
"""

__all__ = ["register"]


def register() -> None:
    """The entry point in the group `sglang.srt.plugins`."""
    from hiradix.integrations.sglang._hooks import install

    install()
