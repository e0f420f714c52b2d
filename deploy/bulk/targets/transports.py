"""Two ways to post a request to an OpenAI-compatible server. Neither pool limits the connections."""

import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import aiohttp
import httpx2
import openai
from yarl import URL

from deploy.bulk.targets.reply import Reply

CONNECT_SECONDS = 30.0
# Below the 5 s after which common servers close an idle connection, perhaps just as it is reused.
_KEEP_ALIVE_SECONDS = 4.0
CONNECT_ERRORS = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
)
TRANSFER_ERRORS = (aiohttp.ClientError, httpx2.HTTPError, OSError)

Post = Callable[[URL, bytes, dict[str, str]], Awaitable[Reply]]  # takes the body and the headers


def request_headers(client: openai.AsyncOpenAI, has_key: bool) -> dict[str, str]:
    """The SDK's own, which take in `OPENAI_ORG_ID` and the like."""
    headers = {name: value for name, value in client.default_headers.items() if isinstance(value, str)}
    wanted = {name: value for name, value in headers.items() if not name.startswith("X-Stainless")}
    if not has_key and wanted.get("Authorization") == client.auth_headers["Authorization"]:
        del wanted["Authorization"]
    return {**client.auth_headers, **wanted} if has_key else wanted


@asynccontextmanager
async def aiohttp_post(base_url: URL) -> AsyncIterator[Post]:
    """Beneath the SDK, whose work for a request costs several times what aiohttp's does."""
    # Looked up once: aiohttp's trust_env would do it for each request, on a thread.
    is_direct = urllib.request.proxy_bypass(base_url.host or "")
    proxy = None if is_direct else urllib.request.getproxies().get(base_url.scheme)

    async def post(url: URL, body: bytes, headers: dict[str, str]) -> Reply:
        async with session.post(url, data=body, headers=headers, proxy=proxy) as response:
            reply = Reply(url, response.status, response.headers)
            while data := await response.content.readany():
                reply.feed(data)
        return reply

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        yield post


@asynccontextmanager
async def httpx_post(base_url: URL) -> AsyncIterator[Post]:
    async def post(url: URL, body: bytes, headers: dict[str, str]) -> Reply:
        async with client.stream("POST", str(url), content=body, headers=headers) as response:
            reply = Reply(url, response.status_code, response.headers)
            async for data in response.aiter_bytes():
                reply.feed(data)
        return reply

    async with openai.DefaultAsyncHttpxClient(
        limits=httpx2.Limits(
            max_connections=None, max_keepalive_connections=None, keepalive_expiry=_KEEP_ALIVE_SECONDS
        ),
        timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
    ) as client:
        yield post
