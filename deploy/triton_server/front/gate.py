"""Who may ask for what, and when: the rules that the HTTP and gRPC relays share."""

import contextlib
import enum
import heapq
import hmac
from collections.abc import Callable, Collection, Iterator
from http import HTTPStatus

from deploy.triton_server.dispatcher import Dispatcher
from deploy.triton_server.supervisor import Supervisor
from deploy.triton_server.upstream import Upstream
from triton_models.deployable import NonBlockingModel

MAX_HELD_BYTES = 2**30


class Refusal(Exception):
    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


class Access(enum.Enum):
    OPEN = enum.auto()
    INFERENCE = enum.auto()
    # These let a client map the server's memory and change its settings.
    ADMIN = enum.auto()
    # These would let a client run its own code.
    MODEL_CONTROL = enum.auto()


class Gate:
    def __init__(
        self,
        dispatcher: Dispatcher,
        supervisor: Supervisor,
        problem: Callable[[str | None], str | None],
        absent: Collection[str],
    ) -> None:
        self.dispatcher = dispatcher
        self.supervisor = supervisor
        self.settings = dispatcher.settings
        self.held_bytes = 0
        self._problem = problem
        self._absent = absent

    def check_access(self, access: Access, key: str, key_refusal: str) -> None:
        """`key_refusal` has Triton's own words, which clients look for."""
        if access is Access.MODEL_CONTROL:
            raise Refusal("this API is restricted: the server loads and unloads its own models", HTTPStatus.FORBIDDEN)
        if access is Access.ADMIN and not self.settings.admin_routes:
            raise Refusal(
                "this API is restricted: shared memory, trace, logging and the repository index are closed, "
                "whatever the key, unless the server is started with --triton_admin_routes",
                HTTPStatus.FORBIDDEN,
            )
        expected = self.settings.api_key
        if access is not Access.OPEN and expected and not hmac.compare_digest(key.encode(), expected.encode()):
            raise Refusal(key_refusal, HTTPStatus.FORBIDDEN)

    def _serves(self, model_name: str, version: str) -> bool:
        return model_name in self.dispatcher.models and version in ("", str(self.settings.triton_model_version))

    def unready_reason(self, model_name: str | None = None, version: str = "") -> str | None:
        """Answered here and not by Triton, which may have frozen."""
        if model_name is not None and not self._serves(model_name, version) and model_name not in self._absent:
            return "there is no model of that name and version"
        return self._problem(model_name) or self.supervisor.outage

    def triton(self) -> Upstream:
        if not self.supervisor.running:
            raise self._outage()
        return self.supervisor.upstream

    def triton_lost(self) -> Refusal:
        """For a request whose connection to Triton has broken."""
        self.supervisor.lost_a_request = True
        return self._outage()

    def _outage(self) -> Refusal:
        return Refusal(
            self.supervisor.outage or "Triton has stopped, and is restarting", HTTPStatus.SERVICE_UNAVAILABLE
        )

    async def admit(self, model_name: str) -> None:
        """Returns when a request for inference may go to Triton."""
        if problem := self._problem(model_name):
            raise Refusal(problem, HTTPStatus.SERVICE_UNAVAILABLE)
        # Triton gives up on a stub that takes no request for a second, so one that has paused is waited for here.
        if proxy := self.dispatcher.proxies.get(model_name):
            await proxy.ping()

    def model(self, name: str, version: str = "") -> NonBlockingModel:
        if name in self._absent:
            raise Refusal(str(self._problem(name)), HTTPStatus.SERVICE_UNAVAILABLE)
        if name not in self.dispatcher.models:
            names = ", ".join(self.dispatcher.models)
            message = f"Request for unknown model: {name[:200]!r} is not found; this server has {names}"
            raise Refusal(message, HTTPStatus.NOT_FOUND)
        if not self._serves(name, version):
            message = f"Request for unknown model: {name!r} version {version[:200]} is not found"
            raise Refusal(message, HTTPStatus.NOT_FOUND)
        return self.dispatcher.models[name]

    @contextlib.contextmanager
    def holding(self) -> Iterator["HeldBytes"]:
        held = HeldBytes(self)
        try:
            yield held
        finally:
            held.release_all()


class HeldBytes:
    """One call's share of the limit on the bytes of all open requests."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._sizes: list[int] = []

    def add(self, size: int) -> None:
        limit = max(MAX_HELD_BYTES, 2 * self._gate.settings.max_request_bytes)
        if self._gate.held_bytes + size > limit:
            message = f"the open requests would hold over {limit} bytes, which is the limit; retry later"
            raise Refusal(message, HTTPStatus.SERVICE_UNAVAILABLE)
        heapq.heappush(self._sizes, size)
        self._gate.held_bytes += size

    def release_one(self) -> None:
        """The smallest, since a stream's requests end in any order."""
        if self._sizes:
            self._gate.held_bytes -= heapq.heappop(self._sizes)

    def release_all(self) -> None:
        self._gate.held_bytes -= sum(self._sizes)
        self._sizes.clear()
