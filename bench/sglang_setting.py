"""The servers that sglang_compare.py starts, the sizes of its workloads, and the memory needed."""

from dataclasses import dataclass, field, replace

from sglang_server import HIRADIX

VOCABULARY = 32000

# At Gemma-3-4B's widths in bf16.
_LAYER_WEIGHTS, _EMBEDDING, _KV_ROW = 189e6, VOCABULARY * 2560 * 2, 4096
# Allowances: a CUDA context with its libraries; activations and graphs for each token of a
# chunk; and a server's three processes.
_CONTEXT, _CHUNK_TOKEN, _PROCESSES = 1.5e9, 250e3, 5e9


@dataclass(frozen=True)
class Launch:
    """One server. Of every six layers, five are SWA."""

    layers: int
    window: int
    page: int
    full_tokens: int
    swa_ratio: float
    chunk: int
    running: int
    host_ratio: float
    flags: str
    env: dict[str, str] = field(default_factory=dict)
    hiradix: bool = False

    @property
    def model(self):
        return f"gemma-{self.layers}-layers-window-{self.window}"

    @property
    def line(self):
        host = f"--enable-hierarchical-cache --hicache-ratio {self.host_ratio}"
        return (
            f"--page-size {self.page} --max-total-tokens {self.full_tokens} "
            f"--swa-full-tokens-ratio {self.swa_ratio} --chunked-prefill-size {self.chunk} "
            f"--max-running-requests {self.running} {self.flags} "
            f"{host if self.host_ratio else ''} {HIRADIX if self.hiradix else ''}"
        )

    @property
    def gpu_bytes(self):
        weights = self.layers * _LAYER_WEIGHTS + _EMBEDDING
        return weights + self.pool_bytes + _CONTEXT + self.chunk * _CHUNK_TOKEN

    @property
    def host_bytes(self):
        return self.host_ratio * self.pool_bytes + _PROCESSES

    @property
    def pool_bytes(self):
        full = self.layers // 6
        return self.full_tokens * (full + (self.layers - full) * self.swa_ratio) * _KV_ROW


def _flags(decode, prefill, more=""):
    """Each captured size lengthens the start.

    SGLang sizes its pools from the memory that is free less a share of what was free earlier.
    That share is small here, so that servers which start together get the pools they ask for.
    """
    return (
        "--attention-backend triton --context-length 40000 --mem-fraction-static 0.97 "
        f"--cuda-graph-bs-decode {decode} --cuda-graph-bs-prefill {prefill} {more}"
    )


@dataclass(frozen=True)
class Setting:
    main: Launch = Launch(
        layers=34,
        window=1024,
        page=64,
        full_tokens=57344,
        swa_ratio=0.875,
        chunk=8192,
        running=64,
        host_ratio=2,
        flags=_flags("1 8 16 32 48 64", "64 512 1024 2048 4096 6144 8192"),
    )
    prefix: int = 32768
    """Two of these overflow the device, and three fit the host."""
    prompt: int = 512
    answer: int = 128
    repeats: int = 4

    shared: Launch = Launch(
        layers=6,
        window=1024,
        page=1,
        full_tokens=196608,
        swa_ratio=0.875,
        chunk=8192,
        running=256,
        host_ratio=2,
        flags=_flags("1 32 64 128 192 256", "256 1024 2048 4096 8192"),
    )
    """Few layers, so that the GPU's time does not hide the scheduler's."""
    shared_prompt: int = 8192
    shared_question: tuple[int, int] = (16, 400)
    shared_answer: tuple[int, int] = (8, 64)
    shared_requests: int = 1024

    soak: Launch = Launch(
        layers=6,
        window=1024,
        page=16,
        full_tokens=32768,
        swa_ratio=0.75,
        chunk=4096,
        running=16,
        host_ratio=2,
        flags=_flags("1 4 16", "256 1024 4096", "--enable-metrics"),
        env={"HIRADIX_VERIFY": "raise"},
        hiradix=True,
    )
    soak_seconds: float = 120
    soak_opening: tuple[int, int] = (1000, 3000)

    trace: Launch = Launch(
        layers=12,
        window=1024 // 8,
        page=64 // 8,
        full_tokens=1_048_576 // 8,
        swa_ratio=0.25,
        chunk=8192 // 8,
        running=8,
        host_ratio=4,
        flags=_flags("1 2 4 8", "16 64 128 256 384 512 768 1024", "--enable-metrics"),
        env={"HIRADIX_PACK": "off"},  # So that equal host bytes hold equally many tokens.
    )
    """The reference setting of docs/hit-rates.md, with every length divided by `divisor`."""
    divisor: int = 8
    trace_requests: int = 1500
    trace_answer: int = 8

    @property
    def launches(self):
        main = self.main
        return {
            "canary": self.soak,
            "hicache_trace": self.trace,
            "hiradix_trace": replace(self.trace, hiradix=True),
            "hicache_64": main,
            "hiradix_64": replace(main, hiradix=True),
            "stock_64": replace(main, host_ratio=0),
            "hiradix_1": replace(main, page=1, hiradix=True),
            "stock_1": replace(main, page=1, host_ratio=0),
            "stock_shared": replace(self.shared, host_ratio=0),
            "hiradix_shared": replace(self.shared, host_ratio=0, hiradix=True),
            "hicache_shared_host": self.shared,
            "hiradix_shared_host": replace(self.shared, hiradix=True),
        }
