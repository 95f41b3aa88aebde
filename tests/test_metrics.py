import os
import subprocess
import sys

import pytest
import torch
from prometheus_client import CollectorRegistry, generate_latest, multiprocess
from prometheus_client.parser import text_string_to_metric_families

from hiradix import InvalidArgumentError, Layout, PrefixCache
from hiradix.metrics import Collector

LAYOUT = Layout.for_attention([None, 8], kv_heads=1, head_dim=4, dtype="float32", page_size=4)
PAGE_BYTES = 2 * 4 * 4 * 4


def serve(cache, prompt):
    with cache.acquire(prompt) as lease:
        step = cache.prepare([(lease, prompt[lease.hit :])])
        kv = torch.ones(len(prompt) - lease.hit, 1, 4)
        for layer in range(2):
            step.write(layer, kv, kv)
        step.commit()


def used_cache():
    """One prompt of 17 tokens: cold, from the device, and from the host."""
    cache = PrefixCache(LAYOUT, device="cpu", device_tokens=64, host_memory="64KiB")
    for turn in range(3):
        if turn == 2:
            cache.evict_device()
        serve(cache, list(range(17)))
    cache.synchronize()
    return cache


def scrape(registry):
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def registry_of(*collectors):
    registry = CollectorRegistry(auto_describe=True)
    for collector in collectors:
        registry.register(collector)
    return registry


def test_hits_copies_and_occupancy():
    samples = scrape(registry_of(Collector(used_cache())))
    assert samples["hiradix_prompt_tokens_total",] == 51
    assert samples["hiradix_hit_tokens_total", "device"] == 16
    assert samples["hiradix_hit_tokens_total", "host"] == 16
    assert samples["hiradix_miss_tokens_total", "unseen"] == 19
    assert samples["hiradix_copy_bytes_total", "restore"] == (4 + 2) * PAGE_BYTES
    assert samples["hiradix_copy_seconds_total", "restore"] > 0
    assert samples["hiradix_device_tokens", "full", "evictable"] == 16
    assert samples["hiradix_device_tokens", "full", "free"] == 48
    assert sum(v for key, v in samples.items() if key[0] == "hiradix_host_bytes") == 65536


def test_misses_have_their_reasons():
    cache = PrefixCache(LAYOUT, device="cpu", device_tokens=64)
    registry = registry_of(Collector(cache))
    serve(cache, list(range(33)))
    cache.evict_device(24, "swa")  # All but the last window.
    serve(cache, [*range(16), 99])
    cache.evict_device()
    serve(cache, list(range(33)))
    samples = scrape(registry)
    assert samples["hiradix_miss_tokens_total", "window"] == 16
    assert samples["hiradix_miss_tokens_total", "evicted"] == 32
    assert samples["hiradix_miss_tokens_total", "unseen"] == 33 + 1 + 1


def test_label_values_stay_text():
    name = 'a"} 1\nhiradix_requests_total{model="b\\'
    samples = scrape(registry_of(Collector(used_cache(), {"model": name})))
    assert [key for key in samples if key[0] == "hiradix_requests_total"] == [
        ("hiradix_requests_total", name)
    ]


@pytest.mark.parametrize("name", ["tier", "a b", "__x", "", 3])
def test_bad_label_names(name):
    with pytest.raises(InvalidArgumentError, match=repr(name)):
        Collector(used_cache(), {name: "x"})


def test_a_closed_cache_keeps_its_counts():
    cache = used_cache()
    registry = registry_of(Collector(cache))
    cache.close()
    assert scrape(registry)["hiradix_requests_total",] == 3


def test_a_worker_process_publishes_the_same_samples(tmp_path):
    script = """
from hiradix.metrics import Publisher
from test_metrics import serve, used_cache
cache = used_cache()
publisher = Publisher(cache, {"rank": 0})
serve(cache, list(range(30)))
cache.synchronize()
publisher.update()
publisher.update()
"""
    env = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | env, check=True, timeout=120)
    published = scrape(registry_of(multiprocess.MultiProcessCollector(None, tmp_path)))
    cache = used_cache()
    serve(cache, list(range(30)))
    cache.synchronize()
    expected = scrape(registry_of(Collector(cache, {"rank": 0})))
    assert published.keys() == expected.keys()
    assert all(published[key] == expected[key] for key in expected if "seconds" not in key[0])


def test_a_missing_extra_is_named():
    code = (
        "import sys; sys.modules['prometheus_client'] = None\n"
        "try: import hiradix.metrics\n"
        "except ImportError as error: print(error)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'hiradix[metrics]'" in done.stdout
