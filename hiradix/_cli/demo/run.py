"""The demo's four runs, and the checks on them."""

from __future__ import annotations

import gc
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from hiradix._base.errors import HiradixError
from hiradix._base.keys import Namespace
from hiradix._base.stats import Match
from hiradix._cli.demo.models import PAGE_SIZE, QUESTION, Subject, random_tokens
from hiradix._cli.demo.reference import Reference
from hiradix._library.cache import PrefixCache
from hiradix._storage.config import Storage
from hiradix.integrations.transformers import cache_for, generate, layout_from_config
from hiradix.integrations.transformers._generation import DEFAULT_CHUNK

_TIERS = ("cold", "device", "host", "storage")
_MAX_TRAFFIC = 8
# All but cuDNN's, whose decode step can round differently from call to call on equal inputs.
_REPEATABLE_ATTENTION = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


@dataclass(frozen=True)
class DemoRun:
    """The answer from one tier. Its error is None if not finite, which JSON cannot express."""

    tier: str
    prompt_tokens: int
    cached_tokens: int
    ttft_ms: float
    max_logprob_error: float | None


@dataclass(frozen=True)
class DemoReport:
    model: str
    device: str
    dtype: str
    runs: list[DemoRun]
    rounding_error: float | None
    allowed_error: float | None
    host_speedup: float
    host_equals_device: bool
    restored_kv_equal: bool
    compared_tokens: int
    document_pages: int
    overwritten_pages: int
    moved_pages: int
    restored_bytes: int
    question: str | None
    answer: str | None
    failures: list[str]
    storage_run: DemoRun
    storage_equals_device: bool
    stored_bytes: int


@dataclass(frozen=True)
class _Answer:
    hit: Match
    ttft_ms: float
    tokens: tuple[int, ...]
    logits: torch.Tensor


@dataclass(frozen=True)
class _Round:
    """The answers cold, from the device and from the host, and what became of the pages."""

    answers: list[_Answer]
    pages: int
    overwritten: int
    moved: int
    restored_bytes: int
    kv_equal: bool


@sdpa_kernel(_REPEATABLE_ATTENTION)
def run(subject: Subject, say: Callable[[str], None]) -> DemoReport:
    model, prompt = subject.model, subject.prompt
    try:
        with _small_cache(subject) as cache:
            # Kernels, attention plans and allocator blocks are made on first use, for each shape.
            say("Warming up with one untimed round")
            _round(subject, cache)
            cache.flush()
            say(f"Answering over {len(prompt):,} tokens: cold, from the device, from the host")
            result = _round(subject, cache)
        say("Answering into a folder, and then from it with a new cache")
        stored, stored_bytes = _after_a_restart(subject)
        result.answers.append(stored)
        say("Comparing with plain transformers")
        reference, hit = Reference(subject), (len(prompt) - 1) // PAGE_SIZE * PAGE_SIZE
        errors = [reference.error(a.logits, a.tokens, a.hit.hit) for a in result.answers]
        cold, device, host, _ = result.answers
        rounding = reference.rounding(cold.tokens, hit)
        allowed = _finite(reference.allowed(cold.tokens, hit))
    except torch.OutOfMemoryError:
        raise HiradixError(f"{model.device} is out of memory: try fewer --tokens") from None

    runs = [
        DemoRun(tier, len(prompt), answer.hit.hit, answer.ttft_ms, _finite(error))
        for tier, answer, error in zip(_TIERS, result.answers, errors, strict=True)
    ]
    # Once a run fills a page that is on the device already, it reads that copy from then on. The
    # cold run computed it in a longer pass, with other rounding, so the comparison ends there.
    compared = min(subject.new_tokens, -len(prompt) % PAGE_SIZE + 1)
    from_device, from_host, from_storage = (
        answer.logits[:compared].view(torch.int32) for answer in (device, host, stored)
    )
    on_gpu = model.device.type == "cuda"
    report = DemoReport(
        model=subject.name,
        device=torch.cuda.get_device_name(model.device) if on_gpu else "cpu",
        dtype=str(model.dtype).removeprefix("torch."),
        runs=runs[:-1],
        rounding_error=_finite(rounding),
        allowed_error=allowed,
        host_speedup=cold.ttft_ms / host.ttft_ms,
        host_equals_device=torch.equal(from_host, from_device),
        restored_kv_equal=result.kv_equal,
        compared_tokens=compared,
        document_pages=result.pages,
        overwritten_pages=result.overwritten,
        moved_pages=result.moved,
        restored_bytes=result.restored_bytes,
        question=None if subject.tokenizer is None else QUESTION.strip(),
        answer=subject.decode(host.tokens),
        failures=[],
        storage_run=runs[-1],
        storage_equals_device=torch.equal(from_storage, from_device),
        stored_bytes=stored_bytes,
    )
    return replace(report, failures=list(_failures(report, result.answers, hit)))


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _failures(report: DemoReport, answers: list[_Answer], hit: int) -> Iterator[str]:
    if (allowed := report.allowed_error) is None:
        yield "plain transformers' log-probabilities are not finite"
    matches = Match(0, 0), Match(hit, hit), Match(hit, 0), Match(hit, 0)
    runs = *report.runs, report.storage_run
    for run, answer, expected in zip(runs, answers, matches, strict=True):
        if answer.hit != expected:
            yield f"the {run.tier} run had {answer.hit}, not {expected}"
        if run.max_logprob_error is None:
            yield f"the {run.tier} run's log-probabilities are not finite"
        elif allowed is not None and run.max_logprob_error > allowed:
            yield (
                f"the {run.tier} run's error of {run.max_logprob_error:.1e} is over the "
                f"{allowed:.1e} that this machine's rounding allows"
            )
    if report.overwritten_pages < report.document_pages:
        yield f"traffic overwrote only {report.overwritten_pages} of {report.document_pages} pages"
    if not report.restored_kv_equal:
        yield "the restored KV differs from what was on the device"
    if not report.host_equals_device:
        yield "the host hit differs from the device hit"
    if not report.storage_equals_device:
        yield "the storage hit differs from the device hit"


