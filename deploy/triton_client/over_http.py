"""Triton's HTTP protocol, in JSON. `tritonclient.http` is avoided, as even its asyncio client imports gevent."""

import json
import os
from typing import Any
from urllib.parse import quote

import aiohttp
from aiohttp.http_exceptions import LineTooLong

from deploy.settings import TRITON_KEY_HEADER
from deploy.triton_client.client import DATATYPES, Replies, TritonClient, Values

MAX_REPLY_BYTES = 512 * 2**20
_NO_TRITON = "something else answers there"


class HttpClient(TritonClient):
    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={TRITON_KEY_HEADER: self.api_key} if self.api_key else {},
            timeout=aiohttp.ClientTimeout(connect=self.timeout, sock_read=self.timeout),
            read_bufsize=MAX_REPLY_BYTES // 2,  # a line may be twice this long
        )

    async def infer(self, **inputs: Any) -> str:
        tensors = [
            {"name": name, "shape": [1, 1], "datatype": DATATYPES[type(value)], "data": [value]}
            for name, value in inputs.items()
        ]
        body = {"inputs": tensors, "outputs": [{"name": "outputs"}]}
        match [reply async for reply in self._post(f"{self.model_name}/infer", body)]:
            case [{"outputs": [{"data": [str(text)]}]}]:
                return text
        raise self._unreachable(_NO_TRITON)

    async def aclose(self) -> None:
        await self._session.close()

    def _stream(self, model: str, inputs: Values, request_id: str) -> Replies:
        return self._post(f"{model}/generate_stream", inputs)

    async def _post(self, route: str, body: Values) -> Replies:
        """A plain reply is one line of JSON, and so is each event of a stream."""
        url = f"{self.address}/v2/models/{quote(route)}"
        try:
            async with self._session.post(url, json=body, allow_redirects=False) as response:
                async for line in response.content:
                    match json.loads(line.removeprefix(b"data:").decode(errors="replace").strip() or "null"):
                        case {"error": str(reason)}:
                            raise self._refusal(reason)
                        case {"model_name": _} as reply:
                            yield reply
                        case dict():
                            raise self._unreachable(_NO_TRITON)
                response.raise_for_status()
        except TimeoutError:
            raise self._refusal(f"no answer within {self.timeout:g} s") from None
        except LineTooLong:
            raise self._refusal(f"the reply is longer than {MAX_REPLY_BYTES:,} bytes") from None
        except (aiohttp.ClientResponseError, ValueError):  # its text is that reply, which may be binary
            raise self._unreachable(_NO_TRITON) from None
        except (aiohttp.ClientError, OSError) as error:
            code = getattr(error, "errno", None) or 0
            raise self._unreachable(os.strerror(code) if code > 0 else str(error)) from None
