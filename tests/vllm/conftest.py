"""Tests against the real vLLM: `make test-vllm`. Without it, none of them is collected."""

import importlib
import os
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

RIG = str(Path(__file__).with_name("rig"))
KERNELS = Path(__file__).parents[2] / "build" / "vllm-cpu" / "kernels.so"

# Asking for the module would find this folder.
if next(iter(distributions(name="vllm")), None) is None:
    collect_ignore_glob = ["*"]
else:
    pytest.register_assert_rewrite("fake_model", "fake_state", "scheduled")
    sys.path.append(RIG)
    importlib.import_module("cpu_torchvision")
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [RIG, os.environ.get("PYTHONPATH")])),
        DO_NOT_TRACK="1",
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
        HIRADIX_VLLM_KERNELS=str(KERNELS) if KERNELS.exists() else "",
        VLLM_CACHE_ROOT=str(Path(sys.prefix, "vllm-cache")),
        VLLM_HOST_IP="127.0.0.1",
        VLLM_LOOPBACK_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
    )
