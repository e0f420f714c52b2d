"""A real HTTP server whose replies a test scripts, and a job in a folder."""

import asyncio
import csv
import json
import socket
import threading
import time
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
from aiohttp import web

from deploy import bulk


@dataclass
class Seen:
    body: dict
    request: web.Request
    time: float

    @property
    def prompt(self):
        return self.body["messages"][-1]["content"] if "messages" in self.body else self.body["prompt"]


def reply(text, **message):
    choice = {"index": 0, "message": {"content": text, **message}, "finish_reason": "stop"}
    return web.json_response({"choices": [choice], "usage": {"completion_tokens": len(text or "")}})


def refusal(status, **headers):
    return web.json_response({"error": {"message": f"no: {status}"}}, status=status, headers=headers)


def events(*chunks):
    text = "".join(f"data: {chunk if isinstance(chunk, str) else json.dumps(chunk)}\r\n\r\n" for chunk in chunks)
    return web.Response(text=": keep-alive\n\n" + text, content_type="text/event-stream")


class ScriptedServer:
    """`script(seen)` gives a response, a coroutine of one, or None for the prompt in capitals."""

    def __init__(self):
        self.script = lambda seen: None
        self.seen = []
        self.models = ["m"]
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)

    @property
    def prompts(self):
        return [seen.prompt for seen in self.seen]

    def __enter__(self):
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *exception):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=1024).start()

    async def _handle(self, request):
        if request.path == "/v1/models":
            return web.json_response({"object": "list", "data": [{"id": name} for name in self.models]})
        self.seen.append(seen := Seen(await request.json(), request, time.monotonic()))
        response = self.script(seen)
        response = await response if asyncio.iscoroutine(response) else response
        return reply(seen.prompt.upper()) if response is None else response


def closed_port():
    """A port of ours that refuses connections for as long as the socket is open."""
    unheard = socket.socket()
    unheard.bind(("127.0.0.1", 0))
    return unheard


def numbered(count):
    return [{"id": index, "prompt": f"p{index}"} for index in range(count)]


def batch_row(custom_id, text, **body):
    body = {"model": "m", "messages": [{"role": "user", "content": text}], **body}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def read_rows(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix in (".csv", ".tsv"):
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t"))
    return [json.loads(line) for line in path.read_bytes().splitlines()]


class Job:
    def __init__(self, folder, **options):
        self.input, self.output, self.side = folder / "in.jsonl", folder / "out.jsonl", folder / "out.jsonl-async"
        self.options = {"input_file": self.input, "output_file": self.output, "progress": False, **options}

    def name_files(self, input_name="in.jsonl", output_name="out.jsonl"):
        self.input, self.output = self.input.with_name(input_name), self.output.with_name(output_name)
        self.side = self.side.with_name(f"{output_name}-async")
        self.options |= {"input_file": self.input, "output_file": self.output}

    def write(self, rows):
        match self.input.suffix:
            case ".parquet":
                pq.write_table(pa.Table.from_pylist(rows), self.input, row_group_size=200)
            case ".csv" | ".tsv" as suffix:
                with self.input.open("w", encoding="utf-8", newline="") as file:
                    writer = csv.writer(file, delimiter="," if suffix == ".csv" else "\t")
                    writer.writerows([rows[0], *(row.values() for row in rows)])
            case ".txt":
                self.input.write_text("".join(row["prompt"] + "\n" for row in rows))
            case ".json":  # as pandas does
                columns = {name: {index: row[name] for index, row in enumerate(rows)} for name in rows[0]}
                self.input.write_text(json.dumps(columns))
            case _:
                self.input.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run(self, rows=None, **options):
        if rows is not None:
            self.write(rows)
        self.summary = bulk.run(**self.options | options)
        return self.rows

    @property
    def rows(self):
        return read_rows(self.output)

    @property
    def flags(self):
        return [f"--{name}={value}" for name, value in self.options.items() if name != "progress"]
