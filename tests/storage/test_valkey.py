"""Which Valkey servers hiradix talks to, and how it lists and expires their objects."""

import contextlib
import subprocess
import time

import pytest
import stores
from stored import (
    A,
    eventually,
    fetch_and_serve,
    hit_after_restart,
    opened,
    read_object,
    replace_object,
    stored_cache,
    write,
)
from stores import ask

from hiradix import Namespace, StorageError
from hiradix._storage.backend import StorageBackend
from hiradix._storage.round_trip import round_trip

pytestmark = pytest.mark.stores

NAME = "ab" * 32
KEY = f"hiradix:{NAME}"


def trial(url):
    return round_trip(StorageBackend(url, model="m"))


def with_ttl(url, ttl):
    return contextlib.closing(StorageBackend(url, model="m", ttl=ttl).make_store())


def certificate(folder, name):
    """The files of a certificate for `name`, which is its own authority, and of its key."""
    files = folder / f"{name}.pem", folder / f"{name}.key"
    request = ["openssl", "req", "-x509", "-nodes", "-newkey", "ed25519", "-subj", f"/CN={name}"]
    outputs = ["-addext", f"subjectAltName={name}", "-out", files[0], "-keyout", files[1]]
    subprocess.run([*request, *outputs], check=True, capture_output=True)
    return files


@contextlib.contextmanager
def tls_servers(folder, mode, files):
    """Yields a URL, and a server with objects. Only a standalone one is named by the URL."""
    ports = []

    def tls():
        ports.append(stores.free_port())
        own = ["--tls-port", ports[-1], "--tls-auth-clients", "no"]
        return [*own, "--tls-cert-file", files[0], "--tls-key-file", files[1]]

    with contextlib.ExitStack() as stack:
        if mode == "cluster":
            last = stack.enter_context(stores.cluster(folder, tls)).nodes[-1]
        else:
            last = stack.enter_context(stores.valkey(*tls()))
        port, option = ports[0], ""
        if mode == "sentinel":
            words = tls()
            settings = [f"{k[2:]} {v}" for k, v in zip(words[::2], words[1::2], strict=True)]
            watch = f"sentinel monitor kv 127.0.0.1 {port} 1"
            stack.enter_context(stores.sentinel(folder, *settings, watch))
            port, option = ports[1], "sentinel=kv&"
        login = last.url.removeprefix("valkey").rpartition(":")[0]
        yield f"valkeys{login}:{port}?{option}ssl_ca_certs={folder}/both.pem", last


@pytest.mark.parametrize("mode", ["standalone", "cluster", "sentinel"])
def test_each_servers_certificate_must_be_for_its_host_unless_the_url_says_otherwise(
    tmp_path, mode
):
    right, wrong = (certificate(tmp_path, n) for n in ("IP:127.0.0.1", "DNS:elsewhere.invalid"))
    (tmp_path / "both.pem").write_text(right[0].read_text() + wrong[0].read_text())
    with tls_servers(tmp_path, mode, right) as (url, last):
        write(url, A)
        assert hit_after_restart(url, A) == 600
        ask(last, "CONFIG", "SET", "tls-cert-file", str(wrong[0]), "tls-key-file", str(wrong[1]))
        with pytest.raises(StorageError, match="IP address mismatch"):
            trial(url)
        for option in ("ssl_check_hostname=false", "ssl_cert_reqs=none"):
            assert trial(f"{url}&{option}").problems == []


def test_a_sentinels_own_certificate_must_be_for_its_host(tmp_path):
    wrong = certificate(tmp_path, "DNS:elsewhere.invalid")
    (tmp_path / "both.pem").write_text(wrong[0].read_text())
    with tls_servers(tmp_path, "sentinel", wrong) as (url, _):
        named = url.partition("@")[2].partition("?")[0]
        with pytest.raises(StorageError, match=f"{named}: .*IP address mismatch"):
            trial(url)


@pytest.mark.parametrize("login", ["", ":word@"])
def test_a_sentinel_without_the_name_of_a_service_is_refused(tmp_path, login):
    with stores.sentinel(tmp_path) as daemon:
        url, message = daemon.url.replace("//", f"//{login}"), r"Sentinel.*\?sentinel=NAME"
        with pytest.raises(StorageError, match=message):
            stored_cache(url)
        with pytest.raises(StorageError, match="no service 'other'"):
            trial(f"{url}?sentinel=other")
        daemon.stop()
        with stored_cache(url) as cache:
            daemon.start()
            assert fetch_and_serve(cache, A) == 0
            with pytest.raises(StorageError, match=message):
                cache.flush(namespace=Namespace("tenant"))


