"""Tests against the real SGLang: `make test-sglang`. Without it, none of them is collected."""

import runpy
import sys
from importlib.metadata import distributions
from pathlib import Path

HERE = Path(__file__).parent

# Asking for the module would find this folder.
if next(iter(distributions(name="sglang")), None) is None:
    collect_ignore_glob = ["*"]
else:
    import torch

    sys.path.append(str(HERE.parents[1] / "bench"))
    if not torch.cuda.is_available():
        runpy.run_path(str(HERE / "rig" / "sitecustomize.py"))
