"""ik_llama.cpp through its own server, which holds its speculation, on loopback.

Answers are not streamed, so that the client takes none of the server's cores. That hides the times of tokens.
"""

import json
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.machine import usable_cores
from benchmarks.peers import GGUF_DRAFT_FORMAT, IK_SERVER_VARIABLE
from benchmarks.runners.base import Completion, Runner
from benchmarks.runners.loopback import LOOPBACK, WITHOUT_PROXY, free_ports, wait_until_healthy
from benchmarks.workloads import MAX_CONCURRENT_REQUESTS, Decoding, Request

SETTINGS = "-rtr -fa on"
NO_PROMPT_CACHE = "--cache-ram 0 --ctx-checkpoints 0"  # saving a prompt takes time, and none is ever reused
ENDING_TOKENS = "<|endoftext|><|im_end|>"  # the server stops at either, even with `ignore_eos`
ONE_REQUEST_CONTEXT = 1024  # enough for every workload of one request, so that they share a server


class IkRunner(Runner):
    speculation = ""

    def __init__(self, folder: Path, weight_format: str, device: str) -> None:
        self._folder = folder
        self._start(1, ONE_REQUEST_CONTEXT)
        self._ending_tokens: list[int] = self._post("tokenize", {"content": ENDING_TOKENS})["tokens"]
        self.description = f"ik_llama.cpp's server, {weight_format}, {SETTINGS} {self.speculation}".strip()

    def prepare(self, requests: list[Request]) -> None:
        slots = min(len(requests), MAX_CONCURRENT_REQUESTS)
        longest = max(len(request.prompt) + request.output_length for request in requests)
        context = max(ONE_REQUEST_CONTEXT, slots * (longest // 256 + 1) * 256)
        if (slots, context) != self._size:
            self.close()
            self._start(slots, context)

    def generate(self, requests: list[Request], decoding: Decoding) -> list[Completion]:
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            replies = list(pool.map(lambda request: self._complete(request, decoding), requests))
        self.drafted_tokens += sum(reply["timings"].get("draft_n", 0) for reply in replies)
        self.accepted_tokens += sum(reply["timings"].get("draft_n_accepted", 0) for reply in replies)
        return [
            Completion(
                length=reply["tokens_predicted"],
                log_prob_count=len(reply.get("completion_probabilities", ())),
                stopped=reply["stopped_eos"],
            )
            for reply in replies
        ]

    def close(self) -> None:
        self._server.kill()
        self._server.wait()
        self._scratch.cleanup()

    def _model_flags(self) -> list[str]:
        return ["--model", str(self._folder / "model.gguf")]

    def _start(self, slots: int, context: int) -> None:
        (port,) = free_ports(1)
        flags = (
            f"--host {LOOPBACK} --port {port} --threads {usable_cores()} --parallel {slots} --ctx-size {context} "
            f"--threads-http {slots + 1} --log-disable {SETTINGS} {NO_PROMPT_CACHE} {self.speculation}"
        )
        command = [os.path.abspath(os.environ[IK_SERVER_VARIABLE]), *self._model_flags(), *flags.split()]
        self._scratch = tempfile.TemporaryDirectory()  # it leaves a log file in its working folder
        self._server = subprocess.Popen(command, stdin=subprocess.DEVNULL, cwd=self._scratch.name)
        self._url, self._size = f"http://{LOOPBACK}:{port}", (slots, context)
        wait_until_healthy(self._server, f"{self._url}/health")

    def _complete(self, request: Request, decoding: Decoding) -> dict[str, Any]:
        body = {
            "prompt": request.prompt,
            "n_predict": request.output_length,
            "temperature": decoding.temperature,
            "top_p": decoding.top_p,
            # Only those asked for, since a filter sorts the vocabulary even when it removes nothing.
            "samplers": ["temperature", "top_p"] if decoding.top_p < 1 else ["temperature"],
            "n_probs": int(decoding.log_probs),
            "logit_bias": [[token, False] for token in self._ending_tokens if token != decoding.stop_token],
            "cache_prompt": False,
        }
        return self._post("completion", body)

    def _post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        with WITHOUT_PROXY.open(f"{self._url}/{path}", json.dumps(body).encode()) as response:
            return json.load(response)


class IkRunnerWithLookup(IkRunner):
    speculation = "--spec-type ngram-simple:n_max=8,ngram_size_n=3"


class IkRunnerWithDraft(IkRunner):
    speculation = "--spec-type draft:n_max=4,p_min=0"

    def _model_flags(self) -> list[str]:
        return [
            *super()._model_flags(),
            "--model-draft",
            str(self._folder.with_name(f"gguf-{GGUF_DRAFT_FORMAT}") / "model.gguf"),
        ]
