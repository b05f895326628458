"""Keeps credentials out of everything that is printed or stored."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

_HIDDEN = "***"
# A password may have a slash in it, which a port has only at its end. Before an @ with no colon
# stands a token, except in the schemes that name a user or a container there.
_LOGIN = re.compile(
    r"(?<=://)[^\s/:\[]*:(?!\d+/)\S*(?=@)"
    r"|(?:(?<=s3://)|(?<=s3a://)|(?<=gs://))[^\s/:]*:\S*(?=@)"  # these have no port
    r"|(?:(?<=https://)|(?<=http://)|(?<=s3://)|(?<=gs://))[^\s/@]+(?=@)",
    re.IGNORECASE,
)
_QUERY = re.compile(r"(https?://[^\s?]*\?|://[^\s?]*\?(?=[^\s/?=]*=))[^\s'\"]+", re.IGNORECASE)
_SECRET_NAME = re.compile(r"key|secret|token|passw|credential|connection_string|auth", re.I)
_SIGNED = re.compile(r"((?:credential|signature|bearer|sig|token)[=: ]\s*)[^\s,&'\"]{8,}", re.I)
_SHORTEST_SECRET = 6


def without_logins(text: str) -> str:
    """`text`, with the passwords and the query strings of its URLs hidden."""
    return _QUERY.sub(rf"\1{_HIDDEN}", _LOGIN.sub(_HIDDEN, text)) if "://" in text else text


def scrubbed(text: str, settings: Mapping[str, Any]) -> str:
    """A driver's words, without signatures or any secret of its settings or the environment."""
    for secret in sorted({*_secrets(settings), *_secrets(os.environ)}, key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    return _SIGNED.sub(rf"\1{_HIDDEN}", without_logins(text))


def _secrets(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
            yield from [value] if _SECRET_NAME.search(str(name)) else []
