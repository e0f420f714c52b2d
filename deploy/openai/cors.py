"""Lets the pages of chosen origins call the API from a browser."""

import re
from collections.abc import Sequence

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^\s/?#*,@]+")


def checked_origins(origins: Sequence[str]) -> list[str]:
    """As a browser sends them, since they are compared as text."""
    if isinstance(origins, str):
        raise ValueError(f"cors_origins must be a list, got {origins!r}")
    plain = [
        re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", each.lower().removesuffix("/")) for each in origins
    ]
    if bad := [given for given, origin in zip(origins, plain, strict=True) if not _ORIGIN.fullmatch(origin)]:
        raise ValueError(f"cors_origins must be origins such as https://example.com:3000, or *; got {bad[0]!r}")
    return plain


def allow_origins(app: FastAPI, origins: Sequence[str]) -> None:
    """Add it last, so that it is outside the gate: a preflight carries no key, and errors need the headers too."""
    if allowed := checked_origins(origins):
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allowed,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Retry-After"],
        )
