"""OpenAI-compatible servers. Each request goes to the healthy one with the fewest in flight."""

import asyncio
import json
import logging
import os
import resource
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

import openai
from yarl import URL

from deploy.bulk.errors import BulkError, Cause, NotFound, Rejection, ServerFault
from deploy.bulk.formats.openai_batch import ROUTES
from deploy.bulk.generation import Generation
from deploy.bulk.options import Options
from deploy.bulk.requests import Body, Request
from deploy.bulk.targets import Target, find_api_key, transports
from deploy.bulk.targets.reply import failure
from deploy.bulk.urls import parse_base_url

_SPARE_FILES = 64
_COOLDOWN_SECONDS = {Cause.TRANSIENT: 1.0, Cause.REFUSED: 10.0, Cause.UNREACHABLE: 10.0}
_OFF = {
    "top_k": (-1, 0),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
}
_log = logging.getLogger(__name__)
_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


@dataclass
class _Server:
    post: transports.Post
    headers: dict[str, str]
    urls: dict[str, URL]  # by route
    in_flight: int = 0
    sent: int = 0
    # A server that fails at once has the fewest in flight, and would draw every request without a cooldown.
    cooldown_end: float = 0.0
    last_fault: Cause | None = None
    takes_off_value: dict[str, bool] = field(default_factory=dict)  # by field, once that is known

    async def ask(self, route: str, body: Body, request_id: str) -> Generation:
        """An "off" value overrides a model's default where the field is known, and is left out where it is not."""
        off = [name for name, values in _OFF.items() if name in body and body[name] in values]
        doubtful = {name for name in off if name not in self.takes_off_value}
        left_out = {name for name in off if self.takes_off_value.get(name) is False}
        while True:
            sent = {name: value for name, value in body.items() if name not in left_out} if left_out else body
            try:
                answer = await self._send(self.urls[route], sent, request_id)
                break
            except Rejection as rejection:
                if not (suspects := doubtful - left_out):
                    raise
                left_out |= {name for name in suspects if name in str(rejection)} or suspects
        for name in doubtful - self.takes_off_value.keys():
            self.takes_off_value[name] = name not in left_out
            if name in left_out:
                _log.warning(
                    "warning: %s refuses %s, which is off and is now left out", self.urls[route].origin(), name
                )
        return answer

    async def _send(self, url: URL, body: Body, request_id: str) -> Generation:
        try:
            reply = await self.post(url, _encode(body).encode(), {**self.headers, "X-Request-Id": request_id})
        except transports.CONNECT_ERRORS as error:
            cause = getattr(error, "strerror", None) or error
            raise ServerFault(f"cannot connect to {url.origin()}: {cause}", Cause.UNREACHABLE) from None
        except transports.TRANSFER_ERRORS as error:
            raise ServerFault(f"the connection to {url.origin()} broke: {type(error).__name__}: {error}") from None
        return reply.finish()

    def cool_down(self, cause: Cause) -> None:
        self.cooldown_end, self.last_fault = time.monotonic() + _COOLDOWN_SECONDS[cause], cause


class _Balancer:
    def __init__(self, servers: list[_Server], model: str | None) -> None:
        self._servers = servers
        self._model = model

    async def __call__(self, request: Request, request_id: str, is_retry: bool) -> Generation:
        server = self._choose(is_retry)
        server.in_flight += 1
        server.sent += 1
        body = {"model": self._model, **request.body, **({"model": request.adapter} if request.adapter else {})}
        try:
            answer = await server.ask(request.route, body, request_id)
        except ServerFault as fault:
            server.cool_down(fault.cause)
            if any(other.last_fault is not fault.cause for other in self._servers):
                fault.cause = Cause.TRANSIENT  # another server may take it
            elif isinstance(fault, NotFound) and body["model"] != self._model:
                raise Rejection(str(fault)) from None
            raise
        except asyncio.CancelledError:  # by the timeout
            server.cool_down(Cause.TRANSIENT)
            raise
        finally:
            server.in_flight -= 1
        server.cooldown_end, server.last_fault = 0.0, None
        return answer

    def _choose(self, is_retry: bool) -> _Server:
        # Only a first attempt is risked on a server whose cooldown is over but which has not answered since.
        now = 0.0 if is_retry else time.monotonic()
        return min(self._servers, key=lambda server: (max(server.cooldown_end, now), server.in_flight, server.sent))


@asynccontextmanager
async def connect(options: Options, in_flight: int, needs_model: bool) -> AsyncIterator[Target]:
    urls = [parse_base_url(text) for text in options.base_url]
    _raise_file_limit(in_flight, len(urls))
    key = find_api_key(options, "OPENAI_API_KEY")
    uses_aiohttp = options.transport == "aiohttp"
    open_transport = transports.aiohttp_post if uses_aiohttp else transports.httpx_post
    async with AsyncExitStack() as stack:
        client = openai.AsyncOpenAI(
            api_key=key or "none",
            max_retries=options.max_retries,
            timeout=min(options.timeout, transports.CONNECT_SECONDS),
            http_client=openai.DefaultAioHttpClient() if uses_aiohttp else openai.DefaultAsyncHttpxClient(),
        )
        await stack.enter_async_context(client)
        headers = transports.request_headers(client, has_key=bool(key))
        servers = []
        for url in urls:
            post = await stack.enter_async_context(open_transport(url))
            servers.append(_Server(post, headers, {route: (url / route).with_query(url.query) for route in ROUTES}))
        yield _Balancer(servers, options.model or (await _default_model(client, urls) if needs_model else None))


async def _default_model(client: openai.AsyncOpenAI, urls: list[URL]) -> str:
    for url in urls:
        base = str(url.with_query(None))
        try:
            page = await client.with_options(base_url=base, default_query=dict(url.query)).models.list()
            names = [model.id for model in page.data]
            is_ours = all(model.owned_by == "tideloop" for model in page.data)  # and so its default comes first
        except openai.APIStatusError as error:
            problem = str(failure(f"{base}/models", error.status_code, {}, error.response.content))
        except openai.APIConnectionError as error:
            problem = f"the server is down: cannot connect to {url.origin()}: {error.__cause__ or error}"
        except (openai.APIError, AttributeError, TypeError, ValueError):
            problem = f"{base}/models is not a list of models; name one with --model"
        else:
            if len(names) == 1 or (names and is_ours):
                return names[0]
            problem = f"choose a model with --model; the server has: {', '.join(names[:20]) or 'none'}"
    raise BulkError(problem)


def _raise_file_limit(in_flight: int, servers: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    others = len(os.listdir("/dev/fd")) + _SPARE_FILES
    if hard != resource.RLIM_INFINITY and hard < in_flight + others:
        raise BulkError(
            f"{in_flight} requests in flight need an open-file limit of {in_flight + others}, and the hard limit is "
            f"{hard}: raise it (ulimit -Hn), or lower --max_concurrent_requests"
        )
    wanted = in_flight * (servers + 1) + others  # idle and closing connections count too
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
        )
