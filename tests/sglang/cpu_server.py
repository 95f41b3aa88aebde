"""Tiny random models, a real SGLang server for them on the CPU, and transformers' answers."""

import json
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from sglang_server import HIRADIX, Chat, Server, random_tokens

VOCABULARY, WINDOW, DEVICE_TOKENS = 512, 32, 768
TOLERANCE = 1e-4
CHAIN = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"

# Ten of these outgrow the device pools three times over.
CHAT = Chat(VOCABULARY, 24, (40, 110), (5, 30), (3, 14), turns=4, abort_within=0.4)

_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,  # Large enough that wrong KV moves the log-probabilities.
}


class Model:
    def __init__(self, folder, kind="gemma3_text", seed=0, answers=VOCABULARY, **shape):
        """It answers with its first `answers` tokens only, and the one after them."""
        torch.manual_seed(seed)
        defaults = {**_SHAPE, "num_hidden_layers": 2}
        if kind == "gemma3_text":
            layers = ["sliding_attention", "full_attention"] * 2
            defaults |= {"num_hidden_layers": 4, "layer_types": layers, "sliding_window": WINDOW}
        config = transformers.AutoConfig.for_model(kind, **(defaults | shape))
        self.module = transformers.AutoModelForCausalLM.from_config(config).eval()
        self.module.lm_head.weight.data[answers:] = 0
        self.folder = folder
        self.module.save_pretrained(folder)

    def save_draft(self, folder, algorithm):
        """A copy of the first layer, behind a random mix of the model's hidden states."""
        config, width = self.module.config.to_dict(), _SHAPE["hidden_size"]
        layer = {name: w.clone() for name, w in self.module.model.layers[0].state_dict().items()}
        tensors = {"fc.weight": 0.05 * torch.randn(width, (2 + (algorithm != "EAGLE")) * width)}
        prefix, ones = "layers.0", torch.ones(width)
        if algorithm == "EAGLE":
            config["architectures"] = ["LlamaForCausalLMEagle"]
            del layer["input_layernorm.weight"]
            tensors["fc.bias"] = torch.zeros(width)  # Or each launch would draw its own.
        elif algorithm == "EAGLE3":
            config["architectures"], prefix = ["LlamaForCausalLMEagle3"], "midlayer"
            config["draft_vocab_size"] = VOCABULARY
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
            for name in "qkv":
                layer[f"self_attn.{name}_proj.weight"] = 0.1 * torch.randn(width, 2 * width)
            layer["hidden_norm.weight"] = ones.clone()
            tensors |= {"norm.weight": ones, "lm_head.weight": self.module.lm_head.weight.data}
        else:
            config |= {"architectures": ["DFlashDraftModel"], "model_type": "qwen3"}
            config["dflash_config"] = {"target_layer_ids": [0, 1, 2], "mask_token_id": 9}
            for name in "qk":
                layer[f"self_attn.{name}_norm.weight"] = torch.ones(_SHAPE["head_dim"])
            tensors |= {"norm.weight": ones, "hidden_norm.weight": ones.clone()}
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
        tensors |= {f"{prefix}.{name}": weight for name, weight in layer.items()}
        save_file(tensors, folder / "model.safetensors")

    @torch.no_grad()
    def add_lora(self, folder, targets=("q_proj", "k_proj", "v_proj")):
        """Saves a random adapter, and merges it into transformers' weights."""
        rank, tensors = 8, {}
        for name, layer in self.module.named_modules():
            if name.rpartition(".")[2] in targets:
                a = 0.2 * torch.randn(rank, layer.in_features)
                b = 0.2 * torch.randn(layer.out_features, rank)
                layer.weight += b @ a
                tensors[f"base_model.model.{name}.lora_A.weight"] = a
                tensors[f"base_model.model.{name}.lora_B.weight"] = b
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "adapter_model.safetensors")

    @torch.inference_mode()
    def error(self, reply):
        """The reply's largest distance from transformers' log-probabilities."""
        tokens = torch.tensor([reply.prompt + reply.output])
        logits = self.module(tokens, use_cache=False).logits[0, len(reply.prompt) - 1 : -1]
        expected = logits.log_softmax(-1).gather(1, torch.tensor(reply.output)[:, None])[:, 0]
        return (expected - torch.tensor(reply.logprobs)).abs().max().item()

    def worst(self, replies):
        return max(self.error(reply) for reply in replies if not reply.aborted)


