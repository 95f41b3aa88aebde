"""Which Valkey servers hiradix talks to."""

import subprocess

import pytest
import stores
from stored import A, fetch_and_serve, hit_after_restart, opened, stored_cache, write

from hiradix import Namespace, StorageError
from hiradix._storage.backend import StorageBackend
from hiradix._storage.round_trip import round_trip

pytestmark = pytest.mark.stores


def tls_server(folder, name):
    """Its certificate is for `name`, and is its own authority."""
    key, certificate, port = folder / "key.pem", folder / "certificate.pem", stores.free_port()
    request = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=kv"]
    outputs = ["-addext", f"subjectAltName={name}", "-keyout", key, "-out", certificate]
    subprocess.run([*request, *outputs], check=True, capture_output=True)
    files = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    daemon = stores.valkey("--tls-port", port, *files)
    login = daemon.url.removeprefix("valkey").rpartition(":")[0]
    daemon.url = f"valkeys{login}:{port}?ssl_ca_certs={certificate}"
    return daemon


def test_a_certificate_for_the_host_works(tmp_path):
    with tls_server(tmp_path, "IP:127.0.0.1") as daemon:
        write(daemon.url, A)
        assert hit_after_restart(daemon.url, A) == 600


def test_a_certificate_for_another_host_is_refused_unless_the_url_says_otherwise(tmp_path):
    with tls_server(tmp_path, "DNS:elsewhere.invalid") as daemon:
        with pytest.raises(StorageError, match="IP address mismatch"):
            round_trip(StorageBackend(daemon.url, model="m"))
        for option in ("ssl_check_hostname=false", "ssl_cert_reqs=none"):
            assert round_trip(StorageBackend(f"{daemon.url}&{option}", model="m"))[1] == []


@pytest.mark.parametrize(
    ("start", "name"), [(stores.cluster_node, "Valkey Cluster"), (stores.sentinel, "Sentinel")]
)
def test_a_server_that_lacks_some_keys_is_refused_by_name(tmp_path, start, name):
    with start(tmp_path) as daemon:
        with pytest.raises(StorageError, match=name):
            stored_cache(daemon.url)
        with pytest.raises(StorageError, match=name):
            round_trip(StorageBackend(daemon.url, model="m"))
        daemon.stop()
        with stored_cache(daemon.url) as cache, opened(daemon.url) as store:
            daemon.start()
            assert fetch_and_serve(cache, A) == 0
            for _ in range(2):  # A refused connection must not be used the next time.
                with pytest.raises(StorageError, match=name):
                    cache.flush(namespace=Namespace("tenant"))
                with pytest.raises(StorageError, match=name):
                    store.clear()


def test_a_replica_cannot_be_cleared(tmp_path):
    with stores.valkey() as primary:
        follow = ["--replicaof", "127.0.0.1", primary.port, "--dir", tmp_path]
        with (
            stores.valkey(*follow) as replica,
            opened(replica.url) as store,
            pytest.raises(StorageError, match="it is a replica"),
        ):
            store.clear()
