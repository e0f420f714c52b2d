"""Real servers on loopback, and the official client."""

import contextlib
import json
import socket
import threading

import openai

from deploy.openai import OpenAIServer
from engine import DynamicInferenceEngine
from tests.waiting import TIMEOUT_S

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 12}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def load(model, **options):
    return DynamicInferenceEngine.from_pretrained(model, **{"num_threads": 1, "kv_cache_bytes": 2**26, **options})


class Api:
    def __init__(self, engine, server):
        self.engine, self.server = engine, server
        self.url = f"http://127.0.0.1:{server.port}"
        self.options = {"base_url": f"{self.url}/v1", "api_key": "key", "max_retries": 0, "timeout": TIMEOUT_S}
        self.client = openai.OpenAI(**self.options)
        self.http = openai.DefaultHttpxClient(base_url=self.url, timeout=TIMEOUT_S, trust_env=False)

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model="llm", messages=messages, **options)

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(model="llm", prompt=prompt, **options)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.server.port), TIMEOUT_S)

    def is_idle(self):
        stats = self.engine.stats()
        return not (stats.running or stats.waiting or stats.used_kv_blocks or self.server.requests_in_flight)


@contextlib.contextmanager
def serving(engine, **options):
    server = OpenAIServer(engine, **{"model_names": ["llm", "org/model"], "port": 0, **options})
    server.start()
    api = Api(engine, server)
    try:
        with api.client, api.http:
            yield api
    finally:
        server.stop()
    assert server.failure is None


@contextlib.contextmanager
def paused(engine):
    """The engine accepts requests and runs none."""
    began, release = threading.Event(), threading.Event()
    thread = threading.Thread(target=engine.run_on_engine_thread, args=[lambda: (began.set(), release.wait())])
    thread.start()
    try:
        assert began.wait(TIMEOUT_S)
        yield
    finally:
        release.set()
        thread.join()


def raw_request(path="/v1/completions", **body):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    return head.encode() + b"\r\nConnection: close\r\n\r\n" + data


def validated(reply):
    """The client builds its objects without checking them."""
    return type(reply).model_validate(reply.to_dict(), strict=True)
