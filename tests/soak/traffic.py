"""Rounds of mixed traffic, each followed by an idle gap in which the server must let go of everything."""

import asyncio
import json
import random
import sys
import time
from collections import Counter
from functools import partial

import psutil

from tests.serving import REPOSITORY
from tests.soak.calls import LONGEST_STALL_S, Calls, OverloadError, expect
from tests.soak.cases import BULK_TOKENS
from tests.soak.resources import measure

REQUEST_TIMEOUT_S = 30
HANG_S = REQUEST_TIMEOUT_S + LONGEST_STALL_S + 5
BURSTS = (1, 10, 40, 80, 80, 120, 120, 160, 400)  # the largest overflows the queue
BULK_ROWS = 200
BULK_HANG_S = 120
UNARY = ("triton_http", "triton_grpc", "openai_completion", "openai_schema", "bad_triton_input", "bad_openai_input")
STREAMING = ("triton_grpc_stream", "triton_http_stream", "openai_chat_stream")


class Traffic:
    def __init__(self, launcher, cases, folder):
        self.outcomes = Counter()  # by kind of call and outcome
        self.faults = []
        self.samples = []
        self.stats = {}
        self._launcher = launcher
        self._cases = cases
        self._folder = folder
        self._draw = random.Random(0)

    async def run(self, seconds, requests):
        """Until both are reached, but for no more than twice the time."""
        self._calls = Calls(self._launcher.ports)
        start = time.monotonic()
        try:
            while not self.faults:
                enough = seconds if self.outcomes.total() >= requests else 2 * seconds
                if time.monotonic() - start >= enough and len(self.samples) >= 3:
                    break
                await self._round()
        finally:
            await self._calls.close()

    async def _round(self):
        async with asyncio.TaskGroup() as tasks:
            if len(self.samples) % 3 == 0:
                tasks.create_task(self._judge("bulk_row", self._bulk_job(), BULK_HANG_S, count=BULK_ROWS))
            for size in self._draw.sample(BURSTS, len(BURSTS)):
                burst = [tasks.create_task(self._one_call()) for _ in range(size)]
                while sum(not call.done() for call in burst) > size // 4:
                    await asyncio.sleep(0.02)
        await asyncio.sleep(self._draw.uniform(0.2, 2))
        await self._calls.close()  # so that open connections do not count as held
        self._calls = Calls(self._launcher.ports)
        await self._take_idle_sample()

    async def _one_call(self):
        draw = self._draw
        kind = draw.choice(UNARY + STREAMING)
        call = partial(getattr(self._calls, kind), draw.choice(self._cases))
        stalls = kind in STREAMING and draw.random() < 0.1
        cancel_after = draw.expovariate(5) if draw.random() < 0.12 else None
        await self._judge(kind + "_stalled" * stalls, call(stall=True) if stalls else call(), HANG_S, cancel_after)

    async def _judge(self, kind, call, deadline, cancel_after=None, count=1):
        try:
            async with asyncio.timeout(cancel_after or deadline):
                await call
            outcome = "right"
        except OverloadError as error:
            outcome = str(error)
        except TimeoutError:
            outcome = "cancelled" if cancel_after else "HUNG"
        except Exception as error:
            outcome = f"WRONG: {error!r:.500}"
        self.outcomes[kind, outcome] += count
        if outcome.startswith(("HUNG", "WRONG")):
            self.faults.append(f"{kind}: {outcome}")

    async def _bulk_job(self):
        cases = self._draw.choices(self._cases, k=BULK_ROWS)
        source, output = self._folder / "rows.jsonl", self._folder / "answers.jsonl"
        source.write_text("\n".join(json.dumps({"messages": [{"role": "user", "content": c.prompt}]}) for c in cases))
        flags = [f"--input_file={source}", f"--output_file={output}", f"--tokens_to_generate={BULK_TOKENS}"]
        flags += [f"--base_url={self._launcher.openai_url}", "--model=llm", "--max_concurrent_requests=24"]
        flags += ["--overwrite", "--max_retries=12"]
        command = [sys.executable, "-m", "deploy.bulk", *flags]
        job = await asyncio.create_subprocess_exec(*command, cwd=REPOSITORY, stderr=asyncio.subprocess.PIPE)
        try:
            _, complaints = await job.communicate()
        finally:
            if job.returncode is None:
                job.kill()
        assert job.returncode == 0, complaints[-400:]
        expect(
            [json.loads(line)["generation"] for line in output.read_bytes().splitlines()], [c.bulk_text for c in cases]
        )

    async def _take_idle_sample(self):
        # A plain HTTP call that was dropped runs on until it ends.
        async with asyncio.timeout(HANG_S):
            while (stats := await self._calls.engine_stats())["running"] or stats["waiting"]:
                await asyncio.sleep(0.1)
        await asyncio.sleep(0.2)
        self.stats = stats
        processes = [psutil.Process(self._launcher.process.pid), *self._launcher.descendants()]
        self.samples.append(measure(processes, stats["used_kv_blocks"]))
        if stats["used_kv_blocks"]:
            self.faults.append(f"{stats['used_kv_blocks']} blocks are held while nothing runs")
