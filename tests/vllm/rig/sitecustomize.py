"""Prepares the processes that vLLM starts."""

import cpu_torchvision  # noqa: F401
