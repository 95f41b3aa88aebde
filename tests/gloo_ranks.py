"""The life of one rank's process in a real gloo group."""

import gc
import os
import weakref
from datetime import timedelta

import torch.distributed as dist


def join_group(rank, ranks, folder, work, *arguments, seconds=120):
    """Call `work(rank, folder, *arguments)` in the group, and end the group's threads."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=seconds), ranks, rank)
    group = weakref.ref(dist.group.WORLD)
    work(rank, folder, *arguments)
    dist.destroy_process_group()
    # Caught exceptions keep the group in cycles. Its threads then outlive the interpreter, and
    # one that still frees a tensor aborts the process.
    gc.collect()
    assert group() is None
