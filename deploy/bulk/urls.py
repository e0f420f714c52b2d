"""A job's servers, from the ways in which people write them. Raises `ValueError`."""

from contextlib import suppress

from yarl import URL

from deploy.triton_client.address import TritonAddress


def parse_base_url(text: str) -> URL:
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError as error:
        raise ValueError(f"base_url {text!r} is not a URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or url.user:
        raise ValueError("base_url must be like http://HOST:PORT/v1, with no user name; for gRPC, use triton_url")
    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return url.with_path(path if url.path != "/" else "/v1", keep_query=True)


def parse_triton_url(text: str) -> TritonAddress:
    with suppress(ValueError):
        if (address := TritonAddress.parse(text if "://" in text else f"grpc://{text}")).scheme == "grpc":
            return address
    raise ValueError(f"triton_url must be the HOST:PORT of Triton's gRPC, such as 127.0.0.1:8001, got {text!r}")
