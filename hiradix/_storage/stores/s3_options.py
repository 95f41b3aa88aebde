"""Turns an `s3://` URL and the environment into the arguments of obstore's client."""

from __future__ import annotations

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from hiradix._storage.store import Unusable

_KEYS = "access_key_id", "secret_access_key"
# With none of these, obstore would ask the machine's metadata service, whoever answers there.
_CREDENTIALS = (
    _KEYS,
    ("web_identity_token_file", "role_arn"),
    ("container_credentials_relative_uri",),
    ("container_credentials_full_uri", "container_authorization_token_file"),
)
_OPTIONS = (
    "endpoint",
    "region",
    "session_token",
    "instance_credentials",
    "ca_file",
    "virtual_hosted_style_request",
    "server_side_encryption",
    "sse_kms_key_id",
    "disable_bulk_delete",
)
_ENDPOINTS = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d+)?(/[\w./-]*)?", re.I | re.A)


def client_arguments(url: str, timeout: float) -> dict[str, Any]:
    """The arguments of `S3Store`. Raises `Unusable`, with no value in its text."""
    parts = urlsplit(url)
    bucket = parts.netloc.rpartition("@")[2]
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or parts.fragment:
        raise Unusable("its URL must be s3://bucket[/prefix], with any server in ?endpoint=")
    # A token may have a +, which is no space.
    config = dict(parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True))
    if not config.keys() <= set(_OPTIONS):
        raise Unusable(f"its URL has an option other than {', '.join(_OPTIONS)}")
    if parts.username or parts.password:
        config |= zip(
            _KEYS, (unquote(parts.username or ""), unquote(parts.password or "")), strict=True
        )
    client: dict[str, Any] = dict.fromkeys(("timeout", "connect_timeout"), timedelta(0, timeout))
    if "ca_file" in config:
        client["root_certificate"] = Path(config.pop("ca_file")).read_bytes()
    _require_credentials(config, config.pop("instance_credentials", "") == "true")
    endpoint = config.pop("endpoint", next(filter(None, map(os.getenv, _ENDPOINTS)), None))
    if endpoint is not None:
        if not _ENDPOINT.fullmatch(endpoint) or urlsplit(endpoint).port == 0:
            raise Unusable("its endpoint must be http[s]://host[:port]")
        config["aws_endpoint_url_s3"] = endpoint  # Of the names for it, this one wins.
        client["allow_http"] = endpoint.lower().startswith("http:")
    for name in (*_KEYS, "session_token", "region"):  # obstore panics over a bad header.
        if not re.fullmatch("[!-~]*", config.get(name, os.getenv(f"AWS_{name.upper()}", ""))):
            raise Unusable(f"its {name} has a space, a line break or another stray character")
    return {
        "bucket": bucket,
        "prefix": f"{unquote(parts.path).strip('/')}/hiradix".lstrip("/"),
        # Objects have a checksum of their own, and a signed one takes most of a write's CPU time.
        "config": config | {"unsigned_payload": True},
        "client_options": client,
        # A request that has timed out is too old to be tried again.
        "retry_config": {"max_retries": 3, "retry_timeout": timedelta(0, timeout / 4)},
    }


def _require_credentials(config: dict[str, str], of_instance: bool) -> None:
    def given(name: str) -> bool:
        return bool(config.get(name, os.getenv(f"AWS_{name.upper()}")))

    if not (of_instance or any(all(map(given, names)) for names in _CREDENTIALS)):
        raise Unusable(
            "it has no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_WEB_IDENTITY_TOKEN_FILE and AWS_ROLE_ARN, or add ?instance_credentials=true to "
            "use the role of this EC2 instance"
        )
