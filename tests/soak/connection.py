"""A client of all four ports. It is thin, as it shares the cores with the server."""

import json

import aiohttp
import grpc
from tritonclient.grpc import service_pb2 as messages
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from tests.soak.expectations import CallError

KEY = "soak"
SERVICE = "/inference.GRPCInferenceService/"
_STATUS_OF_CODE = {
    "INVALID_ARGUMENT": 400,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "INTERNAL": 500,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
}


def infer_request(model, tensors):
    request = messages.ModelInferRequest(model_name=model)
    for name, tensor in tensors.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(tensor.dtype), shape=tensor.shape)
        raw = serialize_byte_tensor(tensor).item() if tensor.dtype == object else tensor.tobytes()
        request.raw_input_contents.append(raw)
    return request.SerializeToString()


def _headers(key):
    return {"Authorization": f"Bearer {key}", "triton-access-token": key, "Content-Type": "application/json"}


def _metadata(key):
    return [("triton-grpc-protocol-triton-access-token", key)]


def _call_error(error):
    return CallError(_STATUS_OF_CODE.get(error.code().name, error.code().name), error.details())


class Connection:
    """Every method raises `CallError` for an error that the server sends."""

    def __init__(self, ports):
        self.ports = ports
        self._grpc = grpc.aio.insecure_channel(f"127.0.0.1:{ports.grpc}")
        # A small buffer, so that a reader that stalls really holds up the sender.
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=2**15,
            timeout=aiohttp.ClientTimeout(),
        )

    async def close(self):
        await self._http.close()
        await self._grpc.close()

    async def fetch(self, port, path, body=None, key=KEY):
        """A GET, or with a body a POST."""
        async with self._request(port, path, body, key) as response:
            reply = await response.read()
        if response.status != 200:
            raise CallError(response.status, reply.decode())
        return reply

    async def json(self, port, path, body=None):
        return json.loads(await self.fetch(port, path, body))

    async def delete(self, port, path):
        async with self._request(port, path, None, KEY, "DELETE") as response:
            response.raise_for_status()

    async def metrics(self):
        lines = (await self.fetch("metrics", "/metrics")).decode().splitlines()
        pairs = (line.removeprefix("tideloop_").split() for line in lines if line.startswith("tideloop_"))
        return {name: float(value) for name, value in pairs}

    async def events(self, port, path, body, before_reading):
        async with self._request(port, path, body, KEY) as response:
            if response.status != 200:
                raise CallError(response.status, await response.text())
            await before_reading()
            rest = b""
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for event in (json.loads(line[5:]) for line in lines if line.startswith(b"data: {")):
                    if "error" in event:
                        raise CallError(None, json.dumps(event["error"]))
                    yield event

    async def grpc(self, request, method="ModelInfer", key=KEY):
        try:
            reply = await self._grpc.unary_unary(SERVICE + method)(request, metadata=_metadata(key))
        except grpc.aio.AioRpcError as error:
            raise _call_error(error) from None
        return messages.ModelInferResponse.FromString(reply)

    async def grpc_stream(self, request, before_reading):
        call = self._grpc.stream_stream(SERVICE + "ModelStreamInfer")(iter([request]), metadata=_metadata(KEY))
        try:
            await before_reading()
            async for data in call:
                reply = messages.ModelStreamInferResponse.FromString(data)
                if reply.error_message:
                    raise CallError(None, reply.error_message)
                yield reply.infer_response
        except grpc.aio.AioRpcError as error:
            raise _call_error(error) from None
        finally:
            call.cancel()

    def _request(self, port, path, body, key, method=None):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        url = f"http://127.0.0.1:{getattr(self.ports, port)}{path}"
        return self._http.request(method or ("GET" if body is None else "POST"), url, data=data, headers=_headers(key))
