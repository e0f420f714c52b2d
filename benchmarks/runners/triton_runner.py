"""Our launcher, called through Triton in NeMo's unary format with one prompt per call."""

import asyncio
import json
import tempfile
from pathlib import Path
from typing import Any

import uvloop
from tokenizers import Tokenizer

from benchmarks.runners.base import Completion, Runner
from benchmarks.runners.launcher import MODEL_NAME, Launcher
from benchmarks.runners.loopback import LOOPBACK
from benchmarks.workloads import Decoding, Request
from deploy.triton_client import TritonAddress, connect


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


class TritonRunner(Runner):
    scheme = "grpc"

    def __init__(self, folder: Path, weight_format: str, device: str) -> None:
        self._checkpoint = tempfile.TemporaryDirectory()
        write_countable_checkpoint(folder, Path(self._checkpoint.name))
        self._launcher = Launcher(self._checkpoint.name, weight_format, device)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._address = TritonAddress(self.scheme, f"{LOOPBACK}:{self._launcher.triton_ports[self.scheme]}")
        self.description = f"deploy.serve_triton, {weight_format}, unary {self.scheme}, the client on the same cores"

    def prepare(self, requests: list[Request]) -> None:
        self._texts = [self._tokenizer.decode(request.prompt) for request in requests]
        if [self._tokenizer.encode(text).ids for text in self._texts] != [r.prompt for r in requests]:
            raise RuntimeError("as text, these prompts would reach the model as different tokens")

    def generate(self, requests: list[Request], decoding: Decoding) -> list[Completion]:
        return [Completion(length=len(text.encode().split())) for text in uvloop.run(self._infer_all(requests))]

    def close(self) -> None:
        self._launcher.close()
        self._checkpoint.cleanup()

    async def _infer_all(self, requests: list[Request]) -> list[str]:
        async with connect(self._address, MODEL_NAME) as client:
            pairs = zip(self._texts, requests, strict=True)
            calls = (client.infer(prompts=text, max_length=length, top_k=1) for text, (_, length) in pairs)
            return await asyncio.gather(*calls)


class TritonRunnerOverHttp(TritonRunner):
    scheme = "http"
