"""Our launcher, called over gRPC in NeMo's unary format with one prompt per call."""

import json
import queue
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from tokenizers import Tokenizer
from tritonclient.utils import np_to_triton_dtype

from benchmarks.runners.base import Completion, Runner
from benchmarks.runners.launcher import LOOPBACK, MODEL_NAME, Launcher
from benchmarks.workloads import Request


def write_countable_checkpoint(source: Path, folder: Path) -> None:
    """The same weights, set up so that a text-only client can fix and check the number of tokens.

    No token ends a request or is hidden as special. With no decoder, a reply is its raw tokens with a
    space before each; a byte-level token never contains one.
    """
    for weights in source.glob("model*.safetensors"):
        (folder / weights.name).symlink_to(weights.resolve())
    changes: dict[str, dict[str, Any]] = {
        "config.json": {"eos_token_id": None},
        "tokenizer.json": {"decoder": None, "added_tokens": []},
    }
    for name, change in changes.items():
        (folder / name).write_text(json.dumps(json.loads((source / name).read_text()) | change))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend"}))


def _tensor(name: str, value: bytes | int, dtype: type) -> triton.InferInput:
    tensor = triton.InferInput(name, [1, 1], np_to_triton_dtype(dtype))
    return tensor.set_data_from_numpy(np.array([[value]], dtype=dtype))


class TritonRunner(Runner):
    def __init__(self, folder: Path, weight_format: str) -> None:
        self._checkpoint = tempfile.TemporaryDirectory()
        write_countable_checkpoint(folder, Path(self._checkpoint.name))
        self._launcher = Launcher(self._checkpoint.name, weight_format)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._client = triton.InferenceServerClient(f"{LOOPBACK}:{self._launcher.grpc_port}")
        self.description = f"deploy.serve_triton, {weight_format}, unary gRPC, the client on the same cores"

    def prepare(self, requests: list[Request]) -> None:
        self._texts = [self._tokenizer.decode(request.prompt) for request in requests]
        if [self._tokenizer.encode(text).ids for text in self._texts] != [r.prompt for r in requests]:
            raise RuntimeError("as text, these prompts would reach the model as different tokens")

    def generate(self, requests: list[Request], sampled: bool) -> list[Completion]:
        replies: list[queue.SimpleQueue] = [queue.SimpleQueue() for _ in requests]
        for request, text, reply in zip(requests, self._texts, replies, strict=True):
            inputs = [
                _tensor("prompts", text.encode(), np.object_),
                _tensor("max_length", request.output_length, np.int64),
                _tensor("top_k", 1, np.int64),
            ]
            self._client.async_infer(MODEL_NAME, inputs, partial(_deliver, reply))
        completions = []
        for reply in replies:
            result = reply.get()
            if isinstance(result, Exception):
                raise result
            completions.append(Completion(length=len(result.as_numpy("sentences")[0, 0].split())))
        return completions

    def close(self) -> None:
        self._client.close()
        self._launcher.close()
        self._checkpoint.cleanup()


def _deliver(reply: queue.SimpleQueue, result: triton.InferResult | None, error: Exception | None) -> None:
    reply.put(error or result)
