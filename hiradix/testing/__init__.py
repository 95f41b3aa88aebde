"""The stress machine, a copy engine that tests control, and a check for stores."""

from hiradix._transfer.cuda_copy_engine import Tuning
from hiradix.testing._layouts import LAYOUTS
from hiradix.testing._loop import Failure, Report, stress
from hiradix.testing._machine import Machine
from hiradix.testing._manual_copies import ManualCopies
from hiradix.testing._oracle import BrokenPromise
from hiradix.testing._setups import Setup
from hiradix.testing._stateful import state_machine
from hiradix.testing._store_kit import check_store

__all__ = [
    "LAYOUTS",
    "BrokenPromise",
    "Failure",
    "Machine",
    "ManualCopies",
    "Report",
    "Setup",
    "Tuning",
    "check_store",
    "state_machine",
    "stress",
]
