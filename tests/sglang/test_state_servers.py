"""Live servers for models with recurrent state. transformers says what their answers must be."""

import contextlib
import itertools

import cpu_server
import pytest
import state_models
from cpu_server import CHAIN, TOLERANCE, overwrite_device, prompt
from state_models import GRID, StateModel
from switches import Switches

WRONG = 100 * TOLERANCE
SLOW = pytest.mark.slow


class Deployment:
    def __init__(self, server, model, folder):
        self.server, self.model, self.switches = server, model, Switches(folder)

    def ask(self, tokens, count=3):
        reply = self.server.generate(tokens, count)
        assert self.model.error(reply) < TOLERANCE
        return reply

    def require_equal_hits(self, tokens, hit):
        """Returns the host hit."""
        cold, device = self.server.generate(tokens, 3), self.server.generate(tokens, 3)
        overwrite_device(self.server)
        host = self.server.generate(tokens, 3)
        hits = [(reply.device, reply.host) for reply in (cold, device, host)]
        assert hits == [(0, 0), (hit, 0), (0, hit)]
        assert host.logprobs == device.logprobs
        return host


@contextlib.contextmanager
def deployed(model, folder, *arguments, **env):
    with state_models.start(model, folder, *arguments, **env) as server:
        yield Deployment(server.wait_until_ready(), model, folder)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    with deployed(StateModel(folder / "model"), folder) as deployment:
        yield deployment


@pytest.fixture
def qwen(running):
    running.server.flush()
    return running


def test_a_host_hit_equals_a_device_hit(qwen):
    assert qwen.model.error(qwen.require_equal_hits(prompt(1), 2 * GRID)) < TOLERANCE


def test_the_next_turn_resumes_from_a_state_inside_the_answer(qwen):
    first = qwen.ask(prompt(2, 70), 70)
    overwrite_device(qwen.server)
    assert qwen.ask(first.prompt + first.output + prompt(3, 9)).host == 2 * GRID


def test_the_second_fork_leaves_a_state_and_its_miss_is_counted(qwen):
    missed = qwen.server.metrics()("hiradix_miss_tokens_total", reason="state")
    forks = [qwen.ask(prompt(4, 100) + prompt(seed, 100)) for seed in (5, 6, 7)]
    assert [reply.cached for reply in forks] == [0, 0, GRID]
    qwen.server.flush()
    assert qwen.server.metrics()("hiradix_miss_tokens_total", reason="state") == missed + 96 + 32


def test_conversations(qwen):
    cpu_server.require_conversations_work(qwen.server, qwen.model)
    metric = qwen.server.metrics()
    assert metric("hiradix_device_states", state="free") == state_models.SLOTS


def test_a_forward_waits_for_the_restore_of_its_state(qwen):
    errors = []
    for control in ("none", "no_wait"):
        qwen.ask(tokens := prompt(control))
        overwrite_device(qwen.server)
        with qwen.switches.on("race"), qwen.switches.on(control):
            reply = qwen.server.generate(tokens, 3)
        assert reply.host == 2 * GRID
        errors.append(qwen.model.error(reply))
    assert errors[0] < TOLERANCE < WRONG < errors[1]


def test_a_hits_state_stays_until_sglang_has_copied_it(qwen):
    errors = []
    for control in ("none", "unlocked"):
        qwen.ask(tokens := prompt(control))
        with qwen.switches.on("evict"), qwen.switches.on(control):
            reply = qwen.server.generate(tokens, 3)
        assert reply.device == 2 * GRID
        errors.append(qwen.model.error(reply))
    assert errors[0] < TOLERANCE < WRONG < errors[1]


def test_a_snapshot_that_a_forward_beyond_the_answer_overwrites_is_not_published(qwen):
    """If the first decode step takes a snapshot, SGLang gives the next one the same slot."""
    answers = (qwen.ask(prompt(seed, 2 * GRID - 1), GRID + 1) for seed in range(50))
    first = next(reply for reply in answers if reply.output[-1] not in reply.output[:-1])
    sampling = {"max_new_tokens": 2 * GRID, "temperature": 0, "stop_token_ids": first.output[-1:]}
    turns = []
    for control in ("none", "trusting"):
        qwen.server.flush()
        with qwen.switches.on(control):
            assert (
                qwen.server.generate(first.prompt, sampling_params=sampling).output == first.output
            )
            qwen.ask(prompt(0, 3))  # By now the first has been released.
        reply = qwen.server.generate(first.prompt + first.output + prompt(9, 9), 3)
        turns.append((reply.cached, qwen.model.error(reply) < TOLERANCE))
    assert turns == [(GRID, True), (2 * GRID, False)]


