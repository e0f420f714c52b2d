"""OpenVINO GenAI's continuous batching pipeline.

The KV cache keeps its default 8 bits: wider ones were no faster. Nor was the stateful pipeline on `single`.
"""

import itertools
import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai
from openvino_genai.py_openvino_genai import GenerationHandle

from benchmarks.runners.base import Completion, Runner
from benchmarks.workloads import MAX_CONCURRENT_REQUESTS, Decoding, Request

TOKENS_PER_STEP = 256  # the default; larger steps were no faster
LOOKUP_NGRAM = 3


class OpenVinoRunner(Runner):
    draft_length = 0  # of prompt lookup

    def __init__(self, folder: Path, weight_format: str, device: str) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_seqs = MAX_CONCURRENT_REQUESTS
        scheduler.max_num_batched_tokens = TOKENS_PER_STEP
        scheduler.cache_size = 1  # GB; a cache that grows on demand is copied each time it does
        properties = {"prompt_lookup": True} if self.draft_length else {}
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, device.upper(), properties)
        self._request_ids = itertools.count()
        self.description = f"OpenVINO GenAI {genai.__version__.split('-')[0]}, {weight_format}, continuous batching"
        if self.draft_length:
            self.description += f", prompt lookup of {self.draft_length} tokens"

    def generate(self, requests: list[Request], decoding: Decoding) -> list[Completion]:
        completions = [Completion() for _ in requests]
        waiting = zip(requests, completions, strict=True)
        running: list[tuple[GenerationHandle, Completion]] = []
        while True:
            # Admitted here, because the scheduler ignores `max_num_seqs` when it chunks prompts.
            for request, completion in itertools.islice(waiting, MAX_CONCURRENT_REQUESTS - len(running)):
                running.append((self._submit(request, decoding), completion))
            if not running:
                return completions
            self._pipeline.step()
            now = time.monotonic()
            for handle, completion in running:
                while handle.can_read():
                    for output in handle.read().values():
                        completion.extend(len(output.generated_ids), now)
                        completion.log_prob_count += len(output.generated_log_probs)
                        completion.stopped = output.finish_reason == genai.GenerationFinishReason.STOP
            running = [entry for entry in running if entry[0].get_status() == genai.GenerationStatus.RUNNING]

    def _submit(self, request: Request, decoding: Decoding) -> GenerationHandle:
        config = genai.GenerationConfig(max_new_tokens=request.output_length, ignore_eos=decoding.stop_token is None)
        if decoding.stop_token is not None:
            config.set_eos_token_id(decoding.stop_token)
        if decoding.temperature:
            config.update_generation_config(do_sample=True, temperature=decoding.temperature, top_p=decoding.top_p)
        config.logprobs = int(decoding.log_probs)
        if self.draft_length:
            config.num_assistant_tokens, config.max_ngram_size = self.draft_length, LOOKUP_NGRAM
        prompt = openvino.Tensor(np.array([request.prompt], dtype=np.int64))
        return self._pipeline.add_request(next(self._request_ids), prompt, config)


class OpenVinoRunnerWithLookup(OpenVinoRunner):
    draft_length = 3
