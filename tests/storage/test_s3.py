"""S3, on SeaweedFS. A relay in front of it shows each request, and can answer in its place."""

import http.client
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from contextlib import closing
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
import seaweed
from seaweed import BUCKET, KEY, SECRET, s3_url
from stored import (
    A,
    B,
    eventually,
    fetch_and_serve,
    hit_after_restart,
    opened,
    read_object,
    stored_cache,
    write,
)
from stores import free_port
from support import assert_idle, prompt, serve

from hiradix import StorageError
from hiradix._storage.backend import StorageBackend
from hiradix._storage.round_trip import round_trip
from hiradix._storage.stores import by_tenant

pytestmark = pytest.mark.stores

NAMES = [f"{index:048x}{'a' * 8}{'b' * 8}" for index in range(20)]
NAME = NAMES[0]


class Relay(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), Relayed)
        self.target, self.requests, self.url = target, [], s3_url(self.server_port)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.answer = lambda request: None  # It may return a status and a body.

    def take(self):
        """Count the requests since the last call, by method."""
        requests, self.requests = self.requests, []
        return Counter(request.command for request in requests)


class Relayed(BaseHTTPRequestHandler):
    def relay(self):
        self.server.requests.append(self)
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if answer := self.server.answer(self):
            (status, body), headers = answer, []
        else:
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as server:
                server.request(self.command, self.path, sent, dict(self.headers))
                reply = server.getresponse()
                status, headers, body = reply.status, reply.getheaders(), reply.read()
        self.send_response_only(status)
        for name, value in headers:
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = relay


@pytest.fixture
def relay(s3_server, monkeypatch):
    with opened(s3_server.url) as store:
        store.clear()
    with Relay(s3_server.port) as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        # If the client ever looked for an instance's credentials, it would be here.
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def put(store, names, data=b"x"):
    (buffer,) = store.buffers([len(data)])
    buffer.data[: len(data)] = data
    assert store.put([(name, buffer, len(data)) for name in names], ())


def complaint(url, **options):
    with pytest.raises(StorageError) as caught:
        round_trip(StorageBackend(url, model="m", **options))
    return "".join(traceback.format_exception(caught.value))


def test_a_prompt_of_128_spans_costs_few_requests_besides_its_bytes(relay):
    tokens, sizes = prompt(1, 32769), {"full": 33_000, "swa": 33_000, "host": "8MiB"}
    with stored_cache(relay.url, storage={"timeout": 60}, **sizes) as cache:
        relay.take()
        assert cache.prefetch(tokens).wait(60)
        assert relay.take() == {"HEAD": 13}
        serve(cache, tokens)
        assert_idle(cache)
        assert relay.take() == {"HEAD": 2 * 130, "PUT": 130}  # With a window and a mark.
    with stored_cache(relay.url, storage={"timeout": 60}, **sizes) as cache:
        relay.take()
        assert cache.prefetch(tokens).wait(60)
        assert relay.take() == {"HEAD": 21, "GET": 129}
        assert serve(cache, tokens).storage_hit == 32768
        assert_idle(cache)
        assert relay.take() == {"HEAD": 4}


def test_the_requests_of_a_call_are_in_flight_together(relay):
    together = threading.Barrier(len(NAMES), timeout=8)

    def wait_for_the_others(request):
        together.wait()

    relay.answer = wait_for_the_others
    with opened(relay.url) as store:
        put(store, NAMES)
        assert all(store.exists(NAMES))
        assert store.get(NAMES, store.buffers([1] * len(NAMES))) == [1] * len(NAMES)


