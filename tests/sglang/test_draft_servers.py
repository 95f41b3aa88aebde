"""Live servers with a draft. Wrong draft KV leaves the answer right, so they read its logits."""

import cpu_server
import pytest
from cpu_server import CHAIN, TOLERANCE, Model, overwrite_device, prompt
from switches import Switches

PAGE = 4
BLOCK = "--speculative-num-draft-tokens 4"


class Drafted:
    def __init__(self, server, model, folder, looks_ahead):
        self.server, self.model, self.switches = server, model, Switches(folder)
        self.looks_ahead = looks_ahead

    def ask(self, tokens, count=2):
        """The reply, and the draft's output at the end of the prompt."""
        reply, logits = self.switches.with_draft_output(self.server, tokens, count)
        assert self.model.error(reply) < TOLERANCE
        return reply, logits

    def cold(self, tokens):
        self.server.flush()
        reply, logits = self.ask(tokens)
        assert reply.cached == 0
        return logits


def distance(a, b):
    return (a - b).abs().max()


OTHERS = [pytest.param(name, marks=pytest.mark.slow) for name in ("EAGLE", "STANDALONE", "DFLASH")]


@pytest.fixture(scope="module", params=["EAGLE3", *OTHERS])
def drafted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafted")
    # With so few answers a random draft is often right, and the model itself always is.
    model = Model(folder / "model", "llama", answers=2, num_hidden_layers=4)
    draft = model.folder
    if request.param != "STANDALONE":
        model.save_draft(draft := folder / "draft", request.param)
    in_blocks = request.param == "DFLASH"
    flags = (
        f"--page-size {PAGE} --kv-canary log {BLOCK if in_blocks else CHAIN} "
        f"--speculative-algorithm {request.param} --speculative-draft-model-path {draft}"
    )
    env = {"RIG_SWITCHES": str(folder), "HIRADIX_VERIFY": ""}
    with cpu_server.start_with("drafts switches", model, folder / "log", flags, **env) as server:
        yield Drafted(server.wait_until_ready(), model, folder, looks_ahead=not in_blocks)


def test_a_hit_over_accepted_runs_gives_the_draft_its_own_kv(drafted):
    first, _ = drafted.ask(prompt(8, 60), 40)
    assert first.verifications < 30
    turn = first.prompt + first.output + prompt(2, 9)
    overwrite_device(drafted.server)
    host, from_host = drafted.ask(turn)
    device, from_device = drafted.ask(turn)
    assert (host.device, device.host) == (0, 0)
    assert device.device > host.host >= 96
    cold = drafted.cold(turn)
    assert max(distance(from_host, cold), distance(from_device, cold)) < TOLERANCE


def test_a_fork_at_a_page_edge_does_not_share_what_saw_the_next_token(drafted):
    fork = prompt(3)[: 5 * PAGE] + prompt(4, 3)
    cold = drafted.cold(fork)
    drafted.cold(prompt(3))
    reply, logits = drafted.ask(fork)
    assert reply.cached == (5 - drafted.looks_ahead) * PAGE
    assert distance(logits, cold) < TOLERANCE


def test_conversations_with_aborts(drafted):
    drafted.server.flush()
    cpu_server.require_conversations_work(drafted.server, drafted.model)


def test_a_restore_without_the_draft_fails_the_comparison_and_the_canary(drafted):
    cold = drafted.cold(prompt(5))
    overwrite_device(drafted.server)
    with drafted.switches.on("leave_out", "draft"):
        reply, logits = drafted.ask(prompt(5))
    assert reply.host > 0
    assert distance(logits, cold) > 100 * TOLERANCE
    assert "buffer 'draft 0.0 k_buffer'" in drafted.server.log.read_text()