def _request_tokens(subject: Subject) -> int:
    return math.ceil((len(subject.prompt) + subject.new_tokens) / PAGE_SIZE) * PAGE_SIZE


def _small_cache(subject: Subject, storage: Storage | None = None) -> PrefixCache:
    """Returns a cache whose host holds a few requests, and whose device holds only one."""
    model, tokens = subject.model, _request_tokens(subject)
    layout = layout_from_config(model.config, page_size=PAGE_SIZE, dtype=model.dtype)
    device, host = {}, 64 * 2**20
    for component, page_bytes in zip(layout.components, layout.page_bytes, strict=True):
        if component.buffers:
            window = component.window or tokens
            device[component.name] = min(tokens, window + DEFAULT_CHUNK + PAGE_SIZE)
            host += 3 * layout.pages_for(device[component.name]) * page_bytes
    return cache_for(
        model, page_size=PAGE_SIZE, device_tokens=device, host_memory=host, storage=storage
    )


def _after_a_restart(subject: Subject) -> tuple[_Answer, int]:
    """Answers with a cache that has only an earlier one's folder, and counts the bytes read."""
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            with _small_cache(subject, Storage(folder, model=subject.name)) as cache:
                answer = _answer(subject, cache)
    return answer, cache.stats().storage_read_bytes


def _round(subject: Subject, cache: PrefixCache) -> _Round:
    answers = [_answer(subject, cache), _answer(subject, cache)]
    before = _Footprint(cache, subject.prompt)
    for i in range(_MAX_TRAFFIC):
        _traffic(subject, cache, f"traffic {i}")
        if (overwritten := before.overwritten()) == before.count:
            break
    restored = cache.stats().restore_bytes
    answers.append(_answer(subject, cache))
    cache.synchronize()
    restored = cache.stats().restore_bytes - restored
    after = _Footprint(cache, subject.prompt)
    moved, equal = before.moved(after), before.has_same_bytes(after)
    return _Round(answers, before.count, overwritten, moved, restored, equal)


def _traffic(subject: Subject, cache: PrefixCache, name: str) -> None:
    """Serves two other prompts, which together fill the device.

    Asking the first again changes which is evicted first. In the plain order, the free list
    would hand the document its old slots back, and hide a stale translation.
    """
    vocabulary = subject.model.config.get_text_config(decoder=True).vocab_size
    tokens = random_tokens(vocabulary, _request_tokens(subject), name)
    half = len(tokens) // PAGE_SIZE // 2 * PAGE_SIZE
    for prompt in (tokens[:half], tokens[half:], tokens[:half]):
        inputs = subject.inputs(prompt)
        generate(subject.model, cache, **inputs, max_new_tokens=1, namespace=Namespace(salt=name))


class _Clock:
    """A streamer for `generate`, which hands it the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        tokens.cpu()  # This waits for the GPU.
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Only the first token is timed."""


def _answer(subject: Subject, cache: PrefixCache) -> _Answer:
    inputs, clock = subject.inputs(subject.prompt), _Clock()
    hits: list[Match] = []
    cache.synchronize()
    if cache.device.type == "cuda":
        torch.cuda.synchronize(cache.device)
    gc.disable()  # With transformers loaded, one full collection takes longer than a hit.
    try:
        start = time.perf_counter()
        output = generate(
            subject.model,
            cache,
            **inputs,
            max_new_tokens=subject.new_tokens,
            return_dict_in_generate=True,
            output_logits=True,
            streamer=clock,
            on_hit=hits.append,
        )
    finally:
        gc.enable()
    tokens = tuple(output.sequences[0, len(subject.prompt) :].tolist())
    return _Answer(hits[0], (clock.times[1] - start) * 1e3, tokens, torch.cat(output.logits).cpu())


class _Footprint:
    """The device pages that a hit on the prompt reads, and every layer's KV in them."""

    def __init__(self, cache: PrefixCache, prompt: list[int]) -> None:
        self._tables: list[torch.Tensor] = []
        self._kv: list[list[tuple[torch.Tensor, torch.Tensor]]] = []
        with cache.acquire(prompt, chunk=1) as lease:
            step = cache.prepare([(lease, prompt[lease.hit :][:1])])
            for c, component in enumerate(cache.layout.components):
                layers = sorted({buffer.layer for buffer in component.buffers})
                if pages := [step.pages(layer) for layer in layers]:
                    first = cache.layout.first_page(c, lease.hit)
                    table = pages[0].table[0, first : lease.hit // PAGE_SIZE].long()
                    self._tables.append(table)
                    self._kv.append([(pool, pool[table]) for p in pages for pool in p.kv])
            step.cancel()
        self.count = sum(map(len, self._tables))

    def overwritten(self) -> int:
        """Counts the pages whose content has since changed in every layer."""
        count = 0
        for table, kv in zip(self._tables, self._kv, strict=True):
            changed = [(pool[table] != old).flatten(1).any(1) for pool, old in kv]
            count += int(torch.stack(changed).all(0).sum())
        return count

    def has_same_bytes(self, later: _Footprint) -> bool:
        return all(map(torch.equal, self._bytes(), later._bytes()))

    def moved(self, later: _Footprint) -> int:
        pairs = zip(self._tables, later._tables, strict=True)
        return sum(int((old != new).sum()) for old, new in pairs if old.shape == new.shape)

    def _bytes(self) -> list[torch.Tensor]:
        return [kv.view(torch.uint8) for component in self._kv for _, kv in component]
