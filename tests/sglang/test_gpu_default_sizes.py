"""The manual's launch line on a GPU, where SGLang chooses the size of its pools."""

import re
import time

import pytest
from default_sizes import Answer, fill, require_every_tier_is_right
from sglang_server import HIRADIX, Server

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

MANUAL = f"--page-size 64 --enable-hierarchical-cache --hicache-size 64 {HIRADIX}"
# The first keeps Gemma-3's SWA pool, and the second saves a minute at each start.
FLAGS = f"{MANUAL} --attention-backend triton --disable-prefill-cuda-graph"


class Served(Server):
    def ask(self, prompt):
        reply = self.generate(prompt, 8)
        return Answer(reply.device, reply.host, reply.storage, reply.logprobs)

    def evict(self):
        tokens = int(re.findall(r"max_total_num_tokens=(\d+)", self.read_log())[-1])
        # Storage would be busy with these for minutes.
        while not self.call("DELETE", "/hicache/storage-backend").ok:
            self.require_alive()
            time.sleep(0.1)
        fill(lambda prompt: self.generate(prompt, 32), int(1.05 * tokens))


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text"])
def test_every_tier_is_right(kind, tmp_path):
    logs = (tmp_path / f"{n}.log" for n in range(3))

    def start():
        env = {"HIRADIX_STORAGE": str(tmp_path)}
        return Served(tmp_path / "model", FLAGS, next(logs), env).wait_until_ready()

    require_every_tier_is_right(kind, tmp_path, start)
