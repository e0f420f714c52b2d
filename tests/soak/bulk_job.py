"""A bulk job against the server, in a process of its own."""

import asyncio
import json
import sys

from tests.serving import REPOSITORY
from tests.soak.connection import KEY


async def bulk_job(folder, server, *questions):
    source, output = folder / "batch.jsonl", folder / "answers.jsonl"
    source.write_text("\n".join(json.dumps(_row(*pair)) for pair in enumerate(questions)))
    flags = [f"--input_file={source}", f"--output_file={output}", "--overwrite", f"--api_key={KEY}"]
    flags += [
        f"--base_url=http://127.0.0.1:{server.ports.openai}/v1",
        "--max_concurrent_requests=24",
        "--max_retries=12",
    ]
    job = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "deploy.bulk", *flags, cwd=REPOSITORY, stderr=asyncio.subprocess.PIPE
    )
    try:
        _, complaints = await job.communicate()
    finally:
        if job.returncode is None:
            job.kill()
    assert job.returncode == 0, complaints[-400:]
    rows = list(map(json.loads, output.read_bytes().splitlines()))
    assert [row["custom_id"] for row in rows] == list(map(str, range(len(questions))))
    for row, question in zip(rows, questions, strict=True):
        question.check_without_version("chat", row["response"]["body"]["choices"][0]["message"]["content"])


def _row(index, question):
    case = question.case
    body = {"model": question.adapter or "llm", "messages": [{"role": "user", "content": case.prompt}]}
    body |= {"max_tokens": case.max_tokens, "temperature": case.temperature, "seed": case.seed}
    return {"custom_id": str(index), "method": "POST", "url": "/v1/chat/completions", "body": body}
