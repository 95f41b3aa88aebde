"""KV caches as vLLM lays them out, without vLLM. tests/vllm checks that they equal the wheel's."""

import torch

LAYOUTS = ["LBNHC", "LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
BY_HEAD = ["LHBNC", "BHLNC"]


def allocate(layout, groups, *, blocks, heads, tokens, width, dtype, device="cpu"):
    """The allocation, and a view (block, head, token, K+V) of it for each of the groups' layers.

    The layout's letters name its axes from the outermost. All groups lie over the same memory.
    """
    sizes = {"L": len(groups[0]), "B": blocks, "H": heads, "N": tokens, "C": width}
    memory = torch.zeros([sizes[axis] for axis in layout], dtype=dtype, device=device)
    views = memory.permute([layout.index(axis) for axis in "LBHNC"])
    return memory, {name: views[i] for names in groups for i, name in enumerate(names)}
