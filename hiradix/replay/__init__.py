"""Runs request traces through the real planner. It moves no bytes and needs no torch."""

from hiradix.replay._fleet import Fleet, Replayer
from hiradix.replay._layouts import uniform_layout
from hiradix.replay._setting import Setting
from hiradix.replay._traces.formats import FORMATS
from hiradix.replay._traces.places import TraceError
from hiradix.replay._traces.spool import Entry
from hiradix.replay._traces.trace import Trace

__all__ = [
    "FORMATS",
    "Entry",
    "Fleet",
    "Replayer",
    "Setting",
    "Trace",
    "TraceError",
    "uniform_layout",
]
