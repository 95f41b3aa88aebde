"""Version 1, as docs/storage.md has it. If one of these fails, users' stores no longer open."""

import hashlib
import json
import struct

import numpy as np
import pytest
import torch
import xxhash
from stored import A, files, hit_after_restart, stored_cache, write
from support import kv_bytes, packable_layout, serve

from hiradix import Buffer, Component, Layout, Media, Namespace
from hiradix.integrations._weights import digest


def sha(*pieces):
    return hashlib.sha256(b"".join(pieces)).digest()


def test_objects_that_were_made_from_the_manual_are_hit(tmp_path):
    full, swa = Buffer(0, "kv", (16,), "float32"), Buffer(1, "kv", (16,), "float32")
    layout = Layout([Component("full", [full]), Component("swa", [swa], 8)], 4)
    namespace = Namespace("salt", b"id", [Media(300, "cat")])
    components = [
        [[name, window, False, False, 16, False], [[layer, "kv", [16], "float32", 1, False]]]
        for layer, (name, window) in enumerate([("full", None), ("swa", 8)])
    ]
    fingerprint = sha(json.dumps(["m", 4, [1, 0], [0, 1, 1], components]).encode())
    digests = {0: sha(b"(sb4:saltb2:id)")}
    for start, end, media in ((0, 256, b""), (256, 400, b"(i300;sb3:cat)")):
        tokens = np.array(A[start:end], "<i8").tobytes()
        digests[end] = sha(digests[start], b"(i%d;(%b))" % (end, media), tokens)
    (folder := tmp_path / "hiradix" / "objects").mkdir(parents=True)
    for component, start, end in ((0, 0, 256), (0, 256, 400), (1, 392, 400), (-1, 256, 256)):
        name = sha(fingerprint, digests[end], struct.pack("<3q", component, start // 4, end // 4))
        name = name[:24] + sha(b"sb4:salt")[:4] + sha(b"b2:id")[:4]
        rows = kv_bytes(swa if component else full, A[:400], namespace)[start:end]
        body = rows.reshape((end - start) // 4, 16, 16).transpose(0, 1).numpy().tobytes()
        rest = struct.pack("<I32sIIQ4x", 1, name, 0, (end - start) // 4, 16 * bool(body)) + body
        (folder / name.hex()).write_bytes(b"hiradix\0" + xxhash.xxh3_128_digest(rest) + rest)
    made = {file.name: file.read_bytes() for file in files(tmp_path)}
    assert hit_after_restart(tmp_path, A[:401], namespace, layout=layout) == 400

    with stored_cache(tmp_path / "ours", layout) as cache:
        serve(cache, A[:401], namespace)
    assert {file.name: file.read_bytes() for file in files(tmp_path / "ours")} == made


@pytest.mark.parametrize(
    ("verify", "expected"), [("off", "0638796e28ca0c6f"), ("log", "accdf13a1cef6825")]
)
def test_packed_objects_have_these_bytes_whatever_lay_on_the_host(
    tmp_path, device, verify, expected
):
    options = {"layout": packable_layout(), "pack": True, "host": "16MiB", "verify": verify}
    with stored_cache(tmp_path, device=device, **options) as cache:
        cache._context.runtime.executor.memory.host.bytes.random_()
        serve(cache, A[:301])
    assert sha(*(file.read_bytes() for file in sorted(files(tmp_path)))).hex()[:16] == expected
    assert write(tmp_path, A[:301], **options).storage_writes == 0


def test_weights_have_this_digest(device):
    weights = torch.arange(3 << 20, dtype=torch.int32, device=device).view(3, -1)
    assert digest([weights, weights.t(), weights.to(torch.uint8)]).hex()[:16] == "3b57baaef5ca4e63"
