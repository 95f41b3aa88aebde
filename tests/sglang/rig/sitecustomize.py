"""Python runs this in every process that has the rig on its path."""

import sys
import types

# SGLang imports torchvision but uses none of its operators here. Registering them fails when
# torchvision was built for CUDA and torch was not.
_NAME = "torchvision._meta_registrations"
sys.modules.setdefault(_NAME, types.ModuleType(_NAME))
