"""Tiny random models with recurrent state, and servers for them on the CPU."""

import json
import math

import cpu_server
import torch
from cpu_server import VOCABULARY, Model
from safetensors.torch import load_file, save_file

GRID, PAGE, SLOTS = 64, 16, 20

_LAYERS = ["linear_attention", "full_attention"] * 2
_DELTA_NET = {
    "num_hidden_layers": 4,
    "layer_types": _LAYERS,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SHAPES = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_next": _DELTA_NET
    | {
        "linear_num_value_heads": 6,  # With three to a key head, SGLang splits them in torch.
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "nemotron_h": {
        "num_hidden_layers": 5,
        "layers_block_type": [*_LAYERS[:3], "mlp", "linear_attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": GRID,
    },
    "kimi_linear": {
        "num_hidden_layers": 4,
        "first_k_dense_replace": 4,
        "linear_attn_config": {
            "kda_layers": [1, 3],
            "full_attn_layers": [2, 4],
            "head_dim": 16,
            "num_heads": 4,
            "short_conv_kernel_size": 4,
        },
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 16,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
}


class StateModel(Model):
    def __init__(self, folder, kind="qwen3_5_text", answers=VOCABULARY, **shape):
        super().__init__(folder, kind, answers=answers, **(_SHAPES[kind] | shape))
        for name, weight in self.module.named_parameters():
            if name.endswith("A_log"):  # It forgets slowly, so that a wrong state shows.
                weight.data.fill_(-5)
            elif name.endswith("dt_bias"):
                weight.data.zero_()
        for module in self.module.modules():
            if hasattr(module, "time_step_limit"):  # transformers 5.17 ignores the config's.
                module.time_step_limit = (0.0, math.inf)
        self.module.save_pretrained(folder)
        if kind == "kimi_linear":  # transformers saves a dense MLP under the name of experts.
            tensors = load_file(path := folder / "model.safetensors")
            save_file({k.replace("block_sparse_moe", "mlp"): v for k, v in tensors.items()}, path)
        config = json.loads((path := folder / "config.json").read_text())
        if "qwen" in kind:  # SGLang does not read `layer_types`,
            config["full_attention_interval"] = config["layer_types"].index("full_attention") + 1
        elif kind == "nemotron_h":  # and has its own name for this.
            config["mamba_n_groups"] = config["n_groups"]
        path.write_text(json.dumps(config))

    def add_mtp(self):
        """Qwen3.5's draft: a copy of the last layer, behind a random mix of its two inputs."""
        width, path = self.module.config.hidden_size, self.folder / "model.safetensors"
        layer = self.module.model.layers[-1].state_dict()
        tensors = {f"mtp.layers.0.{name}": weight.clone() for name, weight in layer.items()}
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            tensors[f"mtp.{norm}.weight"] = torch.zeros(width)
        tensors["mtp.fc.weight"] = 0.05 * torch.randn(width, 2 * width)
        save_file(load_file(path) | tensors, path)


def start(model, folder, flags="", features="", **env):
    """Its switches are in `folder`."""
    flags = (
        f"--page-size {PAGE} --max-mamba-cache-size {SLOTS} --mamba-track-interval {GRID} "
        f"--chunked-prefill-size {2 * GRID} {flags}"
    )
    env = {"SGLANG_MAMBA_CONV_DTYPE": "float32", "RIG_SWITCHES": str(folder), **env}
    features = f"states switches state_faults {features}"
    return cpu_server.start_with(features, model, folder / "log", flags, **env)
