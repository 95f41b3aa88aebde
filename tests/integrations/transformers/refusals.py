"""The architectures of transformers that hiradix refuses, each under the cause that it names."""

_BY_CONFIG = {
    "sparse attention with an indexer": (
        "axk2 deepseek_v32 dots3_note dots3_note_text glm_moe_dsa hy_v4 hy_v4_vl kolibri1_1 "
        "mistral_large4"
    ),
    "recurrent state": (
        "bailing_hybrid bamba falcon_h1 falcon_mamba glm5_next granitemoehybrid inkling2 "
        "inkling2_loop inkling2_loop_text inkling2_text inkling_mm_model inkling_text jamba "
        "lara_mini lfm3 lfm3_vl mamba mamba2 minimax olmo_hybrid qwen4 qwen4_exp qwen4_exp_text "
        "qwen4_moe qwen4_moe_text qwen4_text recurrent_gemma rwkv xlstm zamba zamba2 zaya"
    ),
    "an encoder-decoder architecture": (
        "bart bigbird_pegasus blenderbot blenderbot-small florence2 marian mbart musicgen "
        "musicgen_melody mvp pegasus pix2struct plbart pp_formulanet prophetnet t5gemma2 udop "
        "vision-encoder-decoder whisper"
    ),
    "does not describe its attention": ("blt pi0 pi05"),
    "compressed attention": ("deepseek_v4"),
    "no KV of its own": ("gemma4_unified_assistant"),
    "layers of type chunked_attention": ("llama4 llama4_text"),
    "cross-attention": ("idefics mllama"),
    "sliding_window that the architecture does not declare": ("modernbert-decoder"),
    "bidirectional attention": ("paligemma"),
    "layers of type reference_sliding_attention": ("unlimited_ocr"),
}
_ONCE_BUILT = {
    "a generate of its own": "kosmos-2",
    "sliding_window that its attention mask does not apply": "moshi",
    "takes no KV cache": "openai-gpt xlnet",
    "bidirectional attention": "xlm",
    "not one row a token": "cpmant",
}


def _by_architecture(table):
    return {kind: cause for cause, kinds in table.items() for kind in kinds.split()}


REFUSED_BY_CONFIG = _by_architecture(_BY_CONFIG)
REFUSED_ONCE_BUILT = _by_architecture(_ONCE_BUILT)
REFUSED_WITH_A_WINDOW = {
    "qwen3_omni_moe_thinker": "sliding_window that its attention mask does not apply",
    "qwen3_vl_moe": "sliding_window that the architecture does not declare",
}
