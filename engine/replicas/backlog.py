"""Routes the requests that no replica holds: new ones, and those whose replica died."""

from collections import OrderedDict
from collections.abc import Sequence

from engine.replicas.proxy import ReplicaProxy
from engine.request import Request
from engine.scheduling.request_queue import RequestQueue

# A replica holds the batch that it runs, and the next. The rest waits here, for whichever is free first.
BATCHES_PER_REPLICA = 2
SHORTEST_PREFIX = 64  # tokens


def prefix_hashes(request: Request) -> list[int]:
    """Of the first 64, 128, 256... tokens, and last of the key. A later one is the stronger tie."""
    tokens, cache_key = request.token_ids, request.params.prompt_cache_key
    hashes, length = [], SHORTEST_PREFIX
    while length <= len(tokens):
        hashes.append(hash((request.cache_salt, *tokens[:length])))
        length *= 2
    return hashes if cache_key is None else [*hashes, hash(cache_key)]


class Backlog:
    """Any request on a replica may be what crashed it. These are retried one at a time on each replica, each until
    it has a new token. So one that causes a second crash is identified, and no other fails with it.
    """

    def __init__(self, max_batch_size: int) -> None:
        self._max_batch_size = max_batch_size
        self._new: RequestQueue[Request] = RequestQueue()
        self._displaced: OrderedDict[Request, None] = OrderedDict()  # another request crashed their replica
        self._to_retry: OrderedDict[Request, None] = OrderedDict()
        self._blamed: set[Request] = set()

    def add(self, request: Request) -> None:
        self._new.push(request, request.priority)

    def remove(self, request: Request) -> None:
        if request in self._new:
            self._new.remove(request)
        self._displaced.pop(request, None)
        self._to_retry.pop(request, None)
        self._blamed.discard(request)

    def take_all(self) -> list[Request]:
        requests = [*self._to_retry, *self._displaced, *(self._new.pop() for _ in range(len(self._new)))]
        for request in requests:
            self.remove(request)
        return requests

    def take_back(self, dead: ReplicaProxy) -> list[Request]:
        """Returns those that are blamed for the second time, which must fail."""
        # Replicas on one machine die together, and a request must not be blamed for each.
        arrived = [request for request, key in dead.keys.items() if key not in dead.in_transit]
        retrying, failed = dead.retrying, []
        blamed = {retrying} if retrying in arrived else set(arrived)
        for request in list(dead.keys):
            dead.forget(request)
            if request in blamed and request in self._blamed:
                failed.append(request)
            elif request in blamed or request is retrying:
                self._blamed.add(request)
                self._to_retry[request] = None
            else:
                self._displaced[request] = None
        return failed

    def dispatch(self, replicas: Sequence[ReplicaProxy]) -> None:
        if not replicas:
            return
        while self._displaced:
            request, _ = self._displaced.popitem(last=False)
            self._route(request, replicas).add(request, resumed=True)
        while self._to_retry and (free := [replica for replica in replicas if replica.retrying is None]):
            request, _ = self._to_retry.popitem(last=False)
            replica = self._route(request, free)
            replica.retrying = request
            replica.add(request, resumed=True)
        while self._new and any(replica.load < BATCHES_PER_REPLICA * self._max_batch_size for replica in replicas):
            request = self._new.pop()
            self._route(request, replicas).add(request)

    def _route(self, request: Request, replicas: Sequence[ReplicaProxy]) -> ReplicaProxy:
        """One that has seen its prefix, unless that is well ahead of the idlest, or is full while that one has room."""
        chosen = min(replicas, key=lambda replica: replica.load)
        if hashes := prefix_hashes(request):
            limit = chosen.load + max(4, self._max_batch_size // 4)
            if chosen.load < self._max_batch_size:
                limit = min(limit, self._max_batch_size)
            able = (replica for replica in replicas if replica.load < limit)
            chosen = min(able, key=lambda replica: (-replica.prefixes.strength(hashes), replica.load))
            chosen.prefixes.add(hashes)
        return chosen
