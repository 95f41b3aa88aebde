"""The stress machine, and a copy engine that tests control."""

from hiradix.testing.engine import ManualCopies
from hiradix.testing.loop import Failure, Report, stress
from hiradix.testing.machine import Machine
from hiradix.testing.oracle import BrokenPromise
from hiradix.testing.setups import LAYOUTS, Setup
from hiradix.testing.stateful import state_machine
from hiradix.transfer.cuda_engine import Tuning

__all__ = [
    "LAYOUTS",
    "BrokenPromise",
    "Failure",
    "Machine",
    "ManualCopies",
    "Report",
    "Setup",
    "Tuning",
    "state_machine",
    "stress",
]