def test_a_large_object_goes_in_one_request_whose_body_is_not_signed(relay):
    with opened(relay.url) as store:
        put(store, [NAME], bytes(20 << 20))
    (request,) = relay.requests
    assert request.headers["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD"
    assert request.path == f"/{BUCKET}/hiradix/aaaaaaaa/bbbbbbbb/{NAME}"


@pytest.mark.parametrize(
    ("ending", "listed", "left"),
    [
        ("11111111????????", "hiradix/11111111/", {"22222222aaaaaaaa", "22222222bbbbbbbb"}),
        ("????????bbbbbbbb", "hiradix/*/bbbbbbbb/", {"11111111aaaaaaaa", "22222222aaaaaaaa"}),
    ],
)
def test_a_deletion_lists_only_its_own_objects(relay, ending, listed, left):
    with opened(relay.url) as store:
        tags = "11111111aaaaaaaa", "22222222aaaaaaaa", "22222222bbbbbbbb"
        put(store, ["0" * 48 + end for end in tags])
        store.clear(ending)
        queries = [parse_qs(urlsplit(request.path).query) for request in relay.requests]
        prefixes = {q["prefix"][0] for q in queries if "prefix" in q and "delimiter" not in q}
        assert prefixes and all(fnmatch(prefix, listed) for prefix in prefixes)
        assert {item.name[-16:] for item in store.scan()} == left


def test_prefixes_keep_stores_apart_and_other_keys_stay(s3_server, relay):
    first, second = (s3_url(s3_server.port, f"{BUCKET}/{place}") for place in ("a/b%20c/", "a"))
    write(first, A)
    (bucket := seaweed.client(s3_server.port)).put("a/hiradix/notes", b"mine")
    assert hit_after_restart(second, A) == 0
    with opened(second) as store:
        store.clear()
    assert hit_after_restart(first, A) == 600
    assert bucket.head("a/hiradix/notes") and len(bucket.list("a/b c/hiradix").collect()) == 5


def test_a_missing_bucket_and_wrong_credentials_are_named(s3_server, relay, caplog):
    assert "NoSuchBucket" in complaint(s3_url(s3_server.port, "no-such-bucket"))
    said = complaint(wrong := s3_url(s3_server.port, secret="hunter2"))
    assert "SignatureDoesNotMatch" in said
    assert "Connection refused" in complaint(s3_url(free_port()))
    assert write(wrong, A).storage_errors
    assert "SignatureDoesNotMatch" in caplog.text and "hunter2" not in said + caplog.text


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""},
        {"AWS_ACCESS_KEY_ID": KEY},
        {"AWS_ROLE_ARN": "dummy"},
        {"AWS_WEB_IDENTITY_TOKEN_FILE": "dummy"},
        {"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "dummy"},
        {"AWS_PROFILE": "dummy"},
    ],
)
def test_without_credentials_it_is_refused_before_any_request(relay, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    url = f"s3://{BUCKET}?endpoint={relay.endpoint}"
    for option in ("", "&instance_credentials=false"):
        with pytest.raises(StorageError, match="no credentials"):
            stored_cache(url + option)
    assert not relay.requests


def test_the_instances_credentials_are_an_opt_in_and_opening_asks_nobody(relay):
    with opened(f"s3://{BUCKET}?endpoint={relay.endpoint}&instance_credentials=true"):
        assert not relay.requests


def test_the_usual_variables_serve_and_the_url_wins_over_them(relay, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
    write(f"s3://{BUCKET}", A)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{free_port()}")
    assert hit_after_restart(relay.url, A) == 600


def test_a_web_identity_is_used_and_its_token_is_in_no_error(relay, monkeypatch, tmp_path):
    (token := tmp_path / "token").write_text("hunter2")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(token))
    monkeypatch.setenv("AWS_ROLE_ARN", "dummy")
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"https://127.0.0.1:{free_port()}")
    said = complaint(f"s3://{BUCKET}?endpoint={relay.endpoint}")
    assert "POST" in said and "Connection refused" in said
    assert "hunter2" not in said and not relay.requests


def test_a_token_that_the_server_quotes_is_in_no_error(relay, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter2")
    body = b"<Error><Code>ExpiredToken</Code><Token-0>hunter2</Token-0></Error>"
    relay.answer = lambda request: (400, body)
    assert "ExpiredToken" in (said := complaint(relay.url)) and "hunter2" not in said
    assert relay.requests[0].headers["x-amz-security-token"] == "hunter2"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (BUCKET, "127.0.0.1:9000/bucket", "any server in .endpoint="),
        ("http://", "", r"endpoint must be http\[s\]"),
        ("127.0.0.1:", "127.0.0.1:99", "Port out of range"),
        ("?", "?hunter2&", "option other than endpoint, region"),
        ("?", "?disable_bulk_delete=perhaps&", "as boolean"),
        ("?", "?ca_file=/no/such/file&", "No such file"),
        ("word@", "hunter2%0A@", "secret_access_key has a space, a line break"),
        (f"{KEY}:", ":", "no credentials"),
        (BUCKET, f"{BUCKET}/a/../b", r"\.\."),
    ],
)
def test_a_bad_url_is_refused(relay, old, new, cause):
    with pytest.raises(StorageError, match=cause) as caught:
        stored_cache(relay.url.replace(old, new))
    assert "hunter2" not in str(caught.value) and not relay.requests


