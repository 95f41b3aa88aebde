"""Tools that test a cache, for hiradix's users too."""

from hiradix.testing.engine import ManualCopies, ManualEngine

__all__ = ["ManualCopies", "ManualEngine"]
