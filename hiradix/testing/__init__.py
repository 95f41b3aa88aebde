"""The stress machine, and a copy engine that tests control."""

from hiradix.testing.engine import ManualCopies, ManualEngine
from hiradix.testing.loop import Failure, Report, stress
from hiradix.testing.machine import Machine
from hiradix.testing.oracle import BrokenPromise
from hiradix.testing.setups import LAYOUTS, Setup
from hiradix.testing.stateful import state_machine

__all__ = [
    "LAYOUTS",
    "BrokenPromise",
    "Failure",
    "Machine",
    "ManualCopies",
    "ManualEngine",
    "Report",
    "Setup",
    "state_machine",
    "stress",
]
