"""The `hiradix` command."""

from hiradix.cli.app import main

__all__ = ["main"]
