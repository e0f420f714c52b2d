"""The processes of the server that the soak has started, and killing them."""

import asyncio
import contextlib
from collections import Counter

import psutil

from tests.serving import is_gone
from tests.soak.expectations import CallError

_POLL_S = 0.1


class Processes:
    def __init__(self, launcher, state, replicas):
        self.kills = Counter()
        self._launcher, self._state, self._replicas = launcher, state, replicas

    def by_part(self):
        """Each process of the server is in one part."""
        launcher = psutil.Process(self._launcher.process.pid)
        parts = {"replicas": self._with("engine.replicas.replica:main"), "Triton": self._with("tritonserver")}
        parts = {name: [each for top in tops for each in (top, *top.children(True))] for name, tops in parts.items()}
        others = [each for each in launcher.children(True) if each not in parts["replicas"] + parts["Triton"]]
        return {"launcher": [launcher, *others], **parts}

    async def kill_triton(self, server):
        await self._kill_in_triton(server, "Triton", lambda triton: triton)

    async def kill_tritons_python(self, server):
        def stub(triton):
            stubs = triton.children()
            return stubs[self.kills.total() % len(stubs)]

        await self._kill_in_triton(server, "Triton's Python", stub)

    async def kill_replica(self, server):
        """The youngest, so that the other lives long enough to show a leak. This must cost no request."""
        replicas = self._with("engine.replicas.replica:main")
        await self._kill_replicas(server, [max(replicas, key=psutil.Process.create_time)])

    async def kill_all_replicas(self, server):
        with self._state.replicas_are_down.holding(True):
            await self._kill_replicas(server, self._with("engine.replicas.replica:main"))

    async def _kill_in_triton(self, server, name, choose):
        (triton,) = self._with("tritonserver")
        with self._state.triton_is_down.holding(True):
            choose(triton).kill()
            self.kills[name] += 1
            # Only a successor's answer shows that it is back.
            while not (is_gone(triton) and await _answers(server, "/v2/models/llm/config")):
                await asyncio.sleep(_POLL_S)

    async def _kill_replicas(self, server, replicas):
        for replica in replicas:
            replica.kill()
        self.kills["replica"] += len(replicas)
        while True:
            await asyncio.sleep(5 * _POLL_S)
            metrics = await server.metrics()
            if metrics["replica_deaths_total"] >= self.kills["replica"] and metrics["replicas"] == self._replicas:
                return

    def _with(self, word):
        """The launcher's children that have this name or argument."""
        found = []
        for child in psutil.Process(self._launcher.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if word in (child.name(), *child.cmdline()):
                    found.append(child)
        return found


async def _answers(server, path):
    with contextlib.suppress(CallError):
        return await server.fetch("http", path)
    return False
