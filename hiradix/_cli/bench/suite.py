"""Runs every measurement of `hiradix bench`, and gathers the report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from hiradix._base.options import Verify
from hiradix._cli.bench.burst import measure_burst
from hiradix._cli.bench.kv import Sample
from hiradix._cli.bench.link import measure_link, measure_pinning, random_host_bytes
from hiradix._cli.bench.peers import measure_peers
from hiradix._cli.bench.restore import Case, RestoreBench
from hiradix._cli.bench.states import measure_states
from hiradix._transfer.executor import gpu_problems
from hiradix._transfer.host.memory import load_cupy, require_memory

ROW_BYTES = (256, 584, 1024, 2048)
PAGE_SIZES = (1, 16, 64)
_SMALL_BYTES = 1 << 20
_MIN_HOST_BYTES = 128 << 20
_PACKING = ("pack_ratio", "packed_pages", "overflowed_pages")


def run_suite(
    device: torch.device,
    size: int,
    row_bytes: Sequence[int],
    page_sizes: Sequence[int],
    repeats: int,
    sample: Sample,
) -> dict[str, Any]:
    host_bytes = max(4 * size, _MIN_HOST_BYTES)
    require_memory(host_bytes + size, "the benchmark's host memory")
    cases = [Case(size, row, page, host_bytes) for row in row_bytes for page in page_sizes]
    cases.append(Case(_SMALL_BYTES, 1024, 16, host_bytes))
    on_gpu = device.type == "cuda"
    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name(device) if on_gpu else "cpu",
        "torch": torch.__version__,
        "host_bytes": host_bytes,
        "data": {"raw": "random bits", "packed": sample.source},
        "pinning": measure_pinning(host_bytes, device) if on_gpu and load_cupy()[0] else None,
        "cases": [],
    }
    host = random_host_bytes(size, device)
    # Each of the torch path's many kernels would wait for a GEMM, and outlast them all.
    gemms = on_gpu and not gpu_problems(device)

    def measure(
        case: Case, verify: Verify = "off", kv: torch.Tensor | None = None, *, gemms: bool = False
    ) -> dict[str, Any]:
        bench = RestoreBench(case, device, verify, None if kv is None else kv.to(device))
        with bench.cache:
            report.setdefault("engine", bench.copy_engine)
            found = bench.measure(repeats, gemms=gemms)
            return found if kv is None else found | bench.packing()

    def measure_packed(case: Case) -> dict[str, Any]:
        bf16, fp8 = measure(case, kv=sample.values, gemms=gemms), measure(case, kv=sample.as_fp8())
        return (
            {f"packed_{key}": bf16[key] for key in bf16 if key.endswith(("gbps", "ms"))}
            | {key: bf16[key] for key in _PACKING}
            | {f"fp8_{key}": fp8[key] for key in ("restore_gbps", "backup_gbps", *_PACKING)}
        )

    # The bar has no thread to refresh it, which would compete with what is being timed.
    console = Console(stderr=True)
    for case in track(cases, "Measuring", auto_refresh=False, console=console, transient=True):
        source = host[: case.bytes]
        link = measure_link(source, device)
        # The canary costs most where rows and pages are smallest, so the first row size shows it.
        canary = case.row_bytes == row_bytes[0] and case.bytes == size
        report["cases"].append(
            {
                "row_bytes": case.row_bytes,
                "page_size": case.page_size,
                "link_gbps": link.to_device_gbps,
                "link_to_host_gbps": link.to_host_gbps,
                **measure(case, gemms=gemms),
                **measure_packed(case),
                "canary_restore_gbps": measure(case, "raise")["restore_gbps"] if canary else None,
                "peers": measure_peers(source, device, case.row_bytes, case.page_size),
            }
        )
    link = measure_link(host, device)
    report["states"] = {"link_gbps": link.to_device_gbps, **measure_states(size, device, repeats)}
    report["burst"] = measure_burst(size, device, repeats)
    return report
