"""Live servers whose LoRA adapters use storage, under the name of their content."""

import base64
import json
import pickle
import re
import shutil

import cpu_server
import pytest
import torch
from cpu_server import TOLERANCE, Model, prompt
from safetensors.torch import load_file
from test_storage_servers import HOST, file_flags

from hiradix._base.plans.objects import tag

TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj")
LORA = "--enable-lora --lora-backend torch_native --max-lora-rank 8 --lora-target-modules"


def adapted(folder, seed):
    """The model with an adapter merged, which is saved in its `lora`."""
    model = Model(folder / f"merged {seed}", "llama")
    torch.manual_seed(seed)
    model.lora = folder / f"lora{seed}"
    model.add_lora(model.lora, TARGETS)
    return model


def load(server, name, path):
    """Returns the adapter's text."""
    response = server.call(
        "POST", "/load_lora_adapter", {"lora_name": name, "lora_path": str(path)}
    )
    assert response.ok, response.text
    return text_of(server, name)


def unload(server, name):
    assert server.call("POST", "/unload_lora_adapter", {"lora_name": name}).ok


def text_of(server, name):
    return re.findall(rf"the LoRA adapter '{name}' is (\S+) in storage", server.read_log())[-1]


def ask(server, name, seed=1, **fields):
    """A request that leaves its KV in storage alone."""
    reply = server.generate(prompt(seed), 4, lora_path=name, **fields)
    server.flush()
    return reply


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lora")


@pytest.fixture(scope="module")
def models(folder):
    return Model(folder / "model", "llama"), adapted(folder, 1), adapted(folder, 2)


@pytest.fixture(scope="module")
def pair(models, folder):
    """The first starts with an adapter. The second has none, and allows more modules."""
    flags = f"{HOST} {file_flags(folder)} {LORA} {' '.join(TARGETS)}"
    first, second = f"{flags} --lora-paths mine={models[1].lora}", f"{flags} down_proj"
    with (
        cpu_server.start(models[0], folder / "first", first, RIG_FEATURES="pinning") as first,
        cpu_server.start(models[0], folder / "second", second, RIG_FEATURES="pinning") as second,
    ):
        yield first.wait_until_ready(), second.wait_until_ready()


def test_the_same_content_hits_in_another_server_under_another_name(pair, models, folder):
    (first, second), (plain, tuned, _) = pair, models
    first.generate(prompt(1), lora_path="mine")
    warm = ask(first, "mine")
    text = load(second, "yours", shutil.copytree(tuned.lora, folder / "copy"))
    shared, base = ask(second, "yours"), ask(second, None)
    assert (warm.device, shared.storage, base.cached) == (148, 148, 0)
    assert shared.logprobs == warm.logprobs
    assert tuned.error(shared) < TOLERANCE and plain.error(base) < TOLERANCE < plain.error(shared)
    assert text == text_of(first, "mine")
    assert list((folder / "hiradix" / "objects").glob(f"*{tag(text)}"))


def test_an_extra_key_cannot_imitate_an_adapter_and_still_keeps_requests_apart(pair, models):
    server = pair[0]
    server.generate(prompt(2), lora_path="mine")
    imitation = ask(server, None, 2, extra_key=text_of(server, "mine"))
    assert imitation.cached == 0 and models[0].error(imitation) < TOLERANCE
    replies = [ask(server, "mine", 2, extra_key=key) for key in ("a", "a", None)]
    assert [reply.cached for reply in replies] == [0, 148, 148]
    assert models[1].worst(replies) < TOLERANCE


def test_other_content_under_the_same_name_and_path_misses(pair, models, folder):
    server, (_, one, two), path = pair[1], models, folder / "changing"
    weights = "adapter_model.safetensors"
    first = load(server, "changing", shutil.copytree(one.lora, path))
    with (path / weights).open("r+b") as file:  # SGLang has mapped it, and has not used it yet.
        file.write((two.lora / weights).read_bytes())
    assert one.error(ask(server, "changing", 3)) < TOLERANCE
    unload(server, "changing")
    second = load(server, "changing", path)
    replies = [ask(server, "changing", 3) for _ in range(2)]
    assert [reply.cached for reply in replies] == [0, 148] and two.worst(replies) < TOLERANCE
    unload(server, "changing")
    config = json.loads((path / "adapter_config.json").read_text())
    (path / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 4}))
    assert len({first, second, load(server, "changing", path)}) == 3
    assert ask(server, "changing", 3).cached == 0


def test_an_adapter_from_tensors_is_the_same_as_from_its_files(pair, models):
    server, tuned = pair[0], models[1]
    ask(server, "mine", 4)
    tensors = load_file(tuned.lora / "adapter_model.safetensors")
    config = json.loads((tuned.lora / "adapter_config.json").read_text())
    config["target_modules"].reverse()
    body = {
        "lora_name": "sent",
        "config_dict": config,
        "serialized_named_tensors": [base64.b64encode(pickle.dumps(tensors)).decode()],
    }
    assert (response := server.call("POST", "/load_lora_adapter_from_tensors", body)).ok, (
        response.text
    )
    reply = ask(server, "sent", 4)
    assert reply.storage == 148 and tuned.error(reply) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["--tp-size 2", "--pp-size 2"])
def test_ranks_agree_on_an_adapter(parallel, models, tmp_path):
    plain, one, two = models
    flags = f"{parallel} --page-size 4 --hicache-size 0 --hicache-ratio 2 {file_flags(tmp_path)}"
    flags += f" {LORA} {' '.join(TARGETS)} --lora-paths mine={one.lora}"
    env = cpu_server.one_core_each(2)
    with cpu_server.start_with("ranks", plain, tmp_path / "log", flags, **env) as server:
        server.wait_until_ready()
        body = {"lora_name": "later", "lora_path": str(two.lora)}
        assert server.call("POST", "/load_lora_adapter", body).ok
        replies = [ask(server, name) for name in ("mine", "mine", "later", "later")]
    compared = parallel.startswith("--tp")
    assert [reply.cached for reply in replies] == [0, 148, 0, 148 * compared]
    assert ("'later' will not use storage" in server.read_log()) != compared
    assert one.worst(replies[:2]) < TOLERANCE and two.worst(replies[2:]) < TOLERANCE