def test_a_busy_server_is_asked_again_but_not_without_end(relay):
    answers = iter([(503, b"")])
    relay.answer = lambda request: next(answers, None)
    with closing(StorageBackend(relay.url, model="m", timeout=60).make_store()) as store:
        assert store.exists([NAME]) == [False] and relay.take() == {"HEAD": 2}
        relay.answer = lambda request: (503, b"")
        with pytest.raises(StorageError, match="503"):
            store.exists([NAME])
    assert relay.take() == {"HEAD": 4}


def test_a_request_that_times_out_ends_its_call(relay):
    ended = threading.Event()
    relay.answer = lambda request: ended.wait(60) and (500, b"")
    store = StorageBackend(relay.url, model="m", timeout=0.3).make_store()
    with pytest.raises(StorageError, match="TimedOut"):
        store.exists(NAMES * 50)
    assert relay.take()["HEAD"] <= 32
    relay.handle_error = lambda *_: None  # Nobody takes the late answers.
    ended.set()


def test_a_frozen_server_costs_only_hits_and_is_used_again(s3_server, relay):
    write(s3_server.url, A, B)
    with stored_cache(s3_server.url, storage={"timeout": 1}) as cache:
        s3_server.send(signal.SIGSTOP)
        try:
            assert fetch_and_serve(cache, A) == 0
        finally:
            s3_server.send(signal.SIGCONT)
        eventually(lambda: cache.prefetch(B).wait() and cache.match(B).hit == 600)
        assert serve(cache, B).storage_hit == 600
        assert_idle(cache)


def test_a_process_can_exit_with_requests_in_flight(s3_server):
    program = f"""
import threading
from hiradix._storage.backend import StorageBackend
store, asked = StorageBackend({s3_server.url!r}, model="m").make_store(), threading.Event()
def ask():
    while store.exists({NAMES!r}):
        asked.set()
for _ in range(3):
    threading.Thread(target=ask, daemon=True).start()
assert asked.wait(60)
"""
    for _ in range(3):
        ended = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
        assert (ended.returncode, ended.stderr) == (0, b"")


def test_closing_ends_its_threads(relay):
    before = set(threading.enumerate())
    with opened(relay.url) as store:
        store.exists(NAMES)
        assert set(threading.enumerate()) - before
    eventually(lambda: set(threading.enumerate()) <= before)


@pytest.fixture
def later(monkeypatch):
    """Sets how far the stores' clock is ahead."""

    class Clock:
        ahead = 0

        def time(self):
            return time.time() + self.ahead

    monkeypatch.setattr(by_tenant, "time", clock := Clock())
    return clock


def test_an_old_object_in_use_is_renewed_by_a_signed_copy_without_its_bytes(relay, later):
    with opened(relay.url) as store:
        put(store, NAMES[:2], b"kept")
        written = max(item.used for item in store.scan())
        time.sleep(1.1)
        later.ahead, _ = 4000, relay.take()
        assert store.touch(NAMES[1:3]) == [True, False]
        (copy,) = [request.headers for request in relay.requests if request.command == "PUT"]
        assert "x-amz-metadata-directive" in copy["authorization"]
        assert not int(copy.get("content-length", 0))
        assert [item.name for item in store.scan() if item.used > written] == [NAMES[1]]
        assert read_object(store, NAMES[1]) == b"kept"


def test_a_server_that_refuses_to_renew_still_takes_new_objects(relay, later, caplog):
    write(relay.url, A)
    later.ahead = 4000
    relay.answer = lambda request: "x-amz-copy-source" in request.headers and (400, b"")
    assert write(relay.url, A + B).storage_drops == 0
    assert caplog.text.count("could not be renewed") == 1
    assert hit_after_restart(relay.url, A + B) == 1200


def test_a_bucket_that_keeps_versions_is_a_problem_and_no_deletion_succeeds(s3_server, relay):
    s3_server.shell("s3.bucket.create -name versions\ns3.bucket.versioning -name versions -enable")
    with opened(s3_url(s3_server.port, "versions")) as store:
        put(store, [NAME])
        assert "without versioning" in store.problems()[0]
        with pytest.raises(StorageError, match="without versioning"):
            store.clear()
