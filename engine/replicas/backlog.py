"""Requests that no replica holds: new ones, and those whose replica died."""

from collections.abc import Sequence

from engine.replicas.proxy import ReplicaProxy
from engine.replicas.routing import marks_of, route
from engine.request import Request
from engine.scheduling.request_queue import RequestQueue

# A replica holds the batch that it runs, and the next. The rest waits here, for whichever is free first.
BATCHES_PER_REPLICA = 2


class Backlog:
    """Any request on a replica may be what killed it. Such suspects go on trial, one at a time on each replica,
    until they have a new token. So the one that kills again is found out, and takes no other down with it.
    """

    def __init__(self, max_batch_size: int) -> None:
        self._max_batch_size = max_batch_size
        self._new: RequestQueue[Request] = RequestQueue()
        self._bystanders: dict[Request, None] = {}  # their replica died, and another request got the blame
        self._suspects: dict[Request, None] = {}
        self._blamed: set[Request] = set()

    def add(self, request: Request) -> None:
        self._new.push(request, request.priority)

    def remove(self, request: Request) -> None:
        if request in self._new:
            self._new.remove(request)
        self._bystanders.pop(request, None)
        self._suspects.pop(request, None)
        self._blamed.discard(request)

    def take_all(self) -> list[Request]:
        requests = [*self._suspects, *self._bystanders, *(self._new.pop() for _ in range(len(self._new)))]
        for request in requests:
            self.remove(request)
        return requests

    def take_back(self, dead: ReplicaProxy) -> list[Request]:
        """Returns those that are blamed for the second time, which must fail."""
        # Replicas on one machine die together, and a request must not be blamed for each.
        arrived = [request for request, key in dead.keys.items() if key not in dead.in_transit]
        on_trial, killers = dead.on_trial, []
        blamed = {on_trial} if on_trial in arrived else set(arrived)
        for request in list(dead.keys):
            dead.forget(request)
            if request in blamed and request in self._blamed:
                killers.append(request)
            elif request in blamed or request is on_trial:
                self._blamed.add(request)
                self._suspects[request] = None
            else:
                self._bystanders[request] = None
        return killers

    def dispatch(self, replicas: Sequence[ReplicaProxy]) -> None:
        if not replicas:
            return
        while self._bystanders:
            request = _pop_first(self._bystanders)
            self._route(request, replicas).add(request, resumed=True)
        while self._suspects and (free := [replica for replica in replicas if replica.on_trial is None]):
            request = _pop_first(self._suspects)
            replica = self._route(request, free)
            replica.on_trial = request
            replica.add(request, resumed=True)
        while self._new and any(replica.load < BATCHES_PER_REPLICA * self._max_batch_size for replica in replicas):
            request = self._new.pop()
            self._route(request, replicas).add(request)

    def _route(self, request: Request, replicas: Sequence[ReplicaProxy]) -> ReplicaProxy:
        return route(replicas, marks_of(request.token_ids, request.params.prompt_cache_key), self._max_batch_size)


def _pop_first(requests: dict[Request, None]) -> Request:
    first = next(iter(requests))
    del requests[first]
    return first
