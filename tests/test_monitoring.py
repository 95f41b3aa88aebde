"""The dashboard and the alert rules use series that exist, and Prometheus' own tool runs them."""

import json
import re
import shutil
import subprocess

import pytest
import torch
from monitored import DASHBOARD, FOLDER, RULES, lacking

from hiradix import Buffer, Component, Layout, PrefixCache
from hiradix.metrics import Collector

PROMTOOL = shutil.which("promtool") or shutil.which(
    FOLDER.parent / "build/promtool/usr/bin/promtool"
)
needs_promtool = pytest.mark.skipif(not PROMTOOL, reason="promtool is not installed")

# The labels of each process that exports, and how many replicas those are.
DEPLOYMENTS = {
    "library": ([{}], 1),
    "vllm": ([{"model_name": "m", "engine": engine} for engine in "01"], 2),
    "sglang": (
        [
            {"model_name": "m", "dp_rank": "0", "tp_rank": t, "pp_rank": p}
            for t in "01"
            for p in "01"
        ],
        1,
    ),
}
# For each second of a counter, or the value of a gauge. All else is 0.
HEALTHY = {
    "requests_total": 10,
    "prompt_tokens_total": 1000,
    "hit_tokens_total device": 400,
    "hit_tokens_total host": 200,
    "hit_tokens_total storage": 100,
    "miss_tokens_total unseen": 250,
    "miss_tokens_total evicted": 50,
    "copy_bytes_total restore": 4000,
    "copy_seconds_total restore": 0.5,
    "storage_operations_total lookup": 10,
    "storage_seconds_total lookup": 1,
    "host_bytes held": 10,
    "host_bytes evictable": 90,
    "storage_on": 1,
}
FAULTS = {
    "HiradixCanaryViolation": {"canary_violations_total": 0.001},
    "HiradixCopiesFail": {"failed_copies_total": 0.01},
    "HiradixRestarted": {"restarts_total": 0.01},
    "HiradixStorageOff": {"storage_on": 0},
    "HiradixStorageErrors": {"storage_errors_total": 0.1},
    "HiradixStorageDrops": {"storage_drops_total": 1},
    "HiradixStorageSlow": {"storage_seconds_total lookup": 10},
    "HiradixHostTierHeld": {"host_bytes evictable": 1},
    "HiradixEvictsTooSoon": {"miss_tokens_total evicted": 300},
}


@pytest.fixture(scope="module")
def samples():
    kv = Layout.for_attention([None], kv_heads=1, head_dim=8, dtype=torch.float32)
    state = Component("ssm", [Buffer(1, "h", (8,), torch.float32)], state=True)
    layout = Layout([*kv.components, state], page_size=kv.page_size)
    with PrefixCache(layout, device="cpu", device_tokens=64, device_states=4) as cache:
        return [sample for family in Collector(cache).collect() for sample in family.samples]


def test_each_series_and_label_exists(samples):
    """The servers add these labels, and a query must not need them."""
    assert lacking(samples) == {"model_name", "tp_rank", "pp_rank"}


@pytest.mark.parametrize(
    ("query", "wrong"),
    [
        ("hiradix_hits_total", "hiradix_hits_total"),
        ('hiradix_host_bytes{state="used"}', "state=used"),
        ("sum by (instance, tier) (hiradix_host_bytes)", "tier"),
        ("hiradix_host_bytes {{tier}}", "tier"),
        ("label_values(hiradix_host_bytes, tier)", "tier"),
    ],
)
def test_a_wrong_name_would_be_found(samples, query, wrong):
    assert lacking(samples, [query]) == {wrong}


def test_the_manual_has_each_alert():
    manual = (FOLDER.parent / "docs" / "operating.md").read_text()
    assert set(re.findall(r"`(Hiradix\w+)`", manual)) == {r["alert"] for r in RULES} == {*FAULTS}


def scraped(samples, processes, values):
    """Two hours of each process's series, as promtool takes them."""
    for sample in samples:
        value = values.get(" ".join([sample.name[len("hiradix_") :], *sample.labels.values()]), 0)
        steps = f"0+{value * 60}x120" if sample.name.endswith("_total") else f"{value}+0x120"
        for process in processes:
            labels = {"job": "llm", "instance": "a", **process, **sample.labels}
            text = ",".join(f'{name}="{value}"' for name, value in labels.items())
            yield {"series": f"{sample.name}{{{text}}}", "values": steps}


def evaluate(tmp_path, cases):
    """Each case has series, and the single value that each of its queries must give at the end."""
    tests = [
        {
            "interval": "1m",
            "input_series": list(series),
            "promql_expr_test": [
                {
                    "expr": query,
                    "eval_time": "2h",
                    "exp_samples": [{"labels": "{}", "value": value}],
                }
                for query, value in expected.items()
            ],
        }
        for series, expected in cases
    ]
    plan = {"rule_files": [str(FOLDER / "alerts.yml")], "evaluation_interval": "5m", "tests": tests}
    (file := tmp_path / "tests.yml").write_text(json.dumps(plan))
    promtool("test", "rules", file)


def promtool(*arguments):
    result = subprocess.run([PROMTOOL, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@needs_promtool
def test_promtool_accepts_the_rules():
    promtool("check", "rules", "--lint-fatal", FOLDER / "alerts.yml")


@needs_promtool
@pytest.mark.parametrize("deployment", DEPLOYMENTS)
def test_each_fault_fires_only_its_alert_once_for_each_replica(samples, tmp_path, deployment):
    processes, replicas = DEPLOYMENTS[deployment]
    without_storage = {name: value for name, value in HEALTHY.items() if "storage" not in name}
    cases = [
        (scraped(samples, processes, values), {"absent(ALERTS)": 1})
        for values in (HEALTHY, without_storage, {})
    ]
    for alert, fault in FAULTS.items():
        firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
        expected = {firing: replicas, "count(ALERTS)": replicas}
        cases.append((scraped(samples, processes, HEALTHY | fault), expected))
    evaluate(tmp_path, cases)


@needs_promtool
@pytest.mark.parametrize("deployment", DEPLOYMENTS)
def test_each_panel_has_data_and_counts_a_request_once(samples, tmp_path, deployment):
    processes, replicas = DEPLOYMENTS[deployment]
    totals = {
        "Hit rate": 0.7,
        "Tokens saved": 700 * 600 * replicas,
        "Storage off": 0,
        "Hit rate by tier": 0.7,
        "Misses by cause": 0.3,
        "Hit rate by instance": 0.7,
        "Host occupancy": 100 * len(processes),
        "Restore speed": 8000,
    }
    expected = {}
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            query = re.sub(r"\$\w+", ".*", re.sub(r"\$__\w+", "10m", target["expr"]))
            expected[f"count({query}) > bool 0"] = 1
            if (total := totals.pop(panel["title"], None)) is not None:
                expected[f"round(1000 * sum({query}))"] = round(1000 * total)
    assert not totals
    evaluate(tmp_path, [(scraped(samples, processes, HEALTHY), expected)])
