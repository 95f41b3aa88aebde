"""The manual's `vllm serve` on a GPU, where vLLM gives its extensible cache all that is free."""

import pytest
from default_sizes import LOAD, require_every_tier_is_right
from served import serve

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("kind", ["gemma3_text", "nemotron_h"])
def test_every_tier_is_right(kind, tmp_path):
    def start():
        # The load's shorter prompts are not stored, as they would fill the disk.
        storage = {"url": str(tmp_path), "prefetch_threshold": LOAD + 100}
        # Resets need the mode for developers.
        return serve(tmp_path, next(logs), {"storage": storage}, VLLM_SERVER_DEV_MODE="1")

    logs = (tmp_path / f"{n}.log" for n in range(3))
    require_every_tier_is_right(kind, tmp_path, start)
    assert "Extended KV cache" in (tmp_path / "0.log").read_text()
