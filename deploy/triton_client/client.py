"""What a client offers over either protocol."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from deploy.errors import ServerError
from deploy.triton_client.address import DEFAULT_PORTS, TritonAddress

Values = dict[str, Any]  # by the name of a tensor, its one value
Replies = AsyncGenerator[Values, None]
DATATYPES = {str: "BYTES", bool: "BOOL", int: "INT64", float: "FP32"}


class CallError(ServerError):
    def __init__(self, message: str, reason: str, is_unavailable: bool = False) -> None:
        super().__init__(message)
        self.reason = reason  # in the words of the server or the library
        self.is_unavailable = is_unavailable


@dataclass
class TritonClient(ABC):
    """Belongs to the event loop that it was made on. A call that fails raises `CallError`."""

    address: TritonAddress
    model_name: str
    api_key: str | None
    timeout: float | None

    @abstractmethod
    async def infer(self, **inputs: Any) -> str:
        """One prompt's answer in NeMo's unary format, which is also all that a stock PyTriton serves."""

    def generate(self, text: str, parameters: dict[str, Any], request_id: str = "", **switches: bool) -> Replies:
        """The replies of the `_generate` model. Closing them cancels the call. Only gRPC has a place for the id."""
        inputs = {"text_input": text, "sampling_parameters": json.dumps(parameters, default=str), **switches}
        return self._stream(f"{self.model_name}_generate", inputs, request_id)

    @abstractmethod
    async def aclose(self) -> None: ...

    @abstractmethod
    def _stream(self, model: str, inputs: Values, request_id: str) -> Replies: ...

    def _refusal(self, reason: str, is_unavailable: bool = False) -> CallError:
        return CallError(f"{self.address}: {reason}", reason, is_unavailable)

    def _unreachable(self, reason: str) -> CallError:
        ports = f"by default, it has http:// on port {DEFAULT_PORTS['http']} and grpc:// on {DEFAULT_PORTS['grpc']}"
        return CallError(f"cannot reach a Triton server at {self.address}: {reason} ({ports})", reason, True)
