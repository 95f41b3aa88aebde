"""The manual's launch lines on a GPU, where SGLang chooses the size of its pools."""

import re
import time

import pytest
import torch
from default_sizes import Answer, fill, require_every_tier_is_right
from sglang_server import HIRADIX, Server

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

LINES = {
    "sglang_md": f"--page-size 64 --enable-hierarchical-cache --hicache-size 64 {HIRADIX}",
    # The default ratio, 2, would need more host memory than a machine with one large GPU may have.
    "readme": f"--enable-hierarchical-cache {HIRADIX} --hicache-ratio {{ratio:.2f}}",
}
# The first keeps Gemma-3's SWA pool, and the second saves a minute at each start.
FLAGS = "--attention-backend triton --disable-prefill-cuda-graph"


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
@pytest.mark.parametrize("line", LINES)
def test_every_tier_is_right(line, kind, tmp_path):
    ratio = 80e9 / torch.cuda.get_device_properties(0).total_memory
    flags = f"{LINES[line].format(ratio=ratio)} {FLAGS}"
    logs = (tmp_path / f"{n}.log" for n in range(3))

    def start():
        env = {"HIRADIX_STORAGE": str(tmp_path)}
        return Served(tmp_path / "model", flags, next(logs), env).wait_until_ready()

    require_every_tier_is_right(kind, tmp_path, start)
