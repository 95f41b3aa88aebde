"""SGLang's `master_server_address`, as Mooncake's client gets it."""

import json

import pytest

from hiradix._storage.backend import StorageBackend
from hiradix.integrations.sglang._storage_options import read_options


@pytest.mark.stores
@pytest.mark.parametrize("address", ["127.0.0.1:7", "etcd://127.0.0.1:2379;127.0.0.1:2380"])
def test_the_address_arrives_whole(address):
    storage, _ = read_options("mooncake", json.dumps({"master_server_address": address}))
    store = StorageBackend.of(storage).make_store()
    assert store._options["master_server_addr"] == address
