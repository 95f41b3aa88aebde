import pytest
import seaweed
import stores

SERVERS = {"valkey": "valkey_server", "mooncake": "mooncake_master", "s3": "s3_server"}


@pytest.fixture(scope="session")
def valkey_server():
    with stores.valkey() as daemon:
        yield daemon


@pytest.fixture(scope="session")
def mooncake_master():
    with stores.mooncake() as daemon:
        yield daemon


@pytest.fixture(scope="session")
def s3_server():
    with seaweed.seaweed() as daemon:
        yield daemon


@pytest.fixture(
    params=["folder", "shared", *(pytest.param(kind, marks=pytest.mark.stores) for kind in SERVERS)]
)
def url(request, tmp_path):
    """Of an empty store."""
    if request.param not in SERVERS:
        return f"{'shared://' if request.param == 'shared' else ''}{tmp_path}/store"
    from stored import opened

    daemon = request.getfixturevalue(SERVERS[request.param])
    with opened(daemon.url) as store:
        store.clear()
    return daemon.url
