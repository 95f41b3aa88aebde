"""Lets multimodal models import a torchvision that was built for CUDA, beside a CPU torch."""

import sys
import types

sys.modules["torchvision._meta_registrations"] = types.ModuleType("no operators")
