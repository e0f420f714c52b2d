"""A Triton server's protocol, host and port."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from deploy.settings import HOST_PATTERN

DEFAULT_PORTS = {"http": 8000, "grpc": 8001}
_HOST_AND_PORT = re.compile(rf"({HOST_PATTERN}|\[[0-9A-Fa-f:.]+\])(:[0-9]+)?")


@dataclass(frozen=True)
class TritonAddress:
    scheme: str
    host_and_port: str

    @classmethod
    def parse(cls, url: str) -> Self:
        expected = f"the URL must look like http://HOST:PORT or grpc://HOST:PORT, got {url!r}"
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port
        except ValueError:
            raise ValueError(expected) from None
        has_more = parts.path.strip("/") or parts.query or parts.fragment
        if parts.scheme not in DEFAULT_PORTS or not _HOST_AND_PORT.fullmatch(parts.netloc) or port == 0 or has_more:
            raise ValueError(expected)
        return cls(parts.scheme, parts.netloc if port else f"{parts.netloc}:{DEFAULT_PORTS[parts.scheme]}")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host_and_port}"
