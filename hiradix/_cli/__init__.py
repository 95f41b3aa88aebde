"""The `hiradix` command."""

from hiradix._cli.app import main

__all__ = ["main"]
