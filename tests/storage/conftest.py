import pytest
import stores


@pytest.fixture(scope="session")
def valkey_server():
    with stores.valkey() as daemon:
        yield daemon


@pytest.fixture(scope="session")
def mooncake_master():
    with stores.mooncake() as daemon:
        yield daemon


@pytest.fixture(
    params=["folder", *(pytest.param(k, marks=pytest.mark.stores) for k in ("valkey", "mooncake"))]
)
def url(request, tmp_path):
    """Of an empty store."""
    if request.param == "folder":
        return str(tmp_path / "store")
    from stored import opened

    daemon = request.getfixturevalue(
        {"valkey": "valkey_server"}.get(request.param, "mooncake_master")
    )
    with opened(daemon.url) as store:
        store.clear()
    return daemon.url
