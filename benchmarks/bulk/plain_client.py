"""The baseline: `AsyncOpenAI` on httpx, behind a semaphore. Its arguments are INPUT OUTPUT URL IN_FLIGHT.

It does less than a bulk job (no side file, no checks), and gets uvloop and a pool that keeps every connection.
"""

import asyncio
import json
import resource
import sys
from pathlib import Path
from typing import Any

import httpx2
import openai
import uvloop


async def generate(rows: list[dict[str, Any]], url: str, in_flight: int) -> list[dict[str, Any]]:
    slots = asyncio.Semaphore(in_flight)
    limits = httpx2.Limits(max_connections=in_flight, max_keepalive_connections=in_flight)
    transport = openai.DefaultAsyncHttpxClient(limits=limits)

    async def ask(row: dict[str, Any]) -> dict[str, Any]:
        async with slots:
            reply = await client.chat.completions.create(model="stub", messages=row["messages"], temperature=0)
        return {**row, "generation": reply.choices[0].message.content}

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", timeout=3600, http_client=transport) as client:
        return await asyncio.gather(*map(ask, rows))


def main(input_file: str, output_file: str, url: str, in_flight: str) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    rows = [json.loads(line) for line in Path(input_file).read_text().splitlines()]
    results = uvloop.run(generate(rows, url, int(in_flight)))
    Path(output_file).write_text("".join(json.dumps(result) + "\n" for result in results))


if __name__ == "__main__":
    main(*sys.argv[1:])