def start(model, log, flags, **env):
    paths = [str(Path(__file__).with_name("rig")), os.environ.get("PYTHONPATH")]
    env = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "SGLANG_PLATFORM": "hiradix_rig",
        "OMP_NUM_THREADS": "1",
        # SGLang counts every pool's pages on each step, and has the cache check itself when idle.
        "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY": "1",
        "SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK": "1",
        "HIRADIX_VERIFY": "raise",
        **env,
    }
    common = (
        "--device cpu --attention-backend torch_native --dtype float32 --mem-fraction-static 0.5 "
        f"--max-total-tokens {DEVICE_TOKENS} --swa-full-tokens-ratio 0.6 --context-length 512 "
        f"--max-running-requests 4 --chunked-prefill-size 64 --enable-metrics {HIRADIX}"
    )
    return Server(model.folder, f"{common} {flags}", log, env, lifetime=400)


def start_with(feature, model, log, flags, **env):
    """With a host tier, and with the rig's own attention in the place of Triton's."""
    flags = f"--attention-backend triton --enable-hierarchical-cache --hicache-size 1 {flags}"
    interpreted = {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}
    return start(model, log, flags, RIG_FEATURES=feature, **interpreted, **env)


def one_core_each(ranks):
    """Without this, SGLang wants a NUMA node for each rank."""
    cores = sorted(os.sched_getaffinity(0)) * ranks
    return {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, cores[:ranks]))}


def prompt(seed, length=150):
    return random_tokens(random.Random(f"prompt {seed}"), length, VOCABULARY)


def overwrite_device(server, **fields):
    """Other traffic takes every device page."""
    for _ in range(4):
        server.generate(prompt(random.random(), DEVICE_TOKENS // 3), **fields)


def delete(server, salt):
    return server.call("POST", "/hiradix/delete", {"cache_salt": salt})


def require_tenant_is_deleted(server, model, ranks=(None,)):
    """On each of the data-parallel `ranks`, while another tenant's requests keep them busy."""
    tokens, stop = prompt("tenants"), threading.Event()

    def ask(salt, rank):
        return server.generate(tokens, 8, cache_salt=salt, routed_dp_rank=rank)

    def keep_busy(rank):
        replies = [ask("kept", rank)]
        while not stop.is_set():
            replies.append(ask("kept", rank))
        return replies

    for rank in ranks:
        assert [ask(salt, rank).cached > 0 for salt in ("kept", "gone", "gone")][-1]
    with ThreadPoolExecutor(len(ranks)) as pool:
        busy = [pool.submit(keep_busy, rank) for rank in ranks]
        try:
            gone = []
            for (
                rank
            ) in ranks:  # Each time anew, as one rank's miss would fill storage for the next.
                assert (response := delete(server, "gone")).ok, response.text
                gone.append(ask("gone", rank))
        finally:
            stop.set()
    kept = [reply for future in busy for reply in future.result()]
    assert not any(reply.cached for reply in gone) and min(reply.cached for reply in kept) >= 144
    assert model.worst(gone + kept) < TOLERANCE


def require_conversations_work(server, model):
    """Ten at once, with aborts, a flush, and the same ten again."""
    first = CHAT.run(server, 10, 10)
    server.flush()
    assert server.generate(first[-1].prompt).cached == 0
    replies = first + CHAT.run(server, 10, 10)
    # The ten may well evict each other between all their turns. Two replicas need three asks.
    replies += [server.generate(prompt(0), 2) for _ in range(3)]
    assert model.worst(replies) < TOLERANCE
    assert sum(reply.host > 0 for reply in replies) >= 10
    assert any(reply.device > 0 for reply in replies)
    assert any(reply.aborted for reply in replies)
    server.flush()
    metric = server.metrics()
    assert metric("hiradix_canary_violations_total") == 0
    for state in ("held", "evictable"):
        assert metric("hiradix_device_tokens", state=state) == 0
        assert metric("hiradix_host_bytes", state=state) == 0
    assert server.listeners() <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    return replies
