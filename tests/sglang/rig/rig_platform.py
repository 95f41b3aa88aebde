"""A device for SGLang on which every operator is plain torch."""

from sglang.srt.platforms import cpu, device_mixin, interface


class TorchOnly(cpu.CpuDeviceMixin, interface.SRTPlatform):
    # SGLang's own CPU platform expects its compiled AMX kernels.
    _enum = device_mixin.PlatformEnum.OOT
    capabilities = interface.PlatformCapabilities()

    def is_pin_memory_available(self, device=None):
        return False

    def get_default_attention_backend(self):
        return "torch_native"

    def get_default_speculative_draft_attention_backend(self, algorithm):
        return "triton"

    def supports_speculative_algorithm(self, algorithm):
        return True

    def supports_speculative_draft_attention_backend(self, algorithm, backend):
        return True

    def support_mamba_cache_extra_buffer(self):
        return True
