"""A platform plug-in with which vLLM's official wheel runs on an x86 CPU without Triton."""

import gc
import os
from unittest import mock


def platform():
    return "vllm_rig.Platform"


def __getattr__(name):
    # vLLM calls `platform` while it is still importing the base class's package.
    if name != "Platform":
        raise AttributeError(name)
    import torch
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    class Platform(CpuPlatform):
        @classmethod
        def check_and_update_config(cls, vllm_config):
            with mock.patch.object(cls, "get_cpu_architecture", lambda: CpuArchEnum.OTHER):
                super().check_and_update_config(vllm_config)

        @classmethod
        def update_block_size_for_backend(cls, vllm_config):
            from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

            # vLLM's scan for the CPU cannot leave a state in the middle of a prefill.
            MambaMixer2.get_cache_checkpoint_alignment = lambda _: None
            super().update_block_size_for_backend(vllm_config)

        @classmethod
        def uses_standalone_cpu_model_runner(cls):
            return True

        @classmethod
        def import_kernels(cls):
            if path := os.environ.get("HIRADIX_VLLM_KERNELS"):
                torch.ops.load_library(path)

    globals()[name] = Platform
    return Platform


class Tools:
    """Methods that vLLM adds to its workers."""

    def init_worker_extension(self):
        """A GPU's worker hides its objects from the garbage collector as its warm-up ends."""
        warm_up = self.compile_or_warm_up_model
        self.compile_or_warm_up_model = lambda: (warm_up(), gc.freeze())[0]

    def add_to_weight(self, suffix, amount):
        """As a trainer's extension writes weights, with no call that vLLM knows."""
        for name, weight in self.get_model().named_parameters():
            if name.endswith(suffix):
                weight.data += amount

    def damage_host_tier(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        get_kv_transfer_group().worker.executor.memory.host.bytes[: 64 << 10] = 0

    def host_tier_bytes(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        return len(get_kv_transfer_group().worker.executor.memory.host.bytes)