def test_a_sentinel_has_a_login_of_its_own(tmp_path, valkey_server):
    watch = f"sentinel monitor kv 127.0.0.1 {valkey_server.port} 1"
    user = "user asker on >other-word +sentinel|get-master-addr-by-name +sentinel|master"
    with stores.sentinel(tmp_path, watch, "user default off", user) as daemon:
        url = valkey_server.url.replace(f":{valkey_server.port}", f":{daemon.port}/3?sentinel=kv")
        url += "&sentinel_username=asker"
        write(f"{url}&sentinel_password=other-word", A)
        assert b"db3:keys=5" in ask(valkey_server, "INFO", "keyspace")
        with opened(f"{url}&sentinel_password=other-word") as store:
            store.clear()
        assert b"db3" not in ask(valkey_server, "INFO", "keyspace")
        with pytest.raises(StorageError, match="invalid username-password") as refusal:
            trial(f"{url}&sentinel_password=wrong-word")
        assert "wrong-word" not in str(refusal.value)


def test_a_standalone_server_is_no_sentinel_and_has_no_second_host(valkey_server):
    with pytest.raises(StorageError, match="is no Sentinel"):
        stored_cache(f"{valkey_server.url}?sentinel=kv&sentinel_password=s3cr%2Fet-word")
    with pytest.raises(StorageError, match="must be the only host"):
        stored_cache(stores.valkey_url(valkey_server, valkey_server))


def test_a_replica_cannot_be_cleared(tmp_path, valkey_server):
    with (
        stores.valkey("--replicaof", "127.0.0.1", valkey_server.port, "--dir", tmp_path) as replica,
        opened(replica.url) as store,
        pytest.raises(StorageError, match="it is a replica"),
    ):
        store.clear()


def test_a_full_server_has_no_room_and_can_be_cleared():
    with stores.valkey("--maxmemory-policy", "noeviction") as daemon, opened(daemon.url) as store:
        replace_object(store, NAME, b"old")
        ask(daemon, "CONFIG", "SET", "maxmemory", 1)
        assert not store.put([("cd" * 32, *store.buffers([9]), 9)], ())
        store.clear()
        assert ask(daemon, "DBSIZE") == 0


def age(daemon, seconds):
    """Give the object a last use so long ago, and no expiry."""
    ask(daemon, "RESTORE", KEY, 0, ask(daemon, "DUMP", KEY), "REPLACE", "IDLETIME", seconds)


def test_a_listing_has_the_last_use_and_is_none_itself():
    with stores.valkey() as daemon, opened(daemon.url) as store:
        others = {f"hiradix:{number:064x}": "x" * (number % 7) for number in range(2500)}
        ask(daemon, "MSET", "hiradix:other", "", *(x for pair in others.items() for x in pair))
        replace_object(store, NAME, b"12345")
        age(daemon, 5000)
        for _ in range(2):
            ((name, size, used),) = store.scan("b?b")
            assert (name, size) == (NAME, 5) and time.time() - used == pytest.approx(5000, abs=100)
        sizes = {f"hiradix:{item.name}": item.size for item in store.scan()}
        assert sizes == {KEY: 5} | {key: len(value) for key, value in others.items()}
        ask(daemon, "CONFIG", "SET", "maxmemory-policy", "allkeys-lfu")
        assert list(store.scan(NAME)) == [(NAME, 5, None)]


def test_put_and_touch_renew_a_ttl_and_a_cache_without_one_leaves_it(valkey_server):
    with with_ttl(valkey_server.url, 900) as store, opened(valkey_server.url) as endless:
        replace_object(store, NAME, b"bytes")
        assert 800 < ask(valkey_server, "TTL", KEY) <= 900
        ask(valkey_server, "EXPIRE", KEY, 300)
        assert endless.touch([NAME]) == [True] and read_object(endless, NAME) == b"bytes"
        assert endless.put([(NAME, *endless.buffers([9]), 9)], ())
        assert 0 < ask(valkey_server, "TTL", KEY) <= 300
        assert store.touch([NAME, "0" * 64]) == [True, False]
        assert 800 < ask(valkey_server, "TTL", KEY) <= 900
    with with_ttl(valkey_server.url, 0.05) as store:
        replace_object(store, NAME, b"bytes")
        eventually(lambda: not ask(valkey_server, "EXISTS", KEY))


@pytest.mark.parametrize("call", ["exists", "touch", "get"])
def test_what_a_cache_without_a_ttl_wrote_too_long_ago_is_missing_and_deleted(valkey_server, call):
    with with_ttl(valkey_server.url, 900) as store:
        replace_object(store, NAME, b"bytes")
        for seconds, kept in ((600, True), (1000, False)):
            age(valkey_server, seconds)
            found = read_object(store, NAME) if call == "get" else getattr(store, call)([NAME])[0]
            assert bool(found) == ask(valkey_server, "EXISTS", KEY) == kept
