"""Lets SGLang serve DeepSeek-V4 and Llama on a GPU without DeepGEMM, tilelang or CUTLASS."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec

_LAYERNORM = "sglang.kernels.ops.layernorm"


def install(hook):
    _provide(f"{_LAYERNORM}.mhc_mega", mhc_mega_boundary=None)  # Only V4.1 calls it.
    hook(f"{_LAYERNORM}.mhc.hc_split_sinkhorn", _sinkhorn_in_triton)
    hook("sglang.srt.layers.dual_gemm.DualGemm._select_mode", lambda *_, **__: None)
    if find_spec("flash_mla") is None:
        _take_flash_mla_from_sgl_kernel()


def _provide(name, **members):
    sys.modules[name] = module = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members)


def _sinkhorn_in_triton(_, *arguments):
    return sys.modules[f"{_LAYERNORM}.mhc"]._hc_split_sinkhorn_triton(*arguments)


def _take_flash_mla_from_sgl_kernel():
    """Its builds for older versions of torch have the same kernels."""
    from sgl_kernel import flash_mla

    def attend(*, use_legacy, kv_format, **arguments):
        assert use_legacy and kv_format is None
        return flash_mla.flash_mla_with_kvcache(**arguments)

    _provide(
        "flash_mla",
        flash_mla_with_kvcache=attend,
        get_mla_metadata=flash_mla.get_mla_metadata,
        fused_norm_rope_attn_rope_cast=None,
    )
    _provide("flash_mla.flash_mla_interface", FlashMLASchedMeta=flash_mla.FlashMLASchedMeta)
