"""Requires PyTriton only where its wheels can be installed. No marker in pyproject.toml can ask for glibc's version."""

import platform
from collections.abc import Mapping
from typing import Any

_OLDEST_GLIBC = (2, 35)


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, list[str]]:
    library, version = platform.libc_ver()
    has_wheels = library == "glibc" and tuple(map(int, version.split(".")[:2])) >= _OLDEST_GLIBC
    return {"dependencies": list(project["optional-dependencies"]["pytriton"]) if has_wheels else []}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    """Keeps an installer from trusting what the sdist says, which holds for the machine that made it."""
    return {"dependencies": True}
