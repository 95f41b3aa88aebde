"""Turns a trace's prompts, whose tokens are block ids, into tokens of a model's vocabulary."""

import numpy as np


def as_ids(tokens: np.ndarray, vocabulary: int) -> np.ndarray:
    """Each id is a hash of the token and its position, so equal prefixes stay equal."""
    mixed = (tokens.astype(np.uint64) << np.uint64(24)) + np.arange(len(tokens), dtype=np.uint64)
    for _ in range(2):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    return (mixed % np.uint64(vocabulary)).astype(np.int32)
