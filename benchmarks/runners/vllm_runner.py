"""vLLM, compiled, and stepped by hand so that on a CPU each token's time is seen."""

import itertools
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import vllm
from vllm.sampling_params import RequestOutputKind

from benchmarks.runners.base import Completion, Runner
from benchmarks.workloads import LONGEST_REQUEST, MAX_CONCURRENT_REQUESTS, Decoding, Request

_MEMORY: dict[str, dict[str, float]] = {
    # Enough that no workload is preempted, on any of the models, even in fp32.
    "cpu": {"kv_cache_memory_bytes": 3 * 2**29, "enable_prefix_caching": False},
    "cuda": {"gpu_memory_utilization": 0.85},
}


class VllmRunner(Runner):
    speculation: ClassVar[dict[str, Any] | None] = None

    def __init__(self, folder: Path, weight_format: str, device: str) -> None:
        self._engine = vllm.LLM(
            str(folder),
            dtype=weight_format,
            max_model_len=LONGEST_REQUEST + 1,
            max_num_seqs=MAX_CONCURRENT_REQUESTS,
            skip_tokenizer_init=True,
            speculative_config=self.speculation and dict(self.speculation),  # it adds to the one it is given
            **_MEMORY[device],
        ).llm_engine
        self._streams = device == "cpu"  # at a GPU's pace, an output for each token could hold it back
        self._request_ids = map(str, itertools.count())
        allocator = "tcmalloc" if "tcmalloc" in os.environ.get("LD_PRELOAD", "") else "no tcmalloc"
        self.description = f"vLLM {vllm.__version__} on {device}, {weight_format}, compiled, {allocator}"
        if self.speculation:
            self.description += f", {self.speculation}"

    def generate(self, requests: list[Request], decoding: Decoding) -> list[Completion]:
        completions = {}
        for request, request_id in zip(requests, self._request_ids, strict=False):
            params = vllm.SamplingParams(
                max_tokens=request.output_length,
                ignore_eos=True,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA if self._streams else RequestOutputKind.FINAL_ONLY,
                temperature=decoding.temperature,
                top_p=decoding.top_p,
                logprobs=0 if decoding.log_probs else None,
                stop_token_ids=[] if decoding.stop_token is None else [decoding.stop_token],
            )
            self._engine.add_request(request_id, {"prompt_token_ids": request.prompt}, params)
            completions[request_id] = Completion()
        while self._engine.has_unfinished_requests():
            results = self._engine.step()
            now = time.monotonic()
            for result in results:
                completion, output = completions[result.request_id], result.outputs[0]
                completion.extend(len(output.token_ids), now)
                completion.log_prob_count += len(output.logprobs or ())
                completion.stopped = output.finish_reason == "stop"
        return [each if self._streams else replace(each, token_times=[]) for each in completions.values()]


class VllmRunnerWithLookup(VllmRunner):
    speculation: ClassVar = {
        "method": "ngram",
        "num_speculative_tokens": 4,
        "prompt_lookup_min": 2,
        "prompt_lookup_max": 4,
    }
