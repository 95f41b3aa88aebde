"""The request with which an operator deletes a tenant, which is the same under every server."""

import json

from hiradix._base.errors import InvalidArgumentError


def salt_in(body: bytes) -> str:
    """Return the salt that a request's body names. An error never quotes it, as it is a secret."""
    try:
        match json.loads(body):
            case {"cache_salt": str(salt), **others} if salt.encode() and not others:
                return salt
    except (ValueError, RecursionError):
        pass
    raise InvalidArgumentError(
        'the body must be the JSON {"cache_salt": "..."}, with some text and no other field'
    )