@pytest.fixture(scope="module")
def drafted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    model = StateModel(folder / "model", answers=2)  # With so few, a random draft is often right.
    model.add_mtp()
    with deployed(model, folder, f"--speculative-algorithm NEXTN {CHAIN}", "drafts") as deployment:
        yield deployment


def test_with_mtp_a_host_hit_gives_the_draft_what_a_cold_run_does(drafted):
    first = drafted.ask(prompt(1, 100), 40)
    assert first.verifications < 35
    turn = first.prompt + first.output + prompt(2, 9)
    overwrite_device(drafted.server)
    host, from_host = drafted.switches.with_draft_output(drafted.server, turn, 3)
    drafted.server.flush()
    cold, from_tokens = drafted.switches.with_draft_output(drafted.server, turn, 3)
    assert (host.host, cold.cached) == (2 * GRID, 0)
    assert max(drafted.model.error(host), (from_host - from_tokens).abs().max()) < TOLERANCE


def test_with_mtp_a_snapshot_past_the_answers_end_is_not_published(drafted):
    """The accepted drafts of its last step go on to the tracking grid."""
    errors = {"none": [], "too_far": []}
    for seed, (control, found) in itertools.product(range(30), errors.items()):
        drafted.server.flush()
        with drafted.switches.on(control):
            first = drafted.ask(prompt(seed, 2 * GRID - 6), 5)
            drafted.ask(prompt(0, 3))  # By now the first has been released.
        reply = drafted.server.generate(first.prompt + first.output + prompt(9, 9), 3)
        found.append(drafted.model.error(reply))
        if found[-1] > WRONG:
            break
    assert max(errors["none"]) < TOLERANCE < WRONG < max(errors["too_far"])


def test_with_mtp_conversations(drafted):
    drafted.server.flush()
    cpu_server.require_conversations_work(drafted.server, drafted.model)


_TWO = f"--tp-size 2 --max-total-tokens {cpu_server.DEVICE_TOKENS // 2}"
OTHERS = {
    "Qwen3-Next": ("qwen3_next", {}, ""),
    "Nemotron-H": ("nemotron_h", {}, ""),
    "Kimi-Linear": ("kimi_linear", {}, ""),
    "no overlap": ("qwen3_5_text", {}, "--disable-overlap-schedule"),
    "two ranks": ("qwen3_5_text", {}, "--tp-size 2"),
    "identical heads": ("qwen3_5_text", {"num_key_value_heads": 1}, "--tp-size 2"),
    "identical latents": ("kimi_linear", {}, "--tp-size 2"),
    "context parallel": ("qwen3_5_text", {"num_key_value_heads": 1}, f"{_TWO} --dcp-size 2"),
}


@SLOW
@pytest.mark.parametrize("name", OTHERS)
def test_other_deployments(name, tmp_path):
    kind, shape, flags = OTHERS[name]
    model, ranks = StateModel(tmp_path / "model", kind, **shape), {}
    if "--tp-size" in flags:
        ranks = {"features": "ranks", "RIG_LATE_RANK": "1", **cpu_server.one_core_each(2)}
    with deployed(model, tmp_path, flags, **ranks) as deployment:
        assert model.error(deployment.require_equal_hits(prompt(1), 2 * GRID)) < TOLERANCE
        deployment.server.flush()
        cpu_server.require_conversations_work(deployment.server, model)
    assert ("identical ranks share" in deployment.server.log.read_text()) == ("identical" in name)


@SLOW
def test_fp8_kv(tmp_path):
    with deployed(StateModel(tmp_path / "model"), tmp_path, "--kv-cache-dtype fp8_e4m3") as fp8:
        fp8.require_equal_hits(prompt(1), 2 * GRID)
