"""`hiradix doctor` with whole servers. On the CPU, `make test-slow` builds their kernels."""

import os
from pathlib import Path

import pytest
from planted import Planted, doctor

from hiradix._cli.doctor.tiny_models import save_tiny_model
from hiradix.integrations.vllm._releases import SERVER

pytestmark = pytest.mark.slow

ON_THE_CPU = ["--", "--dtype", "float32", "--enforce-eager", "--block-size", "32"]
ONE_CORE = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def planted(tmp_path):
    assert os.environ["HIRADIX_VLLM_KERNELS"], "run `make vllm-kernels` first"
    return Planted(SERVER, tmp_path, "0.99.0")


def test_a_newer_release_passes_with_an_option_that_it_resolves_itself(planted):
    planted.edit("config/cache.py", "\n    block_size:", "\n    rotate_keys: bool = False\\g<0>")
    planted.edit(
        "v1/engine/core.py",
        r"\n( +)max_model_len_before = ",
        r"\n\1vllm_config.cache_config.rotate_keys = True\g<0>",
    )
    report = planted.doctor(*ON_THE_CPU, **ONE_CORE)
    assert report["passed"], report
    assert all(
        "15 answers" in report["found"][name] for name in ("Hybrid model", "Recurrent model")
    )
    (file,) = planted.checks.iterdir()
    assert file.read_text().startswith("CacheConfig.rotate_keys ")
    assert not list(planted.folder.glob("hiradix-doctor-*"))


def test_a_scheduler_that_gets_no_tensors_fails(planted):
    emptied = r"\n\1for one in content.values(): one.places = {}\g<0>"
    planted.edit("v1/engine/core.py", r"\n( +)kv_connector.set_xfer_handshake_metadata_pp", emptied)
    report = planted.doctor(*ON_THE_CPU, **ONE_CORE)
    assert not report["passed"] and not planted.checks.exists()
    assert "do not have the same KV cache" in report["found"]["Hybrid model"]
    assert "- bytes in a host page: " in report["found"]["Hybrid model"]


def test_wrong_kv_fails_even_if_the_canary_cannot_see_it(planted, tmp_path):
    """The server swaps two blocks once their load has ended and has been checked."""
    tables = "self.kv_cache_manager.get_blocks(request.request_id).blocks"
    lose = rf"\n\1for table in {tables}: table[-3:] = table[:-4:-1]\g<0>"
    planted.edit(
        "v1/core/sched/scheduler.py", r"\n( +)self.finished_recving_kv_req_ids.remove\(", lose
    )
    model = save_tiny_model("Hybrid model", tmp_path / "model")
    flags = ["--skip-tokenizer-init", "--gpu-memory-utilization", "0.1"]
    report = planted.doctor("--model", model, *ON_THE_CPU, *flags, **ONE_CORE)
    assert "wrong KV for " in report["found"]["Model"]


@pytest.mark.gpu
def test_it_passes_on_a_gpu():
    """The rig on the path would make it a server for the CPU."""
    paths = os.environ["PYTHONPATH"].split(os.pathsep)
    report = doctor(SERVER, PYTHONPATH=os.pathsep.join(p for p in paths if Path(p).name != "rig"))
    assert report["passed"], report
