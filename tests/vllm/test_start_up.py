"""What the connector refuses before the server runs."""

import functools
from types import SimpleNamespace

import psutil
import pytest
from fake_model import FakeWorker
from scheduled import WINDOW, Engine, configure, layer
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import HiddenStateCacheSpec, KVCacheGroup

from hiradix import HostMemoryError, InvalidArgumentError, UnsupportedError
from hiradix.integrations.vllm._groups import groups_of, places_of
from hiradix.integrations.vllm._options import parse_options

EXTRACTS = SimpleNamespace(
    method="extract_hidden_states", speculator_config=SimpleNamespace(num_hash_lookahead_tokens=0)
)


def create(config, cache):
    return KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)


def test_sleep_mode():
    config, _ = configure()
    config._verify_kv_transfer_compat()
    config.model_config.enable_sleep_mode = True
    with pytest.raises(ValueError, match="HiradixConnector does not support sleep mode"):
        config._verify_kv_transfer_compat()


@pytest.mark.parametrize(
    ("path", "value", "name"),
    [
        ("kv_transfer_config.kv_role", "kv_producer", "kv_role 'kv_producer'"),
        ("cache_config.enable_prefix_caching", False, "without prefix caching"),
        ("device_config.device_type", "xpu", "the device xpu"),
        ("attention_config.hisparse_config", object(), "HiSparse"),
        ("parallel_config.distributed_executor_backend", "external_launcher", "external_launcher"),
        ("parallel_config.enable_elastic_ep", True, "--enable-elastic-ep"),
        ("parallel_config.enable_fault_tolerance", True, "--enable-fault-tolerance"),
        ("speculative_config", EXTRACTS, "'extract_hidden"),
        ("aux_output_config", SimpleNamespace(enabled=True), "auxiliary outputs"),
        ("cache_config.use_replayssm", True, "drop --use-replayssm"),
        ("model_config.is_diffusion", True, "diffusion models"),
    ],
)
def test_options_of_the_server(path, value, name):
    config, cache = configure()
    *parents, last = path.split(".")
    parent = functools.reduce(getattr, parents, config)
    assert hasattr(parent, last)
    setattr(parent, last, value)
    with pytest.raises(UnsupportedError, match=name):
        create(config, cache)


def test_other_kinds_of_group_are_all_named_at_once():
    config, cache = configure()
    spec, sliding = layer(None).spec, managers.SlidingWindowManager
    others = [
        managers.DFlashSlidingWindowManager.layer_config(spec, sliding_window=WINDOW),
        managers.RSWAManager.layer_config(spec, rswa_window=64),
        sliding.layer_config(spec, sliding_window=WINDOW, bounded_replay=True),
        layer(None, HiddenStateCacheSpec),
    ]
    cache.kv_cache_groups += [KVCacheGroup.from_layers({"other": other}) for other in others]
    cache.global_kv_cache_groups = cache.kv_cache_groups
    with pytest.raises(UnsupportedError) as refusal:
        create(config, cache)
    for name in ("DFlash", "RSWA", "replayed", "HiddenState"):
        assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs the host memory"),
        ({"host_memory": "lots"}, "host_memory must be a size"),
        ({"host_memory": 1.5}, "host_memory must be an integer"),
        ({"host_memory": "1GiB", "cpu_bytes_to_use": 1}, r"has \['cpu_bytes_to_use'\]"),
        ({"host_memory": "1GiB", "verify": True}, "verify must be"),
        ({"host_memory": "1GiB", "pack": "off"}, "pack must be true or false"),
        ({"host_memory": 64}, "host_memory is 64 B, but one page of 16 tokens takes 96 KiB"),
    ],
)
def test_options_of_the_connector(options, message):
    config, cache = configure()
    config.kv_transfer_config.kv_connector_extra_config = options
    with pytest.raises(InvalidArgumentError, match=message):
        FakeWorker(config, cache, 0)


def test_a_layer_that_reads_anothers_kv_is_not_stored():
    config, cache = configure()
    before = groups_of(config, cache, places_of(cache))
    cache.kv_cache_groups[0].kv_cache_specs["model.layers.6.attn"] = layer(WINDOW).spec
    assert groups_of(config, cache, places_of(cache)) == before


def test_packing_is_on_for_a_gpu_unless_it_is_turned_off():
    size = {"host_memory": "1GiB"}
    cases = [(size, "cuda"), ({**size, "pack": False}, "cuda"), (size, "cpu")]
    assert [parse_options(*case).pack for case in cases] == [True, False, False]


def test_a_pipeline_does_not_pack():
    assert not parse_options({"host_memory": "1GiB"}, "cuda", stages=2).pack
    with pytest.raises(UnsupportedError, match=r'packing in a pipeline.*drop "pack"'):
        Engine(stages=[3, 3], pack=True)


def test_the_workers_of_one_machine_must_fit_together():
    config, cache = configure(host_memory=psutil.virtual_memory().total // 7)
    config.parallel_config.world_size = 8
    with pytest.raises(HostMemoryError, match="host_memory for 8 workers"):
        FakeWorker(config, cache, 0)
