"""Runs request traces through the real planner. It moves no bytes and needs no torch."""

from hiradix.replay.layouts import device_pages, uniform_layout
from hiradix.replay.lines import TraceError
from hiradix.replay.run import Replayer, Setting
from hiradix.replay.trace import Trace

__all__ = ["Replayer", "Setting", "Trace", "TraceError", "device_pages", "uniform_layout"]
