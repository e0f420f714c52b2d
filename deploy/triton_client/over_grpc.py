"""Triton's gRPC protocol, on which a cancel frees any request."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import MAX_GRPC_MESSAGE_SIZE, InferInput, InferRequestedOutput, InferResult
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from deploy.settings import TRITON_KEY_HEADER
from deploy.triton_client.client import DATATYPES, CallError, Replies, TritonClient, Values

# If a server ends a stream before the request is written, as for a wrong key, gRPC may say this in place of the reason.
_WRITE_FAILED = "Internal error from Core"
WRITE_ATTEMPTS = 20
_CHANNEL = [
    ("grpc.max_send_message_length", MAX_GRPC_MESSAGE_SIZE),
    ("grpc.max_receive_message_length", MAX_GRPC_MESSAGE_SIZE),
    ("grpc.max_reconnect_backoff_ms", 1000),  # so that a retry finds a server that has come back
]


class GrpcClient(TritonClient):
    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        self._client = InferenceServerClient(self.address.host_and_port, channel_args=_CHANNEL)
        self._headers = {f"triton-grpc-protocol-{TRITON_KEY_HEADER}": self.api_key} if self.api_key else {}

    async def infer(self, **inputs: Any) -> str:
        options = {"outputs": [InferRequestedOutput("outputs")], "client_timeout": self.timeout}
        try:
            result = await self._client.infer(self.model_name, _tensors(inputs, 2), headers=self._headers, **options)
        except InferenceServerException as error:
            raise self._failure(error.message()) from None
        return _values(result)["outputs"]

    async def readiness_problem(self, timeout: float) -> str | None:
        model = f"{self.model_name}_generate"
        try:
            is_ready = await self._client.is_model_ready(model, headers=self._headers, client_timeout=timeout)
        except InferenceServerException as error:
            return error.message()
        return None if is_ready else f"the model {model} is not ready, or does not exist; see --model"

    async def aclose(self) -> None:
        await self._client.close()

    async def _stream(self, model: str, inputs: Values, request_id: str) -> Replies:
        async def requests() -> AsyncIterator[dict[str, Any]]:
            yield {"model_name": model, "inputs": tensors, "request_id": request_id}

        tensors = _tensors(inputs, 1)
        for attempts_left in reversed(range(WRITE_ATTEMPTS)):
            responses = self._client.stream_infer(requests(), self.timeout, self._headers)
            try:
                async for result, refusal in responses:
                    if refusal is not None:
                        raise self._refusal(refusal.message())
                    yield _values(result)
                return
            except grpc.aio.AioRpcError as error:
                if error.details() != _WRITE_FAILED or not attempts_left:
                    raise self._failure(error.details() or "", error.code() is grpc.StatusCode.UNAVAILABLE) from None
            finally:
                responses.cancel()

    def _failure(self, reason: str, is_unavailable: bool = False) -> CallError:
        # By its text, since Triton gives a wrong key the same status as gRPC gives a failed connection.
        never_connected = reason.startswith("failed to connect")
        return self._unreachable(reason) if never_connected else self._refusal(reason, is_unavailable)


def _tensors(inputs: Values, rank: int) -> list[InferInput]:
    tensors = []
    for name, value in inputs.items():
        datatype = DATATYPES[type(value)]
        data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        array = np.array(data, triton_to_np_dtype(datatype), ndmin=rank)
        tensors.append(InferInput(name, array.shape, datatype).set_data_from_numpy(array))
    return tensors


def _values(result: InferResult) -> Values:
    values = {output.name: result.as_numpy(output.name).item(0) for output in result.get_response().outputs}
    return {name: each.decode(errors="replace") if isinstance(each, bytes) else each for name, each in values.items()}
